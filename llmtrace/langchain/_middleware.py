"""Agent middleware that guards each tool by its declared kind."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException

from llmtrace._core.validation import checked
from llmtrace._errors import Refused, ToolTimeout
from llmtrace._tables import Table
from llmtrace._tool_guard import Guard, ToolKind, ToolKindOrNone
from llmtrace._tracing import new_key


class GuardTools(AgentMiddleware[Any, Any]):
    """Applies `guard_tool` to an agent's tools, and tells the model when one gave no result.

    A tool's kind comes from `kinds`, by its name, or from `kind` in its `metadata`. That may also
    hold a `timeout`, and `idempotency_key`, the name of the argument that takes the key.
    """

    def __init__(self, kinds: Mapping[str, ToolKind] | None = None) -> None:
        super().__init__()
        self._kinds = {
            name: checked(f"the kind of {name}", kind, ToolKindOrNone)
            for name, kind in (kinds or {}).items()
        }
        self._guards: Table[tuple[str, Any, Any], Guard] = Table(lambda key: Guard(*key))

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        guard, request, key = self._prepare(request)

        def run() -> Any:
            return _raise_if_error(handler(request))

        try:
            return guard.call(run, key) if guard else run()
        except (Refused, ToolTimeout, _Rejected) as error:
            return _message_for(request, error)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        guard, request, key = self._prepare(request)

        async def run() -> Any:
            return _raise_if_error(await handler(request))

        try:
            return await (guard.acall(run, key, _is_blocking(request.tool)) if guard else run())
        except (Refused, ToolTimeout, _Rejected) as error:
            return _message_for(request, error)

    def _prepare(self, request: Any) -> tuple[Guard | None, Any, str | None]:
        tool, call = request.tool, request.tool_call
        functions = getattr(tool, "func", None), getattr(tool, "coroutine", None)
        if tool is None or any(hasattr(function, "llmtrace_guard") for function in functions):
            return None, request, None
        declared, key = tool.metadata or {}, None
        if argument := declared.get("idempotency_key"):
            # Never the model's own choice, which it might repeat for another write.
            key = new_key()
            request = request.override(tool_call=call | {"args": call["args"] | {argument: key}})
        kind = self._kinds.get(tool.name) or declared.get("kind")
        return self._guards[tool.name, kind, declared.get("timeout")], request, key


class _Rejected(ToolException):
    """Carries LangChain's own error message, for bad arguments say, through the guard."""


def _raise_if_error(result: Any) -> Any:
    if isinstance(result, ToolMessage) and result.status == "error":
        raise _Rejected(result)
    return result


def _is_blocking(tool: Any) -> bool:
    """Whether LangChain runs it on a thread, which cancelling does not stop."""
    return getattr(tool, "coroutine", True) is None or type(tool)._arun is BaseTool._arun


def _message_for(request: Any, error: Refused | ToolTimeout | _Rejected) -> Any:
    if isinstance(error, _Rejected):
        return error.args[0]
    if isinstance(error, Refused):
        status, advice = "skipped", "The tool did not run. Go on without it."
    elif error.outcome_unknown:
        status, advice = (
            "outcome_unknown",
            "The change may have been made. Check before repeating it.",
        )
    else:
        status, advice = "timed_out", "The tool gave no result in time. Go on without it."
    call = request.tool_call
    content = {"tool": call["name"], "status": status, "reason": error.reason, "advice": advice}
    return ToolMessage(
        json.dumps(content), tool_call_id=call["id"], name=call["name"], status="error"
    )
