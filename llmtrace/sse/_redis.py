"""A buffer in Redis Streams, so that any replica can resume a stream.

Each stream has two keys. `events` holds position n as entry 0-(n+1). `lease` exists while the
producer keeps writing, and is 1 if a client has touched it since. A producer whose lease ran out
may never write again, so every reader is told the same ending.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Sequence
from itertools import chain
from math import ceil
from typing import Annotated, Any

from msgspec import Meta

from llmtrace._core.validation import LONGEST, Seconds, checked
from llmtrace.sse._buffer import BATCH, Buffer, Event, Gone, Unavailable

_Lease = Annotated[float, Meta(ge=2, le=LONGEST, description="a number of seconds, 2 or more")]
_BLOCK_MS = 1000
_CLIENT_DEFAULTS = {"max_connections": 10_000, "socket_connect_timeout": 2, "socket_timeout": 5}

_WRITE = """
local events, lease, start = KEYS[1], KEYS[2], tonumber(ARGV[1])
local touched, length = redis.call('GET', lease), redis.call('XLEN', events)
if length < start or (start > 0 and not touched) then return -1 end
-- Skip what an earlier try of this write has already added.
for i = 4 + 2 * (length - start), #ARGV, 2 do
    length = length + 1
    redis.call('XADD', events, '0-' .. length, 'name', ARGV[i], 'data', ARGV[i + 1])
end
redis.call('SET', lease, 0, 'PX', ARGV[2])
redis.call('PEXPIRE', events, ARGV[3])
return tonumber(touched or 0)
"""


class RedisBuffer(Buffer):
    """Holds streams in the Redis at `url`, each for at least `keep` seconds after its end.

    A stream whose replica is silent for `lease` seconds ends as `producer_lost`. Other keyword
    arguments go to `redis.asyncio.from_url`.
    """

    def __init__(
        self,
        url: str,
        *,
        keep: float = 120,
        lease: float = 10,
        prefix: str = "llmtrace:sse:",
        **options: Any,
    ) -> None:
        try:
            from redis.asyncio import Redis, RedisError
        except ImportError as error:
            hint = 'RedisBuffer needs redis: pip install ".[redis]" in llmtrace\'s source'
            raise ImportError(hint) from error
        self._lease_ms = ceil(checked("lease", lease, _Lease) * 1000)
        self._keep_ms = ceil(checked("keep", keep, Seconds) * 1000) + self._lease_ms
        self._prefix = prefix
        options = _CLIENT_DEFAULTS | options | {"decode_responses": True}
        self._redis: Any = Redis.from_url(url, **options)
        self._errors = (RedisError, OSError)
        self._write = self._redis.register_script(_WRITE)

    async def write(self, stream: str, start: int, events: Sequence[Event]) -> bool:
        arguments = [start, self._lease_ms, self._keep_ms, *chain.from_iterable(events)]
        touched = await self._run(self._write(self._keys(stream), arguments))
        if touched < 0:
            raise Gone("producer_lost")
        return bool(touched)

    async def touch(self, stream: str) -> None:
        _, lease = self._keys(stream)
        await self._run(self._redis.set(lease, 1, xx=True, keepttl=True))

    async def follow(self, stream: str, start: int) -> AsyncGenerator[Sequence[Event], None]:
        while True:
            await self._check(stream, start)
            while events := await self._read(stream, start):
                start += len(events)
                yield events

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def _check(self, stream: str, start: int) -> None:
        events, lease = self._keys(stream)
        length, producing = await self._run(
            self._redis.pipeline().xlen(events).exists(lease).execute()
        )
        if length == 0:
            raise Gone("expired")
        if start > length:
            raise Gone("invalid_id")
        if start == length and not producing:
            raise Gone("producer_lost")

    async def _read(self, stream: str, start: int) -> list[Event]:
        events, _ = self._keys(stream)
        # XREAD only waits: the shape of its reply differs between RESP2 and RESP3.
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.xread({events: f"0-{start}"}, count=1, block=_BLOCK_MS)
        pipeline.xrange(events, f"0-{start + 1}", count=BATCH)
        _, entries = await self._run(pipeline.execute())
        return [Event(**fields) for _, fields in entries]

    def _keys(self, stream: str) -> tuple[str, str]:
        return f"{self._prefix}{{{stream}}}:events", f"{self._prefix}{{{stream}}}:lease"

    async def _run(self, command: Awaitable[Any]) -> Any:
        # A response is cancelled at every await, which would also cancel the client's clean-up
        # and leak its connection. So a command always runs to its end.
        running = asyncio.gather(command, return_exceptions=True)
        [result] = await asyncio.shield(running)
        if isinstance(result, self._errors):
            raise Unavailable(type(result).__name__) from result
        if isinstance(result, BaseException):
            raise result
        return result
