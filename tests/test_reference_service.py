"""The documented agent service and its chat page, in Chromium through nginx."""

import asyncio
from contextlib import ExitStack, aclosing
from types import SimpleNamespace

import httpx
import pytest

from llmtrace.testing import FakeProvider, Reply, ToolCall
from tests import servers
from tests.support import eventually, free_port

for package in ("sse_starlette", "fastapi", "langchain_openai"):
    pytest.importorskip(package)

# Starting services that import LangChain takes a minute on a busy machine.
pytestmark = pytest.mark.timeout(400)

READY = Reply("ready")
TEXT = "Your <b>teapot</b>\n  is out for delivery."


def replica(provider, **env):
    base_urls = dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], provider.url + "/v1")
    env = base_urls | {"OPENAI_API_KEY": "unused", "REDIS_URL": ""} | env
    return servers.uvicorn("agent_service:app", "--app-dir", "docs/examples", env=env)


@pytest.fixture(scope="module")
def service():
    with ExitStack() as stack:
        provider, metrics = stack.enter_context(FakeProvider()), f"127.0.0.1:{free_port()}"
        app = stack.enter_context(replica(provider, LLMTRACE_LISTEN=metrics))
        network = stack.enter_context(servers.Relay(stack.enter_context(servers.nginx(app))))
        yield SimpleNamespace(provider=provider, app=app, network=network, metrics=metrics)


@pytest.fixture
def page(service):
    service.provider.requests.clear()
    with servers.chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.goto(service.network.url)
        yield page


def result(page):
    page.wait_for_selector("button:enabled")
    return page.text_content("#answer"), page.text_content("#state")


def test_it_calls_both_tools_and_reports_the_whole_request(service, page):
    service.provider.script(
        Reply(status=503),
        Reply("", tool_calls=[ToolCall("find_order", {"number": "1001"})]),
        Reply("", tool_calls=[ToolCall("track_parcel", {"parcel": "P-77"})]),
        Reply(TEXT),
    )
    page.click("button")
    assert result(page) == (TEXT, "Done")
    messages = service.provider.requests[-1].json["messages"]
    assert [message["content"] for message in messages if message["role"] == "tool"] == [
        "a blue teapot, sent as parcel P-77",
        "out for delivery",
    ]
    expected = ['tool="find_order"', 'tool="track_parcel"', 'by="llmtrace"', 'budget="POST /chat"']
    url = f"http://{service.metrics}/metrics"
    eventually(lambda: all(map(httpx.get(url).text.__contains__, expected)))
    assert "order 1001" not in service.app.log


def test_a_dropped_connection_resumes(service, page):
    service.provider.script(READY, Reply(["Your teapot", " is near."], gap=4))
    page.click("button")
    page.wait_for_selector("#answer:has-text('Your teapot')")
    service.network.cut()
    assert result(page) == ("Your teapot is near.", "Done")
    assert [request.ended for request in service.provider.requests] == ["complete"] * 2


def test_a_failed_tool_is_told_to_the_model(service, page):
    service.provider.script(Reply("", tool_calls=[ToolCall("find_order", {})]), READY, Reply(TEXT))
    page.click("button")
    assert result(page) == (TEXT, "Done")
    assert "The tool failed" in service.provider.requests[-1].json["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("replies", "shown", "state"),
    [
        ([READY, Reply(fault="truncate", after=2), Reply(TEXT)], TEXT, "Done"),
        (
            [READY, Reply(fault="drop", after=2)],
            "Sorry, I cannot answer right now. Please try again in a minute.",
            "The model is unavailable",
        ),
        (
            [READY, Reply("Half", finish_reason="content_filter")],
            "Half",
            "Incomplete: content_filter",
        ),
        ([Reply(status=401)], "", "Incomplete: client_error"),
    ],
    ids=["recovered", "degraded", "filtered", "refused"],
)
def test_half_an_answer_is_never_shown_as_done(service, page, replies, shown, state):
    service.provider.script(*replies)
    page.click("button")
    assert result(page) == (shown, state)


def test_with_redis_a_replica_finishes_its_answers_before_it_exits():
    pytest.importorskip("redis")
    from llmtrace.sse import RedisBuffer, Streams
    from tests.sse_client import Client, shown

    async def resume(url, last_id):
        async with aclosing(Streams(RedisBuffer(url))) as streams:
            return await Client(streams, last_id=last_id).rest()

    with (
        FakeProvider(READY, Reply(TEXT, first_token=4)) as provider,
        servers.redis() as redis,
        replica(provider, REDIS_URL=redis.url) as app,
    ):
        with httpx.stream("POST", app.url + "/chat", json={"question": "?"}, timeout=60) as reply:
            last_id = next(line[4:] for line in reply.iter_lines() if line.startswith("id: "))
        app.process.terminate()
        app.process.wait(60)
        events = asyncio.run(resume(redis.url, last_id))
    assert (shown(events), events[-1].name) == (TEXT, "done")
