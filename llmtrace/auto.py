"""Import this to see every model call: `instrument()`, /metrics, the status page and OTLP."""

from llmtrace import _serve, _settings, _tracing, instrument

instrument()
if not _settings.current().disabled:
    _tracing.export_if_asked()
    _serve.start(_settings.current().address, _settings.current().status)
