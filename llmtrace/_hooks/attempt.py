"""One HTTP request of a model call: its start, its warning and its record."""

from contextvars import copy_context
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from opentelemetry import context as otel_context
from opentelemetry.trace import Span, set_span_in_context

from llmtrace import _timers, _warnings
from llmtrace._core.limits import Limits
from llmtrace._core.reasons import Reason
from llmtrace._core.records import AttemptRecord, RetryRecord, Usage, WarningRecord
from llmtrace._hooks.headers import Headers
from llmtrace._hooks.reading import Reading
from llmtrace._safety import guarded
from llmtrace._sinks import catalog, recorder, spans
from llmtrace._sinks.status import InFlight
from llmtrace._wire import Reader

if TYPE_CHECKING:
    from llmtrace._hooks.call import ModelCall

# Outside any budget, a call warns at this share of these waits, or of the caller's own timeout.
WARN_AT = 0.7
FIRST_TOKEN_SECONDS, IDLE_SECONDS, UNSTREAMED_SECONDS = 60.0, 30.0, 120.0


class Attempt(Reading):
    started = False
    _warning: _timers.Timer | None = None

    def __init__(
        self, call: "ModelCall", request: Any, sent: Headers, span: Span, retry: RetryRecord | None
    ) -> None:
        super().__init__(call.http, request, sent, call.host, call.scope)
        self.call = call
        self.span = span
        self.retry = retry
        self.deadline = call.deadline
        self.model_request = call.request
        self.streamed = call.request.stream
        self.heartbeats = call.rules.heartbeats
        self.enforced = self.withheld = call.target.enforced
        self._with_usage = not spans.usage_is_reported_above()
        if self.enforced or self.deadline < inf:
            self.limits = Limits(self.deadline)
            if self.streamed and call.budget is not None:
                self.client = call.budget.client

    def refusal(self) -> Reason | None:
        if self.client is not None and self.client.gone:
            return "cancelled"
        return self.call.refusal(monotonic())

    def extra_headers(self) -> list[tuple[bytes, bytes]]:
        added = super().extra_headers()
        if key := self.call.idempotency_key:
            added.append((b"idempotency-key", key))
        return added

    @guarded
    def start(self) -> None:
        call = self.call
        self.started = True
        catalog.IN_FLIGHT.labels(call.target.provider, call.target.model).inc()
        recorder.in_flight.add(self)
        if self.retry is not None:
            call.report_retry(self.retry)
        if self.enforced:
            # Time in the policy's queue is pool wait, and uses up no limit.
            self.timeline.asked = self.timeline.arrived = now = monotonic()
            self.limits = call.limits(now, self.own_timeout())
        if call.budget is None and not call.warned:
            self._context = copy_context()
            shortest = IDLE_SECONDS if self.streamed else UNSTREAMED_SECONDS
            first_check = self.timeline.asked + WARN_AT * min(shortest, self.own_timeout())
            self._warning = _timers.call_at(first_check, self._warn_if_late)
        # Current during the send, so that the application's own HTTP span nests under it.
        self._context_token = otel_context.attach(set_span_in_context(self.span))

    def own_timeout(self, phase: str = "read") -> float:
        return self.request.extensions.get("timeout", {}).get(phase) or inf

    def _warn_if_late(self) -> None:
        if self.outcome is not None or self.timeline.finished:
            return
        now, timeline, own = monotonic(), self.timeline, self.own_timeout()
        allowed = UNSTREAMED_SECONDS
        if self.streamed:
            allowed = FIRST_TOKEN_SECONDS if timeline.first_token is None else IDLE_SECONDS
        allowed, waited = min(allowed, own), timeline.waited(now)
        if waited < WARN_AT * allowed:
            # Soon enough for a silence that begins with the very next output.
            wait = min(WARN_AT * allowed - waited, WARN_AT * min(IDLE_SECONDS, own))
            self._warning = _timers.call_at(now + max(wait, 0.005), self._warn_if_late)
            return
        self.call.warned = True
        step = f"model {self.call.target.model}, waiting for {timeline.waiting_for(self.streamed)}"
        record = WarningRecord("call", allowed, waited, (step,))
        _warnings.announce(record, self.call, self.span, self._context)

    def describe(self, now: float) -> InFlight:
        target, timeline = self.call.target, self.timeline
        waiting_for = timeline.waiting_for(self.streamed) if self.started else "slot"
        return InFlight(
            f"{self.call.trace_id:032x}",
            target.provider,
            target.model,
            target.policy,
            self.call.attempts,
            now - self.call.start,
            waiting_for,
            timeline.waited(now) if timeline.asked else now - timeline.arrived,
        )

    def extend(self, limits: Limits, now: float) -> bool:
        if limits.first_token >= limits.first_token_ceiling:
            return False
        queued = self.pool and self.timeline.stage == "connection"
        if not queued and self.call.reserve_retry(self, "first_token_timeout", now) is not None:
            return False
        limits.first_token = limits.first_token_ceiling
        return True

    def record(self, outcome: Reason, error: BaseException | None) -> None:
        now, call, timeline, reader = monotonic(), self.call, self.timeline, self.reader
        _timers.cancel(self._warning)
        recorder.in_flight.discard(self)
        if self.started:
            catalog.IN_FLIGHT.labels(call.target.provider, call.target.model).inc(-1)
        waited = timeline.waited(now)
        timeline.finish(now)
        total = now - timeline.start
        streaming = self.streamed and self.started
        record = AttemptRecord(
            target=call.target,
            trace_id=call.trace_id,
            start=timeline.start,
            total=total,
            outcome=outcome,
            size=call.request.size,
            effort=call.request.effort,
            retry=self.retry,
            status=self.status,
            retry_after=self.retry_after,
            error_type=type(error).__qualname__ if error else None,
            pool_wait=total if outcome == "pool_timeout" else timeline.pool_wait,
            connect=timeline.connect,
            first_chunk=timeline.first_chunk if streaming else None,
            first_token=timeline.first_token,
            idle=None if timeline.first_token is None else timeline.idle,
            consumer=timeline.consumer_time(now) if streaming else None,
            usage=_usage(reader) if reader else Usage(),
            finish_reasons=reader.finish_reasons if reader else (),
            response_id=reader.response_id if reader else None,
            response_model=reader.response_model if reader else None,
        )
        try:
            call.attempt_ended(self, record, waited, error is not None)
        finally:
            # Last, so that a breaker's transition can still be put on it.
            spans.end_attempt(self.span, record, self._with_usage)


def _usage(reader: Reader) -> Usage:
    return Usage(
        reader.input_tokens,
        reader.output_tokens,
        reader.cache_read_tokens,
        reader.cache_write_tokens,
        reader.reasoning_tokens,
    )
