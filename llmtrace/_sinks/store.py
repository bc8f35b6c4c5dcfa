"""This process's metric values, kept as plain numbers so that recording is an addition.

The numbers lie in private memory until `move_to` puts them where other workers can read them.
"""

import os
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, Literal, TypeAlias, TypeVar

MAX_LABEL_VALUES = 100
MAX_LABEL_LENGTH = 200
FREE_TEXT_LABELS = ("provider", "model", "policy", "tool", "budget", "stage", "breaker", "effort")

Cells: TypeAlias = "array[float] | memoryview[float]"
# Takes a series' name, label values and cells, and gives the cells to use from now on.
Place: TypeAlias = Callable[[str, tuple[str, ...], Cells], Cells]

_place: Place | None = None
_label_values: dict[str, set[str]] = {label: set() for label in FREE_TEXT_LABELS}


class Number:
    """One series of a counter or a gauge."""

    __slots__ = ("cells",)

    def __init__(self) -> None:
        self.cells: Cells = array("d", [0])

    @property
    def value(self) -> float:
        return self.cells[0]

    def inc(self, amount: float = 1.0) -> None:
        self.cells[0] += amount

    def set(self, value: float) -> None:
        self.cells[0] = value


class Histogram:
    """One series of a histogram. Its cells are a count for each bucket up to +Inf, then the sum."""

    __slots__ = ("bounds", "cells", "exemplars")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.cells: Cells = array("d", [0]) * (len(bounds) + 2)
        self.exemplars: dict[int, tuple[int, float, float]] = {}

    @property
    def counts(self) -> list[int]:
        return [int(count) for count in self.cells[:-1]]

    @property
    def sum(self) -> float:
        return self.cells[-1]

    def observe(self, value: float, trace_id: int = 0, unix_time: float = 0.0) -> None:
        bucket = bisect_left(self.bounds, value)
        cells = self.cells
        cells[bucket] += 1.0
        cells[-1] += value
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
        self.bounds: tuple[float, ...] = getattr(new_series(), "bounds", ())
        self.series: dict[tuple[str, ...], S] = {}
        self._new_series: Callable[[], S] = new_series
        FAMILIES.append(self)

    def labels(self, *values: str) -> S:
        series = self.series.get(values)
        if series is None:
            # tuple() of an iterator fails if another thread calls gc.get_objects() meanwhile.
            kept = (*map(bounded, self.label_names, values),)
            series = self.series.get(kept) or self._add(kept)
        return series

    def _add(self, values: tuple[str, ...]) -> S:
        series = self._new_series()
        if _place:
            series.cells = _place(self.name, values, series.cells)
        return self.series.setdefault(values, series)


FAMILIES: list["Family[Number] | Family[Histogram]"] = []

# Run before the values are read, to set the gauges that are derived from other state.
REFRESHERS: list[Callable[[], object]] = []


def bounded(label: str, value: str) -> str:
    """`value`, or "other" once a free-text label has had its share of values."""
    seen = _label_values.get(label)
    if seen is None or value in seen:
        return value
    return admit(seen, value[:MAX_LABEL_LENGTH].encode(errors="replace").decode())


def admit(seen: set[str], value: str) -> str:
    """`value` if it is in `seen` or there is room to add it, else "other"."""
    if len(seen) < MAX_LABEL_VALUES:
        seen.add(value)
    return value if value in seen else "other"


def move_to(place: Place) -> None:
    """Keep every series' cells, now and later, where `place` says."""
    global _place
    _place = place
    for family in FAMILIES:
        for values, series in family.series.copy().items():
            series.cells = place(family.name, values, series.cells)


def _leave_the_parents_values() -> None:
    """Start a forked child from zero, in its own memory. Gauges of inherited state stay."""
    global _place
    _place = None
    for family in FAMILIES:
        is_state = family.kind == "gauge" and family.merge == "max"
        for series in family.series.values():
            series.cells = array("d", series.cells if is_state else [0.0] * len(series.cells))
            if isinstance(series, Histogram):
                series.exemplars.clear()


# Not through _safety, which imports this module. Being the first such hook, it runs first.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_the_parents_values)
