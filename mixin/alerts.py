"""The alerts. Their numbers are in `thresholds.py`, their runbooks in `alerts/runbooks.md`."""

from collections.abc import Iterator
from typing import Any

from llmtrace._sinks import catalog
from mixin import recordings as recorded
from mixin import thresholds
from mixin.promql import FAILED, TIMED_OUT, select
from mixin.recordings import MODEL, count, duration
from mixin.thresholds import Share

Rule = dict[str, Any]

BUDGET = "job, budget"
PERCENT = "{{ $value | humanizePercentage }}"
THE_MODEL = "{{ $labels.provider }} {{ $labels.model }}"


def alerts() -> Iterator[Rule]:
    for group in (_failures, _latency, _retries, _breakers, _pools, _llmtrace_itself):
        yield from group()


def _alert(
    name: str,
    summary: str,
    description: str,
    expression: str,
    hold: int = 0,
    severity: str = "warning",
    **labels: str,
) -> Rule:
    name = f"Llmtrace{name}"
    return {
        "alert": name,
        "expr": expression,
        **({"for": duration(hold)} if hold else {}),
        "labels": {"severity": severity, **labels},
        "annotations": {
            "summary": summary,
            "description": "{{ with $labels.job }}{{ . }}: {{ end }}" + description,
            "runbook_url": f"{thresholds.RUNBOOKS}#{name.lower()}",
        },
    }


def _share(bad: str, of: str, by: str, limit: Share) -> str:
    """The share of bad events, where it is above the limit."""
    return (
        f"({count(bad, by, limit.window)} >= {limit.at_least})\n"
        f"/ {count(of, by, limit.window)} > {limit.share:g}"
    )


def _share_alert(
    name: str,
    summary: str,
    events: str,
    bad: str,
    limit: Share,
    of: str = recorded.CALLS,
    by: str = MODEL,
    severity: str = "warning",
) -> Rule:
    description = f"{PERCENT} of {events} in the last {duration(limit.window)}."
    return _alert(name, summary, description, _share(bad, of, by, limit), limit.hold, severity)


def _burn_alerts(
    name: str, summary: str, events: str, of: str, matcher: str, by: str, objective: float
) -> Iterator[Rule]:
    bad = select(of, matcher)
    for burn in thresholds.BURNS:
        share = burn.factor * (1 - objective)
        long = _share(bad, of, by, Share(share, burn.long, thresholds.BURN_AT_LEAST))
        short = _share(bad, of, by, Share(share, burn.short, at_least=1))
        yield _alert(
            name,
            summary,
            f"{PERCENT} of {events} in the last {duration(burn.long)}.",
            f"{long}\nand\n{short}",
            burn.hold,
            burn.severity,
            window=duration(burn.long),
        )


def _failures() -> Iterator[Rule]:
    yield from _burn_alerts(
        "CallsFailing",
        "Model calls are failing, even after their retries.",
        f"calls to {THE_MODEL} failed",
        recorded.CALLS,
        FAILED,
        MODEL,
        thresholds.CALL_OBJECTIVE,
    )
    yield from _burn_alerts(
        "BudgetsExceeded",
        "Requests are running out of time.",
        "{{ $labels.budget }} budgets were exceeded",
        recorded.BUDGETS,
        'outcome="exceeded"',
        BUDGET,
        thresholds.BUDGET_OBJECTIVE,
    )
    yield _share_alert(
        "CallsRejected",
        "The provider rejects most calls.",
        f"calls to {THE_MODEL} got a 4xx other than 429",
        select(recorded.CALLS, 'outcome="client_error"'),
        thresholds.REJECTED,
        severity="critical",
    )
    yield _share_alert(
        "StreamsTruncated",
        "Answers are stopping half-way.",
        f"calls to {THE_MODEL} were cut short",
        select(recorded.CALLS, 'outcome="truncated"'),
        thresholds.TRUNCATED,
    )
    yield _share_alert(
        "ToolFailing",
        "A tool is failing, even after its retries.",
        "calls to {{ $labels.tool }} failed",
        select(recorded.TOOL_CALLS, FAILED),
        thresholds.TOOL_FAILURES,
        of=recorded.TOOL_CALLS,
        by="job, tool",
    )


def _latency() -> Iterator[Rule]:
    yield _share_alert(
        "TimeoutsHigh",
        "Model calls are timing out.",
        f"calls to {THE_MODEL} timed out",
        select(recorded.CALLS, TIMED_OUT),
        thresholds.TIMEOUTS,
    )

    baseline = thresholds.BASELINE_WINDOW, thresholds.BASELINE_OFFSET
    now = recorded.FIRST_TOKEN_QUANTILE
    past = f"{now}[{duration(baseline[0])}] offset {duration(baseline[1])}"
    yield _alert(
        "FirstTokenSlow",
        "The first token takes much longer than usual.",
        f"p{thresholds.FIRST_TOKEN_QUANTILE * 100:g} of the first token from {THE_MODEL} is "
        "{{ $value | humanizeDuration }} for {{ $labels.size }} prompts.",
        f"{now} > {thresholds.FIRST_TOKEN_FLOOR_SECONDS}\n"
        f"> {thresholds.FIRST_TOKEN_FACTOR} * quantile_over_time(0.5, {past})\n"
        f"and count_over_time({past}) >= {thresholds.BASELINE_AT_LEAST}",
        thresholds.FIRST_TOKEN_HOLD,
    )

    warned, watched, limit = recorded.WARNINGS, recorded.WATCHED, thresholds.WARNINGS
    yield _alert(
        "BudgetWarningsRising",
        "More requests are coming close to their deadline.",
        PERCENT + " of {{ $labels.budget }} budgets reached their warning mark"
        f" in the last {duration(limit.window)}.",
        f"{_share(warned, watched, BUDGET, limit)}\n"
        "unless\n"
        f"{count(warned, BUDGET, limit.window)}\n/ {count(watched, BUDGET, limit.window)}\n"
        f"<= {thresholds.WARNINGS_FACTOR} * {count(warned, BUDGET, *baseline)}\n"
        f"/ {count(watched, BUDGET, *baseline)}",
        limit.hold,
    )

    overloaded = select(catalog.LIMIT_OVERLOADED.name, recorded.ENFORCED)
    yield _alert(
        "AdaptiveLimitAtCeiling",
        "The adaptive limit has no more room to grow.",
        "the {{ $labels.phase }} limit for " + THE_MODEL + " is at its ceiling or keeps cutting.",
        # The gauge keeps its last value when the calls stop.
        f"max by ({MODEL}, phase) (last_over_time({overloaded}[2m])) == 1\n"
        f"and on ({MODEL}) {count(recorded.CALLS, MODEL, thresholds.CEILING_HOLD)} > 0",
        thresholds.CEILING_HOLD,
    )


def _retries() -> Iterator[Rule]:
    limit = thresholds.RETRY_STORM
    yield _alert(
        "RetryStorm",
        "Retries are adding to the provider's load.",
        f"retries added {PERCENT} to the calls to {THE_MODEL}"
        f" in the last {duration(limit.window)}.",
        _share(recorded.RETRIES, recorded.CALLS, MODEL, limit),
        limit.hold,
    )
    yield _share_alert(
        "RetriesNotHelping",
        "Most retried calls fail anyway.",
        f"retried calls to {THE_MODEL} failed",
        select(recorded.CALLS, 'retried="true"', FAILED),
        thresholds.RETRIES_WASTED,
        of=select(recorded.CALLS, 'retried="true"'),
    )


def _breakers() -> Iterator[Rule]:
    hold = thresholds.BREAKER_OPEN_HOLD
    yield _alert(
        "BreakerOpen",
        "A circuit breaker keeps refusing calls.",
        "breaker {{ $labels.breaker }} is open, and its probes keep failing.",
        # Only a call can close a breaker, so one that is no longer used stays open for ever.
        f"{recorded.BREAKER_OPEN} == 1\n"
        f"and {count(recorded.BREAKER_TRIPS, 'job, breaker', hold)} > 0",
        hold,
        "critical",
    )
    window = duration(thresholds.BREAKER_FLAP_WINDOW)
    yield _alert(
        "BreakerFlapping",
        "A circuit breaker keeps opening and closing.",
        "breaker {{ $labels.breaker }} opened and closed {{ $value }} times in " + f"{window}.",
        # Counting transitions would take one outage, seen by ten workers, for ten flaps.
        f"resets({recorded.BREAKER_OPEN}[{window}]) >= {thresholds.BREAKER_FLAPS}",
    )


def _pools() -> Iterator[Rule]:
    window = thresholds.POOL_TIMEOUTS_WINDOW
    timeouts = count(select(recorded.CALLS, 'outcome="pool_timeout"'), MODEL, window)
    yield _alert(
        "PoolExhausted",
        "Calls fail before they get a connection or a slot.",
        "{{ $value | humanize }} calls to " + THE_MODEL + " gave up waiting"
        f" in the last {duration(window)}.",
        f"{timeouts} >= {thresholds.POOL_TIMEOUTS_AT_LEAST}",
    )

    limit = thresholds.POOL_QUEUEING
    waits = count(select(recorded.POOL_WAITS, recorded.ANY_TIME), MODEL, limit.window)
    short = count(select(recorded.POOL_WAITS, recorded.SHORT_WAIT), MODEL, limit.window)
    yield _alert(
        "PoolQueueing",
        "Calls queue for a connection or a slot.",
        f"{PERCENT} of attempts to {THE_MODEL} queued for over"
        f" {thresholds.POOL_WAIT_SECONDS:g} s in the last {duration(limit.window)}.",
        f"({waits}\n- {short} >= {limit.at_least})\n/ {waits} > {limit.share:g}",
        limit.hold,
    )


def _llmtrace_itself() -> Iterator[Rule]:
    errors, window = catalog.INTERNAL_ERRORS.name, duration(thresholds.INTERNAL_ERRORS_WINDOW)
    yield _alert(
        "InternalErrors",
        "llmtrace's own bookkeeping is failing.",
        "llmtrace caught an error of its own in {{ $labels.where }}.",
        # Not from a recording, which would leave out errors at start-up, before the first scrape.
        f"sum by (job, where) (\n  increase({errors}[{window}]) > 0\n"
        f"  or {errors} unless last_over_time({errors}[5m] offset {window})\n) > 0",
    )

    info = catalog.INFO.name
    remembered = f"last_over_time({info}[{duration(thresholds.MISSING_MEMORY)}])"
    yield _alert(
        "MetricsMissing",
        "llmtrace's metrics are not arriving.",
        "no process reports llmtrace metrics, so no other alert can fire.",
        f"group by (job) ({remembered}) unless group by (job) ({info})\nor absent({remembered})",
        thresholds.MISSING_HOLD,
    )
