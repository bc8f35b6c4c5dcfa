"""Patches that can be applied before their library is imported, and taken off again."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import wrapt

from llmtrace._safety import guarded, state_lock


class Patches:
    """A plain function replaces each method, since a proxy would cost a microsecond a call."""

    def __init__(self) -> None:
        self.active = False
        # Whether instrument() or uninstrument() has been called.
        self.decided = False
        self._applied: dict[tuple[type, str], tuple[Any, Any]] = {}

    def on_import(self, module: str, install: Callable[[Any], object]) -> None:
        """Call `install(module)` once it is imported, which may be now."""
        wrapt.register_post_import_hook(
            guarded(lambda found: self.active and install(found)), module
        )

    def covers(self, owner: type, name: str) -> bool:
        return (owner, name) in self._applied

    def wrap(self, owner: type, name: str, make_wrapper: Callable[[Any], Any]) -> None:
        with state_lock:
            # By class, because httpx2 can be imported under httpx's name too.
            if not self.covers(owner, name):
                original = vars(owner)[name]
                wrapper = wraps(original)(make_wrapper(original))
                # Or another library's unwrap() would mistake this patch for its own.
                del wrapper.__wrapped__
                self._applied[owner, name] = original, wrapper
                setattr(owner, name, wrapper)

    def remove(self) -> None:
        """A patch that another library has wrapped since stays, and checks `active`."""
        with state_lock:
            self.active, self.decided = False, True
            for (owner, name), (original, wrapper) in list(self._applied.items()):
                if vars(owner)[name] is wrapper:
                    setattr(owner, name, original)
                    del self._applied[owner, name]


patches = Patches()


def ensure_instrumented() -> None:
    """For budgets and policies, which would silently enforce nothing without the patches."""
    if not patches.decided:
        # Imported late, since the hooks are built on the modules that call this.
        from llmtrace._instrument import instrument

        instrument()
