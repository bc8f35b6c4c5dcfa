"""Whether a call has a fair chance in the time left."""

from collections import deque

SAMPLES_NEEDED = 20
SAMPLES_KEPT = 50
# Refused calls add no samples, so old ones must lapse or the refusals would never end.
RECENT_SECONDS = 300.0


class RecentTimes:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=SAMPLES_KEPT)

    def add(self, now: float, seconds: float) -> None:
        self._samples.append((now, seconds))

    def fits(self, now: float, time_left: float) -> bool:
        """False if no time is left, or if the p10 of enough recent samples is above it."""
        if time_left <= 0:
            return False
        recent = within = 0
        for when, seconds in reversed(tuple(self._samples)):
            if when < now - RECENT_SECONDS:
                break
            recent += 1
            within += seconds <= time_left
            if within * 10 >= SAMPLES_KEPT:
                return True
        return recent < SAMPLES_NEEDED or within * 10 >= recent
