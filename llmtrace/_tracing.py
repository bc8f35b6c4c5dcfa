"""Which tracer makes llmtrace's spans. The global provider is used when set, and never set."""

import atexit
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from llmtrace._safety import after_fork, guarded, log
from llmtrace._version import __version__

SCOPE = "llmtrace", __version__, "https://opentelemetry.io/schemas/semconv-genai-dev/0.1.0-dev"
# How long a dead collector may hold up the exit.
FLUSH_MILLISECONDS = 1_500

# Its own generator: ids must not repeat after the application's random.seed(), nor disturb it.
chance = random.Random()
after_fork(chance.seed)


def new_key() -> str:
    """An idempotency key."""
    return os.urandom(16).hex()


class _IdsOnly(trace.Tracer):
    """With nowhere to export to, a span is just its ids, for logs, exemplars and `traceparent`."""

    # Sampled, or a service downstream that follows its parent would drop its own spans.
    _FLAGS = trace.TraceFlags(trace.TraceFlags.SAMPLED)

    def start_span(self, name: str, context: Context | None = None, *_: Any, **__: Any) -> Any:
        parent = trace.get_current_span(context).get_span_context()
        span_id = chance.getrandbits(64) or 1
        if parent.is_valid:
            ids = parent.trace_id, span_id, False, parent.trace_flags, parent.trace_state
            return trace.NonRecordingSpan(trace.SpanContext(*ids))
        trace_id = chance.getrandbits(128) or 1
        return trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, False, self._FLAGS))

    @contextmanager
    def start_as_current_span(self, name: str, *_: Any, **__: Any) -> Iterator[Any]:  # type: ignore[override]
        with trace.use_span(self.start_span(name), False, False, False) as span:
            yield span


IDS_ONLY = _IdsOnly()
_given: trace.TracerProvider | None = None
_exporting = False
_building = threading.RLock()


def export_if_asked() -> None:
    """Follow the OTEL_* variables. The exporter loads with the first span, not at start-up."""
    global _exporting
    _exporting = True


def use_provider(provider: trace.TracerProvider | None) -> None:
    global _given
    _given = provider


def tracer(scope: tuple[str, str, str] = SCOPE) -> trace.Tracer:
    provider = _given or trace.get_tracer_provider()
    if type(provider) is not trace.ProxyTracerProvider:
        return _tracer_of(provider, scope)
    if not _exporting:
        return IDS_ONLY
    with _building:
        private = _private_provider()
    return IDS_ONLY if private is None else _tracer_of(private, scope)


@lru_cache(maxsize=8)
def _tracer_of(provider: trace.TracerProvider, scope: tuple[str, str, str]) -> trace.Tracer:
    return provider.get_tracer(*scope)


@after_fork
def _start_afresh() -> None:
    global _building
    _building = threading.RLock()
    _private_provider.cache_clear()


def _exporter_names() -> list[str]:
    def setting(name: str) -> str | None:
        specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
        return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    asked = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    otlp = "otlp_proto_grpc" if setting("PROTOCOL") == "grpc" else "otlp_proto_http"
    names = asked.lower().replace(",", " ").split()
    return [otlp if name == "otlp" else name for name in names if name != "none"]


@cache
@guarded
def _private_provider() -> trace.TracerProvider | None:
    names = _exporter_names()
    if not names:
        return None
    from importlib.metadata import entry_points

    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(shutdown_on_exit=False)
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in names:
        if name not in installed.names:
            package = f"opentelemetry-exporter-{name.replace('_', '-')}"
            log.warning("spans are not exported through %r: install %r", name, package)
            continue
        processor = BatchSpanProcessor(installed[name].load()())
        provider.add_span_processor(processor)
        _flush_at_exit(processor)
    return provider


def _flush_at_exit(processor: Any) -> None:
    @guarded
    def flush() -> None:
        # The public shutdown() takes no timeout, and waits out every retry.
        processor._batch_processor.shutdown(FLUSH_MILLISECONDS)

    atexit.register(flush)
    # A multiprocessing child skips atexit.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, flush, exitpriority=0)
