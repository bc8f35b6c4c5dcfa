"""A budget for each HTTP request of an ASGI application, such as FastAPI or Starlette."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import Context
from functools import partial
from typing import Any

from llmtrace._budget import Budget, Client
from llmtrace._errors import failure
from llmtrace._requests import (
    OUT_OF_TIME,
    OUT_OF_TIME_HEADERS,
    Middleware,
    is_out_of_time,
    trace_header,
)

__all__ = ["BudgetMiddleware"]

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class BudgetMiddleware(Middleware):
    """`app.add_middleware(BudgetMiddleware, seconds=75)`. It runs on asyncio."""

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self.skips(scope["path"]):
            await self.app(scope, receive, send)
            return
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        root = scope.get("root_path", "")
        block = self.budget_for(scope["method"], headers, lambda: _route(scope, root))
        inbox = _Inbox(receive)
        outbox = _Outbox(send, partial(self.fallback or _unavailable, scope, inbox.receive))
        try:
            async with block as running:
                outbox.budget = running
                if running.enforced:
                    running.client = inbox.watch(at_once="expect" not in headers)
                    # An application that waits for a thread cannot be cancelled in time.
                    outbox.fall_back_after(running.remaining + block.grace)
                await self.app(scope, inbox.receive, outbox.send)
        except Exception as error:
            if inbox.client.gone and failure(error).reason == "cancelled":
                return
            # A response that has begun is broken off, so that it is not taken for a whole one.
            if outbox.started or not is_out_of_time(outbox.budget, error=error):
                raise
            outbox.fall_back()
        finally:
            try:
                await outbox.close()
            finally:
                inbox.close()


def _route(scope: Message, root: str) -> str | None:
    template = getattr(scope.get("route"), "path", None)
    # The part that mounts have added; a parameter in it would be a value, not a template.
    mounted = scope.get("root_path", "").removeprefix(root)
    for name, value in scope.get("path_params", {}).items() if mounted else ():
        if template and f"{{{name}" not in template:
            mounted = mounted.replace(f"/{value}", f"/{{{name}}}", 1)
    return template and mounted + template


async def _unavailable(scope: Message, receive: Receive, send: Send) -> None:
    await send(
        {"type": "http.response.start", "status": 503, "headers": _encoded(OUT_OF_TIME_HEADERS)}
    )
    await send({"type": "http.response.body", "body": OUT_OF_TIME})


def _encoded(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]


class _Inbox:
    """Reads ahead of the application, to hear of a disconnect while it is busy with a model."""

    def __init__(self, receive: Receive) -> None:
        self.client = Client()
        self._receive = receive
        # Small, so that an upload still waits for the application.
        self._messages: asyncio.Queue[Message | Exception] = asyncio.Queue(1)
        self._watching = False
        self._reader: asyncio.Task[None] | None = None

    def watch(self, at_once: bool) -> Client:
        """Reading would answer `Expect: 100-continue`, which is for the application to decide."""
        self._watching = True
        if at_once:
            self._start()
        return self.client

    def _start(self) -> None:
        self._reader = self._reader or asyncio.create_task(self._read(), context=Context())

    async def _read(self) -> None:
        while True:
            try:
                message: Message | Exception = await self._receive()
            except Exception as error:
                message = error
            if isinstance(message, Exception) or message["type"] == "http.disconnect":
                break
            await self._messages.put(message)
        if not isinstance(message, Exception):
            self.client.hang_up()
        # For everyone who asks from now on.
        while True:
            await self._messages.put(message)

    async def receive(self) -> Message:
        if not self._watching:
            return await self._receive()
        self._start()
        message = await self._messages.get()
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        self._watching = False
        if self._reader is not None:
            self._reader.cancel()


class _Outbox:
    """Sends the application's response or, if that has not begun in time, the fallback."""

    budget: Budget

    def __init__(self, send: Send, fallback: Callable[[Send], Any]) -> None:
        self._send = send
        self._fallback = fallback
        self._timer: asyncio.TimerHandle | None = None
        self._falling_back: asyncio.Future[None] | None = None
        self._status = 0

    @property
    def started(self) -> bool:
        return self._status != 0

    def fall_back_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self.fall_back)

    def fall_back(self) -> None:
        if not self.started and self._falling_back is None:
            self._falling_back = asyncio.ensure_future(self._fallback(self._pass_on))

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if is_out_of_time(self.budget, message["status"]):
                self.fall_back()
            if self._falling_back is None:
                self._status = message["status"]
        if self._falling_back is not None:
            self.budget.end(None, "exceeded")
            return
        last = message["type"] == "http.response.pathsend" or (
            message["type"] == "http.response.body" and not message.get("more_body")
        )
        # Servers report a finished response as a disconnect, which must stop nothing.
        if last and self.budget.client is not None:
            self.budget.client.served = True
        await self._pass_on(message)
        if last:
            self.budget.end(None, "error" if self._status >= 500 else "ok")

    async def _pass_on(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = [*message.get("headers", ()), *_encoded(trace_header(self.budget))]
            message = {**message, "headers": headers}
        await self._send(message)

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._falling_back is not None:
            await self._falling_back
