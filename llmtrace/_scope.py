"""What surrounds the running code: its step, budget and policy, in one context variable."""

import contextvars
from collections.abc import Callable
from functools import wraps
from math import inf
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from msgspec import Struct

from llmtrace._safety import after_fork

if TYPE_CHECKING:
    from llmtrace._budget import Budget
    from llmtrace._core.policy import Policy
    from llmtrace._core.reasons import Reason
    from llmtrace._hooks.langchain_runs import Run
    from llmtrace._steps import Step

P = ParamSpec("P")
T = TypeVar("T")


class ToolAttempt(Struct):
    """One run of a guarded tool. The deadline lifts when it ends, to spare its background work."""

    deadline: float
    idempotency_key: str | None


class Scope(Struct, frozen=True, eq=False):
    outer: "Scope | None" = None
    step: "Step | None" = None
    budget: "Budget | None" = None
    policy: "Policy | None" = None
    tool: ToolAttempt | None = None
    run: "Run | None" = None
    request_id: str | None = None
    # Collects the outcomes of the model calls made inside.
    outcomes: "list[Reason] | None" = None

    def open_step(self) -> "Step | None":
        step = self.step
        while step is not None and step.finished:
            step = step.parent
        return step

    def open_budget(self) -> "Budget | None":
        budget = self.budget
        while budget is not None and budget.ended:
            budget = budget.outer
        return budget

    def deadline(self, share: str, now: float) -> float:
        """When a call that starts now, and is charged to `share`, must end."""
        budget = self.open_budget()
        deadline = inf if budget is None else budget.deadline_for(share, now)
        return deadline if self.tool is None else min(deadline, self.tool.deadline)

    def ran_out(self, share: str, now: float) -> None:
        """A call was cut or refused for lack of time. Mark the budgets that set its deadline."""
        budget, deadline = self.open_budget(), self.deadline(share, now)
        while budget is not None:
            budget.ran_out |= budget.own_deadline(share, now) <= deadline + 0.001
            budget = budget.outer


current_scope = contextvars.ContextVar("llmtrace_scope", default=Scope())  # noqa: B039 (frozen)
# A block never ends in a forked child, so a pool's worker would keep its first job's budget.
after_fork(lambda: current_scope.set(Scope()))


def carry(function: Callable[P, T]) -> Callable[P, T]:
    """Take the present budget, policy and trace along to another thread.

    `pool.submit(carry(work), item)` and `pool.map(carry(work), items)` both work.
    """
    context = contextvars.copy_context()

    @wraps(function)
    def carried(*args: P.args, **kwargs: P.kwargs) -> T:
        return context.copy().run(function, *args, **kwargs)

    return carried
