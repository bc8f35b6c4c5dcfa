"""OpenAI's chat completions, and the many servers that imitate them."""

from typing import Any

from llmtrace._core.reasons import Reason
from llmtrace._wire.decoding import Bytes, Shape, decoder
from llmtrace._wire.dialects.paths import azure_deployment
from llmtrace._wire.prompts import request_decoder
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, Message, ModelRequest, describe

_FAILED_FINISHES: dict[str, Reason] = {
    "content_filter": "content_filter",
    "insufficient_system_resource": "server_error",  # DeepSeek
    "error": "server_error",  # OpenRouter
}


class Options(Shape):
    """What a chat request shares with a legacy completion request."""

    model: object = None
    stream: object = None
    max_tokens: object = None
    temperature: object = None
    top_p: object = None
    n: object = None


class _Request(Options):
    messages: list[Message] | None = None
    max_completion_tokens: object = None
    reasoning_effort: object = None
    reasoning: object = None  # OpenRouter


class _Part(Shape):
    text: str | None = None


class _Delta(Shape):
    content: str | list[_Part] | None = None  # Mistral's reasoning models send parts
    reasoning_content: Any = None  # DeepSeek, llama.cpp
    reasoning: Any = None  # OpenRouter, vLLM
    tool_calls: list[Shape] | None = None
    function_call: Any = None
    refusal: Any = None
    audio: Any = None


class _Choice(Shape):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None  # legacy completions
    finish_reason: str | None = None
    error: object = None  # OpenRouter


class _Details(Shape):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Shape):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek


class _Event(Shape, rename={"kind": "object"}):
    id: object = None
    model: object = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None
    # vLLM's flat error
    kind: object = None
    type: object = None
    code: object = None


_decode_request = request_decoder(_Request)
_decode_event = decoder(_Event)
_NO_DETAILS = _Details()


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    if not path.endswith("/chat/completions"):
        return None
    if not body:
        deployment = azure_deployment(path)
        return describe(CHAT, host, body, deployment) if deployment else None
    request = _decode_request(body)
    if not request.messages:
        return None
    effort = request.reasoning_effort
    if effort is None and isinstance(request.reasoning, dict):
        effort = request.reasoning.get("effort") or request.reasoning.get("max_tokens")
    return describe(
        CHAT,
        host,
        body,
        request.model or azure_deployment(path),
        stream=request.stream,
        effort=effort,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        choices=request.n,
    )


def read(reply: Reply, data: Bytes) -> bool:
    event = _decode_event(data)
    if event.error or event.kind == "error":
        reply.fail(event.error or {"type": event.type, "code": event.code})
    elif event.type in ("ping", "keepalive"):
        reply.heartbeat()
    elif event.choices is None and event.usage is None:
        return False
    reply.identify(event.id, event.model)
    for choice in event.choices or ():
        _read_choice(reply, choice)
    if event.usage:
        _read_usage(reply, event.usage)
    return True


def _read_choice(reply: Reply, choice: _Choice) -> None:
    delta = choice.delta or choice.message
    content = delta.content if delta else choice.text
    if isinstance(content, str) and not choice.index:
        reply.say(content)
    elif content:
        reply.output()
        if isinstance(content, list) and not choice.index:
            for part in content:
                reply.say(part.text)
    if delta and (
        delta.reasoning_content
        or delta.reasoning
        or delta.tool_calls
        or delta.function_call
        or delta.refusal
        or delta.audio
    ):
        reply.output()
    if choice.error:
        reply.fail(choice.error)
    if reason := choice.finish_reason:
        reply.finish(reason, _FAILED_FINISHES.get(reason), choice.index or 0)


def _read_usage(reply: Reply, usage: _Usage) -> None:
    prompt, output = usage.prompt_tokens, usage.completion_tokens
    details = usage.prompt_tokens_details or _NO_DETAILS
    reasoning = (usage.completion_tokens_details or _NO_DETAILS).reasoning_tokens
    # Some servers count reasoning beside the completion rather than in it. The total tells.
    if reasoning and usage.total_tokens == (prompt or 0) + (output or 0) + reasoning:
        output = (output or 0) + reasoning
    cached = usage.prompt_cache_hit_tokens or details.cached_tokens
    reply.usage(prompt, output, cached, details.cache_write_tokens, reasoning)


CHAT = Dialect("openai.chat", "chat", "openai", read)
