"""Heartbeats, grace, expiry and deadlines, on an event loop whose clock skips every wait."""

import asyncio
import functools
import selectors

import pytest

pytest.importorskip("sse_starlette")

import llmtrace
from llmtrace.sse import MemoryBuffer, Streams
from tests.sse_client import Client, shown


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(0)


def on_fake_clock(test):
    def new_loop():
        selector = SkippingSelector()
        loop = asyncio.SelectorEventLoop(selector)
        loop.time = lambda: selector.now
        return loop

    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(test(**arguments))

    return run


class Model:
    """Says a word after each pause, and notes when it was closed."""

    def __init__(self, *pauses, word="w"):
        self.pauses, self.word, self.closed_at = pauses, word, None

    async def __call__(self):
        try:
            for pause in self.pauses:
                await asyncio.sleep(pause)
                yield self.word
        finally:
            self.closed_at = asyncio.get_running_loop().time()


async def started_and_dropped(streams, model):
    client = Client(streams, model)
    await client.read()
    await client.drop()
    return client.last_id


@on_fake_clock
async def test_a_long_silence_has_heartbeats_and_is_not_abandoned():
    client = Client(Streams(), Model(100))
    assert (shown(await client.rest()), client.heartbeats) == ("w", 6)
    assert client.headers[b"x-accel-buffering"] == b"no"


@pytest.mark.parametrize("pauses", [[1000], [0.03] * 5000], ids=["silent", "talking"])
@on_fake_clock
async def test_generation_stops_after_the_grace_period(pauses):
    streams, model = Streams(), Model(*pauses)
    last_id = await started_and_dropped(streams, model)
    await asyncio.sleep(60)
    assert 30 <= model.closed_at <= 33
    events = await Client(streams, last_id=last_id).rest()
    assert events[-1][:2] == ("error", {"reason": "abandoned"})


@on_fake_clock
async def test_a_reconnection_just_within_the_grace_period_keeps_it_going():
    streams = Streams()
    last_id = await started_and_dropped(streams, Model(10, 100))
    await asyncio.sleep(29.9)
    events = await Client(streams, last_id=last_id).rest()
    assert (shown(events), events[-1].name) == ("ww", "done")


@on_fake_clock
async def test_a_connected_client_may_be_slower_than_grace_and_keep():
    client = Client(Streams(), Model(1, 100, 100))
    await client.read()
    await asyncio.sleep(1000)
    events = await client.rest()
    assert (shown(events), events[-1].name) == ("www", "done")


@on_fake_clock
async def test_an_ended_stream_expires():
    streams = Streams()
    last_id = await started_and_dropped(streams, Model(5))
    await asyncio.sleep(124)
    assert shown(await Client(streams, last_id=last_id).rest()) == "w"
    await asyncio.sleep(2)
    assert (await Client(streams, last_id=last_id).rest())[0].data == {"reason": "expired"}


@pytest.mark.parametrize(
    ("enforce", "last"), [(True, {"reason": "budget"}), (False, {"degraded": False})]
)
@on_fake_clock
async def test_the_deadline_outlasts_the_request_and_stops_any_source(enforce, last):
    streams, model = Streams(), Model(500)
    with llmtrace.budget(75, enforce=enforce):
        last_id = await started_and_dropped(streams, model)
    assert (await Client(streams, last_id=last_id).rest())[-1].data == last
    assert (model.closed_at < 78) == enforce


@on_fake_clock
async def test_closing_waits_for_answers_that_end_in_time():
    streams = Streams()
    quick, slow = Client(streams, Model(5)), Client(streams, Model(50))
    await quick.read(), await slow.read()
    await streams.aclose(wait=10)
    assert (await quick.rest())[-1].name == "done"
    assert (await slow.rest())[-1].data == {"reason": "cancelled"}


@on_fake_clock
async def test_a_full_buffer_forgets_the_oldest_ended_stream():
    streams = Streams(MemoryBuffer(max_bytes=250_000))
    ids = [(await Client(streams, Model(0, word="x" * 100_000)).rest())[0].id for _ in range(3)]
    endings = [(await Client(streams, last_id=each).rest())[-1].name for each in ids]
    assert endings == ["error", "done", "done"]


@on_fake_clock
async def test_a_buffer_full_of_running_streams_says_so_and_recovers():
    streams, model = Streams(MemoryBuffer(max_bytes=102_000)), Model(0, 10, 10, word="x" * 100_000)
    running = Client(streams, model)
    await running.take(2)
    refused = Client(streams)
    assert ((await refused.rest())[0].data, refused.status) == ({"reason": "overloaded"}, 503)
    assert [event.data for event in await running.rest()] == [{"reason": "overloaded"}]
    assert shown(await Client(streams, Model(1)).rest()) == "w"
    assert model.closed_at < 11
