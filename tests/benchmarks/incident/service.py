"""The agent service: three model calls and two tool calls, then one JSON response."""

import gc
import json
import os

from fastapi import FastAPI

from tests.benchmarks.incident.lag import LagMeter
from tests.benchmarks.incident.scenario import STEPS, TOOLS, Scenario
from tests.benchmarks.incident.setups import SETUPS, Degraded


def create():
    app = FastAPI()
    scale = Scenario.from_environment().scale
    setup = SETUPS[os.environ["INCIDENT_SETUP"]](app, os.environ["INCIDENT_PROVIDER"], scale)

    async def work(task, results):
        for step in STEPS:
            if step in TOOLS:
                results.append(await setup.use(task, step))
            else:
                prompt = json.dumps({"task": task, "step": step, "so_far": results})
                results.append(await setup.ask(prompt))

    @app.post("/tasks/{task}")
    async def answer(task: int):
        results = []
        try:
            await setup.run(work(task, results))
        except Degraded as error:
            return {"results": results, "degraded": str(error)}
        return {"results": results, "degraded": None}

    @app.post("/start")
    async def start():
        # A full collection of the imports is a pause that does not shrink with the scale.
        gc.freeze()
        app.state.meter = LagMeter()

    @app.get("/figures")
    async def figures():
        return app.state.meter.figures()

    return app
