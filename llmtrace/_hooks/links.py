"""Sends and reads one request within its limits. The two subclasses hold all that differs."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any
from weakref import WeakMethod

from llmtrace import _timers
from llmtrace._hooks import clamp
from llmtrace._hooks.exchange import Exchange
from llmtrace._loops import AsyncPause, BlockingPause, Interrupted, Pause, interruptible


class Link:
    pause: Callable[[], Pause]

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        # Chunks that have been read ahead of the caller.
        self.held: deque[bytes] = deque()
        self.stream: Any = None
        self._chunks: Any = None
        self._closed = False

    async def _send(self, send: Callable[[], Any]) -> Any:
        raise NotImplementedError

    async def _next(self) -> bytes | None:
        raise NotImplementedError

    async def _close(self) -> None:
        raise NotImplementedError

    def _trace(self) -> Any:
        raise NotImplementedError

    async def send(self, send: Callable[[], Any]) -> Any:
        exchange = self.exchange
        extensions = exchange.request.extensions
        exchange.before_send(self._trace())
        own = extensions.get("timeout", {})
        left = max(0.001, exchange.hard_time_left(monotonic()))
        connect = min(left, exchange.limits.connect) if exchange.limits else left
        extensions["timeout"] = own | {
            "pool": min(left, inf if own.get("pool") is None else own["pool"]),
            "connect": min(connect, own.get("connect") or inf),
        }
        try:
            try:
                response = await self._send(send)
            finally:
                extensions["timeout"] = own
                exchange.after_send()
        except BaseException as error:
            await self._fail(error)
            raise
        self.stream, self._closed = response.stream, response.is_closed
        exchange.responded(response)
        return response

    async def read(self) -> bytes | None:
        """The next chunk from the network, or None at the end."""
        exchange = self.exchange
        if self._closed:
            return None
        exchange.timeline.asked = monotonic()
        try:
            chunk = await self._next()
        except BaseException as error:
            whole = exchange.timeline.finished and (exchange.enforced or exchange.cut)
            if whole and isinstance(error, Exception):
                # The answer is all there, so what stalls or drops after it does not matter.
                exchange.finish(at_end=False)
                await self.close()
                return None
            await self._fail(error)
            raise
        if chunk is not None:
            exchange.see(chunk)
            return chunk
        exchange.finish(at_end=True)
        await self.close()
        if exchange.enforced and exchange.outcome == "truncated":
            raise exchange.error_for("truncated")
        return None

    async def _fail(self, error: BaseException) -> None:
        """End with `error`. If it only marks a cut, raise the HTTP client's own error instead."""
        exchange = self.exchange
        cut = exchange.cut if isinstance(error, Exception) else None
        final = exchange.error_for(cut) if cut else error
        exchange.fail(final)
        await self.close()
        if final is not error:
            raise final from None

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await self._close()


class BlockingLink(Link):
    pause = BlockingPause

    def _trace(self) -> Any:
        return self.exchange.trace

    def _clamped(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        if self.exchange.time_left(monotonic()) <= 0:
            raise Interrupted
        token = clamp.clamped.set(self.exchange)
        try:
            return operation(*arguments)
        finally:
            clamp.clamped.reset(token)

    async def _send(self, send: Callable[[], Any]) -> Any:
        clamp.install(self.exchange.http)
        return self._clamped(send)

    async def _next(self) -> bytes | None:
        self._chunks = self._chunks or iter(self.stream)
        return self._clamped(next, self._chunks, None)  # type: ignore[no-any-return]

    async def _close(self) -> None:
        if self.stream is not None:
            self.stream.close()


class AsyncLink(Link):
    """One timer, moved only when it is due or too late, interrupts whichever task is waiting."""

    pause = AsyncPause

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        block = self._block = interruptible()
        self._timer: _timers.Timer | None = None
        self._due = inf
        # Weak, so that a stream which is dropped unread can be collected.
        check = WeakMethod(self._check)
        self._wake = lambda: (method := check()) and block.call_soon(method)
        if exchange.client is not None:
            exchange.client.listeners.add(self._wake)

    def _trace(self) -> Any:
        return self.exchange.trace_async

    def _has_time(self) -> bool:
        now = monotonic()
        left = self.exchange.time_left(now)
        if left > 0 and now + left < self._due - 0.001:
            _timers.cancel(self._timer)
            self._due = now + left
            self._timer = _timers.call_at(self._due, self._wake)
        return left > 0

    def _check(self) -> None:
        self._due = inf
        if self._block.inside and self.exchange.cut is None and not self._has_time():
            self._block.interrupt()

    async def _send(self, send: Callable[..., Any], *arguments: Any) -> Any:
        if not self._has_time():
            raise Interrupted
        # A fresh scope for each await: LangChain pulls each chunk in a new task.
        async with self._block:
            return await send(*arguments)

    async def _next(self) -> bytes | None:
        self._chunks = self._chunks or aiter(self.stream)
        return await self._send(anext, self._chunks, None)  # type: ignore[no-any-return]

    async def _close(self) -> None:
        _timers.cancel(self._timer)
        if self.exchange.client is not None:
            self.exchange.client.listeners.discard(self._wake)
        if self.stream is not None:
            # After a cancelled read, httpx2 keeps its place in the pool until this.
            await self.stream.aclose()
        # It is still running if another task closes the stream under its reader.
        with suppress(AttributeError, RuntimeError):
            await self._chunks.aclose()
