"""Bounds each blocking socket operation by the time left, so that no thread has to watch it.

httpcore's own timeout starts again with every byte, which is how keep-alives defeat it.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from math import inf
from time import monotonic
from typing import Any
from weakref import ref

from llmtrace._hooks.exchange import Exchange
from llmtrace._hooks.patches import patches

# How soon a blocked read notices that the client has hung up.
HANG_UP_CHECK_SECONDS = 0.25
# A write starts small, and grows only while the server takes it at once.
LEAST_WRITE, MOST_WRITE = 1 << 16, 1 << 20
AT_ONCE_SECONDS = 0.005

sending: ContextVar[Exchange | None] = ContextVar("llmtrace_sending", default=None)


def install(http: Any) -> None:
    """Called for the first request with a limit, so that until then reads cost nothing extra."""
    backend = sys.modules.get(f"{http.__name__.replace('httpx', 'httpcore')}._backends.sync")
    if backend is not None and not patches.covers(backend.SyncStream, "read"):
        for stream in (backend.TLSinTLSStream, backend.SyncStream):
            patches.wrap(stream, "write", partial(_clamp_write, backend.WriteTimeout))
            patches.wrap(stream, "read", partial(_clamp_read, backend.ReadTimeout))


def _clamp_read(timed_out: type[Exception], read: Callable[..., bytes]) -> Callable[..., bytes]:
    def clamped_read(stream: Any, max_bytes: int, timeout: float | None = None) -> bytes:
        exchange = (writer := getattr(stream, "_llmtrace_writer", None)) and writer()
        # On HTTP/2 a read that times out fails every request on the connection.
        if exchange is None or exchange.multiplexed:
            return read(stream, max_bytes, timeout)
        while (left := exchange.time_left(monotonic())) > 0:
            if exchange.client is not None:
                left = min(left, HANG_UP_CHECK_SECONDS)
            if left >= (inf if timeout is None else timeout):
                return read(stream, max_bytes, timeout)
            try:
                return read(stream, max_bytes, left)
            except timed_out:
                timeout = timeout and timeout - left
        raise timed_out

    return clamped_read


def _clamp_write(timed_out: type[Exception], write: Callable[..., None]) -> Callable[..., None]:
    def clamped_write(stream: Any, buffer: bytes, timeout: float | None = None) -> None:
        exchange = sending.get()
        # What is read from a connection answers what was last written to it.
        stream._llmtrace_writer = exchange and ref(exchange)
        if exchange is None or exchange.multiplexed:
            return write(stream, buffer, timeout)
        # In pieces, since the timeout also starts again whenever the server takes a few bytes.
        rest, size = memoryview(buffer), LEAST_WRITE
        while rest:
            if (left := exchange.hard_time_left(began := monotonic())) <= 0:
                raise timed_out
            write(stream, rest[:size], min(left, timeout or inf))
            rest = rest[size:]
            at_once = monotonic() - began < AT_ONCE_SECONDS
            size = min(4 * size, MOST_WRITE) if at_once else LEAST_WRITE
        return None

    return clamped_write
