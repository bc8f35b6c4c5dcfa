"""The three ways to call a model and a tool. Waits are the incident's seconds x `scale`."""

import asyncio
import random
from contextlib import aclosing
from time import monotonic
from unittest.mock import patch

import httpx
import openai
from langchain_openai import ChatOpenAI
from msgspec import structs

import llmtrace
from llmtrace._core.policy import PRESETS, TOOL_RULES, TOOL_TIMEOUTS
from llmtrace._core.retry import RetryAllowance
from llmtrace._core.rule_of_thumb import RuleOfThumb
from llmtrace.asgi import BudgetMiddleware
from llmtrace.langchain import ModelClient
from tests.benchmarks.incident.scenario import TOOLS

BUDGET = 75
RULE_DURATIONS = (
    *("connect", "first_token_floor", "first_token_ceiling", "idle_floor", "idle_ceiling"),
    *("total", "total_unstreamed", "base_wait", "max_wait"),
    *("breaker_open_for", "breaker_failures_within"),
)


class Degraded(Exception):
    """A step gave up, and the user is told that the answer is not whole."""


class Setup:
    """`run(work)` is the task's outermost limit, and `ask` and `use` are its steps."""

    def __init__(self, app, url, scale, **model_options):
        self.scale = scale
        options = {"stream_chunk_timeout": 120 * scale} | model_options
        self.llm = ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key="unused", **options)
        self._tools = httpx.AsyncClient(base_url=url, limits=httpx.Limits(max_connections=None))
        for name in ("INITIAL_RETRY_DELAY", "MAX_RETRY_DELAY"):
            seconds = getattr(openai._base_client, name) * scale
            patch.object(openai._base_client, name, seconds).start()

    async def fetch(self, task, step, timeout=None):
        response = await self._tools.post("/", json={"task": task, "step": step}, timeout=timeout)
        return response.raise_for_status().json()["text"]


class Incident(Setup):
    """Set-up a. What fails is a 500."""

    def __init__(self, app, url, scale):
        super().__init__(app, url, scale, timeout=45 * scale)

    async def run(self, work):
        return await asyncio.wait_for(work, 60 * self.scale)

    async def ask(self, prompt):
        return "".join([chunk.content async for chunk in self.llm.astream(prompt)])

    async def use(self, task, step):
        return await self.fetch(task, step, timeout=30 * self.scale)


class TunedByHand(Setup):
    """Set-up b. The SDK's own retries stay on, and deal with 429 and 503."""

    def __init__(self, app, url, scale):
        # On Python 3.11, LangChain's own chunk timer can swallow the cancellation of ours.
        super().__init__(app, url, scale, stream_chunk_timeout=None)
        self._first_token = RuleOfThumb(floor=8 * scale, ceiling=20 * scale, initial=15 * scale)

    async def run(self, work):
        try:
            return await asyncio.wait_for(work, BUDGET * self.scale)
        except (TimeoutError, openai.APIError, httpx.HTTPError) as error:
            raise Degraded(type(error).__name__) from error

    async def ask(self, prompt):
        parts = []
        try:
            await self._stream(prompt, parts)
        except TimeoutError:
            if parts:
                raise
            await self._stream(prompt, parts)
        return "".join(parts)

    async def _stream(self, prompt, parts):
        start, finished = monotonic(), False
        async with (
            asyncio.timeout(self._first_token.limit(len(prompt))) as limit,
            aclosing(self.llm.astream(prompt)) as chunks,
        ):
            async for chunk in chunks:
                finished |= "finish_reason" in chunk.response_metadata
                if chunk.content:
                    if not parts:
                        self._first_token.observe(len(prompt), monotonic() - start)
                    parts.append(chunk.content)
                    limit.reschedule(asyncio.get_running_loop().time() + 30 * self.scale)
        if not finished:
            raise Degraded("truncated")

    async def use(self, task, step):
        for retry in range(2):
            try:
                return await self.fetch(task, step, timeout=5 * self.scale)
            except httpx.HTTPError:
                await asyncio.sleep(random.uniform(0, 0.5 * 2**retry) * self.scale)
        return await self.fetch(task, step, timeout=5 * self.scale)


class WithLlmtrace(Setup):
    """Set-up c. Apart from the scaling, every value is llmtrace's default."""

    def __init__(self, app, url, scale):
        super().__init__(app, url, scale)
        llmtrace.instrument(policies={"agent": _scaled(PRESETS["agent"].rules, scale)})
        _scale_what_has_no_setting(scale)
        app.add_middleware(BudgetMiddleware, seconds=BUDGET * scale)
        self._client = ModelClient(self.llm, policy="agent")
        timeout = TOOL_TIMEOUTS["query"] * scale
        self._guarded = {
            name: llmtrace.guard_tool(self.fetch, kind="query", timeout=timeout, name=name)
            for name in TOOLS
        }

    async def run(self, work):
        try:
            return await work
        except (llmtrace.StreamInterrupted, llmtrace.ToolTimeout, llmtrace.Refused) as error:
            raise Degraded(error.reason) from error

    async def ask(self, prompt):
        return await self._client.acall(prompt)

    async def use(self, task, step):
        return await self._guarded[step](task, step)


def _scaled(rules, scale):
    return {name: getattr(rules, name) * scale for name in RULE_DURATIONS}


def _scale_what_has_no_setting(scale):
    class ScaledAllowance(RetryAllowance):
        def count_call(self, now):
            super().count_call(now / scale)

        def take(self, now):
            return super().take(now / scale)

    patch("llmtrace._breakers.RetryAllowance", ScaledAllowance).start()
    for name, seconds in _scaled(TOOL_RULES, scale).items():
        structs.force_setattr(TOOL_RULES, name, seconds)


SETUPS = {"a": Incident, "b": TunedByHand, "c": WithLlmtrace}
