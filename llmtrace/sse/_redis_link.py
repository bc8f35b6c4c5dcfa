"""One connection to Redis for all of a process's streams.

Commands that queue up during a round trip go out together in the next, so a busy process does
less work for each. A caller may be cancelled at any point without disturbing the connection.
"""

import asyncio
from contextvars import Context
from typing import Any

from llmtrace.sse._buffer import Unavailable

POLL_SECONDS = 0.025
_TIMEOUTS = {"socket_connect_timeout": 2, "socket_timeout": 5}


class RedisLink:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        try:
            from redis.asyncio import Redis
        except ImportError as error:
            hint = 'RedisBuffer needs redis: pip install ".[redis]" in llmtrace\'s source'
            raise ImportError(hint) from error
        options = _TIMEOUTS | options | {"decode_responses": True}
        self._redis: Any = Redis.from_url(url, **options)
        self._commands: dict[asyncio.Future[Any], tuple[object, ...]] = {}
        self._watches: dict[asyncio.Future[None], tuple[str, str]] = {}
        self._sender: asyncio.Task[None] | None = None
        self._poller: asyncio.Task[None] | None = None

    async def run(self, *command: object) -> Any:
        """The command's reply, or Unavailable."""
        reply: asyncio.Future[Any] = asyncio.Future()
        self._commands[reply] = command
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send(), context=Context())
        return await reply

    async def wait_while(self, key: str, value: str) -> None:
        """Return once the key no longer has this value, or raise Unavailable."""
        changed: asyncio.Future[None] = asyncio.Future()
        self._watches[changed] = key, value
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll(), context=Context())
        try:
            await changed
        finally:
            del self._watches[changed]

    async def aclose(self) -> None:
        if self._sender is not None:
            await asyncio.wait([self._sender])
        await self._redis.aclose()

    async def _send(self) -> None:
        while self._commands:
            batch, self._commands = self._commands, {}
            pipeline = self._redis.pipeline(transaction=False)
            for command in batch.values():
                pipeline.execute_command(*command)
            try:
                results = await pipeline.execute(raise_on_error=False)
            except Exception as error:
                results = [error] * len(batch)
            for reply, result in zip(batch, results, strict=True):
                _settle(reply, result)

    async def _poll(self) -> None:
        # A blocking read would need a connection for each client.
        while watches := self._watches.copy():
            try:
                values = await self.run("MGET", *(key for key, _ in watches.values()))
            except Unavailable as error:
                for changed in watches:
                    _settle(changed, error)
            else:
                for (changed, (_, before)), value in zip(watches.items(), values, strict=True):
                    if value != before:
                        _settle(changed, None)
            await asyncio.sleep(POLL_SECONDS)


def _settle(future: asyncio.Future[Any], result: object) -> None:
    if future.done():
        return
    if isinstance(result, Exception):
        # Only the type: redis-py's message quotes the command, and so the answer.
        cause = result if isinstance(result, Unavailable) else type(result).__name__
        future.set_exception(Unavailable(str(cause)))
    else:
        future.set_result(result)
