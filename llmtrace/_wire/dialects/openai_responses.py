"""OpenAI's Responses API."""

from msgspec import Raw

from llmtrace._wire.decoding import Bytes, Shape, decoder
from llmtrace._wire.prompts import is_prompt, request_decoder
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, ModelRequest, describe

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Reasoning(Shape):
    effort: object = None


class _StoredPrompt(Shape):
    id: str


class _Request(Shape):
    model: str | None = None
    input: Raw = Raw()
    prompt: _StoredPrompt | None = None
    previous_response_id: object = None
    conversation: object = None
    stream: object = None
    reasoning: _Reasoning | None = None
    max_output_tokens: object = None
    temperature: object = None
    top_p: object = None


class _Details(Shape):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Incomplete(Shape):
    reason: str | None = None


class _Usage(Shape):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Shape):
    id: object = None
    model: object = None
    status: str | None = None
    error: object = None
    incomplete_details: _Incomplete | None = None
    usage: _Usage | None = None


class _Part(Shape):
    type: object = None
    text: str | None = None


class _Item(Shape):
    content: list[_Part] | str | None = None


class _Event(_Response):
    """An event, or with no `type` a whole response."""

    type: str = ""
    delta: object = None
    response: _Response | None = None
    code: object = None
    output: list[_Item] | str | None = None


_decode_request = request_decoder(_Request)
_decode_event = decoder(_Event)
_NO_DETAILS = _Details()


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    request = _decode_request(body)
    # A stored prompt names the model, and earlier turns can stand in for the input.
    stored = request.prompt and request.prompt.id.startswith("pmpt_")
    asks = is_prompt(request.input) or request.previous_response_id or request.conversation
    if not (stored or (request.model and asks)):
        return None
    return describe(
        RESPONSES,
        host,
        body,
        request.model,
        stream=request.stream,
        effort=request.reasoning and request.reasoning.effort,
        max_tokens=request.max_output_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
    )


def read(reply: Reply, data: Bytes) -> bool:
    event = _decode_event(data)
    kind = event.type
    if kind == "response.output_text.delta" and isinstance(event.delta, str):
        reply.say(event.delta)
    elif kind.startswith("response."):
        if (event.delta and kind.endswith(".delta")) or kind.endswith(".partial_image"):
            reply.output()
        if event.response:
            reply.identify(event.response.id, event.response.model)
        if kind in _LAST_EVENTS:
            _read_result(reply, event.response or _Response(), kind.removeprefix("response."))
            reply.end()
    elif kind in ("keepalive", "ping"):
        reply.heartbeat()
    elif isinstance(event.output, list):
        reply.identify(event.id, event.model)
        for item in event.output:
            for part in item.content if isinstance(item.content, list) else ():
                if part.type == "output_text":
                    reply.say(part.text)
        _read_result(reply, event, event.status or "completed")
    elif event.error or kind == "error":
        reply.fail(event.error or {"code": event.code})
    else:
        return False
    return True


def _read_result(reply: Reply, response: _Response, status: str) -> None:
    if usage := response.usage:
        cache = usage.input_tokens_details or _NO_DETAILS
        reply.usage(
            usage.input_tokens,
            usage.output_tokens,
            cache.cached_tokens,
            cache.cache_write_tokens,
            (usage.output_tokens_details or _NO_DETAILS).reasoning_tokens,
        )
    if response.error or status == "failed":
        reply.fail(response.error)
    reason = (response.incomplete_details and response.incomplete_details.reason) or status
    reply.finish(reason, "content_filter" if reason == "content_filter" else None)


RESPONSES = Dialect("openai.responses", "chat", "openai", read)
