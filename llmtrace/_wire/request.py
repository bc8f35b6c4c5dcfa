"""What a model call asks for, in terms that are the same for every dialect."""

import msgspec

from llmtrace._wire.decoding import Shape, count, name
from llmtrace._wire.limits import MAX_CHOICES
from llmtrace._wire.providers import provider_at
from llmtrace._wire.reply import Read


class Dialect(msgspec.Struct, frozen=True):
    name: str
    operation: str
    provider: str  # for a host that is not known
    read: Read
    # The reply is one long array of vectors, with all that matters before or after it.
    vectors: bool = False


class ModelRequest(msgspec.Struct, frozen=True, gc=False):
    dialect: Dialect
    operation: str
    provider: str
    model: str
    stream: bool
    size: int
    effort: str = ""
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    choices: int = 1


class Message(Shape):
    """A role is what tells a conversation from any other list called `messages`."""

    role: str


def describe(
    dialect: Dialect,
    host: str,
    body: bytes,
    model: object,
    *,
    stream: object = False,
    effort: object = None,
    max_tokens: object = None,
    temperature: object = None,
    top_p: object = None,
    choices: object = None,
) -> ModelRequest:
    """Build the request from raw JSON values. One of the wrong type counts as not given."""
    return ModelRequest(
        dialect,
        dialect.operation,
        provider_at(host) or dialect.provider,
        name(model) or "unknown",
        stream is True,
        len(body),
        "" if effort is None else _effort(effort),
        None if max_tokens is None else count(max_tokens),
        None if temperature is None else _number(temperature),
        None if top_p is None else _number(top_p),
        1 if choices is None else min(count(choices) or 1, MAX_CHOICES),
    )


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e9 else None


def _effort(value: object) -> str:
    """A level as it is, and a switch or a budget of thinking tokens as a coarse level."""
    if isinstance(value, str):
        return value.lower() if len(value) <= 16 and value.isascii() and value.isalpha() else ""
    if not isinstance(value, int):
        return ""
    if value is True or value < 0:  # the model decides
        return "auto"
    if value == 0:
        return "none"
    return "low" if value <= 2048 else "medium" if value <= 16384 else "high"
