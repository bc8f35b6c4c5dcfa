"""One module for each API, with `ENDINGS`, `recognise(host, path, body)` and a `Dialect`."""

from collections.abc import Callable

from llmtrace._wire.dialects import (
    anthropic,
    gemini,
    gemini_embeddings,
    gemini_interactions,
    ollama,
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_responses,
)
from llmtrace._wire.limits import Unparsed
from llmtrace._wire.request import ModelRequest

# Where two share an ending, the first to recognise the request has it.
_MODULES = (
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_responses,
    anthropic,
    gemini,
    gemini_embeddings,
    gemini_interactions,
    ollama,
)
_BY_ENDING: dict[str, list[Callable[[str, str, bytes], ModelRequest | None]]] = {}
for _module in _MODULES:
    for _ending in _module.ENDINGS:
        _BY_ENDING.setdefault(_ending, []).append(_module.recognise)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    """The model call that this POST makes, if it is one.

    `path` is still percent-encoded and has no query. `body` is empty if it is not in memory.
    """
    path = path.rstrip("/")
    for candidate in _BY_ENDING.get(path.rpartition("/")[2].rpartition(":")[2], ()):
        try:
            if request := candidate(host, path, body):
                return request
        except Unparsed:
            continue
    return None
