"""What happened, frozen, so that the sinks cannot disagree. Times are in seconds."""

from typing import Literal

from msgspec import Struct

from llmtrace._core.reasons import Reason


class Target(Struct, frozen=True):
    """What a model call went to, and under which policy."""

    provider: str
    model: str
    policy: str
    enforced: bool


class Usage(Struct, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class RetryRecord(Struct, frozen=True):
    """Why attempt number `attempt` was made."""

    attempt: int
    reason: Reason
    by: Literal["sdk", "llmtrace"]
    backoff: float
    retry_after: float | None


class AttemptRecord(Struct, frozen=True, kw_only=True):
    target: Target
    trace_id: int
    start: float
    total: float
    outcome: Reason
    size: int = 0
    effort: str = ""
    retry: RetryRecord | None = None
    status: int | None = None
    retry_after: float | None = None
    error_type: str | None = None
    pool_wait: float | None = None
    connect: float | None = None
    first_chunk: float | None = None
    first_token: float | None = None
    idle: float | None = None
    consumer: float | None = None
    usage: Usage = Usage()
    finish_reasons: tuple[str, ...] = ()
    response_id: str | None = None
    response_model: str | None = None


class StepRecord(Struct, frozen=True):
    kind: str
    name: str
    trace_id: int
    start: float
    total: float
    outcome: str
    error_type: str | None = None


class BudgetRecord(Struct, frozen=True):
    """What a budget adds to its step's record."""

    seconds: float
    unaccounted: float
    warned_at: float | None


class WarningRecord(Struct, frozen=True):
    budget: str
    seconds: float
    used: float
    in_progress: tuple[str, ...]
    spent: tuple[tuple[str, float], ...] = ()
