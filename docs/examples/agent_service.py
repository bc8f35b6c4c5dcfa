"""A shop's support agent. Run: uvicorn agent_service:app --app-dir docs/examples"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import FileResponse
from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, ToolCall, ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

import llmtrace.auto
from llmtrace.asgi import BudgetMiddleware
from llmtrace.langchain import ModelClient, Piece
from llmtrace.sse import MemoryBuffer, RedisBuffer, Streams

PLAN = SystemMessage("Call the tools that the question needs. If it needs no more, say only: ready")
ANSWER = SystemMessage("Answer the customer briefly, from what the tools found.")
SORRY = "Sorry, I cannot answer right now. Please try again in a minute."
TOOL_ROUNDS = 2

# In place of a database and a carrier's API.
ORDERS = {"1001": "a blue teapot, sent as parcel P-77"}
PARCELS = {"P-77": "out for delivery"}


@tool
@llmtrace.guard_tool(kind="query")
async def find_order(number: str) -> str:
    """Look up an order by its number."""
    return ORDERS.get(number, "no such order")


@tool
@llmtrace.guard_tool(kind="query")
async def track_parcel(parcel: str) -> str:
    """Say where a parcel is."""
    return PARCELS.get(parcel, "no such parcel")


TOOLS = {each.name: each for each in (find_order, track_parcel)}

# Only a streamed call gets the first-token and idle limits.
llm = ChatOpenAI(model=os.environ.get("MODEL", "gpt-4o-mini"), streaming=True, stream_usage=True)
planner = llm.bind_tools(list(TOOLS.values()))
writer = ModelClient(llm)

redis_url = os.environ.get("REDIS_URL")
streams = Streams(RedisBuffer(redis_url) if redis_url else MemoryBuffer())


async def run_tool(call: ToolCall) -> ToolMessage:
    try:
        result = await TOOLS[call["name"]].ainvoke(call["args"])
    except Exception as error:
        # The model can still answer, and say what it could not find out.
        result = f"The tool failed: {llmtrace.failure(error).reason}"
    return ToolMessage(result, tool_call_id=call["id"])


async def answer(question: str) -> AsyncIterator[Piece]:
    messages: list[BaseMessage] = [HumanMessage(question)]
    for _ in range(TOOL_ROUNDS):
        plan = await planner.ainvoke([PLAN, *messages])
        if not plan.tool_calls:
            break
        messages += [plan, *[await run_tool(call) for call in plan.tool_calls]]
    async for piece in writer.astream_with_fallback([ANSWER, *messages], degraded=SORRY):
        yield piece


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    yield
    # With Redis, the clients of these answers have moved to another replica.
    await streams.aclose(wait=20 if redis_url else 0)


app = FastAPI(lifespan=lifespan)
app.add_middleware(BudgetMiddleware, seconds=75)


@app.get("/")
async def page() -> Response:
    return FileResponse(Path(__file__).with_name("chat.html"))


@app.post("/chat")
async def chat(
    request: Request, question: Annotated[str, Body(embed=True, max_length=10_000)]
) -> Response:
    with llmtrace.policy("agent"):
        return await streams.respond(request, lambda: answer(question))
