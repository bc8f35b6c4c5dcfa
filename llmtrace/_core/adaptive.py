"""A timeout that learns how long one series of calls normally waits.

The limit is the largest of three figures, times a back-off after cuts:

- `PATIENCE` x the typical wait at this size, scaled up if the latest calls were slow;
- `PATIENCE` x the fastest of the last few calls of about this size, for a shift at one size only;
- a margin above the p90 of the calls that answered, for models whose waits spread widely.

A cut call enters the medians at its lower bound, which is all that a median needs to know. After a
shift the older calls are forgotten, because a slowdown need not treat all sizes alike.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from threading import RLock

from llmtrace._core.controller import CALLS_TO_LEARN, Overload, check_bounds, check_call, pick_seeds
from llmtrace._core.wait_curve import WaitCurve, size_band

# Twice the typical wait is still healthy; the rest allows for error in the estimate.
PATIENCE = 2.15
# The margin above the p90 grows with p90 / median, as the tail does.
MARGIN_PER_SPREAD, MOST_MARGIN = 0.8, 2.0

HISTORY = 400
TAIL_HISTORY = 200
RECENT = 21
RECENT_IN_BAND = 3
CALLS_PER_LEVEL = 3
MOST_SEEDS = 200

# A shift: all but `SHIFT_STRAYS` of the recent calls are off the curve by this factor, one way.
SHIFT = 1.4
SHIFT_STRAYS = 2

# Each cut adds 1 to the pressure and each answer lets some out. Above 1, a unit doubles the limit.
PRESSURE_KEPT = 0.8
MOST_PRESSURE = 8.0

# Waits are held in this range, so that their ratios are finite.
SHORTEST, LONGEST = 1e-3, 1e6


class _Band:
    """The last few waits at about one size, and the least limit that they call for."""

    __slots__ = ("least_limit", "waits")

    def __init__(self) -> None:
        self.waits = deque([0.0] * RECENT_IN_BAND, RECENT_IN_BAND)
        self.least_limit = 0.0


class AdaptiveTimeout:
    """The time limit for one series of calls, such as one model's first tokens.

    Ask for `limit(size)` before a call and report it with `observe()` afterwards. Sizes are request
    bytes and times are seconds. The limit is `initial` for the first 20 calls, and always lies
    between `floor` and `ceiling`. Threads may share an instance.
    """

    def __init__(self, *, floor: float = 2.0, ceiling: float = 60.0, initial: float = 15.0) -> None:
        check_bounds(floor, ceiling, initial)
        self._floor, self._ceiling = float(floor), float(ceiling)
        self._initial = float(min(max(initial, floor), ceiling))
        self._history: deque[tuple[int, float, bool]] = deque(maxlen=HISTORY)
        self._own_calls = 0
        self._calls_to_refit = 0
        self._curve: WaitCurve | None = None
        # These three are multiples of the curve.
        self._recent_ratios: deque[float] = deque(maxlen=RECENT)
        self._tail_factor = 0.0
        self._factor = PATIENCE
        self._bands: defaultdict[int, _Band] = defaultdict(_Band)
        self._pressure = 0.0
        self._overload = Overload()
        # Reentrant, because the garbage collector can end a stream in the middle of an update.
        self._lock = RLock()

    @property
    def learned(self) -> bool:
        """Whether the limit comes from calls or seeds, and no longer from `initial`."""
        return self._curve is not None

    @property
    def overloaded(self) -> bool:
        """Whether cuts stay high, or the limit of most calls sits at the ceiling."""
        return self._overload.on

    def limit(self, size: int) -> float:
        """How long to wait for a request of `size` bytes."""
        check_call(size)
        curve = self._curve
        if curve is None:
            return self._initial
        return self._limit(curve.at(size), self._bands[size_band(size)])

    def observe(self, size: int, seconds: float, cut: bool = False) -> None:
        """Learn from a call. With `cut`, it was given up after `seconds`, and needed more."""
        check_call(size, seconds)
        seconds = _in_range(seconds)
        with self._lock:
            band = self._bands[size_band(size)]
            curve = self._curve
            typical = curve.at(size) if curve else self._initial
            limit = self._limit(typical, band) if curve else self._initial
            late = cut or seconds > limit
            self._overload.add(late, curve is not None and limit == self._ceiling)
            if late:
                self._pressure = min(self._pressure + 1, MOST_PRESSURE)
            else:
                self._pressure *= PRESSURE_KEPT
            if cut:
                # A call that was given up early is no evidence that the model got faster.
                seconds = max(seconds, min(typical, self._ceiling))

            self._own_calls += 1
            self._history.append((size, seconds, cut))
            band.waits.append(seconds)
            band.least_limit = PATIENCE * min(band.waits)
            self._recent_ratios.append(seconds / typical)
            # Sizes far beyond the curve bring the refit forward, to a few such calls from now.
            self._calls_to_refit -= 20 if curve and size > curve.reach else 1
            level_due = self._own_calls % CALLS_PER_LEVEL == 0
            if self._calls_to_refit <= 0 or (level_due and self._follow_level()):
                self._refit()

    def seed(self, samples: Iterable[tuple[int, float]]) -> None:
        """Start from others' (size, seconds). Ignored after 20 calls of its own."""
        seeds = [
            (size, _in_range(seconds), False) for size, seconds in pick_seeds(samples, MOST_SEEDS)
        ]
        with self._lock:
            if self._own_calls < CALLS_TO_LEARN:
                self._history = deque([*seeds, *self._history], HISTORY)
                self._refit()

    def _limit(self, typical: float, band: _Band) -> float:
        # This runs twice a call, and min() and max() would double its cost.
        limit = typical * self._factor
        if limit < band.least_limit:
            limit = band.least_limit
        if limit < self._floor:
            limit = self._floor
        if self._pressure > 1:
            limit *= 2 ** (self._pressure - 1)
        return limit if limit < self._ceiling else self._ceiling

    def _follow_level(self) -> bool:
        """Set the level from the latest calls, and say whether they have left the curve."""
        ratios = sorted(self._recent_ratios)
        if len(ratios) < RECENT:
            return False
        # Fast calls do not take it below PATIENCE, since a fast spell ends without notice.
        self._factor = max(PATIENCE * ratios[RECENT // 2], PATIENCE, self._tail_factor)
        return ratios[SHIFT_STRAYS] > SHIFT or ratios[-1 - SHIFT_STRAYS] < 1 / SHIFT

    def _refit(self) -> None:
        calls = list(self._history)
        if len(calls) < CALLS_TO_LEARN:
            return
        self._fit(calls)
        # Judged on the new curve, so that a run of calls at a new size is not taken for a shift.
        if self._follow_level():
            calls = calls[-CALLS_TO_LEARN:]
            self._history = deque(calls, HISTORY)
            self._bands.clear()
            self._fit(calls)
            self._follow_level()

    def _fit(self, calls: list[tuple[int, float, bool]]) -> None:
        curve = WaitCurve(calls)
        p90 = curve.p90_ratio(calls[-TAIL_HISTORY:])
        self._tail_factor = p90 * min(MARGIN_PER_SPREAD * p90, MOST_MARGIN)
        # Seeds have no order, so they say nothing of the latest level.
        own = calls[-min(self._own_calls, RECENT) :] if self._own_calls else []
        self._recent_ratios = deque([seconds / curve.at(size) for size, seconds, _ in own], RECENT)
        self._factor = max(PATIENCE, self._tail_factor)
        self._curve = curve
        self._calls_to_refit = len(calls) // 3


def _in_range(seconds: float) -> float:
    return SHORTEST if seconds < SHORTEST else LONGEST if seconds > LONGEST else seconds
