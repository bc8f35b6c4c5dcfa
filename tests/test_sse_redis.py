"""Several replicas on one real Redis, and a Redis that comes and goes."""

import asyncio
from contextlib import aclosing

import pytest

pytest.importorskip("sse_starlette")
Redis = pytest.importorskip("redis").Redis

from llmtrace.sse import RedisBuffer, Streams  # noqa: E402
from llmtrace.sse._buffer import Event  # noqa: E402
from tests import servers  # noqa: E402
from tests.sse_client import Client, shown  # noqa: E402


@pytest.fixture
def redis():
    with servers.redis() as server, Redis(port=server.port, host="127.0.0.1") as server.client:
        yield server


class Model:
    """Says "one", and " two" when told to go on."""

    def __init__(self):
        self.go_on, self.closed = asyncio.Event(), asyncio.Event()

    async def __call__(self):
        try:
            yield "one"
            await self.go_on.wait()
            yield " two"
        finally:
            self.closed.set()


def replica(server, grace=30, **options):
    return aclosing(Streams(RedisBuffer(server.url, **{"lease": 60} | options), grace=grace))


def test_a_client_on_another_replica_keeps_generation_going_until_it_leaves(redis):
    async def scenario():
        async with replica(redis, grace=2) as one, replica(redis, grace=2) as other:
            model = Model()
            client = Client(one, model)
            await client.take(2)
            moved = Client(other, last_id=client.last_id)
            await client.drop()
            await asyncio.sleep(3.5)
            assert not model.closed.is_set()
            await moved.drop()
            await model.closed.wait()
            return await Client(other, last_id=client.last_id).rest()

    assert [event.data for event in asyncio.run(scenario())] == [{"reason": "abandoned"}]


def test_an_outage_of_redis_loses_nothing_and_stalls_no_model(redis):
    async def scenario(network):
        async with replica(network) as streams:
            model = Model()
            client = Client(streams, model)
            events = await client.take(2)
            network.target = None
            network.cut()
            assert await client.rest() == []
            model.go_on.set()
            await model.closed.wait()
            refused = Client(streams)
            assert (await refused.rest())[0].data == {"reason": "unavailable"}
            assert refused.status == 503
            network.target = redis
            return events + await Client(streams, last_id=client.last_id).rest()

    with servers.Relay(redis) as network:
        events = asyncio.run(scenario(network))
    assert (shown(events), events[-1].name) == ("one two", "done")


def test_generation_stops_when_redis_stays_away(redis):
    async def scenario():
        async with replica(redis, grace=2) as streams:
            model = Model()
            client = Client(streams, model)
            await client.take(2)
            redis.kill()
            await model.closed.wait()
            return await client.rest()

    assert asyncio.run(scenario()) == []


@pytest.mark.parametrize(("key", "reason"), [("lease", "producer_lost"), ("events", "expired")])
def test_a_producer_that_lost_a_key_writes_no_more(redis, key, reason):
    async def scenario():
        async with replica(redis) as streams:
            model = Model()
            client = Client(streams, model)
            await client.take(2)
            redis.client.delete(*redis.client.keys(f"*:{key}"))
            model.go_on.set()
            return await client.rest()

    assert [event.data for event in asyncio.run(scenario())] == [{"reason": reason}]


def test_a_write_repeated_after_a_lost_reply_doubles_nothing(redis):
    events = [Event.of("text", text=text) for text in "abc"]

    async def scenario():
        async with aclosing(RedisBuffer(redis.url)) as buffer:
            for start, end in [(0, 1), (0, 1), (1, 2), (1, 3), (1, 2)]:
                await buffer.write("stream", start, events[start:end])
            return await anext(buffer.follow("stream", 0))

    assert asyncio.run(scenario()) == events


@pytest.mark.parametrize("protocol", [2, 3])
def test_every_key_has_the_prefix_and_expires(redis, protocol):
    async def scenario():
        async with replica(redis, prefix="app:", keep=100, protocol=protocol) as streams:
            return await Client(streams, lambda: ["a"]).rest()

    assert shown(asyncio.run(scenario())) == "a"
    *leases, events = sorted(map(redis.client.ttl, redis.client.keys("app:*")))
    assert 0 < min(leases) <= max(leases) <= 60 < events <= 160
    assert redis.client.dbsize() == len(leases) + 1


def test_many_clients_share_one_connection_and_may_leave_at_any_point(redis):
    async def scenario():
        async with replica(redis) as streams:
            model = Model()
            client = Client(streams, model)
            await client.take(2)
            staying = [Client(streams, last_id=client.last_id) for _ in range(200)]
            answers = asyncio.gather(*(each.rest() for each in [client, *staying]))
            for steps in range(40):
                leaving = Client(streams, last_id=client.last_id)
                reading = asyncio.create_task(leaving.read())
                for _ in range(steps):
                    await asyncio.sleep(0)
                reading.cancel()
                await leaving.drop()
            model.go_on.set()
            assert {shown(events) for events in await answers} == {" two"}
            # The buffer's, and this test's own.
            assert len(redis.client.client_list()) == 2

    asyncio.run(scenario())
