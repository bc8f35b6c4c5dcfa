"""The result is the same however the bytes are framed, compressed, split or cut short."""

import gzip
import random
import sys
import tracemalloc
import zlib
from itertools import pairwise

import pytest

from llmtrace._wire import END, OUTPUT, Reader, compression
from tests.wire_samples import APIS, DONE, EMBEDDINGS, chat_delta, dump, feed, pieces, read, typed

MIB = 1 << 20
CHAT = APIS["chat"]
WORDS = ["The", " capital", " is", " Paris"]
STREAM = b"".join(CHAT.stream(WORDS))
EXPECTED = read(CHAT.open(), [STREAM])
TRICKY = [
    *("a", " b", "word", "", "é", "🙂", "\n", "\r", "\\", '"', "}", "{", "\u2028", "m-1", "r1"),
    *('"finish_reason":"stop"', "\n\ndata: [DONE]\n\n", "data: [DONE]", '"error":{"code":500}'),
    *('"},"logprobs":null,"finish_reason":null}],"usage":null,"obfuscation":"', '"}}', "r4N7v"),
]


def split_at_random(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(20)))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


@pytest.mark.parametrize("name", APIS)
@pytest.mark.parametrize("seed", range(8))
def test_any_text_split_anywhere(name, seed):
    rng, api = random.Random(seed), APIS[name]
    words = rng.choices(TRICKY, k=20)
    for stream, chunks in [(True, api.stream(words)), (False, [dump(api.body("".join(words)))])]:
        expected = read(api.open(stream), chunks)
        assert (expected["text"], expected["error"]) == ("".join(words), None)
        assert expected["finish_reasons"] == (api.finish,)
        data = b"".join(chunks)
        for split in ([data], pieces(data, 1), split_at_random(data, rng)):
            assert read(api.open(stream), split) == expected


DAMAGE = [b'"', b"\\", b"\n", b"\n\n", b"\r", b"0", b" ", b"}", b"\xff", b"\\ud83d", b"\t", b""]


@pytest.mark.parametrize("name", APIS)
def test_the_fast_path_agrees_with_the_parser_on_damaged_events(name):
    rng, api = random.Random(name), APIS[name]
    for _ in range(400):
        chunks = api.stream(["a", "b", "c", "d", "e", "f"])
        victim = rng.randrange(2, 6)
        at = rng.randrange(len(chunks[victim]))
        rest = chunks[victim][at + rng.randrange(3) :]
        chunks[victim] = chunks[victim][:at] + rng.choice(DAMAGE) + rest
        fast, slow = api.open(), api.open()
        for chunk in chunks:
            assert feed(fast, [chunk]) == slow.feed(chunk)
        assert read(fast, []) == read(slow, []) == read(api.open(), chunks)


@pytest.mark.parametrize("name", ["chat", "responses", "anthropic", "interactions", "ollama chat"])
def test_typical_chunks_are_not_parsed(name, monkeypatch):
    parsed, parse = [], Reader.event
    monkeypatch.setattr(Reader, "event", lambda *call: parsed.append(parse(*call)))
    words = [*WORDS, "é", "\n"] * 50
    assert read(APIS[name].open(), APIS[name].stream(words))["text"] == "".join(words)
    assert len(parsed) < 10


def test_damage_in_one_chunk_cannot_make_up_for_damage_in_another():
    reader, whole = CHAT.open(), chat_delta({"content": "a"})
    feed(reader, [whole, whole])
    assert reader.skim([whole, whole])
    assert not reader.skim([whole.replace(b'"a"', text) for text in (b'"a\\"', b'"b"', b'"c","d"')])


def test_the_fast_path_tells_text_from_its_double():
    pairs = [("a", "a"), ("a", "a"), ("b", "c"), ("d", "e"), ("", "f"), ("g", "")]
    chunks = [chat_delta({"reasoning": other, "content": text}) for text, other in pairs]
    assert read(CHAT.open(), chunks)["text"] == "aabdg"


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(STREAM.replace(b"\n", b"\r\n"), id="CRLF"),
        pytest.param(STREAM.replace(b"\n", b"\r"), id="CR"),
        pytest.param(STREAM.replace(b"data: ", b"data:"), id="no space"),
        pytest.param(STREAM.replace(b',"choices"', b',\r\ndata: "choices"'), id="multi-line"),
        pytest.param(b"\xef\xbb\xbf" + STREAM, id="BOM"),
        pytest.param(STREAM.replace(b"data: ", b": hi\nid: 1\nretry: 5\ndata: "), id="fields"),
        pytest.param(STREAM.replace(b"\n\n", b"\n\n\n: data: [DONE]\n\n"), id="comments"),
        pytest.param(STREAM.rstrip(), id="no last blank line"),
    ],
)
def test_spellings_of_server_sent_events(data):
    for size in (1, 2, 50, len(data)):
        assert read(CHAT.open(), pieces(data, size)) == EXPECTED


@pytest.mark.parametrize("name", APIS)
def test_a_reply_cut_anywhere_is_parsed_and_unfinished(name):
    api = APIS[name]
    stream, reader = b"", api.open()
    for chunk in api.stream(["é\n"]):
        if reader.feed(chunk) & END:
            stream += chunk[: len(chunk) // 2]
            break
        stream += chunk
    body = dump({"numbers": [-1.5e-7, True], **api.body("é\n")})
    for streamed, data in [(True, stream), (False, body)]:
        for length in range(len(data)):
            facts = read(api.open(streamed), [data[:length]])
            assert (facts["parsed"], facts["finished"]) == (True, False), data[:length]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("data", [b"", b"\n\r\n \n", b": keep-alive\n\n" * 3])
def test_keep_alives_alone_are_parsed_and_unfinished(data, stream):
    facts = read(CHAT.open(stream), pieces(data, 1))
    assert (facts["parsed"], facts["finished"]) == (True, False)


@pytest.mark.parametrize("name", APIS)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "data",
    [
        *(b"<html>Sign in</html>", b"OK", b"[]", b"[1,2]", b"{nonsense", b"\0" * 20),
        *(b'{"id":7,"sent":true}', b'data: {"progress":1}\n\n', b"data: hello\n\n"),
        pytest.param(b'{"a":' * 5000, id="deep objects"),
        pytest.param(b'data: {"a":' + b"[" * 100_000 + b"\n\n", id="deep arrays"),
    ],
)
def test_junk_is_unparsed(name, stream, data):
    for size in (3, len(data)):
        facts = read(APIS[name].open(stream), pieces(data, size))
        assert (facts["parsed"], facts["finished"], facts["error"]) == (False, False, None)


def test_giving_up_is_flagged_once_and_is_final():
    reader = CHAT.open()
    assert [reader.feed(chunk) for chunk in (b"<html>", STREAM)] == [END, 0]
    assert read(reader, []) == read(reader, [DONE])
    assert not reader.finished


def compress(encoding, chunks):
    """Flushed after each chunk, as a streaming server does."""
    if encoding == "br":
        packer = pytest.importorskip("brotli").Compressor(quality=2)
        return [*(packer.process(chunk) + packer.flush() for chunk in chunks), packer.finish()]
    if encoding == "zstd":
        zstandard = pytest.importorskip("zstandard")
        packer, mode = zstandard.ZstdCompressor().compressobj(), zstandard.COMPRESSOBJ_FLUSH_BLOCK
    else:
        wbits = {"gzip": 31, "deflate": 15, "raw deflate": -15}[encoding]
        packer, mode = zlib.compressobj(wbits=wbits), zlib.Z_SYNC_FLUSH
    return [*(packer.compress(chunk) + packer.flush(mode) for chunk in chunks), packer.flush()]


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "raw deflate", "br", "zstd"])
def test_compressed_streams(encoding):
    header = encoding.split()[-1].upper()
    chunks = compress(encoding, CHAT.stream(WORDS))
    plain, packed = CHAT.open(), CHAT.open(encoding=header)
    assert [*map(packed.feed, chunks)] == [*map(plain.feed, CHAT.stream(WORDS)), 0]
    for size in (1, 9999):
        assert read(CHAT.open(encoding=header), pieces(b"".join(chunks), size)) == EXPECTED
    assert not read(CHAT.open(encoding=header), [b"\xff" * 99])["parsed"]


def test_gzip_of_several_members():
    data = b"".join(map(gzip.compress, CHAT.stream(WORDS)))
    assert read(CHAT.open(encoding="gzip"), [data]) == EXPECTED


@pytest.mark.parametrize("encoding", ["snappy", "gzip, br", "br"])
def test_an_encoding_that_cannot_be_undone_is_unparsed(encoding, monkeypatch):
    monkeypatch.setattr(compression, "_module", compression._module.__wrapped__)
    monkeypatch.setitem(sys.modules, "brotli", None)
    monkeypatch.setitem(sys.modules, "brotlicffi", None)
    reader = CHAT.open(encoding=encoding)
    assert not reader.parsed
    assert [reader.feed(STREAM), reader.feed(STREAM)] == [END, 0]


def peak_memory(reader, chunks):
    tracemalloc.start()
    try:
        read(reader, chunks)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd"])
def test_a_compression_bomb_is_given_up_in_little_memory(encoding):
    bomb = b"".join(compress(encoding, [b"\n" * MIB] * 200))
    reader = CHAT.open(encoding=encoding)
    assert peak_memory(reader, [bomb]) < 24 * MIB
    assert not reader.parsed


@pytest.mark.parametrize(
    ("stream", "start", "filler"),
    [
        (True, b"data: ", b"x"),
        (True, b"data: ", b"x" * 1018 + b"\ndata:"),
        (True, b'{"a":"', b"x"),
        (False, b'{"a":"', b"x"),
    ],
    ids=["line", "event", "object", "body"],
)
def test_an_endless_event_is_given_up(stream, start, filler):
    reader, chunk = CHAT.open(stream), filler * (MIB // len(filler))
    reader.feed(start)
    assert [reader.feed(chunk) for _ in range(70)].index(END) in (63, 64)
    assert not reader.parsed


def test_an_event_of_many_megabytes():
    *start, last = APIS["responses"].stream(WORDS)
    image = typed("response.image_generation_call.partial_image", partial_image_b64="A" * 8 * MIB)
    reader = APIS["responses"].open()
    flags = [reader.feed(chunk) for chunk in [*start, *pieces(image, 1000)]]
    assert flags[-2:] == [0, OUTPUT]
    assert read(reader, [last])["output_tokens"] == 12


def test_a_long_stream_keeps_only_the_start_of_its_text():
    reader = CHAT.open()
    assert peak_memory(reader, [chat_delta({"content": "x" * 1000})] * 9000 + [DONE]) < 14 * MIB
    assert (reader.finished, len(reader.text())) == (True, 4 * MIB)


def test_a_large_embeddings_reply_is_not_kept():
    chunks = pieces(dump(EMBEDDINGS.body(["A" * 8192] * 3700)), 65536)
    reader = EMBEDDINGS.open(stream=False)
    assert peak_memory(reader, chunks) < MIB / 4
    assert (reader.finished, reader.input_tokens, reader.response_model) == (True, 30, "m-1")


def test_large_embeddings_cut_after_a_vector_are_not_finished():
    body = dump({"data": [{"embedding": [0.5] * 9000, "index": 0}] * 2})
    assert not read(EMBEDDINGS.open(stream=False), [body[:-2]])["finished"]
