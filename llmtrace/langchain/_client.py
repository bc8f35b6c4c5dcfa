"""`ModelClient`: a LangChain model whose answers are whole, or say that they are not."""

from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import aclosing, closing
from contextvars import copy_context
from time import monotonic
from typing import Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable
from msgspec import structs

from llmtrace import _policy, _settings
from llmtrace._core.validation import SettingsError
from llmtrace._generators import isolated, isolated_async
from llmtrace._hooks.patches import ensure_instrumented
from llmtrace._scope import Scope, current_scope
from llmtrace.langchain._recovery import Mode, Piece, Recovery

Model = Runnable[Any, Any]


class ModelClient:
    """Streams from `llm` under a policy, then from each of `fallbacks`.

    `policy` is a name or a `llmtrace.policy(...)`. Without it, the enclosing enforcing policy
    applies, or else `agent`.
    """

    def __init__(
        self,
        llm: Model,
        fallbacks: Sequence[Model] = (),
        *,
        policy: "str | _policy.policy | None" = None,
    ) -> None:
        # Truncation is only seen on the wire.
        ensure_instrumented()
        if isinstance(fallbacks, Runnable):
            raise SettingsError("fallbacks is one model; put it in a list")
        self._models = [llm, *fallbacks]
        chosen = _policy.policy(policy) if isinstance(policy, str) else policy
        self._policy = chosen.chosen if chosen else None

    def call(self, messages: LanguageModelInput) -> str:
        """The whole text, recovered as `stream_with_fallback` does, or `StreamInterrupted`."""
        return _joined(self.stream_with_fallback(messages))

    async def acall(self, messages: LanguageModelInput) -> str:
        return _joined([piece async for piece in self.astream_with_fallback(messages)])

    def stream_call(self, messages: LanguageModelInput) -> Generator[str]:
        """Non-empty pieces of text. It finishes, or raises `StreamInterrupted`."""
        return isolated(_texts(_stream(*self._begin(messages, None, None))), copy_context())

    def astream_call(self, messages: LanguageModelInput) -> AsyncGenerator[str]:
        return isolated_async(_atexts(_astream(*self._begin(messages, None, None))), copy_context())

    def stream_with_fallback(
        self, messages: LanguageModelInput, mode: Mode = "restart", degraded: str | None = None
    ) -> Generator[Piece]:
        """Pieces of an answer that survives one break on each model.

        After a break, "restart" asks again and marks the first new piece with `reset`, and
        "continue" asks the model to go on. If all fail it yields `degraded`, marked as such, or
        raises `StreamInterrupted`. A content filter always raises.
        """
        return isolated(_stream(*self._begin(messages, _checked(mode), degraded)), copy_context())

    def astream_with_fallback(
        self, messages: LanguageModelInput, mode: Mode = "restart", degraded: str | None = None
    ) -> AsyncGenerator[Piece]:
        pieces = _astream(*self._begin(messages, _checked(mode), degraded))
        return isolated_async(pieces, copy_context())

    def _begin(
        self, messages: LanguageModelInput, mode: Mode | None, degraded: str | None
    ) -> tuple[Recovery, Scope]:
        outer, settings = current_scope.get(), _settings.current()
        enclosing = outer.policy or settings.policies[settings.policy]
        policy = self._policy or (
            settings.policies["agent"] if enclosing.name == "observe" else enclosing
        )
        if isinstance(messages, str):
            messages = [HumanMessage(messages)]
        listed = (
            messages.to_messages()
            if isinstance(messages, PromptValue)
            else convert_to_messages(messages)
        )

        def has_time() -> bool:
            now = monotonic()
            return outer.deadline("model", now) > now

        recovery = Recovery(self._models, listed, mode, degraded, has_time)
        return recovery, structs.replace(
            outer, outer=outer, policy=policy, outcomes=recovery.outcomes
        )


def _stream(recovery: Recovery, scope: Scope) -> Generator[Piece]:
    current_scope.set(scope)
    for model, messages in recovery.tries():
        try:
            with closing(model.stream(messages)) as chunks:
                yield from filter(None, map(recovery.receive, chunks))
        except Exception as error:
            recovery.broke(error)
        else:
            yield from filter(None, [recovery.ended()])
    yield from filter(None, [recovery.last_resort()])


async def _astream(recovery: Recovery, scope: Scope) -> AsyncGenerator[Piece]:
    current_scope.set(scope)
    for model, messages in recovery.tries():
        try:
            async with aclosing(model.astream(messages)) as chunks:
                async for chunk in chunks:
                    if piece := recovery.receive(chunk):
                        yield piece
        except Exception as error:
            recovery.broke(error)
        else:
            if piece := recovery.ended():
                yield piece
    if piece := recovery.last_resort():
        yield piece


def _texts(pieces: Generator[Piece]) -> Generator[str]:
    with closing(pieces):
        yield from (piece.text for piece in pieces)


async def _atexts(pieces: AsyncGenerator[Piece]) -> AsyncGenerator[str]:
    async with aclosing(pieces):
        async for piece in pieces:
            yield piece.text


def _joined(pieces: Iterable[Piece]) -> str:
    parts: list[str] = []
    for piece in pieces:
        if piece.reset:
            parts.clear()
        parts.append(piece.text)
    return "".join(parts)


def _checked(mode: Mode) -> Mode:
    if mode not in ("restart", "continue"):
        raise SettingsError(f'mode is {mode!r}; make it "restart" or "continue"')
    return mode
