"""JSON objects one after another: Ollama's lines, or the elements of Gemini's array."""

import re

from llmtrace._wire.decoding import is_cut_short
from llmtrace._wire.framing.base import Framing
from llmtrace._wire.limits import MAX_DEPTH, MAX_EVENT, Unparsed
from llmtrace._wire.reply import Reply

_IN_STRING = rb'(?:[^"\\]++|\\.)*+'
# Each finds the next byte that matters, or the end.
_next_in_string = re.compile(_IN_STRING + rb"(.?)", re.DOTALL).match
_next_in_object = re.compile(rb'(?:[^"{}]++|"%b")*+(.?)' % _IN_STRING, re.DOTALL).match
_next_in_gap = re.compile(rb"[\s,\[]*+(.?)", re.DOTALL).match


class JsonObjects(Framing):
    def __init__(self) -> None:
        self._pending = bytearray()  # the object that has begun
        self._scanned = 0
        self._depth = 0
        self._in_string = False

    def feed(self, reply: Reply, chunk: bytes) -> Framing:
        if not self._depth and chunk.isspace():
            reply.heartbeat()
        pending = self._pending
        pending += chunk
        while not reply.ended and (end := self._scan(reply)):
            if end > MAX_EVENT:
                raise Unparsed
            reply.event(pending[:end])
            del pending[:end]
        if len(pending) > MAX_EVENT and not reply.ended:
            raise Unparsed
        self.idle = not pending
        return self

    def close(self, reply: Reply) -> None:
        if self._pending and not reply.events and not is_cut_short(self._pending):
            raise Unparsed

    def _scan(self, reply: Reply) -> int:
        """The length of the object at the front if it is complete, else 0."""
        pending = self._pending
        if not self._depth and not self._skip_gap(reply):
            return 0
        position = self._scanned
        while True:
            found = (_next_in_string if self._in_string else _next_in_object)(pending, position)
            assert found is not None
            mark, position = found[1], found.end()
            if mark == b'"':
                self._in_string = not self._in_string
            elif mark == b"{":
                self._depth += 1
                if self._depth > MAX_DEPTH:
                    raise Unparsed
            elif mark == b"}":
                self._depth -= 1
                if not self._depth:
                    return position
            else:  # the end, or a backslash whose partner is still to come
                self._scanned = found.start(1)
                return 0

    def _skip_gap(self, reply: Reply) -> bool:
        """Drop what lies between objects, and say whether the next one has begun."""
        while True:
            found = _next_in_gap(self._pending)
            assert found is not None
            mark = found[1]
            if mark == b"]" and reply.events:
                del self._pending[: found.end()]
            elif mark in (b"{", b""):
                del self._pending[: found.start(1)]
                self._depth = self._scanned = len(mark)
                return bool(mark)
            else:
                raise Unparsed
