"""Sends a scenario's tasks to the set-ups, side by side so that a busy machine hits all alike."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import monotonic

import httpx

from tests.benchmarks.incident.lag import LagMeter, percentile
from tests.benchmarks.incident.scenario import WARM_UP_TASK, whole_answer
from tests.servers import ROOT, nginx, uvicorn
from tests.support import eventually

GATEWAY_TIMEOUTS = {"a": 30, "b": 90, "c": 90}


@dataclass(frozen=True)
class Outcome:
    kind: str  # complete, degraded, 504, error, or wrong: presented as whole, and not
    seconds: float
    detail: str = ""


@dataclass(frozen=True)
class Cell:
    """One set-up at one load. `lag` is the worst p99 of its loops, in wall time."""

    outcomes: list[Outcome]
    requests: int
    lag: float
    cores: float

    def count(self, kind):
        return sum(outcome.kind == kind for outcome in self.outcomes)

    def share(self, kind):
        return self.count(kind) / len(self.outcomes)

    @property
    def incomplete(self):
        return len(self.outcomes) - self.count("complete")

    def seconds(self, percent):
        return percentile([outcome.seconds for outcome in self.outcomes], percent)


def replay(scenario, setups="abc"):
    """Each set-up's Cell. Each gets a fresh gateway, service and provider."""
    with ExitStack() as stack:
        urls = [stack.enter_context(_deployed(setup, scenario)) for setup in setups]

        async def side_by_side():
            return await asyncio.gather(*(_drive(scenario, *each) for each in urls))

        return dict(zip(setups, asyncio.run(side_by_side()), strict=True))


@contextmanager
def _deployed(setup, scenario):
    settings = scenario.as_environment()
    command = [sys.executable, "-m", f"{__package__}.provider"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | settings, **pipes) as provider:
        provider_url = provider.stdout.readline().strip()
        assert provider_url, "the provider did not start"
        settings |= {"INCIDENT_SETUP": setup, "INCIDENT_PROVIDER": provider_url}
        options = "--factory", "--no-access-log"
        with (
            uvicorn(f"{__package__}.service:create", *options, env=settings) as service,
            nginx(service, read_timeout=GATEWAY_TIMEOUTS[setup] * scenario.scale) as gateway,
        ):
            # Another process could have taken the port while the service was importing.
            eventually(lambda: service.url in service.log)
            yield gateway.url, service.url, provider_url


async def _drive(scenario, gateway, service, provider):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=None, limits=limits) as client:

        async def send(task, due):
            await asyncio.sleep(due - monotonic())
            response = await client.post(f"{gateway}/tasks/{task}")
            # From when it was due, so that a late sender hides no delay.
            return _judge(task, response, (monotonic() - due) / scenario.scale)

        await client.post(f"{service}/tasks/{WARM_UP_TASK}")
        await client.post(f"{service}/start")
        meter, start = LagMeter(), monotonic()
        dues = [start + seconds * scenario.scale for seconds in scenario.arrivals()]
        outcomes = await asyncio.gather(*(send(task, due) for task, due in enumerate(dues)))
        served, provided = [
            (await client.get(f"{url}/figures")).json() for url in (service, provider)
        ]
    lag = max(served["lag"], provided["lag"], meter.figures()["lag"])
    return Cell(outcomes, provided["requests"], lag, served["cores"] + provided["cores"])


def _judge(task, response, seconds):
    if response.status_code != 200:
        kind = "504" if response.status_code == 504 else "error"
        return Outcome(kind, seconds, str(response.status_code))
    body = response.json()
    if body["degraded"]:
        return Outcome("degraded", seconds, body["degraded"])
    return Outcome("complete" if body["results"] == whole_answer(task) else "wrong", seconds)
