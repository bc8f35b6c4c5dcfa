"""A scriptable model provider on loopback, for testing slow and broken calls."""

from llmtrace.testing._provider import FakeProvider
from llmtrace.testing._reply import Reply, ToolCall
from llmtrace.testing._request import Request
from llmtrace.testing._reset import reset

__all__ = ["FakeProvider", "Reply", "Request", "ToolCall", "reset"]
