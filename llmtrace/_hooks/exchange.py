"""One HTTP request on its way: its timeline, its limits and its end. It does no I/O itself."""

from math import inf
from time import monotonic
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.trace import Span

from llmtrace._budget import Client
from llmtrace._core.limits import Limits
from llmtrace._core.reasons import WITHDRAWN, Reason, is_transient, reason_for_status
from llmtrace._core.timeline import Timeline
from llmtrace._errors import MARK, Failure, reason_by_class
from llmtrace._hooks import headers, sdk_loops
from llmtrace._hooks.headers import Headers
from llmtrace._loops import being_cancelled
from llmtrace._safety import guarded
from llmtrace._scope import Scope

# Timers and socket timeouts can fire this much ahead of the clock.
CLOCK_SLACK = 0.005
_REFUSALS = {
    "budget": "there is not enough time left in the budget",
    "breaker_open": "its circuit breaker is open",
    "cancelled": "the client has disconnected",
}


class Exchange:
    # Whether the reply is watched at all, and whether it is a stream of a model's output.
    watched = True
    streamed = False
    # Whether a policy rules it, and whether the caller has yet to see any of it.
    enforced = False
    withheld = False

    limits: Limits | None = None
    client: Client | None = None
    # Why the limits say that it must stop now.
    cut: Reason | None = None
    # httpcore's pool, if it goes through one, and whether it shares its connection.
    pool: Any = None
    multiplexed = False
    status: int | None = None
    retry_after: float | None = None
    outcome: Reason | None = None
    sdk_stopped = False
    # Which of a budget's shares it is charged to.
    share = "model"
    span: Span

    _reply_headers: Any = None
    _outer_trace: Any = None
    _tracing = False
    _context_token: Any = None

    def __init__(self, http: Any, request: Any, sent: Headers, host: str, scope: Scope) -> None:
        self.http = http
        self.request = request
        self.sent = sent
        self.received: Headers = {}
        self.host = host
        self.scope = scope
        self.deadline = inf
        self.timeline = Timeline(monotonic())

    def refusal(self) -> Reason | None:
        """Why it must not be sent."""
        return "budget" if self.deadline <= self.timeline.start else None

    def extra_headers(self) -> list[tuple[bytes, bytes]]:
        ids, time_left = self.span.get_span_context(), self.deadline - self.timeline.start
        return headers.to_propagate(ids, self.host, time_left)

    def start(self) -> None:
        """The request is about to be sent."""

    @guarded
    def before_send(self, trace: Any) -> None:
        request = self.request
        self._headers = request.headers
        self._header_count = len(self._headers._list)
        self.start()
        # Only added, never changed: a signature may cover the headers that are there.
        self._headers._list += [
            (name, name, value) for name, value in self.extra_headers() if name not in self.sent
        ]
        if self.watched:
            self._outer_trace = request.extensions.get("trace")
            request.extensions["trace"] = trace
            self._tracing = True

    @guarded
    def after_send(self) -> None:
        if self._context_token is not None:
            otel_context.detach(self._context_token)
        # A redirect or a resend copies the request, perhaps to a host that is not listed.
        del self._headers._list[self._header_count :]
        self.request.headers = self._headers
        self._stop_tracing()

    def _stop_tracing(self) -> None:
        if self._tracing:
            self._tracing = False
            if self._outer_trace is None:
                self.request.extensions.pop("trace", None)
            else:
                self.request.extensions["trace"] = self._outer_trace

    def trace(self, event: str, info: dict[str, Any]) -> Any:
        """httpcore's callback. It unhooks itself once the request is going out."""
        if event.endswith("send_request_headers.started"):
            if info["request"].method != b"CONNECT":
                self.timeline.sent(monotonic())
                self.multiplexed = event.startswith("http2")
                self._stop_tracing()
        elif event.endswith((".connect_tcp.started", ".connect_unix_socket.started")):
            self.timeline.got_connection(monotonic())
        if self.limits is not None and event.endswith((".connect_tcp.started", "tls.started")):
            # httpcore passes these arguments on. TCP and TLS then share one limit.
            now = monotonic()
            left = min(self.limits.connect - (now - self.timeline.asked), self.hard_time_left(now))
            info["timeout"] = max(0.001, min(info.get("timeout") or inf, left))
        return self._outer_trace and self._outer_trace(event, info)

    async def trace_async(self, event: str, info: dict[str, Any]) -> None:
        if (outer := self.trace(event, info)) is not None:
            await outer

    def hard_time_left(self, now: float) -> float:
        """The time until a limit that no decision can lift."""
        if (limits := self.limits) is None:
            return inf
        first_token = limits.first_token_ceiling - self.timeline.waited(now)
        return min(limits.end - now, limits.first_token_by - now, first_token)

    def time_left(self, now: float) -> float:
        """How long the present wait may last. At 0 or less, `cut` says why it may not."""
        if self.limits is None:
            return inf
        if self.client is not None and self.client.gone:
            self.cut = "cancelled"
            return 0.0
        when, reason = self.limits.next(self.timeline, now)
        if when > now:
            self.cut = None
            return when - now
        if reason == "first_token_timeout" and self.extend(self.limits, now):
            return self.time_left(now)
        if reason != "budget" and self.pool and self.timeline.stage != "sent":
            reason = "connect_timeout" if self.timeline.stage == "connect" else "pool_timeout"
        self.cut = reason
        return 0.0

    def extend(self, limits: Limits, now: float) -> bool:
        """The first token is late. Move the limit and return True to wait on."""
        return False

    @guarded
    def responded(self, response: Any) -> None:
        if not self.watched:
            return
        self.timeline.stage = "sent"
        self.timeline.arrive(monotonic(), 0)
        self.status = status = response.status_code
        self._reply_headers = response.headers
        if status == 101:
            # The connection now belongs to whoever asked for the upgrade.
            self.limits = None
        self.received = headers.by_name(response.headers)
        self.open_reply(status, decoded=response.is_closed)
        if status >= 400:
            self.retry_after = headers.retry_after(self.received)
            if self.limits is not None and not self.withheld:
                self._stop_sdk_if_due(reason_for_status(status), None)
        if response.is_closed:
            # A mock or a cache hands over a response that has been read already.
            self.timeline.asked = monotonic()
            self.see(getattr(response, "_content", b""))
            self.finish(at_end=True)

    def open_reply(self, status: int, decoded: bool) -> None:
        if status == 101:
            self.finish(at_end=True)

    def see(self, chunk: bytes) -> None:
        self.timeline.arrive(monotonic(), 0)

    def catch_up(self) -> None:
        """Read what `see` has put off."""

    def worth_holding(self) -> bool:
        """Whether the reply could still fail in a way that a retry would hide."""
        return False

    def verdict(self, at_end: bool) -> Reason:
        """The outcome when no exception was raised. `at_end`: the body was read to its end."""
        return reason_for_status(self.status or 0)

    def partial(self) -> str:
        return ""

    def record(self, outcome: Reason, error: BaseException | None) -> None:
        raise NotImplementedError

    @guarded
    def finish(self, at_end: bool) -> None:
        self.catch_up()
        if self.outcome is None:
            outcome = self.verdict(at_end)
            if outcome == "abandoned" and being_cancelled():
                outcome = self._cancellation()
            self._end(outcome, None)

    @guarded
    def fail(self, error: BaseException) -> None:
        self.catch_up()
        if self.outcome is not None:
            return
        reason = self.cut or self._reason(error)
        if reason == "abandoned" or self.timeline.finished or (self.status or 0) >= 400:
            self.finish(at_end=False)
            return
        if self.limits is not None and not self.withheld and isinstance(error, Exception):
            self._stop_sdk_if_due(reason, error)
        self._end(reason, error)

    def _reason(self, error: BaseException) -> Reason:
        reason = reason_by_class(error) or "other"
        if reason == "cancelled":
            return self._cancellation()
        if reason.endswith("_timeout") and monotonic() + CLOCK_SLACK >= self.deadline:
            return "budget"
        if reason == "total_timeout":
            return self.timeline.read_timeout_reason(self.streamed)
        return reason

    def _cancellation(self) -> Reason:
        return "budget" if monotonic() >= self.deadline else "cancelled"

    def _end(self, outcome: Reason, error: BaseException | None) -> None:
        self.outcome = outcome
        if outcome != "ok" and outcome not in WITHDRAWN:
            self.explain(outcome, error)
        self.record(outcome, error)

    def explain(self, reason: Reason, error: BaseException | None) -> None:
        """Leave a Failure where `failure()` will find it, from whatever the SDK raises."""
        found = Failure(reason, self.partial(), is_transient(reason, self.status))
        self.request.extensions[MARK] = found
        if error is not None:
            vars(error)[MARK] = found
        if reason == "budget":
            self.scope.ran_out(self.share, monotonic())

    def sdk_loop(self) -> sdk_loops.SdkLoop:
        return _find_loop(self.http, self.request, self.sent) or sdk_loops.SdkLoop(self.http)

    def _stop_sdk_if_due(self, reason: Reason, error: BaseException | None) -> None:
        loop = self.sdk_loop()
        asked = self.retry_after if loop.obeys_retry_after else None
        wait = asked or loop.longest_wait
        if self.enforced or reason == "cancelled" or monotonic() + wait >= self.deadline:
            self.stop_sdk(loop, error)

    def stop_sdk(self, loop: sdk_loops.SdkLoop, error: BaseException | None) -> None:
        # An SDK answers a 401 with a fresh token, which is no retry.
        if self.status != 401:
            self.sdk_stopped = True
            loop.stop(self._reply_headers, error)

    def error_for(self, reason: Reason) -> Exception:
        """The HTTP client's own error for a request that llmtrace ends."""
        kinds = {
            "pool_timeout": self.http.PoolTimeout,
            "connect_timeout": self.http.ConnectTimeout,
            "truncated": self.http.RemoteProtocolError,
            "cancelled": self.http.ReadError,
        }
        kind = kinds.get(reason, self.http.ReadTimeout)
        error: Exception = kind(f"ended by llmtrace: {reason}", request=self.request)
        vars(error)[MARK] = Failure(reason, self.partial(), is_transient(reason))
        return error

    def refuse(self, reason: Reason) -> Exception:
        """End without sending, and return the error to raise."""
        self._end(reason, None)
        loop = self.sdk_loop()
        if reason == "pool_timeout":
            error = self.error_for(reason)
        else:
            message = f"llmtrace refused a call to {self.host}: {_REFUSALS[reason]}"
            error = loop.refusal(message, reason, self.request)
        self.stop_sdk(loop, error)
        return error


_find_loop = guarded(sdk_loops.find)
