"""A timeout that learns how long one series of calls normally waits."""

from collections import deque
from collections.abc import Iterable
from statistics import median
from threading import Lock

from llmtrace._core.controller import CutShare, check_bounds, check_call


class AdaptiveTimeout:
    """A multiple of the recent median wait, between `floor` and `ceiling` seconds."""

    def __init__(self, *, floor: float = 2.0, ceiling: float = 60.0, initial: float = 15.0) -> None:
        check_bounds(floor, ceiling, initial)
        self._floor, self._ceiling = float(floor), float(ceiling)
        self._limit = float(initial)
        self._recent: deque[float] = deque(maxlen=21)
        self._cuts = CutShare()
        self._lock = Lock()

    @property
    def learned(self) -> bool:
        return len(self._recent) >= 20

    @property
    def overloaded(self) -> bool:
        return self._cuts.high or (self.learned and self._limit >= self._ceiling)

    def limit(self, size: int) -> float:
        check_call(size)
        return min(max(self._limit, self._floor), self._ceiling)

    def observe(self, size: int, seconds: float, cut: bool = False) -> None:
        check_call(size, seconds)
        with self._lock:
            self._cuts.add(cut or seconds > self.limit(size))
            self._recent.append(seconds)
            if self.learned:
                self._limit = 2.3 * median(self._recent)

    def seed(self, samples: Iterable[tuple[int, float]]) -> None:
        if not self.learned:
            for size, seconds in samples:
                self.observe(size, seconds)
