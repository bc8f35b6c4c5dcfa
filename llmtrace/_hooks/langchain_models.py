"""A LangChain model's run. If its call is not seen on the wire, the callbacks stand in."""

from time import monotonic, time_ns
from types import SimpleNamespace
from typing import Any

from msgspec import structs

from llmtrace import _settings
from llmtrace._core.records import AttemptRecord, Target, Usage
from llmtrace._core.timeline import Timeline
from llmtrace._errors import outcome_of
from llmtrace._hooks.langchain_runs import Run
from llmtrace._sinks import metrics, spans
from llmtrace._steps import Place

# LangChain's names, where OpenTelemetry's differ.
_PROVIDERS = {
    "amazon_bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "xai": "x_ai",
}


class ModelRun(Run):
    claimed = False
    streamed = False

    def begin(self, operation: str, name: str, metadata: dict[str, Any], prompt: Any) -> None:
        self._operation = operation
        self._metadata = metadata
        self._prompt = prompt
        self._model = str(metadata.get("ls_model_name") or name)
        self._timeline = Timeline(monotonic())
        # With several prompts, every request is made in the context of the last run.
        self.batch = [self]
        self._budget = self.scope.budget and self.scope.open_budget()
        if self._budget is not None:
            self._budget.charge("model", self._model, 1, self._timeline.start)

    def _stop_charging(self) -> None:
        budget, self._budget, self._prompt = self._budget, None, None
        if budget is not None:
            budget.charge("model", self._model, -1, monotonic())

    def awaits_its_call(self) -> bool:
        # After the first token, a call is the consumer's own, made between chunks.
        return not (self.claimed or self.streamed or self.finished)

    def claim(self) -> None:
        if not self.awaits_its_call():
            return
        for run in self.batch:
            run.claimed = True
            run._stop_charging()
        if self.base_scope.run is not None:
            self.base_scope.run.claim()

    def chunk(self, has_output: bool) -> None:
        self.streamed = True
        if has_output:
            now = monotonic()
            self._timeline.arrive(now, 1)
            self._timeline.asked = now

    def end(self, error: BaseException | None, result: Any = None) -> None:
        self.finished = True
        self.batch = []
        if self.claimed:
            return
        size = sum(len(str(getattr(part, "content", part))) for part in self._prompt)
        self._stop_charging()
        usage = _usage(result)
        # LangChain zeroes the cost of an answer from its cache, which is no call.
        if usage.get("total_cost") != 0:
            self._record(error, usage, size)

    def _record(self, error: BaseException | None, usage: dict[str, Any], size: int) -> None:
        now, timeline, scope = monotonic(), self._timeline, self.scope
        timeline.finish(now)
        total, outcome = now - timeline.start, outcome_of(error)
        provider = str(self._metadata.get("ls_provider") or "unknown")
        request = SimpleNamespace(
            operation=self._operation,
            provider=_PROVIDERS.get(provider, provider),
            model=self._model,
            stream=self.streamed,
            max_tokens=self._metadata.get("ls_max_tokens"),
            temperature=self._metadata.get("ls_temperature"),
            top_p=None,
            effort="",
        )
        span = spans.start_attempt(request, None, None, self.context, time_ns() - int(total * 1e9))
        policy = scope.policy.name if scope.policy else _settings.current().policy
        record = AttemptRecord(
            target=Target(request.provider, self._model, policy, False),
            trace_id=span.get_span_context().trace_id,
            start=timeline.start,
            total=total,
            outcome=outcome,
            size=size,
            error_type=type(error).__qualname__ if error else None,
            first_token=timeline.first_token,
            idle=None if timeline.first_token is None else timeline.idle,
            usage=Usage(usage.get("input_tokens"), usage.get("output_tokens")),
        )
        place = Place("model", self._model, structs.replace(scope, budget=None), timeline.start)
        place.journal.add(place.path, record)
        place.vacate(now, outcome)
        metrics.attempt(record)
        metrics.call(record.target, outcome, False)
        if scope.open_budget() is not None:
            metrics.model_time(self._model, total, record.trace_id)
        spans.end_attempt(span, record, True)


def _usage(result: Any) -> dict[str, Any]:
    for generations in getattr(result, "generations", ()):
        for generation in generations:
            if usage := getattr(getattr(generation, "message", None), "usage_metadata", None):
                return dict(usage)
    return {}
