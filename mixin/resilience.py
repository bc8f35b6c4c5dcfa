"""What timeouts, retries, breakers and the adaptive limit are doing, and whether it helps."""

from grafana_foundation_sdk.models import units

from llmtrace._sinks import catalog
from mixin.panels import Panel, events, graph, percentiles, query, stat, timeline
from mixin.promql import FAILED, TIMED_OUT
from mixin.queries import each_step, highest, in_range, quantile, series, share

BREAKER_COLORS = {"closed": "green", "half_open": "yellow", "open": "red"}

RETRIED = series(catalog.CALLS, 'retried="true"')
RESCUED = series(catalog.CALLS, 'retried="true"', 'outcome="ok"')
# Retries have no policy label, so their denominator must not be narrowed by one.
CALLS_OF_ANY_POLICY = series(catalog.CALLS, ignore="policy")


def rows() -> dict[str, list[Panel]]:
    return {
        "In the time range": _totals(),
        "Timeouts": _timeouts(),
        "Retries": _retries(),
        "Breakers": _breakers(),
        "Adaptive limit": _adaptive_limit(),
        "Tools": _tools(),
    }


def _totals() -> list[Panel]:
    return [
        stat(
            "Retries",
            "By llmtrace and by the SDKs.",
            units.Short,
            in_range(series(catalog.RETRIES)),
        ),
        stat("Saved by a retry", "Retried calls that ended ok.", units.Short, in_range(RESCUED)),
        stat(
            "Retry success",
            "The share of retried calls that ended ok.",
            units.PercentUnit,
            share(in_range(RESCUED), in_range(RETRIED)),
        ),
        stat(
            "Refused by a breaker",
            "Model calls that were never sent.",
            units.Short,
            in_range(series(catalog.CALLS, 'outcome="breaker_open"')),
            red_from=1,
        ),
    ]


def _timeouts() -> list[Panel]:
    return [
        events(
            "Timeouts by phase",
            "Attempts, including adaptive cuts and others that a retry made good.",
            series(catalog.ATTEMPTS, TIMED_OUT),
            "outcome",
        ),
        events(
            "Timeouts that reached the caller",
            "Calls whose last outcome was a timeout.",
            series(catalog.CALLS, TIMED_OUT),
            "outcome",
        ),
    ]


def _retries() -> list[Panel]:
    retries = each_step(series(catalog.RETRIES), "reason, by")
    retried = each_step(RETRIED, "provider, model")
    rescued = f"({each_step(RESCUED, 'provider, model')} or 0 * {retried})"
    return [
        graph(
            "Retry rate by reason",
            "Retries for each call, and who made them.",
            units.PercentUnit,
            query(
                f"{retries}\n/ on () group_left () ({each_step(CALLS_OF_ANY_POLICY)} > 0)",
                "{{reason}} ({{by}})",
            ),
        ),
        graph(
            "Success after retry",
            "The share of retried calls that ended ok. When it is low, retries only add load.",
            units.PercentUnit,
            query(share(rescued, retried), "{{provider}} {{model}}"),
        ),
    ]


def _breakers() -> list[Panel]:
    states = {
        value: (state.replace("_", " "), BREAKER_COLORS[state])
        for state, value in catalog.BREAKER_STATE_VALUES.items()
    }
    return [
        timeline(
            "Breaker timeline",
            "The worst state in any process. A shadow breaker refuses nothing.",
            catalog.BREAKER_STATE,
            "breaker",
            states,
        ),
        events(
            "Breaker trips",
            "Each process has its own breakers, and a failed round of probes trips one again.",
            series(catalog.BREAKER_TRANSITIONS, 'to="open"'),
            "breaker, enforced",
        ),
    ]


def _adaptive_limit() -> list[Panel]:
    limits = highest(catalog.LIMIT, "model, size, effort", 'phase="first_token"')
    latency = quantile(0.99, catalog.FIRST_TOKEN, "model, size, effort")
    return [
        graph(
            "Adaptive limit against latency",
            "The first-token limit, enforced or in shadow, should follow the p99 from above.",
            units.Seconds,
            query(limits, "limit {{model}} {{size}} {{effort}}"),
            query(latency, "p99 {{model}} {{size}} {{effort}}").exemplar(True),
        ),
        events(
            "Adaptive cuts",
            "Attempts that passed the limit. Where it is not enforced, they ran on.",
            series(catalog.LIMIT_CUTS),
            "model, phase, enforced",
        ),
        timeline(
            "Controller state",
            "Overloaded while the limit is at its ceiling or cuts stay high.",
            catalog.LIMIT_OVERLOADED,
            "model, phase",
            {0: ("normal", "green"), 1: ("overloaded", "red")},
        ),
    ]


def _tools() -> list[Panel]:
    return [
        events(
            "Tool failures",
            "After all retries.",
            series(catalog.TOOL_CALLS, FAILED),
            "tool, outcome",
        ),
        percentiles("Tool time", "Wall time of tool calls.", catalog.STAGE, "stage", 'kind="tool"'),
    ]
