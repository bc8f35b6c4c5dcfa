"""Says whose time a request's time was, and whose failures its failures were."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llmtrace._serve.figures import is_failure
from llmtrace._sinks.status import Bar, Waterfall

_MEANINGS = {
    "network": "pool wait and connecting",
    "provider": "first attempts, once connected",
    "tools": "tools, retrievers, other HTTP calls",
    "retries": "backoff and repeated attempts",
    "your code": "stages and unaccounted time",
}
_NETWORK_PHASES = ("queue", "connect")
_NETWORK_FAILURES = ("connect_error", "connect_timeout", "pool_timeout")
_TOOL_KINDS = ("tool", "retriever", "http")
_SLICES = 1000


@dataclass
class Suspect:
    name: str
    meaning: str
    seconds: float = 0.0
    failures: Counter[str] = field(default_factory=Counter)


def suspects(requests: Iterable[Waterfall]) -> list[Suspect]:
    found = {name: Suspect(name, meaning) for name, meaning in _MEANINGS.items()}
    for request in requests:
        for name, seconds in _split(request).items():
            found[name].seconds += seconds
        for bar in request.bars:
            if is_failure(bar.outcome) and (culprit := _culprit(bar)):
                found[culprit].failures[bar.outcome] += 1
    return list(found.values())


def _split(request: Waterfall) -> dict[str, float]:
    """Each moment goes to one suspect, so that steps which run side by side count once."""
    if request.seconds <= 0:
        return {}
    owners = ["your code"] * _SLICES
    # Later stretches cover earlier ones: a model call inside a tool is the provider's time.
    for bar in sorted(request.bars, key=lambda bar: bar.depth):
        for owner, start, seconds in _stretches(bar):
            first, last = (
                min(max(round(moment / request.seconds * _SLICES), 0), _SLICES)
                for moment in (start, start + seconds)
            )
            owners[first:last] = [owner] * (last - first)
    return {owner: n * request.seconds / _SLICES for owner, n in Counter(owners).items()}


def _stretches(bar: Bar) -> Iterator[tuple[str, float, float]]:
    if bar.kind in _TOOL_KINDS:
        yield "tools", bar.start, bar.seconds
    elif bar.kind == "backoff" or (bar.kind == "model" and bar.attempt > 1):
        yield "retries", bar.start, bar.seconds
    elif bar.kind == "model":
        yield "provider", bar.start, bar.seconds
        for phase, start, seconds in phases(bar):
            if phase in _NETWORK_PHASES:
                yield "network", start, seconds


def phases(bar: Bar) -> Iterator[tuple[str, float, float]]:
    """Each phase with its start and length."""
    start = bar.start
    for phase, seconds in bar.phases:
        yield phase, start, seconds
        start += seconds


def _culprit(bar: Bar) -> str | None:
    """None for a step that may only have passed on the failure of one inside it."""
    if bar.kind == "model":
        if bar.outcome in _NETWORK_FAILURES:
            return "network"
        return {"client_error": "your code", "budget": None}.get(bar.outcome, "provider")
    return "tools" if bar.kind in _TOOL_KINDS else None
