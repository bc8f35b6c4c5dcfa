"""A timed piece of a request: a budget, stage, chain, agent, tool, retriever or HTTP call."""

from time import monotonic
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.context import Context
from opentelemetry.trace import Span, set_span_in_context

from llmtrace import _settings
from llmtrace._blocks import Block
from llmtrace._core.records import BudgetRecord, StepRecord
from llmtrace._core.validation import Name, checked
from llmtrace._errors import outcome_of
from llmtrace._safety import guarded
from llmtrace._scope import Scope
from llmtrace._sinks import metrics, recorder, spans


class Place:
    """Where something sits in its request: in the waterfall, and in the budgets that it uses."""

    __slots__ = ("budget", "journal", "kind", "name", "parent", "path", "start")

    def __init__(self, kind: str, name: str, scope: Scope, start: float) -> None:
        self.kind = kind
        self.name = name
        self.start = start
        self.parent = parent = scope.step and scope.open_step()
        self.journal: recorder.Journal
        self.path: recorder.Path
        if parent is None:
            self.journal, self.path = recorder.Journal(scope.request_id), (start,)
        else:
            self.journal, self.path = parent.journal, (*parent.path, start)
        self.budget = None if kind in recorder.CONTAINERS else scope.budget and scope.open_budget()
        if self.budget is not None:
            self.budget.charge(kind, name, 1, start)

    def vacate(self, now: float, outcome: str) -> None:
        if self.budget is not None:
            self.budget.charge(self.kind, self.name, -1, now)
        if self.parent is None:
            recorder.keep(self.journal, self.name, self.start, now - self.start, outcome)


class Step(Place):
    __slots__ = ("adoptable", "finished", "span")

    def __init__(
        self,
        kind: str,
        name: str,
        scope: Scope,
        parent_context: Context | None = None,
        *,
        serving: bool = False,
        span: Span | None = None,
    ) -> None:
        self.span = span or spans.start_step(kind, name, parent_context, serving)
        self.finished = False
        # True for a LangChain tool's step, until a guard inside the tool has taken it as its own.
        self.adoptable = False
        super().__init__(kind, name, scope, monotonic())

    @property
    def trace_id(self) -> int:
        return self.span.get_span_context().trace_id

    def make_current(self, parent_context: Context | None = None) -> None:
        """For a `Block`, which puts the outer context back."""
        otel_context.attach(set_span_in_context(self.span, parent_context))

    @guarded
    def end(
        self,
        error: BaseException | None,
        outcome: str | None = None,
        budget: BudgetRecord | None = None,
    ) -> None:
        if self.finished:
            return
        self.finished = True
        now = monotonic()
        outcome = outcome or outcome_of(error)
        error_type = type(error).__qualname__ if error and outcome != "ok" else None
        record = StepRecord(
            self.kind, self.name, self.trace_id, self.start, now - self.start, outcome, error_type
        )
        self.journal.add(self.path, record)
        if budget is not None and self.parent is None:
            self.journal.budget = budget
        self.vacate(now, outcome)
        metrics.step(record, budget)
        spans.end_step(self.span, record, budget)


class stage(Block[None]):
    """Time a piece of your own work, as a context manager or a decorator."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name: str = checked("the stage's name", name, Name)

    def open(self, outer: Scope) -> tuple[dict[str, Any], None]:
        if _settings.current().disabled:
            return {"step": None}, None
        step = Step("stage", self._name, outer)
        step.make_current()
        return {"step": step}, None

    def close(self, scope: Scope, error: BaseException | None) -> None:
        if scope.step is not None:
            scope.step.end(error)
