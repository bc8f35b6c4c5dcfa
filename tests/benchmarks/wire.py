"""CPU cost of recognising a call and reading its reply: python -m tests.benchmarks.wire"""

import json
import platform
import subprocess
import sys
import tempfile
import time
import timeit
import zlib
from pathlib import Path

import llmtrace
from llmtrace._hooks.reading import MAX_BACKLOG_CHUNKS
from llmtrace._wire import open_reader, recognise
from tests.wire_samples import APIS, EMBEDDINGS, MESSAGES, chat_body, dump, feed, pieces, read

WORDS = ["The", " capital", " of", " France", " is", " Paris", ",", " on", " the", " Seine", ".\n"]
PATH = "/v1/chat/completions"


def report(label, run, repeat=1, per=1):
    """The least of 25 runs, which is the one that other processes disturbed least."""
    seconds = min(timeit.repeat(run, timer=time.process_time, number=repeat, repeat=25))
    print(f"{label:<52}{seconds / repeat / per * 1e6:>12,.2f} us")


def replay(request, chunks, content_type="", encoding=""):
    reader = open_reader(request, 200, content_type, encoding)
    backlog = []
    for chunk in chunks:
        template = reader.template
        usual = template and chunk.startswith(template.head) and chunk.endswith(template.tail)
        if backlog and (not usual or len(backlog) == MAX_BACKLOG_CHUNKS):
            feed(reader, backlog, len(backlog))
            backlog.clear()
        (backlog.append if usual else reader.feed)(chunk)
    feed(reader, backlog)
    reader.close()
    assert reader.finished


def stream(label, api, chunks, encoding=""):
    request = api.request()
    repeat = max(1, 2000 // len(chunks))
    report(label, lambda: replay(request, chunks, api.stream_type, encoding), repeat, len(chunks))


def streams():
    print("For each chunk of a 200-token stream, opening and closing included")
    words = (WORDS * 19)[:200]
    for name, api in APIS.items():
        stream(name, api, api.stream(words))
    chat = APIS["chat"]
    capture = (Path(__file__).parents[1] / "captures/llamacpp-chat.sse").read_bytes()
    events = [event + b"\n\n" for event in capture.split(b"\n\n")[:-1]]
    stream("llama.cpp", chat, [events[0], *events[1:4] * 67, *events[-3:]])
    stream("chat, not ASCII", chat, chat.stream(["巴黎", "是", "法国", "的"] * 50))
    stream("chat, 20,000 tokens", chat, chat.stream(words * 100))
    packer = zlib.compressobj(wbits=31)
    packed = [packer.compress(c) + packer.flush(zlib.Z_SYNC_FLUSH) for c in chat.stream(words)]
    stream("chat, gzip", chat, packed, "gzip")
    stream("chat, chunks that straddle events", chat, pieces(b"".join(chat.stream(words)), 300))


def prompt(label, messages):
    body = dump({"messages": messages, "model": "m", "stream": True})
    assert recognise("localhost", PATH, body).stream
    report(label, lambda: recognise("localhost", PATH, body), max(1, 2_000_000 // len(body)))


def calls():
    print("\nFor each call")
    report("a path that is not a model's", lambda: recognise("localhost", "/orders", b"{}"), 9999)
    body = dump({"messages": MESSAGES, "model": "m"})
    reply = [json.dumps(chat_body("Paris."), indent=2).encode()]
    report("a short call", lambda: replay(recognise("localhost", PATH, body), reply), 500)
    prose = 'He said "it is so", and left.\n'
    prompt("200 kB prompt", [{"role": "user", "content": prose * 6000}])
    prompt("200 kB prompt, full of brackets", [{"role": "user", "content": "a[i] + 1; " * 20_000}])
    prompt("200 kB in 400 messages", [{"role": "user", "content": prose * 14}] * 400)
    prompt("10 MB prompt", [{"role": "user", "content": prose * 300_000}])
    chunks = pieces(dump(EMBEDDINGS.body([[-0.012345678] * 1536] * 1500)), 65536)
    assert read(EMBEDDINGS.open(False), chunks)["input_tokens"] == 30
    report("30 MB of embeddings", lambda: replay(EMBEDDINGS.request(False), chunks))


def start_up():
    """With an empty package in place of `llmtrace`, whose own import would bring everything."""
    code = (
        "import json, msgspec, struct, sys, time, types, urllib.parse, zlib\n"
        "sys.modules['llmtrace'] = package = types.ModuleType('llmtrace')\n"
        f"package.__path__ = {llmtrace.__path__}\n"
        "start = time.process_time()\n"
        "import llmtrace._wire\n"
        "print(time.process_time() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", code]
        runs = [float(subprocess.check_output(command)) for _ in range(5)]
    print(f"\nImport, beyond msgspec and the standard library: {min(runs) * 1e3:.1f} ms")


if __name__ == "__main__":
    print(f"Python {platform.python_version()} on {platform.machine()}\n")
    streams()
    calls()
    start_up()
