"""Recording rules: what happened in each minute, for alerts to add up over any window."""

from llmtrace._sinks import catalog
from mixin import thresholds
from mixin.promql import growth, select, total

MODEL = "job, provider, model"
PROMPT = f"{MODEL}, size, effort"

CALLS = "model:llmtrace_calls:increase1m"
RETRIES = "model:llmtrace_retries:increase1m"
POOL_WAITS = "model:llmtrace_pool_wait_seconds_bucket:increase1m"
FIRST_TOKENS = "size:llmtrace_first_token_seconds_bucket:increase1m"
FIRST_TOKEN_QUANTILE = "size:llmtrace_first_token_seconds:quantile"
TOOL_CALLS = "tool:llmtrace_tool_calls:increase1m"
BUDGETS = "budget:llmtrace_budgets:increase1m"
WARNINGS = "budget:llmtrace_budget_warnings:increase1m"
WATCHED = "budget:llmtrace_watched:increase1m"
BREAKER_TRIPS = "breaker:llmtrace_breaker_trips:increase1m"
BREAKER_OPEN = "breaker:llmtrace_breaker_open:max1m"

ENFORCED = 'enforced="true"'
ANY_TIME = 'le="+Inf"'
SHORT_WAIT = f'le="{float(thresholds.POOL_WAIT_SECONDS)}"'


def duration(minutes: int) -> str:
    hours, rest = divmod(minutes, 60)
    return (f"{hours}h" if hours else "") + (f"{rest}m" if rest else "")


def count(recorded: str, by: str, minutes: int, offset: int = 0) -> str:
    """The events of the last `minutes`."""
    # Prometheus 2 includes a range's first instant and 3 does not; a second less suits both.
    window = f"[{duration(minutes - 1)}59s]" + (f" offset {duration(offset)}" if offset else "")
    return total(f"sum_over_time({recorded}{window})", by)


def _each_minute(by: str, metric: str, *matchers: str) -> str:
    return total(growth(select(metric, *matchers), step="1m", lookback="5m"), by)


def _first_token_quantile() -> str:
    window = thresholds.FIRST_TOKEN_WINDOW
    buckets = count(FIRST_TOKENS, f"{PROMPT}, le", window)
    streams = count(select(FIRST_TOKENS, ANY_TIME), PROMPT, window)
    return (
        f"histogram_quantile({thresholds.FIRST_TOKEN_QUANTILE}, {buckets})\n"
        f"and {streams} >= {thresholds.FIRST_TOKEN_AT_LEAST}"
    )


def recordings() -> dict[str, str]:
    """Expressions by recorded name, in the order in which they must be evaluated."""
    if thresholds.POOL_WAIT_SECONDS not in catalog.SECONDS_BUCKETS:
        raise ValueError(f"POOL_WAIT_SECONDS must be one of {catalog.SECONDS_BUCKETS}")
    breaker_state = select(catalog.BREAKER_STATE.name, ENFORCED)
    return {
        CALLS: _each_minute(f"{MODEL}, outcome, retried", catalog.CALLS.name),
        RETRIES: _each_minute(MODEL, catalog.RETRIES.name),
        POOL_WAITS: _each_minute(
            f"{MODEL}, le",
            f"{catalog.POOL_WAIT.name}_bucket",
            f'le=~"{float(thresholds.POOL_WAIT_SECONDS)}|.Inf"',
            f'policy!~"{thresholds.POOL_QUEUEING_POLICIES}"',
        ),
        FIRST_TOKENS: _each_minute(f"{PROMPT}, le", f"{catalog.FIRST_TOKEN.name}_bucket"),
        FIRST_TOKEN_QUANTILE: _first_token_quantile(),
        TOOL_CALLS: _each_minute("job, tool, outcome", catalog.TOOL_CALLS.name),
        BUDGETS: _each_minute("job, budget, outcome", catalog.BUDGETS.name),
        WARNINGS: _each_minute("job, budget", catalog.BUDGET_WARNINGS.name),
        # All that could have warned. A call outside any budget warns as budget="call".
        WATCHED: (
            f"{total(BUDGETS, 'job, budget')}\n"
            f'or label_replace({total(CALLS, "job")}, "budget", "call", "", "")'
        ),
        BREAKER_TRIPS: _each_minute(
            "job, breaker", catalog.BREAKER_TRANSITIONS.name, ENFORCED, 'to="open"'
        ),
        BREAKER_OPEN: f"max by (job, breaker) (max_over_time({breaker_state}[1m])) > bool 0",
    }
