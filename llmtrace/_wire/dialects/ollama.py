"""Ollama's own API: chat, generate and embed."""

from msgspec import Raw

from llmtrace._wire.decoding import Bytes, Shape, decoder
from llmtrace._wire.prompts import is_prompt, request_decoder
from llmtrace._wire.reply import Reply
from llmtrace._wire.request import Dialect, Message, ModelRequest, describe


class _Options(Shape):
    num_predict: object = None
    temperature: object = None
    top_p: object = None


class _Request(Shape):
    model: str
    messages: list[Message] | None = None
    prompt: str | None = None
    input: Raw = Raw()
    stream: object = None
    think: object = None
    options: _Options | None = None


class _Message(Shape):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[Shape] | None = None


class _Line(Shape):
    model: object = None
    message: _Message | None = None
    response: str | None = None
    thinking: str | None = None
    image: Raw = Raw()
    embedding: Raw = Raw()
    embeddings: Raw = Raw()
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    error: object = None


_decode_request = request_decoder(_Request)
_decode_line = decoder(_Line)


def recognise(host: str, path: str, body: bytes) -> ModelRequest | None:
    parent, _, last = path.rpartition("/")
    if not parent.endswith("/api"):
        return None
    request = _decode_request(body)
    # With nothing to answer, these paths only load or unload the model.
    if last == "embed":
        asks = is_prompt(request.input)
    else:
        asks = bool(request.messages if last == "chat" else request.prompt)
    if not (request.model and asks):
        return None
    if last.startswith("embed"):
        return describe(EMBED, host, body, request.model)
    options = request.options or _Options()
    return describe(
        CHAT if last == "chat" else GENERATE,
        host,
        body,
        request.model,
        stream=request.stream is not False,  # it streams unless told not to
        effort=request.think,
        max_tokens=options.num_predict,
        temperature=options.temperature,
        top_p=options.top_p,
    )


def read(reply: Reply, data: Bytes) -> bool:
    line = _decode_line(data)
    if line.error:
        reply.fail(line.error)
    elif line.done is None and not (line.embeddings or line.embedding):
        return False
    reply.identify(None, line.model)
    message = line.message
    reply.say(message.content if message else line.response)
    if line.thinking or line.image or (message and (message.thinking or message.tool_calls)):
        reply.output()
    reply.usage(line.prompt_eval_count, line.eval_count)
    if line.done:
        if line.done_reason:
            reply.finish(line.done_reason)
        reply.end()
    return True


CHAT = Dialect("ollama.chat", "chat", "ollama", read)
GENERATE = Dialect("ollama.generate", "text_completion", "ollama", read)
EMBED = Dialect("ollama.embed", "embeddings", "ollama", read, vectors=True)
