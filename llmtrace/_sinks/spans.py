"""Spans, named by OpenTelemetry's GenAI conventions v0.1.0. They never hold content."""

from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, get_current_span

from llmtrace import _tracing
from llmtrace._core.reasons import WITHDRAWN
from llmtrace._core.records import (
    AttemptRecord,
    BudgetRecord,
    RetryRecord,
    StepRecord,
    WarningRecord,
)
from llmtrace._safety import guarded, report_internal_error

# The operation, and the attribute that takes the step's name.
_OPERATIONS = {
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "chain": ("invoke_workflow", "gen_ai.agent.name"),
    "retriever": ("retrieval", "gen_ai.data_source.id"),
}
_INFERENCE = {"chat", "text_completion", "generate_content", "embeddings"}


def start(
    name: str,
    parent: Context | None,
    kind: SpanKind,
    attributes: dict[str, Any],
    start_time: int | None = None,
    scope: tuple[str, str, str] = _tracing.SCOPE,
) -> Span:
    try:
        return _tracing.tracer(scope).start_span(
            name, parent, kind, attributes, start_time=start_time
        )
    except Exception:
        report_internal_error("start_span")
        return INVALID_SPAN


def start_step(kind: str, name: str, parent: Context | None, serving: bool) -> Span:
    attributes = {"llmtrace.kind": kind}
    if kind in _OPERATIONS:
        operation, name_attribute = _OPERATIONS[kind]
        attributes |= {"gen_ai.operation.name": operation, name_attribute: name}
        name = f"{operation} {name}"
    return start(name, parent, SpanKind.SERVER if serving else SpanKind.INTERNAL, attributes)


def start_attempt(
    request: Any,
    host: str | None,
    port: int | None,
    parent: Context | None,
    start_time: int | None = None,
) -> Span:
    attributes = {
        "gen_ai.operation.name": request.operation,
        "gen_ai.provider.name": request.provider,
        "gen_ai.request.model": request.model,
    }
    if host is not None:
        attributes["server.address"] = host
        attributes["server.port"] = port
    if request.stream:
        attributes["gen_ai.request.stream"] = True
    if request.max_tokens is not None:
        attributes["gen_ai.request.max_tokens"] = request.max_tokens
    if request.temperature is not None:
        attributes["gen_ai.request.temperature"] = request.temperature
    if request.top_p is not None:
        attributes["gen_ai.request.top_p"] = request.top_p
    if request.effort:
        attributes["gen_ai.request.reasoning.level"] = request.effort
    name = f"{request.operation} {request.model}"
    return start(name, parent, SpanKind.CLIENT, attributes, start_time)


def usage_is_reported_above() -> bool:
    """Whether the current span is another library's span for this same model call."""
    span = get_current_span()
    attributes = getattr(span, "attributes", None)
    if not attributes or not span.is_recording():
        return False
    return (
        attributes.get("gen_ai.operation.name") in _INFERENCE
        or attributes.get("openinference.span.kind") in ("LLM", "EMBEDDING")
        or "llm.request.type" in attributes
    )


@guarded
def end_attempt(span: Span, record: AttemptRecord, with_usage: bool) -> None:
    if not span.is_recording():
        return
    usage = record.usage
    attributes: dict[str, Any] = {
        "llmtrace.outcome": record.outcome,
        "llmtrace.policy": record.target.policy,
        "llmtrace.enforced": record.target.enforced,
        "llmtrace.pool_wait": record.pool_wait,
        "llmtrace.connect": record.connect,
        "llmtrace.first_token": record.first_token,
        "llmtrace.idle": record.idle,
        "llmtrace.consumer": record.consumer,
        "llmtrace.total": record.total,
        "llmtrace.retry_after": record.retry_after,
        "llmtrace.exception.type": record.error_type,
        "http.response.status_code": record.status,
        "gen_ai.response.id": record.response_id,
        "gen_ai.response.model": record.response_model,
        "gen_ai.response.finish_reasons": record.finish_reasons or None,
        "gen_ai.response.time_to_first_chunk": record.first_chunk,
    }
    if with_usage:
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read_tokens
        attributes["gen_ai.usage.cache_write.input_tokens"] = usage.cache_write_tokens
        attributes["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens
    if record.retry is not None:
        attributes |= _retry_attributes(record.retry)
    _end(span, record.outcome, attributes)


@guarded
def end_step(span: Span, record: StepRecord, budget: BudgetRecord | None) -> None:
    if not span.is_recording():
        return
    attributes: dict[str, Any] = {
        "llmtrace.outcome": record.outcome,
        "llmtrace.exception.type": record.error_type,
    }
    if budget is not None:
        # A request's route is known only once it has been routed.
        span.update_name(record.name)
        attributes["llmtrace.budget.seconds"] = budget.seconds
        attributes["llmtrace.budget.unaccounted"] = budget.unaccounted
    _end(span, record.outcome, attributes)


def _end(span: Span, outcome: str, attributes: dict[str, Any]) -> None:
    if outcome != "ok" and outcome not in WITHDRAWN:
        attributes["error.type"] = outcome
        span.set_status(StatusCode.ERROR, outcome)
    span.set_attributes(_known(attributes))
    span.end()


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def _retry_attributes(retry: RetryRecord) -> dict[str, Any]:
    return {
        "http.request.resend_count": retry.attempt - 1,
        "llmtrace.retry.reason": retry.reason,
        "llmtrace.retry.by": retry.by,
        "llmtrace.retry.backoff": retry.backoff,
        "llmtrace.retry.retry_after": retry.retry_after,
    }


@guarded
def _add_event(span: Span, name: str, attributes: dict[str, Any]) -> None:
    if span.is_recording():
        span.add_event(name, _known(attributes))


def tool_retry(span: Span, retry: RetryRecord) -> None:
    _add_event(span, "llmtrace.retry", _retry_attributes(retry))


def warning(span: Span, record: WarningRecord) -> None:
    attributes = {
        "llmtrace.budget": record.budget,
        "llmtrace.budget.seconds": record.seconds,
        "llmtrace.budget.used": record.used,
        "llmtrace.budget.in_progress": record.in_progress,
        "llmtrace.budget.spent": [f"{step} {seconds:.2f} s" for step, seconds in record.spent],
    }
    _add_event(span, "llmtrace.budget.warning", attributes)


def breaker_transition(span: Span, breaker: str, enforced: bool, to: str) -> None:
    attributes = {
        "llmtrace.breaker": breaker,
        "llmtrace.breaker.to": to,
        "llmtrace.enforced": enforced,
    }
    _add_event(span, "llmtrace.breaker.transition", attributes)
