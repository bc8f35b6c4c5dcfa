"""Spans for HTTP calls that are not to a model, made by OpenTelemetry's httpx instrumentation.

It is shown a stand-in request that has only the method and the origin. So no path, query or header
reaches a span, and the baggage that it injects goes nowhere.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from opentelemetry import trace
from opentelemetry.metrics import NoOpMeterProvider

from llmtrace import _tracing
from llmtrace._errors import outcome_of
from llmtrace._safety import guarded
from llmtrace._sinks import spans


class _Discreet:
    """A tracer and its provider, which record an exception by type and reason alone."""

    def get_tracer(self, name: str, version: str, schema_url: str, *_: Any, **__: Any) -> Any:
        self._scope = name, version, schema_url
        return self

    @contextmanager
    def start_as_current_span(self, name: str, **options: Any) -> Iterator[trace.Span]:
        span = spans.start(name, None, scope=self._scope, **options)
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except Exception as error:
                reason = outcome_of(error)
                span.set_attribute("error.type", reason)
                span.set_attribute("llmtrace.exception.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR, reason)
                raise
            finally:
                _end(span)


@guarded
def _end(span: trace.Span) -> None:
    span.end()


class _RealSend:
    def handle_request(self, stand_in: Any) -> Any:
        return stand_in.extensions["send"]()

    handle_async_request = handle_request


@lru_cache(maxsize=8)
def _transport(package: str, asynchronous: bool) -> Any:
    # Imported late, because it imports both HTTP clients.
    from opentelemetry.instrumentation import httpx as instrumentation

    suffix = "Httpx2" if package == "httpx2" else ""
    name = f"{'Async' if asynchronous else 'Sync'}OpenTelemetryTransport{suffix}"
    transport = getattr(instrumentation, name)(_RealSend(), _Discreet(), NoOpMeterProvider())
    return transport.handle_async_request if asynchronous else transport.handle_request


@lru_cache(maxsize=256)
def _origin(url_type: Any, scheme: str, host: str, port: int | None) -> Any:
    return url_type(scheme=scheme, host=host, port=port)


def _application_traces(http: Any, client: Any) -> bool:
    module = sys.modules.get("opentelemetry.instrumentation.httpx")
    # The module lacks its classes while another thread is importing it.
    instrumentor = getattr(module, f"{http.__name__.upper()}ClientInstrumentor", None)
    if instrumentor is None:
        return False
    return (
        getattr(instrumentor._instance, "is_instrumented_by_opentelemetry", False)
        or getattr(client, "_is_instrumented_by_opentelemetry", False)
        or "OpenTelemetryTransport" in type(client._transport).__name__
    )


@guarded
def traced(http: Any, client: Any, request: Any, send: Callable[[], Any]) -> Callable[[], Any]:
    """`send`, inside a span, unless nothing would record it or the application makes its own."""
    asynchronous = isinstance(client, http.AsyncClient)
    if _tracing.tracer() is _tracing.IDS_ONLY or _application_traces(http, client):
        return send
    url = request.url
    origin = _origin(http.URL, url.scheme, url.host, url.port)
    empty = http.ByteStream(b"")
    stand_in = http.Request(request.method, origin, stream=empty, extensions={"send": send})
    handle = _transport(http.__name__, asynchronous)
    return lambda: handle(stand_in)
