"""A request that is not to a model. It is timed and capped, and never retried or judged."""

from math import inf
from typing import Any

from opentelemetry.trace import NonRecordingSpan, get_current_span

from llmtrace._core.limits import Limits
from llmtrace._core.reasons import Reason
from llmtrace._hooks.exchange import Exchange
from llmtrace._hooks.headers import Headers
from llmtrace._hooks.langchain_models import ModelRun
from llmtrace._scope import Scope
from llmtrace._steps import Step


class PlainExchange(Exchange):
    _step: Step | None = None

    def __init__(self, http: Any, request: Any, sent: Headers, host: str, scope: Scope) -> None:
        super().__init__(http, request, sent, host, scope)
        # The current span is OpenTelemetry's, or the application's, and not ours to end.
        self.span = NonRecordingSpan(get_current_span().get_span_context())
        # A LangChain model with an API of its own is timed by its run, and is no tool.
        for_a_model = isinstance(scope.run, ModelRun) and scope.run.awaits_its_call()
        if not for_a_model:
            self.share = "tool"
            if scope.open_step() is not None:
                self._step = Step("http", host, scope, span=self.span)
        self.deadline = scope.deadline(self.share, self.timeline.start)
        if self.deadline < inf:
            self.limits = Limits(self.deadline)
        self.watched = self.limits is not None or self._step is not None

    def record(self, outcome: Reason, error: BaseException | None) -> None:
        if self._step is not None:
            self._step.end(error, outcome)

    def explain(self, reason: Reason, error: BaseException | None) -> None:
        # Its class and status explain any other failure.
        if reason == "budget":
            super().explain(reason, error)
