import asyncio
import json
import threading
import time

import httpx
import pytest

import llmtrace
from llmtrace.testing import Reply, ToolCall
from tests.clients import chat_openai

STALL = Reply(fault="stall", keep_alive=0.02)


@pytest.fixture(params=["sync", "async"])
def fetch(request, provider):
    """Makes a guarded tool that calls the provider as an ordinary API."""
    client = httpx.Client()
    with asyncio.Runner() as runner:
        async_client = httpx.AsyncClient()

        def headers(key):
            return {"idempotency-key": key or llmtrace.current_idempotency_key() or ""}

        def blocking(item="a", key=None):
            return client.get(provider.url, headers=headers(key)).raise_for_status().status_code

        async def asynchronous(item="a", key=None):
            response = await async_client.get(provider.url, headers=headers(key))
            return response.raise_for_status().status_code

        def make(**options):
            guard = llmtrace.guard_tool(name="fetch", **options)
            if request.param == "sync":
                return guard(blocking)
            tool = guard(asynchronous)
            return lambda *args: llmtrace.carry(
                lambda: runner.get_loop().run_until_complete(tool(*args))
            )()

        yield make


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    # On a loaded machine a thread needs longer to notice that its call was cut.
    monkeypatch.setattr("llmtrace._tool_runs.UNWIND_SECONDS", 0.5)


@pytest.mark.parametrize("fault", [STALL, Reply(status=503)], ids=["timeout", "5xx"])
def test_a_query_is_retried_twice(fault, fetch, seen, provider):
    provider.script(fault, fault, Reply())
    assert fetch(kind="query", timeout=0.4)() == 200
    assert provider.request_count == 3
    assert (
        seen.count("tool_calls_total")
        == seen.count("tool_calls_total", tool="fetch", outcome="ok")
        == 1
    )
    assert len(seen.logs("target='tool/fetch'")) == len(seen.events("llmtrace.retry")) == 2


def test_a_query_that_keeps_hanging_times_out(fetch, seen, provider):
    provider.script(STALL)
    with pytest.raises(llmtrace.ToolTimeout) as caught:
        fetch(kind="query", timeout=0.3)()
    assert llmtrace.failure(caught.value) == llmtrace.Failure("total_timeout", "", True)
    assert provider.request_count == 3
    assert seen.count("tool_calls_total", outcome="total_timeout") == 1


@pytest.mark.parametrize(
    ("kind", "status"), [("query", 404), ("query", 429), (None, 503), ("write", 503)]
)
def test_what_is_not_retried(kind, status, fetch, seen, provider):
    provider.script(Reply(status=status))
    with pytest.raises(httpx.HTTPStatusError):
        fetch(kind=kind)()
    assert provider.request_count == 1


def test_a_write_that_timed_out_has_an_unknown_outcome(fetch, seen, provider):
    provider.script(STALL)
    with pytest.raises(llmtrace.ToolTimeout, match="outcome unknown") as caught:
        fetch(kind="write", timeout=0.3)()
    assert caught.value.outcome_unknown
    assert not llmtrace.failure(caught.value).retryable
    assert provider.request_count == 1


@pytest.mark.parametrize("key", ["key", lambda item: f"order-{item}"])
def test_a_write_with_a_key_repeats_it(key, fetch, seen, provider):
    provider.script(Reply(status=500), Reply())
    write = fetch(kind="write", idempotency_key=key)
    write("a"), write("b")
    first, retry, later = (request.headers["idempotency-key"] for request in provider.requests)
    assert "" != first == retry != later


def test_a_write_whose_first_attempt_may_have_landed_stays_unknown(fetch, seen, provider):
    provider.script(STALL, Reply(status=500))
    with pytest.raises(llmtrace.ToolTimeout, match="outcome unknown"):
        fetch(kind="write", timeout=0.3, idempotency_key="key")()


def test_a_tool_is_held_to_the_budget(fetch, seen, provider):
    provider.script(STALL)
    query = fetch(kind="query")
    with llmtrace.budget(30, tool_seconds=0.4):
        with pytest.raises(llmtrace.ToolTimeout):
            query()
        with pytest.raises(llmtrace.Refused):
            query()
    assert provider.request_count == 1
    assert seen.count("tool_calls_total", outcome="budget") == 2


def test_ten_failures_open_a_tools_breaker(fetch, seen, provider):
    provider.script(Reply(status=500))
    tool = fetch()
    for error in [httpx.HTTPStatusError] * 10 + [llmtrace.Refused]:
        with pytest.raises(error):
            tool()
    assert provider.request_count == 10
    assert seen.gauge("breaker_state", breaker="tool/fetch") == 2


def test_a_function_that_is_still_running_is_not_retried(seen):
    runs, release = [], threading.Event()

    @llmtrace.guard_tool(kind="query", timeout=0.05)
    def hang():
        runs.append(1)
        release.wait(30)

    with pytest.raises(llmtrace.ToolTimeout):
        hang()
    release.set()
    assert runs == [1]


def test_work_that_a_failed_tool_left_behind_has_no_deadline(seen, provider):
    @llmtrace.guard_tool(timeout=0.2)
    def start():
        raise ValueError(llmtrace.carry(httpx.get))

    with pytest.raises(ValueError, match="get") as caught:
        start()
    time.sleep(0.2)
    assert caught.value.args[0](provider.url).is_success


def test_an_object_with_an_async_call_is_cut(seen):
    class Tool:
        async def __call__(self):
            await asyncio.sleep(30)

    with pytest.raises(llmtrace.ToolTimeout):
        asyncio.run(llmtrace.guard_tool(timeout=0.01)(Tool())())


def test_a_blocking_tool_class_is_not_run_twice_and_bad_arguments_are_no_outage(seen, provider):
    agents = pytest.importorskip("langchain.agents")
    from langchain_core.tools import BaseTool
    from pydantic import BaseModel

    from llmtrace.langchain import GuardTools

    runs = []

    class Query(BaseModel):
        query: str

    class Search(BaseTool):
        args_schema: type = Query

        def _run(self, query: str) -> str:
            runs.append(query)
            time.sleep(1.5)

    search = Search(
        name="search", description="Search.", metadata={"kind": "query", "timeout": 0.3}
    )
    calls = [
        Reply("", tool_calls=[ToolCall("search", arguments)]) for arguments in ({}, {"query": "q"})
    ]
    provider.script(*calls, Reply())
    agent = agents.create_agent(chat_openai(provider.url), [search], middleware=[GuardTools()])
    asyncio.run(agent.ainvoke({"messages": ["Find q."]}))
    assert runs == ["q"]
    assert seen.count("tool_calls_total", outcome="client_error") == 1


def test_a_tool_of_no_kind_runs_in_place_and_is_not_cut(seen):
    @llmtrace.guard_tool
    def where():
        time.sleep(0.3)
        return threading.current_thread()

    with llmtrace.budget(0.2):
        assert where() is threading.current_thread()
    assert seen.count("stage_seconds_count", stage="where", kind="tool") == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"kind": "read"}, "kind is 'read'"),
        ({"timeout": 0}, "timeout is 0"),
        ({"idempotency_key": "id"}, r"parameters \(item\)"),
    ],
)
def test_a_bad_argument_is_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        llmtrace.guard_tool(**options)(lambda item: item)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("declared", "status", "runs"),
    [
        ({"kind": "query", "timeout": 0.05}, "timed_out", 1),
        ({"kind": "write", "timeout": 0.05}, "outcome_unknown", 1),
        ("decorated", "timed_out", 1),
        ("no time", "skipped", 0),
    ],
)
def test_an_agent_is_told_and_plans_on(declared, status, runs, asynchronous, seen, provider):
    agents = pytest.importorskip("langchain.agents")
    from langchain_core.tools import tool

    from llmtrace.langchain import GuardTools

    started = []

    def search(query: str) -> str:
        """Search."""
        started.append(query)
        time.sleep(1.5)
        return "found"

    search = tool(
        llmtrace.guard_tool(kind="query", timeout=0.05)(search)
        if declared == "decorated"
        else search
    )
    search.metadata = declared if isinstance(declared, dict) else None
    provider.script(Reply("", tool_calls=[ToolCall("search", {"query": "q"})]), Reply("Sorry."))
    agent = agents.create_agent(chat_openai(provider.url), [search], middleware=[GuardTools()])
    question = {"messages": ["Find q."]}
    with llmtrace.budget(60, tool_seconds=5 if runs else 0.01):
        llmtrace.guard_tool(time.sleep)(0.02)
        result = asyncio.run(agent.ainvoke(question)) if asynchronous else agent.invoke(question)

    assert result["messages"][-1].text == "Sorry."
    assert json.loads(provider.requests[-1].json["messages"][-1]["content"])["status"] == status
    assert len(started) == runs
    assert seen.count("tool_calls_total", tool="search") == 1
