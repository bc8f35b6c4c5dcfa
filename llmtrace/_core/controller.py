"""What the timeout controllers share: their input checks and their overload signal."""

from collections.abc import Iterable
from math import inf
from random import Random

CALLS_TO_LEARN = 20


def check_bounds(floor: float, ceiling: float, initial: float) -> None:
    if not 0 < floor <= ceiling < inf:
        raise ValueError(f"expected 0 < floor <= ceiling, both finite, got {floor} and {ceiling}")
    if not 0 < initial < inf:
        raise ValueError(f"initial must be a finite number of seconds above 0, got {initial}")


def check_call(size: int, seconds: float = 0.0) -> None:
    if not 0 <= size < 2**63:
        raise ValueError(f"size must be a number of bytes from 0 to 2**63, got {size}")
    if not 0 <= seconds < inf:
        raise ValueError(f"seconds must be a finite number, 0 or more, got {seconds}")


def pick_seeds(samples: Iterable[tuple[int, float]], most: int) -> list[tuple[int, float]]:
    """At most `most` of the samples, mixed so that sorted input does not look like a trend."""
    seeds = list(samples)
    for size, seconds in seeds:
        check_call(size, seconds)
    return Random(0).sample(seeds, min(most, len(seeds)))


class Overload:
    """On while many recent calls passed their limit, or most had the ceiling for a limit."""

    __slots__ = ("_at_ceiling", "_cut", "on")

    def __init__(self) -> None:
        self.on = False
        self._cut = 0.0
        self._at_ceiling = 0.0

    def add(self, cut: bool, at_ceiling: bool) -> None:
        self._cut += (cut - self._cut) / 50
        self._at_ceiling += (at_ceiling - self._at_ceiling) / 20
        # It goes off at lower shares than it comes on, so that an alert does not flap.
        if self.on:
            self.on = self._cut > 0.08 or self._at_ceiling > 0.3
        else:
            self.on = self._cut > 0.15 or self._at_ceiling > 0.5
