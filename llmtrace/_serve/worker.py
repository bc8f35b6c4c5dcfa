"""This process's part in its server: a record in the group, a bid for the port, and one thread."""

import atexit
import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from llmtrace._safety import after_fork, guarded, log
from llmtrace._serve import snapshot
from llmtrace._serve.port import Port
from llmtrace._sinks import store
from llmtrace._sinks.status import Status

if TYPE_CHECKING:
    from llmtrace._serve.group import Group
    from llmtrace._serve.record import Record

TICK_SECONDS = 0.25
_TICKS_BETWEEN_CHORES = 20

_started = False
_port: Port | None = None
_group: "Group | None" = None
_record: "Record | None" = None
_noted = Status()


@guarded
def start(listen: tuple[str, int] | None, status_off_loopback: bool) -> None:
    """Share figures with the server's other workers, and serve them on `listen` if it is given."""
    global _started, _port
    was_started, _started = _started, True
    if not was_started:
        _join()
        atexit.register(_leave)
    if listen and _port is None:
        port = Port(listen, status_off_loopback)
        # A fellow worker may have the port and not yet its claim, so a worker looks again first.
        port.take(_group, quietly=_group is not None and not _group.is_led_by_us())
        _port = port
    if not was_started:
        _start_thread()


def whole_server() -> snapshot.Snapshot:
    """The figures of every worker, or of this process if it stands alone."""
    own = snapshot.take()
    if _group and _record and not _record.is_deleted():
        # A worker that has changed its user is shut out. Whoever has the port still sees it.
        with suppress(FileNotFoundError):
            return _group.read({_record.path.name: own})
    return own


def _join() -> None:
    global _group, _record
    try:
        from llmtrace._serve.group import Group
    except ModuleNotFoundError:  # No fcntl: each process stands alone.
        return
    if _record:
        _record.close()
        _record = None
    try:
        _group = _group or Group.find()
        _record = _group.add_record()
    except OSError as error:
        _group = None
        log.warning("metrics will cover this process only, not other workers: %s", error)
    else:
        store.move_to(_record.place)


def _start_thread() -> None:
    threading.Thread(target=_run, args=(os.getpid(),), name="llmtrace-serve", daemon=True).start()


def _run(pid: int) -> None:
    ticks = 0
    # Under gevent this is a greenlet, which unlike a thread lives on in a forked child.
    while os.getpid() == pid:
        if _port:
            _port.serve(TICK_SECONDS)
        else:
            time.sleep(TICK_SECONDS)
        _tick(chores=ticks % _TICKS_BETWEEN_CHORES == 0)
        ticks += 1


@guarded
def _tick(chores: bool) -> None:
    if _port:
        _port.take(_group)
    if chores or snapshot.own_status() != _noted:
        _write_notes()
    if chores and _group and _record:
        if _record.is_deleted():
            _join()
        if _port:
            _port.renew_claim(_group)
        with suppress(OSError):
            if _group:
                _group.tidy()


def _write_notes() -> None:
    global _noted
    if _record:
        own = snapshot.take()
        _noted = own.status
        _record.write_notes(own)


@guarded
def _leave() -> None:
    global _record
    _write_notes()
    # Or the thread, which runs to the very end, would find its record deleted and make another.
    _record = None
    with suppress(OSError):
        if _group:
            _group.leave()


@after_fork
@guarded
def _carry_on_in_the_child() -> None:
    if _port:
        _port.forget()
    if _group:
        _join()
    if _started:
        _start_thread()
