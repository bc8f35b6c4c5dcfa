"""What the provider answers, chosen by the first part of the path.

Streams are spelled once and replayed, so that the provider stays ahead of the client. They have
the fields that real providers add, including those that differ from one chunk to the next.
"""

import base64
import random
import string
from array import array
from functools import cache
from itertools import count, cycle, islice

from llmtrace.testing import Reply, Request, ToolCall
from llmtrace.testing._dialects.anthropic import Messages
from llmtrace.testing._dialects.base import encode
from llmtrace.testing._dialects.openai import Chat
from llmtrace.testing._dialects.responses import Responses
from tests.benchmarks.overhead.workloads import MARKER, MODEL, SENTENCE

# About one token in ten needs an escape or is not ASCII.
_TOKENS = (
    f'The| old| town| of| {MARKER}| is| small|,| so| walk| to| the| café| by| the| "|Triple| Bridge'
    "| and| then| climb| for| |15| minutes| to| the| castle|.\n\n"
).split("|")
_ID_TO_REPLACE = "0" * 25

_chance = random.Random(0)
_numbers = count()


def _obfuscation():
    return "".join(_chance.choices(string.ascii_letters + string.digits, k=_chance.randrange(16)))


class _RealChat(Chat):
    def envelope(self, kind, choices):
        return super().envelope(kind, [choice | {"logprobs": None} for choice in choices]) | {
            "service_tier": "default",
            "system_fingerprint": "fp_560af6e559",
            "usage": None,
            "obfuscation": _obfuscation(),
        }

    def usage(self):
        return super().usage() | {
            "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
        }


class _RealResponses(Responses):
    def event(self, name, /, **fields):
        padding = {"obfuscation": _obfuscation()} if name.endswith(".delta") else {}
        return super().event(name, **fields, **padding)


class _RealMessages(Messages):
    def event(self, kind, **fields):
        padding = b" " * _chance.randrange(16)
        return super().event(kind, **fields).removesuffix(b"}\n\n") + padding + b"}\n\n"


_DIALECTS = {"chat": _RealChat, "responses": _RealResponses, "messages": _RealMessages}


@cache
def _events(name):
    dialect, chunks = name.split("-")
    options = encode({"stream_options": {"include_usage": True}})
    request = Request("POST", "/", "", {}, options, model=MODEL, stream=True)
    reply = Reply(list(islice(cycle(_TOKENS), int(chunks))))
    events = _DIALECTS[dialect](request, reply, _ID_TO_REPLACE).stream()
    return [event for event in events if isinstance(event, bytes)]


def _stream(name):
    # A new id each time, or a cache across calls would look better here than in production.
    old, new = _ID_TO_REPLACE.encode(), b"%025d" % next(_numbers)
    events = [event.replace(old, new) for event in _events(name)]
    return Reply(body=events, content_type="text/event-stream")


@cache
def _embeddings(inputs):
    vector = base64.b64encode(array("f", (_chance.random() for _ in range(1536)))).decode()
    data = [{"object": "embedding", "index": i, "embedding": vector} for i in range(inputs)]
    usage = {"prompt_tokens": 20 * inputs, "total_tokens": 20 * inputs}
    model = "text-embedding-3-small"
    return Reply(body=encode({"object": "list", "data": data, "model": model, "usage": usage}))


def _next_agent_step(messages):
    unused = ["weather", "population"][sum(message["role"] == "tool" for message in messages) :]
    if unused:
        return Reply("", tool_calls=[ToolCall(unused[0], {"city": MARKER})])
    return Reply(SENTENCE)


def respond(request):
    match request.path.split("/")[1]:
        case "short":
            return Reply(SENTENCE)
        case "embeddings":
            return _embeddings(len(request.json["input"]))
        case "agent":
            return _next_agent_step(request.json["messages"])
        case name:
            return _stream(name)
