"""Undoes a Content-Encoding piece by piece, so that no input expands without bound."""

import zlib
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from llmtrace._wire.limits import MIB, Unparsed

Inflate = Callable[[bytes], Iterator[bytes]]


def inflater(encoding: str) -> Inflate:
    """A function from each raw chunk to its plain pieces. Both may raise `Unparsed`."""
    # The steps keep a piece to about 4 MiB: deflate expands 1,032 times at most, zstd 32,768.
    if encoding in ("gzip", "x-gzip"):
        return _Members(lambda _: zlib.decompressobj(16 + zlib.MAX_WBITS), step=4096)
    if encoding == "deflate":
        return _Members(_deflate, step=4096)
    if encoding == "zstd" and (zstd := _module("compression.zstd", "backports.zstd")):
        return _Members(lambda _: zstd.ZstdDecompressor(), step=128)
    if encoding == "zstd" and (zstandard := _module("zstandard")):
        return _Members(lambda _: zstandard.ZstdDecompressor().decompressobj(), step=128)
    if encoding == "br" and (brotli := _module("brotli", "brotlicffi")):
        return _Brotli(brotli.Decompressor())
    raise Unparsed


@cache
def _module(*names: str) -> Any:
    """httpx and httpx2 ask for an encoding only when they have one of its modules."""
    for name in names:
        try:
            return import_module(name)
        except ImportError:
            continue
    return None


def _deflate(first_byte: int) -> Any:
    # Servers send it with and without the zlib header, whose low four bits are 8.
    return zlib.decompressobj(zlib.MAX_WBITS if first_byte & 15 == 8 else -zlib.MAX_WBITS)


class _Members:
    """A body of one or more compressed members, each needing a new decompressor."""

    def __init__(self, begin: Callable[[int], Any], step: int) -> None:
        self._begin = begin
        self._step = step
        self._member: Any = None

    def __call__(self, chunk: bytes) -> Iterator[bytes]:
        for start in range(0, len(chunk), self._step):
            data = chunk[start : start + self._step]
            while data:
                if self._member is None or self._member.eof:
                    self._member = self._begin(data[0])
                try:
                    piece = self._member.decompress(data)
                except Exception:  # each library has its own error
                    raise Unparsed from None
                yield piece
                data = self._member.unused_data if self._member.eof else b""


class _Brotli:
    def __init__(self, decompressor: Any) -> None:
        self._process = decompressor.process

    def __call__(self, chunk: bytes) -> Iterator[bytes]:
        try:
            while piece := self._process(chunk, output_buffer_limit=MIB):
                yield piece
                chunk = b""
        except Exception:  # corrupt, or a release before 1.2, which cannot limit its output
            raise Unparsed from None
