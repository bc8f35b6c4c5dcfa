"""What the timeout controllers share."""

from math import inf


def check_bounds(floor: float, ceiling: float, initial: float) -> None:
    if not 0 < floor <= ceiling < inf:
        raise ValueError(f"expected 0 < floor <= ceiling, both finite, got {floor} and {ceiling}")
    if not 0 < initial < inf:
        raise ValueError(f"initial must be a finite number of seconds above 0, got {initial}")


def check_call(size: int, seconds: float = 0.0) -> None:
    if not 0 <= size < inf:
        raise ValueError(f"size must be a finite number of bytes, 0 or more, got {size}")
    if not 0 <= seconds < inf:
        raise ValueError(f"seconds must be a finite number, 0 or more, got {seconds}")


class CutShare:
    """Whether cuts stay high: on from a fifth of about the last 50 calls, off below a tenth."""

    def __init__(self) -> None:
        self.high = False
        self._share = 0.0

    def add(self, cut: bool) -> None:
        self._share += (cut - self._share) / 50
        self.high = self._share > (0.1 if self.high else 0.2)
