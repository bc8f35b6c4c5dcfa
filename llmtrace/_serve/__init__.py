"""Gets the metrics and the status page out of the process, for all workers of a server."""

from llmtrace._serve.worker import start

__all__ = ["start"]
