"""Ollama's chat and generate APIs: one JSON object to a line."""

import json
from collections.abc import Sequence

from llmtrace.testing._dialects.base import Cue, Events, Json, Ordinary
from llmtrace.testing._reply import Block


class OllamaChat(Ordinary):
    stream_type = "application/x-ndjson"
    streams_by_default = True

    def whole(self) -> Json:
        return self.last(self.reply.blocks)

    def stream(self) -> Events:
        for block in self.reply.blocks:
            for chunk in block.chunks:
                yield Cue.OUTPUT
                yield _encode_line(self.line([block._replace(chunks=[chunk])]))
        yield Cue.CLOSING
        yield _encode_line(self.last([]))
        yield Cue.FINISHED

    def error_event(self) -> bytes:
        return super().error_event() + b"\n"

    def keep_alive(self) -> bytes:
        # Ollama's SDK raises on a blank line, but takes spaces before an object.
        return b" "

    def line(self, blocks: Sequence[Block]) -> Json:
        message: Json = {"content": ""}
        for block in blocks:
            if block.kind == "tool":
                function = {"name": block.name, "arguments": json.loads(block.content)}
                message.setdefault("tool_calls", []).append({"function": function})
            else:
                message["content" if block.kind == "text" else "thinking"] = block.content
        identity = {"model": self.model, "created_at": "2023-11-14T22:13:20Z"}
        return identity | self.payload(message) | {"done": False}

    def payload(self, message: Json) -> Json:
        return {"message": {"role": "assistant", **message}}

    def last(self, blocks: Sequence[Block]) -> Json:
        return self.line(blocks) | {
            "done": True,
            "done_reason": self.reply.finish_reason,
            "prompt_eval_count": self.input_tokens,
            "eval_count": self.output_tokens,
        }


class OllamaGenerate(OllamaChat):
    def payload(self, message: Json) -> Json:
        return {"response": message.pop("content"), **message}


def _encode_line(value: Json) -> bytes:
    # Ollama's SDK also splits lines at Unicode's separators, so they must be escaped.
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
