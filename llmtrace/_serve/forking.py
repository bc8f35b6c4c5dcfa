"""Holds back a fork while a thread of ours does what the child must not inherit half done."""

import os
import sys
import threading

from llmtrace._safety import after_fork

_lock = threading.RLock()


def no_fork() -> threading.RLock:
    """Hold this to import a module or open the port: the child would keep the lock or socket."""
    return _lock


@after_fork
def _renew() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release())
