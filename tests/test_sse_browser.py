"""Chromium's own EventSource, through nginx to uvicorn, LangChain and the fake provider."""

import asyncio
import threading
from contextlib import ExitStack

import pytest

from llmtrace.testing import FakeProvider, Reply
from tests import servers
from tests.support import eventually

for package in ("sse_starlette", "fastapi", "langchain_openai"):
    pytest.importorskip(package)

# Starting services that import LangChain takes a minute on a busy machine.
pytestmark = pytest.mark.timeout(400)

CHUNKS = [" leading space", "\nnew\r\nline\r", "\n\ndata: <b>世界</b>", " and the end"]
WHOLE = {"text": "".join(CHUNKS), "endings": [{"degraded": False}]}
PAUSING = Reply(CHUNKS, gap=[0, 5, 0])


@pytest.fixture(scope="module")
def provider():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture(scope="module")
def app(provider):
    with replica(provider) as server:
        yield server


@pytest.fixture
def page(provider):
    provider.requests.clear()
    with servers.chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def network(app):
    """Between the browser and nginx."""
    with servers.nginx(app) as gateway, servers.Relay(gateway) as relay:
        yield relay


@pytest.fixture
def fleet(provider):
    """A gateway, two replicas, and a function that moves traffic from the first to the second."""
    pytest.importorskip("redis")
    with ExitStack() as stack:
        enter = stack.enter_context
        redis = enter(servers.redis())
        first, second = (enter(replica(provider, REDIS_URL=redis.url)) for _ in range(2))
        balancer = enter(servers.Relay(first))
        gateway = enter(servers.nginx(balancer))

        def move():
            balancer.target = second
            balancer.cut()

        yield gateway, first, second, move


def replica(provider, **env):
    return servers.uvicorn("tests.sse_app:app", env={"PROVIDER": provider.url, **env})


def wait_for_the_pause(page):
    page.wait_for_function("expected => text === expected", arg="".join(CHUNKS[:2]))


def outcome(page):
    """What the page has once the browser has stopped reconnecting."""
    page.wait_for_function("source.readyState === EventSource.CLOSED")
    return page.evaluate("({text, endings})")


@pytest.mark.parametrize(("variant", "is_cut"), [("usual", False), ("no-heartbeat", True)])
def test_a_silence_longer_than_the_idle_timeout(app, provider, page, variant, is_cut):
    provider.script(PAUSING)
    with servers.nginx(app, read_timeout=3) as gateway:
        page.goto(f"{gateway.url}/?variant={variant}")
        assert outcome(page) == WHOLE
        assert ("upstream timed out" in gateway.log) == is_cut
    assert (page.evaluate("opens") > 1) == is_cut
    assert len(provider.requests) == 1


def test_a_dropped_connection_resumes(network, provider, page):
    provider.script(PAUSING)
    page.goto(network.url)
    wait_for_the_pause(page)
    network.cut()
    assert outcome(page) == WHOLE
    assert (page.evaluate("opens"), len(provider.requests)) == (2, 1)


def test_two_drops_before_the_first_token_start_no_second_call(network, provider, page):
    speak = threading.Event()

    async def respond(request):
        await asyncio.to_thread(speak.wait, 60)
        return Reply(CHUNKS)

    provider.respond = respond
    page.goto(network.url)
    page.wait_for_function("started")
    network.cut()
    # The second connection has had only heartbeats, which must not wipe its last id.
    page.wait_for_function("opens === 2")
    page.wait_for_timeout(600)
    network.cut()
    page.wait_for_function("opens === 3")
    speak.set()
    assert outcome(page) == WHOLE
    assert len(provider.requests) == 1


def test_a_model_that_breaks_off_is_overwritten(network, provider, page):
    provider.script(Reply("a wrong start", fault="drop", after=2), Reply(CHUNKS))
    page.goto(network.url)
    assert outcome(page) == WHOLE


def test_a_closed_tab_stops_the_model(network, provider, page):
    provider.script(Reply(CHUNKS, fault="stall", after=2))
    page.goto(network.url + "/?variant=short-grace")
    wait_for_the_pause(page)
    page.close()
    eventually(lambda: provider.requests[0].ended == "client_closed", timeout=20)
    assert len(provider.requests) == 1


def test_with_redis_it_resumes_on_another_replica(fleet, provider, page):
    gateway, _, second, move = fleet
    provider.script(PAUSING)
    page.goto(gateway.url)
    wait_for_the_pause(page)
    move()
    assert outcome(page) == WHOLE
    assert '"GET /events HTTP/1.1" 200' in second.log
    assert len(provider.requests) == 1


def test_with_redis_a_dead_replica_is_an_error_and_not_a_short_answer(fleet, provider, page):
    gateway, first, _, move = fleet
    provider.script(Reply(CHUNKS, fault="stall", after=2))
    page.goto(gateway.url)
    wait_for_the_pause(page)
    move()
    first.kill()
    assert outcome(page) == {"text": "".join(CHUNKS[:2]), "endings": [{"reason": "producer_lost"}]}
    assert len(provider.requests) == 1
