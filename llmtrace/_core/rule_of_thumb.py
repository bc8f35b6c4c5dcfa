"""The field's usual limit, kept as a setting and as the benchmark's baseline."""

from collections import deque
from collections.abc import Iterable
from math import ceil
from threading import RLock

from llmtrace._core.controller import CALLS_TO_LEARN, Overload, check_bounds, check_call, pick_seeds

WINDOW = 100


class RuleOfThumb:
    """1.5 x the p95 of the last 100 calls that were not cut, whatever their size.

    It has the methods and attributes of `AdaptiveTimeout`.
    """

    def __init__(self, *, floor: float = 8.0, ceiling: float = 20.0, initial: float = 15.0) -> None:
        check_bounds(floor, ceiling, initial)
        self._floor, self._ceiling = float(floor), float(ceiling)
        self._limit = float(min(max(initial, floor), ceiling))
        self._waits: deque[float] = deque(maxlen=WINDOW)
        self._own_calls = 0
        self._overload = Overload()
        self._lock = RLock()

    @property
    def learned(self) -> bool:
        return len(self._waits) >= CALLS_TO_LEARN

    @property
    def overloaded(self) -> bool:
        return self._overload.on

    def limit(self, size: int) -> float:
        check_call(size)
        return self._limit

    def observe(self, size: int, seconds: float, cut: bool = False) -> None:
        check_call(size, seconds)
        with self._lock:
            at_ceiling = self.learned and self._limit == self._ceiling
            self._overload.add(cut or seconds > self._limit, at_ceiling)
            if not cut:
                self._own_calls += 1
                self._waits.append(seconds)
                self._update()

    def seed(self, samples: Iterable[tuple[int, float]]) -> None:
        seeds = pick_seeds(samples, WINDOW - CALLS_TO_LEARN)
        with self._lock:
            if self._own_calls < CALLS_TO_LEARN:
                self._waits = deque([*(seconds for _, seconds in seeds), *self._waits], WINDOW)
                self._update()

    def _update(self) -> None:
        if self.learned:
            p95 = sorted(self._waits)[ceil(0.95 * len(self._waits)) - 1]
            self._limit = min(max(1.5 * p95, self._floor), self._ceiling)
