"""Real servers and a real browser for tests, on loopback. Each lives for one `with` block."""

import os
import selectors
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import eventually, free_port, program

ROOT = Path(__file__).parent.parent

NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    upstream app {{ {upstreams} }}
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        location / {{
            proxy_pass http://app;
            proxy_http_version 1.1;
            proxy_read_timeout {read_timeout_ms}ms;
            {directives}
        }}
    }}
}}
"""
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Server:
    port: int
    process: subprocess.Popen
    log_path: Path
    scheme: str

    @property
    def url(self):
        return f"{self.scheme}://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text()

    def kill(self):
        """End it and its workers at once, as a crash would."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def is_listening(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def running(command, port, scheme="http", **popen_options):
    """Run a command that listens on `port`, and yield its Server once it does."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, start_new_session=True, **popen_options
        )
        server = Server(port, process, Path(log.name), scheme)
        try:
            eventually(server.is_listening, timeout=120)
            yield server
        finally:
            server.kill()


@contextmanager
def uvicorn(app, *arguments, directory=ROOT, env=None):
    """Serve `app` ("module:name") from `directory`. llmtrace opens no port unless `env` says."""
    pytest.importorskip("uvicorn")
    port = free_port()
    settings = ("LLMTRACE_", "_LLMTRACE_", "OTEL_", "PROMETHEUS_", "LANGSMITH_", "LANGCHAIN_")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(settings)}
    environment = inherited | {"LLMTRACE_LISTEN": "off"} | (env or {})
    command = [sys.executable, "-m", "uvicorn", app, "--port", port, *arguments]
    with running(command, port, cwd=directory, env=environment) as server:
        yield server
        assert "internal error" not in server.log, server.log


@contextmanager
def nginx(*upstreams, read_timeout=60, directives=""):
    """A gateway to things with a `.port`, in turn. `directives` go in its location block."""
    port = free_port()
    config = NGINX_CONFIG.format(
        port=port,
        upstreams=" ".join(f"server 127.0.0.1:{each.port} max_fails=0;" for each in upstreams),
        read_timeout_ms=round(read_timeout * 1000),
        directives=directives,
    )
    with tempfile.TemporaryDirectory() as prefix:
        Path(prefix, "nginx.conf").write_text(config)
        command = [program("nginx"), "-p", prefix, "-c", "nginx.conf", "-e", "stderr"]
        with running(command, port) as server:
            yield server


@contextmanager
def redis():
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
        with running(command, port, "redis", cwd=directory) as server:
            yield server


@contextmanager
def chromium():
    """A headless Playwright browser. While it is open, this thread cannot call asyncio.run."""
    sync_api = pytest.importorskip("playwright.sync_api")
    path = program("chromium")
    with (
        sync_api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


class Relay(socketserver.ThreadingTCPServer):
    """A stretch of network in front of `target`, which can be cut or pointed elsewhere.

    While `target` is None, connections are closed at once.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target = target
        self.port = self.server_address[1]
        self.url = f"{target.scheme}://127.0.0.1:{self.port}"
        self._clients = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.cut()
        self.server_close()

    def cut(self):
        """Drop every open connection."""
        for client in self._clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, _):
        self._clients.add(client)
        if target := self.target:
            with suppress(OSError), socket.create_connection(("127.0.0.1", target.port)) as server:
                _copy_both_ways(client, server)
        self._clients.remove(client)


def _copy_both_ways(one, other):
    with selectors.DefaultSelector() as selector:
        for source, sink in [(one, other), (other, one)]:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(source, selectors.EVENT_READ, sink)
        while True:
            for key, _ in selector.select():
                if not (data := key.fileobj.recv(65536)):
                    return
                key.data.sendall(data)
