"""Gemini's generateContent, directly and on Vertex."""

from typing import Any

from llmtrace._wire.decoding import Bytes, Shape, decoder, total
from llmtrace._wire.dialects.paths import google_model, is_vertex
from llmtrace._wire.limits import Unparsed
from llmtrace._wire.prompts import request_decoder
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, ModelRequest, describe

_FILTERED = {
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
}


class _Request(Shape):
    generationConfig: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None


class _Part(Shape, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    function_call: Shape | None = None
    inline_data: Shape | None = None
    executable_code: Shape | None = None


class _Content(Shape):
    parts: list[_Part] | None = None


class _Candidate(Shape, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None


class _Feedback(Shape, rename="camel"):
    block_reason: str | None = None


class Usage(Shape, rename="camel"):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _Event(Shape, rename="camel"):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: Usage | None = None
    response_id: object = None
    model_version: object = None
    error: object = None


_decode_request = request_decoder(_Request)
_decode_event = decoder(_Event)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    model, method = google_model(path)
    if not model:
        return None
    try:
        request = _decode_request(body)
    except Unparsed:  # the URL alone shows that this is a model call
        request = _Request()
    config = _spelled_alike(request.generationConfig or request.generation_config)
    thinking = _spelled_alike(config.get("thinkingconfig"))
    return describe(
        VERTEX if is_vertex(path) else DIRECT,
        host,
        body,
        model,
        stream=method == "streamGenerateContent",
        effort=thinking.get("thinkinglevel") or thinking.get("thinkingbudget"),
        max_tokens=config.get("maxoutputtokens"),
        temperature=config.get("temperature"),
        top_p=config.get("topp"),
        choices=config.get("candidatecount"),
    )


def _spelled_alike(config: object) -> dict[str, object]:
    """Google takes both `topP` and `top_p`, and its own SDK mixes the two styles."""
    if not isinstance(config, dict):
        return {}
    return {key.replace("_", "").lower(): value for key, value in config.items()}


def read(reply: Reply, data: Bytes) -> bool:
    event = _decode_event(data)
    if event.error:
        reply.fail(event.error)
    elif event.candidates is None and not (event.prompt_feedback or event.usage_metadata):
        return False
    reply.identify(event.response_id, event.model_version)
    for candidate in event.candidates or ():
        for part in (candidate.content and candidate.content.parts) or ():
            if part.text and not part.thought and not candidate.index:
                reply.say(part.text)
            elif part.text or part.function_call or part.inline_data or part.executable_code:
                reply.output()
        if (reason := candidate.finish_reason) and reason != "FINISH_REASON_UNSPECIFIED":
            filtered = reason in _FILTERED
            reply.finish(reason, "content_filter" if filtered else None, candidate.index or 0)
    if event.prompt_feedback and (reason := event.prompt_feedback.block_reason):
        reply.finish(reason, "content_filter")
    if usage := event.usage_metadata:
        reply.usage(
            total(usage.prompt_token_count, usage.tool_use_prompt_token_count),
            total(usage.candidates_token_count, usage.thoughts_token_count),
            usage.cached_content_token_count,
            reasoning=usage.thoughts_token_count,
        )
    return True


DIRECT = Dialect("gemini", "generate_content", "gcp.gemini", read)
VERTEX = Dialect("gemini.vertex", "generate_content", "gcp.vertex_ai", read)
