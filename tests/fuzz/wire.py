"""Fuzz the wire with atheris: python -m tests.fuzz.wire -max_total_time=120

No exception may escape, no buffer may pass its limit, and the result may not depend on how the
bytes are split. The limits are lowered so that short inputs reach them.
"""

import gzip
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["llmtrace._wire"]):
    from llmtrace._wire import END, OUTPUT, dialects, open_reader, recognise
    from llmtrace._wire.framing.base import Framing
    from tests.wire_samples import APIS, EMBEDDINGS, dump, feed, pieces, read

    APIS = [*APIS.values(), EMBEDDINGS]
    REQUESTS = [api.request(stream) for api in APIS for stream in (False, True)]
    PATHS = [
        f"{parent}{ending}"
        for parent in ("/v1/", "/api/", "/chat/", "/model/m/", "/publishers/google/models/m:")
        for ending in dialects._ENDINGS
    ]
    for path in PATHS:  # imports every dialect while imports are instrumented
        recognise("", path, b"")

LIMIT = 1024
LOWERED = {
    "MAX_EVENT": LIMIT,
    "MAX_TEXT": 64,
    "MAX_INFLATED": 4 * LIMIT,
    "_LONG": 256,
    "_EDGE": 128,
}
LOWERED |= {"_NEAR": 24, "_BYTES_PER_HOP": 8, "limit": LIMIT}
ENCODINGS = ["", "", "", "", "gzip", "deflate", "br", "zstd"]


def lower_limits():
    modules = [module for name, module in sys.modules.items() if name.startswith("llmtrace._wire")]
    for owner in [*modules, *Framing.__subclasses__()]:
        for name in LOWERED.keys() & vars(owner).keys():
            setattr(owner, name, LOWERED[name])


def held(value):
    """The bytes that an object keeps, its framings' included."""
    if isinstance(value, bytes | bytearray):
        return len(value)
    if isinstance(value, Framing):
        return sum(map(held, vars(value).values()))
    return 0


def run(request, status, encoding, chunks, batch=1):
    reader = open_reader(request, status, "application/vnd.amazon.eventstream", encoding)
    flags = 0
    for group in pieces(chunks, batch):
        flags |= feed(reader, group)
        assert sum(map(held, vars(reader).values())) <= (4 * LIMIT if status == 200 else 65536)
    return flags & (OUTPUT | END), read(reader, [])


def fuzz(data):
    if len(data) < 3:
        return
    which, mode, size, body = data[0], data[1], data[2] + 1, data[3:]
    recognise("localhost", PATHS[which % len(PATHS)], body)
    request, encoding = REQUESTS[which % len(REQUESTS)], ENCODINGS[mode % 8]
    status = 400 if mode > 240 else 200
    by_event = re.split(rb"(?<=\n\n)|(?<=\n\r\n)|(?<=\}\n)(?!\n)", body)  # for the fast path
    splits = [[body], by_event, pieces(body, size)]
    results = [run(request, status, encoding, chunks) for chunks in splits]
    results.append(run(request, status, encoding, by_event, batch=2))
    # A decompressor that meets damage drops what it had made of that chunk.
    assert encoding or results[0] == results[1] == results[2] == results[3], results


def seeds():
    words = ["a", "b", "é\n"]
    for index, api in enumerate(APIS):
        whole = api is EMBEDDINGS
        body = dump(api.body([[0.5] * 40] * 3 if whole else "Hi"))
        yield bytes([2 * index, 0, 9]) + body
        yield bytes([2 * index, 4, 9]) + gzip.compress(body)
        if not whole:
            yield bytes([2 * index + 1, 0, 9]) + b"".join(api.stream(words))
    for index, path in enumerate(PATHS):
        for api in APIS:
            body = dump(api.fields).replace(b"Hi", b"Hi " * 99)
            if recognise("", path, body):
                yield bytes([index, 0, 9]) + body


if __name__ == "__main__":
    lower_limits()
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], f"-max_len={2 * LIMIT}", *sys.argv[1:], corpus], fuzz)
        atheris.Fuzz()
