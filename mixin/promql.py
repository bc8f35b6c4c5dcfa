"""The PromQL that dashboards and rules share, so that both mean the same by "failed"."""

from collections.abc import Iterable
from typing import get_args

from llmtrace._core import reasons
from llmtrace._sinks.catalog import INFO

# The provider answered promptly and said no. That is about the request, not about its health.
REJECTIONS = {"client_error", "content_filter"}
FAILURES = set(get_args(reasons.Reason)) - {"ok"} - reasons.WITHDRAWN - REJECTIONS


def outcome_in(outcomes: Iterable[str]) -> str:
    return f'outcome=~"{"|".join(sorted(outcomes))}"'


FAILED = outcome_in(FAILURES)
TIMED_OUT = outcome_in(reasons.TIMEOUTS)


def select(metric: str, *matchers: str) -> str:
    return f"{metric}{{{', '.join(matchers)}}}" if matchers else metric


def growth(counter: str, step: str, lookback: str, info: str = INFO.name) -> str:
    """How much each series of `counter` grew in the last `step`, its first value included.

    A series appears at its first increment, and increase() reads that value as the starting
    point: it would see 50 failures of a new kind as none. The three cases here are:

    1. The series was there a step ago: the difference. `lookback` bridges failed scrapes.
    2. It is new or was reset, in a process that was being scraped: its whole value.
    3. The process is new to Prometheus, and its counts may be weeks old: only what they gain.
    """
    now = f"last_over_time({counter}[{lookback}])"
    return (
        f"{now} - last_over_time({counter}[{lookback}] offset {step}) >= 0\n"
        f"or {now} and on (job, instance) last_over_time({info}[{lookback}] offset {step})\n"
        f"or increase({counter}[{step}])"
    )


def total(expression: str, by: str = "") -> str:
    if "\n" in expression:
        expression = "\n  " + expression.replace("\n", "\n  ") + "\n"
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"
