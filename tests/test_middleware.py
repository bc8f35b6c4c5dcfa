"""A budget for each HTTP request: FastAPI on uvicorn, and Flask on gunicorn."""

import os
import sys
from contextlib import ExitStack

import httpx
import pytest

import llmtrace
from llmtrace import wsgi
from llmtrace.testing import FakeProvider, Reply
from tests import servers
from tests.clients import BODY, CHAT
from tests.support import eventually, free_port

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
ENVOY = "x-envoy-expected-rq-timeout-ms"
STALL = Reply("one two", fault="stall", after=1, keep_alive=0.05)
ALL = pytest.mark.parametrize("name", ["added", "wrapped", "flask"])

pytestmark = pytest.mark.xdist_group("middleware")


@pytest.fixture(scope="module")
def services():
    for package in ("fastapi", "flask", "gunicorn", "openai"):
        pytest.importorskip(package)
    with ExitStack() as stack:
        provider, port = stack.enter_context(FakeProvider()), free_port()
        env = {
            "PROVIDER": provider.url,
            "LLMTRACE_PROPAGATE_TO": "127.0.0.1",
            "LLMTRACE_LISTEN": "off",
        }
        wrapped = stack.enter_context(servers.uvicorn("tests.services:wrapped", env=env))
        added = stack.enter_context(
            servers.uvicorn("tests.services:added", env=env | {"NEXT": wrapped.url})
        )
        gunicorn = [
            sys.executable,
            "-m",
            "gunicorn",
            "tests.services:site",
            "--threads=4",
            f"-b127.0.0.1:{port}",
        ]
        flask = stack.enter_context(
            servers.running(gunicorn, port, cwd=servers.ROOT, env=os.environ | env)
        )
        running = {"added": added, "wrapped": wrapped, "flask": flask}
        for server in running.values():
            httpx.get(server.url + "/blocking", timeout=120).raise_for_status()
        yield running | {"provider": provider}


@pytest.fixture
def get(services):
    services["provider"].script(Reply())
    with httpx.Client(timeout=30) as client:
        yield lambda name, path, headers=None: client.get(
            services[name].url + path, headers=headers
        )


def test_two_services_share_one_trace_and_one_shrinking_deadline(get):
    response = get(
        "added", "/relay", {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", ENVOY: "10000"}
    )
    answer = response.json()
    assert answer["mine"]["remaining"] < 9.2
    assert 5 < answer["next"]["remaining"] < answer["mine"]["remaining"] * 0.95
    assert TRACE in answer["traceparent"]
    assert TRACE in response.headers["traceparent"]


@pytest.mark.parametrize(
    ("name", "route"), [("added", "{item}"), ("wrapped", "{item}"), ("flask", "<item>")]
)
def test_the_budget_is_named_by_its_route(name, route, get):
    assert get(name, "/budget/7").json()["name"] == f"GET /budget/{route}"


@pytest.mark.parametrize("name", ["added", "flask"])
def test_a_header_can_only_shorten_the_budget(name, get):
    for value in ("999999", "0", "-5", "soon", "nan", "1e1", "5, 6", "9" * 400):
        assert 15 < get(name, "/budget/1", {ENVOY: value}).json()["remaining"] <= 20
    assert 5 < get(name, "/budget/1", {"x-request-timeout-ms": "10000"}).json()["remaining"] <= 9.5
    assert get(name, "/budget/health").json() is None


def test_the_request_id_is_on_log_records(get, services):
    get("added", "/budget/1", {"x-request-id": "order-42"})
    assert "order-42 asked" in services["added"].log


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("added", "/sleep"),
        ("added", "/query"),
        ("added", "/async"),
        ("added", "/blocking"),
        ("flask", "/blocking"),
    ],
)
def test_at_the_deadline_the_client_gets_a_503_before_the_gateways_504(name, path, services):
    services["provider"].script(STALL)
    with servers.nginx(services[name], read_timeout=3) as gateway:
        response = httpx.get(gateway.url + path, headers={ENVOY: "800"})
    assert (response.status_code, response.json()["error"]) == (503, "budget_exceeded")


@pytest.mark.parametrize("path", ["/sleep", "/async", "/blocking"])
def test_or_the_applications_fallback(path, get, services):
    services["provider"].script(STALL)
    assert get("wrapped", path, {ENVOY: "600"}).json() == {"answer": "canned"}


@ALL
def test_the_budget_lasts_through_a_stream_which_is_then_broken_off(name, get, services):
    assert get(name, "/stream").text == "Hello from the fake provider."
    services["provider"].script(STALL)
    with pytest.raises(httpx.RemoteProtocolError):
        get(name, "/stream", {ENVOY: "1000"})


@ALL
def test_the_applications_own_error_is_left_alone(name, get):
    assert get(name, "/crash").status_code == 500


def test_a_late_answer_from_flask_is_still_sent(get):
    assert get("flask", "/slow", {ENVOY: "500"}).text == "late"


def test_work_after_the_response_is_neither_capped_nor_stopped(get):
    get("added", "/later", {ENVOY: "1000"})
    ((budget, chunks),) = eventually(lambda: get("added", "/notes").json())
    assert budget is None
    assert chunks > 1


@pytest.mark.parametrize("path", ["/async", "/blocking", "/stream"])
def test_a_client_that_disconnects_stops_the_models_stream(path, services):
    provider = services["provider"]
    provider.script(Reply("one two", fault="stall", after=1))
    before = provider.request_count
    with pytest.raises(httpx.ReadTimeout):
        httpx.get(services["added"].url + path, timeout=1)
    eventually(lambda: provider.active == 0, timeout=8)
    assert provider.request_count == before + 1


def test_an_upload_arrives_whole(services):
    assert httpx.post(services["added"].url + "/echo", content=bytes(5_000_000)).json() == 5_000_000


@pytest.mark.parametrize("started", [False, True])
def test_a_bare_wsgi_application_gets_its_fallback_and_its_metrics(started, seen, provider):
    provider.script(STALL)
    client = httpx.Client()

    def app(environ, start_response):
        if started:
            start_response("200 OK", [])
        yield client.post(provider.url + CHAT, json=BODY).content

    def fallback(environ, start_response):
        start_response("202 Accepted", [])
        return [b"canned"]

    def start_response(status, headers, error=None):
        assert bool(error) == bool(statuses)
        statuses.append(status)

    statuses = []
    body = wsgi.BudgetMiddleware(app, 0.3, fallback=fallback)(
        {"REQUEST_METHOD": "GET"}, start_response
    )
    assert llmtrace.current_budget() is None
    assert (b"".join(body), statuses[-1]) == (b"canned", "202 Accepted")
    assert seen.count("budgets_total", budget="request", outcome="exceeded") == 1
    assert seen.span("request").kind.name == "SERVER"
