"""Turns records into metrics."""

from time import time

from llmtrace._core.reasons import Reason
from llmtrace._core.records import AttemptRecord, BudgetRecord, RetryRecord, StepRecord, Target
from llmtrace._core.sizes import size_class
from llmtrace._safety import guarded
from llmtrace._sinks import catalog

FLAG = {True: "true", False: "false"}
_STAGE_KINDS = {"stage", "tool", "retriever", "http"}


@guarded
def attempt(record: AttemptRecord) -> None:
    target, trace_id, now = record.target, record.trace_id, time()
    provider, model = target.provider, target.model
    labels = provider, model, target.policy
    catalog.ATTEMPTS.labels(*labels, FLAG[target.enforced], record.outcome).inc()
    catalog.DURATION.labels(*labels).observe(record.total, trace_id, now)
    if record.pool_wait is not None:
        catalog.POOL_WAIT.labels(*labels).observe(record.pool_wait, trace_id, now)
    if record.connect is not None:
        catalog.CONNECT.labels(*labels).observe(record.connect, trace_id, now)
    if record.first_token is not None:
        series = catalog.FIRST_TOKEN.labels(*labels, size_class(record.size), record.effort)
        series.observe(record.first_token, trace_id, now)
    if record.idle is not None:
        catalog.IDLE.labels(*labels).observe(record.idle, trace_id, now)
    if record.consumer is not None:
        catalog.CONSUMER.labels(*labels).observe(record.consumer, trace_id, now)
    # A negative count from a broken server would make the counter fall.
    if (tokens := record.usage.input_tokens) and tokens > 0:
        catalog.TOKENS.labels(provider, model, "input").inc(tokens)
    if (tokens := record.usage.output_tokens) and tokens > 0:
        catalog.TOKENS.labels(provider, model, "output").inc(tokens)


@guarded
def call(target: Target, outcome: Reason, retried: bool) -> None:
    labels = target.provider, target.model, target.policy, FLAG[target.enforced]
    catalog.CALLS.labels(*labels, outcome, FLAG[retried]).inc()


@guarded
def retry(target: Target, record: RetryRecord) -> None:
    catalog.RETRIES.labels(target.provider, target.model, record.reason, record.by).inc()


@guarded
def model_time(model: str, seconds: float, trace_id: int) -> None:
    """A whole call's part in a budget."""
    catalog.STAGE.labels(model, "model").observe(seconds, trace_id, time())


@guarded
def step(record: StepRecord, budget: BudgetRecord | None = None) -> None:
    name, exemplar = record.name, (record.trace_id, time())
    if record.kind in _STAGE_KINDS:
        catalog.STAGE.labels(name, record.kind).observe(record.total, *exemplar)
    if record.kind == "tool":
        catalog.TOOL_CALLS.labels(name, record.outcome).inc()
    if budget is not None:
        catalog.BUDGETS.labels(name, record.outcome).inc()
        catalog.UNACCOUNTED.labels(name).observe(budget.unaccounted, *exemplar)
        used = record.total / budget.seconds if budget.seconds > 0 else 1.0
        catalog.BUDGET_USED.labels(name).observe(used, *exemplar)
