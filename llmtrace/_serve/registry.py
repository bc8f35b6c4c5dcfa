"""Shows the metrics in the application's own prometheus-client registry."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import wrapt

from llmtrace._safety import guarded, log
from llmtrace._serve import worker
from llmtrace._serve.forking import no_fork
from llmtrace._serve.snapshot import Snapshot

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

_collectors: "dict[CollectorRegistry, _Collector]" = {}
_wants_default = False
_hooked = False
# prometheus-client's MultiProcessCollector, once it has been made to give our metrics too.
_multiprocess_collector: type | None = None


def publish(registry: "CollectorRegistry | None" = None) -> None:
    """Add the metrics to `registry`, or to the default one when prometheus-client is imported."""
    global _wants_default, _hooked
    if _is_multiprocess():
        worker.start(None, status_off_loopback=False)
    if registry is not None:
        _register(registry)
        return
    _wants_default = True
    if not _hooked:
        _hooked = True
        wrapt.register_post_import_hook(_register_in_default, "prometheus_client")


def withdraw() -> None:
    global _wants_default
    _wants_default = False
    while _collectors:
        registry, collector = _collectors.popitem()
        with suppress(KeyError):  # The application has emptied its registry.
            registry.unregister(collector)


@guarded
def _register_in_default(prometheus_client: Any) -> None:
    global _hooked
    _hooked = False
    if _wants_default:
        _register(prometheus_client.REGISTRY)


def _register(registry: "CollectorRegistry") -> None:
    global _multiprocess_collector
    if _is_multiprocess() and _multiprocess_collector is None:
        from prometheus_client.multiprocess import MultiProcessCollector

        worker.start(None, status_off_loopback=False)
        wrapt.wrap_function_wrapper(MultiProcessCollector, "collect", _collect_ours_too)
        _multiprocess_collector = MultiProcessCollector
    if registry not in _collectors:
        collector = _Collector(registry)
        registry.register(collector)
        _collectors[registry] = collector


def _is_multiprocess() -> bool:
    return "PROMETHEUS_MULTIPROC_DIR" in os.environ or "prometheus_multiproc_dir" in os.environ


def _collect_ours_too(
    collect: Callable[..., Iterable["Metric"]], _instance: object, args: Any, kwargs: Any
) -> Iterable["Metric"]:
    theirs = collect(*args, **kwargs)
    return [*theirs, *(_current() or ())] if _collectors else theirs


class _Collector:
    def __init__(self, registry: "CollectorRegistry") -> None:
        self._registry = registry

    def describe(self) -> list["Metric"]:
        # Names claimed here would make the registry refuse a MultiProcessCollector.
        return [] if _multiprocess_collector else _metrics(Snapshot())

    def collect(self) -> list["Metric"]:
        if _multiprocess_collector:
            neighbours = list(getattr(self._registry, "_collector_to_names", ()))
            if any(isinstance(other, _multiprocess_collector) for other in neighbours):
                return []
        return _current() or []


@guarded
def _current() -> list["Metric"]:
    try:
        return _metrics(worker.whole_server())
    except OSError as error:
        # A gap in a series is harmless; one worker's figures would look like a counter reset.
        log.warning("llmtrace's metrics are left out of this scrape: %s", error)
        return []


def _metrics(snapshot: Snapshot) -> list["Metric"]:
    with no_fork():
        from llmtrace._serve.exposition import metrics

    return list(metrics(snapshot))
