"""The soak's traffic: every kind of call, with every way of going wrong."""

import asyncio
import importlib
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from itertools import count, product
from typing import NamedTuple

import anthropic
import httpx
import httpx2
import openai
from langchain_openai import ChatOpenAI

import llmtrace
from llmtrace._tables import MAX_ENTRIES
from llmtrace.testing import Reply

THREADS, TASKS = 6, 8
# Far above a healthy reply's time, so that only a scripted stall meets it.
PATIENCE = 0.25
TEXT = "one two three four five six"
REPLIES = {
    "ok": Reply(TEXT),
    "gzip": Reply(TEXT, compress="gzip", split=64),
    "paced": Reply(TEXT, gap=0.002),
    "400": Reply(status=400),
    "429": Reply(status=429, retry_after=0),
    "503": Reply(status=503),
    "silent": Reply(TEXT, fault="stall"),
    "garbage": Reply(body=[b"\xff\x00data: {", b"]\n\n"], content_type="text/event-stream"),
    **{
        fault: Reply(TEXT, fault=fault, after=2) for fault in ("stall", "drop", "truncate", "error")
    },
    "reset": Reply(fault="reset"),
}
# The clients that cost least carry most of the volume.
CLIENTS = {"httpx": 6, "httpx2": 6, "plain": 2, "openai": 1, "anthropic": 1, "langchain": 1}
# A reply, and what the caller does with it.
SCENES = [
    *[("ok", "read")] * 8,
    *((reply, "read") for reply in REPLIES if reply != "ok"),
    ("paced", "break off"),
    ("paced", "never read"),
    ("silent", "cancel"),
    ("stall", "cancel"),
    ("503", "outage"),
    ("ok", "new name"),
]
GUARDS = ("observe", "budget", "policy", "tool")
# Whether it is streamed, and whether it is async.
MODES = list(product((False, True), repeat=2))
EXPECTED = (
    httpx.HTTPError,
    httpx2.HTTPError,
    openai.OpenAIError,
    anthropic.AnthropicError,
    llmtrace.Refused,
    TimeoutError,
)
# What the SDKs themselves raise for a 200 whose body is not a reply.
UNREADABLE = (ValueError, TypeError, AttributeError)


class Call(NamedTuple):
    client: str
    reply: str
    handling: str
    guard: str
    stream: bool
    asynchronous: bool


def respond(request):
    return REPLIES[request.headers["x-reply"]]


def deck():
    """Every combination that makes sense, reshuffled for ever."""
    clients = [client for client, weight in CLIENTS.items() for _ in range(weight)]
    calls = [
        Call(client, reply, handling, guard, stream, asynchronous)
        for client, (reply, handling), guard, (stream, asynchronous) in product(
            clients, SCENES, GUARDS, MODES
        )
        if (stream or handling not in ("break off", "never read"))
        and (asynchronous or handling != "cancel")
        # llmtrace leaves this body alone, and httpx keeps its connection for ever.
        and (client, handling, guard) != ("plain", "never read", "observe")
    ]
    chance = random.Random(0)
    yield from chance.sample(calls, 200)  # The usual names get their labels first.
    # Tables kept by model name grow up to a bound, which has to be reached during warm-up.
    for _ in range(MAX_ENTRIES):
        yield Call("httpx", "ok", "new name", chance.choice(GUARDS), *chance.choice(MODES))
    while True:
        yield from chance.sample(calls, len(calls))


class Traffic:
    """Long-lived clients, as in a service: a connection that leaks stays in their pools."""

    def __init__(self, url):
        self.surprises = set()
        self.stranded = 0
        self._numbers = count()
        self._clients = {False: self._connect(url, ""), True: self._connect(url, "Async")}
        self._langchain = ChatOpenAI(
            base_url=url,
            api_key="unused",
            max_retries=0,
            http_client=self._clients[False]["httpx2"],
            http_async_client=self._clients[True]["httpx2"],
        )

    @staticmethod
    def _connect(url, prefix):
        clients = {}
        for name in "httpx", "httpx2":
            http = importlib.import_module(name)
            limits = http.Limits(max_connections=None, max_keepalive_connections=2)
            clients[name] = getattr(http, f"{prefix}Client")(base_url=url, limits=limits)
        options = {"base_url": url, "api_key": "unused", "http_client": clients["httpx2"]}
        return clients | {
            "plain": clients["httpx"],
            "openai": getattr(openai, f"{prefix}OpenAI")(**options, max_retries=1),
            "anthropic": getattr(anthropic, f"{prefix}Anthropic")(**options, max_retries=0),
        }

    async def run(self, calls):
        """Blocking calls on threads, beside async ones on this loop."""
        awaited = iter([call for call in calls if call.asynchronous])

        async def take_calls():
            for call in awaited:
                await self._attempt_async(call)

        with ThreadPoolExecutor(THREADS) as pool:
            in_thread = partial(asyncio.get_running_loop().run_in_executor, pool, self._attempt)
            await asyncio.gather(
                *(in_thread(call) for call in calls if not call.asynchronous),
                *(take_calls() for _ in range(TASKS)),
            )
        await self._close_stranded()

    async def _close_stranded(self):
        """With or without llmtrace, httpcore 1 loses a connection cancelled just as it opens."""
        for connection in self._clients[True]["httpx"]._transport._pool.connections:
            if connection.info().endswith("NEW, Request Count: 0"):
                self.stranded += 1
                await connection.aclose()

    def _attempt(self, call):
        try:
            with ExitStack() as stack:
                for block in _blocks(call):
                    stack.enter_context(block)
                _as_tool(call, self._make)(call)
        except Exception as error:
            self._judge(call, error)

    async def _attempt_async(self, call):
        async def guarded():
            async with AsyncExitStack() as stack:
                for block in _blocks(call):
                    await stack.enter_async_context(block)
                await _as_tool(call, self._make_async)(call)

        try:
            await asyncio.wait_for(guarded(), PATIENCE / 5 if call.handling == "cancel" else None)
        except Exception as error:
            self._judge(call, error)

    def _judge(self, call, error):
        unreadable = call.reply in ("garbage", "truncate", "error")
        if not isinstance(error, EXPECTED + (UNREADABLE if unreadable else ())):
            self.surprises.add(f"{call} raised {error!r:.200}")

    def _make(self, call):
        opened = self._open(call)
        if call.stream and call.handling != "never read":
            with closing(opened):
                for _ in opened.iter_bytes() if hasattr(opened, "iter_bytes") else opened:
                    if call.handling == "break off":
                        break

    async def _make_async(self, call):
        opened = self._open(call)
        if not (call.client == "langchain" and call.stream):
            opened = await opened
        if call.stream and call.handling != "never read":
            try:
                pieces = opened.aiter_bytes() if hasattr(opened, "aiter_bytes") else opened
                async for _ in pieces:
                    if call.handling == "break off":
                        break
            finally:
                await (opened.aclose() if hasattr(opened, "aclose") else opened.close())

    def _open(self, call):
        """The reply or its stream; for an async call, as the client hands that over."""
        model = {"outage": "broken", "new name": f"tuned-{next(self._numbers)}"}
        body = {"model": model.get(call.handling, "steady"), "max_tokens": 16}
        messages = [{"role": "user", "content": "Count to six."}]
        headers = {"x-reply": call.reply}
        # Where nothing else would end a stall, the caller's own timeout does.
        timeout = PATIENCE if call.guard == "observe" and _stalls(call) else 30
        if call.client == "langchain":
            method = ("a" if call.asynchronous else "") + ("stream" if call.stream else "invoke")
            send = getattr(self._langchain, method)
            return send(messages, **body, extra_headers=headers, timeout=timeout)
        body |= {"messages": messages, "stream": call.stream}
        client = self._clients[call.asynchronous][call.client]
        if call.client in ("openai", "anthropic"):
            api = client.chat.completions if call.client == "openai" else client.messages
            return api.create(**body, extra_headers=headers, timeout=timeout)
        path = f"/orders/{next(self._numbers)}" if call.client == "plain" else "/chat/completions"
        request = client.build_request("POST", path, json=body, headers=headers, timeout=timeout)
        return client.send(request, stream=call.stream)


def _stalls(call):
    return REPLIES[call.reply].fault == "stall"


def _blocks(call):
    seconds = PATIENCE if _stalls(call) else 30
    if call.guard == "budget":
        return [llmtrace.budget(seconds, on_warning=lambda _: None), llmtrace.stage("answer")]
    if call.guard == "policy":
        limits = {"first_token": seconds, "idle": seconds, "total": 2 * seconds}
        # A policy does not cut a call that is not to a model, so there is a budget as well.
        return [
            llmtrace.budget(4 * seconds),
            llmtrace.policy("agent", **limits, max_wait=0.01, breaker_open_for=0.2),
        ]
    return [llmtrace.budget(2 * seconds)] if call.guard == "tool" else []


def _as_tool(call, function):
    if call.guard != "tool":
        return function
    timeout = PATIENCE if _stalls(call) else 30
    # Faults go to a tool of their own, whose breaker would otherwise refuse the healthy calls.
    name = "steady" if call.reply == "ok" else f"shaky {call.reply}"
    return llmtrace.guard_tool(function, kind="write", timeout=timeout, name=name)
