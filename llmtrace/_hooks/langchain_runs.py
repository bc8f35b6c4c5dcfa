"""Makes a LangChain run the parent of whatever happens inside it.

A run's end callback can come in another context than its start, so nothing set here is ever
reset. It lapses instead: once the run has finished, it answers with what lay beneath it.
"""

from typing import Any

from msgspec import structs
from opentelemetry import context as otel_context
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, get_current_span, set_span_in_context

from llmtrace._scope import Scope, current_scope
from llmtrace._steps import Step


class _RunContext(Context):
    run: "Run"
    outer: Context

    def get(self, key: str, default: Any = None) -> Any:
        return self.outer.get(key, default) if self.run.finished else super().get(key, default)

    def copy(self) -> dict[str, object]:
        return self.outer.copy() if self.run.finished else super().copy()


class Run:
    """`nested` is for a run with no parent that was started inside another run all the same."""

    finished = False
    # None for a run that has no span of its own.
    step: Step | None = None

    def __init__(self, parent: "Run | None", nested: bool) -> None:
        self.parent = parent
        scope, context = current_scope.get(), otel_context.get_current()
        # Siblings in a batch all start in one context, and must not nest under each other.
        if not nested:
            scope = scope.run.base_scope if scope.run and _is_set_by_run(scope) else scope
            context = context.run.base_context if isinstance(context, _RunContext) else context
        self.base_scope: Scope = scope
        self.base_context: Context = context
        # Where this run's children go: under the parent run, unless the application has opened a
        # step or a span of its own since that began.
        self.scope: Scope = scope
        self.context: Context = context
        if parent is not None:
            if scope.step is None or scope.step is parent.base_scope.step:
                self.scope = structs.replace(scope, step=parent.scope.step)
            span = get_current_span(context)
            if span is INVALID_SPAN or span is get_current_span(parent.base_context):
                self.context = set_span_in_context(get_current_span(parent.context), context)

    def open_step(self, kind: str, name: str) -> None:
        self.step = Step(kind, name, self.scope, self.context)
        self.step.adoptable = kind == "tool"
        self.scope = structs.replace(self.scope, step=self.step)
        self.context = set_span_in_context(self.step.span, self.context)

    def enter(self) -> None:
        scope = current_scope.get()
        while scope.run and scope.run.finished and scope.outer and _is_set_by_run(scope):
            scope = scope.outer
        current_scope.set(structs.replace(self.scope, outer=scope, run=self))
        outer = otel_context.get_current()
        if outer is not self.context:
            while isinstance(outer, _RunContext) and outer.run.finished:
                outer = outer.outer
            context = _RunContext(self.context.copy())
            context.run, context.outer = self, outer
            otel_context.attach(context)

    def claim(self) -> None:
        """A model call has been seen on the wire inside this run."""

    def end(self, error: BaseException | None, result: Any = None) -> None:
        self.finished = True
        if self.step is not None:
            self.step.end(error)


def _is_set_by_run(scope: Scope) -> bool:
    return scope.outer is not None and scope.run is not scope.outer.run
