"""OpenAI's embeddings."""

from msgspec import Raw

from llmtrace._wire.decoding import Bytes, Shape, decoder
from llmtrace._wire.dialects.paths import azure_deployment
from llmtrace._wire.prompts import is_prompt, request_decoder
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, ModelRequest, describe


class _Request(Shape):
    model: str | None = None
    input: Raw = Raw()


class _Usage(Shape):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Body(Shape):
    data: list[Shape] | None = None
    model: object = None
    usage: _Usage | None = None
    error: object = None


_decode_request = request_decoder(_Request)
_decode_body = decoder(_Body)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    model = azure_deployment(path)
    if body:
        request = _decode_request(body)
        model = (request.model or model) if is_prompt(request.input) else ""
    return describe(EMBEDDINGS, host, body, model) if model else None


def read(reply: Reply, data: Bytes) -> bool:
    body = _decode_body(data)
    if body.error:
        reply.fail(body.error)
    elif body.data is None:
        return False
    reply.identify(None, body.model)
    if usage := body.usage:
        reply.usage(usage.total_tokens if usage.prompt_tokens is None else usage.prompt_tokens)
    return True


EMBEDDINGS = Dialect("openai.embeddings", "embeddings", "openai", read, vectors=True)
