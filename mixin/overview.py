"""The first dashboard to open: what fails, whose fault it is, and which phase is slow."""

from grafana_foundation_sdk.models import units

from llmtrace._sinks import catalog
from mixin import thresholds
from mixin.panels import Panel, distribution, events, graph, percentiles, query, stacked, stat
from mixin.promql import FAILED, TIMED_OUT, outcome_in, total
from mixin.queries import each_step, in_range, per_minute, quantile_in_range, series, share

CAUSES = {
    "network": {"connect_error", "connect_timeout", "disconnected"},
    "provider": {
        *("first_token_timeout", "idle_timeout", "total_timeout"),
        *("rate_limited", "server_error", "truncated"),
    },
    "request rejected": {"client_error", "content_filter"},
    "own limits": {"pool_timeout", "budget", "breaker_open"},
    "unknown": {"other"},
}


def rows() -> dict[str, list[Panel]]:
    return {
        "In the time range": _totals(),
        "Errors": _errors(),
        "Traffic": _traffic(),
        "Before the answer": _before_the_answer(),
        "During the answer": _during_the_answer(),
        "First token": _first_token(),
    }


def _totals() -> list[Panel]:
    calls = in_range(series(catalog.CALLS))
    return [
        stat("Calls", "Model calls. A call and its retries count once.", units.Short, calls),
        stat(
            "Failed",
            "Calls that failed after all retries. Rejected and withdrawn calls are not failures.",
            units.PercentUnit,
            share(in_range(series(catalog.CALLS, FAILED)), calls),
            red_from=round(1 - thresholds.CALL_OBJECTIVE, 6),
        ),
        stat(
            "Timed out",
            "Calls that ended in a timeout of any phase.",
            units.PercentUnit,
            share(in_range(series(catalog.CALLS, TIMED_OUT)), calls),
            red_from=thresholds.TIMEOUTS.share,
        ),
        stat(
            "First token p99",
            "Over all chosen models and prompt sizes. Streams only.",
            units.Seconds,
            quantile_in_range(0.99, catalog.FIRST_TOKEN),
        ),
        stat(
            "Output tokens",
            "As the providers counted them.",
            units.Short,
            in_range(series(catalog.TOKENS, 'type="output"')),
        ),
        stat(
            "llmtrace errors",
            "Faults in llmtrace itself since the processes started. Figures may be incomplete.",
            units.Short,
            f"{total(series(catalog.INTERNAL_ERRORS))} or vector(0)",
            red_from=1,
        ),
    ]


def _errors() -> list[Panel]:
    by_cause = [
        query(per_minute(series(catalog.CALLS, outcome_in(outcomes))), cause)
        for cause, outcomes in CAUSES.items()
    ]
    failed = each_step(series(catalog.CALLS, FAILED), "provider, model")
    calls = each_step(series(catalog.CALLS), "provider, model")
    return [
        stacked(
            "Errors by cause",
            "Where to look first. Own limits are the pool, a budget or a breaker. Per minute.",
            units.Short,
            *by_cause,
            query(per_minute(series(catalog.TOOL_CALLS, FAILED)), "tool"),
        ),
        events(
            "Calls that did not end ok",
            "By the outcome after all retries.",
            series(catalog.CALLS, 'outcome!="ok"'),
            "outcome",
        ),
        graph(
            "Failed share by model",
            "The share that the burn-rate alert watches. A model that never failed has no line.",
            units.PercentUnit,
            query(share(failed, calls), "{{provider}} {{model}}"),
        ),
    ]


def _traffic() -> list[Panel]:
    return [
        events("Calls by model", "Counted as they end.", series(catalog.CALLS), "provider, model"),
        graph(
            "In flight",
            "Attempts in progress. A rise under steady traffic means that calls are hanging.",
            units.Short,
            query(total(series(catalog.IN_FLIGHT), "provider, model"), "{{provider}} {{model}}"),
        ),
        events("Tokens", "Input includes cached tokens.", series(catalog.TOKENS), "model, type"),
    ]


def _before_the_answer() -> list[Panel]:
    return [
        percentiles("Pool wait", "Your own queue for a connection or a slot.", catalog.POOL_WAIT),
        percentiles("Connect", "The network: TCP and TLS, for new connections.", catalog.CONNECT),
        percentiles("First token", "The provider's queue and prompt work.", catalog.FIRST_TOKEN),
    ]


def _during_the_answer() -> list[Panel]:
    return [
        percentiles("Idle", "The provider's longest pause in a stream.", catalog.IDLE),
        percentiles("Consumer", "Your own code, between reads of a stream.", catalog.CONSUMER),
        percentiles("Total", "An attempt from start to end.", catalog.DURATION),
    ]


def _first_token() -> list[Panel]:
    return [
        percentiles(
            "First token by prompt size",
            "If every size is slower, it is the provider. If none is, your prompts have grown.",
            catalog.FIRST_TOKEN,
            "size",
        ),
        distribution(
            "First token distribution",
            "A second band means that some requests take a slower path.",
            catalog.FIRST_TOKEN,
            units.Seconds,
        ),
    ]
