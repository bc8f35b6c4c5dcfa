"""The demo's requests. Each docstring is printed above its waterfall."""

import logging
import sys
import time
from contextlib import suppress

import openai
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import SecretStr
from rich.console import Console

import llmtrace
from llmtrace._cli.summary import print_phases, print_waterfall
from llmtrace._serve import snapshot
from llmtrace.langchain import ModelClient
from llmtrace.testing import FakeProvider, Reply, ToolCall

ANSWER = "Your order left the warehouse this morning, and should arrive on Tuesday."
HEALTHY = Reply(ANSWER, first_token=0.3, gap=0.02, input_tokens=180)


class Scenes:
    def __init__(self, provider: FakeProvider) -> None:
        self.provider = provider
        self.client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="unused")
        self.llm = ChatOpenAI(
            model="agent-model",
            base_url=f"{provider.url}/v1",
            api_key=SecretStr("unused"),
            streaming=True,
            stream_usage=True,
        )

    def ask(self, model: str = "chat-model") -> None:
        for _ in self.client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "Where is my order?"}],
            stream=True,
            stream_options={"include_usage": True},
        ):
            pass

    def hidden_retry(self) -> None:
        """One import: the SDK retries a 429 unseen, and llmtrace shows it."""
        self.provider.script(Reply(status=429, retry_after=0.4), HEALTHY)
        self.ask()

    def agent(self) -> None:
        """A LangChain agent is one trace, with no callback to pass."""

        @tool
        def find_order(number: int) -> str:
            """Look up an order."""
            time.sleep(0.25)
            return "shipped"

        lookup = Reply("", tool_calls=[ToolCall("find_order", {"number": 7})], first_token=0.3)
        self.provider.script(lookup, HEALTHY)
        support = create_agent(self.llm, [find_order], name="support")
        support.invoke({"messages": [{"role": "user", "content": "Where is order 7?"}]})

    def slow_stage(self) -> None:
        """A budget warns at 70%, and shows that the model was not the slow part."""
        self.provider.script(HEALTHY)
        with llmtrace.budget(2.5, name="answer"):
            with llmtrace.stage("load history"):
                time.sleep(1.1)
            time.sleep(0.4)
            self.ask()

    def stall(self) -> None:
        """A policy cuts a stream of only keep-alives, and retries before the caller notices."""
        self.provider.script(Reply(fault="stall", keep_alive=0.1), HEALTHY)
        with llmtrace.policy("agent", first_token=0.6):
            self.ask()

    def broken_stream(self) -> None:
        """A stream stops half-way. ModelClient starts it again, and never passes off half."""
        self.provider.script(
            Reply(ANSWER, first_token=0.2, gap=0.03, fault="truncate", after=6), HEALTHY
        )
        with llmtrace.stage("stream the answer"):
            ModelClient(self.llm).call("Where is my order?")

    def outage(self) -> None:
        """In an outage the breaker opens and refuses at once, then closes after its probes."""
        brief = llmtrace.policy("agent", max_attempts=1, breaker_min_calls=4, breaker_open_for=0.5)
        self.provider.script(Reply(status=503, headers_delay=0.08))
        with llmtrace.stage("outage"), brief:
            for _ in range(6):
                with suppress(openai.APIError):
                    self.ask("flaky-model")
            self.provider.script(Reply("Back.", first_token=0.08))
            with llmtrace.stage("provider recovers"):
                time.sleep(0.5)
            for _ in range(3):
                self.ask("flaky-model")


def play() -> None:
    console = Console(highlight=False)
    lines = logging.StreamHandler(sys.stdout)
    lines.setFormatter(logging.Formatter("log: %(message)s"))
    logging.getLogger("llmtrace").addHandler(lines)
    llmtrace.instrument()
    with FakeProvider() as provider:
        demo = Scenes(provider)
        for scene in (
            demo.hidden_retry,
            demo.agent,
            demo.slow_stage,
            demo.stall,
            demo.broken_stream,
            demo.outage,
        ):
            console.print(f"\n{scene.__doc__}", style="bold", markup=False)
            scene()
            latest = max(snapshot.take().status.requests, key=lambda request: request.unix_time)
            print_waterfall(latest, console)
    console.print()
    print_phases(snapshot.take(), console)
