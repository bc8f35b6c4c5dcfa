"""A thousand streams at once, a fifth of them cut, checked against the provider's own record."""

import asyncio
import logging
import resource
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from random import Random

import pytest

import llmtrace
from llmtrace.testing import Reply
from tests.clients import chat_openai

pytest.importorskip("langchain_openai")
httpx2 = pytest.importorskip("httpx2")
ModelClient = pytest.importorskip("llmtrace.langchain").ModelClient

STREAMS, CUT, LEAVING = 1000, 200, 60
WORDS = 6
INPUT_TOKENS = 7
REASONS = {
    "drop": "disconnected",
    "truncate": "truncated",
    "error": "server_error",
    "stall": "idle_timeout",
}
EXITS = {"close": "abandoned", "break": "abandoned", "cancel": "cancelled"}

# Only a model that always stalls has a limit that can run out, so a slow machine cuts nothing.
# The breaker is kept closed, so that each stream's fate follows from its own requests.
POLICY = {
    **dict.fromkeys(["connect", "first_token", "idle", "total"], 600),
    "breaker_min_calls": 100_000,
    "max_wait": 0.05,
    "models": {"stalling": {"idle": 0.2}},
}


@dataclass
class Stream:
    number: int
    mode: str
    fault: str | None = None
    # Whether the provider cuts only its first request, or all of them.
    doomed: bool = False
    exit: str | None = None
    # The provider's record: each request, the outcome that it was given, and its chunks.
    served: list = field(default_factory=list)
    # The consumer's.
    text: str = ""
    error: llmtrace.StreamInterrupted | None = None

    @property
    def words(self):
        return [f"stream{self.number}word{index} " for index in range(WORDS)]


def plan(random):
    modes = ["restart", "continue", "no recovery"]
    streams = [Stream(number, random.choice(modes)) for number in range(STREAMS)]
    chosen = random.sample(streams, CUT + LEAVING)
    for stream in chosen[:CUT]:
        stream.fault, stream.doomed = random.choice(list(REASONS)), random.random() < 0.25
    for stream in chosen[CUT:]:
        stream.exit = random.choice(list(EXITS))
    return streams


class Saboteur:
    def __init__(self, streams):
        self._streams = streams
        self._all_open = asyncio.Barrier(len(streams))

    async def respond(self, request):
        question, *continuation = (message["content"] for message in request.json["messages"])
        stream = self._streams[int(question)]
        if not stream.served:
            await self._all_open.wait()
        # Asked to go on, it repeats the last two words, as models do.
        words = stream.words[max(len(continuation[0].split()) - 2, 0) if continuation else 0 :]
        random = Random(f"{stream.number}/{len(stream.served)}")
        fault, after, outcome = None, 0, "ok"
        if stream.exit:
            fault, after, outcome = "stall", 1, EXITS[stream.exit]
        elif request.model == "stalling":
            fault, after, outcome = "stall", random.randrange(1, len(words)), "idle_timeout"
        elif stream.fault and (stream.doomed or not stream.served):
            fault = "drop" if stream.fault == "stall" else stream.fault
            after, outcome = random.randrange(len(words)), REASONS[fault]
        stream.served.append((request, outcome, words))
        timing = {"gap": random.uniform(0, 0.02), "keep_alive": 1}
        return Reply(words, fault=fault, after=after, input_tokens=INPUT_TOKENS, **timing)


async def consume(client, stream):
    question = str(stream.number)
    if stream.exit == "close":
        async with aclosing(client.astream_call(question)) as texts:
            stream.text = await anext(texts)
    elif stream.exit or stream.mode == "no recovery":
        async for text in client.astream_call(question):
            stream.text += text
            if stream.exit == "break":
                break
            if stream.exit == "cancel":
                asyncio.get_running_loop().call_later(0.01, asyncio.current_task().cancel)
    else:
        async for piece in client.astream_with_fallback(question, stream.mode):
            stream.text = piece.text if piece.reset else stream.text + piece.text
            assert "".join(stream.words).startswith(stream.text)


async def unleash(streams, provider):
    # With no idle connections kept, any that stays open has been leaked.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(limits=limits) as http:
        options = {"http_async_client": http, "stream_usage": True, "stream_chunk_timeout": None}
        llm = chat_openai(provider.url, **options)
        usual, stalling, spare = (llm.bind(model=name) for name in ("usual", "stalling", "spare"))
        clients = {False: ModelClient(usual, [spare]), True: ModelClient(stalling, [spare])}

        async def run(stream):
            try:
                await consume(clients[stream.fault == "stall"], stream)
            except llmtrace.StreamInterrupted as error:
                stream.error = error

        tasks = [asyncio.create_task(run(stream)) for stream in streams]
        await asyncio.wait(tasks)
        for stream, task in zip(streams, tasks, strict=True):
            assert task.cancelled() if stream.exit == "cancel" else task.result() is None

        # Checked before the client and the loop close, which would sweep up a leak.
        for _ in range(3000):
            if (left := (provider.open_connections, len(asyncio.all_tasks()) - 1)) == (0, 0):
                break
            await asyncio.sleep(0.01)
        assert left == (0, 0)


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * STREAMS), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("many_files")
def test_a_thousand_streams_with_a_fifth_cut(provider, seen, caplog):
    llmtrace.instrument(policies={"agent": POLICY})
    streams = plan(Random(7))
    provider.respond = Saboteur(streams).respond

    asyncio.run(unleash(streams, provider))

    for stream in streams:
        check_ending(stream)
    endings = Counter(stream.error.reason if stream.error else "ok" for stream in streams)
    assert endings.keys() == {"ok", *REASONS.values()}
    check_tally([each for stream in streams for each in stream.served], provider, seen)
    assert seen.started == len(seen.spans) == len({span.context.span_id for span in seen.spans})
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def check_ending(stream):
    whole, (_, last_outcome, _) = "".join(stream.words), stream.served[-1]
    if stream.exit:
        assert (stream.text, stream.error, len(stream.served)) == (stream.words[0], None, 1)
    elif last_outcome == "ok":
        assert (stream.text, stream.error) == (whole, None)
    else:
        assert stream.doomed or stream.mode == "no recovery"
        assert (stream.error.reason, stream.error.partial) == (last_outcome, stream.text)
        assert whole.startswith(stream.text)
    assert [outcome for _, outcome, _ in stream.served[:-1]].count("ok") == 0


def check_tally(served, provider, seen):
    assert len(served) == provider.request_count == seen.count("attempts_total")
    tally = Counter((request.model, outcome) for request, outcome, _ in served)
    for (model, outcome), count in tally.items():
        assert seen.count("attempts_total", model=model, outcome=outcome) == count, (model, outcome)
    assert Counter(seen.outcomes) == Counter(outcome for _, outcome, _ in served)
    assert seen.count("calls_total") + seen.count("retries_total") == len(served)
    assert seen.count("duration_seconds_count") == len(served)
    assert seen.count("in_flight") == provider.active == 0

    complete = [words for request, _, words in served if request.ended == "complete"]
    assert seen.count("calls_total", outcome="ok") == len(complete)
    assert seen.count("tokens_total", type="input") == INPUT_TOKENS * len(complete)
    assert seen.count("tokens_total", type="output") == sum(map(len, complete))
