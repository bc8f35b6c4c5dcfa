"""One model call behind an EventSource, for the browser tests to serve with uvicorn."""

import os

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from langchain_openai import ChatOpenAI

from llmtrace.asgi import BudgetMiddleware
from llmtrace.langchain import ModelClient
from llmtrace.sse import RedisBuffer, Streams

# It never calls close(): the server alone has to stop the browser from asking again.
PAGE = """<link rel="icon" href="data:,"><script>
var text = "", opens = 0, started = false, endings = [];
var source = new EventSource("events" + location.search);
source.onopen = () => opens++;
source.addEventListener("start", () => started = true);
source.addEventListener("text", (event) => text += JSON.parse(event.data).text);
source.addEventListener("reset", (event) => text = JSON.parse(event.data).text);
for (const name of ["done", "error"])
  source.addEventListener(name, (event) => event.data && endings.push(JSON.parse(event.data)));
</script>"""

model = ModelClient(ChatOpenAI(model="m", api_key="k", base_url=os.environ["PROVIDER"] + "/v1"))
buffer = RedisBuffer(os.environ["REDIS_URL"], lease=5) if "REDIS_URL" in os.environ else None
variants = {
    "usual": Streams(buffer, heartbeat=0.25),
    "no-heartbeat": Streams(buffer, heartbeat=600),
    "short-grace": Streams(buffer, grace=1),
}
app = FastAPI()
app.add_middleware(BudgetMiddleware, seconds=120)


@app.get("/")
async def page():
    return HTMLResponse(PAGE)


@app.get("/events")
async def events(request: Request, variant: str = "usual"):
    return await variants[variant].respond(request, lambda: model.astream_with_fallback("hi"))
