"""Waiting and interrupting, alike for a blocking thread, asyncio and trio.

Logic that waits is written once, as a coroutine. Blocking callers give it awaitables that block
instead of suspending, and drive it with `run_blocking`.
"""

import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call tried to suspend")


class Pause(Protocol):
    """A sleep that any thread can end early."""

    def wake(self) -> None: ...

    async def wait(self, seconds: float) -> None: ...


class BlockingPause:
    def __init__(self) -> None:
        self._event = threading.Event()

    def wake(self) -> None:
        self._event.set()

    async def wait(self, seconds: float) -> None:
        self._event.wait(seconds)


class Interrupted(Exception):
    """An `Interruptible` block was cut short."""


class Interruptible:
    """A `with` block in a task, which can be cancelled from its own loop, and entered again."""

    def __init__(self) -> None:
        self.inside = False

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *exc_info: Any) -> None:
        raise NotImplementedError

    def interrupt(self) -> None:
        """Cancel the block, if it is running. It then raises `Interrupted`."""
        raise NotImplementedError

    def call_soon(self, job: Callable[[], object]) -> bool:
        """Run `job` on this block's loop, from any thread. False if the loop has closed."""
        raise NotImplementedError

    def spawn(self, job: Callable[[], Awaitable[object]], context: Context) -> bool:
        """Start `job` as a task of its own, from any thread."""
        raise NotImplementedError

    async def sleep(self, seconds: float) -> None:
        raise NotImplementedError


class _OnAsyncio(Interruptible):
    # The loop holds its tasks only weakly.
    _tasks: set[object] = set()  # noqa: RUF012

    def __init__(self, asyncio: Any) -> None:
        super().__init__()
        self._asyncio = asyncio
        self._loop = asyncio.get_running_loop()

    # As `asyncio.timeout` does it, which is too dear to build for each chunk of a stream.
    def __enter__(self) -> None:
        self._task = self._asyncio.current_task(self._loop)
        self._cancels_before = self._task.cancelling()
        self.inside, self._interrupted = True, False

    def __exit__(self, *exc_info: Any) -> None:
        self.inside = False
        only_ours = self._interrupted and self._task.uncancel() <= self._cancels_before
        if only_ours and isinstance(exc_info[1], self._asyncio.CancelledError):
            raise Interrupted from None

    def interrupt(self) -> None:
        if self.inside and not self._interrupted:
            self._interrupted = True
            self._task.cancel()

    def call_soon(self, job: Callable[[], object]) -> bool:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(job)
            return True
        return False

    def spawn(self, job: Callable[[], Awaitable[object]], context: Context) -> bool:
        def start() -> None:
            task = self._loop.create_task(job(), context=context)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        return self.call_soon(start)

    async def sleep(self, seconds: float) -> None:
        await self._asyncio.sleep(seconds)


class _OnTrio(Interruptible):
    def __init__(self, trio: Any) -> None:
        super().__init__()
        self._trio = trio
        self._token = trio.lowlevel.current_trio_token()

    def __enter__(self) -> None:
        self._scope = self._trio.CancelScope().__enter__()
        self.inside = True

    def __exit__(self, *exc_info: Any) -> None:
        self.inside = False
        self._scope.__exit__(*exc_info)
        if self._scope.cancelled_caught:
            raise Interrupted from None

    def interrupt(self) -> None:
        if self.inside:
            self._scope.cancel()

    def call_soon(self, job: Callable[[], object]) -> bool:
        with suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(job)
            return True
        return False

    def spawn(self, job: Callable[[], Awaitable[object]], context: Context) -> bool:
        return self.call_soon(lambda: self._trio.lowlevel.spawn_system_task(job, context=context))

    async def sleep(self, seconds: float) -> None:
        await self._trio.sleep(seconds)


def on_running_loop() -> Interruptible | None:
    # A library that has not been imported cannot be running.
    if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
        return _OnAsyncio(asyncio)
    if trio := sys.modules.get("trio"):
        with suppress(RuntimeError):
            return _OnTrio(trio)
    return None


def interruptible() -> Interruptible:
    block = on_running_loop()
    if block is None:
        raise RuntimeError("llmtrace's async limits need asyncio or trio")
    return block


class AsyncPause:
    def __init__(self) -> None:
        self._block = interruptible()

    def wake(self) -> None:
        self._block.call_soon(self._block.interrupt)

    async def wait(self, seconds: float) -> None:
        with suppress(Interrupted), self._block:
            await self._block.sleep(seconds)


def being_cancelled() -> bool:
    """Whether the running asyncio task is unwinding from a cancellation."""
    asyncio = sys.modules.get("asyncio")
    task = asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
    return bool(task and task.cancelling())
