"""`llmtrace run`, on programs that do not import llmtrace."""

import os
import re
import signal
import socket
import subprocess
import sys
import venv

import pytest

from llmtrace.testing import Reply
from tests.serving import total, try_get
from tests.support import eventually, free_port

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses Unix signals and sh")

RUN = ("-c", "from llmtrace._cli import main; main()", "run")
PYTHON = ("--", sys.executable)
TWO_CALLS = "from calls import call; call(2)"


def calls_in(summary):
    found = re.search(r"^ *m +(\d+) ", summary, re.MULTILINE)
    assert found, summary
    return int(found[1])


@pytest.mark.parametrize("how", [["script.py"], ["-m", "script"]])
def test_arguments_input_output_and_status_pass_through(lab, how):
    lab.write("script.py", f"{TWO_CALLS}\nimport sys\nprint(sys.argv[1:], input())\nsys.exit(7)")
    done = lab.run(*RUN, *PYTHON, *how, "--report", "a b", "--", input="typed\n")
    assert (done.returncode, done.stdout) == (7, "['--report', 'a b', '--'] typed\n")
    assert calls_in(done.stderr) == 2
    assert list(lab.temporary.iterdir()) == []


@pytest.mark.parametrize("port", ["off", "in use"])
def test_the_summary_covers_every_process_without_a_port(lab, port):
    lab.write("a.py", f"{TWO_CALLS}\nimport os\nif not os.fork(): call(); os._exit(0)\nos.wait()")
    lab.write("b.py", f"{TWO_CALLS}\nimport os\nos.kill(os.getpid(), 9)")
    variables = {"LLMTRACE_LISTEN": "off"} if port == "off" else {}
    with socket.create_server(("127.0.0.1", lab.port)):
        both = ("sh", "-c", '"$0" a.py; "$0" b.py', sys.executable)
        assert calls_in(lab.run(*RUN, "--", *both, **variables).stderr) == 5


def test_a_program_that_replaces_itself_keeps_its_counts(lab):
    again = f"import os, sys; os.execv(sys.executable, [sys.executable, '-c', {TWO_CALLS!r}])"
    assert calls_in(lab.run(*RUN, *PYTHON, "-c", f"{TWO_CALLS}; {again}").stderr) == 4


def test_the_report_holds_the_failed_request(lab):
    lab.provider.script(Reply(status=503), Reply())
    done = lab.run(*RUN, "--report", "out.html", *PYTHON, "-c", TWO_CALLS)
    assert (done.returncode, "1 server_error" in done.stderr) == (0, True)
    report = (lab.path / "out.html").read_text()
    assert "<b>2</b> calls" in report
    assert 'id="flagged"' in report


@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_a_server_is_scraped_while_it_runs_and_summed_up_when_stopped(lab, server):
    pytest.importorskip(server)
    lab.write(
        "app.py",
        """
        from calls import call

        def wsgi(environ, start_response):
            call()
            start_response("200 OK", [])
            return [b"done"]
        """,
    )
    port = free_port()
    where = {
        "gunicorn": ["--bind", f"127.0.0.1:{port}", "--max-requests", 2],
        "uvicorn": ["--port", port, "--interface", "wsgi", "--timeout-worker-healthcheck", 60],
    }[server]
    script = os.path.join(os.path.dirname(sys.executable), server)
    home = {"HOME": str(lab.path), "XDG_RUNTIME_DIR": str(lab.path)}
    process = lab.start(*RUN, "--", script, "app:wsgi", "--workers", 2, *where, **home)
    for _ in range(6):
        eventually(lambda: try_get(port, "/"), timeout=60)
    assert total(lab.scrape()) == 6
    process.terminate()
    assert process.wait(60) == 0
    assert calls_in(lab.log) == 6
    assert list(lab.temporary.glob("llmtrace-*")) == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_reaches_the_command(lab, name):
    lab.write(
        "waits.py",
        f"""
        import signal, sys, time
        signal.signal(signal.{name}, lambda *_: sys.exit(42))
        print("ready", flush=True)
        while True:
            time.sleep(0.05)
        """,
    )
    heed = f"import signal; signal.signal(signal.{name}, signal.SIG_DFL); "
    process = lab.start("-c", heed + RUN[1], "run", *PYTHON, "waits.py")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(getattr(signal, name))
    assert process.wait(60) == 42


def test_ctrl_c_at_a_terminal_reaches_the_command_once(lab):
    lab.write(
        "counts.py",
        """
        import signal, time
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        print("ready", flush=True)
        while not seen:
            time.sleep(0.01)
        time.sleep(0.5)
        print(len(seen))
        """,
    )
    keyboard, terminal = os.openpty()
    attach = (
        f"import fcntl, os, termios; tty = os.open({os.ttyname(terminal)!r}, os.O_RDWR); "
        "fcntl.ioctl(tty, termios.TIOCSCTTY, 0); "
    )
    process = lab.start("-c", attach + RUN[1], "run", *PYTHON, "counts.py")
    assert process.stdout.readline() == "ready\n"
    os.write(keyboard, b"\x03")
    assert (process.stdout.readline(), process.wait(60)) == ("1\n", 0)
    os.close(keyboard)
    os.close(terminal)


def test_death_by_signal_gives_the_shells_status(lab):
    assert lab.run(*RUN, "--", "sh", "-c", "kill -9 $$").returncode == 137


def test_an_existing_sitecustomize_and_path_are_kept(lab):
    lab.write("theirs/sitecustomize.py", "MARK = 'theirs'")
    script = f"{TWO_CALLS}; import sitecustomize; print(sitecustomize.MARK)"
    done = lab.run(*RUN, *PYTHON, "-c", script, PYTHONPATH=str(lab.path / "theirs"))
    assert (done.stdout, calls_in(done.stderr)) == ("theirs\n", 2)


def test_a_python_without_llmtrace_runs_and_the_user_is_told(lab):
    venv.create(lab.path / "bare", symlinks=True)
    done = lab.run(*RUN, "--", lab.path / "bare/bin/python", "-c", "print('ran')", PYTHONPATH="")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    [line] = done.stderr.splitlines()
    assert "no process of the command loaded llmtrace" in line


def test_a_program_without_calls_gets_one_line(lab):
    assert lab.run(*RUN, *PYTHON, "-c", "pass").stderr == "llmtrace saw no model calls.\n"


def test_a_closed_stderr_does_not_change_the_status(lab):
    process = lab.start(*RUN, *PYTHON, "-c", "input(); exit(3)", stderr=subprocess.PIPE)
    process.stderr.close()
    process.stdin.write("\n")
    process.stdin.close()
    assert process.wait(60) == 3


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "message"),
    [
        ([], {}, 2, "no command was given"),
        (["--", "no-such-program"], {}, 127, "cannot run no-such-program: command not found"),
        (["--", "./calls.py"], {}, 126, "Try: llmtrace run -- python ./calls.py"),
        (["--report", "no/r.html", "--", "echo", "ran"], {}, 2, "report to no/r.html: No such"),
        (["--report", ".", "--", "echo", "ran"], {}, 2, "Is a directory"),
        (["--", "echo", "ran"], {"LLMTRACE_POLICY": "agnet"}, 2, "LLMTRACE_POLICY"),
    ],
)
def test_bad_input_is_named_before_the_command_starts(lab, arguments, variables, status, message):
    done = lab.run(*RUN, *arguments, **variables)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
