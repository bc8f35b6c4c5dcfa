"""`llmtrace run`: an unchanged program under llmtrace, with a summary at its end."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from rich.console import Console

import llmtrace
from llmtrace import _settings
from llmtrace._cli.summary import print_phases
from llmtrace._serve import lineage, page

if TYPE_CHECKING:
    from llmtrace._serve.group import Group

_BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))
_PASSED_ON = ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGWINCH")
# gunicorn and uvicorn add and remove workers on these. From a terminal they mean "stop".
_PASSED_ON_WITHOUT_TERMINAL = ("SIGTTIN", "SIGTTOU")
# A terminal sends these to the command as well, and a second Ctrl-C often means "at once".
_FROM_TERMINAL = ("SIGINT", "SIGQUIT", "SIGWINCH")


def run(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND...", help="For example: python app.py"),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the status page here at the end.")
    ] = None,
) -> None:
    """Run a Python program with llmtrace.auto imported, and print a summary when it ends."""
    if not command:
        _fail("no command was given. Try: llmtrace run -- python app.py")
    try:
        _settings.load()
    except llmtrace.SettingsError as error:
        _fail(str(error))
    if report:
        check_writable(report)
    with _own_group() as (group, environment):
        search_path = filter(None, (_BOOTSTRAP, os.environ.get("PYTHONPATH")))
        status = _execute(command, environment | {"PYTHONPATH": os.pathsep.join(search_path)})
        if group and not _summarize(group, report):
            status = status or 1
    raise typer.Exit(status)


def check_writable(report: Path) -> None:
    """Exit with a clear error unless a report can be saved there. Leaves the path as it was."""
    try:
        is_new = not os.path.lexists(report)
        report.open("a").close()
        if is_new:
            report.unlink()
    except OSError as error:
        _fail(f"cannot write the report to {report}: {error.strerror}")


@contextmanager
def _own_group() -> Iterator[tuple["Group | None", dict[str, str]]]:
    """A directory for all processes of the command, and the environment that names it."""
    try:
        from llmtrace._serve.group import RUN_VARIABLE, Group

        group = Group.create(f"run-{lineage.name(os.getpid())}")
    except (ModuleNotFoundError, OSError) as error:
        _say(f"there will be no summary or report, since processes cannot share figures: {error}")
        yield None, dict(os.environ)
        return
    try:
        yield group, {**os.environ, RUN_VARIABLE: str(group.path)}
    finally:
        if group.ends_with_us():
            group.remove()


def _execute(command: list[str], environment: dict[str, str]) -> int:
    """The command's exit status as a shell would give it."""
    early: list[int] = []
    child = None

    def pass_on(number: int, _frame: object) -> None:
        if child is None:
            early.append(number)
        elif signal.Signals(number).name not in _FROM_TERMINAL or not _is_in_foreground():
            child.send_signal(number)

    names = _PASSED_ON + (_PASSED_ON_WITHOUT_TERMINAL if _is_in_foreground() is None else ())
    for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
        # What nohup has made us ignore, the command must inherit as ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        cause = "command not found" if is_missing else error.strerror
        hint = ""
        if command[0].endswith(".py") and not shutil.which(command[0]):
            hint = f". Try: llmtrace run -- python {command[0]}"
        _fail(f"cannot run {command[0]}: {cause}{hint}", 127 if is_missing else 126)
    for number in early:
        child.send_signal(number)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool | None:
    """None without a terminal."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return None


def _summarize(group: "Group", report: Path | None) -> bool:
    """False if the figures could not be read or the report not saved."""
    try:
        was_joined = any(group.path.iterdir())
        snapshot = group.read({})
        if report:
            report.write_text(page.render(snapshot), encoding="utf-8")
    except OSError as error:
        _say(f"cannot make the {'report' if report else 'summary'}: {error}")
        return report is None
    # A closed stderr must not change the command's exit status.
    with suppress(OSError, SystemExit):
        if was_joined:
            print_phases(snapshot, Console(stderr=True))
        else:
            _say(
                "no process of the command loaded llmtrace. It must be installed for the command's "
                "Python, and is off under python -I, -E or -S and with LLMTRACE_DISABLED=1"
            )
        if report:
            _say(f"the report is in {report}")
    return True


def _say(message: str) -> None:
    typer.echo(f"llmtrace: {message}", err=True)


def _fail(message: str, status: int = 2) -> NoReturn:
    _say(message)
    raise typer.Exit(status)
