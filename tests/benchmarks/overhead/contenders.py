"""Who is measured, and how each is turned on."""

from importlib import import_module
from typing import NamedTuple


class Peer(NamedTuple):
    title: str
    # For each library, the instrumentor as "module:class".
    instrumentors: dict[str, str]


def _instrumentors(package, langchain="LangChain"):
    names = {"openai": "OpenAI", "anthropic": "Anthropic", "langchain": langchain}
    return {library: f"{package}.{library}:{name}Instrumentor" for library, name in names.items()}


PEERS = {
    "otel": Peer(
        "OpenTelemetry GenAI",
        _instrumentors("opentelemetry.instrumentation.genai")
        | {"httpx": "opentelemetry.instrumentation.httpx:HTTPXClientInstrumentor"},
    ),
    "openllmetry": Peer(
        "OpenLLMetry", _instrumentors("opentelemetry.instrumentation", "Langchain")
    ),
    "openinference": Peer("OpenInference", _instrumentors("openinference.instrumentation")),
}
OURS = {"llmtrace": "llmtrace", "enforcing": "llmtrace enforcing"}
# The control is a second bare process: what it seems to add is the noise.
TITLES = {"control": "bare again"} | {name: peer.title for name, peer in PEERS.items()} | OURS

CONTENT_OFF = {
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "NO_CONTENT",
    "TRACELOOP_TRACE_CONTENT": "false",
    "OPENINFERENCE_HIDE_INPUTS": "true",
    "OPENINFERENCE_HIDE_OUTPUTS": "true",
    "OPENINFERENCE_HIDE_EMBEDDINGS_TEXT": "true",
    "OPENINFERENCE_HIDE_EMBEDDINGS_VECTORS": "true",
}


def applies(contender, library):
    return contender not in PEERS or library in PEERS[contender].instrumentors


def turn_on(contender, library):
    if contender in OURS:
        import_module("llmtrace.auto")
    elif contender in PEERS:
        module, name = PEERS[contender].instrumentors[library].split(":")
        try:
            instrumentor = getattr(import_module(module), name)
        except ModuleNotFoundError as error:
            raise SystemExit(f"{error}: install tests/benchmarks/peers.txt") from None
        instrumentor().instrument()


def enforced(call):
    import llmtrace

    def call_within_limits():
        with llmtrace.budget(75), llmtrace.policy("agent"):
            call()

    return call_within_limits


def enforced_async(call):
    import llmtrace

    async def call_within_limits():
        async with llmtrace.budget(75), llmtrace.policy("agent"):
            await call()

    return call_within_limits
