"""The tables that the status page and the terminal summary both show."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest

from llmtrace._core.reasons import WITHDRAWN
from llmtrace._serve.snapshot import Snapshot
from llmtrace._sinks import catalog
from llmtrace._sinks.store import Family, Histogram, Number

PHASES = {
    "pool wait": catalog.POOL_WAIT,
    "connect": catalog.CONNECT,
    "first token": catalog.FIRST_TOKEN,
    "idle": catalog.IDLE,
    "reader": catalog.CONSUMER,
    "total": catalog.DURATION,
}
# A percentile is shown once five samples lie above it.
_SAMPLES_NEEDED = {99: 500, 95: 100}


def duration(seconds: float) -> str:
    if seconds < 0.00995:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.995:
        return f"{seconds:.2f} s"
    return f"{seconds:.1f} s" if seconds < 99.95 else f"{seconds:,.0f} s"


def is_failure(outcome: str) -> bool:
    return outcome != "ok" and outcome not in WITHDRAWN


@dataclass
class Timing:
    """Some series of a histogram, added up."""

    counts: list[float] = field(default_factory=list)
    total: float = 0.0

    @property
    def count(self) -> int:
        return int(sum(self.counts))

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def tail(self) -> str:
        """The bucket of the highest percentile that the samples support. No more is known of it."""
        percentile = next((p for p, least in _SAMPLES_NEEDED.items() if self.count >= least), None)
        if percentile is None:
            return ""
        bounds = catalog.SECONDS_BUCKETS
        bucket = bisect_left(list(accumulate(self.counts)), self.count * percentile / 100)
        if bucket == len(bounds):
            return f"p{percentile} > {bounds[-1]:g} s"
        scale, unit = (1000, "ms") if bounds[bucket] < 1 else (1, "s")
        low, high = (bounds[bucket - 1] if bucket else 0) * scale, bounds[bucket] * scale
        return f"p{percentile} {low:g}\N{EN DASH}{high:g} {unit}"


@dataclass
class Model:
    provider: str
    name: str
    outcomes: Counter[str]
    retries: Counter[str]
    tokens: Counter[str]
    phases: dict[str, Timing]


def models(snapshot: Snapshot) -> list[Model]:
    """Busiest first."""
    by = ("provider", "model")
    outcomes = tally(snapshot, catalog.CALLS, by, "outcome")
    retries = tally(snapshot, catalog.RETRIES, by, "reason")
    tokens = tally(snapshot, catalog.TOKENS, by, "type")
    phases = {phase: timings(snapshot, family, by) for phase, family in PHASES.items()}
    rows = [
        Model(
            key[0],
            key[1],
            outcomes[key],
            retries[key],
            tokens[key],
            {phase: found[key] for phase, found in phases.items() if key in found},
        )
        for key in sorted({*outcomes, *phases["total"]})
    ]
    return sorted(rows, key=lambda row: -row.outcomes.total())


def tally(
    snapshot: Snapshot, family: Family[Number], by: tuple[str, ...], label: str
) -> defaultdict[tuple[str, ...], Counter[str]]:
    """For each combination of the labels `by`, the counts by the values of `label`."""
    counts: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for labels, series in snapshot.of(family):
        if count := int(series.cells[0]):
            counts[tuple(labels[name] for name in by)][labels[label]] += count
    return counts


def timings(
    snapshot: Snapshot, family: Family[Histogram], by: tuple[str, ...]
) -> dict[tuple[str, ...], Timing]:
    found: dict[tuple[str, ...], Timing] = {}
    for labels, series in snapshot.of(family):
        *counts, total = series.cells
        if any(counts):
            timing = found.setdefault(tuple(labels[name] for name in by), Timing())
            timing.counts = [a + b for a, b in zip_longest(timing.counts, counts, fillvalue=0.0)]
            timing.total += total
    return found
