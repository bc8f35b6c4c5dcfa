"""The default buffer: this process's memory."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextvars import Context
from dataclasses import dataclass, field

from llmtrace._core.validation import Seconds, checked
from llmtrace.sse._buffer import BATCH, Buffer, Bytes, Event, Gone

# About what CPython needs for a stream and for an event, besides its data.
_STREAM_OVERHEAD = 1500
_EVENT_OVERHEAD = 120


@dataclass(slots=True)
class _Log:
    events: list[Event] = field(default_factory=list)
    grown: asyncio.Event = field(default_factory=asyncio.Event)
    size: int = 0
    touched: bool = False


class MemoryBuffer(Buffer):
    """Holds streams for one process, each until `keep` seconds after its end.

    At `max_bytes` in all, ended streams are forgotten early, oldest first. If the running ones
    fill it alone, a stream that needs more room fails as `overloaded`.
    """

    def __init__(self, *, keep: float = 120, max_bytes: int = 256 * 2**20) -> None:
        self._keep = checked("keep", keep, Seconds)
        self._max_bytes: int = checked("max_bytes", max_bytes, Bytes)
        self._size = 0
        self._logs: dict[str, _Log] = {}
        self._ended: dict[str, asyncio.TimerHandle] = {}

    async def write(self, stream: str, start: int, events: Sequence[Event]) -> bool:
        size = sum(len(event.data) + _EVENT_OVERHEAD for event in events)
        if start == 0:
            size += _STREAM_OVERHEAD
        if events and not self._make_room(size):
            if start > 0:
                self._append(stream, [Event.of("error", reason="overloaded")], 0)
            raise Gone("overloaded")
        if start == 0:
            self._logs[stream] = _Log()
        self._append(stream, events, size)
        log = self._logs[stream]
        touched, log.touched = log.touched, False
        return touched

    async def touch(self, stream: str) -> None:
        if log := self._logs.get(stream):
            log.touched = True

    async def follow(self, stream: str, start: int) -> AsyncGenerator[Sequence[Event], None]:
        # Holding the log lets a connected client finish after the stream is forgotten.
        log = self._logs.get(stream)
        if log is None:
            raise Gone("expired")
        while True:
            if events := log.events[start : start + BATCH]:
                start += len(events)
                yield events
            elif start > len(log.events) or log.events[-1].is_last:
                raise Gone("invalid_id")
            else:
                await log.grown.wait()

    async def aclose(self) -> None:
        for stream in list(self._ended):
            self._forget(stream)

    def _append(self, stream: str, events: Sequence[Event], size: int) -> None:
        if not events:
            return
        log = self._logs[stream]
        log.events += events
        log.size += size
        self._size += size
        log.grown.set()
        log.grown.clear()
        if events[-1].is_last:
            # An empty context, or the timer would keep the request's alive.
            self._ended[stream] = asyncio.get_running_loop().call_later(
                self._keep, self._forget, stream, context=Context()
            )

    def _make_room(self, size: int) -> bool:
        while self._ended and self._size + size > self._max_bytes:
            self._forget(next(iter(self._ended)))
        return self._size + size <= self._max_bytes

    def _forget(self, stream: str) -> None:
        self._ended.pop(stream).cancel()
        self._size -= self._logs.pop(stream).size
