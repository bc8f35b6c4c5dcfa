"""Turning llmtrace on and off."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import TracerProvider

from llmtrace import _series, _settings, _tracing
from llmtrace._hooks import httpx, log_records
from llmtrace._hooks.patches import patches
from llmtrace._serve import registry as exposure
from llmtrace._sinks import catalog
from llmtrace._version import __version__

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


def instrument(
    *,
    registry: "CollectorRegistry | None" = None,
    tracer_provider: TracerProvider | None = None,
    **settings: object,
) -> None:
    """Watch every httpx, httpx2 and LangChain call. It opens no port, and is safe to repeat.

    `settings` are the keys of llmtrace.toml, and win over that file and the environment.
    """
    if settings or not patches.active:
        _settings.use(_settings.load(from_code=settings))
    current = _settings.current()
    if current.disabled:
        uninstrument()
        return
    if tracer_provider is not None:
        _tracing.use_provider(tracer_provider)
    if registry is not None or not patches.active:
        exposure.publish(registry)
    _series.warm_from_fleet()
    if patches.active:
        return
    patches.active = patches.decided = True
    catalog.INFO.labels(__version__).set(1)
    log_records.install()
    patches.on_import("httpx", httpx.install)
    patches.on_import("httpx2", httpx.install)
    patches.on_import("langchain_core.tracers.context", _install_langchain)


def uninstrument() -> None:
    """Take the patches off. Calls in progress finish as they began."""
    patches.remove()
    exposure.withdraw()
    _tracing.use_provider(None)


def _install_langchain(tracer_context: Any) -> None:
    import_module("llmtrace._hooks.langchain").install(tracer_context)
