"""Anthropic's Messages API, directly and on Bedrock and Vertex."""

from urllib.parse import unquote

from llmtrace._wire.decoding import Bytes, Shape, decoder, total
from llmtrace._wire.dialects.paths import google_model
from llmtrace._wire.prompts import request_decoder
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, Message, ModelRequest, describe


class _Thinking(Shape):
    type: object = None
    budget_tokens: object = None


class _OutputConfig(Shape):
    effort: object = None


class _Request(Shape):
    model: str | None = None
    messages: list[Message] | None = None
    anthropic_version: object = None
    stream: object = None
    max_tokens: object = None
    temperature: object = None
    top_p: object = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None


class _Details(Shape):
    thinking_tokens: int | None = None


class _Usage(Shape):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Block(Shape):
    text: str | None = None


class _Delta(_Block):
    type: object = None
    thinking: object = None
    partial_json: object = None
    stop_reason: str | None = None


class _Message(Shape):
    id: object = None
    model: object = None
    usage: _Usage | None = None


class _Event(_Message):
    """An event, or a whole message."""

    type: object = None
    delta: _Delta | None = None
    message: _Message | None = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    error: object = None


_decode_request = request_decoder(_Request)
_decode_event = decoder(_Event)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    parent, _, last = path.rpartition("/")
    if last == "messages":
        request = _decode_request(body)
        if not (request.model and request.messages and request.max_tokens is not None):
            return None
        return _describe(DIRECT, host, body, request, request.model, request.stream)
    if last.startswith("invoke"):
        dialect, stream = BEDROCK, last != "invoke"
        model = unquote(parent.partition("/model/")[2])
    else:
        model, method = google_model(path)
        dialect, stream = VERTEX, method == "streamRawPredict"
    if not model or model == "count-tokens":
        return None
    # Both clouds serve other makers' models at the same paths, in other dialects.
    request = _decode_request(body or b"{}")
    if not ((request.anthropic_version and request.messages) if body else "anthropic" in path):
        return None
    return _describe(dialect, host, body, request, model, stream)


def _describe(
    dialect: Dialect, host: str, body: bytes, request: _Request, model: str, stream: object
) -> ModelRequest:
    effort = request.output_config and request.output_config.effort
    if not effort and (thinking := request.thinking):
        effort = thinking.budget_tokens or thinking.type != "disabled"
    return describe(
        dialect,
        host,
        body,
        model,
        stream=stream,
        effort=effort,
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
    )


def read(reply: Reply, data: Bytes) -> bool:
    event = _decode_event(data)
    kind, delta = event.type, event.delta
    if kind == "content_block_delta" and delta:
        if delta.text is not None:
            reply.say(delta.text)
        # Signatures, citations and whatever is added next count too, unless plainly empty.
        elif delta.thinking != "" and delta.partial_json != "":
            reply.output()
    elif kind == "message_start" and event.message:
        reply.identify(event.message.id, event.message.model)
        if usage := event.message.usage:
            usage.output_tokens = None  # a placeholder until the message's end
            _read_usage(reply, usage)
    elif kind == "message_delta":
        _read_result(reply, event.usage, delta.stop_reason if delta else None)
    elif kind == "message_stop":
        reply.end()
    elif kind == "message" and event.content is not None:
        reply.identify(event.id, event.model)
        for block in event.content:
            reply.say(block.text)
        _read_result(reply, event.usage, event.stop_reason)
    elif kind == "ping":
        reply.heartbeat()
    elif event.error or kind == "error":
        reply.fail(event.error)
    else:
        return kind in ("content_block_start", "content_block_stop")
    return True


def _read_result(reply: Reply, usage: _Usage | None, reason: str | None) -> None:
    if usage:
        _read_usage(reply, usage)
    if reason:
        reply.finish(reason, "content_filter" if reason == "refusal" else None)


def _read_usage(reply: Reply, usage: _Usage) -> None:
    # `input_tokens` leaves out the cache's tokens, and a later event may update any of the three.
    uncached = usage.input_tokens
    if uncached is None and reply.input_tokens is not None:
        cached = (reply.cache_read_tokens or 0) + (reply.cache_write_tokens or 0)
        uncached = reply.input_tokens - cached
    reply.usage(
        None,
        usage.output_tokens,
        usage.cache_read_input_tokens,
        usage.cache_creation_input_tokens,
        usage.output_tokens_details.thinking_tokens if usage.output_tokens_details else None,
    )
    reply.usage(total(uncached, reply.cache_read_tokens, reply.cache_write_tokens))


DIRECT = Dialect("anthropic", "chat", "anthropic", read)
BEDROCK = Dialect("anthropic.bedrock", "chat", "aws.bedrock", read)
VERTEX = Dialect("anthropic.vertex", "chat", "gcp.vertex_ai", read)
