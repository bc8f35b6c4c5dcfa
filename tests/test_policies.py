"""Under a policy: the error that the caller gets, its reason, and the requests that were made."""

import asyncio
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

import llmtrace
from llmtrace.testing import Reply
from tests.clients import BODY, CHAT, both
from tests.support import eventually, free_port

TEXT = "one two three four"
SDKS = both("openai", "anthropic", "gemini", "ChatOpenAI")
QUICK = {"first_token": 0.5, "idle": 0.5, "max_wait": 0.05}


def stall(after=0):
    return Reply(TEXT, fault="stall", after=after, keep_alive=0.05)


# reply, streamed, the SDK's error, reason, requests, words received
FAULTS = {
    "keep-alives": (stall(), True, "timeout", "first_token_timeout", 2, 0),
    "no headers": (Reply(headers_delay=30), True, "timeout", "first_token_timeout", 2, 0),
    "stall": (stall(2), True, "timeout", "idle_timeout", 1, 2),
    "endless": (Reply("word " * 999, gap=0.02), True, "timeout", "total_timeout", 1, None),
    "blank lines": (stall(), False, "timeout", "total_timeout", 1, 0),
    "429": (Reply(status=429), True, "base_error", "rate_limited", 2, 0),
    "long retry-after": (
        Reply(status=429, retry_after=9),
        True,
        "base_error",
        "rate_limited",
        1,
        0,
    ),
    "500": (Reply(status=500), False, "base_error", "server_error", 2, 0),
    "408": (Reply(status=408), True, "base_error", "client_error", 2, 0),
    "409": (Reply(status=409), True, "base_error", "client_error", 1, 0),
    "400": (Reply(status=400), False, "base_error", "client_error", 1, 0),
    "early error event": (Reply(fault="error"), True, "base_error", "server_error", 2, 0),
    "late error event": (
        Reply(TEXT, fault="error", after=2, gap=0.02),
        True,
        "base_error",
        "server_error",
        1,
        2,
    ),
    "reset": (Reply(fault="reset"), True, "connection_error", "disconnected", 2, 0),
    "early drop": (Reply(fault="drop"), True, "connection_error", "disconnected", 2, 0),
    "late drop": (
        Reply(TEXT, fault="drop", after=2),
        True,
        "connection_error",
        "disconnected",
        1,
        2,
    ),
    "half a body": (Reply(fault="drop", after=1), False, "connection_error", "disconnected", 2, 0),
    "truncated": (
        Reply(TEXT, fault="truncate", after=2),
        True,
        "connection_error",
        "truncated",
        1,
        2,
    ),
    "empty stream": (Reply(fault="truncate"), True, "connection_error", "truncated", 2, 0),
    "empty 200": (Reply(fault="truncate"), False, "connection_error", "truncated", 2, 0),
}


@pytest.mark.parametrize("name", SDKS)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault(name, fault, seen, provider, connect):
    reply, stream, error, reason, requests, words = FAULTS[fault]
    provider.script(reply)
    retrying = {"retry_options": {"initial_delay": 0.01}} if "gemini" in name else {}
    sdk = connect(name, **retrying)
    total = 1 if reason == "total_timeout" else 20

    with (
        llmtrace.policy("agent", **QUICK, total=total),
        pytest.raises(getattr(sdk, error)) as caught,
    ):
        sdk.ask(stream)

    found = llmtrace.failure(caught.value)
    assert found.reason == reason
    assert found.retryable == (fault not in ("400", "409"))
    assert found.partial.split() == TEXT.split()[:words] if words is not None else found.partial
    assert provider.request_count == requests
    assert seen.outcomes == [reason] * requests
    assert (
        seen.count("calls_total") == seen.count("calls_total", outcome=reason, enforced="true") == 1
    )
    eventually(lambda: provider.active == 0)


@pytest.mark.parametrize("name", SDKS)
@pytest.mark.parametrize("reason", ["connect_error", "connect_timeout"])
def test_a_connection_that_cannot_be_made(name, reason, seen, connect):
    # A listener that never answers the TLS handshake.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if reason == "connect_timeout" else free_port()
        sdk = connect(name, url=f"https://127.0.0.1:{port}")
        error = sdk.timeout if reason == "connect_timeout" else sdk.connection_error
        with llmtrace.policy("agent", connect=0.2, max_wait=0.05), pytest.raises(error) as caught:
            sdk.ask()
    assert llmtrace.failure(caught.value).reason == reason
    assert seen.outcomes == [reason] * 2


@pytest.mark.parametrize("name", SDKS)
def test_a_content_filter_is_passed_on_and_not_retried(name, seen, provider, connect):
    provider.script(Reply("", finish_reason="content_filter"))
    with llmtrace.policy("agent"), suppress(Exception):
        connect(name).ask()
    assert seen.outcomes == ["content_filter"]
    assert provider.request_count == 1


@pytest.mark.parametrize("name", [*SDKS, *both("ollama", "responses", "bedrock", "interactions")])
@pytest.mark.parametrize("fault", ["keep-alives", "500", "early error event", "early drop"])
def test_a_retry_is_unseen_by_the_caller(name, fault, seen, provider, connect):
    reply, stream, _, reason, *_ = FAULTS[fault]
    provider.script(reply, Reply(TEXT))
    sdk = connect(name)
    with llmtrace.policy("agent", **QUICK):
        assert sdk.ask(stream) == TEXT
    assert seen.outcomes == [reason, "ok"]
    assert seen.attempts[1].parent.span_id == seen.attempts[0].context.span_id
    assert seen.count("retries_total", by="llmtrace", reason=reason) == 1
    assert seen.count("calls_total") == seen.count("calls_total", outcome="ok", retried="true") == 1
    assert len(seen.logs(f"attempt=2 reason={reason} by=llmtrace")) == 1


@pytest.mark.parametrize("name", both("interactions"))
def test_a_loop_that_cannot_be_stopped_sends_nothing_more(name, seen, provider, connect):
    provider.script(Reply(status=503))
    with llmtrace.policy("agent", **QUICK), pytest.raises(Exception, match="503"):
        connect(name).ask()
    assert provider.request_count == 2
    assert seen.count("calls_total") == 1


@pytest.mark.parametrize("name", both("openai", "anthropic"))
@pytest.mark.parametrize("fault", ["stall", "drop"])
def test_trouble_after_the_finish_reason_is_ok(name, fault, seen, provider, connect):
    provider.script(Reply(TEXT, fault=fault, after="finish"))
    with llmtrace.policy("agent", **QUICK):
        assert connect(name).ask() == TEXT
    assert seen.outcomes == ["ok"]


@pytest.mark.parametrize("name", both("openai"))
def test_a_slow_consumer_uses_up_no_idle_time(name, seen, provider, connect):
    provider.script(Reply("one two", gap=0.9))
    with llmtrace.policy("agent", idle=0.5):
        assert connect(name).ask(each=lambda text: "one" in text and time.sleep(0.8)) == "one two"


@pytest.mark.parametrize("name", both("anthropic"))
def test_heartbeats_can_count_as_progress(name, seen, provider, connect):
    provider.script(Reply("one two", first_token=0.9, gap=0.9, keep_alive=0.05))
    with llmtrace.policy("agent", **QUICK, heartbeats=True):
        assert connect(name).ask() == "one two"
    assert seen.attempt["llmtrace.idle"] > 0.6


def test_the_callers_shorter_timeout_holds_against_keep_alives(seen, provider, connect):
    provider.script(stall())
    sdk = connect("openai", timeout=0.3)
    with llmtrace.policy("batch", max_attempts=1), pytest.raises(sdk.timeout):
        sdk.ask()
    assert seen.attempt["llmtrace.total"] < 5


def test_interactive_has_one_first_token_limit_for_all_attempts(seen, provider, connect):
    provider.script(Reply(status=500, headers_delay=1), stall())
    sdk = connect("openai")
    with llmtrace.policy("interactive"), pytest.raises(sdk.timeout):
        sdk.ask()
    assert seen.outcomes == ["server_error", "first_token_timeout"]
    assert seen.attempts[1].attributes["llmtrace.total"] < 2.8


def test_retry_after_is_honoured_and_one_key_covers_all_attempts(seen, provider, connect):
    provider.script(Reply(status=429, retry_after=0.3), Reply())
    sdk = connect("openai")
    with llmtrace.policy("agent", idempotency_key=True, base_wait=0):
        sdk.ask(), sdk.ask()
    first, retry, later = (request.headers["idempotency-key"] for request in provider.requests)
    assert first == retry != later
    assert seen.attempts[1].attributes["llmtrace.retry.backoff"] >= 0.3


def test_an_unstreamed_call_that_timed_out_is_resent_only_on_request(seen, provider, connect):
    provider.script(stall(), Reply(TEXT))
    with llmtrace.policy("agent", total=0.5, resend_unstreamed=True, max_wait=0):
        assert connect("openai").ask(stream=False) == TEXT


@pytest.mark.parametrize("policy", ["observe", "interactive", "agent", "batch"])
@pytest.mark.parametrize("path", ["/messages", "/api/chat", CHAT])
def test_an_ordinary_post_is_never_retried_or_judged(policy, path, seen, provider):
    provider.script(Reply(status=503, body=b"{}"), Reply(body=b"", first_token=0.3))
    overrides = {} if policy == "observe" else {"total": 0.1}
    with llmtrace.policy(policy, **overrides):
        sent = [httpx.post(provider.url + path, json={"to": "ann", "model": "T"}) for _ in range(2)]
    assert [response.status_code for response in sent] == [503, 200]
    assert provider.request_count == 2
    assert seen.count("attempts_total") == 0


def trip(sdk, provider, calls=10):
    provider.script(Reply(status=500))
    for _ in range(calls):
        with pytest.raises(sdk.base_error):
            sdk.ask()
    provider.script(Reply(TEXT))


@pytest.mark.parametrize("name", [*SDKS, *both("ollama")])
def test_a_breaker_opens_refuses_and_closes(name, seen, provider, connect):
    sdk = connect(name)
    with llmtrace.policy("agent", max_attempts=1, breaker_open_for=1):
        trip(sdk, provider)
        with pytest.raises(sdk.base_error) as caught:
            sdk.ask()
        assert provider.request_count == 10
        assert isinstance(caught.value, llmtrace.Refused)
        assert llmtrace.failure(caught.value).reason == "breaker_open"
        assert pickle.loads(pickle.dumps(caught.value)).reason == "breaker_open"
        eventually(lambda: seen.gauge("breaker_state", enforced="true") == 1)
        assert [sdk.ask() for _ in range(3)] == [TEXT] * 3
    moves = ["open", "half_open", "closed"]
    assert [
        event["llmtrace.breaker.to"] for event in seen.events("llmtrace.breaker.transition")
    ] == moves
    assert [line.split()[-1] for line in seen.logs("breaker")] == moves
    assert [seen.count("breaker_transitions_total", to=to) for to in moves] == [1, 1, 1]
    assert seen.count("calls_total", outcome="breaker_open") == 1
    assert seen.count("attempts_total") == 13


def test_under_observe_a_breaker_only_reports(seen, provider, connect):
    sdk = connect("openai", max_retries=0)
    trip(sdk, provider)
    assert sdk.ask() == TEXT
    assert seen.gauge("breaker_state", enforced="false") == 2
    assert len(seen.logs("in shadow")) == 1


def test_an_abandoned_probe_frees_its_slot(seen, provider, connect):
    sdk = connect("openai")
    with llmtrace.policy("agent", max_attempts=1, breaker_open_for=0.01, breaker_probes=1):
        trip(sdk, provider)
        time.sleep(0.02)
        provider.script(stall(1), Reply(TEXT))
        probe = sdk.call(True, "m")
        with pytest.raises(llmtrace.Refused):
            sdk.ask()
        probe.close()
        assert sdk.ask() == TEXT
    assert seen.gauge("breaker_state", enforced="true") == 0


def test_a_storm_of_callers_is_not_multiplied(seen, provider, connect):
    provider.script(Reply(status=500, headers_delay=0.2))
    sdk = connect("openai-async")

    async def storm():
        return await asyncio.gather(*(sdk.aask() for _ in range(200)), return_exceptions=True)

    with llmtrace.policy("agent"):
        errors = sdk.run(storm())
    assert all(isinstance(error, sdk.base_error) for error in errors)
    assert 10 <= provider.request_count <= 240
    assert seen.gauge("breaker_state", enforced="true") == 2


def test_a_tripped_batch_leaves_interactive_working(seen, provider, connect):
    sdk = connect("openai")
    with llmtrace.policy("batch", max_attempts=1):
        trip(sdk, provider)
        with pytest.raises(llmtrace.Refused):
            sdk.ask()
        with llmtrace.policy("interactive"):
            assert sdk.ask() == TEXT


def test_a_saturated_batch_queues_and_leaves_interactive_working(seen, provider, connect):
    sdk = connect("openai")
    provider.script(stall(1))
    with llmtrace.policy("batch"), ExitStack() as streams, ThreadPoolExecutor() as pool:
        held = [streams.enter_context(sdk.call(True, "m")) for _ in range(16)]
        provider.script(Reply(TEXT))
        with llmtrace.budget(0.3), pytest.raises(sdk.timeout) as caught:
            sdk.ask()
        assert llmtrace.failure(caught.value).reason == "pool_timeout"
        with llmtrace.policy("interactive"):
            assert sdk.ask() == TEXT
        queued = pool.submit(llmtrace.carry(sdk.ask))
        time.sleep(0.3)
        assert provider.request_count == 17
        held[0].close()
        assert queued.result() == TEXT


def test_the_cap_holds_for_tasks_and_survives_cancellation(seen, provider, connect):
    sdk, most = connect("openai-async"), []
    provider.respond = lambda request: (
        most.append(seen.count("in_flight")) or Reply(first_token=0.05)
    )

    async def crowd():
        tasks = [asyncio.create_task(sdk.aask()) for _ in range(30)]
        await asyncio.sleep(0.06)
        for task in tasks[::3]:
            task.cancel()
        await asyncio.wait(tasks)
        return await asyncio.gather(*(sdk.aask() for _ in range(3)))

    with llmtrace.policy("batch", max_concurrent=3):
        assert len(sdk.run(crowd())) == 3
    assert max(most) == 3
    assert seen.count("calls_total", outcome="ok") >= 23
    assert seen.started == len(seen.spans)


@pytest.mark.parametrize("turns", range(8))
def test_a_cancellation_that_meets_a_cut_frees_the_slot(turns, seen, provider):
    provider.script(stall())

    async def main():
        async with httpx.AsyncClient() as client:
            call = asyncio.create_task(client.post(provider.url + CHAT, json=BODY))
            while not provider.active:
                await asyncio.sleep(0.01)
            time.sleep(0.55)
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            provider.script(Reply())
            await client.post(provider.url + CHAT, json=BODY)

    with llmtrace.policy("batch", first_token=0.5, max_concurrent=1):
        asyncio.run(main())
    assert seen.count("calls_total") == 2


@pytest.mark.parametrize("name", both("openai", "anthropic"))
def test_an_error_that_is_being_handled_does_not_stop_the_next_calls_retries(
    name, seen, provider, connect
):
    sdk = connect(name)
    provider.script(Reply(fault="reset"), Reply(status=429, retry_after=0.01), Reply(TEXT))
    try:
        with llmtrace.policy("agent", max_attempts=1):
            sdk.ask()
    except sdk.connection_error:
        sdk.ask()
    assert seen.outcomes == ["disconnected", "rate_limited", "ok"]


def test_a_full_connection_pool_is_not_blamed_on_the_provider(seen, provider):
    provider.script(stall(1))

    async def crowd():
        async with (
            httpx.AsyncClient(limits=httpx.Limits(max_connections=1), timeout=None) as client,
            client.stream("POST", provider.url + CHAT, json=BODY),
        ):
            with pytest.raises(httpx.PoolTimeout):
                await client.post(provider.url + CHAT, json=BODY)

    with llmtrace.policy("agent", **QUICK):
        asyncio.run(crowd())
    assert seen.outcomes == ["pool_timeout", "abandoned"]


def test_a_timeout_frees_its_connection_and_harms_no_other_call(seen, provider):
    provider.respond = lambda request: stall(1) if request.model == "m" else Reply(TEXT, gap=0.3)
    with (
        llmtrace.policy("agent", idle=0.7),
        httpx.Client(limits=httpx.Limits(max_connections=2)) as client,
        ThreadPoolExecutor() as pool,
    ):
        post = llmtrace.carry(
            lambda model: client.post(provider.url + CHAT, json=BODY | {"model": model})
        )
        stalled, healthy, queued = (pool.submit(post, model) for model in ("m", "a", "b"))
        assert isinstance(stalled.exception(), httpx.ReadTimeout)
        assert healthy.result().is_success
        assert queued.result().is_success


def test_limits_hold_under_trio(seen, provider):
    trio = pytest.importorskip("trio")
    provider.script(stall(), stall(1))

    async def main():
        async with httpx.AsyncClient() as client:
            with llmtrace.policy("agent", **QUICK), pytest.raises(httpx.ReadTimeout):
                await client.post(provider.url + CHAT, json=BODY)
        with pytest.raises(llmtrace.BudgetExceeded):
            async with llmtrace.budget(0.05):
                await trio.sleep(30)

    trio.run(main)
    assert seen.outcomes == ["first_token_timeout", "idle_timeout"]


def test_a_rollout_enforces_by_trace(seen, provider):
    llmtrace.instrument(policy="agent", rollout=50)
    with httpx.Client() as client:
        for _ in range(40):
            with llmtrace.stage("request"):
                for _ in range(2):
                    client.post(provider.url + CHAT, json=BODY)
    choices = {
        (span.context.trace_id, span.attributes["llmtrace.enforced"]) for span in seen.attempts
    }
    assert len(choices) == 40
    enforced = seen.count("calls_total", policy="agent", enforced="true")
    assert 0 < enforced < 80
    assert seen.count("calls_total", policy="agent", enforced="false") == 80 - enforced


def test_limits_can_differ_by_model(seen, provider, connect):
    models = {"think-*": {"first_token": 20}}
    llmtrace.instrument(
        policy="mine", policies={"mine": {"first_token": 0.2, "max_attempts": 1, "models": models}}
    )
    provider.script(Reply(TEXT, first_token=0.5))
    sdk = connect("openai")
    assert sdk.ask(model="think-1") == TEXT
    with pytest.raises(sdk.timeout):
        sdk.ask(model="fast")
    assert seen.count("calls_total", policy="mine") == 2


def test_a_policy_stays_inside_the_generator_that_it_decorates(seen, provider):
    def post():
        httpx.post(provider.url + CHAT, json=BODY)

    @llmtrace.policy("batch")
    def blocking():
        yield post()
        yield post()

    @llmtrace.policy("batch")
    async def asynchronous():
        yield post()
        await asyncio.sleep(0)
        yield post()

    async def consume():
        async for _ in asynchronous():
            post()

    for _ in blocking():
        post()
    asyncio.run(consume())
    assert [span.attributes["llmtrace.policy"] for span in seen.attempts] == [
        "batch",
        "observe",
    ] * 4
