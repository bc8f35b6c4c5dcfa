"""The calls that are measured. Each builder imports its SDK, and returns a function to call."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

MODEL = "gpt-4o-mini"
# In every prompt and answer, to show whether content capture is really off.
MARKER = "Ljubljana"
SENTENCE = f'The guide said: "{MARKER} is small, so walk to the café by the river".\n'


class Workload(NamedTuple):
    title: str
    library: str  # Which of a peer's instrumentations applies.
    build: Callable
    reply: str
    batch: int  # Calls in a turn: about 10 ms of them, since the machine's speed drifts.
    target: float | None = 0.5
    rounds: int = 40
    warm_up: int = 20  # Batches.
    model_calls: int = 1
    other_workers: int = 0


def _messages(size=0):
    return [{"role": "user", "content": SENTENCE * (1 + size // len(SENTENCE.encode()))}]


def _drained(open_stream):
    def call():
        for _ in open_stream():
            pass

    return call


def _drained_async(open_stream):
    async def call():
        async for _ in await open_stream():
            pass

    return call


def _awaited(send):
    async def call():
        await send()

    return call


def _openai(url, client="OpenAI"):
    import openai

    return getattr(openai, client)(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def _chat(url, client="OpenAI", size=0, **options):
    create = _openai(url, client).chat.completions.create
    return partial(create, model=MODEL, messages=_messages(size), **options)


_open_chat = partial(_chat, stream=True, stream_options={"include_usage": True})


def _chat_stream(url):
    return _drained(_open_chat(url))


def _async_chat(url):
    return _awaited(_chat(url, "AsyncOpenAI"))


def _async_chat_stream(url):
    return _drained_async(_open_chat(url, "AsyncOpenAI"))


def _responses_stream(url):
    create = _openai(url).responses.create
    return _drained(partial(create, model=MODEL, input=_messages(), stream=True))


def _embeddings(url):
    create = _openai(url).embeddings.create
    # The same bytes as by default, but the SDK makes no floats, whose cost varies by 10 ms.
    options = {"model": "text-embedding-3-small", "encoding_format": "base64"}
    return partial(create, input=[SENTENCE] * 256, **options)


def _anthropic(url, **options):
    import anthropic

    create = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages.create
    return partial(create, model="claude-bench", max_tokens=1024, messages=_messages(), **options)


def _anthropic_stream(url):
    return _drained(_anthropic(url, stream=True))


def _chat_model(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model=MODEL, base_url=f"{url}/v1", api_key="unused", max_retries=0, stream_usage=True
    )


def _langchain(url):
    return partial(_chat_model(url).invoke, SENTENCE)


def _langchain_stream(url):
    return _drained(partial(_chat_model(url).stream, SENTENCE))


def _langchain_async_stream(url):
    model = _chat_model(url)

    async def open_stream():
        return model.astream(SENTENCE)

    return _drained_async(open_stream)


def _agent(url):
    from langchain.agents import create_agent

    def weather(city: str) -> str:
        """Today's weather in a city."""
        return f"Sunny in {city}."

    def population(city: str) -> str:
        """How many people live in a city."""
        return f"300,000 in {city}."

    agent = create_agent(_chat_model(url), [weather, population])
    return partial(agent.invoke, {"messages": _messages()})


def _plain_http(url):
    import httpx

    client = httpx.Client(base_url=url)
    return lambda: client.get("/orders/7").raise_for_status()


_OpenAI = partial(Workload, library="openai", reply="short")
_Anthropic = partial(Workload, library="anthropic", reply="short")
_LangChain = partial(Workload, library="langchain", reply="short")

MAIN = {
    "short": _OpenAI("OpenAI SDK, short call", build=_chat, batch=5),
    "prompt": _OpenAI("OpenAI SDK, 200 kB prompt", build=partial(_chat, size=200_000), batch=3),
    "stream": _OpenAI(
        "OpenAI SDK, 200-chunk stream", build=_chat_stream, reply="chat-200", batch=1, target=0.1
    ),
    "langchain": _LangChain("LangChain invoke", build=_langchain, batch=4),
    "langchain-stream": _LangChain(
        "LangChain, 200-chunk stream", build=_langchain_stream, reply="chat-200", batch=1
    ),
}
WORKLOADS = MAIN | {
    "async": _OpenAI("OpenAI SDK, async short call", build=_async_chat, batch=4),
    "async-stream": _OpenAI(
        "OpenAI SDK, async 200-chunk stream",
        build=_async_chat_stream,
        reply="chat-200",
        batch=1,
        target=0.1,
    ),
    "anthropic": _Anthropic("Anthropic SDK, short call", build=_anthropic, batch=5),
    "anthropic-stream": _Anthropic(
        "Anthropic SDK, 200-chunk stream",
        build=_anthropic_stream,
        reply="messages-200",
        batch=1,
        target=0.1,
    ),
    "responses-stream": _OpenAI(
        "Responses API, 200-chunk stream",
        build=_responses_stream,
        reply="responses-200",
        batch=1,
        target=0.1,
    ),
    "long-stream": _OpenAI(
        "OpenAI SDK, 20,000-chunk stream",
        build=_chat_stream,
        reply="chat-20000",
        batch=1,
        target=0.1,
        rounds=3,
        warm_up=1,
    ),
    "huge-prompt": _OpenAI(
        "OpenAI SDK, 10 MB prompt",
        build=partial(_chat, size=10_000_000),
        batch=1,
        rounds=15,
        warm_up=3,
    ),
    "embeddings": _OpenAI(
        "OpenAI SDK, 256 embeddings of 1,536", build=_embeddings, reply="embeddings", batch=1
    ),
    "agent": _LangChain(
        "LangChain agent, 3 model and 2 tool calls",
        build=_agent,
        reply="agent",
        batch=1,
        model_calls=3,
    ),
    "langchain-async-stream": _LangChain(
        "LangChain, async 200-chunk stream",
        build=_langchain_async_stream,
        reply="chat-200",
        batch=1,
    ),
    "http": Workload(
        "httpx, not to a model", "httpx", _plain_http, "short", 20, target=None, model_calls=0
    ),
    "workers": _OpenAI(
        "OpenAI SDK, short call, one of 4 workers", build=_chat, batch=5, other_workers=3
    ),
}
