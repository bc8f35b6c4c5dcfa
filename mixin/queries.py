"""Dashboard queries. They read the raw metrics, so they work without the recording rules."""

from typing import Any

from llmtrace._sinks import catalog
from llmtrace._sinks.store import Family
from mixin.promql import growth, select, total

MODEL_VARIABLES = ("provider", "model", "policy")
VARIABLES = (*MODEL_VARIABLES, "budget")


def chosen(label: str) -> str:
    # Grafana's default escaping leaves a double quote as it is in many versions. In a raw
    # string, the regex format is right for any value without a backtick.
    return f"{label}=~`${{{label}:regex}}`"


def series(family: Family[Any], *matchers: str, suffix: str = "", ignore: str = "") -> str:
    """A selector that obeys each variable that the metric has a label for."""
    labels = [label for label in VARIABLES if label in family.label_names and label != ignore]
    return select(family.name + suffix, *map(chosen, ["job", *labels]), *matchers)


def each_step(counter: str, by: str = "") -> str:
    """The events between one point of a graph and the next."""
    return total(growth(counter, "$__interval", "$__rate_interval", series(catalog.INFO)), by)


def per_minute(counter: str, by: str = "") -> str:
    return f"{each_step(counter, by)} * 60000 / $__interval_ms"


def in_range(counter: str) -> str:
    """The events in the dashboard's time range."""
    return f"(sum_over_time({each_step(counter)}[$__range:$__interval]) or vector(0))"


def share(part: str, whole: str) -> str:
    return f"{part}\n/ ({whole} > 0)"


def rate(histogram: Family[Any], suffix: str, by: str, *matchers: str) -> str:
    return total(f"rate({series(histogram, *matchers, suffix=suffix)}[$__rate_interval])", by)


def quantile(fraction: float, histogram: Family[Any], by: str, *matchers: str) -> str:
    return f"histogram_quantile({fraction}, {rate(histogram, '_bucket', f'{by}, le', *matchers)})"


def quantile_in_range(fraction: float, histogram: Family[Any]) -> str:
    buckets = total(f"rate({series(histogram, suffix='_bucket')}[$__range])", "le")
    return f"histogram_quantile({fraction}, {buckets})"


def highest(gauge: Family[Any], by: str, *matchers: str) -> str:
    """The highest value between one point and the next, so that a short spell is not missed."""
    return f"max by ({by}) (max_over_time({series(gauge, *matchers)}[$__interval]))"
