"""`guard_tool()`: a timeout, safe retries and a breaker for an agent's tools."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial, wraps
from math import inf
from time import monotonic
from typing import Annotated, Any, Literal, TypeVar, cast

from msgspec import Meta, structs

from llmtrace import _settings, _timers
from llmtrace._blocks import Block
from llmtrace._breakers import circuits
from llmtrace._core.breaker import verdict_for
from llmtrace._core.fit import RecentTimes
from llmtrace._core.policy import TOOL_RULES, TOOL_TIMEOUTS
from llmtrace._core.reasons import TIMEOUTS, Reason
from llmtrace._core.records import RetryRecord
from llmtrace._core.retry import backoff
from llmtrace._core.validation import Seconds, SettingsError, checked
from llmtrace._errors import Refused, ToolTimeout, outcome_of
from llmtrace._loops import AsyncPause, BlockingPause, Interrupted, interruptible, run_blocking
from llmtrace._scope import Scope, ToolAttempt, current_scope
from llmtrace._sinks import logs, spans
from llmtrace._steps import Step
from llmtrace._tracing import chance, new_key

F = TypeVar("F", bound=Callable[..., Any])
ToolKind = Literal["query", "write", "compute"]
ToolKindOrNone = Annotated[ToolKind | None, Meta(description='"query", "write" or "compute"')]

# A blocking tool's httpx calls are cut at its deadline. It gets this long to notice and return.
UNWIND_SECONDS = 0.04
# A tool whose threads keep hanging is refused, rather than let them pile up.
MAX_HUNG_THREADS = 32


class _StillRunning(Interrupted):
    """A blocking tool ran past its deadline, and cannot be stopped."""


class _ToolStep(Block[Step]):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._own: Step | None = None

    def open(self, outer: Scope) -> tuple[dict[str, Any], Step]:
        step = outer.open_step()
        # LangChain's callback has opened a step for this very call, and will end it.
        if step is not None and step.adoptable and (step.kind, step.name) == ("tool", self._name):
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
        return run_blocking(self._guard(partial(self._in_thread, work), BlockingPause, key))

    async def acall(
        self, work: Callable[[], Awaitable[Any]], key: str | None, threaded: bool = False
    ) -> Any:
        """`threaded` is for work that only awaits a thread, which goes on when it is cancelled."""
        return await self._guard(partial(_interruptibly, work, threaded), AsyncPause, key)

    async def _guard(
        self, run: Callable[[float], Awaitable[Any]], pause: Any, key: str | None
    ) -> Any:
        if _settings.current().disabled:
            return await run(inf)
        with _ToolStep(self.name) as step:
            scope, circuit, now = (
                current_scope.get(),
                circuits[f"tool/{self.name}", True],
                monotonic(),
            )
            deadline = scope.deadline("tool", now)
            if not self._recent.fits(now, deadline - now):
                scope.ran_out()
                raise Refused(
                    f"the tool {self.name} was skipped: too little time is left", "budget"
                )
            self._hung -= {thread for thread in list(self._hung) if not thread.is_alive()}
            if len(self._hung) >= MAX_HUNG_THREADS:
                message = f"the tool {self.name} was skipped: its earlier calls are still running"
                raise Refused(message, "pool_timeout")
            ticket = circuit.admit(now, TOOL_RULES, step.span)
            if ticket is None:
                raise Refused(
                    f"the tool {self.name} was skipped: its breaker is open", "breaker_open"
                )
            outcome: Reason = "ok"
            try:
                return await self._attempts(run, pause, key, step, deadline)
            except BaseException as error:
                outcome = outcome_of(error)
                raise
            finally:
                circuit.settle(ticket, verdict_for(outcome), monotonic(), TOOL_RULES, step.span)

    async def _attempts(
        self,
        run: Callable[[float], Awaitable[Any]],
        pause: Any,
        key: str | None,
        step: Step,
        deadline: float,
    ) -> Any:
        may_repeat = self.kind is not None and (self.kind != "write" or key is not None)
        number = 1
        while True:
            try:
                return await self._attempt(run, key, deadline)
            except Exception as error:
                reason, wait = outcome_of(error), backoff(TOOL_RULES, number, chance.random())
                resumes = monotonic() + wait
                if not (
                    may_repeat
                    and number < TOOL_RULES.max_attempts
                    and (reason in TIMEOUTS or reason == "server_error")
                    and not isinstance(error.__cause__, _StillRunning)
                    and self._recent.fits(resumes, deadline - resumes)
                ):
                    raise
            number += 1
            await pause().wait(wait)
            record = RetryRecord(number, reason, "llmtrace", wait, None)
            step.journal.flags.add("retried")
            spans.tool_retry(step.span, record)
            request_id = logs.request_id(step.journal.request_id, step.trace_id)
            logs.retry(request_id, f"tool/{self.name}", record)

    async def _attempt(
        self, run: Callable[[float], Awaitable[Any]], key: str | None, deadline: float
    ) -> Any:
        start, outer = monotonic(), current_scope.get()
        end = min(deadline, start + self.timeout) if self.timeout < inf else inf
        attempt = ToolAttempt(min(end, deadline), key)
        token = current_scope.set(structs.replace(outer, outer=outer, tool=attempt))
        try:
            result = await run(end)
        except Exception as error:
            reason = outcome_of(error)
            cut = isinstance(error, Interrupted) or (reason == "budget" and end < inf)
            if not cut and not (self.kind == "write" and reason in TIMEOUTS):
                raise
            if cut:
                reason = "budget" if end == deadline else "total_timeout"
            if reason == "budget":
                outer.ran_out()
            raise self._timed_out(reason, monotonic() - start) from error
        finally:
            current_scope.reset(token)
        attempt.deadline = inf
        self._recent.add(monotonic(), monotonic() - start)
        return result

    def _timed_out(self, reason: Reason, seconds: float) -> ToolTimeout:
        unknown = self.kind == "write"
        message = f"the tool {self.name} timed out after {seconds:.3g} s"
        error = ToolTimeout(message + ("; outcome unknown" if unknown else ""), reason)
        error.outcome_unknown = unknown
        return error

    async def _in_thread(self, work: Callable[[], Any], deadline: float) -> Any:
        if deadline == inf:
            return work()
        from concurrent.futures import Future

        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        # A daemon, so that a tool which never returns does not hold up the exit.
        thread = threading.Thread(
            target=copy_context().run, args=(run,), name="llmtrace-tool", daemon=True
        )
        thread.start()
        thread.join(deadline - monotonic() + UNWIND_SECONDS)
        if not result.done():
            self._hung.add(thread)
            raise _StillRunning
        return result.result()


async def _interruptibly(
    work: Callable[[], Awaitable[Any]], threaded: bool, deadline: float
) -> Any:
    if deadline == inf:
        return await work()
    block = interruptible()
    when = deadline + UNWIND_SECONDS if threaded else deadline
    timer = _timers.call_at(when, lambda: block.call_soon(block.interrupt))
    try:
        async with block:
            return await work()
    except Interrupted:
        if threaded:
            raise _StillRunning from None
        raise
    finally:
        _timers.cancel(timer)


def guard_tool(
    function: F | None = None,
    /,
    *,
    kind: ToolKind | None = None,
    timeout: float | None = None,
    idempotency_key: str | Callable[..., object] | None = None,
    name: str | None = None,
) -> Callable[[F], F]:
    """Guard a tool function, sync or async.

    `kind` sets the timeout (5 s for a query, 10 s for a write, 20 s for a compute) and allows up
    to two retries. A write is retried only with `idempotency_key`: the name of the parameter that
    takes the key, which is filled in if the caller gives none, or a function of the arguments.
    """

    def decorate(tool: F) -> F:
        if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
            raise SettingsError("guard_tool cannot guard a generator; return the whole result")
        guard = Guard(name or getattr(tool, "__name__", type(tool).__name__), kind, timeout)
        bind = _binder(tool, idempotency_key)

        @wraps(tool)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            return guard.call(*bind(args, kwargs))

        @wraps(tool)
        async def asynchronous(*args: Any, **kwargs: Any) -> Any:
            return await guard.acall(*bind(args, kwargs))

        guarded = asynchronous if inspect.iscoroutinefunction(tool) else blocking
        vars(guarded)["llmtrace_guard"] = guard
        return cast("F", guarded)

    return decorate if function is None else cast("Any", decorate(function))


def _binder(
    tool: Callable[..., Any], key: str | Callable[..., object] | None
) -> Callable[[tuple[Any, ...], dict[str, Any]], tuple[Callable[[], Any], str | None]]:
    """Makes the call that each attempt repeats, and its idempotency key."""
    if key is None:
        return lambda args, kwargs: (partial(tool, *args, **kwargs), None)
    if callable(key):
        return lambda args, kwargs: (partial(tool, *args, **kwargs), _text(key(*args, **kwargs)))
    signature = inspect.signature(tool)
    if key not in signature.parameters:
        raise SettingsError(
            f"idempotency_key is {key!r}; make it one of the tool's parameters "
            f"({', '.join(signature.parameters)}), or a function of its arguments"
        )

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Callable[[], Any], str | None]:
        bound = signature.bind_partial(*args, **kwargs)
        if bound.arguments.get(key) in (None, ""):
            bound.arguments[key] = new_key()
        return partial(tool, *bound.args, **bound.kwargs), str(bound.arguments[key])

    return bind


def _text(key: object) -> str | None:
    return None if key is None or key == "" else str(key)


def current_idempotency_key() -> str | None:
    """Inside a guarded tool, the key that all of this call's attempts share."""
    attempt = current_scope.get().tool
    return attempt.idempotency_key if attempt else None
