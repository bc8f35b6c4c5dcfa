"""The services that test_middleware.py runs. PROVIDER and NEXT are URLs in the environment."""

import asyncio
import logging
import os
import time
from contextlib import suppress

import flask
import httpx
import openai
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

import llmtrace.auto
from llmtrace import asgi, wsgi
from tests.clients import MESSAGES

logging.basicConfig(format="%(request_id)s %(message)s")
OPTIONS = {"base_url": os.environ["PROVIDER"] + "/v1", "api_key": "unused"}
blocking, asynchronous = openai.OpenAI(**OPTIONS).chat, openai.AsyncOpenAI(**OPTIONS).chat
neighbour = httpx.AsyncClient()
notes = []


def words():
    for chunk in blocking.completions.create(model="m", messages=MESSAGES, stream=True):
        yield chunk.choices[0].delta.content or ""


def describe():
    budget = llmtrace.current_budget()
    return budget and {"name": budget.name, "remaining": budget.remaining}


api = FastAPI()


@api.get("/budget/{item}")
async def get_budget():
    logging.warning("asked")
    return describe()


@api.get("/relay")
async def relay():
    await asyncio.sleep(0.3)
    mine = describe()
    response = await neighbour.get(os.environ["NEXT"] + "/budget/1")
    return {"mine": mine, "next": response.json(), "traceparent": response.headers["traceparent"]}


@api.get("/sleep")
async def sleep():
    await asyncio.sleep(60)


@api.get("/query")
def slow_query():
    time.sleep(6)


@api.get("/async")
async def ask():
    chunks = await asynchronous.completions.create(model="m", messages=MESSAGES, stream=True)
    return len([chunk async for chunk in chunks])


@api.get("/blocking")
def ask_blocking():
    return "".join(words())


@api.get("/stream")
def stream():
    return StreamingResponse(words())


@api.get("/crash")
def crash():
    with llmtrace.budget(0), suppress(llmtrace.Refused):
        ask_blocking()
    raise ValueError("the application's own")


@api.post("/echo")
async def echo(request: Request):
    return len(await request.body())


@api.get("/later")
def later(tasks: BackgroundTasks):
    async def work():
        await asyncio.sleep(1.2)
        notes.append([describe(), await ask()])

    tasks.add_task(work)


@api.get("/notes")
def get_notes():
    return notes


# Outside FastAPI's own error handling, where a crash has already become a 500.
wrapped = asgi.BudgetMiddleware(api, 20, fallback=JSONResponse({"answer": "canned"}))

added = FastAPI()
added.include_router(api.router)
added.add_middleware(asgi.BudgetMiddleware, seconds=20, exclude=["/budget/health"])

site = flask.Flask(__name__)
site.get("/budget/<item>", endpoint="budget")(lambda item: flask.jsonify(describe()))
site.get("/blocking", endpoint="blocking")(ask_blocking)
site.get("/stream", endpoint="stream")(lambda: flask.Response(words()))
site.get("/crash", endpoint="crash")(crash)
site.get("/slow", endpoint="slow")(lambda: time.sleep(1.2) or "late")
site.wsgi_app = wsgi.BudgetMiddleware(site.wsgi_app, 20, exclude=["/budget/health"])
