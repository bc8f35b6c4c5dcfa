"""Replies as the providers spell them, for the wire's tests, its benchmark and its fuzzer."""

import base64
import json
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from llmtrace._wire import OUTPUT, open_reader, recognise

MESSAGES = [{"role": "user", "content": "Hi"}]
EVENT_STREAM = "application/vnd.amazon.eventstream"
DONE = b"data: [DONE]\n\n"
FACTS = (
    *("parsed", "finished", "ended", "error", "error_event", "finish_reasons"),
    *("response_id", "response_model", "input_tokens", "output_tokens"),
    *("cache_read_tokens", "cache_write_tokens", "reasoning_tokens"),
)


def dump(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def sse(value, name=None):
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + dump(value) + b"\n\n"


def typed(kind, **fields):
    return sse({"type": kind, **fields}, kind)


def noise(position):
    return "r4N7vQ2mZx81LkPa"[position % 5 : position % 11 + 5]


# Every reply below used 30 input tokens and 12 output tokens, and is "r1" from the model "m-1".

CHAT_USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 12,
    "total_tokens": 42,
    "prompt_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 4},
    "completion_tokens_details": {"reasoning_tokens": 5},
}


def chat_event(choices, usage=None, position=0):
    return sse(
        {
            "id": "r1",
            "object": "chat.completion.chunk",
            "created": 1798908477,
            "model": "m-1",
            "service_tier": "default",
            "system_fingerprint": "fp_44709d6fcb",
            "choices": choices,
            "usage": usage,
            "obfuscation": noise(position),
        }
    )


def chat_delta(delta, finish=None, index=0, position=0):
    choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish}
    return chat_event([choice], position=position)


def chat_stream(words):
    return [
        chat_delta({"role": "assistant", "content": "", "refusal": None}),
        *(chat_delta({"content": word}, position=n) for n, word in enumerate(words)),
        chat_delta({}, "stop"),
        chat_event([], CHAT_USAGE),
        DONE,
    ]


def chat_body(text):
    message = {"role": "assistant", "content": text, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    head = {"id": "r1", "object": "chat.completion", "created": 1798908477, "model": "m-1"}
    return {**head, "choices": [choice], "usage": CHAT_USAGE}


def completion(text, finish=None, usage=None):
    choice = {"text": text, "index": 0, "logprobs": None, "finish_reason": finish}
    return {"id": "r1", "model": "m-1", "choices": [choice], "usage": usage}


def completions_stream(words):
    return [*map(sse, map(completion, words)), sse(completion("", "stop", CHAT_USAGE)), DONE]


def responses_body(text, **changes):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    usage = {
        "input_tokens": 30,
        "input_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 4},
        "output_tokens": 12,
        "output_tokens_details": {"reasoning_tokens": 5},
    }
    output = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": content},
    ]
    head = {"id": "r1", "object": "response", "status": "completed", "error": None, "model": "m-1"}
    return {**head, "output": output, "usage": usage, **changes}


def responses_stream(words):
    opened = responses_body("", status="in_progress", output=[], usage=None)
    deltas = [
        typed(
            "response.output_text.delta",
            content_index=0,
            delta=word,
            item_id="msg_0508041cc126e1bb0169b52d2314808191b57616d3a8328717",
            logprobs=[],
            obfuscation=noise(n),
            output_index=1,
            sequence_number=n + 2,
        )
        for n, word in enumerate(words)
    ]
    return [
        typed("response.created", response=opened),
        typed("response.output_item.added", item={"type": "message", "content": []}),
        *deltas,
        typed("response.completed", response=responses_body("".join(words))),
    ]


def anthropic_body(text):
    usage = {
        "input_tokens": 6,
        "cache_read_input_tokens": 20,
        "cache_creation_input_tokens": 4,
        "output_tokens": 12,
        "output_tokens_details": {"thinking_tokens": 5},
    }
    head = {"id": "r1", "type": "message", "role": "assistant", "model": "m-1"}
    content = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": text}]
    return {**head, "content": content, "stop_reason": "end_turn", "usage": usage}


def anthropic_events(words):
    message = {**anthropic_body(""), "content": [], "stop_reason": None}
    message["usage"] |= {"output_tokens": 1, "output_tokens_details": None}
    usage = {"output_tokens": 12, "output_tokens_details": {"thinking_tokens": 5}}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": w}}
            for w in words
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def anthropic_stream(words):
    """With the spaces that Anthropic puts before each event's last brace."""
    events = [sse(event, event["type"]) for event in anthropic_events(words)]
    return [event[:-3] + b" " * (n * 7 % 16) + b"}\n\n" for n, event in enumerate(events)]


def aws_frame(headers, payload):
    block = b"".join(
        bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
        for name, value in headers.items()
    )
    prelude = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + block + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def bedrock_stream(words):
    headers = {b":event-type": b"chunk", b":message-type": b"event"}
    return [
        aws_frame(headers, dump({"bytes": base64.b64encode(dump(event)).decode(), "p": "abc"}))
        for event in anthropic_events(words)
    ]


def gemini_body(text, finish="STOP", tokens=7):
    candidate = {"content": {"parts": [{"text": text}], "role": "model"}, "index": 0}
    usage = {
        "promptTokenCount": 30,
        "cachedContentTokenCount": 20,
        "candidatesTokenCount": tokens,
        "thoughtsTokenCount": 5,
    }
    return {
        "candidates": [candidate | ({"finishReason": finish} if finish else {})],
        "usageMetadata": usage,
        "modelVersion": "m-1",
        "responseId": "r1",
    }


def gemini_events(words):
    return [*(gemini_body(word, None, n + 1) for n, word in enumerate(words)), gemini_body("")]


def gemini_stream(words):
    return [b"data: " + dump(event) + b"\r\n\r\n" for event in gemini_events(words)]


def gemini_array(words):
    first, *others = (json.dumps(event, indent=2).encode() for event in gemini_events(words))
    return [b"[" + first, *(b"\n,\r\n" + other for other in others), b"\n]"]


def interaction(text):
    usage = {
        "total_input_tokens": 30,
        "total_cached_tokens": 20,
        "total_output_tokens": 7,
        "total_thought_tokens": 5,
    }
    steps = [{"type": "model_output", "content": [{"type": "text", "text": text}]}]
    return {"id": "r1", "model": "m-1", "status": "completed", "steps": steps, "usage": usage}


def interaction_event(kind, **fields):
    return sse({**fields, "event_type": kind}, kind)


def interactions_stream(words):
    opened = {"id": "r1", "model": "m-1", "status": "in_progress"}
    return [
        interaction_event("interaction.created", interaction=opened),
        interaction_event("step.start", index=0, step={"type": "model_output"}),
        *(
            interaction_event("step.delta", index=0, delta={"text": w, "type": "text"})
            for w in words
        ),
        interaction_event("step.stop", index=0),
        interaction_event("interaction.completed", interaction=interaction("")),
        b"event: done\n" + DONE,
    ]


def ollama_line(text, done=True, position=0, chat=True):
    said = {"message": {"role": "assistant", "content": text}} if chat else {"response": text}
    last = {"done_reason": "stop", "prompt_eval_count": 30, "eval_count": 12} if done else {}
    moment = f"2027-01-02T10:00:00.{position:06}Z"
    return {"model": "m-1", "created_at": moment, **said, "done": done, **last}


def ollama_stream(words, chat=True):
    lines = [ollama_line(word, False, n, chat) for n, word in enumerate(words)]
    return [dump(line) + b"\n" for line in [*lines, ollama_line("", chat=chat)]]


def embeddings_body(vectors):
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    usage = {"prompt_tokens": 30, "total_tokens": 30}
    return {"object": "list", "data": data, "model": "m-1", "usage": usage}


@dataclass
class Api:
    path: str
    fields: dict
    stream: Callable
    body: Callable
    finish: str
    stream_path: str = ""
    stream_type: str = "text/event-stream"

    def request(self, stream=True, **fields):
        path = self.stream_path if stream and self.stream_path else self.path
        return recognise("localhost", path, dump({**self.fields, "stream": stream, **fields}))

    def open(self, stream=True, encoding="", status=200, **fields):
        content_type = self.stream_type if stream else "application/json"
        return open_reader(self.request(stream, **fields), status, content_type, encoding)


_CHAT = {"messages": MESSAGES, "model": "m"}
_PROMPT = {"model": "m", "prompt": "Hi"}
_INPUT = {"model": "m", "input": "Hi"}
_GEMINI = "/v1/models/m:generateContent", {"contents": []}
_GEMINI_STREAM = "/v1/models/m:streamGenerateContent"
APIS = {
    "chat": Api("/v1/chat/completions", _CHAT, chat_stream, chat_body, "stop"),
    "completions": Api(
        "/v1/completions",
        _PROMPT,
        completions_stream,
        lambda text: completion(text, "stop", CHAT_USAGE),
        "stop",
    ),
    "responses": Api("/v1/responses", _INPUT, responses_stream, responses_body, "completed"),
    "anthropic": Api(
        "/v1/messages", {"max_tokens": 9, **_CHAT}, anthropic_stream, anthropic_body, "end_turn"
    ),
    "bedrock": Api(
        "/model/m/invoke",
        {"anthropic_version": "bedrock-2023-05-31", "messages": MESSAGES},
        bedrock_stream,
        anthropic_body,
        "end_turn",
        "/model/m/invoke-with-response-stream",
        EVENT_STREAM,
    ),
    "gemini": Api(*_GEMINI, gemini_stream, gemini_body, "STOP", _GEMINI_STREAM),
    "gemini array": Api(*_GEMINI, gemini_array, gemini_body, "STOP", _GEMINI_STREAM),
    "interactions": Api("/v1/interactions", _INPUT, interactions_stream, interaction, "completed"),
    "ollama chat": Api("/api/chat", _CHAT, ollama_stream, ollama_line, "stop"),
    "ollama generate": Api(
        "/api/generate",
        _PROMPT,
        lambda words: ollama_stream(words, chat=False),
        lambda text: ollama_line(text, chat=False),
        "stop",
    ),
}
EMBEDDINGS = Api("/v1/embeddings", _INPUT, list, embeddings_body, "")


def feed(reader, chunks, batch=3):
    """The flags of all the chunks, taking the fast path wherever it will have them."""
    flags = 0
    for group in pieces(list(chunks), batch):
        if reader.skim(group):
            flags |= OUTPUT
        else:
            flags |= feed(reader, group, 1) if batch > 1 else reader.feed(*group)
    return flags


def read(reader, chunks):
    """Everything that the reader makes of a complete body."""
    feed(reader, chunks)
    reader.close()
    return {fact: getattr(reader, fact) for fact in FACTS} | {"text": reader.text()}


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]
