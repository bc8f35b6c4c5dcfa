"""Amazon's binary event stream, in which Bedrock wraps a model's own events.

A frame is its length, its headers' length and a CRC of those two (4 bytes each, big-endian), then
the headers, a payload and a CRC of it all.
"""

import struct
import zlib

from llmtrace._wire.decoding import Shape, decoder
from llmtrace._wire.framing.base import Framing
from llmtrace._wire.limits import MAX_EVENT, Unparsed
from llmtrace._wire.reply import Reply

_PRELUDE = struct.Struct(">III")


class _Payload(Shape, rename={"event": "bytes"}):
    event: bytes = b""  # msgspec undoes the base64


_decode_payload = decoder(_Payload)


class EventStream(Framing):
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, reply: Reply, chunk: bytes) -> Framing:
        pending = self._pending
        pending += chunk
        while len(pending) >= _PRELUDE.size and not reply.ended:
            length, headers_length, checksum = _PRELUDE.unpack_from(pending)
            payload_start = _PRELUDE.size + headers_length
            if checksum != zlib.crc32(pending[:8]) or not payload_start + 4 <= length <= MAX_EVENT:
                raise Unparsed
            if len(pending) < length:
                break
            headers = pending[_PRELUDE.size : payload_start]
            if _header(headers, b":message-type") in ("exception", "error"):
                code = _header(headers, b":exception-type") or _header(headers, b":error-code")
                reply.fail({"code": code})
            elif event := _decode_payload(pending[payload_start : length - 4]).event:
                reply.event(event)
            del pending[:length]
        return self


def _header(headers: bytearray, name: bytes) -> str:
    """A string header is its name's length, the name, a 7, two bytes of length and the value."""
    rest = headers.partition(b"%c%b\x07" % (len(name), name))[2]
    return rest[2 : 2 + int.from_bytes(rest[:2])].decode(errors="replace")
