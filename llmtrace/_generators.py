"""Runs a generator in a context of its own, so that its blocks do not leak to its consumer."""

import types
from collections.abc import AsyncGenerator, Awaitable, Generator
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


def isolated(generator: Generator[T, Any, Any], context: Context) -> Generator[T, Any, Any]:
    resume: Any = generator.send
    value: object = None
    while True:
        try:
            item = context.run(resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = generator.send, (yield item)
        except GeneratorExit:
            context.run(generator.close)
            raise
        except BaseException as error:
            resume, value = generator.throw, error


@types.coroutine
def _awaited_in(awaitable: Awaitable[T], context: Context) -> Generator[Any, Any, T]:
    return (yield from isolated(awaitable.__await__(), context))  # type: ignore[no-any-return]


async def isolated_async(
    generator: AsyncGenerator[T, Any], context: Context
) -> AsyncGenerator[T, Any]:
    step = generator.asend(None)
    while True:
        try:
            item = await _awaited_in(step, context)
        except StopAsyncIteration:
            return
        try:
            step = generator.asend((yield item))
        except GeneratorExit:
            await _awaited_in(generator.aclose(), context)
            raise
        except BaseException as error:
            step = generator.athrow(error)
