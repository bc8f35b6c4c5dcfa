"""The few HTTP headers that llmtrace reads and adds."""

import math
import time
from contextlib import suppress
from typing import Any

from opentelemetry.trace import SpanContext

from llmtrace import _settings

Headers = dict[bytes, bytes]


def by_name(headers: Any) -> Headers:
    # One pass over httpx's own list costs less than a single lookup through its public API.
    return {name: value for _, name, value in headers._list}


def retry_after(headers: Headers) -> float | None:
    """The wait that a server asks for, in seconds."""
    for name, per_second in ((b"retry-after-ms", 1000), (b"retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / per_second) >= 0:
                return seconds
    if b"retry-after" in headers:
        from email.utils import mktime_tz, parsedate_tz

        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(headers[b"retry-after"].decode("latin-1")):
                return max(0.0, mktime_tz(date) - time.time())
    return None


def traceparent(ids: SpanContext) -> bytes:
    return b"00-%032x-%016x-%02x" % (ids.trace_id, ids.span_id, ids.trace_flags)


def to_propagate(ids: SpanContext, host: str, time_left: float) -> list[tuple[bytes, bytes]]:
    """The trace goes to every host. Baggage and the time left go only to the listed ones."""
    added = [(b"traceparent", traceparent(ids))] if ids.is_valid else []
    settings = _settings.current()
    if settings.propagate_to and _settings.listed(host, settings.propagate_to):
        from opentelemetry.baggage.propagation import W3CBaggagePropagator

        carrier = {"tracestate": ids.trace_state.to_header()} if ids.trace_state else {}
        W3CBaggagePropagator().inject(carrier)
        if time_left < math.inf:
            carrier[settings.deadline_header.lower()] = str(max(1, int(time_left * 1000)))
        added += [(name.encode(), value.encode()) for name, value in carrier.items()]
    return added
