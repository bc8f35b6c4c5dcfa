"""OpenAI's chat completions, legacy completions and embeddings."""

import base64
import struct

from llmtrace.testing._dialects.base import CREATED, Cue, Dialect, Events, Json, sse
from llmtrace.testing._reply import Block

_EMBEDDING = [0.5, -0.5, 0.5, -0.5]


class OpenAI(Dialect):
    def error(self, status: int) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        code = None
        if status == 429:
            kind, code = "requests", "rate_limit_exceeded"
        message = self.reply.error_message
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class Chat(OpenAI):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self) -> Json:
        choice = self.choice(self.message(), self.finish_reason())
        return self.envelope(self.whole_object, [choice]) | {"usage": self.usage()}

    def stream(self) -> Events:
        yield from self.opening()
        for index, block in enumerate(self.reply.blocks):
            for chunk in block.chunks:
                yield Cue.OUTPUT
                yield self.chunk(self.delta(index, block, chunk))
        yield Cue.CLOSING
        yield self.chunk({}, self.finish_reason())
        options = self.option("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            yield sse(self.envelope(self.chunk_object, []) | {"usage": self.usage()})
        yield Cue.FINISHED
        yield b"data: [DONE]\n\n"

    def opening(self) -> Events:
        yield self.chunk({"role": "assistant", "content": ""})

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.content("text")}
        if reasoning := self.content("reasoning"):
            message["reasoning_content"] = reasoning
        blocks = enumerate(self.reply.blocks)
        if calls := [self.tool_call(i, block) for i, block in blocks if block.kind == "tool"]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return message

    def delta(self, index: int, block: Block, chunk: str) -> Json:
        if block.kind == "tool":
            position = sum(earlier.kind == "tool" for earlier in self.reply.blocks[:index])
            return {"tool_calls": [{"index": position, **self.tool_call(index, block)}]}
        return {"content" if block.kind == "text" else "reasoning_content": chunk}

    def tool_call(self, index: int, block: Block) -> Json:
        function = {"name": block.name, "arguments": block.content}
        return {"id": self.item_id("call", index), "type": "function", "function": function}

    def chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return sse(self.envelope(self.chunk_object, [self.choice(delta, finish_reason)]))

    def choice(self, message: Json, finish_reason: str | None) -> Json:
        return {"index": 0, **self.payload(message), "finish_reason": finish_reason}

    def payload(self, message: Json) -> Json:
        return {"delta" if self.request.stream else "message": message}

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = {"id": f"chatcmpl-{self.id}", "object": kind, "created": CREATED}
        return identity | {"model": self.model, "choices": choices}

    def finish_reason(self) -> str:
        return "tool_calls" if self.calls_tools else self.reply.finish_reason

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.total_tokens,
        }


class Completions(Chat):
    """Text only: reasoning and tool calls become empty chunks."""

    whole_object = chunk_object = "text_completion"

    def opening(self) -> Events:
        yield from ()

    def payload(self, message: Json) -> Json:
        return {"text": message.get("content") or ""}

    def finish_reason(self) -> str:
        return self.reply.finish_reason


class Embeddings(OpenAI):
    def whole(self) -> Json:
        inputs = self.option("input")
        # A list of ints is one input, already tokenized.
        is_batch = isinstance(inputs, list) and not any(isinstance(item, int) for item in inputs)
        vector: object = _EMBEDDING
        if self.option("encoding_format") == "base64":
            vector = base64.b64encode(struct.pack("<4f", *_EMBEDDING)).decode()
        data = [
            {"object": "embedding", "index": index, "embedding": vector}
            for index in range(len(inputs) if is_batch else 1)
        ]
        usage = {"prompt_tokens": self.input_tokens, "total_tokens": self.input_tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}
