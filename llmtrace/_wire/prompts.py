"""Decodes a request without scanning its long prompt.

The prompt is one top-level member. It is cut out, and what is left is decoded in full. The cut is
exact: the part before it parses once it is closed, so the member is at the top level; and the cut
ends at the first place where that member could end, which is the true end if the rest then parses.
Finding that place takes `memchr`, many times faster than a JSON scan.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from msgspec import Raw

from llmtrace._wire.decoding import Shape, decoder
from llmtrace._wire.limits import Unparsed

T = TypeVar("T")

_LONG = 16 * 1024
_HEAD = 2048
_NEAR = 256
# A prompt with closing marks closer together than this is quicker to scan than to hop through.
_BYTES_PER_HOP = 2048

_START = re.compile(rb'"(messages|input|contents|prompt)": ?(\[|")')
# Another member or the body's end follows. A role that ends an object is a message's own.
_END = re.compile(rb'.\s*+(?:,\s*+"(?!role": ?"\w+"\})|\}\s*+\Z)')
_decode_object = decoder(Shape)


def request_decoder(shape: type[T]) -> Callable[[bytes], T]:
    """Like `decoder`, but a long prompt may come back as a short stand-in."""
    decode = decoder(shape)

    def run(body: bytes) -> T:
        if len(body) > _LONG:
            try:
                return decode(_without_prompt(body))
            except Unparsed:
                pass
        return decode(body)

    return run


def is_prompt(value: Raw, openers: bytes = b'"[') -> bool:
    """Whether a member that was left undecoded is there, and is a string or a list."""
    return bool(value) and memoryview(value)[0] in openers


def _without_prompt(body: bytes) -> bytes:
    found = _START.search(body, 0, _HEAD)
    if found is None:
        raise Unparsed
    start = found.end()
    closer = b"]" if found[2] == b"[" else b'"'
    _decode_object(body[:start] + closer + b"}")
    end = _first_possible_end(body, start, closer)
    if end - start < _NEAR:
        raise Unparsed
    stand_in = b"0"
    if found[1] == b"messages":
        if b'"role":' not in body[start : start + _NEAR] + body[end - _NEAR : end]:
            raise Unparsed
        stand_in = b'{"role":"user"}'
    return body[:start] + stand_in + body[end:]


def _first_possible_end(body: bytes, start: int, closer: bytes) -> int:
    for _ in range(len(body) // _BYTES_PER_HOP):
        end = body.find(closer, start)
        if end < 0:
            break
        if _END.match(body, end):
            return end
        start = end + 1
    raise Unparsed
