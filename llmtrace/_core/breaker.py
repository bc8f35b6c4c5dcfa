"""The circuit breaker. The caller supplies the time and the locking.

closed -> open        a trip rule fires
open -> half_open     the first call after the pause, so that no timer is needed
half_open -> closed   enough probes succeed
half_open -> open     too many probes fail for that to happen

Each admitted call holds a ticket that names the state which admitted it. A result that comes back
after that state has ended says nothing about the present one, and is dropped.
"""

from collections import deque
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llmtrace._core.reasons import OUTAGES, Reason
from llmtrace._core.validation import Count, Ratio, Seconds

State = Literal["closed", "open", "half_open"]
Verdict = Literal["good", "slow", "failed", "ignored"]


class BreakerRules(Struct, frozen=True, kw_only=True):
    breaker_rule: Annotated[Literal["ratio", "count"], Meta(description='"ratio" or "count"')] = (
        "ratio"
    )
    breaker_window: Count = 20
    breaker_min_calls: Count = 10
    breaker_failure_ratio: Ratio = 0.5
    breaker_slow_ratio: Ratio = 0.8
    breaker_failures: Count = 10
    breaker_failures_within: Seconds = 10.0
    breaker_open_for: Seconds = 30.0
    breaker_probes: Count = 5
    breaker_successes: Count = 3


def verdict_for(outcome: Reason, *, slow: bool = False) -> Verdict:
    if outcome == "ok":
        return "slow" if slow else "good"
    return "failed" if outcome in OUTAGES or outcome == "other" else "ignored"


class Breaker:
    def __init__(self) -> None:
        self.state: State = "closed"
        self._ticket = 0
        self._reopens = 0.0
        self._verdicts: deque[Verdict] = deque()
        self._failure_times: deque[float] = deque()
        self._probes_out = 0

    def state_at(self, now: float) -> State:
        """The state that a call would meet, which an idle breaker has not moved to yet."""
        return "half_open" if self.state == "open" and now >= self._reopens else self.state

    def admit(self, now: float, rules: BreakerRules) -> int | None:
        """A ticket for `settle`, or None if the call is refused."""
        if self.state == "closed":
            return self._ticket
        if self.state == "open":
            if now < self._reopens:
                return None
            self._move("half_open")
        if self._probes_out + len(self._verdicts) >= rules.breaker_probes:
            return None
        self._probes_out += 1
        return self._ticket

    def settle(self, ticket: int, verdict: Verdict, now: float, rules: BreakerRules) -> None:
        if ticket != self._ticket:
            return
        if self.state == "half_open":
            self._probes_out -= 1
        if verdict == "ignored":
            return
        self._verdicts.append(verdict)
        if self.state == "half_open":
            good = self._verdicts.count("good")
            if good >= rules.breaker_successes:
                self._move("closed")
            elif len(self._verdicts) - good > rules.breaker_probes - rules.breaker_successes:
                self._open(now, rules)
            return
        while len(self._verdicts) > rules.breaker_window:
            self._verdicts.popleft()
        if rules.breaker_rule == "ratio":
            tripped = self._ratio_reached(rules)
        else:
            tripped = verdict == "failed" and self._count_reached(now, rules)
        if tripped:
            self._open(now, rules)

    def _ratio_reached(self, rules: BreakerRules) -> bool:
        calls = len(self._verdicts)
        return calls >= rules.breaker_min_calls and (
            self._verdicts.count("failed") / calls >= rules.breaker_failure_ratio
            or self._verdicts.count("slow") / calls >= rules.breaker_slow_ratio
        )

    def _count_reached(self, now: float, rules: BreakerRules) -> bool:
        self._failure_times.append(now)
        while self._failure_times[0] <= now - rules.breaker_failures_within:
            self._failure_times.popleft()
        return len(self._failure_times) >= rules.breaker_failures

    def _open(self, now: float, rules: BreakerRules) -> None:
        self._reopens = now + rules.breaker_open_for
        self._move("open")

    def _move(self, state: State) -> None:
        self.state = state
        self._ticket += 1
        self._probes_out = 0
        self._verdicts.clear()
        self._failure_times.clear()
