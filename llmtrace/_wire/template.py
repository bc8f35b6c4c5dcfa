"""The fast path: most chunks of a stream are the previous one with other text in it.

From a chunk that held exactly one output event, `learn` makes a template: its literal bytes, with
holes for the values that change from token to token. A chunk that has the same literals, and a
valid value in each hole, has the same JSON structure and so the same meaning. For that to hold,
no dialect may decide anything from the keys in `_CHANGING`, beyond whether an output is empty.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat

import msgspec

from llmtrace._wire.decoding import NOT_JSON
from llmtrace._wire.limits import MAX_EVENT

MAX_CHUNK = 4096

# The literal on the side towards the output, and a test of the values that fill the hole.
Hole = tuple[bytes, Callable[[Sequence[bytes]], object]]

_CHANGING = re.compile(
    rb'"(?:(?:content|text|delta|response|reasoning|reasoning_content|thinking|arguments'
    rb'|partial_json)": ?"(?P<output>(?:[^"\\\x00-\x1f]++|\\.)++)(?=")'
    rb'|obfuscation": ?"(?P<filler>[0-9A-Za-z]*+)(?=")'  # OpenAI hides each token's length
    rb"|\}(?P<padding> ++)\}\n"  # and so does Anthropic
    rb'|(?:created_at|event_id)": ?"(?P<stamp>[\w:.+=/-]++)(?=")'
    rb'|sequence_number": ?(?P<counter>[0-9]++)[,}])'
)
_decode_strings = msgspec.json.Decoder(list[str]).decode


def _unescaped(contents: Sequence[bytes]) -> list[str] | None:
    """The texts of JSON strings without their quotes, or None if any is empty or is not one."""
    try:
        # No string may hold a line break, so none can run on into the next.
        texts = _decode_strings(b'["' + b'",\n"'.join(contents) + b'"]')
    except NOT_JSON:
        return None
    return texts if len(texts) == len(contents) and all(texts) else None


def _each(pattern: bytes) -> Callable[[Sequence[bytes]], object]:
    matches = re.compile(pattern).fullmatch
    return lambda values: all(map(matches, values))


_TESTS: dict[str, Callable[[Sequence[bytes]], object]] = {
    "output": _unescaped,
    "filler": lambda values: (b"0" + b"".join(values)).isalnum(),
    "padding": lambda values: not b"".join(values).strip(b" "),
    "stamp": _each(rb"[\w:.+=/-]++"),
    "counter": _each(rb"[1-9][0-9]*+"),
}


class Template(msgspec.Struct, frozen=True, gc=False):
    head: bytes
    tail: bytes
    # The holes on each side of the output's own, from the outside in.
    before: tuple[Hole, ...]
    after: tuple[Hole, ...]
    is_answer: bool

    def answer_in(self, chunks: Sequence[bytes]) -> bytes | None:
        """What the chunks add to the answer, or None unless every one of them fits.

        Each step works on all of the chunks, so that no Python code runs for each one.
        """
        head, tail = self.head, self.tail
        inner: Iterable[bytes] = map(bytes.removeprefix, chunks, repeat(head))
        rests = list(map(bytes.removesuffix, inner, repeat(tail)))
        size = sum(map(len, chunks))
        if size > MAX_EVENT or size - sum(map(len, rests)) != len(chunks) * len(head + tail):
            return None
        # Where a literal is missing, the split leaves an empty rest, which is no output.
        for literal, are_valid in self.before:
            parts = list(chain.from_iterable(map(bytes.partition, rests, repeat(literal))))
            if not are_valid(parts[::3]):
                return None
            rests = parts[2::3]
        for literal, are_valid in self.after:
            parts = list(chain.from_iterable(map(bytes.rpartition, rests, repeat(literal))))
            if not are_valid(parts[2::3]):
                return None
            rests = parts[::3]
        if (texts := _unescaped(rests)) is None:
            return None
        return "".join(texts).encode() if self.is_answer else b""


def learn(chunk: bytes, text: bytes) -> Template | None:
    """The template of `chunk`, in which the dialect found `text` as its only piece of answer."""
    # The text's place is certain only if it appears once and nothing is spelled with an escape.
    if text and (b"\\" in chunk or chunk.count(b'"' + text + b'"') != 1):
        return None
    head = None
    before: list[Hole] = []
    after: list[Hole] = []
    position = 0
    test = None  # of the last hole, until the literal that follows it is known
    passed_output = False
    for found in _CHANGING.finditer(chunk):
        kind = found.lastgroup or ""
        literal, position = chunk[position : found.start(kind)], found.end(kind)
        if head is None:
            head = literal
        if passed_output:
            after.insert(0, (literal, _TESTS[kind]))
            continue
        if test:
            before.append((literal, test))
        test = _TESTS[kind]
        passed_output = kind == "output" and (not text or found[kind] == text)
    if head is None or not passed_output:
        return None
    return Template(head, chunk[position:], tuple(before), tuple(after), bool(text))
