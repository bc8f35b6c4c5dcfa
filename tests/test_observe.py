"""With only the import: every call is measured, and the application gets what it got before."""

import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import llmtrace
from llmtrace.testing import FakeProvider, Reply, ToolCall
from tests.clients import ALL, BODY, CHAT, MESSAGES, both
from tests.support import eventually, free_port, program

TEXT = "one two three four"
# How late a loaded machine may be. The scripted delays differ by more, so phases cannot be mixed.
SLACK = 0.25


def near(value, scripted):
    return scripted - 0.06 <= value < scripted + SLACK


@pytest.mark.parametrize("name", ALL)
def test_each_phase_of_a_stream_agrees_with_its_script(name, seen, provider, connect):
    sdk = connect(name)
    sdk.ask()
    seen.spans.clear()
    keep_alive = None if "gemini" in name else 0.05
    provider.script(
        Reply(
            TEXT,
            headers_delay=0.3,
            first_token=0.4,
            gap=[0, 0.35, 0.1],
            keep_alive=keep_alive,
            input_tokens=21,
        )
    )

    assert sdk.ask() == TEXT

    attempt = seen.attempt
    assert attempt["llmtrace.outcome"] == "ok"
    assert near(attempt["llmtrace.first_token"] + attempt["llmtrace.consumer"] / 2, 0.7)
    assert near(attempt["llmtrace.idle"], 0.35)
    assert near(attempt["llmtrace.total"], 1.15)
    assert attempt["gen_ai.usage.input_tokens"] == 21
    assert attempt["gen_ai.usage.output_tokens"] == 4
    assert seen.count("calls_total", outcome="ok", retried="false", policy="observe") == 2
    assert seen.count("first_token_seconds_count", model="m") == 2
    assert seen.count("tokens_total", type="input") == 31
    assert seen.count("in_flight") == 0


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("stream", [True, False])
def test_split_and_compressed_replies_give_the_same_figures(name, stream, seen, provider, connect):
    sdk = connect(name)
    shapes = [{}, {"split": 1}, {"split": 7, "compress": "gzip"}, {"compress": "deflate"}]
    for shape in shapes:
        provider.script(Reply(TEXT, input_tokens=5, **shape))
        assert sdk.ask(stream) == TEXT
    assert seen.outcomes == ["ok"] * len(shapes)
    for span in seen.attempts:
        assert span.attributes["gen_ai.usage.input_tokens"] == 5
        assert span.attributes["gen_ai.usage.output_tokens"] == 4
        assert ("llmtrace.first_token" in span.attributes) == stream


def test_a_span_follows_the_conventions(seen, provider, connect):
    client = connect("openai").client
    client.chat.completions.create(model="gpt", messages=MESSAGES, temperature=0.5, max_tokens=9)
    span = seen.span("chat gpt")
    assert span.kind.name == "CLIENT"
    assert span.status.is_unset
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.response.finish_reasons": ("stop",),
        "server.address": "127.0.0.1",
        "server.port": int(provider.url.rpartition(":")[2]),
    }.items() <= dict(span.attributes).items()
    assert provider.requests[0].headers["traceparent"].split("-")[1:3] == [
        f"{span.context.trace_id:032x}",
        f"{span.context.span_id:016x}",
    ]
    assert len(seen.spans) == 1


def test_embeddings_and_completions_are_model_calls(seen, connect):
    client = connect("openai").client
    client.embeddings.create(model="e", input="text")
    client.post("/completions", cast_to=object, body={"model": "c", "prompt": "text"})
    assert [span.name for span in seen.attempts] == ["embeddings e", "text_completion c"]
    assert seen.count("tokens_total", type="input") == 20


@pytest.mark.parametrize(
    "reply", [{"reasoning": "hmm", "gap": 0.5}, {"text": "", "tool_calls": [ToolCall("f", {})]}]
)
def test_reasoning_and_tool_calls_are_output(reply, seen, provider, connect):
    provider.script(Reply(**{"text": "hi"} | reply, first_token=0.1))
    connect("openai").ask()
    assert seen.attempt["llmtrace.first_token"] < 0.45


@pytest.mark.parametrize("name", both("openai"))
def test_a_slow_consumer_is_not_an_idle_provider(name, seen, provider, connect):
    provider.script(Reply(TEXT, gap=0.01))
    connect(name).ask(each=lambda text: text and time.sleep(0.3))
    assert seen.attempt["llmtrace.idle"] < SLACK
    assert seen.attempt["llmtrace.consumer"] >= 1.2


def test_connect_is_recorded_only_for_a_new_connection(seen, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *make.split(), "-keyout", key, "-out", certificate], check=True
    )
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate, key)
    trust = ssl.create_default_context(cafile=certificate)
    stall = Reply(fault="stall", keep_alive=0.02)
    with (
        FakeProvider(Reply(), Reply(), stall, ssl_context=server) as provider,
        httpx.Client(verify=trust) as client,
    ):
        for _ in range(2):
            client.post(provider.url + CHAT, json=BODY)
        with llmtrace.budget(0.3), pytest.raises(httpx.ReadTimeout):
            client.post(provider.url + CHAT, json=BODY)
    assert ["llmtrace.connect" in span.attributes for span in seen.attempts] == [True, False, False]
    assert seen.count("connect_seconds_count") == 1


def test_pool_wait_is_not_first_token_time(seen, provider):
    provider.script(Reply(first_token=0.6), Reply())
    with (
        httpx.Client(limits=httpx.Limits(max_connections=1)) as client,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(client.post, provider.url + CHAT, json=BODY)
        eventually(lambda: provider.active)
        client.post(provider.url + CHAT, json=BODY)
    queued = max((span.attributes for span in seen.attempts), key=lambda a: a["llmtrace.pool_wait"])
    assert queued["llmtrace.pool_wait"] > 0.3
    assert queued["llmtrace.first_token"] < SLACK


@pytest.mark.parametrize("name", both("openai", "anthropic", "ChatOpenAI", "interactions"))
def test_the_sdks_own_retry_is_shown(name, seen, provider, connect):
    provider.script(Reply(status=429, retry_after=0.2), Reply())
    connect(name).ask()

    first, second = seen.attempts
    assert seen.outcomes == ["rate_limited", "ok"]
    assert second.parent.span_id == first.context.span_id
    assert second.attributes["http.request.resend_count"] == 1
    assert second.attributes["llmtrace.retry.retry_after"] == 0.2
    assert second.attributes["llmtrace.retry.backoff"] >= 0.19
    assert seen.count("retries_total", reason="rate_limited", by="sdk") == 1
    assert seen.count("calls_total") == seen.count("calls_total", outcome="ok", retried="true") == 1
    (line,) = seen.logs("retry")
    assert f"request_id={first.context.trace_id:032x}" in line
    assert "attempt=2 reason=rate_limited by=sdk" in line
    assert "retry_after=0.2s" in line


@pytest.mark.parametrize("name", both("gemini"))
def test_googles_retries_are_told_from_the_applications(name, seen, provider, connect):
    provider.script(Reply(status=503))
    retrying = connect(name, retry_options={"attempts": 3, "initial_delay": 0.01, "jitter": 0.01})
    for sdk in (retrying, connect(name), retrying):
        with pytest.raises(sdk.base_error):
            sdk.ask()
    assert seen.count("calls_total", outcome="server_error") == 3
    assert seen.count("retries_total", by="sdk") == 4


@pytest.mark.parametrize("name", both("openai", "anthropic"))
@pytest.mark.parametrize("stream", [True, False])
def test_a_call_is_counted_as_soon_as_the_sdk_gives_up(name, stream, seen, provider, connect):
    provider.script(Reply(status=500, retry_after=0.01))
    sdk = connect(name)
    with pytest.raises(sdk.base_error):
        sdk.ask(stream)
    assert provider.request_count == seen.count("attempts_total") == 3
    assert seen.count("calls_total") == seen.count("calls_total", outcome="server_error") == 1
    assert len({span.context.trace_id for span in seen.attempts}) == 1


FAULTS = {
    "truncated": Reply(TEXT, fault="truncate", after=2),
    "disconnected": Reply(TEXT, fault="drop", after=2),
    "server_error": Reply(TEXT, fault="error", after=2),
    "client_error": Reply(status=400),
    "content_filter": Reply(TEXT, finish_reason="content_filter"),
    "ok": Reply(TEXT, fault="drop", after="finish"),
}


@pytest.mark.parametrize("name", both("openai", "anthropic", "gemini", "ChatOpenAI"))
@pytest.mark.parametrize("outcome", FAULTS)
def test_a_fault_is_named_and_reaches_the_application_unchanged(
    name, outcome, seen, provider, connect
):
    def result():
        try:
            return sdk.ask()
        except Exception as error:
            return type(error), str(error)

    provider.script(FAULTS[outcome])
    sdk = connect(name)
    watched = result()
    llmtrace.uninstrument()
    assert watched == result()
    assert seen.outcomes == [outcome]
    assert provider.request_count == 2


@pytest.mark.parametrize(
    ("stream", "after", "reason"),
    [(True, 0, "first_token_timeout"), (True, 2, "idle_timeout"), (False, 0, "total_timeout")],
)
def test_the_callers_own_timeout_is_named_by_phase(stream, after, reason, seen, provider, connect):
    provider.script(Reply(TEXT, fault="stall", after=after))
    with pytest.raises(Exception, match=r"(?i)timed out") as caught:
        connect("openai", timeout=0.5, max_retries=0).ask(stream)
    assert seen.outcomes == [reason]
    assert llmtrace.failure(caught.value).reason == reason
    assert llmtrace.failure(caught.value).partial.split() == TEXT.split()[:after]


@pytest.mark.parametrize("name", both("gemini", "ollama", "anthropic"))
def test_an_error_inside_a_stream_carries_its_own_partial_text(name, seen, provider, connect):
    sdk, errors = connect(name), []
    for text in ("first", "second"):
        provider.script(Reply([text, "lost"], fault="error", after=1))
        with pytest.raises(sdk.base_error) as caught:
            sdk.ask()
        errors.append(caught.value)
    assert [llmtrace.failure(error).partial for error in errors] == ["first", "second"]


def test_a_refused_connection_is_a_connect_error(seen, connect):
    sdk = connect("openai", url=f"http://127.0.0.1:{free_port()}", max_retries=0)
    with pytest.raises(sdk.connection_error) as caught:
        sdk.ask()
    assert seen.outcomes == ["connect_error"]
    assert llmtrace.failure(caught.value) == llmtrace.Failure("connect_error", "", True)


@pytest.mark.parametrize("policy", ["observe", "agent"])
@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"<html>hello</html>", "text/html"),
        (b"\xff\x00" * 999, "text/event-stream"),
        (b"x" * 40_000_000, "text/event-stream"),
    ],
    ids=["html", "binary", "huge"],
)
def test_a_body_that_is_no_reply_passes_untouched(body, content_type, policy, seen, provider):
    provider.script(Reply(body=body, content_type=content_type))
    with llmtrace.policy(policy):
        assert httpx.post(provider.url + CHAT, json=BODY, timeout=60).content == body
    assert seen.outcomes == ["ok"]


def test_a_reply_that_cannot_be_decompressed_is_not_ok(seen, provider):
    provider.script(Reply(body=b"not gzip", headers={"content-encoding": "gzip"}))
    with pytest.raises(httpx.DecodingError):
        httpx.post(provider.url + CHAT, json=BODY)
    assert seen.outcomes == ["other"]


def test_a_redirect_is_not_a_second_call(seen, provider):
    provider.script(Reply(status=307, headers={"location": "/v2" + CHAT}, body=b""), Reply())
    with llmtrace.policy("agent"):
        assert httpx.post(provider.url + CHAT, json=BODY, follow_redirects=True).is_success
    assert seen.count("calls_total") == seen.count("attempts_total") == 1
    assert len({request.headers["traceparent"] for request in provider.requests}) == 2


@pytest.mark.parametrize("policy", ["observe", "agent"])
def test_a_mock_transport_is_watched_too(policy, seen, provider):
    real = httpx.post(provider.url + CHAT, json=BODY)
    mock = httpx.MockTransport(lambda request: httpx.Response(200, content=real.content))
    with llmtrace.policy(policy):
        assert (
            httpx.Client(transport=mock).post("http://mock" + CHAT, json=BODY).content
            == real.content
        )
    assert seen.outcomes == ["ok", "ok"]
    assert real.elapsed.total_seconds() > 0


@pytest.mark.parametrize(
    "settings", [{"exclude_hosts": ["127.*"]}, {"include_hosts": ["api.example"]}]
)
def test_hosts_can_be_left_out(settings, seen, provider):
    llmtrace.instrument(**settings)
    httpx.post(provider.url + CHAT, json=BODY)
    assert [span.name for span in seen.spans] == ["POST"]


def test_another_http_call_gets_opentelemetrys_span_with_only_the_origin(seen, provider):
    with llmtrace.stage("lookup"):
        httpx.get(provider.url + "/users/7?key=1")
    span = seen.span("GET")
    assert span.instrumentation_scope.name == "opentelemetry.instrumentation.httpx"
    assert span.attributes["http.url"] == provider.url
    assert seen.ancestors(span) == ["lookup"]
    assert f"{span.context.span_id:016x}" in provider.requests[0].headers["traceparent"]
    assert seen.count("stage_seconds_count", kind="http", stage="127.0.0.1") == 1


def test_an_applications_own_trace_callback_still_gets_every_event(seen, provider):
    def events():
        names = []
        httpx.Client().post(
            provider.url + CHAT,
            json=BODY,
            extensions={"trace": lambda name, info: names.append(name)},
        )
        return names

    watched = events()
    llmtrace.uninstrument()
    assert watched == events()
    assert "llmtrace.connect" in seen.attempt
