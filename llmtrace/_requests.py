"""What the ASGI and WSGI middleware share: the budget of one incoming HTTP request."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from math import inf
from typing import Any

from msgspec import structs
from opentelemetry.trace import get_current_span

from llmtrace import _settings
from llmtrace._blocks import Block
from llmtrace._budget import Budget, Terms, budget
from llmtrace._core.chain import inside
from llmtrace._core.validation import Seconds, checked
from llmtrace._errors import failure
from llmtrace._hooks.headers import traceparent
from llmtrace._scope import Scope
from llmtrace._steps import Step

DEFAULT_SECONDS = 75.0
ENVOY_HEADER = "x-envoy-expected-rq-timeout-ms"
OUT_OF_TIME = json.dumps(
    {"error": "budget_exceeded", "detail": "The request ran out of time."}
).encode()
OUT_OF_TIME_HEADERS = [
    ("content-type", "application/json"),
    ("content-length", str(len(OUT_OF_TIME))),
]

_MILLISECONDS = re.compile(r"[0-9]{1,12}(\.[0-9]{1,9})?")
_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"}


class Middleware:
    """`seconds`, `llm_seconds` and `tool_seconds` default to [timeouts] in the settings.

    `fallback` is an application, or a response that is one, which answers when time runs out.
    Paths that match a pattern in `exclude` get no budget. The rest is as for `llmtrace.budget`.
    """

    def __init__(
        self,
        app: Any,
        seconds: float | None = None,
        *,
        llm_seconds: float | None = None,
        tool_seconds: float | None = None,
        warn_at: float = 0.7,
        on_warning: Callable[[Budget], object] | None = None,
        enforce: bool = True,
        fallback: Any = None,
        exclude: Sequence[str] = (),
    ) -> None:
        chain = _settings.current().timeouts
        if seconds is None:
            outer = min(chain.client, chain.gateway)
            seconds = _finite(chain.request) or _finite(inside(outer)) or DEFAULT_SECONDS
        self.app = app
        self.fallback = fallback
        self._exclude = [exclude] if isinstance(exclude, str) else exclude
        self._terms = budget(
            checked("seconds", seconds, Seconds),
            llm_seconds=_finite(chain.model) if llm_seconds is None else llm_seconds,
            tool_seconds=_finite(chain.tool) if tool_seconds is None else tool_seconds,
            warn_at=warn_at,
            on_warning=on_warning,
            enforce=enforce,
        ).terms

    def skips(self, path: str) -> bool:
        return _settings.current().disabled or any(fnmatchcase(path, p) for p in self._exclude)

    def budget_for(
        self, method: str, headers: Mapping[str, str], route: Callable[[], str | None]
    ) -> "RequestBudget":
        """`route` gives the route's template, at the times when the framework knows it."""
        seconds, name = self._terms.seconds, "request"
        for header in (ENVOY_HEADER, _settings.current().deadline_header.lower()):
            value = headers.get(header, "").strip()
            # To Envoy, 0 means no timeout.
            if _MILLISECONDS.fullmatch(value) and float(value) > 0:
                seconds = min(seconds, inside(float(value) / 1000))

        def current_name() -> str:
            nonlocal name
            if template := route():
                name = f"{method if method in _METHODS else 'HTTP'} {template}"
            return name

        return RequestBudget(
            structs.replace(self._terms, seconds=seconds, name=current_name), headers
        )


class RequestBudget(budget):
    # Long enough for a stream that was cut to send its last event, and inside a gateway's margin.
    grace = 0.04

    def __init__(self, terms: Terms, headers: Mapping[str, str]) -> None:
        Block.__init__(self)
        self.terms = terms
        self._headers = headers
        given = headers.get("x-request-id", "")
        self._request_id = given if _REQUEST_ID.fullmatch(given) else None

    def open(self, outer: Scope) -> tuple[dict[str, Any], Budget]:
        changes, running = super().open(structs.replace(outer, request_id=self._request_id))
        return changes | {"request_id": self._request_id}, running

    def start_step(self, outer: Scope) -> Step:
        # With the application's own server span in place, this one goes under it.
        serving = not get_current_span().get_span_context().is_valid
        parent = None
        if serving and ("traceparent" in self._headers or "baggage" in self._headers):
            from opentelemetry.propagate import extract

            parent = extract(self._headers)
        step = Step("budget", "request", outer, parent, serving=serving)
        step.make_current(parent)
        return step


def is_out_of_time(running: Budget, status: int = 500, error: BaseException | None = None) -> bool:
    """Whether a crash, or a framework's 500 for one, came of the budget running out."""
    if not running.enforced or status != 500:
        return False
    if error is not None:
        return failure(error).reason == "budget"
    return running.ran_out


def trace_header(running: Budget) -> list[tuple[str, str]]:
    ids = running.step.span.get_span_context() if running.step else None
    return [("traceparent", traceparent(ids).decode())] if ids and ids.is_valid else []


def _finite(seconds: float) -> float | None:
    return seconds if seconds < inf else None
