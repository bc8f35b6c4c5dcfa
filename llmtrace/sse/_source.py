"""Reads the application's source of text, sync or async."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Protocol


class HasText(Protocol):
    """A piece of an answer. It may also have `reset` and `degraded`."""

    @property
    def text(self) -> str: ...


Piece = str | HasText
Source = AsyncIterable[Piece] | Iterable[Piece]


async def pieces(source: Source) -> AsyncGenerator[Piece, None]:
    """Yield the source's pieces, and close it however that ends."""
    iterator = aiter(source) if isinstance(source, AsyncIterable) else _in_thread(source)
    try:
        async for piece in iterator:
            yield piece
    finally:
        if aclose := getattr(iterator, "aclose", None):
            await aclose()


async def _in_thread(source: Iterable[Piece]) -> AsyncGenerator[Piece, None]:
    # One thread and one context for the whole source: a shared pool would let a few silent models
    # stall every stream, and a `with policy()` in a generator has to outlast each `yield`.
    thread = ThreadPoolExecutor(1, "llmtrace-sse")
    context = copy_context()
    steps = _boxed(source)
    try:
        while box := await asyncio.wrap_future(thread.submit(context.run, lambda: next(steps, ()))):
            yield box[0]
    finally:
        thread.submit(context.run, steps.close)
        thread.shutdown(wait=False)


def _boxed(source: Iterable[Piece]) -> Generator[tuple[Piece, ...], None, None]:
    iterator = iter(source)
    try:
        for piece in iterator:
            yield (piece,)
    finally:
        if close := getattr(iterator, "close", None):
            close()
