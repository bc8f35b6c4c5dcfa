"""Names processes, and finds the one whose worker this is."""

import os
import sys
import threading
import traceback
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


class _Stat(NamedTuple):
    state: str = ""
    parent: int = 0
    session: int = 0
    flags: int = 0
    started: int = 0


def _stat(pid: int) -> _Stat:
    """All zero where there is no /proc, or no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return _Stat(fields[0].decode(), *(int(fields[index]) for index in (1, 3, 6, 19)))
    except (OSError, IndexError):
        return _Stat()


def name(pid: int) -> str:
    """The id and the start time, since ids are used again."""
    return f"{pid}_{_stat(pid).started}"


def is_alive(process: str) -> bool:
    pid, started = map(int, process.split("_"))
    if (stat := _stat(pid)).state:
        return stat.state != "Z" and started in (0, stat.started)
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def namespace() -> str:
    """Equal for processes that can see each other's ids. Containers may share a /tmp."""
    try:
        return os.uname().nodename + os.readlink("/proc/self/ns/pid")
    except OSError:
        return os.uname().nodename


def supervisor() -> int | None:
    """The process that started this one as its worker. None for a program in its own right."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing and (started_by := multiprocessing.parent_process()):
        return int(started_by.pid)
    # Below, multiprocessing may still be importing the main module, and knows no parent yet.
    own, parent = _stat(os.getpid()), _stat(os.getppid())
    forked = own.flags & _FORKED_WITHOUT_EXEC
    if any("from multiprocessing.forkserver" in argument for argument in sys.orig_argv):
        return parent.parent if forked else os.getppid()
    # A daemon is forked too, but into a session of its own.
    if forked and own.session == parent.session:
        return os.getppid()
    if "--multiprocessing-fork" in sys.orig_argv or _is_gunicorn_worker():
        return os.getppid()
    return None


def _is_gunicorn_worker() -> bool:
    """For systems whose kernel does not tell a fork from a new program."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return any(
        frame.f_code.co_name == "spawn_worker" and frame.f_globals["__name__"] == "gunicorn.arbiter"
        for frame, _ in traceback.walk_stack(top)
    )
