"""The typical wait as a function of request size, fitted so that stalls do not move it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

# Added to every size, since a few hundred bytes more make no model slower.
SIZE_OFFSET = 1024
CALLS_PER_POINT = 7
# Attention can make the wait grow faster than the prompt, so unseen sizes get more than a line.
UNSEEN_GROWTH = 1.5


def size_band(size: int) -> int:
    """Sizes in one band are within a factor of two."""
    return int(size + SIZE_OFFSET).bit_length()


@dataclass(frozen=True, slots=True)
class _Point:
    size: float
    seconds: float
    calls: int


class WaitCurve:
    """Straight lines through the median wait of each band of sizes. It never falls with size."""

    __slots__ = ("_sizes", "_waits", "reach")

    def __init__(self, calls: Iterable[tuple[int, float, bool]]) -> None:
        """Fit at least `CALLS_PER_POINT` calls, each as (size, seconds, cut)."""
        points = _band_medians(calls)
        self._sizes = [point.size for point in points]
        self._waits = _rising_waits(points)
        # Above this size the curve is a generous guess.
        self.reach = 2 * self._sizes[-1] + SIZE_OFFSET

    def at(self, size: int) -> float:
        sizes, waits = self._sizes, self._waits
        right = bisect_left(sizes, size)
        if right == 0:
            return waits[0]
        left = right - 1
        if right == len(sizes):
            growth: float = ((size + SIZE_OFFSET) / (sizes[left] + SIZE_OFFSET)) ** UNSEEN_GROWTH
            return waits[left] * growth
        along = (size - sizes[left]) / (sizes[right] - sizes[left])
        return waits[left] + along * (waits[right] - waits[left])

    def p90_ratio(self, calls: list[tuple[int, float, bool]]) -> float:
        """The p90 of wait / curve among the calls that would have answered.

        A cut call counts as the next slower call that did answer. If there is none, it is taken
        for dead and left out, or dead calls would ratchet the limit up to the ceiling.
        """
        ratios = sorted([seconds / self.at(size) for size, seconds, cut in calls if not cut])
        bounds = [seconds / self.at(size) for size, seconds, cut in calls if cut]
        slower = [bisect_left(ratios, bound) for bound in bounds]
        ratios += [ratios[index] for index in slower if index < len(ratios)]
        return sorted(ratios)[int(0.9 * (len(ratios) - 1))] if ratios else 0.0


def _band_medians(calls: Iterable[tuple[int, float, bool]]) -> list[_Point]:
    """One point for each band, smallest first. A band with too few calls joins the one below."""
    bands = defaultdict(list)
    for call in calls:
        bands[size_band(call[0])].append(call)
    points = []
    group = []
    for band in sorted(bands, reverse=True):
        group += bands[band]
        if len(group) >= CALLS_PER_POINT:
            sizes, waits, _ = zip(*group, strict=True)
            middle = len(group) // 2
            points.append(_Point(sorted(sizes)[middle], sorted(waits)[middle], len(group)))
            group = []
    return points[::-1]


def _rising_waits(points: list[_Point]) -> list[float]:
    """Average neighbours until no wait is above the next (isotonic regression)."""
    pools: list[tuple[float, int, int]] = []
    for point in points:
        seconds, calls, width = point.seconds, point.calls, 1
        while pools and pools[-1][0] > seconds:
            other_seconds, other_calls, other_width = pools.pop()
            calls += other_calls
            width += other_width
            seconds += (other_seconds - seconds) * other_calls / calls
        pools.append((seconds, calls, width))
    # The median of a few calls may well be too low.
    return [seconds * (1 + 1 / calls) for seconds, calls, width in pools for _ in range(width)]
