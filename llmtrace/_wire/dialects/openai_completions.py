"""OpenAI's legacy completions, whose replies are chat's with `text` in place of a message."""

from llmtrace._wire.decoding import count, decoder
from llmtrace._wire.dialects.openai_chat import Options, read
from llmtrace._wire.dialects.paths import azure_deployment
from llmtrace._wire.request import Dialect, ModelRequest, describe

COMPLETIONS = Dialect("openai.completions", "text_completion", "openai", read)


class _Request(Options):
    prompt: str | list[str | int | list[int]] | None = None


# The prompt is decoded in full, since each one of a batch gets its own choices.
_decode_request = decoder(_Request)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    deployment = azure_deployment(path)
    if not body:
        return describe(COMPLETIONS, host, body, deployment) if deployment else None
    request = _decode_request(body)
    model, prompt = request.model or deployment, request.prompt
    if prompt is None or not model or not isinstance(model, str):
        return None
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return describe(
        COMPLETIONS,
        host,
        body,
        model,
        stream=request.stream,
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        choices=(count(request.n) or 1) * (len(prompt) if is_batch else 1),
    )
