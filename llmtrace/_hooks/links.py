"""Sends and reads one request within its limits. The two subclasses hold all that differs."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, NoReturn
from weakref import WeakMethod

from llmtrace import _timers
from llmtrace._hooks import clamp
from llmtrace._hooks.exchange import Exchange
from llmtrace._hooks.pool import free_lost_connections
from llmtrace._loops import (
    AsyncPause,
    BlockingPause,
    Interrupted,
    Interruptible,
    Pause,
    being_cancelled,
    interruptible,
    run_blocking,
)

# Iterators that were started to read ahead of the caller. httpcore's takes the pool's lock when it
# is collected, and the collector may run inside that lock, so they must not become garbage.
_started: dict[int, Iterator[bytes]] = {}


class Link:
    pause: Callable[[], Pause]

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        # Chunks that have been read ahead of the caller.
        self.held: deque[bytes] = deque()
        self.stream: Any = None
        self._chunks: Any = None
        self._closed = False
        # Until then, a read need not look at the limits first.
        self._check_at = 0.0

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
        self.stream, self._closed = response.stream, response.is_closed
        exchange.responded(response)
        return response

    async def read(self) -> bytes | None:
        """The next chunk from the network, or None at the end."""
        if self._closed:
            return None
        self.exchange.timeline.asked = monotonic()
        try:
            chunk = await self._next()
        except BaseException as error:
            await self._read_failed(error)
            return None
        if chunk is None:
            await self._read_ended()
        else:
            self.exchange.see(chunk)
        return chunk

    async def _read_failed(self, error: BaseException) -> None:
        """Raises, unless the answer is all there. What stalls or drops after it does not matter."""
        exchange = self.exchange
        exchange.catch_up()
        whole = exchange.timeline.finished and (exchange.enforced or exchange.cut)
        if not (whole and isinstance(error, Exception)):
            await self._fail(error)
        exchange.finish(at_end=False)
        await self.close()

    async def _read_ended(self) -> None:
        exchange = self.exchange
        exchange.finish(at_end=True)
        await self.close()
        if exchange.enforced and exchange.outcome == "truncated":
            raise exchange.error_for("truncated")

    async def _fail(self, error: BaseException) -> NoReturn:
        """End with `error` and raise it or, if it only marks a cut, the HTTP client's own error."""
        exchange = self.exchange
        cut = exchange.cut if isinstance(error, Exception) else None
        final = exchange.error_for(cut) if cut else error
        exchange.fail(final)
        await self.close()
        if final is not error:
            raise final from None
        raise error

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await self._close()


class BlockingLink(Link):
    pause = BlockingPause

    def _trace(self) -> Any:
        return self.exchange.trace

    def _check_time(self) -> None:
        now = monotonic()
        if (left := self.exchange.time_left(now)) <= 0:
            raise Interrupted
        self._check_at = now + min(left, clamp.HANG_UP_CHECK_SECONDS)

    async def _send(self, send: Callable[[], Any]) -> Any:
        clamp.install(self.exchange.http)
        self._check_time()
        token = clamp.sending.set(self.exchange)
        try:
            return send()
        finally:
            clamp.sending.reset(token)

    async def _next(self) -> bytes | None:
        if self._chunks is None:
            if self.exchange.pool and type(self.stream).__name__ == "BoundSyncStream":
                # That wrapper holds the response, which must stay free to be collected.
                self._chunks = iter(self.stream._stream)
                _started[id(self._chunks)] = self._chunks
            else:
                self._chunks = iter(self.stream)
        self._check_time()
        return next(self._chunks, None)

    def _give_up_chunks(self) -> Iterator[bytes] | None:
        chunks, self._chunks = self._chunks, None
        _started.pop(id(chunks), None)
        return chunks  # type: ignore[no-any-return]

    def rest(self) -> Iterator[bytes]:
        """The chunks that `read` would give, not yet seen, without a coroutine for each."""
        if self._closed:
            return
        timeline = self.exchange.timeline
        try:
            self._check_time()
            for chunk in self._give_up_chunks() or self.stream:
                yield chunk
                if self._closed:
                    return
                # For what the clamp cannot reach: buffered bytes, HTTP/2 and other transports.
                if timeline.asked >= self._check_at:
                    self._check_time()
        except GeneratorExit:
            raise
        except BaseException as error:
            run_blocking(self._read_failed(error))
        else:
            run_blocking(self._read_ended())

    async def _close(self) -> None:
        self._give_up_chunks()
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
        # After the first token, no limit can come before the timer.
        steady = left > 0 and self.exchange.timeline.first_token is not None
        self._check_at = self._due if steady else 0.0
        return left > 0

    def _check(self) -> None:
        self._due, self._check_at = inf, 0.0
        if self._block.inside and self.exchange.cut is None and not self._has_time():
            self._block.interrupt()

    def _limited(self) -> Interruptible:
        """Entered for each await, since LangChain pulls each chunk in a new task."""
        if self.exchange.timeline.asked >= self._check_at and not self._has_time():
            raise Interrupted
        return self._block

    async def _send(self, send: Callable[[], Any]) -> Any:
        with self._limited():
            return await send()

    async def _next(self) -> bytes | None:
        self._chunks = self._chunks or aiter(self.stream)
        with self._limited():
            return await anext(self._chunks, None)

    async def _close(self) -> None:
        _timers.cancel(self._timer)
        if self.exchange.cut or being_cancelled():
            free_lost_connections(self.exchange.pool, self._block)
        if self.exchange.client is not None:
            self.exchange.client.listeners.discard(self._wake)
        if self.stream is not None:
            # After a cancelled read, httpx2 keeps its place in the pool until this.
            await self.stream.aclose()
        # It is still running if another task closes the stream under its reader.
        with suppress(AttributeError, RuntimeError):
            await self._chunks.aclose()
