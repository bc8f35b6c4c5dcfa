"""Server-sent events, as the HTML standard has them, and Gemini's bare JSON error among them."""

from contextlib import suppress

from llmtrace._wire.decoding import decoder
from llmtrace._wire.framing.base import Framing
from llmtrace._wire.framing.objects import JsonObjects
from llmtrace._wire.limits import MAX_ERROR_BODY, MAX_EVENT, Unparsed
from llmtrace._wire.reply import Reply

_PINGS = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_decode_error = decoder(dict[str, object])


class ServerSentEvents(Framing):
    def __init__(self) -> None:
        self._line = bytearray()  # not yet ended
        self._after_cr = False  # so an LF that comes next ends no second line
        self._name = b""
        self._data: bytearray | None = None
        self._bare: JsonObjects | None = None

    def feed(self, reply: Reply, chunk: bytes) -> Framing:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        last = chunk[-1:]
        self._after_cr = last == b"\r"
        lines = chunk.splitlines()
        unended = lines.pop() if last not in (b"\n", b"\r", b"") else b""
        if lines:
            if self._line:
                self._line += lines[0]
                lines[0] = bytes(self._line)
                self._line.clear()
            self._read_lines(reply, lines)
        if unended and not reply.ended:
            self._line += unended
            if len(self._line) > MAX_EVENT:
                raise Unparsed
        self.idle = not (self._line or self._after_cr or self._name or self._data or self._bare)
        return self

    def close(self, reply: Reply) -> None:
        # A last event that does not parse was cut short, which says nothing about the dialect.
        with suppress(Unparsed):
            self._read_lines(reply, [bytes(self._line), b""])

    def _read_lines(self, reply: Reply, lines: list[bytes]) -> None:
        for line in lines:
            if len(line) > MAX_EVENT:
                raise Unparsed
            field, _, value = line.partition(b":")
            if self._bare or field[:1] == b"{":
                bare = self._bare or JsonObjects()
                self._bare = None if bare.feed(reply, line + b"\n").idle else bare
            elif field == b"data":
                if self._data is None:
                    self._data = bytearray(value.removeprefix(b" ") or b" ")
                else:
                    self._data += b"\n" + value
                    if len(self._data) > MAX_EVENT:
                        raise Unparsed
            elif not line:
                self._dispatch(reply)
            elif field == b"event":
                self._name = value.strip()
            elif not field:
                reply.heartbeat()
            elif field == b"error":  # llama.cpp, before September 2025
                self._name, self._data = field, bytearray(value)
            if reply.ended:
                return

    def _dispatch(self, reply: Reply) -> None:
        name, data = self._name, self._data
        self._name, self._data = b"", None
        if name == b"error":
            reply.fail(_error_in(data))
        elif data is None or data.isspace() or name in _PINGS:
            reply.heartbeat()
        elif data.startswith(b"[DONE]"):
            reply.end()
        else:
            reply.event(data)


def _error_in(data: bytearray | None) -> object:
    with suppress(Unparsed):
        if data and len(data) <= MAX_ERROR_BODY:
            event = _decode_error(data)
            return event.get("error") or event
    return None
