"""Generates one answer into the buffer, apart from any connection.

The pump reads the source and never waits for anything else. The writer moves what it has read
to the buffer, and decides when to stop it.
"""

import asyncio
import traceback
from collections.abc import Callable
from contextlib import aclosing, suppress
from math import inf

from llmtrace._budget import current_budget
from llmtrace._errors import failure
from llmtrace.sse._buffer import BATCH, Buffer, Event, Gone, Unavailable, log
from llmtrace.sse._source import Source, pieces

# Calls are cut at the deadline itself. This lets the source then give a degraded answer.
_SECONDS_PAST_DEADLINE = 1


def tick(grace: float) -> float:
    """How often a connection touches its stream, and a silent producer writes."""
    return min(1, grace / 4)


class Producer:
    """Starts at once. `task` ends when the last event is written and the source is closed."""

    def __init__(
        self,
        buffer: Buffer,
        stream: str,
        source: Callable[[], Source],
        grace: float,
        max_bytes: int,
    ) -> None:
        self._buffer = buffer
        self._stream = stream
        self._grace = grace
        self._room = max_bytes
        self._written = 1  # The start event.
        self._pending: list[Event] = []
        self._has_pending = asyncio.Event()
        self._ended = False
        self._pump = asyncio.create_task(self._read_source(source))
        self.task = asyncio.create_task(self._run())

    def stop(self, reason: str) -> None:
        if not self._ended:
            self._add(Event.of("error", reason=reason))
            self._pump.cancel()

    def _add(self, event: Event) -> None:
        if not self._ended:
            self._ended = event.is_last
            self._pending.append(event)
            self._has_pending.set()

    async def _read_source(self, source: Callable[[], Source]) -> None:
        try:
            self._add(await self._read_pieces(source()))
        except Exception as error:
            reason = failure(error).reason
            self._add(Event.of("error", reason=reason))
            # The message is left out: it could quote a prompt or a key.
            frames = "".join(traceback.format_tb(error.__traceback__)) if reason == "other" else ""
            log.warning("a source failed with %s (%s)\n%s", type(error).__name__, reason, frames)
        finally:
            self._add(Event.of("error", reason="cancelled"))

    async def _read_pieces(self, source: Source) -> Event:
        """Add an event for each piece, and return the last event."""
        degraded = False
        async with aclosing(pieces(source)) as each:
            async for piece in each:
                text = getattr(piece, "text", piece)
                if not isinstance(text, str):
                    raise TypeError("a source must yield str, or pieces whose .text is a str")
                reset = getattr(piece, "reset", False)
                degraded = bool(getattr(piece, "degraded", False)) or (degraded and not reset)
                if text or reset:
                    event = Event.of("reset" if reset else "text", text=text)
                    self._room -= len(event.data)
                    if self._room < 0:
                        return Event.of("error", reason="too_long")
                    self._add(event)
                if self._ended:
                    break
                # A source that never waits must not hold up the loop.
                await asyncio.sleep(0)
        return Event.of("done", degraded=degraded)

    async def _run(self) -> None:
        try:
            await self._write_all()
        except (Gone, Unavailable) as error:
            log.warning("a stream was stopped by its buffer: %s", error)
        finally:
            self.stop("cancelled")
            await asyncio.wait([self._pump])

    async def _write_all(self) -> None:
        now, interval = asyncio.get_running_loop().time, tick(self._grace)
        budget = current_budget()
        time_left = budget.remaining if budget and budget.enforced else inf
        deadline = now() + time_left + _SECONDS_PAST_DEADLINE
        unwatched = 0.0
        while self._pending or not self._ended:
            began = now()
            try:
                touched = await self._write_next(interval)
            except Unavailable:
                await asyncio.sleep(interval)
                unwatched += now() - began
                if unwatched > self._grace:
                    raise
                continue
            # At most one tick for each turn: no client could touch while the loop was blocked.
            unwatched = 0 if touched else unwatched + min(now() - began, interval)
            if unwatched >= self._grace + interval:
                self.stop("abandoned")
            elif now() > deadline:
                self.stop("budget")

    async def _write_next(self, patience: float) -> bool:
        if not self._pending:
            self._has_pending.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._has_pending.wait()
        events = self._pending[:BATCH]
        touched = await self._buffer.write(self._stream, self._written, events)
        self._written += len(events)
        del self._pending[: len(events)]
        return touched
