"""The metrics in prometheus-client's terms."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.samples import Exemplar
from prometheus_client.utils import floatToGoString

from llmtrace._serve.snapshot import Series, Snapshot
from llmtrace._sinks.store import FAMILIES


def metrics(snapshot: Snapshot) -> Iterator[Metric]:
    for family in FAMILIES:
        metric = Metric(family.name.removesuffix("_total"), family.description, family.kind)
        edges = [floatToGoString(bound) for bound in (*family.bounds, float("inf"))]  # type: ignore[no-untyped-call]
        for labels, series in snapshot.of(family):
            if family.kind == "histogram":
                _add_histogram(metric, labels, series, edges)
            else:
                metric.add_sample(family.name, labels, series.cells[0])
        yield metric


def _add_histogram(
    metric: Metric, labels: dict[str, str], series: Series, edges: list[str]
) -> None:
    *counts, total = series.cells
    exemplars = {
        kept.bucket: Exemplar({"trace_id": kept.trace_id}, kept.value, kept.unix_time or None)
        for kept in series.exemplars
    }
    for bucket, (edge, count) in enumerate(zip(edges, accumulate(counts), strict=True)):
        exemplar = exemplars.get(bucket)
        metric.add_sample(f"{metric.name}_bucket", {**labels, "le": edge}, count, None, exemplar)
    metric.add_sample(f"{metric.name}_count", labels, sum(counts))
    metric.add_sample(f"{metric.name}_sum", labels, total)
