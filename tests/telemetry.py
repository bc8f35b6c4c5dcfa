"""What llmtrace reports, read back through a real tracer provider and registry."""

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from prometheus_client import CollectorRegistry, generate_latest

import llmtrace


class Telemetry(SpanProcessor):
    def __init__(self, caplog):
        self.spans, self.started = [], 0
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(self)
        self.tracer = self.tracer_provider.get_tracer("test")
        self.registry = CollectorRegistry()
        self._caplog = caplog
        llmtrace.instrument(registry=self.registry, tracer_provider=self.tracer_provider)
        self._before = self._samples()

    def on_start(self, span, parent_context=None):
        self.started += 1

    def on_end(self, span):
        self.spans.append(span)

    @property
    def attempts(self):
        return [span for span in self.spans if "llmtrace.total" in span.attributes]

    @property
    def outcomes(self):
        return [span.attributes["llmtrace.outcome"] for span in self.attempts]

    @property
    def attempt(self):
        """The attributes of the only attempt."""
        (span,) = self.attempts
        return span.attributes

    def span(self, name):
        (span,) = (span for span in self.spans if span.name == name)
        return span

    def ancestors(self, span):
        by_id = {span.context.span_id: span for span in self.spans}
        names = []
        while span.parent is not None:
            span = by_id[span.parent.span_id]
            names.append(span.name)
        return names

    def events(self, name):
        return [e.attributes for span in self.spans for e in span.events if e.name == name]

    def logs(self, containing=""):
        lines = [r.getMessage() for r in self._caplog.records if r.name == "llmtrace"]
        return [line for line in lines if containing in line]

    def _samples(self):
        return {
            (sample.name, frozenset(sample.labels.items())): sample.value
            for metric in self.registry.collect()
            for sample in metric.samples
        }

    def _matching(self, name, labels):
        return {
            key: value
            for key, value in self._samples().items()
            if key[0] == f"llmtrace_{name}" and labels.items() <= key[1]
        }

    def count(self, name, **labels):
        """How much the matching series have grown during the test."""
        matching = self._matching(name, labels)
        return sum(value - self._before.get(key, 0) for key, value in matching.items())

    def gauge(self, name, **labels):
        return max(self._matching(name, labels).values())

    def everything(self):
        from llmtrace._serve import page, snapshot

        spans = [span.to_json() for span in self.spans]
        status = page.render(snapshot.take())
        return "\n".join([*spans, *self.logs(), generate_latest(self.registry).decode(), status])
