"""This process's metric values, kept as plain numbers so that recording is an addition."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

MAX_LABEL_VALUES = 100
MAX_LABEL_LENGTH = 200
FREE_TEXT_LABELS = ("provider", "model", "policy", "tool", "budget", "stage", "breaker", "effort")

_label_values: dict[str, set[str]] = {label: set() for label in FREE_TEXT_LABELS}


class Number:
    """One series of a counter or a gauge."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0.0

    def inc(self, amount: float = 1) -> None:
        self.value += amount

    def set(self, value: float) -> None:
        self.value = value


class Histogram:
    """One series of a histogram. `counts` is not cumulative, and ends with the +Inf bucket."""

    __slots__ = ("bounds", "counts", "exemplars", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.exemplars: dict[int, tuple[int, float, float]] = {}
        self.sum = 0.0

    def observe(self, value: float, trace_id: int = 0, unix_time: float = 0.0) -> None:
        bucket = bisect_left(self.bounds, value)
        self.counts[bucket] += 1
        self.sum += value
        if trace_id:
            self.exemplars[bucket] = (trace_id, value, unix_time)


S = TypeVar("S", Number, Histogram)


class Family(Generic[S]):
    """A metric and its series. `merge` says how the workers' gauges combine."""

    def __init__(
        self,
        name: str,
        kind: Literal["counter", "gauge", "histogram"],
        description: str,
        label_names: tuple[str, ...],
        new_series: Callable[[], S],
        merge: Literal["sum", "max"] = "sum",
    ) -> None:
        self.name = name
        self.kind = kind
        self.description = description
        self.label_names = label_names
        self.merge = merge
        self.series: dict[tuple[str, ...], S] = {}
        self._new_series: Callable[[], S] = new_series
        FAMILIES.append(self)

    def labels(self, *values: str) -> S:
        series = self.series.get(values)
        if series is None:
            kept = tuple(map(bounded, self.label_names, values))
            series = self.series.get(kept) or self.series.setdefault(kept, self._new_series())
        return series


FAMILIES: list["Family[Number] | Family[Histogram]"] = []

# Run before the values are read, to set the gauges that are derived from other state.
REFRESHERS: list[Callable[[], object]] = []


def bounded(label: str, value: str) -> str:
    """`value`, or "other" once a free-text label has had its share of values."""
    seen = _label_values.get(label)
    if seen is None or value in seen:
        return value
    value = value[:MAX_LABEL_LENGTH].encode(errors="replace").decode()
    if len(seen) < MAX_LABEL_VALUES:
        seen.add(value)
    return value if value in seen else "other"
