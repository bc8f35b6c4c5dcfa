"""Every metric that llmtrace publishes."""

from functools import partial
from typing import Literal

from llmtrace._sinks.store import Family, Histogram, Number

# Steps of about 1.5, so that an interpolated p99 is close at any scale from 50 ms to 10 minutes.
SECONDS_BUCKETS = (
    *(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0),
    *(7.5, 10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 90.0, 120.0, 180.0, 300.0, 450.0, 600.0, 900.0),
)
RATIO_BUCKETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.5, 2.0)
BREAKER_STATE_VALUES = {"closed": 0, "half_open": 1, "open": 2}


def _counter(name: str, description: str, *labels: str) -> Family[Number]:
    return Family(f"llmtrace_{name}", "counter", description, labels, Number)


def _gauge(
    name: str, description: str, *labels: str, merge: Literal["sum", "max"] = "max"
) -> Family[Number]:
    return Family(f"llmtrace_{name}", "gauge", description, labels, Number, merge)


def _histogram(
    name: str, description: str, *labels: str, buckets: tuple[float, ...] = SECONDS_BUCKETS
) -> Family[Histogram]:
    new_series = partial(Histogram, buckets)
    return Family(f"llmtrace_{name}", "histogram", description, labels, new_series)


_MODEL = ("provider", "model")
_POLICY = (*_MODEL, "policy")

ATTEMPTS = _counter("attempts_total", "HTTP requests to a model.", *_POLICY, "enforced", "outcome")
CALLS = _counter(
    "calls_total", "Model calls, after all retries.", *_POLICY, "enforced", "outcome", "retried"
)
RETRIES = _counter("retries_total", "Retries of model calls.", *_MODEL, "reason", "by")
TOKENS = _counter("tokens_total", "Tokens, as the provider counted them.", *_MODEL, "type")
IN_FLIGHT = _gauge("in_flight", "Attempts in progress.", *_MODEL, merge="sum")

POOL_WAIT = _histogram("pool_wait_seconds", "Wait for a connection or a slot.", *_POLICY)
CONNECT = _histogram("connect_seconds", "TCP and TLS set-up of a new connection.", *_POLICY)
FIRST_TOKEN = _histogram(
    "first_token_seconds", "Wait for a stream's first output.", *_POLICY, "size", "effort"
)
IDLE = _histogram("idle_seconds", "A stream's longest wait after an output.", *_POLICY)
CONSUMER = _histogram("consumer_seconds", "Time that a stream waited for its reader.", *_POLICY)
DURATION = _histogram("duration_seconds", "Wall time of an attempt.", *_POLICY)

TOOL_CALLS = _counter("tool_calls_total", "Tool calls, after all retries.", "tool", "outcome")
STAGE = _histogram("stage_seconds", "Wall time of a step of a request.", "stage", "kind")

BUDGETS = _counter("budgets_total", "Budgets that ended.", "budget", "outcome")
BUDGET_WARNINGS = _counter("budget_warnings_total", "Budgets that reached their mark.", "budget")
BUDGET_USED = _histogram(
    "budget_used_ratio", "Share of a budget that was used.", "budget", buckets=RATIO_BUCKETS
)
UNACCOUNTED = _histogram("unaccounted_seconds", "Time in a budget and in no step.", "budget")

BREAKER_STATE = _gauge("breaker_state", "0 closed, 1 half open, 2 open.", "breaker", "enforced")
BREAKER_TRANSITIONS = _counter(
    "breaker_transitions_total", "Changes of a breaker's state.", "breaker", "enforced", "to"
)

_LIMIT = (*_MODEL, "phase", "enforced")
LIMIT = _gauge("limit_seconds", "The adaptive limit.", *_LIMIT, "size", "effort")
LIMIT_CUTS = _counter("limit_cuts_total", "Attempts that passed the adaptive limit.", *_LIMIT)
LIMIT_OVERLOADED = _gauge(
    "limit_overloaded", "1 while cuts stay high or the limit is at its ceiling.", *_LIMIT
)

INTERNAL_ERRORS = _counter("internal_errors_total", "Faults in llmtrace itself.", "where")
INFO = _gauge("info", "Always 1.", "version")
