"""The model provider and the tools' back end, as a process. It prints its URL, and serves until
its standard input closes.
"""

import asyncio
import json
import sys
from collections import Counter

from llmtrace.testing import FakeProvider, Reply
from tests.benchmarks.incident.lag import LagMeter
from tests.benchmarks.incident.scenario import TOOLS, WARM_UP_TASK, WORDS, Scenario, words

SLOWDOWN_WHEN_FULL = 0.5
KEEP_ALIVE = 1.0
RETRY_AFTER = 1.0
HANG = 30.0


class Provider:
    """Serves `slots` model requests at once, more slowly as they fill. The rest queue."""

    def __init__(self, scenario):
        self._scenario = scenario
        self._slots = asyncio.Semaphore(scenario.slots)
        self._busy = 0
        self._attempts = Counter()
        self._meter = None

    async def respond(self, request):
        self._meter = self._meter or LagMeter()
        if request.path == "/figures":
            return Reply(body=json.dumps(self._figures()).encode())
        asked = (
            json.loads(request.json["messages"][0]["content"]) if request.model else request.json
        )
        task, step = asked["task"], asked["step"]
        self._attempts[task, step] += 1
        seconds, fault = self._scenario.luck(task, step, self._attempts[task, step])
        scale = self._scenario.scale
        if step in TOOLS:
            seconds += HANG if fault else 0
            return Reply(words(task, step), headers_delay=seconds * scale)
        if fault == "429":
            return Reply(status=429, retry_after=RETRY_AFTER * scale)
        if fault == "503":
            return Reply(status=503)
        seconds *= await self._take_slot()
        first_token = seconds * self._scenario.first_token_share
        return Reply(
            words(task, step),
            first_token=first_token * scale,
            gap=(seconds - first_token) / (WORDS - 1) * scale,
            keep_alive=KEEP_ALIVE * scale,
            fault=fault,
            after=WORDS // 2 if fault == "drop" else 0,
        )

    async def _take_slot(self):
        """Hold a slot until this reply ends or its client leaves. Returns the slowdown."""
        await self._slots.acquire()
        self._busy += 1
        # FakeProvider plays a reply in the task that chose it.
        asyncio.current_task().add_done_callback(self._free_slot)
        return 1 + SLOWDOWN_WHEN_FULL * (self._busy / self._scenario.slots) ** 2

    def _free_slot(self, _):
        self._busy -= 1
        self._slots.release()

    def _figures(self):
        requests = sum(
            count
            for (task, step), count in self._attempts.items()
            if step not in TOOLS and task != WARM_UP_TASK
        )
        return {"requests": requests, **self._meter.figures()}


if __name__ == "__main__":
    with FakeProvider() as server:
        server.respond = Provider(Scenario.from_environment()).respond
        print(server.url, flush=True)
        sys.stdin.read()
