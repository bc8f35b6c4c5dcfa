"""llmtrace's own exceptions, and the reason behind anyone's."""

import traceback
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from llmtrace._core.reasons import Reason, is_transient, reason_for_status

E = TypeVar("E", bound=BaseException)

# The attribute of an exception, and the extension of a request, that holds its Failure.
MARK = "llmtrace_failure"
MAX_CAUSES = 20


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a call failed. `partial` is the answer's text so far, and stays out of the repr."""

    reason: Reason
    partial: str = field(default="", repr=False)
    retryable: bool = False


# Their errors keep no link to the request, which is found among their frames' variables instead.
_UNLINKED_SDKS = ("ollama.", "google.genai.")


class _Explained(Exception):
    def __init__(self, message: str, reason: Reason, partial: str = "") -> None:
        Exception.__init__(self, message)
        self.message = message
        self.reason = reason
        self.partial = partial

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        # A class that `also` made cannot be imported by name.
        public = vars(type(self)).get("_public", type(self))
        return public, (self.message, self.reason, self.partial)


class Refused(_Explained):
    """A call was not made, because its breaker is open or it does not fit in the time left."""


class BudgetExceeded(_Explained, TimeoutError):
    """An `async with budget()` block reached its deadline."""


class ToolTimeout(_Explained, TimeoutError):
    """A guarded tool did not answer in time."""

    outcome_unknown = False
    """True for a write, which may or may not have taken effect."""

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"outcome_unknown": self.outcome_unknown}


class StreamInterrupted(_Explained):
    """A stream did not finish. `partial` has its text so far, and `reason` the cause."""


def also(public: type[E], *others: type[BaseException]) -> type[E]:
    """A subclass of `public` that the `except` clauses for `others` catch too."""
    bases: Any = public, *others
    return _subclass(*bases)  # type: ignore[no-any-return]


@lru_cache(maxsize=64)
def _subclass(*bases: Any) -> Any:
    return type(bases[0].__name__, bases, {"_public": bases[0], "__module__": "llmtrace"})


# By class name, because llmtrace imports no client. Those further up a class's bases lose.
_BY_CLASS: dict[str, Reason] = {
    "ConnectTimeout": "connect_timeout",
    "PoolTimeout": "pool_timeout",
    "ConnectError": "connect_error",
    "ProxyError": "connect_error",
    "ConnectionRefusedError": "connect_error",
    "TimeoutException": "total_timeout",
    "NetworkError": "disconnected",
    "RemoteProtocolError": "disconnected",
    "IncompleteStreamError": "truncated",
    "ContentFilterFinishReasonError": "content_filter",
    # A tool's 4xx: the arguments were wrong, and the tool is well.
    "ToolException": "client_error",
    "ValidationError": "client_error",
    "SoftTimeLimitExceeded": "cancelled",
    "GeneratorExit": "abandoned",
}
# Wrappers, which count only if none of their causes says more.
_BY_WRAPPER: dict[str, Reason] = {
    "APITimeoutError": "total_timeout",
    "APIConnectionError": "connect_error",
    "ReadTimeout": "total_timeout",
    "ReadTimeoutError": "total_timeout",
    "TimeoutError": "total_timeout",
    "ConnectionResetError": "disconnected",
    "ConnectionError": "connect_error",
}


def failure(error: BaseException) -> Failure:
    """Explain any exception, looking through its chain of causes."""
    chain = _causes(error)
    for link in chain:
        if isinstance(link, _Explained):
            found = failure(link.__cause__) if link.__cause__ else None
            retryable = is_transient(link.reason) and not getattr(link, "outcome_unknown", False)
            return Failure(link.reason, link.partial or (found.partial if found else ""), retryable)
        if marked := _marked(link):
            return marked
    for link in chain:
        reason, status = reason_by_class(link), _status(link)
        if reason is None and status is not None:
            # An SDK raises for a status below 400 when the error came inside the reply.
            reason = reason_for_status(status) if status >= 400 else "server_error"
        # asyncio.timeout() raises from the cancellation that it caused.
        if reason is not None and (link is error or isinstance(link, Exception)):
            return Failure(reason, retryable=is_transient(reason, status))
    for link in chain:
        if reason := reason_by_class(link, _BY_WRAPPER):
            return Failure(reason, retryable=True)
    return Failure("other")


def reason_by_class(error: BaseException, table: dict[str, Reason] = _BY_CLASS) -> Reason | None:
    for cls in type(error).__mro__:
        if cls.__name__ in table:
            return table[cls.__name__]
    # What is no Exception comes from outside: a task's cancellation, Ctrl-C or gevent's timeout.
    return "cancelled" if table is _BY_CLASS and not isinstance(error, Exception) else None


def outcome_of(error: BaseException | None) -> Reason:
    """The outcome of a step that ended with `error`."""
    # LangGraph pauses and reroutes a graph by raising.
    if error is None or reason_by_class(error, {"GraphBubbleUp": "ok"}):
        return "ok"
    return failure(error).reason


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    for link in chain:
        if len(chain) >= MAX_CAUSES:
            break
        if isinstance(link, BaseExceptionGroup):
            chain.append(link.exceptions[0])
        elif link.__cause__ is not None:
            chain.append(link.__cause__)
        elif link.__suppress_context__ and link.__context__ is not None:
            # `raise ... from None` is how ollama translates an error. A plain context is not a
            # cause: it is whatever was being handled at the time.
            chain.append(link.__context__)
    return chain


def _marked(error: BaseException) -> Failure | None:
    # Read from __dict__, because httpx's `request` property raises when it is unset.
    known = vars(error)
    responses = [known.get("response")]
    if type(error).__module__.startswith(_UNLINKED_SDKS):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith(_UNLINKED_SDKS):
                responses += [frame.f_locals.get(name) for name in ("r", "response")]
    requests = [known.get("request"), known.get("_request")]
    requests += [getattr(getattr(r, "response_stream", r), "_request", None) for r in responses]
    marks = [known.get(MARK), *(getattr(r, "extensions", {}).get(MARK) for r in requests)]
    return next((mark for mark in marks if isinstance(mark, Failure)), None)


def _status(error: BaseException) -> int | None:
    known = vars(error)
    code = known.get("code") if "response" in known or "hdrs" in known else None
    answered = getattr(known.get("response"), "status_code", None)
    for status in (known.get("status_code"), code, answered, known.get("status")):
        if isinstance(status, int) and (status in (-1, 200) or 400 <= status < 600):
            return status
    return None
