"""A model call: all of its attempts, whether llmtrace or the SDK makes them, and its outcome."""

from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import Any, Literal

from msgspec import Struct
from opentelemetry.trace import get_current_span, set_span_in_context

from llmtrace import _settings, _timers
from llmtrace._breakers import circuits
from llmtrace._core.breaker import verdict_for
from llmtrace._core.gate import Gate, Wake
from llmtrace._core.limits import Limits, limits_for
from llmtrace._core.reasons import WITHDRAWN, Reason
from llmtrace._core.records import AttemptRecord, RetryRecord, Target
from llmtrace._core.retry import wait_before_retry
from llmtrace._hooks.attempt import Attempt
from llmtrace._hooks.headers import Headers
from llmtrace._hooks.sdk_loops import SdkLoop
from llmtrace._safety import after_fork, guarded, state_lock
from llmtrace._scope import Scope
from llmtrace._series import IDLE_SIZE, all_series
from llmtrace._sinks import logs, metrics, spans
from llmtrace._steps import Place
from llmtrace._tables import Table
from llmtrace._tracing import chance, new_key
from llmtrace._wire import ModelRequest

SLOW_SHARE = 0.8
# How long past its sleep an SDK's retry is waited for, before the call counts as over.
RETRY_GRACE_SECONDS = 2.0

_gates: Table[str, Gate] = Table(lambda _: Gate())
after_fork(_gates.clear)


class Awaited(Struct):
    """A call whose SDK is expected to try again."""

    call: "ModelCall"
    loop: SdkLoop
    timer: _timers.Timer


# An SDK's loop stays in one thread or task, so its next attempt finds the call here.
awaited: ContextVar[Awaited | None] = ContextVar("llmtrace_awaited", default=None)


class ModelCall(Place):
    attempts = 1
    warned = False
    over = False
    _retried = False
    idempotency_key: bytes | None = None
    # The wait before llmtrace's own retry, once one has been reserved.
    retry_wait: float | None = None
    last: AttemptRecord
    _gate: Gate | None = None
    _first_sent: float | None = None

    def __init__(
        self, http: Any, request: ModelRequest, host: str, port: int, scope: Scope
    ) -> None:
        self.http = http
        self.request = request
        self.host = host
        self.port = port
        self.scope = scope
        self.span = self._first_span = spans.start_attempt(request, host, port, None)
        self.trace_id = self.span.get_span_context().trace_id
        now = monotonic()
        super().__init__("model", request.model, scope, now)
        self.deadline = scope.deadline("model", now) if self.budget or scope.tool else inf

        settings = _settings.current()
        policy = scope.policy or settings.policies[settings.policy]
        self.rules = rules = policy.rules_for(request.model)
        enforced = rules.enforces(self.trace_id or chance.getrandbits(32), settings.rollout)
        self.target = Target(request.provider, request.model, policy.name, enforced)
        self.series = all_series[request.provider, request.model, request.effort]
        self.circuit = circuits[f"{policy.name}/{host}:{port}/{request.model}", enforced]
        self._ticket = self.circuit.admit(now, rules, self.span)
        if enforced and rules.idempotency_key:
            self.idempotency_key = new_key().encode()

    def refusal(self, now: float) -> Reason | None:
        if self.target.enforced and (self._ticket is None or self.circuit.is_open(now)):
            return "breaker_open"
        return None if self._fits(now, self.deadline) else "budget"

    def _fits(self, start: float, deadline: float) -> bool:
        recent = self.series.recent[self.request.stream]
        return deadline == inf or recent.fits(start, deadline - start)

    def enter_gate(self, slots: int, wake: Wake) -> bool:
        with state_lock:
            gate = _gates[self.target.policy]
            self._gate = gate if gate.enter(slots, wake) else None
        return self._gate is not None

    def stop_queueing(self, wake: Wake) -> bool:
        """True if a slot has come."""
        with state_lock:
            gate = _gates[self.target.policy]
            self._gate = gate if gate.stop_waiting(wake) else None
        return self._gate is not None

    def latest_end(self) -> float:
        """When the caller's patience ends, for the queue and for a retry."""
        rules = self.rules
        if not rules.across_attempts:
            return self.deadline
        patience = rules.longest_first_token if self.request.stream else rules.total_unstreamed
        return min(self.deadline, (self._first_sent or self.start) + patience)

    def limits(self, now: float, own_timeout: float) -> Limits:
        rules, streamed = self.rules, self.request.stream
        self._first_sent = self._first_sent or now
        first_token = idle = inf
        if streamed:
            first_token = self.series.first_token(rules).controller.limit(self.request.size)
            idle = self.series.idle(rules).controller.limit(IDLE_SIZE)
        return limits_for(
            rules,
            streamed=streamed,
            call_start=self._first_sent,
            now=now,
            deadline=self.deadline,
            own_timeout=own_timeout,
            first_token=first_token,
            idle=idle,
        )

    def reserve_retry(self, attempt: Attempt, reason: Reason, now: float) -> float | None:
        """The wait before the retry, if there is to be one. Asking again reserves no second one."""
        resendable = isinstance(attempt.request.stream, self.http.ByteStream)
        if (
            not (attempt.withheld and resendable)
            or attempt.received.get(b"x-should-retry") == b"false"
        ):
            return None
        wait = wait_before_retry(
            self.rules,
            self.attempts,
            reason,
            streamed=self.request.stream,
            status=attempt.status,
            retry_after=attempt.retry_after,
            jitter=chance.random(),
        )
        if wait is None:
            return None
        if self.retry_wait is not None:
            return max(self.retry_wait, attempt.retry_after or 0.0)
        if self._fits(now + wait, self.latest_end()) and self.circuit.take_retry(now):
            self.retry_wait = wait
        return self.retry_wait

    def retry(self, request: Any, sent: Headers, by: Literal["sdk", "llmtrace"]) -> Attempt:
        last = self.last
        self.attempts += 1
        self.retry_wait = None
        backoff = monotonic() - last.start - last.total
        record = RetryRecord(self.attempts, last.outcome, by, backoff, last.retry_after)
        has_parent = get_current_span().get_span_context().is_valid
        parent = None if has_parent else set_span_in_context(self._first_span)
        self.span = spans.start_attempt(self.request, self.host, self.port, parent)
        return Attempt(self, request, sent, self.span, record)

    def attempt_ended(
        self, attempt: Attempt, record: AttemptRecord, waited: float, raised: bool
    ) -> None:
        self.last, outcome = record, record.outcome
        self.journal.add((*self.path[:-1], record.start), record)
        redirected = 300 <= (record.status or 0) < 400
        if attempt.started and not redirected:
            metrics.attempt(record)
            self.series.learn(record, self.rules, self.request.stream, waited)
        again = False
        if outcome != "ok" and outcome not in WITHDRAWN and attempt.started:
            if self.target.enforced:
                self.retry_wait = self.reserve_retry(attempt, outcome, monotonic())
                again = self.retry_wait is not None
            elif not attempt.sdk_stopped:
                again = self._await_sdk(attempt, outcome, raised)
        if not again:
            adaptive_cut = attempt.cut == "idle_timeout" and waited < self._idle_ceiling(attempt)
            # The request that follows a redirect is the call.
            self.conclude(outcome, judged=not (adaptive_cut or redirected), counted=not redirected)

    def _idle_ceiling(self, attempt: Attempt) -> float:
        return min(self.rules.longest_idle, attempt.own_timeout())

    def _await_sdk(self, attempt: Attempt, outcome: Reason, raised: bool) -> bool:
        status = attempt.status if (attempt.status or 0) >= 400 else None
        if status is None and not raised:
            return False
        loop = attempt.sdk_loop()
        if not loop.retries(outcome, status, attempt.received):
            return False
        wait = max(loop.longest_wait, min(attempt.retry_after or 0.0, 3600.0))
        timer = _timers.call_at(monotonic() + wait + RETRY_GRACE_SECONDS, self.give_up)
        awaited.set(Awaited(self, loop, timer))
        return True

    def give_up(self) -> None:
        """The SDK's retry did not come."""
        self.conclude(self.last.outcome)

    @guarded
    def conclude(self, outcome: Reason, *, judged: bool = True, counted: bool = True) -> None:
        with state_lock:
            if self.over:
                return
            self.over = True
            wake = self._gate.leave() if self._gate else None
        if wake is not None:
            wake()
        self.retry_wait = None
        now, rules = monotonic(), self.rules
        if self._ticket is not None:
            slow = (self.last.first_token or 0.0) > SLOW_SHARE * rules.longest_first_token
            verdict = verdict_for(outcome, slow=slow) if judged else "ignored"
            self.circuit.settle(self._ticket, verdict, now, rules, self.span)
        if counted:
            metrics.call(self.target, outcome, self._retried)
        if self.budget is not None:
            metrics.model_time(self.name, now - self.start, self.trace_id)
        if self.scope.outcomes is not None:
            self.scope.outcomes.append(outcome)
        self.vacate(now, outcome)

    def report_retry(self, record: RetryRecord) -> None:
        self._retried = True
        self.journal.flags.add("retried")
        metrics.retry(self.target, record)
        request_id = logs.request_id(self.journal.request_id, self.trace_id)
        logs.retry(request_id, f"{self.target.provider}/{self.target.model}", record)
