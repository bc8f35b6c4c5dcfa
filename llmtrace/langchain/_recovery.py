"""What to ask next when a stream breaks, and what to tell its consumer. No I/O."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from llmtrace._core.reasons import Reason
from llmtrace._errors import StreamInterrupted, failure
from llmtrace._safety import log
from llmtrace.langchain._overlap import Splice

Mode = Literal["restart", "continue"]

GO_ON = (
    "Your answer was cut off. Continue it from exactly where it stopped. "
    "Do not repeat anything, and do not comment on the interruption."
)
_FILTERED = {"content_filter", "refusal", "safety", "content_filtered", "guardrail_intervened"}


@dataclass(frozen=True, slots=True)
class Piece:
    """A piece of an answer. With `reset`, discard what came before and start from this text."""

    text: str
    reset: bool = False
    degraded: bool = False


class Recovery:
    def __init__(
        self,
        models: Sequence[Any],
        messages: list[BaseMessage],
        mode: Mode | None,
        degraded: str | None,
        has_time: Callable[[], bool],
    ) -> None:
        """With no `mode`, the first break is the end."""
        self._models = models
        self._messages = messages
        self._mode = mode
        self._degraded = degraded
        self._has_time = has_time
        self._shown: list[str] = []
        self._splice: Splice | None = None
        self._overwrite = False
        self._progressed = False
        self._reason: Reason = "ok"
        self._error: Exception | None = None
        # The wire's verdicts, for the failures that a model's class does not raise.
        self.outcomes: list[Reason] = []

    def tries(self) -> Iterator[tuple[Any, list[BaseMessage]]]:
        for model in self._models:
            for _ in range(2):
                yield model, self._prepare()
                if self._reason in ("ok", "content_filter", "cancelled") or self._mode is None:
                    return
                if not self._has_time():
                    return
                # The policy has already retried whatever failed before any output.
                if not self._progressed:
                    break

    def _prepare(self) -> list[BaseMessage]:
        if self._reason != "ok":
            log.warning("recovering a stream: reason=%s mode=%s", self._reason, self._mode)
        self._reason, self._error, self._progressed, self._splice = "ok", None, False, None
        self.outcomes.clear()
        if self._shown and self._mode == "continue":
            so_far = "".join(self._shown)
            self._splice = Splice(so_far)
            return [*self._messages, AIMessage(so_far), HumanMessage(GO_ON)]
        self._overwrite = bool(self._shown)
        return self._messages

    def receive(self, chunk: Any) -> Piece | None:
        if isinstance(chunk, str):
            text = chunk
        else:
            text = chunk.content if isinstance(chunk.content, str) else str(chunk.text)
            if details := chunk.response_metadata:
                finish = details.get("finish_reason") or details.get("stop_reason")
                if str(finish).lower() in _FILTERED:
                    self._reason = "content_filter"
        self._progressed |= bool(text) or _has_other_output(chunk)
        return self._show(self._splice.feed(text) if self._splice else text)

    def _show(self, text: str) -> Piece | None:
        if self._splice is not None and self._splice.restarted:
            self._splice, self._overwrite = None, True
        if not text:
            return None
        reset, self._overwrite = self._overwrite, False
        if reset:
            self._shown.clear()
        self._shown.append(text)
        return Piece(text, reset)

    def broke(self, error: Exception) -> None:
        self._error = error
        if self._reason == "ok":
            self._reason = failure(error).reason
        self._judge()

    def ended(self) -> Piece | None:
        """The stream stopped without an exception."""
        self._judge()
        if self._reason != "ok":
            return None
        last = self._show(self._splice.flush()) if self._splice else None
        # A second answer that is empty still replaces the first.
        return last or (Piece("", reset=True) if self._overwrite else None)

    def _judge(self) -> None:
        on_the_wire = self.outcomes[-1] if self.outcomes else "ok"
        if self._reason in ("ok", "other") and on_the_wire not in ("ok", "abandoned"):
            self._reason = on_the_wire

    def last_resort(self) -> Piece | None:
        """After the last try: nothing more, the degraded answer, or an error."""
        reason = self._reason
        if reason == "ok":
            return None
        if self._degraded is not None and reason != "content_filter":
            log.warning("giving the degraded answer: reason=%s", reason)
            return Piece(self._degraded, reset=bool(self._shown), degraded=True)
        message = f"the model's answer was interrupted: {reason}"
        raise StreamInterrupted(message, reason, "".join(self._shown)) from self._error


def _has_other_output(chunk: Any) -> bool:
    """Reasoning or a tool call, after which the policy no longer retries."""
    return any(
        getattr(chunk, name, None) for name in ("content", "tool_call_chunks", "additional_kwargs")
    )
