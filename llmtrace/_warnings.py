"""Delivers a budget's warning without holding up the timer thread."""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import Context

from opentelemetry.trace import Span

from llmtrace._core.records import WarningRecord
from llmtrace._loops import Interruptible
from llmtrace._safety import log
from llmtrace._sinks import catalog, logs, spans
from llmtrace._steps import Place
from llmtrace._timers import in_background


def announce(record: WarningRecord, place: Place, span: Span, context: Context) -> None:
    place.journal.flags.add("warned")
    catalog.BUDGET_WARNINGS.labels(record.budget).inc()
    spans.warning(span, record)
    request_id = logs.request_id(place.journal.request_id, span.get_span_context().trace_id)
    in_background(lambda: context.copy().run(logs.warning, request_id, record))


def call_back(callback: Callable[[], object], context: Context, loop: Interruptible | None) -> None:
    """Call it on a helper thread, and await what it returns on the caller's loop, if any."""

    async def finish(result: Awaitable[object]) -> None:
        try:
            await result
        except Exception as error:
            _log_failure(error)

    def start() -> None:
        try:
            result = callback()
        except Exception as error:
            _log_failure(error)
            return
        if inspect.isawaitable(result) and not (
            loop and loop.spawn(lambda: finish(result), context)
        ):
            import asyncio

            asyncio.run(finish(result))

    in_background(lambda: context.copy().run(start))


def _log_failure(error: Exception) -> None:
    frame = inspect.getinnerframes(error.__traceback__, 0)[-1] if error.__traceback__ else None
    where = f" at {frame.filename}:{frame.lineno}" if frame else ""
    log.error("on_warning raised %s%s", type(error).__name__, where)
