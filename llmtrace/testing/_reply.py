"""The script for one answer, in no particular dialect."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from llmtrace.testing._compression import COMPRESSORS

Fault = Literal["stall", "drop", "truncate", "error", "reset"]
FinishReason = Literal["stop", "length", "content_filter"]

_WORD = re.compile(r"\s*\S+|\s+")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")


@dataclass(frozen=True)
class ToolCall:
    """The model's request to run a tool."""

    name: str
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        _require(self, "name", isinstance(self.name, str), "a str")
        _require(self, "arguments", isinstance(self.arguments, Mapping), "a dict")
        try:
            json.dumps(dict(self.arguments))
        except TypeError as error:
            raise ValueError(f"ToolCall.arguments must be JSON: {error}") from None


class Block(NamedTuple):
    """A run of outputs of one kind. A tool call is one output: its arguments as JSON."""

    kind: Literal["reasoning", "text", "tool"]
    chunks: Sequence[str]
    name: str = ""

    @property
    def content(self) -> str:
        return "".join(self.chunks)


@dataclass(frozen=True)
class Reply:
    """What to answer, how slowly, and how to fail. Times are in seconds.

    An output is a chunk of `reasoning`, a chunk of `text` or a tool call, sent in that order.
    A str is sent word by word; a list gives the exact chunks.
    """

    text: str | Sequence[str] = "Hello from the fake provider."
    _: KW_ONLY
    reasoning: str | Sequence[str] | None = None
    tool_calls: Sequence[ToolCall] = ()
    headers_delay: float = 0.0
    first_token: float = 0.0
    gap: float | Sequence[float] = 0.0
    keep_alive: float | None = None
    status: int = 200
    retry_after: float | str | None = None
    headers: Mapping[str, str] | None = None
    error_message: str = "The fake provider was told to fail."
    fault: Fault | None = None
    after: int | Literal["finish"] = 0
    finish_reason: FinishReason = "stop"
    input_tokens: int = 10
    output_tokens: int | None = None
    compress: Literal["gzip", "deflate", "br", "zstd"] | None = None
    split: int | None = None
    body: bytes | Sequence[bytes] | None = None
    content_type: str | None = None

    def __post_init__(self) -> None:
        self._check_content()
        self._check_timing()
        self._check_fault()
        self._check_http()

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = [Block("reasoning", _chunks(self.reasoning)), Block("text", _chunks(self.text))]
        for call in self.tool_calls:
            blocks.append(Block("tool", [json.dumps(dict(call.arguments))], call.name))
        return [block for block in blocks if block.chunks]

    @cached_property
    def body_chunks(self) -> Sequence[bytes]:
        return [self.body] if isinstance(self.body, bytes) else self.body or []

    @cached_property
    def output_count(self) -> int:
        if self.body is not None:
            return len(self.body_chunks)
        return sum(len(block.chunks) for block in self.blocks)

    @cached_property
    def extra_headers(self) -> dict[str, str]:
        named = {
            "retry-after": self.retry_after,
            "content-encoding": self.compress,
            "content-type": self.content_type,
            **(self.headers or {}),
        }
        return {str(name).lower(): str(value) for name, value in named.items() if value is not None}

    def delay_before(self, output: int) -> float:
        if output == 0:
            return self.first_token
        return self.gap[output - 1] if isinstance(self.gap, Sequence) else self.gap

    def _check_content(self) -> None:
        _require(self, "text", _is_list(self.text, str), "a str or a list of str")
        _require(self, "reasoning", _is_list(self.reasoning or (), str), "a str or a list of str")
        _require(self, "tool_calls", _is_list(self.tool_calls, ToolCall), "a list of ToolCall")
        is_raw = isinstance(self.body, bytes | None) or _is_list(self.body, bytes)
        _require(self, "body", is_raw, "bytes or a list of bytes")
        _require(self, "error_message", isinstance(self.error_message, str), "a str")
        _require_one_of(self, "finish_reason", get_args(FinishReason))
        _require(self, "input_tokens", _is_int(self.input_tokens), "an int, 0 or more")
        _require(self, "output_tokens", _is_int(self.output_tokens or 0), "an int, 0 or more")

    def _check_timing(self) -> None:
        for name in ("headers_delay", "first_token"):
            _require(self, name, _is_seconds(getattr(self, name)), "seconds, 0 or more")
        gaps = self.gap if isinstance(self.gap, Sequence) else [self.gap]
        _require(self, "gap", all(map(_is_seconds, gaps)), "seconds, 0 or more, or a list of them")
        if isinstance(self.gap, Sequence):
            count = max(self.output_count - 1, 0)
            _require(self, "gap", len(gaps) == count, f"a list of {count}, one for each gap")
        if self.keep_alive is not None:
            is_interval = _is_seconds(self.keep_alive) and self.keep_alive > 0
            _require(self, "keep_alive", is_interval, "seconds, above 0")

    def _check_fault(self) -> None:
        _require_one_of(self, "fault", (*get_args(Fault), None))
        reached = self.after == "finish" or _is_int(self.after, 0, self.output_count)
        _require(
            self, "after", reached, f'"finish" or a count of outputs, 0 to {self.output_count}'
        )
        if self.fault in (None, "reset"):
            _require(self, "after", self.after == 0, f"0 when fault is {self.fault!r}")

    def _check_http(self) -> None:
        _require(self, "status", _is_int(self.status, 200, 599), "an int from 200 to 599")
        _require(self, "split", self.split is None or _is_int(self.split, 1), "an int, 1 or more")
        _require(self, "headers", isinstance(self.headers, Mapping | None), "a dict")
        _require_one_of(self, "compress", tuple(COMPRESSORS))
        # A missing brotli or zstandard should fail here, and not in the server's thread.
        COMPRESSORS[self.compress]()
        for name, value in self.extra_headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise ValueError(f"Reply.headers: {name!r}: {value!r} is not a valid HTTP header")


def _chunks(text: str | Sequence[str] | None) -> Sequence[str]:
    return _WORD.findall(text) if isinstance(text, str) else text or ()


def _is_list(value: object, item_type: type) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, item_type) for item in value)


def _is_int(value: object, least: int = 0, most: float = math.inf) -> bool:
    return isinstance(value, int) and least <= value <= most


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and value >= 0


def _require(owner: object, name: str, holds: bool, expected: str) -> None:
    if not holds:
        found = repr(getattr(owner, name))
        raise ValueError(f"{type(owner).__name__}.{name} must be {expected}, not {found:.80}")


def _require_one_of(owner: object, name: str, choices: tuple[object, ...]) -> None:
    _require(owner, name, getattr(owner, name) in choices, f"one of {choices}")
