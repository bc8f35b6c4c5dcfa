"""The fake provider's HTTP behaviour. The real SDKs read it in test_fake_provider_sdks.py."""

import asyncio
import http.client
import json
import socket
import ssl
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import httpx
import pytest

from llmtrace.testing import FakeProvider, Reply, ToolCall
from tests.support import eventually, program

CHAT = "/v1/chat/completions"
STREAM = {"model": "m", "stream": True}


@pytest.fixture
def fake():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture
def client(fake):
    with httpx.Client(base_url=fake.url, timeout=10) as client:
        yield client


def address(fake):
    return "127.0.0.1", urlsplit(fake.url).port


def texts(body):
    events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
    deltas = [event["choices"][0]["delta"] for event in events if event.get("choices")]
    return [delta["content"] for delta in deltas if delta.get("content")]


def exchange_bytes(fake, request):
    with socket.create_connection(address(fake), timeout=10) as sock:
        sock.sendall(request)
        return sock.makefile("rb").read()


def test_replies_are_used_in_order_and_the_last_repeats(fake, client):
    fake.script(Reply(status=503), Reply(status=429, retry_after=2), Reply("ok"))
    responses = [client.post(CHAT, json={}) for _ in range(4)]
    assert [response.status_code for response in responses] == [503, 429, 200, 200]
    assert responses[1].headers["retry-after"] == "2"
    assert (fake.request_count, fake.open_connections, fake.active) == (4, 1, 0)


def test_a_request_is_recorded(fake, client):
    client.post(CHAT + "?a=1", json=STREAM, headers={"X-Tenant": "blue"})
    [request] = fake.requests
    assert (request.method, request.path, request.query) == ("POST", CHAT, "a=1")
    assert (request.json, request.model, request.stream) == (STREAM, "m", True)
    assert (request.headers["x-tenant"], request.ended) == ("blue", "complete")


def test_only_recent_requests_are_kept(fake):
    requests = b"".join(b"GET /%d HTTP/1.1\r\n\r\n" % n for n in range(10_004))
    with socket.create_connection(address(fake), timeout=60) as sock:
        reader = threading.Thread(target=sock.makefile("rb").read)
        reader.start()
        sock.sendall(requests + b"GET /last HTTP/1.1\r\nConnection: close\r\n\r\n")
        reader.join()
    assert (fake.request_count, len(fake.requests), fake.requests[0].path) == (10_005, 10_000, "/5")


def test_respond_may_be_sync_or_async(fake, client):
    async def later(request):
        await asyncio.sleep(0)
        return Reply(request.method)

    fake.respond = lambda request: Reply(request.path)
    assert client.get("/weather").json() == {"text": "/weather"}
    fake.respond = later
    assert client.delete(CHAT).json() == {"text": "DELETE"}


def test_a_broken_respond_function_is_reported(fake, client, caplog):
    fake.respond = lambda request: "text"
    response = client.get("/")
    assert response.status_code == 500
    assert "not a Reply" in response.text
    assert "not a Reply" in caplog.text


@pytest.mark.parametrize(
    ("text", "chunks"), [(" a  b\nc ", [" a", "  b", "\nc", " "]), (["a b", "c"], ["a b", "c"])]
)
def test_text_is_streamed_by_word_or_as_listed(fake, client, text, chunks):
    fake.script(Reply(text))
    assert texts(client.post(CHAT, json=STREAM).text) == chunks


def test_chat_streams_carry_usage_only_on_request(client):
    assert "usage" not in client.post(CHAT, json=STREAM).text
    asked = STREAM | {"stream_options": {"include_usage": True}}
    assert '"completion_tokens":5' in client.post(CHAT, json=asked).text


def test_no_delay_is_shorter_than_scripted(fake, client):
    fake.script(Reply("a b c", headers_delay=0.05, first_token=0.1, gap=[0, 0.15]))
    start = time.monotonic()
    with client.stream("POST", CHAT, json=STREAM) as response:
        assert time.monotonic() - start >= 0.05
        times = [time.monotonic() - start for line in response.iter_lines() if texts(line)]
    assert times[0] >= 0.15
    assert times[2] >= 0.3


def test_a_stall_sends_keep_alives_until_the_client_leaves(fake, client):
    fake.script(Reply("a b c", fault="stall", after=2, keep_alive=0.01))
    with client.stream("POST", CHAT, json=STREAM) as response:
        lines = filter(None, response.iter_lines())
        received = [next(lines) for _ in range(6)]
        assert texts("\n".join(received)) == ["a", " b"]
        assert received[3:] == [": keep-alive"] * 3
        assert (fake.active, fake.requests[0].ended) == (1, None)
    eventually(lambda: fake.requests[0].ended == "client_closed")
    eventually(lambda: (fake.active, fake.open_connections) == (0, 0))


@pytest.mark.parametrize("reply", [Reply(fault="stall"), Reply(headers_delay=600)])
def test_a_client_that_leaves_a_silence_is_noticed(fake, client, reply):
    fake.script(reply)
    with pytest.raises(httpx.ReadTimeout):
        client.post(CHAT, json=STREAM, timeout=httpx.Timeout(10, read=0.05))
    eventually(lambda: fake.requests and fake.requests[0].ended == "client_closed")
    assert fake.active == 0


@pytest.mark.parametrize(("after", "count"), [(0, 0), (2, 2), (3, 3), ("finish", 3)])
@pytest.mark.parametrize("fault", ["drop", "truncate", "error"])
def test_a_fault_comes_after_the_given_outputs(fake, client, fault, after, count):
    fake.script(Reply("a b c", fault=fault, after=after))
    body, dropped = "", False
    with client.stream("POST", CHAT, json=STREAM) as response:
        try:
            for piece in response.iter_text():
                body += piece
        except httpx.RemoteProtocolError:
            dropped = True
    assert len(texts(body)) == count
    assert dropped == (fault == "drop")
    assert ("server_error" in body) == (fault == "error")
    assert ('"finish_reason":"stop"' in body) == (after == "finish")
    assert "[DONE]" not in body
    assert fake.requests[0].ended == "faulted"


@pytest.mark.parametrize("path", [CHAT, "/orders"])
def test_faults_when_not_streamed(fake, client, path):
    fake.script(*(Reply(fault=fault) for fault in ["truncate", "error", "drop", "reset"]))
    assert client.post(path, json={}).text == "\n\n"
    assert "error" in client.post(path, json={}).raise_for_status().json()
    with pytest.raises(httpx.RemoteProtocolError, match="complete message body"):
        client.post(path, json={})
    with pytest.raises(httpx.RemoteProtocolError, match="without sending a response"):
        client.post(path, json={})


@pytest.mark.parametrize("compress", ["gzip", "deflate", "br", "zstd"])
def test_compressed_events_can_be_read_as_they_arrive(fake, client, compress):
    pytest.importorskip({"br": "brotli", "zstd": "zstandard"}.get(compress, "zlib"))
    fake.script(Reply("a b", compress=compress, split=7), Reply(compress=compress, gap=600))
    assert texts(client.post(CHAT, json=STREAM).text) == ["a", " b"]
    with client.stream("POST", CHAT, json=STREAM) as response:
        assert response.headers["content-encoding"] == compress
        assert next(filter(None, map(texts, response.iter_lines()))) == ["Hello"]


def test_each_event_or_split_piece_is_one_http_chunk(fake):
    fake.script(Reply(body=[b"abc", b"defgh"]), Reply(body=b"abcde", split=2))
    request = b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert exchange_bytes(fake, request).endswith(b"\n3\r\nabc\r\n5\r\ndefgh\r\n0\r\n\r\n")
    assert exchange_bytes(fake, request).endswith(b"\n2\r\nab\r\n2\r\ncd\r\n1\r\ne\r\n0\r\n\r\n")


def test_a_raw_body_replaces_the_dialect(fake, client):
    fake.script(Reply(body=b"<html>", content_type="text/html", status=502, headers={"Via": "x"}))
    response = client.post(CHAT, json=STREAM)
    assert (response.status_code, response.content) == (502, b"<html>")
    assert (response.headers["content-type"], response.headers["via"]) == ("text/html", "x")


def test_gemini_without_alt_sse_streams_one_json_array(client):
    chunks = client.post("/v1/models/g:streamGenerateContent", json={}).json()
    assert [len(chunks), chunks[-1]["candidates"][0]["finishReason"]] == [6, "STOP"]


def test_chunked_uploads_head_and_204_share_a_connection(fake, client):
    fake.script(Reply(), Reply(), Reply(status=204), Reply("last"))
    client.post("/upload", content=iter([b"ab", b"cd"]))
    assert client.head("/").content == client.get("/").content == b""
    assert client.get("/").json() == {"text": "last"}
    assert (fake.requests[0].body, fake.requests[0].json) == (b"abcd", None)
    assert fake.open_connections == 1


def test_http_1_0_gets_no_chunks(fake):
    fake.script(Reply(body=[b"a", b"b"]))
    assert exchange_bytes(fake, b"GET / HTTP/1.0\r\n\r\n").endswith(b"close\r\n\r\nab")


@pytest.mark.parametrize(
    "head", [b"nonsense", b"PRI * HTTP/2.0", b"POST / HTTP/1.1\r\nContent-Length: 999999999999"]
)
def test_a_bad_request_is_refused(fake, head):
    assert exchange_bytes(fake, head + b"\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert fake.request_count == 0


def test_tls(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=fake -addext subjectAltName=IP:127.0.0.1"
    arguments = [program("openssl"), *command.split(), "-keyout", key, "-out", certificate]
    subprocess.run(arguments, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    trust = ssl.create_default_context(cafile=certificate)
    with FakeProvider(Reply("a b"), Reply(fault="drop"), ssl_context=context) as fake:
        assert texts(httpx.post(fake.url + CHAT, json=STREAM, verify=trust).text) == ["a", " b"]
        with pytest.raises(httpx.RemoteProtocolError):
            httpx.post(fake.url + CHAT, json=STREAM, verify=trust)
        eventually(lambda: fake.open_connections == 0)


def test_stopping_ends_every_open_stream():
    with FakeProvider(Reply(fault="stall")) as fake:
        connections = [http.client.HTTPConnection(*address(fake), timeout=10) for _ in range(300)]
        for connection in connections:
            connection.request("POST", CHAT, json.dumps(STREAM))
        responses = [connection.getresponse() for connection in connections]
        assert fake.active == fake.open_connections == 300
    assert fake.active == fake.open_connections == 0
    assert {request.ended for request in fake.requests} == {"faulted"}
    for connection, response in zip(connections, responses, strict=True):
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        connection.close()


@pytest.mark.parametrize(
    "arguments",
    [
        {"text": 5},
        {"reasoning": [b"x"]},
        {"tool_calls": [{"name": "f"}]},
        {"first_token": -1},
        {"headers_delay": float("nan")},
        {"gap": "1"},
        {"gap": [0.1]},
        {"keep_alive": 0},
        {"status": 42},
        {"headers": {"a": "b\r\nc: d"}},
        {"fault": "explode"},
        {"after": 6, "fault": "drop"},
        {"after": 1},
        {"finish_reason": "end_turn"},
        {"output_tokens": -1},
        {"compress": "zip"},
        {"split": 0},
        {"body": "text"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"Reply.{next(iter(arguments))}"):
        Reply(**arguments)


def test_bad_scripts_and_tool_calls_are_refused():
    with pytest.raises(ValueError, match="Reply objects"):
        FakeProvider([Reply()])
    with pytest.raises(ValueError, match="must be JSON"):
        ToolCall("f", {"when": object()})


def test_it_needs_no_http_library():
    code = "import sys, llmtrace.testing; print({'httpx', 'httpx2', 'h11'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
