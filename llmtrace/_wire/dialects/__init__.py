"""One module for each API, with a `Dialect` and `recognise(host, path, body)`.

A module is imported when its path is first seen, as most applications need only one.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module

from llmtrace._wire.limits import Unparsed
from llmtrace._wire.request import ModelRequest

# What follows a path's last `/` or `:`, and the modules to ask, in order.
_ENDINGS = {
    "completions": ["openai_chat", "openai_completions"],
    "responses": ["openai_responses"],
    "embeddings": ["openai_embeddings", "ollama"],
    "messages": ["anthropic"],
    "invoke": ["anthropic"],
    "invoke-with-response-stream": ["anthropic"],
    "rawPredict": ["anthropic"],
    "streamRawPredict": ["anthropic"],
    "generateContent": ["gemini"],
    "streamGenerateContent": ["gemini"],
    "embedContent": ["gemini_embeddings"],
    "batchEmbedContents": ["gemini_embeddings"],
    "predict": ["gemini_embeddings"],
    "interactions": ["gemini_interactions"],
    "chat": ["ollama"],
    "generate": ["ollama"],
    "embed": ["ollama"],
}

Recogniser = Callable[[str, str, bytes], ModelRequest | None]


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    """The model call that this POST makes, if it is one.

    `path` is still percent-encoded and has no query. `body` is empty if it is not in memory.
    """
    path = path.rstrip("/")
    for module in _ENDINGS.get(path.rpartition("/")[2].rpartition(":")[2], ()):
        try:
            if request := _recogniser(module)(host, path, body):
                return request
        except Unparsed:
            continue
    return None


@cache
def _recogniser(module: str) -> Recogniser:
    recogniser: Recogniser = import_module(f"{__name__}.{module}").recognise
    return recogniser
