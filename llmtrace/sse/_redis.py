"""A buffer in Redis Streams, so that any replica can resume a stream.

Each stream has three keys. `events` holds position n as entry 0-(n+1). `lease` holds their number,
and exists while the producer keeps writing. `touched` exists if a client has been there since the
last write. A producer whose lease ran out may never write again, so every reader is told the same
ending.
"""

from collections.abc import AsyncGenerator, Sequence
from itertools import chain
from math import ceil
from typing import Annotated, Any

from msgspec import Meta

from llmtrace._core.validation import LONGEST, Seconds, checked
from llmtrace.sse._buffer import BATCH, Buffer, Event, Gone
from llmtrace.sse._redis_link import RedisLink

_Lease = Annotated[float, Meta(ge=2, le=LONGEST, description="a number of seconds, 2 or more")]

_WRITE = """
local events, lease, touched = unpack(KEYS)
local start, length = tonumber(ARGV[1]), redis.call('XLEN', events)
if length < start or (start > 0 and redis.call('EXISTS', lease) == 0) then
    redis.call('DEL', lease)
    return -1
end
-- Skip what an earlier try of this write has already added.
for i = 4 + 2 * (length - start), #ARGV, 2 do
    length = length + 1
    redis.call('XADD', events, '0-' .. length, 'name', ARGV[i], 'data', ARGV[i + 1])
end
redis.call('SET', lease, length, 'PX', ARGV[2])
redis.call('PEXPIRE', events, ARGV[3])
return redis.call('DEL', touched)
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
        self._lease_ms = ceil(checked("lease", lease, _Lease) * 1000)
        self._keep_ms = ceil(checked("keep", keep, Seconds) * 1000) + self._lease_ms
        self._prefix = prefix
        self._redis = RedisLink(url, options)

    async def write(self, stream: str, start: int, events: Sequence[Event]) -> bool:
        keys = [self._key(stream, name) for name in ("events", "lease", "touched")]
        arguments = [start, self._lease_ms, self._keep_ms, *chain.from_iterable(events)]
        touched = await self._redis.run("EVAL", _WRITE, len(keys), *keys, *arguments)
        if touched < 0:
            raise Gone("producer_lost")
        return bool(touched)

    async def touch(self, stream: str) -> None:
        await self._redis.run("SET", self._key(stream, "touched"), 1, "PX", self._lease_ms)

    async def follow(self, stream: str, start: int) -> AsyncGenerator[Sequence[Event], None]:
        events, lease = self._key(stream, "events"), self._key(stream, "lease")
        while True:
            await self._redis.wait_while(lease, str(start))
            entries = await self._redis.run("XRANGE", events, f"0-{start + 1}", "+", "COUNT", BATCH)
            if not entries:
                break
            start += len(entries)
            yield [Event(**fields) for _, fields in entries]
        length = await self._redis.run("XLEN", events)
        if length == 0:
            raise Gone("expired")
        raise Gone("invalid_id" if start > length else "producer_lost")

    async def aclose(self) -> None:
        await self._redis.aclose()

    def _key(self, stream: str, name: str) -> str:
        return f"{self._prefix}{stream}:{name}"
