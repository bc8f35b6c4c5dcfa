"""Turns a request into a new stream, or into the rest of an earlier one."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import Response

from llmtrace._budget import outlive_request
from llmtrace._core.validation import Seconds, SettingsError, checked
from llmtrace.sse._buffer import Buffer, Bytes, Event, Gone, Unavailable, log
from llmtrace.sse._memory import MemoryBuffer
from llmtrace.sse._producer import Producer, tick
from llmtrace.sse._source import Source

# An event's id is "<stream>.<number>". The last one's has ".end" after it, so that the reconnection
# a browser always makes can be turned away by any replica, at any later time.
_EVENT_ID = re.compile(r"(?P<stream>[\w-]{32})\.(?P<number>\d{1,9})", re.ASCII)
_END = ".end"
_RECONNECT_MS = 1000


class Streams:
    """An application's resumable streams. Make one, and use it on one event loop.

    A comment is sent every `heartbeat` seconds. Generation stops once no client has been connected
    for `grace` seconds, or when the answer's events pass `max_bytes`.
    """

    def __init__(
        self,
        buffer: Buffer | None = None,
        *,
        heartbeat: float = 15,
        grace: float = 30,
        max_bytes: int = 4 * 2**20,
    ) -> None:
        if not isinstance(buffer, Buffer | None):
            raise SettingsError("buffer must be a MemoryBuffer() or a RedisBuffer(url)")
        self._buffer = buffer or MemoryBuffer()
        self._heartbeat = checked("heartbeat", heartbeat, Seconds)
        self._grace = checked("grace", grace, Seconds)
        self._max_bytes = checked("max_bytes", max_bytes, Bytes)
        self._producers: set[Producer] = set()

    async def respond(self, request: Request, source: Callable[[], Source]) -> Response:
        """Stream what `source()` yields or, given a Last-Event-ID, resume without calling it."""
        if not callable(source):
            raise TypeError("source must be a function, so that a resumed stream need not call it")
        last_id = request.headers.get("last-event-id")
        if request.method == "HEAD" or (last_id and last_id.endswith(_END)):
            # The one status that tells an EventSource to stop reconnecting.
            return Response(status_code=204, headers={"cache-control": "no-store"})
        if not last_id:
            return await self._start(source)
        if match := _EVENT_ID.fullmatch(last_id):
            return self._response(match["stream"], int(match["number"]) + 1)
        return _refusal("invalid_id")

    async def aclose(self, wait: float = 0) -> None:
        """Give running answers `wait` seconds to finish, end the rest, and close the buffer."""
        if tasks := [producer.task for producer in self._producers]:
            await asyncio.wait(tasks, timeout=wait)
            for producer in self._producers:
                producer.stop("cancelled")
            await asyncio.wait(tasks)
        await self._buffer.aclose()

    async def _start(self, source: Callable[[], Source]) -> Response:
        stream = secrets.token_urlsafe(24)
        try:
            # This gives the client an id to resume from before the model has said anything.
            await self._buffer.write(stream, 0, [Event.of("start")])
        except (Gone, Unavailable) as error:
            log.warning("a stream was refused by its buffer: %s", error)
            return _refusal("overloaded" if isinstance(error, Gone) else "unavailable", 503)
        with outlive_request():
            producer = Producer(self._buffer, stream, source, self._grace, self._max_bytes)
        self._producers.add(producer)
        producer.task.add_done_callback(lambda _: self._producers.remove(producer))
        return self._response(stream, 0)

    def _response(self, stream: str, start: int) -> Response:
        return EventSourceResponse(
            self._send(stream, start),
            ping=self._heartbeat,
            # It runs beside the sending, so a client too slow to take more still counts.
            data_sender_callable=partial(self._keep_touching, stream),
        )

    async def _send(self, stream: str, number: int) -> AsyncIterator[bytes]:
        # By the standard, a heartbeat would wipe the id of a connection that has had none yet.
        resumed_id = f"{stream}.{number - 1}" if number else None
        yield ServerSentEvent(id=resumed_id, retry=_RECONNECT_MS).encode()
        try:
            async with aclosing(self._buffer.follow(stream, number)) as batches:
                async for events in batches:
                    yield b"".join(
                        _encode(e, f"{stream}.{n}") for n, e in enumerate(events, number)
                    )
                    number += len(events)
                    if events[-1].is_last:
                        return
        except Gone as gone:
            yield _encode(Event.of("error", reason=gone.reason), f"{stream}.{number}")
        except Unavailable as error:
            # With no last event, the client reconnects.
            log.warning("a connection was closed, as its buffer is unavailable: %s", error)

    async def _keep_touching(self, stream: str) -> None:
        while True:
            with suppress(Unavailable):
                await self._buffer.touch(stream)
            await asyncio.sleep(tick(self._grace))


def _encode(event: Event, event_id: str) -> bytes:
    event_id += _END if event.is_last else ""
    return ServerSentEvent(event.data, event=event.name, id=event_id).encode()


def _refusal(reason: str, status: int = 200) -> Response:
    # An event, since a page cannot read the status or body of an EventSource's HTTP error.
    body = _encode(Event.of("error", reason=reason), "")
    return Response(body, status, {"cache-control": "no-store"}, "text/event-stream")
