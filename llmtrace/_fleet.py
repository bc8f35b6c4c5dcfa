"""A warm start for the adaptive limit, from what the whole fleet has seen lately."""

from llmtrace._core.controller import CALLS_TO_LEARN
from llmtrace._core.sizes import TYPICAL_SIZES
from llmtrace._metrics_reader import Prometheus, ReadError
from llmtrace._safety import log
from llmtrace._sinks.catalog import FIRST_TOKEN

WINDOW = "1h"
TIMEOUT = 3.0
SAMPLES_PER_CLASS = 40


def fleet_samples(prometheus_url: str) -> dict[tuple[str, str, str], list[tuple[int, float]]]:
    """First-token samples for `seed()`, by provider, model and effort. Blocks; {} on a failure."""
    prometheus = Prometheus(prometheus_url, WINDOW, TIMEOUT)
    try:
        histograms = prometheus.histograms(FIRST_TOKEN.name, "provider", "model", "effort", "size")
    except ReadError as error:
        log.warning("no warm start from prometheus_url: %s", error)
        return {}
    shares = [(index + 0.5) / SAMPLES_PER_CLASS for index in range(SAMPLES_PER_CLASS)]
    samples: dict[tuple[str, str, str], list[tuple[int, float]]] = {}
    for (provider, model, effort, size), buckets in histograms.items():
        if size in TYPICAL_SIZES and buckets.count >= CALLS_TO_LEARN:
            # Upper edges, since a class is wide and the slowest calls were cut, not recorded.
            samples.setdefault((provider, model, effort), []).extend(
                (TYPICAL_SIZES[size], buckets.bound_above(share)) for share in shares
            )
    return samples
