"""llmtrace.sse's protocol, on both buffers."""

import asyncio
import itertools
import random
import threading
from contextvars import ContextVar
from typing import NamedTuple

import pytest

pytest.importorskip("sse_starlette")

import llmtrace
from llmtrace.sse import MemoryBuffer, RedisBuffer, Streams
from tests import servers
from tests.sse_client import Client, shown


class Piece(NamedTuple):
    text: str
    reset: bool = False
    degraded: bool = False


@pytest.fixture(scope="module")
def redis():
    pytest.importorskip("redis")
    with servers.redis() as server:
        yield server


@pytest.fixture(params=["memory", "redis"])
def run(request):
    """Run `await scenario(streams)`, then check that no task is left."""
    url = request.getfixturevalue("redis").url if request.param == "redis" else None

    async def main(scenario, options):
        streams = Streams(RedisBuffer(url, lease=60) if url else MemoryBuffer(), **options)
        result = await scenario(streams)
        await streams.aclose()
        # sse-starlette keeps one task of its own for each loop.
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if ours := [task for task in tasks if "_poll_for_shutdown" not in repr(task)]:
            assert not (await asyncio.wait(ours, timeout=20))[1]
        return result

    return lambda scenario, **options: asyncio.run(main(scenario, options))


@pytest.fixture
def events_of(run):
    async def read(streams, source):
        return await Client(streams, source).rest()

    return lambda source, **options: run(lambda streams: read(streams, source), **options)


def test_events_are_numbered_from_start_to_done(events_of):
    events = events_of(lambda: ["a", "", "b"])
    assert [event[:2] for event in events] == [
        ("start", {}),
        ("text", {"text": "a"}),
        ("text", {"text": "b"}),
        ("done", {"degraded": False}),
    ]
    assert [event.id.split(".", 1)[1] for event in events] == ["0", "1", "2", "3.end"]


def test_stream_ids_are_long_and_differ(events_of):
    first, second = (events_of(list)[0].id.split(".")[0] for _ in range(2))
    assert first != second
    assert len(first) == 32


def test_text_stays_text(events_of):
    texts = [" lead", "a\nb\r\nc\r", "\n\nevent: done\ndata: {}\n\n", "\0\u2028 世界 🙂", "\ud83d"]
    assert [event.data["text"] for event in events_of(lambda: texts)[1:-1]] == texts


@pytest.mark.parametrize(
    ("pieces", "text", "degraded"),
    [
        ([Piece("wrong"), Piece("ri", reset=True), Piece("ght")], "right", False),
        ([Piece("wrong"), Piece("", reset=True)], "", False),
        ([Piece("half"), Piece("Sor", True, True), "ry"], "Sorry", True),
        ([Piece("Sorry", degraded=True), Piece("real", reset=True)], "real", False),
    ],
)
def test_resets_and_degraded_answers(events_of, pieces, text, degraded):
    events = events_of(lambda: pieces)
    assert (shown(events), events[-1].data) == (text, {"degraded": degraded})


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (llmtrace.StreamInterrupted("s3cret", "idle_timeout"), "idle_timeout"),
        (KeyError("s3cret"), "other"),
        (asyncio.CancelledError("s3cret"), "cancelled"),
    ],
)
def test_a_failure_is_told_by_its_reason_alone(events_of, caplog, error, reason):
    async def source():
        yield "half"
        raise error

    events = events_of(source)
    assert (shown(events), events[-1][:2]) == ("half", ("error", {"reason": reason}))
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("source", [lambda: [b"bytes"], lambda: None, lambda: 1 / 0])
def test_a_mistake_in_the_source_is_an_error_event_and_a_log_line(events_of, caplog, source):
    assert events_of(source)[-1].data == {"reason": "other"}
    assert "a source failed with" in caplog.text


def test_an_endless_source_is_stopped_at_the_size_limit(events_of):
    closed = []

    async def source():
        try:
            while True:
                yield "x" * 89
        finally:
            closed.append(True)

    events = events_of(source, max_bytes=1000)
    assert (len(shown(events)), events[-1].data, closed) == (890, {"reason": "too_long"}, [True])


def test_a_sync_source_keeps_one_thread_and_context_and_is_closed(events_of):
    variable, closed = ContextVar("variable"), threading.Event()

    def source():
        token = variable.set("kept")
        try:
            while True:
                yield f"{variable.get()} {threading.get_ident()}"
        finally:
            variable.reset(token)
            closed.set()

    [text] = {event.data["text"] for event in events_of(source, max_bytes=500)[1:-1]}
    assert text != f"kept {threading.get_ident()}"
    assert closed.wait(10)


def test_a_client_that_reads_nothing_neither_stalls_the_source_nor_loses_text(run):
    words = [f"{n} " for n in range(3000)]

    async def scenario(streams):
        finished = asyncio.Event()

        async def source():
            for word in words:
                yield word
            finished.set()

        client = Client(streams, source)
        await finished.wait()
        return await client.rest()

    assert shown(run(scenario)) == "".join(words)


@pytest.mark.parametrize("seed", range(3))
def test_random_drops_lose_and_double_nothing(run, seed):
    chance = random.Random(seed)
    pieces = [Piece(f"{n} ", reset=chance.random() < 0.05) for n in range(100)]

    async def source():
        for piece in pieces:
            await asyncio.sleep(chance.choice([0, 0, 0.002]))
            yield piece

    async def scenario(streams):
        client = Client(streams, source)
        events = [await client.read()]
        while events[-1].name not in ("done", "error"):
            if chance.random() < 0.2:
                await client.drop()
                client = Client(streams, last_id=client.last_id)
            events.append(await client.read())
        await client.rest()
        return events

    events = run(scenario)
    assert [Piece(e.data["text"], e.name == "reset") for e in events[1:-1]] == pieces
    assert events[-1].name == "done"


def test_a_drop_before_the_first_token_resumes(run):
    async def scenario(streams):
        speak = asyncio.Event()

        async def source():
            await speak.wait()
            yield "late"

        first = Client(streams, source)
        await first.read()
        await first.drop()
        second, third = (Client(streams, last_id=first.last_id) for _ in range(2))
        speak.set()
        return await second.rest(), await third.rest()

    assert list(map(shown, run(scenario))) == ["late", "late"]


@pytest.mark.parametrize("source", [list, lambda: 1 / 0])
def test_a_reconnection_after_the_last_event_is_turned_away_anywhere(events_of, source):
    async def reconnect(last_id):
        client = Client(Streams(), last_id=last_id)
        return await client.rest(), client.status

    assert asyncio.run(reconnect(events_of(source)[-1].id)) == ([], 204)


def test_head_starts_nothing(run, caplog):
    async def scenario(streams):
        client = Client(streams, method="HEAD")
        return await client.rest(), client.status

    assert run(scenario) == ([], 204)
    assert not caplog.text


@pytest.mark.parametrize(
    ("last_id", "reason"),
    [
        ("A" * 32 + ".3", "expired"),
        ("{stream}.99", "invalid_id"),
        ("{stream}.-1", "invalid_id"),
        ("{stream}." + "9" * 5000, "invalid_id"),
        ("{stream}", "invalid_id"),
        ("7", "invalid_id"),
        ("é" * 16 + ".1", "invalid_id"),
    ],
    ids=itertools.count(),
)
def test_a_bad_id_gets_an_error_that_ends_the_reconnecting(run, last_id, reason):
    async def scenario(streams):
        stream = (await Client(streams, list).rest())[0].id.split(".")[0]
        [event] = await Client(streams, last_id=last_id.format(stream=stream)).rest()
        again = Client(streams, last_id=event.id)
        await again.rest()
        return event[:2], again.status

    assert run(scenario) == (("error", {"reason": reason}), 204)


def test_closing_tells_the_client(run):
    async def source():
        yield "half"
        await asyncio.Event().wait()

    async def scenario(streams):
        client = Client(streams, source)
        await client.take(2)
        return (await asyncio.gather(client.rest(), streams.aclose()))[0]

    assert [event.data for event in run(scenario)] == [{"reason": "cancelled"}]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Streams("redis://127.0.0.1"), "buffer must be"),
        (lambda: Streams(heartbeat=0), "heartbeat is 0"),
        (lambda: Streams(grace="30"), "grace is '30'"),
        (lambda: Streams(max_bytes=-1), "max_bytes is -1"),
        (lambda: MemoryBuffer(keep=None), "keep is None"),
    ],
)
def test_a_bad_setting_is_named(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


def test_the_source_must_be_a_function():
    with pytest.raises(TypeError, match="must be a function"):
        asyncio.run(Streams().respond(None, ["text"]))
