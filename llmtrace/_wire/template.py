"""The fast path: most chunks of a stream are the previous one with other text in it.

From a chunk that held exactly one output event, `learn` makes a template: its literal bytes, with
holes for the values that change from token to token. A chunk that has the same literals, and a
valid value in each hole, has the same JSON structure and so the same meaning. For that to hold,
no dialect may decide anything from the keys in `_CHANGING`, beyond whether an output is empty.
"""

import re
from collections.abc import Callable

import msgspec

from llmtrace._wire.decoding import NOT_JSON

MAX_CHUNK = 4096
PLAIN = bytes(byte for byte in range(32, 127) if byte not in b'"\\')

# The literal on the side towards the output, a test of the value, and b"" if that passes too.
Hole = tuple[bytes, Callable[[bytes], object], bytes | None]
# The first and last literals and their joint length; the holes before and after the output's own,
# from the outside in; and whether the output is the answer's text. A tuple unpacks fastest.
Template = tuple[bytes, bytes, int, list[Hole], list[Hole], bool]

_CHANGING = re.compile(
    rb'"(?:(?:content|text|delta|response|reasoning|reasoning_content|thinking|arguments'
    rb'|partial_json)": ?"(?P<output>(?:[^"\\\x00-\x1f]++|\\.)++)(?=")'
    rb'|obfuscation": ?"(?P<filler>[0-9A-Za-z]*+)(?=")'  # OpenAI hides each token's length
    rb"|\}(?P<padding> ++)\}\n"  # and so does Anthropic
    rb'|(?:created_at|event_id)": ?"(?P<stamp>[\w:.+=/-]++)(?=")'
    rb'|sequence_number": ?(?P<counter>[0-9]++)[,}])'
)
_decode_string = msgspec.json.Decoder(str).decode


def unescape(content: bytes) -> bytes:
    """The text of a JSON string without its quotes, or b"" if it is not one."""
    try:
        return _decode_string(b'"' + content + b'"').encode()
    except NOT_JSON:
        return b""


_TESTS: dict[str, tuple[Callable[[bytes], object], bytes | None]] = {
    "output": (unescape, None),
    "filler": (bytes.isalnum, b""),
    "padding": ({b" " * length for length in range(32)}.__contains__, None),
    "stamp": (re.compile(rb"[\w:.+=/-]++").fullmatch, None),
    "counter": (re.compile(rb"[1-9][0-9]*+").fullmatch, None),
}


def learn(chunk: bytes, text: bytes) -> Template | None:
    """The template of `chunk`, in which the dialect found `text` as its only piece of answer."""
    # The text's place is certain only if it appears once and nothing is spelled with an escape.
    if text and (b"\\" in chunk or chunk.count(b'"' + text + b'"') != 1):
        return None
    head = None
    before: list[Hole] = []
    after: list[Hole] = []
    position = 0
    tests = None  # of the last hole, until the literal that follows it is known
    passed_output = False
    for found in _CHANGING.finditer(chunk):
        kind = found.lastgroup or ""
        literal, position = chunk[position : found.start(kind)], found.end(kind)
        if head is None:
            head = literal
        if passed_output:
            after.insert(0, (literal, *_TESTS[kind]))
            continue
        if tests:
            before.append((literal, *tests))
        tests = _TESTS[kind]
        passed_output = kind == "output" and (not text or found[kind] == text)
    if head is None or not passed_output:
        return None
    tail = chunk[position:]
    return head, tail, len(head) + len(tail), before, after, bool(text)
