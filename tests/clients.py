"""The real SDKs behind one interface: `ask(stream=True)` returns the answer's text."""

import asyncio
import contextvars
import inspect
from dataclasses import dataclass
from typing import Any

import httpx
import pytest

MESSAGES = [{"role": "user", "content": "Hello?"}]
BODY = {"model": "m", "messages": MESSAGES, "stream": True}
CHAT = "/v1/chat/completions"


def both(*names):
    return [f"{name}{suffix}" for name in names for suffix in ("", "-async")]


@dataclass
class Sdk:
    client: Any
    # (stream, model) -> a reply or a stream, or an awaitable of either
    call: Any
    text_of: Any
    timeout: Any = None
    connection_error: Any = None
    base_error: Any = None
    runner: Any = None

    def ask(self, stream=True, model="m", each=lambda text: None):
        if self.runner:
            return self.run(self.aask(stream, model, each))
        reply = self.call(stream, model)
        texts = []
        for item in reply if stream else [reply]:
            texts.append(self.text_of(item) or "")
            each(texts[-1])
        return "".join(texts)

    async def aask(self, stream=True, model="m", each=lambda text: None):
        reply = self.call(stream, model)
        reply = await reply if inspect.isawaitable(reply) else reply
        if not stream:
            return self.text_of(reply)
        texts = []
        async for item in reply:
            texts.append(self.text_of(item) or "")
            each(texts[-1])
        return "".join(texts)

    def run(self, coroutine):
        return self.runner.run(coroutine, context=contextvars.copy_context())


def _errors(package):
    if issubclass(package.DefaultHttpxClient, httpx.Client):
        # Those releases let the HTTP client's errors out of a stream as they are.
        return (
            (package.APITimeoutError, httpx.ReadTimeout),
            (package.APIConnectionError, httpx.RemoteProtocolError),
            package.APIError,
        )
    return package.APITimeoutError, package.APIConnectionError, package.APIError


def _openai(url, asynchronous, **options):
    openai = pytest.importorskip("openai")
    kind = openai.AsyncOpenAI if asynchronous else openai.OpenAI
    client = kind(**{"base_url": f"{url}/v1", "api_key": "unused"} | options)
    create = client.chat.completions.create

    def call(stream, model):
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        return create(model=model, messages=MESSAGES, stream=stream, **usage)

    def text_of(item):
        choice = item.choices[0] if item.choices else None
        return choice and (getattr(choice, "delta", None) or choice.message).content

    return Sdk(client, call, text_of, *_errors(openai))


def _responses(url, asynchronous, **options):
    sdk = _openai(url, asynchronous, **options)
    create = sdk.client.responses.create
    sdk.call = lambda stream, model: create(model=model, input="Hello?", stream=stream)
    sdk.text_of = lambda item: getattr(item, "delta", None) or getattr(item, "output_text", "")
    return sdk


def _anthropic(url, asynchronous, kind="Anthropic", **options):
    anthropic = pytest.importorskip("anthropic")
    options = options if kind != "Anthropic" else {"api_key": "unused"} | options
    client = getattr(anthropic, "Async" * asynchronous + kind)(base_url=url, **options)
    create = client.messages.create

    def text_of(item):
        part = item.content[0] if item.type == "message" else getattr(item, "delta", None)
        return getattr(part, "text", "")

    def call(stream, model):
        return create(model=model, messages=MESSAGES, max_tokens=99, stream=stream)

    return Sdk(client, call, text_of, *_errors(anthropic))


def _bedrock(url, asynchronous):
    pytest.importorskip("botocore")
    return _anthropic(
        url, asynchronous, "AnthropicBedrock", api_key="unused", aws_region="eu-west-1"
    )


def _gemini(url, asynchronous, **options):
    genai = pytest.importorskip("google.genai")
    import httpx2

    client = genai.Client(api_key="unused", http_options={"base_url": url, **options})
    models = client.aio.models if asynchronous else client.models

    def call(stream, model):
        generate = models.generate_content_stream if stream else models.generate_content
        return generate(model=model, contents="Hello?")

    errors = httpx2.TimeoutException, httpx2.TransportError, genai.errors.APIError
    return Sdk(client, call, lambda item: item.text, *errors)


def _interactions(url, asynchronous):
    sdk = _gemini(url, asynchronous)
    create = (sdk.client.aio if asynchronous else sdk.client).interactions.create
    sdk.call = lambda stream, model: create(model=model, input="Hello?", stream=stream)
    sdk.text_of = lambda item: (
        getattr(getattr(item, "delta", None), "text", None) or getattr(item, "output_text", "")
    )
    return sdk


def _ollama(url, asynchronous):
    ollama = pytest.importorskip("ollama")
    import httpx

    client = (ollama.AsyncClient if asynchronous else ollama.Client)(host=url)
    errors = httpx.TimeoutException, httpx.TransportError, ollama.ResponseError

    def call(stream, model):
        return client.chat(model=model, messages=MESSAGES, stream=stream)

    return Sdk(client, call, lambda item: item.message.content, *errors)


def _langchain(llm, asynchronous, package):
    ways = (llm.ainvoke, llm.astream) if asynchronous else (llm.invoke, llm.stream)
    return Sdk(
        llm, lambda stream, model: ways[stream]("Hello?"), lambda item: item.text, *_errors(package)
    )


def chat_openai(url, **options):
    langchain_openai = pytest.importorskip("langchain_openai")
    defaults = {"model": "m", "base_url": f"{url}/v1", "api_key": "unused", "stream_usage": True}
    return langchain_openai.ChatOpenAI(**defaults | options)


def _chat_openai(url, asynchronous, **options):
    return _langchain(chat_openai(url, **options), asynchronous, pytest.importorskip("openai"))


def _chat_anthropic(url, asynchronous):
    chat = pytest.importorskip("langchain_anthropic").ChatAnthropic
    llm = chat(model="m", base_url=url, api_key="unused", max_tokens=99)
    return _langchain(llm, asynchronous, pytest.importorskip("anthropic"))


_MAKERS = {
    "openai": _openai,
    "responses": _responses,
    "anthropic": _anthropic,
    "bedrock": _bedrock,
    "gemini": _gemini,
    "interactions": _interactions,
    "ollama": _ollama,
    "ChatOpenAI": _chat_openai,
    "ChatAnthropic": _chat_anthropic,
}
ALL = both(*_MAKERS)


def connect(stack, name, url, /, **options):
    name, _, asynchronous = name.partition("-")
    sdk = _MAKERS[name](options.pop("url", url), bool(asynchronous), **options)
    if asynchronous:
        sdk.runner = stack.enter_context(asyncio.Runner())
    return sdk
