"""The process's breakers, with their reporting."""

from time import monotonic

from opentelemetry.trace import Span

from llmtrace._core.breaker import Breaker, BreakerRules, State, Verdict
from llmtrace._core.retry import RetryAllowance
from llmtrace._safety import after_fork, state_lock
from llmtrace._sinks import catalog, logs, spans
from llmtrace._sinks.metrics import FLAG
from llmtrace._sinks.store import REFRESHERS
from llmtrace._tables import Table, publish_highest


class Circuit:
    """One destination's breaker, and its allowance of retries."""

    def __init__(self, name: str, enforced: bool) -> None:
        self.name = name
        self.enforced = enforced
        self.breaker = Breaker()
        self.retries = RetryAllowance()

    def admit(self, now: float, rules: BreakerRules, span: Span) -> int | None:
        with state_lock:
            before = self.breaker.state
            ticket = self.breaker.admit(now, rules)
            after = self.breaker.state
            if ticket is not None and self.enforced:
                self.retries.count_call(now)
        if after != before:
            self._report(after, span)
        return ticket

    def settle(
        self, ticket: int, verdict: Verdict, now: float, rules: BreakerRules, span: Span
    ) -> None:
        with state_lock:
            before = self.breaker.state
            self.breaker.settle(ticket, verdict, now, rules)
            after = self.breaker.state
        if after != before:
            self._report(after, span)

    def is_open(self, now: float) -> bool:
        return self.breaker.state_at(now) == "open"

    def take_retry(self, now: float) -> bool:
        with state_lock:
            return not self.is_open(now) and self.retries.take(now)

    def _report(self, to: State, span: Span) -> None:
        catalog.BREAKER_TRANSITIONS.labels(self.name, FLAG[self.enforced], to).inc()
        spans.breaker_transition(span, self.name, self.enforced, to)
        logs.breaker_transition(self.name, self.enforced, to)


circuits: Table[tuple[str, bool], Circuit] = Table(lambda key: Circuit(*key))
# A child would wait for ever for the probes that its parent has out.
after_fork(circuits.clear)


def _publish_states() -> None:
    now = monotonic()
    states = (
        (
            (circuit.name, FLAG[circuit.enforced]),
            catalog.BREAKER_STATE_VALUES[circuit.breaker.state_at(now)],
        )
        for circuit in list(circuits.values())
    )
    publish_highest(catalog.BREAKER_STATE, states)


REFRESHERS.append(_publish_states)
