"""The metrics and status of one or more processes at one moment."""

import time
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

from llmtrace._safety import guarded
from llmtrace._sinks import recorder, store
from llmtrace._sinks.status import Status, Waterfall

MAX_FLAGGED_REQUESTS = 50
MAX_ORDINARY_REQUESTS = 20


class Exemplar(Struct, frozen=True, array_like=True):
    unix_time: float
    bucket: int
    trace_id: str
    value: float


class Series(Struct, array_like=True):
    """`cells` is one value, or a histogram's bucket counts (not cumulative) and then its sum."""

    name: str
    labels: tuple[str, ...]
    cells: list[float]
    exemplars: list[Exemplar] = []


class Snapshot(Struct):
    series: list[Series] = []
    status: Status = Status()
    processes: int = 0
    unix_time: float = field(default_factory=time.time)

    def of(self, family: store.Family[Any]) -> list[tuple[dict[str, str], Series]]:
        """A metric's series, each with its labels by name."""
        found = [series for series in self.series if series.name == family.name]
        found.sort(key=lambda series: series.labels)
        return [(dict(zip(family.label_names, s.labels, strict=True)), s) for s in found]


def take() -> Snapshot:
    """This process alone."""
    refresh()
    series = [
        Series(family.name, labels, list(kept.cells), _exemplars(kept))
        for family in store.FAMILIES
        for labels, kept in family.series.copy().items()
    ]
    return Snapshot(series, guarded(recorder.status)() or Status(), processes=1)


def refresh() -> None:
    for refresher in store.REFRESHERS:
        guarded(refresher)()


def _exemplars(series: object) -> list[Exemplar]:
    if not isinstance(series, store.Histogram):
        return []
    return [
        Exemplar(unix_time, bucket, f"{trace_id:032x}", value)
        for bucket, (trace_id, value, unix_time) in series.exemplars.copy().items()
    ]


def merge(snapshots: Iterable[Snapshot], admitted: dict[str, set[str]] | None = None) -> Snapshot:
    """Several processes as one.

    `admitted` holds the values that each free-text label keeps, and is added to. Pass the same one
    each time, or a count could move between a named series and "other".
    """
    snapshots = list(snapshots)
    admitted = {} if admitted is None else admitted
    families = {family.name: family for family in store.FAMILIES}
    merged: dict[tuple[str, tuple[str, ...]], Series] = {}
    for series in (series for snapshot in snapshots for series in snapshot.series):
        family = families.get(series.name)
        if family is None or not _fits(family, series):
            continue
        labels = tuple(
            store.admit(admitted.setdefault(label, set()), value)
            if label in store.FREE_TEXT_LABELS
            else value
            for label, value in zip(family.label_names, series.labels, strict=True)
        )
        empty = Series(series.name, labels, [0.0] * len(series.cells))
        _add(merged.setdefault((series.name, labels), empty), series, family.merge)
    status = Status(
        tuple(call for snapshot in snapshots for call in snapshot.status.in_flight),
        _newest(request for snapshot in snapshots for request in snapshot.status.requests),
    )
    return Snapshot(list(merged.values()), status, sum(s.processes for s in snapshots))


def remains(snapshot: Snapshot) -> Snapshot:
    """What still holds once the process is dead: no gauges, and no calls in flight."""
    gauges = {family.name for family in store.FAMILIES if family.kind == "gauge"}
    series = [series for series in snapshot.series if series.name not in gauges]
    return Snapshot(series, Status(requests=snapshot.status.requests))


def _fits(family: store.Family[Any], series: Series) -> bool:
    """False for some series of another llmtrace version, as after a reload."""
    cells = len(family.bounds) + 2 if family.bounds else 1
    return len(series.labels) == len(family.label_names) and len(series.cells) == cells


def _add(total: Series, part: Series, how: str) -> None:
    for index, value in enumerate(part.cells):
        if how == "max":
            total.cells[index] = max(total.cells[index], value)
        elif value:
            # In whole millionths the order of adding changes nothing. A sum that fell by its last
            # bit when a worker died would be a counter reset to Prometheus.
            total.cells[index] = round(total.cells[index] + round(value, 6), 6)
    if part.exemplars:
        oldest_first = sorted(total.exemplars + part.exemplars, key=lambda e: e.unix_time)
        total.exemplars = list({exemplar.bucket: exemplar for exemplar in oldest_first}.values())


def _newest(requests: Iterable[Waterfall]) -> tuple[Waterfall, ...]:
    """Oldest first. Ordinary requests never push out flagged ones."""
    ordered = sorted(requests, key=lambda request: request.unix_time)
    flagged = [request for request in ordered if request.flags][-MAX_FLAGGED_REQUESTS:]
    ordinary = [request for request in ordered if not request.flags][-MAX_ORDINARY_REQUESTS:]
    return tuple(sorted(flagged + ordinary, key=lambda request: request.unix_time))
