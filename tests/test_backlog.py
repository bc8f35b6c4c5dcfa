"""Chunks that look like tokens are read later, in batches. No figure or limit may show it."""

import asyncio
import random
import time
from types import SimpleNamespace

import httpx
import pytest

import llmtrace
from llmtrace.testing import Reply
from tests.clients import BODY, CHAT, both
from tests.wire_samples import DONE, chat_delta

URL = f"http://127.0.0.1{CHAT}"
EMPTY = chat_delta({"content": ""})


def token(text, finish=None):
    return chat_delta({"content": text}, finish)


def client_for(chunks):
    return httpx.Client(
        transport=httpx.MockTransport(lambda _: httpx.Response(200, content=chunks))
    )


@pytest.fixture
def clock(monkeypatch):
    """Whole and dyadic numbers, so that sums are exact."""
    clock = SimpleNamespace(now=float(int(time.monotonic())))
    for module in ("attempt", "bodies", "call", "exchange", "links", "reading"):
        monkeypatch.setattr(f"llmtrace._hooks.{module}.monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize("policy", ["observe", "batch"])
@pytest.mark.parametrize("seed", range(20))
def test_each_chunk_counts_at_the_time_that_it_came(seed, policy, seen, clock):
    chance = random.Random(seed)
    waits, said, consumer = [0.0], [], 0.0

    def chunks():
        for _ in range(chance.randrange(1, 600)):
            wait = chance.choice([0, 1, 2, chance.randrange(400)]) / 1024
            clock.now += wait
            waits[-1] += wait
            if said and chance.random() < seed / 100:
                yield chance.choice([EMPTY, b": keep-alive\n\n"])
                continue
            words = chance.choices(["a", " b", "é", '"', "\n"], k=1 + (chance.random() < 0.02))
            said.extend(words)
            waits.append(0.0)
            yield b"".join(map(token, words))
        raise httpx.ReadError("dropped")

    def consume(response):
        nonlocal consumer
        for _ in response.iter_raw():
            pause = chance.randrange(3) / 1024
            clock.now, consumer = clock.now + pause, consumer + pause

    with (
        llmtrace.policy(policy),
        client_for(chunks()).stream("POST", URL, json=BODY, timeout=None) as response,
        pytest.raises(httpx.ReadError) as caught,
    ):
        consume(response)
    assert llmtrace.failure(caught.value).partial == "".join(said)
    figures = [seen.attempt[f"llmtrace.{name}"] for name in ("first_token", "idle", "consumer")]
    assert figures == [waits[0], max(waits[1:]), consumer]


def test_the_idle_limit_runs_from_the_last_real_output(seen, clock):
    def chunks():
        yield from [token("a")] * 5
        while True:
            clock.now += 0.25
            yield EMPTY

    with llmtrace.policy("agent", idle=5), pytest.raises(httpx.ReadTimeout):
        client_for(chunks()).post(URL, json=BODY, timeout=None)
    assert (seen.outcomes, seen.attempt["llmtrace.idle"]) == (["idle_timeout"], 5)


@pytest.mark.parametrize("name", both("openai"))
def test_silence_after_an_empty_token_is_cut_on_time(name, seen, provider, connect):
    chunks = [token("a"), token("b"), EMPTY, DONE]
    provider.script(Reply(body=chunks, content_type="text/event-stream", gap=[0, 0.9, 30]))
    sdk = connect(name)
    with llmtrace.policy("agent", idle=1.2), pytest.raises(sdk.timeout) as caught:
        sdk.ask()
    assert llmtrace.failure(caught.value).partial == "ab"
    assert seen.attempt["llmtrace.total"] < 1.2 + 0.8


@pytest.mark.parametrize("policy", ["observe", "agent"])
def test_a_finish_reason_beside_the_last_token_is_found(policy, seen, provider):
    chunks = [*[token("a")] * 9, token(".", "stop")]
    provider.script(Reply(body=chunks, content_type="text/event-stream"))
    with llmtrace.policy(policy):
        assert httpx.post(provider.url + CHAT, json=BODY).content == b"".join(chunks)
    assert seen.outcomes == ["ok"]
    assert seen.attempt["gen_ai.response.finish_reasons"] == ("stop",)


def test_a_fault_in_reading_the_backlog_harms_no_call(seen, provider, monkeypatch, internal_errors):
    monkeypatch.setattr("llmtrace._wire.template._unescaped", None)
    with llmtrace.policy("agent"):
        assert httpx.post(provider.url + CHAT, json=BODY).text.endswith("[DONE]\n\n")
    assert seen.outcomes == ["ok"]
    internal_errors.add("reader")


def test_a_consumer_that_never_waits_still_meets_the_deadline(seen, clock):
    async def chunks():
        while True:
            yield token("a")

    async def consume():
        transport = httpx.MockTransport(lambda _: httpx.Response(200, content=chunks()))
        client = httpx.AsyncClient(transport=transport, timeout=None)
        async with client.stream("POST", URL, json=BODY) as response:
            async for _ in response.aiter_raw():
                clock.now += 0.125

    with llmtrace.policy("agent", total=100), pytest.raises(httpx.ReadTimeout):
        asyncio.run(consume())
    assert (seen.outcomes, seen.attempt["llmtrace.total"]) == (["total_timeout"], 100)
