"""One deadline for a request. How exactly it lands is measured in benchmarks/deadlines.py."""

import asyncio
import contextvars
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from opentelemetry import baggage, context

import llmtrace
from llmtrace.testing import Reply
from tests.clients import BODY, CHAT, both
from tests.support import eventually

STALL = Reply("one two", fault="stall", keep_alive=0.05)


@pytest.mark.parametrize("name", both("openai", "anthropic", "gemini", "ollama", "ChatOpenAI"))
@pytest.mark.parametrize(
    ("reply", "stream"),
    [(STALL, True), (STALL, False), (Reply(headers_delay=30), True)],
    ids=["stream", "whole", "silent"],
)
def test_a_hanging_call_is_warned_of_and_then_cut(name, reply, stream, seen, provider, connect):
    sdk, warnings = connect(name), []
    sdk.ask(stream)
    provider.script(reply)

    def note(budget):
        warnings.append((provider.active, budget.in_progress))

    with (
        llmtrace.budget(1, name="job", on_warning=note) as budget,
        pytest.raises(sdk.timeout) as caught,
    ):
        sdk.ask(stream)

    assert llmtrace.failure(caught.value).reason == "budget"
    assert (budget.remaining, budget.warned) == (0, True)
    assert warnings == [(1, ["model m"])]
    assert provider.request_count == 2
    assert seen.outcomes == ["ok", "budget"]
    assert seen.count("budget_warnings_total", budget="job") == 1
    assert seen.count("budgets_total", budget="job", outcome="exceeded") == 1
    assert seen.count("calls_total", outcome="budget") == 1
    (event,) = seen.events("llmtrace.budget.warning")
    assert event["llmtrace.budget.used"] >= 0.7
    assert "in_progress='model m'" in eventually(lambda: seen.logs("budget warning"))[0]


def test_an_async_block_is_cancelled_at_its_deadline(seen):
    async def main():
        async with llmtrace.budget(0.05):
            await asyncio.sleep(30)

    with pytest.raises(TimeoutError) as caught:
        asyncio.run(main())
    assert isinstance(caught.value, llmtrace.BudgetExceeded)
    assert llmtrace.failure(caught.value).reason == "budget"
    assert seen.count("budgets_total", outcome="exceeded") == 1


def test_a_call_cut_in_an_async_block_leaves_it_as_budget_exceeded(seen, provider, connect):
    sdk = connect("openai-async")
    sdk.ask()
    provider.script(Reply("one two", fault="stall", after=1))

    with pytest.raises(llmtrace.BudgetExceeded):
        sdk.run(llmtrace.budget(0.5)(sdk.aask)())
    assert seen.outcomes == ["ok", "budget"]
    eventually(lambda: provider.active == 0)


def test_the_sdks_error_keeps_its_type_on_the_way_out_of_an_async_block(
    seen, provider, connect, monkeypatch
):
    monkeypatch.setattr(llmtrace.budget, "grace", 10)
    sdk = connect("openai-async")
    sdk.ask()
    provider.script(Reply("one two", fault="stall", after=1))
    with pytest.raises(sdk.timeout) as caught:
        sdk.run(llmtrace.budget(0.5)(sdk.aask)())
    assert isinstance(caught.value, llmtrace.BudgetExceeded)
    assert llmtrace.failure(caught.value).partial.strip() == "one"
    assert caught.value.request.url.path == CHAT


@pytest.mark.parametrize("name", both("openai", "anthropic"))
def test_the_sdks_retries_go_on_only_while_they_fit(name, seen, provider, connect):
    sdk = connect(name)
    provider.script(Reply(status=429, retry_after=0.01), Reply(status=429, retry_after=60))
    with llmtrace.budget(30) as budget, pytest.raises(sdk.base_error) as caught:
        sdk.ask()
    assert caught.value.status_code == 429
    assert provider.request_count == 2
    assert budget.remaining > 20
    assert seen.count("calls_total", outcome="rate_limited", retried="true") == 1


@pytest.mark.parametrize("name", both("openai", "anthropic", "gemini", "ollama", "ChatOpenAI"))
def test_with_no_time_left_nothing_is_sent(name, seen, provider, connect):
    sdk = connect(name)
    with llmtrace.budget(0), pytest.raises(llmtrace.Refused) as caught:
        sdk.ask()
    assert isinstance(caught.value, sdk.base_error)
    assert llmtrace.failure(caught.value).reason == "budget"
    assert provider.request_count == seen.count("attempts_total") == 0
    assert seen.count("calls_total", outcome="budget") == 1


def test_a_call_that_is_known_to_take_longer_is_refused(seen, provider):
    provider.script(Reply(first_token=1))
    with httpx.Client() as client, ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda _: client.post(provider.url + CHAT, json=BODY), range(20)))
        with llmtrace.budget(0.4), pytest.raises(llmtrace.Refused):
            client.post(provider.url + CHAT, json=BODY)
        with llmtrace.budget(20):
            assert client.post(provider.url + CHAT, json=BODY).is_success


def test_any_http_call_is_capped(seen, provider, connect):
    client, sdk = httpx.Client(), connect("openai").client
    client.get(provider.url), sdk.models.list()
    provider.script(STALL)
    for call, error in (
        (lambda: client.get(provider.url), httpx.ReadTimeout),
        (sdk.models.list, Exception),
    ):
        with llmtrace.budget(0.5), pytest.raises(error) as caught:
            call()
        assert llmtrace.failure(caught.value).reason == "budget"
    assert provider.request_count == 4
    with llmtrace.budget(0), pytest.raises(httpx.TimeoutException):
        client.get(provider.url)


def test_an_upload_that_nobody_reads_is_capped(seen):
    client, upload = httpx.Client(timeout=None), bytes(30_000_000)
    with (
        socket.create_server(("127.0.0.1", 0)) as deaf,
        llmtrace.budget(1),
        pytest.raises(httpx.WriteTimeout) as caught,
    ):
        client.post(f"http://127.0.0.1:{deaf.getsockname()[1]}", content=upload)
    assert llmtrace.failure(caught.value).reason == "budget"


def test_a_limit_does_not_stay_with_the_connection(seen, provider):
    provider.script(Reply(), Reply(first_token=0.8))
    with httpx.Client() as client:
        with llmtrace.budget(0.5):
            first = client.post(provider.url + CHAT, json=BODY)
        second = client.post(provider.url + CHAT, json=BODY)
    assert (first.status_code, second.status_code) == (200, 200)
    assert seen.outcomes == ["ok", "ok"]
    assert seen.count("connect_seconds_count") == 1


def test_an_inner_budget_never_outlives_the_outer(seen):
    with llmtrace.budget(5) as outer:
        with llmtrace.budget(60, name="inner") as inner:
            assert llmtrace.current_budget() is inner
            assert inner.remaining <= 5
            assert inner.allows(1)
            assert not inner.allows(6)
        assert llmtrace.current_budget() is outer
    assert llmtrace.current_budget() is None
    assert seen.ancestors(seen.span("inner")) == ["request"]


def test_parallel_calls_are_charged_to_a_share_once(seen, provider):
    provider.script(Reply(first_token=0.6))
    with httpx.Client() as client, llmtrace.budget(30, llm_seconds=2, tool_seconds=0.3) as budget:
        post = llmtrace.carry(lambda _=None: client.post(provider.url + CHAT, json=BODY))
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(post, range(6)))
        assert 0.6 <= budget.spent["model m"] < 2
        provider.script(STALL)
        with pytest.raises(httpx.ReadTimeout):
            post()
        with pytest.raises(llmtrace.Refused):
            post()
        with pytest.raises(httpx.ReadTimeout):
            client.get(provider.url)
        assert budget.remaining > 20


def test_a_budget_ends_with_its_block_but_its_open_stream_keeps_its_limits(seen, provider, connect):
    sdk = connect("openai")
    sdk.ask()
    provider.script(STALL, Reply("late"))
    with llmtrace.budget(0.5):
        stream, later = sdk.call(True, "m"), llmtrace.carry(sdk.ask)
    with pytest.raises(sdk.timeout):
        list(stream)
    assert later() == "late"


def test_without_enforcement_it_only_warns(seen, provider, connect):
    provider.script(Reply("late", first_token=0.4))
    sdk = connect("openai-async")

    async def main():
        async with llmtrace.budget(0.1, enforce=False) as budget:
            return await sdk.aask(), budget.warned

    assert sdk.run(main()) == ("late", True)


def test_callbacks_run_in_the_callers_context_and_delay_no_other(seen):
    user, heard, release = contextvars.ContextVar("user"), [], threading.Event()

    async def asynchronous(budget):
        await asyncio.sleep(0)
        heard.append((user.get(), threading.current_thread() is threading.main_thread()))

    callbacks = [lambda _: release.wait(60)] * 3 + [lambda _: 1 / 0, asynchronous]
    callbacks.append(lambda budget: heard.append((user.get(), llmtrace.current_budget() is budget)))

    async def request(number, callback):
        user.set(number)
        async with llmtrace.budget(30, warn_at=0.001 * (number + 1), on_warning=callback):
            while len(heard) < 2:
                await asyncio.sleep(0.01)

    async def main():
        await asyncio.gather(*(request(*pair) for pair in enumerate(callbacks)))

    asyncio.run(main())
    release.set()
    assert sorted(heard) == [(4, True), (5, True)]
    assert len(eventually(lambda: seen.logs("on_warning raised ZeroDivisionError"))) == 1


def test_an_async_callback_works_without_a_loop(seen):
    heard = threading.Event()

    async def callback(budget):
        heard.set()

    with llmtrace.budget(30, warn_at=0.001, on_warning=callback):
        assert heard.wait(10)


def test_time_in_no_step_cannot_hide(seen):
    @llmtrace.stage("load history")
    def load():
        time.sleep(0.2)

    with llmtrace.budget(30) as budget:
        load()
        time.sleep(0.6)
    assert list(budget.spent) == ["unaccounted", "stage load history"]
    assert seen.span("request").attributes["llmtrace.budget.unaccounted"] >= 0.6
    assert seen.count("stage_seconds_sum", stage="load history", kind="stage") >= 0.2
    whole = seen.count("budget_used_ratio_sum") * 30
    parts = seen.count("unaccounted_seconds_sum") + seen.count("stage_seconds_sum")
    assert parts == pytest.approx(whole, abs=0.01)


@pytest.mark.parametrize(("after", "waiting_for"), [(0, "first token"), (1, "next token")])
def test_a_call_outside_any_budget_warns_but_is_not_cut(
    after, waiting_for, seen, provider, connect
):
    provider.script(
        Reply("one two", first_token=1.3 * (1 - after), gap=1.3 * after, keep_alive=0.05)
    )
    assert connect("openai", timeout=1).ask() == "one two"
    assert seen.count("budget_warnings_total", budget="call") == 1
    assert f"waiting for {waiting_for}" in seen.logs("budget warning")[0]


def test_a_long_healthy_stream_does_not_warn(seen, provider, connect):
    provider.script(Reply("word " * 40, gap=0.04))
    connect("openai", timeout=1).ask()
    assert seen.count("budget_warnings_total") == 0


def test_log_records_carry_the_trace_and_leave_extra_alone(seen, caplog):
    with llmtrace.stage("work"):
        logging.getLogger("app").warning("inside")
        logging.getLogger("app").warning("own", extra={"trace_id": "mine", "request_id": "r"})
    logging.getLogger("app").warning("outside")
    inside, own, outside = caplog.records
    assert inside.trace_id == inside.request_id == f"{seen.span('work').context.trace_id:032x}"
    assert (own.trace_id, own.request_id, outside.trace_id) == ("mine", "r", "")


def test_baggage_and_the_time_left_go_only_to_listed_hosts(seen, provider):
    llmtrace.instrument(propagate_to=["localhost"])
    provider.script(Reply(status=302, headers={"location": provider.url + "/elsewhere"}), Reply())
    token = context.attach(baggage.set_baggage("tenant", "7"))
    with llmtrace.budget(20):
        httpx.get(provider.url.replace("127.0.0.1", "localhost"), follow_redirects=True)
    context.detach(token)
    listed, other = (request.headers for request in provider.requests)
    assert listed["baggage"] == "tenant=7"
    assert 10_000 < int(listed["x-request-timeout-ms"]) <= 20_000
    assert other.keys() & {"baggage", "x-request-timeout-ms", "traceparent"} == {"traceparent"}


def test_one_decorator_serves_concurrent_calls(seen):
    @llmtrace.budget(30)
    async def work(seconds):
        mine = llmtrace.current_budget()
        await asyncio.sleep(seconds)
        return mine if llmtrace.current_budget() is mine else None

    async def main():
        return await asyncio.gather(work(0.03), work(0.01), work(0.02))

    assert len(set(asyncio.run(main())) - {None}) == 3
    assert seen.count("budgets_total", outcome="ok") == 3


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"seconds": "30"}, "seconds is '30'"),
        ({"seconds": float("nan")}, "seconds is nan"),
        ({"seconds": -1}, "seconds is -1"),
        ({"seconds": 5, "warn_at": 70}, "warn_at is 70.*such as 0.7"),
        ({"seconds": 5, "llm_seconds": -1}, "llm_seconds is -1"),
        ({"seconds": 5, "on_warning": "yes"}, "on_warning is not callable"),
    ],
)
def test_a_bad_argument_is_named(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        llmtrace.budget(**arguments)
