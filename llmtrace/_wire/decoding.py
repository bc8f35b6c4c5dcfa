"""Typed, partial JSON decoding, and the cleaning of the values that come out of it."""

import json
from collections.abc import Callable
from typing import TypeVar

import msgspec

from llmtrace._wire.limits import MAX_NAME, MAX_REPAIRED, Unparsed

T = TypeVar("T")
Bytes = bytes | bytearray

NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)

_validate = msgspec.json.Decoder(msgspec.Raw).decode


class Shape(msgspec.Struct, gc=False):
    """The few fields of a JSON object that matter. The others are skipped without being built."""


def decoder(shape: type[T]) -> Callable[[Bytes], T]:
    """A function that decodes JSON as `shape`, or raises `Unparsed`."""
    decode = msgspec.json.Decoder(shape, strict=False).decode

    def run(data: Bytes) -> T:
        try:
            try:
                return decode(data)
            except msgspec.ValidationError:
                raise
            except (msgspec.DecodeError, UnicodeError):
                return decode(_repaired(data))
        except NOT_JSON:
            raise Unparsed from None

    return run


def _repaired(data: Bytes) -> bytes:
    """The SDKs use `json`, which also takes NaN, Infinity and half of a surrogate pair."""
    if len(data) > MAX_REPAIRED:
        raise Unparsed
    value = json.loads(data.decode(errors="replace"), parse_constant=lambda _: None)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def is_cut_short(data: Bytes) -> bool:
    """Whether `data` is the beginning of a JSON value, as opposed to junk."""
    try:
        # Half a number, such as `1.`, would be called malformed.
        _validate(data.rstrip(b"+-.eE0123456789"))
    except NOT_JSON as error:
        return "truncated" in str(error)
    return False


def name(value: object, limit: int = MAX_NAME) -> str:
    """`value` as a short, printable string, or "" if it is not one."""
    if type(value) is not str:
        return ""
    value = value[:limit]
    return value if value.isprintable() else ""


def count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 40 else None


def total(*parts: int | None) -> int | None:
    """The sum of the parts that were reported, or None if none was."""
    known = [part for part in parts if part is not None]
    return sum(known) if known else None
