"""The field's usual limit, kept as a setting and as the benchmark's baseline."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from math import ceil
from threading import Lock

from llmtrace._core.controller import CutShare, check_bounds, check_call

WINDOW = 100
MIN_CALLS = 20


class RuleOfThumb:
    """1.5 x the p95 of the last 100 calls that were not cut, whatever their size."""

    def __init__(self, *, floor: float = 8.0, ceiling: float = 20.0, initial: float = 15.0) -> None:
        check_bounds(floor, ceiling, initial)
        self._floor, self._ceiling = float(floor), float(ceiling)
        self._limit = float(min(max(initial, floor), ceiling))
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []
        self._cuts = CutShare()
        self._lock = Lock()

    @property
    def learned(self) -> bool:
        return len(self._recent) >= MIN_CALLS

    @property
    def overloaded(self) -> bool:
        return self._cuts.high or (self.learned and self._limit >= self._ceiling)

    def limit(self, size: int) -> float:
        check_call(size)
        return self._limit

    def observe(self, size: int, seconds: float, cut: bool = False) -> None:
        check_call(size, seconds)
        with self._lock:
            self._cuts.add(cut or seconds > self._limit)
            if not cut:
                self._add(seconds)

    def seed(self, samples: Iterable[tuple[int, float]]) -> None:
        calls = list(samples)
        for size, seconds in calls:
            check_call(size, seconds)
        with self._lock:
            if not self.learned:
                for _, seconds in calls[:: len(calls) // WINDOW + 1]:
                    self._add(seconds)

    def _add(self, seconds: float) -> None:
        if len(self._recent) == WINDOW:
            del self._sorted[bisect_left(self._sorted, self._recent[0])]
            self._recent.popleft()
        self._recent.append(seconds)
        insort(self._sorted, seconds)
        if self.learned:
            p95 = self._sorted[ceil(0.95 * len(self._sorted)) - 1]
            self._limit = min(max(1.5 * p95, self._floor), self._ceiling)
