"""Chooses a dialect by a request's path.

These are written apart from llmtrace's own parsers, so that the two cannot share a mistake.
"""

import re
from urllib.parse import unquote

from llmtrace.testing._dialects.anthropic import Bedrock, Messages
from llmtrace.testing._dialects.base import Dialect, Ordinary
from llmtrace.testing._dialects.google import GenerateContent, GenerateContentArray, Interactions
from llmtrace.testing._dialects.ollama import OllamaChat, OllamaGenerate
from llmtrace.testing._dialects.openai import Chat, Completions, Embeddings
from llmtrace.testing._dialects.responses import Responses
from llmtrace.testing._request import Request

_AZURE = r"(/deployments/(?P<model>[^/]+))?"
_GOOGLE = r"/models/(?P<model>[^/]+):"
_ROUTES: list[tuple[re.Pattern[str], type[Dialect]]] = [
    (re.compile(ending + "$"), dialect)
    for ending, dialect in [
        (_AZURE + "/chat/completions", Chat),
        (_AZURE + "/completions", Completions),
        (_AZURE + "/embeddings", Embeddings),
        ("/responses", Responses),
        ("/messages", Messages),
        (_GOOGLE + "(rawPredict|(?P<stream>streamRawPredict))", Messages),
        ("/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?", Bedrock),
        (_GOOGLE + "(generateContent|(?P<stream>streamGenerateContent))", GenerateContent),
        ("/interactions", Interactions),
        ("/api/chat", OllamaChat),
        ("/api/generate", OllamaGenerate),
    ]
]


def identify(request: Request) -> type[Dialect]:
    """Return the request's dialect, and fill in its `model` and `stream`."""
    if request.method != "POST":
        return Ordinary
    for pattern, dialect in _ROUTES:
        if match := pattern.search(request.path):
            in_url = match.groupdict()
            body = request.json
            options = body if isinstance(body, dict) else {}
            request.model = options.get("model") or unquote(in_url.get("model") or "") or None
            asked = in_url.get("stream", options.get("stream", dialect.streams_by_default))
            request.stream = bool(asked) and dialect is not Embeddings
            if dialect is GenerateContent and "alt=sse" not in request.query:
                return GenerateContentArray
            return dialect
    return Ordinary
