"""Gemini's generateContent and Interactions APIs."""

import json

from llmtrace.testing._dialects.base import Cue, Dialect, Events, Json, encode, sse
from llmtrace.testing._reply import Block

_FINISH_REASONS = {"stop": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class Google(Dialect):
    def error(self, status: int) -> Json:
        name = _STATUSES.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": self.reply.error_message, "status": name}}


class GenerateContent(Google):
    def whole(self) -> Json:
        return self.last([_part(block, block.content) for block in self.reply.blocks])

    def stream(self) -> Events:
        for block in self.reply.blocks:
            for chunk in block.chunks:
                yield Cue.OUTPUT
                yield self.event(self.response([_part(block, chunk)]))
        yield Cue.CLOSING
        yield self.event(self.last([{"text": ""}]))
        yield Cue.FINISHED

    def error_event(self) -> bytes:
        return self.event(self.error(503))

    def keep_alive(self) -> bytes:
        # Google's SDK raises on an SSE comment.
        return b"\r\n"

    def event(self, data: Json) -> bytes:
        return b"data: " + encode(data) + b"\r\n\r\n"

    def response(self, parts: list[Json], **ending: str) -> Json:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **ending}
        return {"candidates": [candidate], "modelVersion": self.model, "responseId": self.id}

    def last(self, parts: list[Json]) -> Json:
        usage = {
            "promptTokenCount": self.input_tokens,
            "candidatesTokenCount": self.output_tokens,
            "totalTokenCount": self.total_tokens,
        }
        reason = _FINISH_REASONS[self.reply.finish_reason]
        return self.response(parts, finishReason=reason) | {"usageMetadata": usage}


class GenerateContentArray(GenerateContent):
    """Without `alt=sse`, the stream is one JSON array."""

    stream_type = "application/json"
    separator = b"["

    def stream(self) -> Events:
        yield from super().stream()
        yield b"]"

    def error_event(self) -> bytes:
        return super().error_event() + b"]"

    def event(self, data: Json) -> bytes:
        separator, self.separator = self.separator, b",\r\n"
        return separator + encode(data)


class Interactions(Google):
    def whole(self) -> Json:
        blocks = enumerate(self.reply.blocks)
        return self.outcome() | {"steps": [self.step(i, b, b.content) for i, b in blocks]}

    def stream(self) -> Events:
        yield _event("interaction.created", interaction=self.interaction("in_progress"))
        for index, block in enumerate(self.reply.blocks):
            yield _event("step.start", index=index, step=self.step(index, block, ""))
            for chunk in block.chunks:
                yield Cue.OUTPUT
                yield _event("step.delta", index=index, delta=_delta(block, chunk))
            yield _event("step.stop", index=index)
        yield Cue.CLOSING
        yield _event("interaction.completed", interaction=self.outcome())
        yield Cue.FINISHED
        yield b"event: done\ndata: [DONE]\n\n"

    def error_event(self) -> bytes:
        return _event("error", error={"code": "internal", "message": self.reply.error_message})

    def interaction(self, status: str) -> Json:
        return {"id": self.id, "object": "interaction", "model": self.model, "status": status}

    def outcome(self) -> Json:
        # The API has no status of its own for a content filter.
        status = "completed" if self.reply.finish_reason == "stop" else "incomplete"
        usage = {
            "total_input_tokens": self.input_tokens,
            "total_output_tokens": self.output_tokens,
            "total_tokens": self.total_tokens,
        }
        outcome = self.interaction("requires_action" if self.calls_tools else status)
        return outcome | {"usage": usage}

    def step(self, index: int, block: Block, content: str) -> Json:
        if block.kind == "tool":
            call = {"type": "function_call", "id": self.item_id("call", index), "name": block.name}
            return call | {"arguments": json.loads(content or "{}")}
        parts = [{"type": "text", "text": content}] if content else []
        if block.kind == "reasoning":
            return {"type": "thought", "summary": parts}
        return {"type": "model_output", "content": parts}


def _part(block: Block, content: str) -> Json:
    if block.kind == "tool":
        return {"functionCall": {"name": block.name, "args": json.loads(content)}}
    return {"text": content, "thought": True} if block.kind == "reasoning" else {"text": content}


def _delta(block: Block, chunk: str) -> Json:
    if block.kind == "tool":
        return {"type": "arguments_delta", "arguments": chunk}
    text = {"type": "text", "text": chunk}
    return {"type": "thought_summary", "content": text} if block.kind == "reasoning" else text


def _event(kind: str, **fields: object) -> bytes:
    return sse({"event_type": kind, **fields}, kind)
