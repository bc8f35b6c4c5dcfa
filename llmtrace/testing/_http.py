"""As much of HTTP/1.1 as a provider needs, with control over every byte and its timing."""

import asyncio
from collections.abc import Callable, Coroutine
from http.client import responses
from typing import Any

from llmtrace.testing._request import Request

MAX_HEAD_BYTES = 64 * 1024
MAX_BODY_BYTES = 256 * 1024 * 1024


class Connection(asyncio.StreamReaderProtocol):
    """One client's connection. `hung_up` is done as soon as the client leaves."""

    writer: asyncio.StreamWriter

    def __init__(self, serve: Callable[["Connection"], Coroutine[Any, Any, None]]) -> None:
        self._serve = serve
        self._reader = asyncio.StreamReader(limit=MAX_HEAD_BYTES)
        self.hung_up: asyncio.Future[None] = asyncio.Future()
        self.reusable = True
        self._takes_chunks = True
        self._chunked = False
        super().__init__(self._reader, self._connected)

    def _connected(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self._serving = asyncio.create_task(self._serve(self))

    def eof_received(self) -> bool:
        super().eof_received()
        return False  # No half-open connections: connection_lost follows.

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.hung_up.set_result(None)

    async def read_request(self) -> Request | None:
        """The next request, or None if there will be no more."""
        try:
            return await self._read_request()
        except (EOFError, OSError):
            return None
        except (ValueError, asyncio.LimitOverrunError):
            self.reusable = False
            message = b"Not an HTTP/1 request within 64 KiB of headers and 256 MiB of body.\n"
            self.write_head(400, {"content-length": str(len(message))})
            self.write_body(message)
            return None

    async def _read_request(self) -> Request:
        head = (await self._reader.readuntil(b"\r\n\r\n")).decode("latin-1")
        request_line, *lines = head.strip("\r\n").split("\r\n")
        method, target, version = request_line.split(" ")
        if version not in ("HTTP/1.0", "HTTP/1.1"):
            raise ValueError(version)
        headers: dict[str, str] = {}
        for line in lines:
            name, value = line.split(":", 1)
            name, value = name.lower(), value.strip()
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        self._takes_chunks = version == "HTTP/1.1"
        self.reusable = self._takes_chunks and headers.get("connection", "").lower() != "close"
        if headers.get("expect", "").lower() == "100-continue":
            self.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        path, _, query = target.partition("?")
        return Request(method, path, query, headers, await self._read_body(headers))

    async def _read_body(self, headers: dict[str, str]) -> bytes:
        if "chunked" not in headers.get("transfer-encoding", "").lower():
            return await self._read(int(headers.get("content-length", 0)), MAX_BODY_BYTES)
        body = bytearray()
        while size := int((await self._reader.readuntil(b"\r\n")).split(b";")[0], 16):
            body += await self._read(size, MAX_BODY_BYTES - len(body))
            await self._reader.readexactly(2)
        while await self._reader.readuntil(b"\r\n") != b"\r\n":
            pass  # Trailers.
        return bytes(body)

    async def _read(self, size: int, most: int) -> bytes:
        if size > most:
            raise ValueError(size)
        return await self._reader.readexactly(size)

    def write_head(self, status: int, headers: dict[str, str], has_body: bool = True) -> None:
        self._chunked = has_body and self._takes_chunks and "content-length" not in headers
        if self._chunked:
            headers = headers | {"transfer-encoding": "chunked"}
        if not self.reusable or headers.get("connection", "").lower() == "close":
            self.reusable = False
            headers = headers | {"connection": "close"}
        lines = [f"HTTP/1.1 {status} {responses.get(status, 'Unknown')}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self.writer.write("\r\n".join([*lines, "", ""]).encode("latin-1"))

    def write_body(self, data: bytes, last: bool = False) -> None:
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            if last:
                data += b"0\r\n\r\n"
        self.writer.write(data)
