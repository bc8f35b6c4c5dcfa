"""Keeps llmtrace's own faults away from the application."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from llmtrace._sinks.catalog import INTERNAL_ERRORS

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("llmtrace")
_logged: set[str] = set()


def report_internal_error(where: str) -> None:
    """Count the exception being handled, and log the first one from each place."""
    INTERNAL_ERRORS.labels(where).inc()
    if where not in _logged:
        _logged.add(where)
        error = sys.exception()
        # The message is left out: it could quote a prompt or a key.
        frames = "".join(traceback.format_tb(error.__traceback__)) if error else ""
        log.error("internal error in %s: %s\n%s", where, type(error).__name__, frames)


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make a piece of bookkeeping return None when it fails."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            report_internal_error(function.__qualname__)
            return None

    return run


def after_fork(reset: Callable[[], T]) -> Callable[[], T]:
    """Run `reset` in each forked child, which inherits locks but not the threads that hold them."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset)
    return reset


# Guards breakers, gates and ledgers. It is never held while logging or running a user's code, and
# is re-entrant because the garbage collector can close a stream at any point.
state_lock = threading.RLock()
after_fork(lambda: state_lock._at_fork_reinit())  # type: ignore[attr-defined]
