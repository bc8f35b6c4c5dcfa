"""Content encodings, flushed so that each event can be decoded as it arrives."""

import zlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple


class Compressor(NamedTuple):
    compress: Callable[[bytes], bytes]
    finish: Callable[[], bytes]


def _zlib(window_bits: int) -> Compressor:
    state = zlib.compressobj(wbits=window_bits)
    return Compressor(
        lambda data: state.compress(data) + state.flush(zlib.Z_SYNC_FLUSH), state.flush
    )


def _brotli() -> Compressor:
    state = import_module("brotli").Compressor(quality=4)
    return Compressor(lambda data: state.process(data) + state.flush(), state.finish)


def _zstd() -> Compressor:
    zstandard = import_module("zstandard")
    state = zstandard.ZstdCompressor().compressobj()
    return Compressor(
        lambda data: state.compress(data) + state.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK),
        state.flush,
    )


COMPRESSORS: dict[str | None, Callable[[], Compressor]] = {
    None: lambda: Compressor(bytes, bytes),
    "gzip": partial(_zlib, 31),
    "deflate": partial(_zlib, 15),
    "br": _brotli,
    "zstd": _zstd,
}
