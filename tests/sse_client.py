"""A client for llmtrace.sse that speaks ASGI, so that a test decides when each byte is read."""

import asyncio
import json
import re
from collections import deque
from typing import NamedTuple

from starlette.requests import Request


class Event(NamedTuple):
    name: str
    data: dict
    id: str


def never_called():
    raise AssertionError("a second generation was started")


def shown(events):
    """The text that a page would have after these events."""
    text = ""
    for event in events:
        text = ("" if event.name == "reset" else text) + event.data.get("text", "")
    return text


class Client:
    """It takes nothing from the server except while `read` or `rest` is waiting."""

    def __init__(self, streams, source=never_called, last_id=None, method="GET"):
        self.last_id = last_id
        self.heartbeats = 0
        self._events = deque()
        self._messages = asyncio.Queue()
        self._left = asyncio.Event()
        self._open = True
        headers = [(b"last-event-id", last_id.encode())] if last_id is not None else []
        scope = {"type": "http", "method": method, "headers": headers}
        self._task = asyncio.create_task(self._call(streams, scope, source))

    async def read(self):
        """The next event, or None when the response is over."""
        while self._open and not self._events:
            message = await self._messages.get()
            self._messages.task_done()
            if message is None:
                self._open = False
                await self._task
            elif message["type"] == "http.response.start":
                self.status, self.headers = message["status"], dict(message["headers"])
            else:
                self._parse(message["body"].decode())
        if not self._events:
            return None
        self.last_id = self._events[0].id
        return self._events.popleft()

    async def take(self, count):
        return [await self.read() for _ in range(count)]

    async def rest(self):
        events = []
        while event := await self.read():
            events.append(event)
        return events

    async def drop(self):
        """Disconnect, losing whatever was sent and not yet read."""
        self._left.set()
        while self._open and not self._task.done():
            await asyncio.wait([self._task], timeout=0.01)
            if not self._messages.empty():
                self._messages.get_nowait()
                self._messages.task_done()

    async def _call(self, streams, scope, source):
        try:
            response = await streams.respond(Request(scope), source)
            await response(scope, self._receive, self._send)
        finally:
            self._messages.put_nowait(None)

    async def _receive(self):
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        self._messages.put_nowait(message)
        await self._messages.join()

    def _parse(self, body):
        for block in body.split("\r\n\r\n"):
            fields = dict(line.split(": ", 1) for line in re.split("[\r\n]+", block) if line)
            self.heartbeats += "" in fields
            if "data" in fields:
                self._events.append(
                    Event(fields["event"], json.loads(fields["data"]), fields["id"])
                )
