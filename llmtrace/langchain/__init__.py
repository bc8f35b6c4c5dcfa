"""For LangChain: a model client whose streams survive, and middleware that guards tools."""

from llmtrace._errors import StreamInterrupted
from llmtrace.langchain._client import ModelClient
from llmtrace.langchain._middleware import GuardTools
from llmtrace.langchain._recovery import Piece

__all__ = ["GuardTools", "ModelClient", "Piece", "StreamInterrupted"]
