"""Plays one reply on one connection: its events, delays and fault."""

import asyncio
import math
import time
from collections.abc import Callable

from llmtrace.testing._compression import COMPRESSORS
from llmtrace.testing._dialects.base import Cue, Dialect, encode
from llmtrace.testing._http import Connection
from llmtrace.testing._request import Ending


class Playback:
    """`end` is called before the last bytes go out, so a test that has them sees the ending."""

    def __init__(
        self, connection: Connection, dialect: Dialect, end: Callable[[Ending], None]
    ) -> None:
        self._connection = connection
        self._dialect = dialect
        self._reply = dialect.reply
        self._end = end
        self._compressor = COMPRESSORS[self._reply.compress]()
        # The latest piece is held until it is known whether it is the last.
        self._held = b""
        self._streamed = self._reply.body is not None or (
            dialect.request.stream and self._reply.status < 400
        )

    async def run(self) -> None:
        reply = self._reply
        if reply.headers_delay:
            await asyncio.sleep(reply.headers_delay)
        if reply.fault == "reset":
            self._hang_up()
        elif self._dialect.request.method == "HEAD" or reply.status in (204, 304):
            self._end("complete")
            self._connection.write_head(reply.status, reply.extra_headers, has_body=False)
        else:
            await (self._play_stream() if self._streamed else self._play_whole())
            await self._play_ending()

    async def _play_stream(self) -> None:
        """Send events until the end, or until the fault is due."""
        reply = self._reply
        is_raw_whole = isinstance(reply.body, bytes)
        self._write_head(self._dialect.stream_type, reply.body_chunks[0] if is_raw_whole else None)
        sent = 0
        for event in self._dialect.stream():
            if isinstance(event, bytes):
                await self._send(event)
                continue
            if event is Cue.OUTPUT or (event is Cue.CLOSING and sent == 0):
                await self._wait(reply.delay_before(sent))
            if reply.fault and reply.after == ("finish" if event is Cue.FINISHED else sent):
                break
            sent += event is Cue.OUTPUT
        if reply.fault == "error":
            await self._send(self._dialect.error_event())

    async def _play_whole(self) -> None:
        reply, dialect = self._reply, self._dialect
        if reply.status >= 400 or reply.fault == "error":
            body = encode(dialect.error(reply.status if reply.status >= 400 else 500))
        else:
            body = encode(dialect.whole())
        if reply.fault == "truncate" and reply.after != "finish":
            body = b"\n\n"
        elif reply.fault in ("stall", "drop") and reply.after != "finish":
            body = body[: len(body) // 2] if reply.after else b""
        self._write_head("application/json", body)
        await self._wait(reply.first_token)
        await self._send(body)

    async def _play_ending(self) -> None:
        fault = self._reply.fault
        if fault == "stall":
            await self._wait(math.inf)
        elif fault == "drop":
            self._hang_up()
        else:
            trailer = self._compressor.finish()
            if self._reply.split:
                await self._queue(trailer)
            else:
                self._held += trailer
            self._end("faulted" if fault else "complete")
            self._connection.write_body(self._held, last=True)

    def _write_head(self, content_type: str, whole_body: bytes | None) -> None:
        reply = self._reply
        headers = {"content-type": content_type}
        is_plain = not (reply.fault or reply.keep_alive or reply.compress or reply.split)
        if whole_body is not None and is_plain:
            headers["content-length"] = str(len(whole_body))
        self._connection.write_head(reply.status, headers | reply.extra_headers)

    def _hang_up(self) -> None:
        self._end("faulted")
        self._connection.write_body(self._held)
        self._connection.reusable = False

    async def _wait(self, seconds: float) -> None:
        if not seconds:
            return
        await self._flush()
        deadline = time.monotonic() + seconds
        interval = self._reply.keep_alive or math.inf
        while (left := deadline - time.monotonic()) > interval:
            await asyncio.sleep(interval)
            await self._send(self._dialect.keep_alive() if self._streamed else b"\n")
            await self._flush()
        await asyncio.sleep(left)

    async def _send(self, event: bytes) -> None:
        if event:
            await self._queue(self._compressor.compress(event))

    async def _queue(self, data: bytes) -> None:
        size = self._reply.split or len(data) or 1
        for start in range(0, len(data), size):
            await self._flush()
            self._held = data[start : start + size]

    async def _flush(self) -> None:
        if self._held:
            self._connection.write_body(self._held)
            self._held = b""
            await self._connection.writer.drain()
