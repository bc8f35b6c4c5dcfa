"""Starts instrumented programs, and reads what they serve."""

import http.client
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from llmtrace.testing import FakeProvider
from tests.support import eventually, free_port

# What every test program can import as `calls`.
CALLS = """
import os
import httpx

def call(times=1, model="m"):
    with httpx.Client(verify=False, trust_env=False, timeout=120) as client:
        for _ in range(times):
            body = {"model": model, "stream": True, "messages": [{"role": "user", "content": "hi"}]}
            client.post(os.environ["PROVIDER"] + "/v1/chat/completions", json=body)
"""
# Runs each line of its input, and answers with a line.
PUPPET = """
import llmtrace.auto
import os, sys
from calls import call
print("ready", flush=True)
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


def get(port, path="/metrics", method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, headers=named)
        response = connection.getresponse()
        response.body = response.read()
        return response
    finally:
        connection.close()


def try_get(port, path="/metrics"):
    """The text, or None while nobody answers."""
    with suppress(OSError, http.client.HTTPException):
        response = get(port, path)
        assert response.status == 200, response.body
        return response.body.decode()
    return None


def samples(text, name):
    families = text_string_to_metric_families(text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def total(text, name="llmtrace_calls_total"):
    return sum(sample.value for sample in samples(text, name))


class Lab:
    """A directory, a provider, a port and a TMPDIR of their own for a test's programs."""

    def __init__(self, path, provider, stack):
        self.path, self.provider, self._stack = path, provider, stack
        self.port = free_port()
        self.temporary = path / "tmp"
        self.temporary.mkdir()
        self.write("calls.py", CALLS)
        self.write("puppet.py", PUPPET)

    def write(self, name, source):
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(source))

    def start(self, *arguments, stderr=None, **variables):
        """Python with these arguments, in a session that ends with the test."""
        ours = ("LLMTRACE_", "_LLMTRACE_", "OTEL_", "PROMETHEUS_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "LLMTRACE_LISTEN": f"127.0.0.1:{self.port}",
            "PROVIDER": self.provider.url,
            "TMPDIR": str(self.temporary),
        }
        with (self.path / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=self.path,
                env=environment | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr or log,
                text=True,
                start_new_session=True,
            )
        self._stack.enter_context(process)
        self._stack.callback(_end_session, process)
        return process

    def run(self, *arguments, input="", **variables):
        process = self.start(*arguments, stderr=subprocess.PIPE, **variables)
        stdout, stderr = process.communicate(input, timeout=120)
        assert "internal error" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def puppet(self, before="", **variables):
        process = self.start("-c", f"{before}\n{PUPPET}", **variables)
        assert process.stdout.readline() == "ready\n", self.log

        def do(expression):
            print(expression, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, self.log
            return answer.strip()

        process.do = do
        return process

    def scrape(self, path="/metrics"):
        return eventually(lambda: try_get(self.port, path), timeout=60)

    @property
    def log(self):
        return (self.path / "log").read_text()

    @property
    def files(self):
        return sorted(self.temporary.glob("llmtrace-*/*"))


def _end_session(process):
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def open_lab(path):
    (path / "log").touch()
    with FakeProvider() as provider, ExitStack() as stack:
        lab = Lab(path, provider, stack)
        yield lab
    assert "internal error" not in lab.log, lab.log
