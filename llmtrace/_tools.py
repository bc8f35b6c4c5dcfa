"""`guard_tool()`: a timeout, safe retries and a breaker for an agent's tools."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast, overload

from llmtrace._core.validation import SettingsError
from llmtrace._scope import current_scope
from llmtrace._tool_guard import Guard, ToolKind
from llmtrace._tracing import new_key

F = TypeVar("F", bound=Callable[..., Any])


@overload
def guard_tool(function: F, /) -> F: ...


@overload
def guard_tool(
    *,
    kind: ToolKind | None = None,
    timeout: float | None = None,
    idempotency_key: str | Callable[..., object] | None = None,
    name: str | None = None,
) -> Callable[[F], F]: ...


def guard_tool(
    function: F | None = None,
    /,
    *,
    kind: ToolKind | None = None,
    timeout: float | None = None,
    idempotency_key: str | Callable[..., object] | None = None,
    name: str | None = None,
) -> Any:
    """Guard a tool function, sync or async.

    `kind` sets the timeout (5 s for a query, 10 s for a write, 20 s for a compute) and allows up
    to two retries. A write is retried only with `idempotency_key`: the name of the parameter that
    takes the key, which is filled in if the caller gives none, or a function of the arguments.
    """

    def decorate(tool: F) -> F:
        if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
            raise SettingsError("guard_tool cannot guard a generator; return the whole result")
        guard = Guard(name or getattr(tool, "__name__", type(tool).__name__), kind, timeout)
        bind = _binder(tool, idempotency_key)

        @wraps(tool)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            return guard.call(*bind(args, kwargs))

        @wraps(tool)
        async def asynchronous(*args: Any, **kwargs: Any) -> Any:
            return await guard.acall(*bind(args, kwargs))

        is_async = any(map(inspect.iscoroutinefunction, (tool, type(tool).__call__)))
        guarded = asynchronous if is_async else blocking
        vars(guarded)["llmtrace_guard"] = guard
        return cast("F", guarded)

    return decorate if function is None else decorate(function)


def _binder(
    tool: Callable[..., Any], key: str | Callable[..., object] | None
) -> Callable[[tuple[Any, ...], dict[str, Any]], tuple[Callable[[], Any], str | None]]:
    """Makes the call that each attempt repeats, and its idempotency key."""
    if key is None:
        return lambda args, kwargs: (partial(tool, *args, **kwargs), None)
    if callable(key):
        return lambda args, kwargs: (partial(tool, *args, **kwargs), _text(key(*args, **kwargs)))
    signature = inspect.signature(tool)
    if key not in signature.parameters:
        raise SettingsError(
            f"idempotency_key is {key!r}; make it one of the tool's parameters "
            f"({', '.join(signature.parameters)}), or a function of its arguments"
        )

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Callable[[], Any], str | None]:
        bound = signature.bind_partial(*args, **kwargs)
        if bound.arguments.get(key) in (None, ""):
            bound.arguments[key] = new_key()
        return partial(tool, *bound.args, **bound.kwargs), str(bound.arguments[key])

    return bind


def _text(key: object) -> str | None:
    return None if key is None or key == "" else str(key)


def current_idempotency_key() -> str | None:
    """Inside a guarded tool, the key that all of this call's attempts share."""
    attempt = current_scope.get().tool
    return attempt.idempotency_key if attempt else None
