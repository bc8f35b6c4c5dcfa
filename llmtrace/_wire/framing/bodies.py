"""Bodies that are one JSON object, read when they are complete."""

import re
from contextlib import suppress

from llmtrace._wire.decoding import Bytes, Shape, decoder
from llmtrace._wire.errors import reason_for_error
from llmtrace._wire.framing.base import Framing
from llmtrace._wire.framing.objects import JsonObjects
from llmtrace._wire.limits import MAX_ERROR_BODY, MAX_EVENT, Unparsed
from llmtrace._wire.reply import Reply

_EDGE = 4096
_LONG = 4 * _EDGE
_VECTORS = re.compile(rb'"(?:data|embeddings?|values)"\s*:\s*\[(?=\s*(\S))')


class WholeBody(Framing):
    limit = MAX_EVENT

    def __init__(self) -> None:
        self._body = bytearray()

    def feed(self, reply: Reply, chunk: bytes) -> Framing:
        if len(self._body) + len(chunk) > self.limit:
            raise Unparsed
        self._body += chunk
        return self

    def close(self, reply: Reply) -> None:
        try:
            _read_whole(reply, self._body)
        except Unparsed:
            # It may have been cut short, or be JSON lines from a server that streams regardless.
            JsonObjects().feed(reply, bytes(self._body)).close(reply)


def _read_whole(reply: Reply, body: Bytes) -> None:
    reply.event(body)
    reply.finished = reply.finished or not reply.error_event


class VectorBody(WholeBody):
    """Embeddings. Once the body proves long, only its two ends are kept."""

    def feed(self, reply: Reply, chunk: bytes) -> Framing:
        if len(self._body) <= _LONG < len(self._body) + len(chunk):
            start = bytes(self._body) + chunk[:_LONG]
            if found := _VECTORS.search(start, 0, _EDGE):
                return _Edges(start[: found.end()], found[1], bytes(self._body)).feed(reply, chunk)
        return super().feed(reply, chunk)


class _Edges(Framing):
    def __init__(self, head: bytes, first: bytes, tail: bytes) -> None:
        self._head = head  # up to the bracket that opens the vectors
        self._last = {b"{": rb"\}", b"[": rb"\]"}.get(first, rb'[0-9"]')  # how an element ends
        self._tail = tail

    def feed(self, reply: Reply, chunk: bytes) -> Framing:
        self._tail = (self._tail + chunk[-_EDGE:])[-_EDGE:]
        return self

    def close(self, reply: Reply) -> None:
        tail = self._tail
        for found in re.finditer(self._last + rb"\s*(?=\])", tail):
            with suppress(Unparsed):
                return _read_whole(reply, self._head + tail[found.end() :])
        if tail.rstrip().endswith(b"}"):  # perhaps complete, so it must not pass for cut short
            raise Unparsed
        return None


class _Rejection(Shape):
    error: object = None


_decode_rejection = decoder(_Rejection)


class ErrorBody(WholeBody):
    """The body of an error status, which can add one thing to it: that a filter was the cause."""

    limit = MAX_ERROR_BODY

    def close(self, reply: Reply) -> None:
        if self._body.strip():
            error = _decode_rejection(self._body).error
            if reason_for_error(error) == "content_filter":
                reply.fail(error)
