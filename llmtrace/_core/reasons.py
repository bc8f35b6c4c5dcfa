"""The closed vocabulary of outcomes, retry reasons and `Failure.reason`."""

from typing import Literal

Reason = Literal[
    "ok",
    "connect_error",
    "connect_timeout",
    "pool_timeout",
    "first_token_timeout",
    "idle_timeout",
    "total_timeout",
    "budget",
    "rate_limited",
    "server_error",
    "client_error",
    "disconnected",
    "truncated",
    "content_filter",
    "breaker_open",
    "abandoned",
    "cancelled",
    "other",
]

TIMEOUTS: frozenset[Reason] = frozenset(
    {"connect_timeout", "pool_timeout", "first_token_timeout", "idle_timeout", "total_timeout"}
)

# The caller walked away, so nothing failed.
WITHDRAWN: frozenset[Reason] = frozenset({"abandoned", "cancelled"})

# The far side is unwell. Only these count against a breaker.
OUTAGES: frozenset[Reason] = frozenset(
    {
        "connect_error",
        "connect_timeout",
        "first_token_timeout",
        "idle_timeout",
        "total_timeout",
        "server_error",
        "disconnected",
        "truncated",
    }
)


def reason_for_status(status: int) -> Reason:
    if status == 429:
        return "rate_limited"
    if status >= 500:
        return "server_error"
    return "client_error" if status >= 400 else "ok"


def is_transient(reason: Reason, status: int | None = None) -> bool:
    """Whether the same request could succeed if it were sent again."""
    return reason in OUTAGES or reason == "rate_limited" or status == 408
