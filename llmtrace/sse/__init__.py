"""Server-sent events for a model's answer, which survive silences and dropped connections."""

from importlib.util import find_spec

if find_spec("sse_starlette") is None:
    raise ImportError(
        'llmtrace.sse needs sse-starlette: pip install ".[sse]" in llmtrace\'s source'
    )

from llmtrace.sse._memory import MemoryBuffer
from llmtrace.sse._redis import RedisBuffer
from llmtrace.sse._streams import Streams

__all__ = ["MemoryBuffer", "RedisBuffer", "Streams"]
