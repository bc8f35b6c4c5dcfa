"""Runs one attempt of a tool, and stops waiting for it at a deadline."""

import threading
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from math import inf
from time import monotonic
from typing import Any

from llmtrace import _timers
from llmtrace._loops import Interrupted, interruptible

# A blocking tool's httpx calls are cut at its deadline. It gets this long to notice and return.
UNWIND_SECONDS = 0.04


class StillRunning(Interrupted):
    """A blocking tool ran past its deadline, and cannot be stopped."""


async def in_thread(work: Callable[[], Any], hung: set[threading.Thread], deadline: float) -> Any:
    """Blocks. A thread that overruns stays in `hung` until it ends."""
    if deadline == inf:
        return work()
    results: list[tuple[Any, BaseException | None]] = []

    def run() -> None:
        try:
            results.append((work(), None))
        except BaseException as error:
            results.append((None, error))
        hung.discard(thread)

    # A daemon, so that a tool which never returns does not hold up the exit.
    thread = threading.Thread(
        target=copy_context().run, args=(run,), name="llmtrace-tool", daemon=True
    )
    thread.start()
    thread.join(deadline - monotonic() + UNWIND_SECONDS)
    # Added before the check, so that a thread which ends just now is not left in the set.
    hung.add(thread)
    if not results:
        raise StillRunning
    hung.discard(thread)
    value, error = results.pop()
    if error is not None:
        raise error
    return value


async def in_task(work: Callable[[], Awaitable[Any]], threaded: bool, deadline: float) -> Any:
    """`threaded` is for work that only awaits a thread, which goes on when it is cancelled."""
    if deadline == inf:
        return await work()
    block = interruptible()
    when = deadline + UNWIND_SECONDS if threaded else deadline
    timer = _timers.call_at(when, lambda: block.call_soon(block.interrupt))
    try:
        with block:
            return await work()
    except Interrupted:
        if threaded:
            raise StillRunning from None
        raise
    finally:
        _timers.cancel(timer)
