"""An answer is whole or says that it is not, and never says the same words twice."""

import asyncio
import contextvars
import random

import httpx
import pytest

import llmtrace
from llmtrace.testing import Reply
from tests.clients import BODY, CHAT, chat_openai
from tests.support import eventually

pytest.importorskip("langchain")

from llmtrace.langchain import ModelClient, Piece, StreamInterrupted
from llmtrace.langchain._overlap import Splice

TEXT = "alpha beta gamma delta epsilon zeta eta theta"
QUICK = {"idle": 0.5, "max_wait": 0.01}


def broken(fault="drop", after=2):
    return Reply(TEXT, fault=fault, after=after, gap=0.01)


class Both:
    """A client's sync or async methods, each run to its end."""

    def __init__(self, url, runner):
        self.url, self.runner, self.pieces = url, runner, []

    def __call__(self, method, *args, fallbacks=(), llm=None, **options):
        others = [chat_openai(self.url, model=name) for name in fallbacks]
        policy = llmtrace.policy("agent", **QUICK)
        client = ModelClient(llm or chat_openai(self.url), others, policy=policy)
        if self.runner is None:
            result = getattr(client, method)(*args, **options)
            return result if method == "call" else self.pieces.extend(result) or self.pieces

        async def run():
            result = getattr(client, "a" + method)(*args, **options)
            if method == "call":
                return await result
            async for piece in result:
                self.pieces.append(piece)
            return self.pieces

        return self.runner.run(run(), context=contextvars.copy_context())


@pytest.fixture(params=["sync", "async"])
def use(request, seen, provider):
    with asyncio.Runner() as runner:
        yield Both(provider.url, runner if request.param == "async" else None)


def shown(pieces):
    text = ""
    for piece in pieces:
        text = piece.text if piece.reset else text + piece.text
    return text


@pytest.mark.parametrize("messages", ["Hi", [("user", "Hi")], [{"role": "user", "content": "Hi"}]])
def test_call_returns_the_whole_text(messages, use, provider):
    provider.script(broken(), Reply(TEXT))
    assert use("call", messages) == TEXT
    assert provider.requests[0].json["messages"] == [{"role": "user", "content": "Hi"}]


def test_stream_call_skips_empty_chunks(use, provider):
    provider.script(Reply(["a", "b"], reasoning="hmm"))
    assert use("stream_call", "Hi") == ["a", "b"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("drop", "disconnected"),
        ("truncate", "truncated"),
        ("stall", "idle_timeout"),
        ("error", "server_error"),
    ],
)
@pytest.mark.parametrize("responses_api", [False, True])
def test_stream_call_raises_with_the_partial_text(fault, reason, responses_api, use, provider):
    provider.script(broken(fault))
    with pytest.raises(StreamInterrupted) as caught:
        use("stream_call", "Hi", llm=chat_openai(provider.url, use_responses_api=responses_api))
    assert caught.value.reason == llmtrace.failure(caught.value).reason == reason
    assert caught.value.partial == "".join(use.pieces)
    assert caught.value.partial.split() == ["alpha", "beta"]
    assert "alpha" not in f"{caught.value} {caught.value!r} {llmtrace.failure(caught.value)}"
    assert provider.request_count == 1


def test_a_restart_tells_the_consumer_to_overwrite(use, provider):
    provider.script(broken(), Reply("another answer"))
    pieces = use("stream_with_fallback", "Hi")
    assert [piece.reset for piece in pieces] == [False, False, True, False]
    assert shown(pieces) == "another answer"


@pytest.mark.parametrize("continuation", [TEXT[17:], TEXT[11:], TEXT])
def test_a_continuation_repeats_nothing(continuation, use, provider):
    provider.script(
        Reply(["alpha ", "beta ", "gamma ", "x"], fault="drop", after=3), Reply(continuation)
    )
    pieces = use("stream_with_fallback", "Hi", mode="continue")
    assert "".join(piece.text for piece in pieces) == TEXT
    assert provider.requests[1].json["messages"][1] == {"role": "assistant", "content": TEXT[:17]}


def test_each_model_recovers_once_and_then_comes_the_degraded_answer(use, provider):
    provider.script(broken())
    pieces = use("stream_with_fallback", "Hi", fallbacks=["second"], degraded="Sorry.")
    assert [request.model for request in provider.requests] == ["m", "m", "second", "second"]
    assert pieces[-1] == Piece("Sorry.", reset=True, degraded=True)


def test_a_failure_before_any_output_gets_no_second_retry_loop(use, provider):
    provider.script(Reply(status=503))
    with pytest.raises(StreamInterrupted, match="server_error"):
        use("stream_with_fallback", "Hi", fallbacks=["second"])
    assert [request.model for request in provider.requests] == ["m", "m", "second", "second"]


def test_a_content_filter_always_raises(use, provider):
    provider.script(Reply(TEXT, finish_reason="content_filter"))
    with pytest.raises(StreamInterrupted, match="content_filter"):
        use("stream_with_fallback", "Hi", fallbacks=["second"], degraded="Sorry.")
    assert provider.request_count == 1


def test_it_stays_within_the_budget(use, provider):
    provider.script(Reply("word " * 999, gap=0.02))
    with llmtrace.budget(30, llm_seconds=0.7):
        pieces = use("stream_with_fallback", "Hi", fallbacks=["second"], degraded="Sorry.")
    assert shown(pieces) == "Sorry."
    assert provider.request_count == 1


def test_the_policy_is_the_enclosing_one_or_agent_and_does_not_leak(seen, provider):
    client = ModelClient(chat_openai(provider.url))
    with llmtrace.policy("batch"):
        client.call("Hi")
    provider.script(Reply(gap=0.1))
    stream = client.stream_call("Hi")
    next(stream)
    httpx.post(provider.url + CHAT, json=BODY)
    stream.close()
    assert [span.attributes["llmtrace.policy"] for span in seen.attempts] == [
        "batch",
        "observe",
        "agent",
    ]
    eventually(lambda: provider.active == 0)


def test_a_splice_gives_the_same_text_however_much_is_repeated():
    chance = random.Random(7)
    for _ in range(300):
        words = [f"word{number} " for number in chance.sample(range(999), 30)]
        cut = chance.randrange(1, 30)
        before, rest = "".join(words[:cut]), "".join(words[chance.randint(0, cut) :])
        before = (
            before.rstrip()
            if rest.startswith(tuple(words[:cut])) and chance.random() < 0.5
            else before
        )
        splice, size = Splice(before), chance.randint(1, 20)
        after = "".join(splice.feed(rest[at : at + size]) for at in range(0, len(rest), size))
        assert before + after + splice.flush() == "".join(words)
