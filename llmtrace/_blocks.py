"""What `budget`, `stage` and `policy` share: each is a context manager and a decorator."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from contextvars import copy_context
from functools import wraps
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from msgspec import structs
from opentelemetry import context as otel_context
from opentelemetry.context import Context

from llmtrace._generators import isolated, isolated_async
from llmtrace._hooks.patches import ensure_instrumented
from llmtrace._scope import Scope, current_scope

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Block(Generic[T]):
    """One object may be entered by many threads and tasks at once."""

    def __init__(self) -> None:
        ensure_instrumented()
        self._entered: dict[Scope, Context] = {}

    def open(self, outer: Scope) -> tuple[dict[str, Any], T]:
        """Begin. Returns what changes in the scope, and the value for `as`."""
        raise NotImplementedError

    def close(self, scope: Scope, error: BaseException | None) -> None:
        """End what `open` began, given the scope that it made."""

    def __enter__(self) -> T:
        outer, outer_context = current_scope.get(), otel_context.get_current()
        changes, value = self.open(outer)
        scope = structs.replace(outer, outer=outer, **changes)
        self._entered[scope] = outer_context
        current_scope.set(scope)
        return value

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(self.leave(), error)

    async def __aenter__(self) -> T:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)

    def leave(self) -> Scope:
        # Nothing is reset or detached: a generator's block may end in another task's context.
        scope: Scope | None = current_scope.get()
        while scope is not None and scope not in self._entered:
            scope = scope.outer
        if scope is None or scope.outer is None:
            return self._entered.popitem()[0]
        current_scope.set(scope.outer)
        outer_context = self._entered.pop(scope)
        if scope.step is not scope.outer.step:
            otel_context.attach(outer_context)
        return scope

    def __call__(self, function: F) -> F:
        @wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @wraps(function)
        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await function(*args, **kwargs)

        @wraps(function)
        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            def steps() -> Generator[Any, Any, Any]:
                with self:
                    return (yield from function(*args, **kwargs))

            return (yield from isolated(steps(), copy_context()))

        @wraps(function)
        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
            async def steps() -> AsyncGenerator[Any]:
                # Not `async with`: a cancellation at the deadline would hit the consumer.
                with self:
                    async with aclosing(function(*args, **kwargs)) as items:
                        async for item in items:
                            yield item

            async with aclosing(isolated_async(steps(), copy_context())) as items:
                async for item in items:
                    yield item

        if inspect.isasyncgenfunction(function):
            return cast("F", async_generator)
        if inspect.isgeneratorfunction(function):
            return cast("F", generator)
        return cast("F", coroutine if inspect.iscoroutinefunction(function) else plain)
