"""This process's part in its server: a record in the group, a bid for the port, and one thread."""

import _thread
import atexit
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from llmtrace._safety import after_fork, guarded, log
from llmtrace._serve import snapshot
from llmtrace._serve.port import Port
from llmtrace._sinks import recorder, store

if TYPE_CHECKING:
    from llmtrace._serve.group import Group
    from llmtrace._serve.record import Record

TICK_SECONDS = 0.25
_CHORE_SECONDS = 5
_NOTES_SHARE_OF_CPU = 0.01

_started = False
_port: Port | None = None
_group: "Group | None" = None
_record: "Record | None" = None
_exiting = False
# What the other workers left, once this process has removed the group on its way out.
_legacy: snapshot.Snapshot | None = None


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
    if _legacy:
        return snapshot.merge([_legacy, own])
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
    """Not through `threading`: gevent's patching breaks an import if that module knows of a thread.

    Nor may it be a greenlet, which in gunicorn's master would hold the port and never run.
    """
    gevent = sys.modules.get("gevent.monkey")
    unpatched = gevent and gevent.get_original("_thread", "start_new_thread")
    (unpatched or _thread.start_new_thread)(_run, ())


def _run() -> None:
    notes = _Notes()
    chores_at = 0.0
    while True:
        if port := _port:
            port.serve(TICK_SECONDS)
        else:
            time.sleep(TICK_SECONDS)
        if port := _port:
            port.take(_group)
        if _record:
            notes.keep_up(_record)
        if time.monotonic() >= chores_at:
            chores_at = time.monotonic() + _CHORE_SECONDS
            _do_chores()


class _Notes:
    """Rewrites the status for the other workers while anything is happening."""

    def __init__(self) -> None:
        self._checksum = 0
        self._writes_due = 0
        self._rest_until = 0.0

    @guarded
    def keep_up(self, record: "Record") -> None:
        checksum = record.checksum()
        if checksum != self._checksum or recorder.in_flight:
            # Twice, since a request is filed a moment after it is counted.
            self._checksum, self._writes_due = checksum, 2
        if self._writes_due and time.monotonic() >= self._rest_until:
            self._writes_due -= 1
            began = time.thread_time()
            record.write_notes(snapshot.take())
            rest = (time.thread_time() - began) / _NOTES_SHARE_OF_CPU
            self._rest_until = time.monotonic() + min(rest, _CHORE_SECONDS)


@guarded
def _do_chores() -> None:
    if _record and _record.is_deleted() and not _exiting:
        _join()
    if _group:
        snapshot.refresh()  # Some gauges change with time alone.
        if port := _port:
            port.renew_claim(_group)
        with suppress(OSError):
            _group.tidy()


@guarded
def _leave() -> None:
    global _exiting, _legacy, _port
    _exiting = True
    port, _port = _port, None
    if port:
        port.close()  # Now, since a large application takes seconds more to end.
    if _record:
        _record.write_notes(snapshot.take())
    with suppress(OSError):
        if _group and _record and _group.ends_with_us():
            # The application's own exit handlers may still push its registry somewhere.
            _legacy = _group.read({_record.path.name: snapshot.Snapshot()})
            _group.remove()


@after_fork
@guarded
def _carry_on_in_the_child() -> None:
    if _port:
        _port.forget()
    if _group:
        _join()
    if _started:
        _start_thread()
