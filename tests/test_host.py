"""llmtrace never hurts its host, and leaks nothing."""

import asyncio
import gc
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import islice

import httpx
import pytest
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor

import llmtrace
from llmtrace.testing import Reply, ToolCall
from tests.clients import BODY, CHAT, MESSAGES, both, chat_openai
from tests.support import eventually

TEXT = "one two three"
HALF = Reply(TEXT, fault="stall", after=2)


@pytest.fixture(params=["observe", "budget", "agent"])
def mode(request, seen, caplog):
    block = llmtrace.budget(60) if request.param == "budget" else llmtrace.policy(request.param)
    with block:
        yield request.param
    assert "Failed to detach" not in "".join(r.getMessage() for r in caplog.get_records("call"))


def ended_once(seen, provider, outcome):
    eventually(lambda: seen.outcomes and provider.open_connections == 0)
    assert seen.outcomes == [outcome]
    assert seen.count("calls_total") == 1
    assert seen.count("in_flight") == 0


def explode(*args, **kwargs):
    raise RuntimeError("a fault in llmtrace")


@pytest.mark.parametrize(
    ("target", "where"),
    [
        ("llmtrace._hooks.httpx.recognise", "_begin_model_call"),
        ("llmtrace._hooks.reading.open_reader", "Exchange.responded"),
        ("llmtrace._hooks.attempt._usage", "Exchange.finish"),
        ("llmtrace._sinks.metrics.size_class", "attempt"),
        ("llmtrace._sinks.spans._known", "end_attempt"),
        ("llmtrace._hooks.headers.to_propagate", "Exchange.before_send"),
        ("llmtrace._hooks.call.limits_for", "Attempt.start"),
    ],
)
@pytest.mark.parametrize("policy", ["observe", "agent"])
def test_a_fault_in_the_bookkeeping_is_logged_once_and_counted(
    target, where, policy, seen, provider, monkeypatch, internal_errors
):
    monkeypatch.setattr("llmtrace._safety._logged", set())
    monkeypatch.setattr(target, explode)
    with llmtrace.policy(policy):
        for _ in range(2):
            assert httpx.post(provider.url + CHAT, json=BODY).text.endswith("[DONE]\n\n")
    reached = policy == "agent" or "limits_for" not in target
    assert seen.count("internal_errors_total") == 2 * reached
    assert len(seen.logs("internal error")) == reached
    internal_errors.update([where] * reached)


def test_a_failing_tracer_harms_no_call(seen, provider, monkeypatch, internal_errors):
    monkeypatch.setattr(seen.tracer_provider.id_generator, "generate_span_id", explode)
    with llmtrace.budget(30), llmtrace.stage("work"):
        assert httpx.post(provider.url + CHAT, json=BODY).is_success
        assert httpx.get(provider.url).is_success
    assert seen.count("calls_total", outcome="ok") == 1
    internal_errors.add("start_span")


def test_streams_keep_their_types_and_forms(mode, seen, provider, connect):
    openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")
    provider.script(Reply(TEXT))
    completions = connect("openai").client.chat.completions
    request = {"model": "m", "messages": MESSAGES}
    with completions.create(**request, stream=True) as stream:
        assert type(stream) is openai.Stream
        assert list(stream)
    with completions.stream(**request) as helper:
        assert helper.get_final_completion().choices[0].message.content == TEXT
    raw = completions.with_raw_response.create(**request)
    assert raw.parse().choices[0].message.content == TEXT
    assert raw.elapsed.total_seconds() > 0
    with completions.with_streaming_response.create(**request, stream=True) as response:
        assert "data: [DONE]" in list(response.iter_lines())
    sdk = connect("anthropic-async")

    async def asynchronous():
        async with await sdk.call(True, "m") as stream:
            assert type(stream) is anthropic.AsyncStream
            assert [event async for event in stream]
        async with sdk.client.messages.stream(**request, max_tokens=9) as helper:
            return await helper.get_final_text()

    assert sdk.run(asynchronous()) == TEXT
    assert seen.outcomes == ["ok"] * 6


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("how", ["broken off", "closed", "never read"])
def test_a_blocking_stream_that_is_left(name, how, mode, seen, provider, connect):
    provider.script(HALF)
    sdk = connect(name)
    stream = sdk.call(True, "m")
    if how != "never read":
        next(iter(stream))
    if how == "closed":
        stream.close()
    del stream
    gc.collect()
    ended_once(seen, provider, "abandoned")


@pytest.mark.parametrize("chunks_read", [0, 1, 3])
@pytest.mark.parametrize("closed", [False, True])
def test_collecting_a_stream_inside_the_pools_lock_does_not_deadlock(
    chunks_read, closed, mode, seen, provider
):
    provider.script(HALF)
    client = httpx.Client()
    gc.disable()
    try:
        request = client.build_request("POST", provider.url + CHAT, json=BODY)
        response = client.send(request, stream=True)
        assert len(list(islice(response.iter_raw(), chunks_read))) == chunks_read
        if closed:
            response.close()
        del response
        with client._transport._pool._optional_thread_lock:
            collector = threading.Thread(target=gc.collect, daemon=True)
            collector.start()
            collector.join(5)
            assert not collector.is_alive()
    finally:
        gc.enable()
    ended_once(seen, provider, "abandoned")


@pytest.mark.parametrize("name", ["openai-async", "anthropic-async"])
@pytest.mark.parametrize("how", ["broken off", "closed", "never read"])
def test_an_async_stream_that_is_left(name, how, mode, seen, provider, connect):
    provider.script(HALF)
    sdk = connect(name)

    async def main():
        stream = await sdk.call(True, "m")
        if how != "never read":
            await anext(aiter(stream))
        if how == "closed":
            await stream.close()
        del stream
        async with asyncio.timeout(20):
            while provider.open_connections:
                gc.collect()
                await asyncio.sleep(0.05)

    sdk.run(main())
    ended_once(seen, provider, "abandoned")


@pytest.mark.parametrize("name", ["openai-async", "ChatOpenAI-async", "ollama-async"])
@pytest.mark.parametrize(
    "reply",
    [Reply(headers_delay=30), Reply(fault="stall"), HALF],
    ids=["headers", "first token", "stream"],
)
def test_a_call_that_is_cancelled(name, reply, mode, seen, provider, connect):
    provider.script(reply)
    sdk = connect(name)

    async def main():
        task = asyncio.create_task(sdk.aask())
        while not provider.active:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert sdk.run(main())
    ended_once(seen, provider, "cancelled")


def test_a_stream_that_is_finished_in_another_task_or_thread(mode, seen, connect):
    sdk = connect("openai-async")

    async def chunks():
        async with llmtrace.stage("generate"):
            async for chunk in await sdk.call(True, "m"):
                yield chunk

    async def main():
        async def pull():
            return await anext(stream, None)

        stream = chunks()
        while await asyncio.create_task(pull()):
            pass

    sdk.run(main())
    with ThreadPoolExecutor() as pool:
        pool.submit(list, connect("openai").call(True, "m")).result()
    assert seen.outcomes == ["ok", "ok"]
    assert seen.span("generate").status.is_ok


@pytest.mark.parametrize("reply", [HALF, Reply(headers_delay=60)], ids=["body", "headers"])
@pytest.mark.parametrize("turns", range(4))
def test_a_second_cancellation_loses_no_place_in_the_pool(turns, reply, seen, provider):
    """As when a tool's limit and its call's limit run out together."""
    provider.script(reply, Reply())

    async def main():
        async with httpx.AsyncClient(limits=httpx.Limits(max_connections=1)) as client:
            with llmtrace.budget(60):
                task = asyncio.create_task(client.post(provider.url + CHAT, json=BODY))
                await asyncio.to_thread(eventually, lambda: provider.active)
                await asyncio.sleep(0.05)
                task.cancel()
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
            assert (await client.post(provider.url + CHAT, json=BODY)).is_success
            await asyncio.to_thread(eventually, lambda: provider.open_connections == 1)

    asyncio.run(main())
    assert seen.outcomes == ["cancelled", "ok"]


def test_nothing_grows_with_the_number_of_calls(seen, provider, monkeypatch):
    # Cancelled timers may pile up to twice the last burst of open ones, such as another test's.
    monkeypatch.setattr("llmtrace._timers._timers._tidy_at", 0)
    provider.respond = lambda request: provider.requests.clear() or Reply()

    def calls(client):
        for number in range(300):
            with (
                llmtrace.budget(600) if number % 2 else nullcontext(),
                llmtrace.policy("agent" if number % 3 else "observe"),
            ):
                client.post(provider.url + CHAT, json=BODY)
            seen.spans.clear()
        gc.collect()
        traces = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/llmtrace/_*")]
        )
        return (
            sum(trace.size for trace in traces.traces),
            threading.active_count(),
            len(seen._samples()),
        )

    tracemalloc.start()
    with httpx.Client() as client:
        before, after = calls(client), calls(client)
    tracemalloc.stop()
    assert after[0] - before[0] < 30_000
    assert after[1] <= before[1]
    assert after[2] == before[2]


@pytest.mark.parametrize("ours_first", [True, False])
def test_beside_the_applications_own_instrumentation(ours_first, seen, provider):
    theirs = HTTPXClientInstrumentor()
    if not ours_first:
        llmtrace.uninstrument()
    theirs.instrument(tracer_provider=seen.tracer_provider)
    for _ in range(2):
        llmtrace.instrument(registry=seen.registry, tracer_provider=seen.tracer_provider)
    httpx.post(provider.url + CHAT, json=BODY)
    httpx.get(provider.url)
    theirs.uninstrument()
    assert [(span.name, seen.ancestors(span)) for span in seen.spans] == [
        ("POST", ["chat m"]),
        ("chat m", []),
        ("GET", []),
    ]
    httpx.post(provider.url + CHAT, json=BODY)
    assert seen.count("calls_total") == 2
    llmtrace.uninstrument()
    httpx.post(provider.url + CHAT, json=BODY)
    assert len(seen.spans) == 4
    assert "traceparent" not in provider.requests[-1].headers


def test_under_an_sdks_own_span_tokens_are_reported_once(seen, connect):
    sdk = connect("anthropic", open_telemetry={"tracer_provider": seen.tracer_provider})
    sdk.ask()
    assert seen.ancestors(seen.attempts[0]) == ["anthropic.messages.create"]
    assert sum("gen_ai.usage.input_tokens" in span.attributes for span in seen.spans) == 1
    assert seen.count("tokens_total", type="input") == 10


def test_on_http2_a_timeout_spares_the_connections_other_calls(seen):
    pytest.importorskip("h2")
    import h2.config
    import h2.connection
    import h2.events

    def serve(listener):
        """Sends only keep-alives, and ends an ordinary request after a second of them."""
        peer, _ = listener.accept()
        peer.settimeout(0.05)
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        ticks = {}
        with peer, suppress(OSError):
            while True:
                with suppress(TimeoutError):
                    if not (data := peer.recv(65536)):
                        return
                    for event in connection.receive_data(data):
                        if isinstance(event, h2.events.RequestReceived):
                            connection.send_headers(event.stream_id, [(":status", "200")])
                            ticks[event.stream_id] = (
                                20 if (b":method", b"GET") in event.headers else 999
                            )
                for stream in [stream for stream in ticks if ticks[stream]]:
                    ticks[stream] -= 1
                    connection.send_data(stream, b": wait\n\n", end_stream=not ticks[stream])
                peer.sendall(connection.data_to_send())

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(serve, listener)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(http1=False, http2=True) as client, client.stream("GET", url) as sibling:
            with (
                llmtrace.policy("agent", first_token=0.3, max_attempts=1),
                pytest.raises(httpx.ReadTimeout),
            ):
                client.post(url + CHAT, json=BODY)
            assert sibling.read().count(b"wait") == 20
    assert seen.outcomes == ["first_token_timeout"]


@pytest.mark.parametrize("policy", ["observe", "agent"])
def test_no_secret_reaches_any_telemetry(policy, seen, provider, connect):
    agents = pytest.importorskip("langchain.agents")
    secret = "PLANTED-" + "SECRET"

    @llmtrace.guard_tool(kind="query")
    def fetch(query: str) -> str:
        """Fetch."""
        with suppress(httpx.HTTPError):
            httpx.get(provider.url.replace("//", f"//user:{secret}@") + f"/{secret}?key={secret}")
        raise ValueError(secret)

    def raising(budget):
        raise ValueError(secret)

    provider.script(
        Reply(status=429, retry_after=0.01, error_message=secret, headers={"x-detail": secret}),
        Reply(secret, tool_calls=[ToolCall("fetch", {"query": secret})], first_token=0.1),
        Reply(fault="reset"),
        Reply(f"{secret} {secret}", fault="error", after=1, error_message=secret),
    )
    llm = chat_openai(provider.url, api_key=secret, default_query={"key": secret}, streaming=True)
    with (
        pytest.raises(ValueError, match=secret),
        llmtrace.policy(policy),
        llmtrace.budget(60, warn_at=0.001, on_warning=raising),
        llmtrace.stage("work"),
    ):
        agents.create_agent(llm, [fetch]).invoke({"messages": [secret]})
    for name in both("openai", "gemini"):
        with (
            pytest.raises(Exception, match=secret) as caught,
            llmtrace.policy(policy, **({"max_attempts": 1} if policy == "agent" else {})),
        ):
            connect(name).ask()
        assert secret in llmtrace.failure(caught.value).partial
        assert secret not in repr(llmtrace.failure(caught.value))

    eventually(lambda: seen.logs("on_warning raised"))
    telemetry = seen.everything()
    assert all(
        word in telemetry for word in ("execute_tool fetch", "ValueError", "rate_limited", "GET")
    )
    assert secret not in telemetry
