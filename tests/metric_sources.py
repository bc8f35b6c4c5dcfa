"""Loopback servers that hold llmtrace's metrics: a backfilled Prometheus, and canned replies."""

import json
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import inf
from urllib.request import urlopen

from prometheus_client.utils import floatToGoString

from llmtrace._sinks.catalog import SECONDS_BUCKETS
from tests.support import eventually, free_port, program


def _series(name, labels):
    def escaped(value):
        return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")

    return name + "{" + ",".join(f'{k}="{escaped(v)}"' for k, v in labels.items()) + "}"


def histogram(family, waits, **labels):
    """The value of each bucket's series after observing `waits`."""
    return {
        _series(f"{family.name}_bucket", {**labels, "le": floatToGoString(bound)}): sum(
            wait <= bound for wait in waits
        )
        for bound in (*SECONDS_BUCKETS, inf)
    }


def outcomes(family, names, **labels):
    counts = Counter(names).items()
    return {_series(family.name, {**labels, "outcome": name}): count for name, count in counts}


def page(values):
    return "".join(f"{series} {value}\n" for series, value in values.items()).encode()


def query_result(*samples):
    result = [{"metric": labels, "value": [0, value]} for labels, value in samples]
    return json.dumps({"status": "success", "data": {"result": result}}).encode()


@contextmanager
def prometheus(folder, scrapes):
    """A real Prometheus. `scrapes` maps minutes ago to the series' values at that time."""
    now = int(time.time())
    lines = [
        f"{series} {value} {now - 60 * minutes}\n"
        for minutes in sorted(scrapes, reverse=True)
        for series, value in scrapes[minutes].items()
    ]
    history, config, data = folder / "history.txt", folder / "prometheus.yml", folder / "data"
    history.write_text("".join(lines) + "# EOF\n", encoding="utf-8")
    config.write_text("{}")
    backfill = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "-q"]
    subprocess.run([*backfill, history, data], check=True)
    address = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={config}", f"--storage.tsdb.path={data}"]
    command = [program("prometheus"), *options, f"--web.listen-address={address}"]

    def ready():
        with suppress(OSError), urlopen(f"http://{address}/-/ready", timeout=5):
            return True

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(ready, timeout=60)
            yield f"http://{address}"
        finally:
            server.kill()


@contextmanager
def serving(reply, status=200):
    """Answer each GET with `reply`: bytes, or a function from the request to chunks of bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            with suppress(OSError):
                for chunk in reply(self) if callable(reply) else [reply]:
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def dead_server(*, accepts):
    """A port of ours that refuses connections, or takes them and never answers."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if accepts:
            listener.listen()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
