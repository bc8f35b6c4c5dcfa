"""The fast path: most chunks of a stream are the previous one with other text in it.

From a chunk that held exactly one output event, `learn` makes a template: its literal bytes, with
holes for the values that change from token to token. A chunk that has the same literals, and a
valid value in each hole, has the same JSON structure and so the same meaning. No dialect may
therefore decide anything from one of the keys below, beyond whether its value is empty.
"""

import re
from collections.abc import Callable

import msgspec

from llmtrace._wire.decoding import NOT_JSON

MAX_CHUNK = 4096

# The literal that follows a hole; bytes that are always valid in it; for any other content, a
# function that gives its value or None; and whether it is the answer's text.
Hole = tuple[bytes, bytes, Callable[[bytes], bytes | None], bool]
# The literal before the first hole, and the holes.
Template = tuple[bytes, list[Hole]]

_CHANGING = re.compile(
    rb'"(?:content|text|delta|response|reasoning|reasoning_content|thinking|arguments|partial_json'
    rb'|obfuscation|created_at|event_id)": ?"((?:[^"\\\x00-\x1f]++|\\.)++)"'
    rb'|"sequence_number": ?([0-9]++)[,}]'
    rb'|"\}( ++)\}\n'  # Anthropic pads its events
)
_decode_string = msgspec.json.Decoder(str).decode


def _string(content: bytes) -> bytes | None:
    try:
        return _decode_string(b'"' + content + b'"').encode() or None
    except NOT_JSON:
        return None


def _integer(content: bytes) -> bytes | None:
    return content if content.isdigit() and not content.startswith(b"0") else None


def _padding(content: bytes) -> bytes | None:
    return None if content else content


# By the number of the group in `_CHANGING`.
_KINDS: dict[int | None, tuple[bytes, Callable[[bytes], bytes | None]]] = {
    1: (bytes(byte for byte in range(32, 127) if byte not in b'"\\'), _string),
    2: (b"123456789", _integer),
    3: (b" ", _padding),
}


def learn(chunk: bytes, text: bytes) -> Template | None:
    """The template of `chunk`, in which the dialect found `text` as its one piece of answer."""
    # The text's place is certain only if it appears once and nothing is spelled with an escape.
    if text and (b"\\" in chunk or chunk.count(b'"' + text + b'"') != 1):
        return None
    holes: list[Hole] = []
    end = len(chunk)
    placed = not text
    for found in reversed([*_CHANGING.finditer(chunk)]):
        start, stop = found.span(found.lastindex or 0)
        plain, check = _KINDS[found.lastindex]
        is_text = found[1] == text
        holes.append((chunk[stop:end], plain, check, is_text))
        placed |= is_text
        end = start
    return (chunk[:end], holes[::-1]) if placed else None
