"""Gemini's Interactions API, when it addresses a model. A hosted agent's run is not one call."""

from msgspec import Raw

from llmtrace._wire.decoding import Bytes, Shape, decoder, total
from llmtrace._wire.dialects.paths import is_vertex
from llmtrace._wire.prompts import is_prompt, request_decoder
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, ModelRequest, describe


class _Config(Shape):
    thinking_level: object = None
    max_output_tokens: object = None
    temperature: object = None
    top_p: object = None


class _Request(Shape):
    model: str
    input: Raw = Raw()
    previous_interaction_id: object = None
    stream: object = None
    generation_config: _Config | None = None


class _Usage(Shape):
    total_input_tokens: int | None = None
    total_tool_use_tokens: int | None = None
    total_cached_tokens: int | None = None
    total_output_tokens: int | None = None
    total_thought_tokens: int | None = None


class _Content(Shape):
    type: object = None
    text: str | None = None
    arguments: object = None


class _Step(Shape):
    type: object = None
    content: list[_Content] | str | None = None


class _Interaction(Shape):
    id: object = None
    model: object = None
    status: str | None = None
    usage: _Usage | None = None


class _Event(_Interaction):
    """An event, or with no `event_type` a whole interaction."""

    event_type: str = ""
    delta: _Content | None = None
    interaction: _Interaction | None = None
    steps: list[_Step] | None = None
    error: object = None


_decode_request = request_decoder(_Request)
_decode_event = decoder(_Event)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    # Many an ordinary API records "interactions", so Google's version must be in the path too.
    version = path.removesuffix("/interactions").rpartition("/")[2]
    if not (version.startswith("v1") or is_vertex(path)):
        return None
    request = _decode_request(body)
    asks = is_prompt(request.input, b'"[{') or request.previous_interaction_id
    if not (request.model and asks):
        return None
    config = request.generation_config or _Config()
    return describe(
        VERTEX if is_vertex(path) else DIRECT,
        host,
        body,
        request.model,
        stream=request.stream,
        effort=config.thinking_level,
        max_tokens=config.max_output_tokens,
        temperature=config.temperature,
        top_p=config.top_p,
    )


def read(reply: Reply, data: Bytes) -> bool:
    event = _decode_event(data)
    kind = event.event_type
    if kind == "step.delta" and (delta := event.delta):
        if delta.type == "text":
            reply.say(delta.text)
        elif delta.arguments != "":
            reply.output()
    elif event.error or kind == "error":
        reply.fail(event.error)
    elif event.interaction:
        reply.identify(event.interaction.id, event.interaction.model)
        if kind == "interaction.completed":
            _read_result(reply, event.interaction)
    elif not kind and event.status and (event.id or event.steps):
        reply.identify(event.id, event.model)
        for step in event.steps or ():
            if step.type == "model_output" and isinstance(step.content, list):
                for content in step.content:
                    reply.say(content.text)
        _read_result(reply, event)
    elif kind == "interaction.status_update" and event.status == "failed":
        _read_result(reply, event)
    else:
        return kind.startswith(("step.", "interaction."))
    return True


def _read_result(reply: Reply, interaction: _Interaction) -> None:
    if usage := interaction.usage:
        reply.usage(
            total(usage.total_input_tokens, usage.total_tool_use_tokens),
            total(usage.total_output_tokens, usage.total_thought_tokens),
            usage.total_cached_tokens,
            reasoning=usage.total_thought_tokens,
        )
    status = interaction.status or "completed"
    reply.finish(status, "server_error" if status == "failed" else None)


DIRECT = Dialect("gemini.interactions", "generate_content", "gcp.gemini", read)
VERTEX = Dialect("gemini.interactions.vertex", "generate_content", "gcp.vertex_ai", read)
