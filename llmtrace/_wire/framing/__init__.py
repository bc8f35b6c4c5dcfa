"""Chooses a framing by the body's first bytes, since servers mislabel what they send."""

from llmtrace._wire.framing.base import Framing
from llmtrace._wire.framing.bodies import VectorBody, WholeBody
from llmtrace._wire.framing.eventstream import EventStream
from llmtrace._wire.framing.objects import JsonObjects
from llmtrace._wire.framing.sse import ServerSentEvents
from llmtrace._wire.limits import Unparsed
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import ModelRequest

__all__ = ["Framing", "Undecided"]

_BLANK_OR_BOM = b"\n\r \t\xef\xbb\xbf"
_SSE_STARTS = (b"data:", b"event:", b":", b"id:", b"retry:", b"error:")


class Undecided(Framing):
    def __init__(self, request: ModelRequest, content_type: str) -> None:
        self._request = request
        self._content_type = content_type
        self._start = b""

    def feed(self, reply: Reply, chunk: bytes) -> Framing:
        start = (self._start + chunk).lstrip(_BLANK_OR_BOM)
        first = start[:1]
        framing: Framing
        if first == b"{" and not self._request.stream:
            framing = VectorBody() if self._request.dialect.vectors else WholeBody()
        elif first in (b"{", b"["):
            framing = JsonObjects()
        elif start.startswith(_SSE_STARTS):
            framing = ServerSentEvents()
        elif first == b"\0" and "eventstream" in self._content_type.lower():
            framing = EventStream()
        elif any(known.startswith(start) for known in _SSE_STARTS):
            if not start:
                reply.heartbeat()
            self._start = start
            return self
        else:
            raise Unparsed
        return framing.feed(reply, start)
