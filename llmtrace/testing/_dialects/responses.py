"""OpenAI's Responses API."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count

from llmtrace.testing._dialects.base import CREATED, Cue, Events, Json, sse
from llmtrace.testing._dialects.openai import OpenAI
from llmtrace.testing._reply import Block

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of text: its events' name, its part's name, and the fields that all of them carry.
_TEXTS: dict[str, tuple[str, str, Json]] = {
    "text": ("output_text", "content_part", {"content_index": 0, "logprobs": []}),
    "reasoning": ("reasoning_summary_text", "reasoning_summary_part", {"summary_index": 0}),
}


class Responses(OpenAI):
    def whole(self) -> Json:
        reason = _INCOMPLETE.get(self.reply.finish_reason)
        return self.response("incomplete" if reason else "completed") | {
            "incomplete_details": {"reason": reason} if reason else None,
            "output": [self.item(i, block, done=True) for i, block in enumerate(self.reply.blocks)],
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.total_tokens,
            },
        }

    def stream(self) -> Events:
        yield self.event("created", response=self.response("in_progress"))
        yield self.event("in_progress", response=self.response("in_progress"))
        for index, block in enumerate(self.reply.blocks):
            item = self.item(index, block, done=False)
            yield self.event("output_item.added", output_index=index, item=item)
            place = {"item_id": item["id"], "output_index": index}
            yield from (self.arguments if block.kind == "tool" else self.text)(block, place)
            item = self.item(index, block, done=True)
            yield self.event("output_item.done", output_index=index, item=item)
        yield Cue.CLOSING
        response = self.whole()
        yield self.event(response["status"], response=response)
        yield Cue.FINISHED

    def error_event(self) -> bytes:
        error = {"code": "server_error", "message": self.reply.error_message}
        return self.event("failed", response=self.response("failed") | {"error": error})

    def arguments(self, block: Block, place: Json) -> Events:
        yield Cue.OUTPUT
        yield self.event("function_call_arguments.delta", **place, delta=block.content)
        yield self.event(
            "function_call_arguments.done", **place, name=block.name, arguments=block.content
        )

    def text(self, block: Block, place: Json) -> Events:
        name, part, fields = _TEXTS[block.kind]
        place = place | fields
        yield self.event(f"{part}.added", **place, part=_part(block, ""))
        for chunk in block.chunks:
            yield Cue.OUTPUT
            yield self.event(f"{name}.delta", **place, delta=chunk)
        yield self.event(f"{name}.done", **place, text=block.content)
        yield self.event(f"{part}.done", **place, part=_part(block, block.content))

    def item(self, index: int, block: Block, done: bool) -> Json:
        item = {"id": self.item_id("item", index), "status": "completed" if done else "in_progress"}
        if block.kind == "tool":
            return item | {
                "type": "function_call",
                "call_id": self.item_id("call", index),
                "name": block.name,
                "arguments": block.content if done else "",
            }
        parts = [_part(block, block.content)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": parts}
        return item | {"type": "message", "role": "assistant", "content": parts}

    def response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": CREATED,
            "status": status,
            "error": None,
            "model": self.model,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    @cached_property
    def sequence(self) -> Iterator[int]:
        return count()

    def event(self, name: str, /, **fields: object) -> bytes:
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": next(self.sequence), **fields}, kind)


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
