"""The limits on one HTTP request, and which of them runs out next."""

from math import inf

from msgspec import Struct

from llmtrace._core.policy import Rules
from llmtrace._core.reasons import Reason
from llmtrace._core.timeline import Timeline


class Limits(Struct):
    # Moments on the clock.
    end: float
    end_reason: Reason = "budget"
    first_token_by: float = inf
    # Lengths of time spent waiting on the provider.
    connect: float = inf
    first_token: float = inf
    idle: float = inf
    # Where `first_token` moves to if there is no retry to cut the attempt for.
    first_token_ceiling: float = inf
    # The part of the present wait that heartbeats have made up for.
    excused: float = 0.0

    def next(self, timeline: Timeline, now: float) -> tuple[float, Reason]:
        """When the request must be cut if no output comes, and why."""
        quiet_since = now - timeline.waited(now) + self.excused
        reason: Reason
        if timeline.first_token is None:
            when = min(quiet_since + self.first_token, self.first_token_by)
            reason = "first_token_timeout"
        else:
            when, reason = quiet_since + self.idle, "idle_timeout"
        return (when, reason) if when < self.end else (self.end, self.end_reason)

    def keep_only_total(self) -> None:
        self.first_token = self.first_token_ceiling = self.first_token_by = self.idle = inf


def limits_for(
    rules: Rules,
    *,
    streamed: bool,
    call_start: float,
    now: float,
    deadline: float,
    own_timeout: float,
    first_token: float,
    idle: float,
) -> Limits:
    """An attempt's limits. `first_token` and `idle` are what the controllers now advise."""
    total = rules.total if streamed else min(rules.total_unstreamed, own_timeout)
    end = (call_start if rules.across_attempts else now) + total
    limits = Limits(deadline) if deadline <= end else Limits(end, "total_timeout")
    limits.connect = rules.connect
    if streamed:
        limits.first_token = limits.first_token_ceiling = min(
            rules.longest_first_token, own_timeout
        )
        limits.idle = min(rules.longest_idle, own_timeout)
        if rules.first_token == "adaptive":
            limits.first_token = min(limits.first_token, first_token)
        if rules.idle == "adaptive":
            limits.idle = min(limits.idle, idle)
        if rules.across_attempts:
            limits.first_token_by = call_start + rules.longest_first_token
    return limits
