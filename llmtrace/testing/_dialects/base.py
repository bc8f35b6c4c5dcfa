"""What every dialect provides."""

import enum
import json
from collections.abc import Iterator
from typing import Any

from llmtrace.testing._reply import Reply
from llmtrace.testing._request import Request

Json = dict[str, Any]
CREATED = 1_700_000_000


class Cue(enum.Enum):
    """A place in a stream where a delay or a fault may go."""

    OUTPUT = "the next event is an output"
    CLOSING = "all outputs are sent, and the finish reason is not"
    FINISHED = "only the end marker is left, if the dialect has one"


Events = Iterator[bytes | Cue]


def encode(value: object) -> bytes:
    # Providers send UTF-8 as it is. A lone surrogate, which has none, becomes its JSON escape.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def sse(data: object, event: str | None = None) -> bytes:
    name = f"event: {event}\n".encode() if event else b""
    return name + b"data: " + encode(data) + b"\n\n"


class Dialect:
    """Spells one reply to one request."""

    stream_type = "text/event-stream"
    streams_by_default = False

    def __init__(self, request: Request, reply: Reply, number: int) -> None:
        self.request = request
        self.reply = reply
        self.id = f"fake{number}"
        self.model = request.model or "fake-model"
        self.input_tokens = reply.input_tokens
        stated = reply.output_tokens
        self.output_tokens = reply.output_count if stated is None else stated
        self.total_tokens = self.input_tokens + self.output_tokens
        self.calls_tools = bool(reply.tool_calls) and reply.finish_reason == "stop"

    def whole(self) -> Json:
        """The body when not streamed."""
        raise NotImplementedError

    def stream(self) -> Events:
        raise NotImplementedError

    def error(self, status: int) -> Json:
        raise NotImplementedError

    def error_event(self) -> bytes:
        """A server error in the middle of a stream."""
        return sse(self.error(500))

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def content(self, kind: str) -> str:
        return "".join(block.content for block in self.reply.blocks if block.kind == kind)

    def item_id(self, prefix: str, index: int) -> str:
        return f"{prefix}_{self.id}_{index}"

    def option(self, name: str) -> Any:
        body = self.request.json
        return body.get(name) if isinstance(body, dict) else None


class Ordinary(Dialect):
    """An API that is no model's, or a reply that brings its own body."""

    stream_type = "application/json"

    def whole(self) -> Json:
        return {"text": self.content("text")}

    def stream(self) -> Events:
        for chunk in self.reply.body_chunks:
            yield from (Cue.OUTPUT, chunk)
        yield from (Cue.CLOSING, Cue.FINISHED)

    def error(self, status: int) -> Json:
        return {"error": self.reply.error_message}

    def error_event(self) -> bytes:
        return encode(self.error(500))

    def keep_alive(self) -> bytes:
        return b"\n"
