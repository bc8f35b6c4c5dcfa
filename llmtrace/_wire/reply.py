"""What is known of a reply so far, and the verbs with which a dialect adds to it.

Every verb but `say` is idempotent: reading an event twice in a row only repeats its text.
The fast path in `template` relies on that.
"""

from collections.abc import Callable

from llmtrace._core.reasons import Reason
from llmtrace._wire.decoding import Bytes, count, name
from llmtrace._wire.errors import reason_for_error
from llmtrace._wire.limits import MAX_CHOICES, MAX_TEXT, MAX_WORD, Unparsed

OUTPUT = 1
HEARTBEAT = 2
END = 4

# Notes one JSON event or whole body on the reply, and says whether it was of this dialect.
Read = Callable[["Reply", Bytes], bool]


class Reply:
    parsed = True
    finished = False
    ended = False
    error: Reason | None = None
    error_event = False
    finish_reasons: tuple[str, ...] = ()
    response_id: str | None = None
    response_model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    def __init__(self, read: Read, choices: int) -> None:
        self.flags = 0  # of the chunk being read
        self.events = 0
        self._read = read
        self._choices = choices
        self._reasons: dict[int, str] = {}
        self._answer = bytearray()
        self._pieces = 0

    def text(self) -> str:
        """The answer's text so far, without reasoning or tool arguments."""
        return self._answer[:MAX_TEXT].decode(errors="ignore")

    def event(self, data: Bytes) -> None:
        # Providers add new kinds of event, so a strange one proves nothing unless it is the first.
        if not self._read(self, data) and not self.events:
            raise Unparsed
        self.events += 1

    def say(self, text: str | None) -> None:
        """A piece of the answer."""
        if text:
            self.flags |= OUTPUT
            self._pieces += 1
            if len(self._answer) < MAX_TEXT:
                self._answer += text[:MAX_TEXT].encode()

    def output(self) -> None:
        """Real output that is not the answer's text: reasoning, tool arguments, audio."""
        self.flags |= OUTPUT

    def heartbeat(self) -> None:
        self.flags |= HEARTBEAT

    def identify(self, response_id: object, model: object) -> None:
        if self.response_id is None:
            self.response_id = name(response_id) or None
        if self.response_model is None:
            self.response_model = name(model) or None

    def usage(
        self,
        input_tokens: int | None,
        output_tokens: int | None = None,
        cache_read: int | None = None,
        cache_write: int | None = None,
        reasoning: int | None = None,
    ) -> None:
        """Running totals. Input includes cached tokens, and output includes reasoning."""
        if input_tokens is not None:
            self.input_tokens = count(input_tokens)
        if output_tokens is not None:
            self.output_tokens = count(output_tokens)
        if cache_read is not None:
            self.cache_read_tokens = count(cache_read)
        if cache_write is not None:
            self.cache_write_tokens = count(cache_write)
        if reasoning is not None:
            self.reasoning_tokens = count(reasoning)

    def finish(self, reason: str, error: Reason | None = None, choice: int = 0) -> None:
        """One choice's finish reason, and the failure that it stands for, if any."""
        reasons = self._reasons
        if 0 <= choice < MAX_CHOICES and choice not in reasons:
            reasons[choice] = name(reason, MAX_WORD)
            self.finish_reasons = tuple([reasons[index] for index in sorted(reasons)])
        if error and self.error is None:
            self.error = error
            self.flags |= END
        if len(reasons) >= self._choices and not self.finished:
            self.finished = True
            self.flags |= END

    def fail(self, error: object) -> None:
        """An error event or body."""
        if self.error is None:
            self.error = reason_for_error(error)
            self.error_event = True
            self.flags |= END

    def end(self) -> None:
        """The end marker. Whatever follows it is ignored."""
        self.finished = self.ended = True
        self.flags |= END
