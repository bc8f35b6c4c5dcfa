"""The streams that stand in for a response's own. They pass on the same bytes, and end once."""

from collections.abc import AsyncIterator, Iterator
from contextvars import Context
from time import monotonic
from typing import Any

from llmtrace import _timers
from llmtrace._hooks.exchange import Exchange
from llmtrace._hooks.links import BlockingLink, Link
from llmtrace._loops import on_running_loop, run_blocking


class Body:
    def __init__(self, stream: Any, exchange: Exchange, link: Link | None = None) -> None:
        self._stream = stream
        self._exchange = exchange
        self._link = link
        self._closed = False

    @classmethod
    def stand_in(cls, response: Any, exchange: Exchange, link: Link | None = None) -> Any:
        if exchange.watched and not response.is_closed and response.status_code != 101:
            response.stream = cls(response.stream, exchange, link)
        return response

    @property
    def elapsed(self) -> Any:
        # httpx2 keeps a response's elapsed time on its stream.
        return self._stream.elapsed

    def _release(self) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        # The SDKs never close a stream that is dropped unread.
        if not self._closed:
            _timers.call_from_finalizer(self._release)


class BlockingBody(Body):
    _link: BlockingLink | None

    def __iter__(self) -> Iterator[bytes]:
        exchange, link = self._exchange, self._link
        see, timeline = exchange.see, exchange.timeline
        try:
            while link is not None and link.held:
                yield link.held.popleft()
            timeline.asked = monotonic()
            for chunk in self._stream if link is None else link.rest():
                see(chunk)
                yield chunk
                timeline.asked = monotonic()
        except BaseException as error:
            exchange.fail(error)
            raise
        exchange.finish(at_end=True)

    def close(self) -> None:
        self._closed = True
        self._exchange.finish(at_end=False)
        if self._link is None:
            self._stream.close()
        else:
            run_blocking(self._link.close())

    _release = close


class AsyncBody(Body):
    def __init__(self, stream: Any, exchange: Exchange, link: Link | None = None) -> None:
        super().__init__(stream, exchange, link)
        self._loop = on_running_loop()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        exchange, link = self._exchange, self._link
        see, timeline = exchange.see, exchange.timeline
        chunks = aiter(self._stream) if link is None else None
        try:
            if chunks is not None:
                timeline.asked = monotonic()
                async for chunk in chunks:
                    see(chunk)
                    yield chunk
                    timeline.asked = monotonic()
            elif link is not None:
                while link.held:
                    yield link.held.popleft()
                while (read := await link.read()) is not None:
                    yield read
        except BaseException as error:
            exchange.fail(error)
            if isinstance(error, GeneratorExit) and (close := getattr(chunks, "aclose", None)):
                await close()
            raise
        exchange.finish(at_end=True)

    async def aclose(self) -> None:
        self._closed = True
        self._exchange.finish(at_end=False)
        await (self._stream.aclose() if self._link is None else self._link.close())

    def _release(self) -> None:
        self._closed = True
        self._exchange.finish(at_end=False)
        if self._loop is not None:
            self._loop.spawn(self.aclose, Context())
