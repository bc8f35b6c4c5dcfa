"""A tracer provider whose spans are counted and thrown away."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult


class CountingExporter(SpanExporter):
    def __init__(self):
        self.count = 0
        self.latest = ()

    def export(self, spans):
        self.count += len(spans)
        self.latest = spans[-8:]
        return SpanExportResult.SUCCESS


def count_spans():
    """Set the global provider, and return its exporter."""
    exporter = CountingExporter()
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


def flush_spans():
    trace.get_tracer_provider().force_flush()
