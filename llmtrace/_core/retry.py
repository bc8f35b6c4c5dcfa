"""Whether to try again, and after how long."""

from collections import deque

from llmtrace._core.policy import Rules
from llmtrace._core.reasons import Reason, is_transient

RETRY_SHARE = 0.2
RETRIES_ALWAYS_ALLOWED = 10
WINDOW_SECONDS = 10


def backoff(rules: Rules, attempt: int, jitter: float) -> float:
    """The wait after attempt number `attempt`, for a `jitter` drawn from 0 to 1."""
    return jitter * min(rules.max_wait, rules.base_wait * 2.0 ** min(attempt - 1, 32))


def wait_before_retry(
    rules: Rules,
    attempt: int,
    reason: Reason,
    *,
    streamed: bool,
    status: int | None,
    retry_after: float | None,
    jitter: float,
) -> float | None:
    """The wait before the next attempt, or None if the rules allow none."""
    if attempt >= rules.max_attempts or not is_transient(reason, status):
        return None
    # Such a call may have run, and been billed.
    if reason == "total_timeout" and (streamed or not rules.resend_unstreamed):
        return None
    if retry_after is not None and retry_after > rules.max_wait:
        return None
    return max(retry_after or 0.0, backoff(rules, attempt, jitter))


class RetryAllowance:
    """Holds retries to a share of recent calls, so that an outage does not multiply the load."""

    def __init__(self) -> None:
        # One [second, calls] pair for each second, so memory does not grow with the rate.
        self._calls: deque[list[int]] = deque(maxlen=WINDOW_SECONDS)
        self._retry_times: deque[float] = deque()

    def count_call(self, now: float) -> None:
        second = int(now)
        if self._calls and self._calls[-1][0] >= second:
            self._calls[-1][1] += 1
        else:
            self._calls.append([second, 1])

    def take(self, now: float) -> bool:
        horizon = now - WINDOW_SECONDS
        while self._retry_times and self._retry_times[0] <= horizon:
            self._retry_times.popleft()
        calls = sum(count for second, count in self._calls if second > horizon)
        if len(self._retry_times) + 1 > max(RETRIES_ALWAYS_ALLOWED, RETRY_SHARE * calls):
            return False
        self._retry_times.append(now)
        return True
