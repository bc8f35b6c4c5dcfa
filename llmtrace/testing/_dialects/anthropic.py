"""Anthropic's Messages API: direct, on Vertex, and in Bedrock's binary framing."""

import base64
import json
import struct
import zlib

from llmtrace.testing._dialects.base import Cue, Dialect, Events, Json, encode, sse
from llmtrace.testing._reply import Block

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool": ("input_json_delta", "partial_json"),
}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Messages(Dialect):
    def whole(self) -> Json:
        blocks = enumerate(self.reply.blocks)
        content = [self.block(index, block, block.content) for index, block in blocks]
        return self.message(content, self.output_tokens) | self.stop()

    def stream(self) -> Events:
        yield self.event("message_start", message=self.message([], min(self.output_tokens, 1)))
        for index, block in enumerate(self.reply.blocks):
            empty = self.block(index, block, "")
            yield self.event("content_block_start", index=index, content_block=empty)
            kind, key = _DELTAS[block.kind]
            for chunk in block.chunks:
                yield Cue.OUTPUT
                delta = {"type": kind, key: chunk}
                yield self.event("content_block_delta", index=index, delta=delta)
            yield self.event("content_block_stop", index=index)
        yield Cue.CLOSING
        usage = {"output_tokens": self.output_tokens}
        yield self.event("message_delta", delta=self.stop(), usage=usage)
        yield Cue.FINISHED
        yield self.event("message_stop")

    def error(self, status: int) -> Json:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.reply.error_message}}

    def error_event(self) -> bytes:
        return sse(self.error(529), "error")

    def keep_alive(self) -> bytes:
        return self.event("ping")

    def event(self, kind: str, **fields: object) -> bytes:
        return sse({"type": kind, **fields}, kind)

    def message(self, content: list[Json], output_tokens: int) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self.input_tokens, "output_tokens": output_tokens},
        }

    def block(self, index: int, block: Block, content: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": content}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": content, "signature": ""}
        call = {"type": "tool_use", "id": self.item_id("toolu", index), "name": block.name}
        return call | {"input": json.loads(content or "{}")}

    def stop(self) -> Json:
        reason = "tool_use" if self.calls_tools else _STOP_REASONS[self.reply.finish_reason]
        return {"stop_reason": reason, "stop_sequence": None}


class Bedrock(Messages):
    stream_type = "application/vnd.amazon.eventstream"

    def error(self, status: int) -> Json:
        return {"message": self.reply.error_message}

    def error_event(self) -> bytes:
        return _frame("exception", "internalServerException", self.error(500))

    def event(self, kind: str, **fields: object) -> bytes:
        if kind == "message_stop":
            fields["amazon-bedrock-invocationMetrics"] = {
                "inputTokenCount": self.input_tokens,
                "outputTokenCount": self.output_tokens,
            }
        wrapped = base64.b64encode(encode({"type": kind, **fields})).decode()
        return _frame("event", "chunk", {"bytes": wrapped})


def _frame(message_type: str, name: str, payload: Json) -> bytes:
    """One message of an AWS event stream. Header type 7 is a string."""
    headers = {
        f":{message_type}-type": name,
        ":content-type": "application/json",
        ":message-type": message_type,
    }
    head = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in headers.items()
    )
    body = encode(payload)
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    return _checksummed(_checksummed(prelude) + head + body)


def _checksummed(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
