"""The rules around one tool: whether it may run, for how long, and how often."""

import threading
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from llmtrace import _settings
from llmtrace._blocks import Block
from llmtrace._breakers import Circuit, circuits
from llmtrace._core.breaker import verdict_for
from llmtrace._core.fit import RecentTimes
from llmtrace._core.policy import TOOL_RULES, TOOL_TIMEOUTS
from llmtrace._core.reasons import TIMEOUTS, Reason
from llmtrace._core.records import RetryRecord
from llmtrace._core.retry import backoff
from llmtrace._core.validation import Seconds, checked
from llmtrace._errors import Refused, ToolTimeout, outcome_of
from llmtrace._loops import AsyncPause, BlockingPause, Interrupted, Pause, run_blocking
from llmtrace._scope import Scope, ToolAttempt, current_scope
from llmtrace._sinks import logs, spans
from llmtrace._steps import Step
from llmtrace._tool_runs import StillRunning, in_task, in_thread
from llmtrace._tracing import chance

ToolKind = Literal["query", "write", "compute"]
ToolKindOrNone = Annotated[ToolKind | None, Meta(description='"query", "write" or "compute"')]

# A tool whose threads keep hanging is refused, rather than let them pile up.
MAX_HUNG_THREADS = 32


class _Call(Struct):
    # Makes one attempt, given its deadline.
    run: Callable[[float], Awaitable[Any]]
    pause: Callable[[], Pause]
    key: str | None


class _ToolStep(Block[Step]):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._own: Step | None = None

    def open(self, outer: Scope) -> tuple[dict[str, Any], Step]:
        step = outer.open_step()
        # LangChain's callback has opened a step for this very call, and will end it.
        if step is not None and step.adoptable and step.name == self._name:
            step.adoptable = False
            return {}, step
        self._own = step = Step("tool", self._name, outer)
        step.make_current()
        return {"step": step}, step

    def close(self, scope: Scope, error: BaseException | None) -> None:
        if self._own is not None:
            self._own.end(error)


class Guard:
    def __init__(self, name: str, kind: ToolKind | None, timeout: float | None) -> None:
        self.name = name
        self.kind: ToolKind | None = checked("kind", kind, ToolKindOrNone)
        self.timeout = TOOL_TIMEOUTS.get(kind or "", inf)
        if timeout is not None:
            self.timeout = checked("timeout", timeout, Seconds)
        self._recent = RecentTimes()
        self._hung: set[threading.Thread] = set()

    def call(self, work: Callable[[], Any], key: str | None) -> Any:
        call = _Call(partial(in_thread, work, self._hung), BlockingPause, key)
        return run_blocking(self._guard(call))

    async def acall(
        self, work: Callable[[], Awaitable[Any]], key: str | None, threaded: bool = False
    ) -> Any:
        return await self._guard(_Call(partial(in_task, work, threaded), AsyncPause, key))

    async def _guard(self, call: _Call) -> Any:
        if _settings.current().disabled:
            return await call.run(inf)
        with _ToolStep(self.name) as step:
            circuit = circuits[f"tool/{self.name}", True]
            deadline = current_scope.get().deadline("tool", monotonic())
            ticket = self._admit(circuit, step, deadline)
            outcome: Reason = "ok"
            try:
                return await self._attempts(call, step, deadline)
            except BaseException as error:
                outcome = outcome_of(error)
                raise
            finally:
                circuit.settle(ticket, verdict_for(outcome), monotonic(), TOOL_RULES, step.span)

    def _admit(self, circuit: Circuit, step: Step, deadline: float) -> int:
        now, skipped = monotonic(), f"the tool {self.name} was skipped"
        if not self._recent.fits(now, deadline - now):
            current_scope.get().ran_out("tool", now)
            raise Refused(f"{skipped}: too little time is left", "budget")
        if len(self._hung) >= MAX_HUNG_THREADS:
            raise Refused(f"{skipped}: its earlier calls are still running", "pool_timeout")
        ticket = circuit.admit(now, TOOL_RULES, step.span)
        if ticket is None:
            raise Refused(f"{skipped}: its breaker is open", "breaker_open")
        return ticket

    async def _attempts(self, call: _Call, step: Step, deadline: float) -> Any:
        repeatable = self.kind is not None and (self.kind != "write" or call.key is not None)
        number, in_doubt = 1, None
        while True:
            try:
                return await self._attempt(call, deadline)
            except Exception as error:
                if isinstance(error, ToolTimeout) and error.outcome_unknown:
                    in_doubt = error
                reason, wait = outcome_of(error), backoff(TOOL_RULES, number, chance.random())
                resumes = monotonic() + wait
                if not (
                    repeatable
                    and number < TOOL_RULES.max_attempts
                    and (reason in TIMEOUTS or reason == "server_error")
                    and not isinstance(error.__cause__, StillRunning)
                    and self._recent.fits(resumes, deadline - resumes)
                ):
                    # A later error does not undo a write that may have been made.
                    if in_doubt is not None and in_doubt is not error:
                        raise in_doubt from error
                    raise
            number += 1
            await call.pause().wait(wait)
            record = RetryRecord(number, reason, "llmtrace", wait, None)
            step.journal.flags.add("retried")
            spans.tool_retry(step.span, record)
            request_id = logs.request_id(step.journal.request_id, step.trace_id)
            logs.retry(request_id, f"tool/{self.name}", record)

    async def _attempt(self, call: _Call, deadline: float) -> Any:
        start, outer = monotonic(), current_scope.get()
        end = min(deadline, start + self.timeout) if self.timeout < inf else inf
        attempt = ToolAttempt(min(end, deadline), call.key)
        token = current_scope.set(structs.replace(outer, outer=outer, tool=attempt))
        running = False
        try:
            result = await call.run(end)
        except Exception as error:
            running = isinstance(error, StillRunning)
            reason = outcome_of(error)
            cut = isinstance(error, Interrupted) or (reason == "budget" and end < inf)
            if cut:
                reason = "budget" if end == deadline else "total_timeout"
            if reason == "budget":
                outer.ran_out("tool", monotonic())
            unknown = self.kind == "write" and (cut or reason in TIMEOUTS)
            if not (cut or unknown):
                raise
            message = f"the tool {self.name} timed out after {monotonic() - start:.3g} s"
            timeout = ToolTimeout(message + ("; outcome unknown" if unknown else ""), reason)
            timeout.outcome_unknown = unknown
            raise timeout from error
        finally:
            current_scope.reset(token)
            if not running:
                attempt.deadline = inf
        self._recent.add(monotonic(), monotonic() - start)
        return result
