"""The callback handler that LangChain adds to every run, with nothing for the user to pass."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks.base import BaseCallbackHandler
from langchain_core.callbacks.manager import (
    AsyncCallbackManagerForLLMRun,
    CallbackManagerForLLMRun,
)
from langchain_core.runnables.config import var_child_runnable_config

from llmtrace._hooks.langchain_models import ModelRun
from llmtrace._hooks.langchain_runs import Run
from llmtrace._hooks.patches import patches
from llmtrace._safety import after_fork, guarded
from llmtrace._scope import current_scope

# LangChain never ends some runs, such as a cancelled one. Past this, the oldest is ended here.
MAX_OPEN_RUNS = 10_000

_runs: dict[object, Run] = {}
after_fork(_runs.clear)


def _key(run_id: UUID | str) -> object:
    # An integer's hash is far cheaper than a UUID's. LangChain also lets a caller's string through.
    return getattr(run_id, "int", run_id)


def _start(kind: type[Run], run_id: UUID, parent_run_id: UUID | None) -> Any:
    if len(_runs) >= MAX_OPEN_RUNS and (oldest := _runs.pop(next(iter(_runs)), None)):
        oldest.end(GeneratorExit())
    parent = _runs.get(_key(parent_run_id)) if parent_run_id else None
    nested = parent is None and var_child_runnable_config.get() is not None
    run = _runs[_key(run_id)] = kind(parent, nested)
    return run


def _name(serialized: dict[str, Any] | None, details: dict[str, Any], default: str) -> str:
    return str(details.get("name") or (serialized or {}).get("name") or default)


def _start_model(
    operation: str, serialized: dict[str, Any] | None, prompt: Any, details: dict[str, Any]
) -> None:
    before = current_scope.get().run
    run: ModelRun = _start(ModelRun, details["run_id"], details.get("parent_run_id"))
    run.begin(operation, _name(serialized, details, "model"), details.get("metadata") or {}, prompt)
    if isinstance(before, ModelRun) and before.awaits_its_call():
        if len(before.batch) < (details.get("batch_size") or 1):
            run.batch = before.batch
            run.batch.append(run)
        else:
            # A model that wraps another: the inner one reports the call.
            before.claim()
    run.enter()


def _start_step(kind: str, serialized: dict[str, Any] | None, details: dict[str, Any]) -> None:
    run: Run = _start(Run, details["run_id"], details.get("parent_run_id"))
    name, outer = _name(serialized, details, kind), run.scope.step
    metadata = details.get("metadata") or {}
    is_graph = name in ("LangGraph", "AgentExecutor", metadata.get("lc_agent_name"))
    guarded_outside = outer and not outer.adoptable and (outer.kind, outer.name) == (kind, name)
    if "langsmith:hidden" not in (details.get("tags") or ()) and not (
        kind == "tool" and guarded_outside
    ):
        run.open_step("agent" if kind == "chain" and is_graph else kind, name)
    run.enter()


class _Handler(BaseCallbackHandler):
    # Or an async run would call it on another thread, whose context never reaches the request.
    run_inline = True

    @guarded
    def on_chat_model_start(self, serialized: Any, messages: Any, **details: Any) -> None:
        _start_model("chat", serialized, messages[0], details)

    @guarded
    def on_llm_start(self, serialized: Any, prompts: Any, **details: Any) -> None:
        _start_model("text_completion", serialized, prompts, details)

    @guarded
    def on_chain_start(self, serialized: Any, inputs: Any, **details: Any) -> None:
        _start_step("chain", serialized, details)

    @guarded
    def on_tool_start(self, serialized: Any, input_str: str, **details: Any) -> None:
        _start_step("tool", serialized, details)

    @guarded
    def on_retriever_start(self, serialized: Any, query: str, **details: Any) -> None:
        _start_step("retriever", serialized, details)

    @guarded
    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        run = _runs.get(_key(run_id))
        if isinstance(run, ModelRun) and not run.claimed:
            message = getattr(chunk, "message", None)
            reasoning = getattr(message, "additional_kwargs", {}).get("reasoning_content")
            run.chunk(bool(token or reasoning or getattr(message, "tool_call_chunks", None)))

    @guarded
    def on_stream_event(self, event: Any, *, run_id: UUID, **_: Any) -> None:
        run = _runs.get(_key(run_id))
        if isinstance(run, ModelRun) and not run.claimed:
            run.chunk(event.get("event") == "content-block-delta")

    @guarded
    def _on_end(self, result: Any, *, run_id: UUID, **_: Any) -> None:
        if run := _runs.pop(_key(run_id), None):
            run.end(None, result)

    @guarded
    def _on_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if run := _runs.pop(_key(run_id), None):
            run.end(error)

    on_llm_end = on_chain_end = on_tool_end = on_retriever_end = _on_end  # type: ignore[assignment]
    on_llm_error = on_chain_error = on_tool_error = on_retriever_error = _on_error


class _WhileActive:
    """Stands in for the context variable that LangChain reads, as hooks cannot be removed."""

    handler = _Handler()

    def get(self) -> _Handler | None:
        return self.handler if patches.active else None


def _skip(token: Any, *, chunk: Any = None, **_: Any) -> None:
    pass


async def _skip_async(token: Any, *, chunk: Any = None, **_: Any) -> None:
    pass


@guarded
def _needs_no_tokens(manager: Any) -> bool:
    run = _runs.get(_key(manager.run_id)) if manager.handlers == [_WhileActive.handler] else None
    return isinstance(run, ModelRun) and run.claimed


def _skip_once_claimed(skip: Callable[..., Any], dispatch: Callable[..., Any]) -> Any:
    """Dispatching each token to us would cost more than all the rest, and the wire has seen it."""

    def on_llm_new_token(manager: Any, *args: Any, **details: Any) -> Any:
        # Not if a subclass or another patch would be skipped too.
        if type(manager).on_llm_new_token is on_llm_new_token and _needs_no_tokens(manager):
            manager.on_llm_new_token = skip
        return dispatch(manager, *args, **details)

    return on_llm_new_token


@cache
def _register(tracer_context: Any) -> None:
    tracer_context.register_configure_hook(_WhileActive(), inheritable=True)


def install(tracer_context: Any) -> None:
    _register(tracer_context)
    patches.wrap(CallbackManagerForLLMRun, "on_llm_new_token", partial(_skip_once_claimed, _skip))
    patches.wrap(
        AsyncCallbackManagerForLLMRun, "on_llm_new_token", partial(_skip_once_claimed, _skip_async)
    )
