"""Reads a reply's raw chunks as they pass."""

from llmtrace._wire.compression import Inflate, inflater
from llmtrace._wire.framing import Framing, Undecided
from llmtrace._wire.framing.bodies import ErrorBody
from llmtrace._wire.limits import MAX_INFLATED, MAX_INFLATED_EMBEDDINGS, MAX_TEXT, Unparsed
from llmtrace._wire.reply import END, OUTPUT, Reply
from llmtrace._wire.request import ModelRequest
from llmtrace._wire.template import MAX_CHUNK, PLAIN, Template, learn, unescape

# Some streams never repeat themselves. After a few useless templates, try only now and then.
_EAGER_LESSONS = 4
_LESSON_INTERVAL = 64


class Reader(Reply):
    def __init__(self, request: ModelRequest, framing: Framing) -> None:
        Reply.__init__(self, request.dialect.read, request.choices)
        self._framing: Framing | None = framing  # None once there is no more to read
        self._template: Template | None = None
        self._misses = 0  # chances to learn since a template last matched

    def feed(self, chunk: bytes) -> int:
        """Read a chunk, and return the flags (OUTPUT, HEARTBEAT, END) for what it completed."""
        # This runs for every token, so the template is matched here rather than in a call.
        if self._template is None:
            return self._parse(chunk)
        head, tail, fixed, before, after, is_answer = self._template
        text = chunk.removeprefix(head).removesuffix(tail)
        if not len(text) + fixed == len(chunk) < MAX_CHUNK:
            return self._parse(chunk)
        for literal, is_valid, empty in before:
            value, _, text = text.partition(literal)
            if not (is_valid(value) or value == empty):
                return self._parse(chunk)
        for literal, is_valid, empty in after:
            text, _, value = text.rpartition(literal)
            if not (is_valid(value) or value == empty):
                return self._parse(chunk)
        if text.lstrip(PLAIN):
            text = unescape(text)
        if not text:  # also where a literal was missing, since the split then left nothing
            return self._parse(chunk)
        answer = self._answer
        if is_answer and len(answer) < MAX_TEXT:
            answer += text
        self._misses = 0
        return OUTPUT

    def close(self) -> None:
        """The body ended cleanly: read what is left of it."""
        framing = self._framing
        self._framing = self._template = None
        if framing is not None:
            try:
                framing.close(self)
            except Unparsed:
                self.parsed = False

    def _parse(self, chunk: bytes) -> int:
        framing = self._framing
        if framing is None or not chunk:
            return 0
        self.flags = self._pieces = 0
        self._template = None
        was_idle, events, length = framing.idle, self.events, len(self._answer)
        try:
            framing = framing.feed(self, chunk)
        except Unparsed:
            return self.flags | self._give_up()
        self._framing = None if self.ended else framing
        if self.flags == OUTPUT and self.events == events + 1 and was_idle and framing.idle:
            self._misses = misses = self._misses + 1
            due = misses <= _EAGER_LESSONS or misses % _LESSON_INTERVAL == 0
            if due and self._pieces <= 1 and len(chunk) < MAX_CHUNK:
                self._template = learn(chunk, bytes(self._answer[length:]))
        return self.flags

    def _give_up(self) -> int:
        self.parsed = False
        self._framing = self._template = None
        return END


class _CompressedReader(Reader):
    def __init__(self, request: ModelRequest, framing: Framing, inflate: Inflate) -> None:
        Reader.__init__(self, request, framing)
        self._inflate = inflate
        self._room = MAX_INFLATED_EMBEDDINGS if request.dialect.vectors else MAX_INFLATED

    def feed(self, chunk: bytes) -> int:
        flags = 0
        if self._framing is None:
            return flags
        try:
            for piece in self._inflate(chunk):
                flags |= Reader.feed(self, piece[: self._room])
                self._room -= len(piece)
                if self._framing is None:
                    break
                if self._room < 0:
                    raise Unparsed
        except Unparsed:
            flags |= self._give_up()
        return flags


def open_reader(
    request: ModelRequest, status: int, content_type: str, content_encoding: str
) -> Reader:
    framing = ErrorBody() if status >= 400 else Undecided(request, content_type)
    encoding = content_encoding.strip().lower()
    try:
        if status < 400 and status not in (200, 201):  # a redirect, or no answer yet
            raise Unparsed
        if encoding in ("", "identity"):
            return Reader(request, framing)
        return _CompressedReader(request, framing, inflater(encoding))
    except Unparsed:
        reader = Reader(request, Framing())
        reader.parsed = False
        return reader
