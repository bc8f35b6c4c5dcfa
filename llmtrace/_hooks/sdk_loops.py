"""The SDKs' own retry loops: whether one will go round again, and how to stop it.

No SDK puts the number of retries that it has left on the wire, so after a failure this reads it
from the loop's frame on the stack. A call that succeeds never comes here.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any
from weakref import ref

from llmtrace._core.reasons import Reason
from llmtrace._errors import Refused, also, reason_by_class
from llmtrace._hooks.headers import Headers
from llmtrace._hooks.patches import patches

MAX_FRAMES = 40
RETRY_COUNT = b"x-stainless-retry-count"
_FINAL = "llmtrace_final"


class SdkLoop:
    """Code that calls httpx with no loop that llmtrace knows."""

    retries_left = 0
    # The longest sleep before the next attempt, when the server names none.
    longest_wait = 0.0
    obeys_retry_after = True

    def __init__(self, http: Any, error_base: type[Exception] | None = None) -> None:
        self.http = http
        self.error_base = error_base

    def retries(self, reason: Reason, status: int | None, headers: Headers) -> bool:
        """Whether it will retry this error status or, without one, this transport error."""
        return False

    def resends(self, request: Any, headers: Headers) -> bool:
        """Whether `request` is this loop's next attempt."""
        return False

    def stop(self, response_headers: Any | None, error: BaseException | None) -> None:
        """Keep it from retrying the response or error that it is about to get."""

    def refusal(self, message: str, reason: Reason, request: Any) -> Refused:
        plain = self.http.TimeoutException if reason == "budget" else self.http.TransportError
        bases = [self.error_base or plain]
        # LangChain's retry middleware gives up at once on these.
        if model_error := getattr(sys.modules.get("langchain_core.exceptions"), "ModelError", None):
            bases.append(model_error)
        error = also(Refused, *bases)(message, reason)
        # What handlers of the SDKs' base errors expect to find.
        empty = ("body", "code", "param", "type", "status", "details", "response")
        vars(error).update(dict.fromkeys(empty), request=request, _request=request)
        vars(error).update(error=message, status_code=None)
        return error


def _is_retried_status(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


class _Stainless(SdkLoop):
    """openai, anthropic, and the other SDKs made with the same generator."""

    def __init__(self, http: Any, request: Any, headers: Headers, frame: FrameType) -> None:
        self.package = sys.modules[frame.f_globals["__name__"].partition(".")[0]]
        super().__init__(http, self.package.APIError)
        self._request = ref(request)
        self._client_type = type(frame.f_locals["self"])
        self._taken = int(headers[RETRY_COUNT])
        self.retries_left = frame.f_locals["remaining_retries"]
        self.longest_wait = min(8.0, 0.5 * 2.0 ** min(self._taken, 5))

    def retries(self, reason: Reason, status: int | None, headers: Headers) -> bool:
        advice = headers.get(b"x-should-retry")
        if self.retries_left <= 0 or advice == b"false":
            return False
        return status is None or advice == b"true" or _is_retried_status(status)

    def resends(self, request: Any, headers: Headers) -> bool:
        return headers.get(RETRY_COUNT) == b"%d" % (self._taken + 1)

    def stop(self, response_headers: Any | None, error: BaseException | None) -> None:
        if response_headers is not None:
            response_headers["x-should-retry"] = "false"
        if error is None:
            return
        # No header can stop the retry of an exception, so it is stopped at the sleep.
        vars(error)[_FINAL] = self._request()
        for owner in self._client_type.__mro__:
            if "_sleep_for_retry" in vars(owner):
                patches.wrap(owner, "_sleep_for_retry", partial(_unless_final, self.package))


def _unless_final(package: Any, sleep: Callable[..., Any]) -> Callable[..., Any]:
    """Raises what the loop would have raised with no retries left. It serves async loops too."""

    def sleep_unless_final(*args: Any, **kwargs: Any) -> Any:
        caught = sys.exception()
        # Not an earlier exception that the application is still handling.
        if caught and caught.__traceback__ and caught.__traceback__.tb_frame is sys._getframe(1):
            for error in filter(None, (caught, caught.__cause__)):
                if request := vars(error).get(_FINAL):
                    if isinstance(error, Refused):
                        raise error from None
                    if isinstance(caught, package.APIError):
                        raise caught
                    timed_out = str(reason_by_class(error)).endswith("_timeout")
                    kind = package.APITimeoutError if timed_out else package.APIConnectionError
                    raise kind(request=request) from error
        return sleep(*args, **kwargs)

    return sleep_unless_final


class _Tenacity(SdkLoop):
    """google-genai's `models`."""

    obeys_retry_after = False

    def __init__(self, http: Any, error_base: type[Exception], frame: FrameType) -> None:
        super().__init__(http, error_base)
        self._state = frame.f_locals["retry_state"]
        retrying = self._state.retry_object
        self._attempts = retrying.stop.max_attempt_number
        self.retries_left = self._attempts - self._state.attempt_number
        self.longest_wait = retrying.wait(self._state) + getattr(retrying.wait, "jitter", 0)

    def retries(self, reason: Reason, status: int | None, headers: Headers) -> bool:
        if status is None:
            return self.retries_left > 0 and reason != "disconnected"
        return self.retries_left > 0 and status in (408, 429, 500, 502, 503, 504, 529)

    def resends(self, request: Any, headers: Headers) -> bool:
        loop = find(self.http, request, headers)
        return isinstance(loop, _Tenacity) and loop._state is self._state

    def stop(self, response_headers: Any | None, error: BaseException | None) -> None:
        self._state.attempt_number = self._attempts


class _Interactions(SdkLoop):
    """google-genai's `interactions`, which cannot be stopped, only hurried."""

    def __init__(self, http: Any, request: Any, frame: FrameType) -> None:
        super().__init__(http, sys.modules["google.genai.errors"].APIError)
        self._request = ref(request)
        taken = frame.f_locals["retries"]
        self.retries_left = frame.f_locals["max_retries"] - taken
        self.longest_wait = min(8.0, 0.5 * 2.0 ** min(taken, 5))

    def retries(self, reason: Reason, status: int | None, headers: Headers) -> bool:
        return self.retries_left > 0 and status is not None and _is_retried_status(status)

    def resends(self, request: Any, headers: Headers) -> bool:
        return request is self._request()

    def stop(self, response_headers: Any | None, error: BaseException | None) -> None:
        if response_headers is not None and self.retries_left > 0:
            response_headers["retry-after-ms"] = "1"


def _frames_with(*names: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    for _ in range(MAX_FRAMES):
        if frame is None:
            return
        variables = frame.f_code.co_varnames + frame.f_code.co_cellvars
        if all(name in variables and name in frame.f_locals for name in names):
            yield frame
        frame = frame.f_back


def find(http: Any, request: Any, headers: Headers) -> SdkLoop:
    """The loop that is making `request` now. The headers rule out loops further up the stack."""
    if headers.get(RETRY_COUNT, b"").isdigit():
        for frame in _frames_with("remaining_retries", "self"):
            if frame.f_globals["__name__"].endswith("._base_client"):
                return _Stainless(http, request, headers, frame)
    agent = headers.get(b"user-agent", b"") + headers.get(b"x-goog-api-client", b"")
    if b"google-genai" in agent and (errors := sys.modules.get("google.genai.errors")):
        for frame in _frames_with("retries", "max_retries"):
            if frame.f_globals["__name__"].startswith("google.genai."):
                return _Interactions(http, request, frame)
        for frame in _frames_with("retry_state", "fn"):
            if getattr(frame.f_locals["fn"], "__module__", "").startswith("google.genai."):
                return _Tenacity(http, errors.APIError, frame)
        return SdkLoop(http, errors.APIError)
    if b"ollama-python" in agent and (ollama := sys.modules.get("ollama")):
        return SdkLoop(http, ollama.ResponseError)
    return SdkLoop(http)
