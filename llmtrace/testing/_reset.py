"""Keeps one test's faults from ruling the next."""

from llmtrace._breakers import circuits
from llmtrace._series import all_series


def reset() -> None:
    """Forget every breaker, retry allowance and learned limit. Metrics keep their counts."""
    circuits.clear()
    all_series.clear()
