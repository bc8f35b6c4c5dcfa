"""Reads a reply's raw chunks as they pass."""

from collections.abc import Sequence

from llmtrace._wire.compression import Inflate, inflater
from llmtrace._wire.framing import Framing, Undecided
from llmtrace._wire.framing.bodies import ErrorBody
from llmtrace._wire.limits import MAX_INFLATED, MAX_INFLATED_EMBEDDINGS, MAX_TEXT, Unparsed
from llmtrace._wire.reply import END, OUTPUT, Reply
from llmtrace._wire.request import ModelRequest
from llmtrace._wire.template import MAX_CHUNK, Template, learn

# Some streams never repeat themselves. After a few useless templates, try only now and then.
_EAGER_LESSONS = 4
_LESSON_INTERVAL = 64


class Reader(Reply):
    learns = True

    def __init__(self, request: ModelRequest, framing: Framing) -> None:
        Reply.__init__(self, request.dialect.read, request.choices)
        self._framing: Framing | None = framing  # None once there is no more to read
        # Set while the last chunk was one output, of which more are to be expected.
        self.template: Template | None = None
        self._misses = 0  # chances to learn since a template last matched

    def skim(self, chunks: Sequence[bytes]) -> bool:
        """Read the chunks if each is one more output after the template. Otherwise read none."""
        text = self.template.answer_in(chunks) if self.template else None
        if text is None:
            return False
        if len(self._answer) < MAX_TEXT:
            self._answer += text
        self._misses = 0
        return True

    def close(self) -> None:
        """The body ended cleanly: read what is left of it."""
        framing = self._framing
        self._framing = self.template = None
        if framing is not None:
            try:
                framing.close(self)
            except Unparsed:
                self.parsed = False

    def feed(self, chunk: bytes) -> int:
        """Read a chunk, and return the flags (OUTPUT, HEARTBEAT, END) for what it completed."""
        framing = self._framing
        if framing is None or not chunk:
            return 0
        self.flags = self._pieces = 0
        self.template = None
        was_idle, events, length = framing.idle, self.events, len(self._answer)
        try:
            framing = framing.feed(self, chunk)
        except Unparsed:
            return self.flags | self._give_up()
        self._framing = None if self.ended else framing
        one_output = self.flags == OUTPUT and self.events == events + 1
        if one_output and was_idle and framing.idle and self.learns:
            self._misses = misses = self._misses + 1
            due = misses <= _EAGER_LESSONS or misses % _LESSON_INTERVAL == 0
            if due and self._pieces <= 1 and len(chunk) < MAX_CHUNK:
                self.template = learn(chunk, bytes(self._answer[length:]))
        return self.flags

    def _give_up(self) -> int:
        self.parsed = False
        self._framing = self.template = None
        return END


class _CompressedReader(Reader):
    # A template is of the bytes as they arrive.
    learns = False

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
