"""`budget()`: one deadline for a request, and a warning well before it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from math import inf
from time import monotonic
from types import TracebackType
from typing import Any

from msgspec import Struct, structs

from llmtrace import _settings, _timers, _warnings
from llmtrace._blocks import Block
from llmtrace._core.ledger import Ledger
from llmtrace._core.records import BudgetRecord, WarningRecord
from llmtrace._core.validation import Name, Ratio, Seconds, SettingsError, Wait, checked
from llmtrace._errors import BudgetExceeded, also, failure, outcome_of
from llmtrace._loops import Interrupted, Interruptible, interruptible, on_running_loop
from llmtrace._safety import state_lock
from llmtrace._scope import Scope, current_scope
from llmtrace._steps import Step

# Calls are cut at the deadline and the block just after, so that `except` clauses inside it run.
GRACE_SECONDS = 0.02
STEPS_IN_A_WARNING = 6


class Client:
    """The far end of an HTTP request, whose leaving stops the streams made for it."""

    def __init__(self) -> None:
        self.gone = False
        self.served = False
        self.listeners: set[Callable[[], object]] = set()

    def hang_up(self) -> None:
        if self.served:
            return
        self.gone = True
        for listener in list(self.listeners):
            listener()


class Terms(Struct, frozen=True):
    seconds: float
    # A function, for a name that is not known at the start.
    name: str | Callable[[], str]
    shares: dict[str, float]
    warn_at: float
    on_warning: Callable[["Budget"], object] | None
    enforce: bool


class Budget:
    """A running budget, as `budget()` yields it."""

    def __init__(self, terms: Terms, outer: "Budget | None", step: Step | None) -> None:
        self._terms = terms
        self._start = step.start if step else monotonic()
        self._ledger = Ledger(self._start)
        self._timers: list[_timers.Timer] = []
        self._warned_at: float | None = None
        self._end = inf
        self.step = step
        self.outer = outer
        self.client: Client | None = outer.client if outer else None
        self.enforced = terms.enforce and step is not None
        self.ended = False
        self.ran_out = False
        self.block: Interruptible | None = None
        outer_deadline = outer.deadline_for("", self._start) if outer else inf
        self.seconds: float = max(0.0, min(terms.seconds, outer_deadline - self._start))
        self.deadline = self._start + self.seconds

    def __repr__(self) -> str:
        return f"<Budget {self.name!r}: {self.remaining:.3f} of {self.seconds:g} s left>"

    @property
    def name(self) -> str:
        name = self._terms.name
        return name if isinstance(name, str) else name()

    @property
    def remaining(self) -> float:
        """Seconds until the deadline, and 0 after it."""
        return max(0.0, self.deadline - monotonic())

    @property
    def warned(self) -> bool:
        return self._warned_at is not None

    @property
    def in_progress(self) -> list[str]:
        """The steps running now, such as "model gpt-5" or "stage load history"."""
        return self._ledger.in_progress()

    @property
    def spent(self) -> dict[str, float]:
        """Seconds by step, longest first. "unaccounted" is the time spent in none."""
        with state_lock:
            return self._ledger.spent(min(monotonic(), self._end))

    def allows(self, seconds: float) -> bool:
        """Whether work of this length would end before the deadline."""
        return seconds < self.remaining

    def deadline_for(self, share: str, now: float) -> float:
        """The enforced end of a call charged to `share`, which is "model", "tool" or ""."""
        outer = self.outer.deadline_for(share, now) if self.outer else inf
        return min(outer, self.own_deadline(share, now))

    def own_deadline(self, share: str, now: float) -> float:
        if not self.enforced:
            return inf
        if share not in self._terms.shares:
            return self.deadline
        with state_lock:
            used = self._ledger.share_used(share, now)
        return min(self.deadline, now + self._terms.shares[share] - used)

    def charge(self, kind: str, name: str, change: int, now: float) -> None:
        with state_lock:
            self._ledger.hold(kind, name, change, now)
        if self.outer is not None:
            self.outer.charge(kind, name, change, now)

    def arm_warning(self) -> None:
        context, loop = copy_context(), self._terms.on_warning and on_running_loop()
        mark = self._start + self._terms.warn_at * self.seconds
        self._timers.append(_timers.call_at(mark, lambda: self._warn(context, loop)))

    def arm_cancellation(self, block: Interruptible, grace: float) -> None:
        def interrupt() -> None:
            if not self.ended:
                block.interrupt()

        self.block = block
        timer = _timers.call_at(self.deadline + grace, lambda: block.call_soon(interrupt))
        self._timers.append(timer)

    def _warn(self, context: Context, loop: Interruptible | None) -> None:
        if self.ended or self.step is None:
            return
        self._warned_at = now = monotonic()
        if callback := self._terms.on_warning:
            _warnings.call_back(lambda: callback(self), context.copy(), loop)
        spent = tuple(self.spent.items())[:STEPS_IN_A_WARNING]
        running = tuple(self.in_progress[:STEPS_IN_A_WARNING])
        record = WarningRecord(self.name, self.seconds, now - self._start, running, spent)
        _warnings.announce(record, self.step, self.step.span, context)

    def end(self, error: BaseException | None, outcome: str | None = None) -> None:
        if self.ended:
            return
        self.ended = True
        self._end = now = monotonic()
        for timer in self._timers:
            _timers.cancel(timer)
        if self.step is None:
            return
        reason = outcome_of(error)
        if now >= self.deadline or (reason == "budget" and self.ran_out):
            outcome = "exceeded"
        elif outcome is None:
            outcome = _OUTCOMES.get(reason, "error")
        self.step.name = self.name
        with state_lock:
            unaccounted = self._ledger.unaccounted(now)
        self.step.end(error, outcome, BudgetRecord(self.seconds, unaccounted, self._warned_at))


_OUTCOMES = {"ok": "ok", "cancelled": "cancelled", "abandoned": "cancelled"}


class budget(Block[Budget]):
    """Give a request `seconds` in all, as a context manager or a decorator.

    Every httpx call inside is cut at the deadline, and `async with` cancels other work too.
    `llm_seconds` and `tool_seconds` cap the wall time spent in each kind of call. At `warn_at` of
    the time, `on_warning` is called with the `Budget`. With `enforce=False` it only warns.
    """

    grace = GRACE_SECONDS

    def __init__(
        self,
        seconds: float,
        *,
        name: str = "request",
        llm_seconds: float | None = None,
        tool_seconds: float | None = None,
        warn_at: float = 0.7,
        on_warning: Callable[[Budget], object] | None = None,
        enforce: bool = True,
    ) -> None:
        super().__init__()
        if on_warning is not None and not callable(on_warning):
            raise SettingsError("on_warning is not callable; pass the function, without calling it")
        shares = {}
        if llm_seconds is not None:
            shares["model"] = checked("llm_seconds", llm_seconds, Seconds)
        if tool_seconds is not None:
            shares["tool"] = checked("tool_seconds", tool_seconds, Seconds)
        self.terms = Terms(
            checked("seconds", seconds, Wait),
            checked("name", name, Name),
            shares,
            checked("warn_at", warn_at, Ratio),
            on_warning,
            enforce,
        )

    def start_step(self, outer: Scope) -> Step:
        step = Step("budget", str(self.terms.name), outer)
        step.make_current()
        return step

    def open(self, outer: Scope) -> tuple[dict[str, Any], Budget]:
        step = None if _settings.current().disabled else self.start_step(outer)
        running = Budget(self.terms, outer.open_budget(), step)
        return {"step": step, "budget": running}, running

    def close(self, scope: Scope, error: BaseException | None) -> None:
        if scope.budget is not None:
            scope.budget.end(error)

    def __enter__(self) -> Budget:
        running = super().__enter__()
        if running.step is not None:
            running.arm_warning()
        return running

    async def __aenter__(self) -> Budget:
        block = interruptible()
        running = self.__enter__()
        if running.enforced:
            block.__enter__()
            running.arm_cancellation(block, self.grace)
        return running

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        scope = self.leave()
        self.close(scope, error)
        running = scope.budget
        if running is None or running.block is None:
            return
        message = f"the budget {running.name!r} of {running.seconds:g} s ran out"
        try:
            running.block.__exit__(kind, error, traceback)
        except Interrupted:
            raise BudgetExceeded(message, "budget") from error
        if isinstance(error, Exception) and not running.remaining:
            _raise_if_cut(error, message)


def _raise_if_cut(error: Exception, message: str) -> None:
    """Turn the error of a call cut at the deadline into a BudgetExceeded of the same type."""
    found = failure(error)
    if found.reason != "budget" or isinstance(error, BudgetExceeded):
        return
    try:
        exceeded = also(BudgetExceeded, type(error))(message, "budget", found.partial)
    except TypeError:
        # Some classes, such as ExceptionGroup, cannot be mixed with another.
        exceeded = BudgetExceeded(message, "budget", found.partial)
    vars(exceeded).update(vars(error) | vars(exceeded))
    raise exceeded from error


def current_budget() -> Budget | None:
    """The innermost budget that is still running here."""
    return current_scope.get().open_budget()


@contextmanager
def outlive_request() -> Iterator[None]:
    """Tasks created inside keep the request's deadline after it has ended or lost its client."""
    outer = current_scope.get()
    lasting = copy.copy(outer.open_budget())
    if lasting is not None:
        lasting.client = None
    token = current_scope.set(structs.replace(outer, outer=outer, budget=lasting))
    try:
        yield
    finally:
        current_scope.reset(token)
