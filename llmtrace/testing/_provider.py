"""The server: one event loop on a background thread."""

import asyncio
import inspect
import logging
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Self

from llmtrace.testing._dialects import identify
from llmtrace.testing._dialects.base import Dialect, Ordinary
from llmtrace.testing._http import Connection
from llmtrace.testing._playback import Playback
from llmtrace.testing._reply import Reply
from llmtrace.testing._request import Ending, Request

KEPT_REQUESTS = 10_000
_BACKLOG = 4096

log = logging.getLogger("llmtrace.testing")


class FakeProvider:
    """A model provider on a free loopback port, which answers each API in its own dialect.

    `replies` are used in order, and the last one repeats. To choose by request, set `respond` to
    a function from Request to Reply. It runs on the server's thread: make it async to wait.
    """

    respond: Callable[[Request], Reply | Awaitable[Reply]]

    def __init__(self, *replies: Reply, ssl_context: ssl.SSLContext | None = None) -> None:
        if not isinstance(ssl_context, ssl.SSLContext | None):
            raise ValueError(f"ssl_context must be an ssl.SSLContext, not {ssl_context!r}")
        self.script(*replies)
        self.requests: list[Request] = []
        self.request_count = 0
        self.active = 0
        self._connections: set[Connection] = set()
        self._ssl_context = ssl_context
        self._port: int | None = None
        self._thread: threading.Thread | None = None

    @property
    def url(self) -> str:
        if self._port is None:
            raise RuntimeError("FakeProvider has no url until it is started")
        return f"{'https' if self._ssl_context else 'http'}://127.0.0.1:{self._port}"

    @property
    def open_connections(self) -> int:
        return len(self._connections)

    def script(self, *replies: Reply) -> None:
        """Answer the next requests with these replies, in place of any script or `respond`."""
        for reply in replies:
            if not isinstance(reply, Reply):
                raise ValueError(f"a script is made of Reply objects, not {reply!r:.80}")
        remaining = chain(replies, repeat(replies[-1] if replies else Reply()))
        self.respond = lambda _: next(remaining)

    def start(self) -> Self:
        if self._thread:
            raise RuntimeError("this FakeProvider is already running")
        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self._port = listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=self._run, args=[listener], name="llmtrace-fake-provider", daemon=True
        )
        self._thread.start()
        return self

    def stop(self) -> None:
        """Close the port and every connection."""
        if self._thread:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._thread = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen(listener))

    async def _listen(self, listener: socket.socket) -> None:
        server = await self._loop.create_server(
            lambda: Connection(self._serve), sock=listener, backlog=_BACKLOG, ssl=self._ssl_context
        )
        await self._stopping.wait()
        server.close()

    async def _serve(self, connection: Connection) -> None:
        self._connections.add(connection)
        try:
            with suppress(OSError):
                sock = connection.writer.get_extra_info("socket")
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while connection.reusable and (request := await connection.read_request()):
                await self._exchange(connection, request)
            connection.writer.close()
            await asyncio.wait([connection.hung_up])
        finally:
            self._connections.remove(connection)
            if not connection.hung_up.done():
                connection.writer.transport.abort()

    async def _exchange(self, connection: Connection, request: Request) -> None:
        dialect = identify(request)
        self.requests.append(request)
        del self.requests[:-KEPT_REQUESTS]
        self.active += 1
        self.request_count += 1
        answer = asyncio.create_task(self._answer(connection, request, dialect, self.request_count))
        try:
            await asyncio.wait([answer, connection.hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            if request.ended is None:
                connection.reusable = False
                self._end(request, "faulted" if self._stopping.is_set() else "client_closed")

    async def _answer(
        self, connection: Connection, request: Request, dialect: type[Dialect], number: int
    ) -> None:
        reply = await self._choose(request)
        speaker = (dialect if reply.body is None else Ordinary)(request, reply, number)
        with suppress(OSError):
            await Playback(connection, speaker, partial(self._end, request)).run()

    async def _choose(self, request: Request) -> Reply:
        try:
            reply = self.respond(request)
            if inspect.isawaitable(reply):
                reply = await reply
            if not isinstance(reply, Reply):
                raise ValueError(f"it returned {reply!r:.80}, not a Reply")
        except Exception as error:
            log.exception("FakeProvider.respond failed")
            return Reply(status=500, error_message=f"FakeProvider.respond failed: {error!r}")
        return reply

    def _end(self, request: Request, ending: Ending) -> None:
        self.active -= 1
        request.ended = ending
