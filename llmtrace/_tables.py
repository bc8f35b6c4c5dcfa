"""State kept for each model or tool, whose names come from outside and so need a bound."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from llmtrace._safety import state_lock
from llmtrace._sinks.store import Family, Number

K = TypeVar("K")
V = TypeVar("V")

MAX_ENTRIES = 1_000


class Table(dict[K, V]):
    """Makes each entry on first use. When it is full, the oldest gives way."""

    def __init__(self, make: Callable[[K], V]) -> None:
        self._make = make

    def __missing__(self, key: K) -> V:
        value = self._make(key)
        with state_lock:
            if len(self) >= MAX_ENTRIES:
                del self[next(iter(self))]
            return self.setdefault(key, value)


def publish_highest(
    gauge: Family[Number], readings: Iterable[tuple[tuple[str, ...], float]]
) -> None:
    """Set a gauge from a table. Entries that share their labels give the highest of them."""
    highest = dict.fromkeys(list(gauge.series.values()), 0.0)
    for labels, value in readings:
        series = gauge.labels(*labels)
        highest[series] = max(value, highest.get(series, 0.0))
    for series, value in highest.items():
        series.set(value)
