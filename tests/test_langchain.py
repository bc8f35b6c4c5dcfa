"""LangChain and LangGraph runs as parent spans, with no callback passed."""

import asyncio
import time
import uuid

import httpx
import pytest
from opentelemetry import trace

import llmtrace
from llmtrace.testing import Reply, ToolCall
from tests.clients import BODY, CHAT, chat_openai

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda, RunnableParallel
from langchain_core.tools import tool


async def drain(items):
    return [item async for item in items]


STYLES = {
    "invoke": lambda runnable, value: runnable.invoke(value),
    "stream": lambda runnable, value: list(runnable.stream(value)),
    "batch": lambda runnable, value: runnable.batch([value, value]),
    "ainvoke": lambda runnable, value: asyncio.run(runnable.ainvoke(value)),
    "astream": lambda runnable, value: asyncio.run(drain(runnable.astream(value))),
    "abatch": lambda runnable, value: asyncio.run(runnable.abatch([value, value])),
    "events": lambda runnable, value: asyncio.run(
        drain(runnable.astream_events(value, version="v2"))
    ),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["ChatOpenAI", "ChatAnthropic"])
def test_a_chain_is_the_parent_of_its_call(name, style, seen, connect):
    chain = ChatPromptTemplate([("user", "{question}")]) | connect(name).client
    STYLES[style](chain.with_config(run_name="answer"), {"question": "Why?"})
    runs = 2 if "batch" in style else 1
    assert [seen.ancestors(span) for span in seen.attempts] == [["invoke_workflow answer"]] * runs
    assert len({span.context.trace_id for span in seen.spans}) == runs
    assert seen.count("calls_total") == runs
    assert seen.count("tokens_total", type="input") == 10 * runs
    assert seen.started == len(seen.spans)


@pytest.mark.parametrize("style", ["stream", "astream"])
def test_the_applications_handler_gets_every_token(style, seen, provider):
    tokens = []

    class Handler(BaseCallbackHandler):
        def on_llm_new_token(self, token, **_):
            tokens.append(token)

    provider.script(Reply("one two three"))
    STYLES[style](chat_openai(provider.url, callbacks=[Handler()]), "Count.")
    assert "".join(tokens) == "one two three"


def test_a_run_id_may_be_a_string(seen, provider):
    assert list(chat_openai(provider.url).stream("Hi", {"run_id": str(uuid.uuid4())}))
    assert seen.outcomes == ["ok"]


@pytest.mark.parametrize("style", STYLES)
def test_an_agent_with_its_tools_is_one_trace(style, seen, provider):
    class Index(BaseRetriever):
        def _get_relevant_documents(self, query):
            httpx.get(provider.url)
            return []

    @tool
    def search(query: str) -> str:
        """Search."""
        with seen.tracer.start_as_current_span("the application's"), llmtrace.stage("rank"):
            return str(Index().invoke(query))

    def respond(request):
        first = request.model and len(request.json["messages"]) == 1
        return Reply("", tool_calls=[ToolCall("search", {"query": "q"})]) if first else Reply()

    provider.respond = respond
    with llmtrace.budget(60):
        STYLES[style](
            create_agent(chat_openai(provider.url), [search], name="helper"), {"messages": ["Hi"]}
        )

    top = ["invoke_agent helper", "request"]
    assert {tuple(seen.ancestors(span)) for span in seen.attempts} == {
        ("invoke_workflow model", *top)
    }
    inside = [
        "retrieval Index",
        "rank",
        "the application's",
        "execute_tool search",
        "invoke_workflow tools",
    ]
    runs = 2 if "batch" in style else 1
    assert [seen.ancestors(span) for span in seen.spans if span.name == "GET"] == [
        inside + top
    ] * runs
    assert seen.count("tool_calls_total", tool="search", outcome="ok") == runs


def test_a_finished_run_is_no_longer_current(seen, provider):
    async def main():
        with seen.tracer.start_as_current_span("outer") as outer:
            for _ in range(3):
                await RunnableLambda(str).ainvoke(1)
            assert trace.get_current_span() is outer
        RunnableLambda(str).invoke(1)
        assert not trace.get_current_span().get_span_context().is_valid
        httpx.post(provider.url + CHAT, json=BODY)

    asyncio.run(main())
    assert seen.attempts[0].parent is None


def test_a_budget_follows_langchains_threads(seen):
    found = RunnableLambda(lambda _: llmtrace.current_budget())
    with llmtrace.budget(30) as budget:
        assert RunnableParallel(a=found, b=found).batch([1, 2]) == [{"a": budget, "b": budget}] * 2


def test_several_prompts_are_each_counted_once(seen, provider):
    llm, prompts = chat_openai(provider.url), [[HumanMessage("Hi")]] * 3
    llm.generate(prompts)
    asyncio.run(llm.agenerate(prompts))
    assert seen.count("calls_total") == len(seen.spans) == 6


def test_an_answer_from_the_cache_is_no_call(seen, provider):
    llm = chat_openai(provider.url, cache=InMemoryCache())
    llm.invoke("Hi"), llm.invoke("Hi")
    assert seen.count("calls_total") == provider.request_count == 1


class Local(BaseChatModel):
    """A model that makes no HTTP call."""

    model: str = "local"
    _llm_type = "local"

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        usage = {"input_tokens": 7, "output_tokens": 2, "total_tokens": 9}
        for wait, text, used in ((0, "", None), (0.7, "one", None), (0.3, " two", usage)):
            time.sleep(wait)
            yield ChatGenerationChunk(message=AIMessageChunk(text, usage_metadata=used))

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        if messages[0].content == "fail":
            raise TimeoutError
        return ChatResult(generations=[ChatGeneration(message=AIMessageChunk("whole"))])


@pytest.mark.parametrize("style", ["stream", "astream"])
def test_a_model_that_bypasses_httpx_is_timed_from_its_callbacks(style, seen):
    with llmtrace.budget(60) as budget:
        STYLES[style](Local(), "Hi")
    assert 0.7 <= seen.attempt["llmtrace.first_token"] < 1.0
    assert 0.3 <= seen.attempt["llmtrace.idle"] < 0.7
    assert seen.attempt["llmtrace.total"] >= 1.0
    assert seen.ancestors(seen.span("chat local")) == ["request"]
    assert seen.count("tokens_total", model="local") == 9
    assert budget.spent["model local"] >= 1.0


def test_a_model_with_an_api_of_its_own_is_no_tool(seen, provider):
    llmtrace.instrument(exclude_hosts=["*"])
    provider.script(Reply(first_token=0.3))
    with llmtrace.budget(60, tool_seconds=0.1) as budget:
        chat_openai(provider.url).invoke("Hi")
    assert set(budget.spent) == {"model m", "unaccounted"}


def test_such_a_models_failure_is_named(seen):
    with pytest.raises(TimeoutError):
        Local().invoke("fail")
    assert seen.count("calls_total", outcome="total_timeout") == 1


def test_a_stream_that_is_closed_early_is_not_a_failure(seen, provider):
    provider.script(Reply(gap=0.2))
    chunks = (RunnableLambda(str) | chat_openai(provider.url)).stream("Hi")
    next(chunks)
    chunks.close()
    assert all(span.status.is_ok for span in seen.spans)
    assert seen.started == len(seen.spans)


def test_a_cancelled_agent_leaves_no_span_open(seen, provider):
    @tool
    async def wait(query: str) -> str:
        """Wait."""
        waiting.set()
        await asyncio.sleep(30)

    async def main():
        task = asyncio.create_task(agent.ainvoke({"messages": ["Hi"]}))
        await waiting.wait()
        task.cancel()
        await asyncio.wait([task])

    waiting = asyncio.Event()
    provider.script(Reply("", tool_calls=[ToolCall("wait", {"query": "q"})]))
    agent = create_agent(chat_openai(provider.url), [wait])
    asyncio.run(main())
    assert seen.started == len(seen.spans)
    assert seen.count("tool_calls_total", outcome="cancelled") == 1
