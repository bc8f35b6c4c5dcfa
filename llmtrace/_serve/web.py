"""Answers one HTTP request: /metrics, or the status page."""

import gzip
import ipaddress
import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder, gzip_accepted

from llmtrace._serve import exposition, worker
from llmtrace._serve.forking import no_fork


class _Everything:
    def collect(self) -> list[Metric]:
        return list(exposition.metrics(worker.whole_server()))


class Handler(BaseHTTPRequestHandler):
    def __init__(
        self, client: socket.socket, on_loopback: bool, listen_host: str, status_off_loopback: bool
    ) -> None:
        self._on_loopback = on_loopback
        self._listen_host = listen_host
        self._has_page = on_loopback or status_off_loopback
        super().__init__(client, ("", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        try:
            if path == "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._send(HTTPStatus.OK, encode(_Everything()), content_type)
            elif path == "/":
                self._send_page()
            else:
                self._send(HTTPStatus.NOT_FOUND, b"Not found. The metrics are at /metrics.\n")
        except OSError as error:
            cause = f"The workers' figures cannot be read: {type(error).__name__}\n"
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, cause.encode())

    do_HEAD = do_GET

    def _refuse_change(self) -> None:
        self._send(HTTPStatus.METHOD_NOT_ALLOWED, b"This server is read-only.\n")

    do_POST = do_PUT = do_PATCH = do_DELETE = _refuse_change

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes do not belong in the application's stderr."""

    def version_string(self) -> str:
        return "llmtrace"

    def _send_page(self) -> None:
        if not self._has_page:
            self._send(HTTPStatus.NOT_FOUND, b"Off loopback, the page needs LLMTRACE_STATUS=on.\n")
        elif self._on_loopback and not self._is_addressed_to_us():
            self._send(HTTPStatus.FORBIDDEN, b"Open this page as localhost or 127.0.0.1.\n")
        else:
            with no_fork():
                from llmtrace._serve import page

            html = page.render(worker.whole_server())
            self._send(HTTPStatus.OK, html.encode(), "text/html; charset=utf-8")

    def _is_addressed_to_us(self) -> bool:
        """A web site can point its own name at 127.0.0.1, but the browser still sends that name."""
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            is_known = host in ("localhost", self._listen_host.lower())
            return is_known or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False

    def _send(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        if gzip_accepted(self.headers.get("Accept-Encoding", "")):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Allow", "GET, HEAD")
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header(
            "Content-Security-Policy",
            "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
        )
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
