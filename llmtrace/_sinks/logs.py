"""Log lines. Names come from users and providers, so they are logged through %r."""

from llmtrace._core.records import RetryRecord, WarningRecord
from llmtrace._safety import guarded, log


def request_id(given: str | None, trace_id: int) -> str:
    return given or f"{trace_id:032x}"


@guarded
def retry(request_id: str, target: str, record: RetryRecord) -> None:
    retry_after = "none" if record.retry_after is None else f"{record.retry_after:g}s"
    log.warning(
        "retry: request_id=%s target=%r attempt=%d reason=%s by=%s backoff=%.3fs retry_after=%s",
        *(request_id, target, record.attempt, record.reason, record.by, record.backoff),
        retry_after,
    )


@guarded
def warning(request_id: str, record: WarningRecord) -> None:
    spent = ", ".join(f"{step} {seconds:.2f}s" for step, seconds in record.spent)
    log.warning(
        "budget warning: request_id=%s budget=%r used=%.2fs of %.4gs in_progress=%r%s",
        *(request_id, record.budget, record.used, record.seconds),
        ", ".join(record.in_progress) or "unaccounted",
        f" spent={spent!r}" if spent else "",
    )


@guarded
def breaker_transition(breaker: str, enforced: bool, to: str) -> None:
    shadow = "" if enforced else " (in shadow: no call is refused)"
    log.warning("breaker %r is now %s%s", breaker, to, shadow)
