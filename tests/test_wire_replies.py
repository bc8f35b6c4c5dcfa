"""What each dialect makes of a reply."""

import json
from pathlib import Path

import pytest

from llmtrace._wire import END, HEARTBEAT, OUTPUT, open_reader, recognise
from tests.wire_samples import (
    APIS,
    DONE,
    EMBEDDINGS,
    anthropic_body,
    aws_frame,
    chat_body,
    chat_delta,
    chat_event,
    dump,
    gemini_body,
    interaction,
    interaction_event,
    ollama_line,
    pieces,
    read,
    responses_body,
    sse,
    typed,
)

WORDS = ["The", " capital", " is", ' "Paris"', " é🙂", ".\n"]
CAPTURES = Path(__file__).parent / "captures"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("asked_for_stream", [True, False])
@pytest.mark.parametrize("name", APIS)
def test_a_good_reply_is_read_in_whichever_form_it_comes(name, asked_for_stream, stream):
    api = APIS[name]
    chunks = api.stream(WORDS) if stream else [b"\n\n", dump(api.body("".join(WORDS)))]
    content_type = api.stream_type if stream else "application/json"
    facts = read(open_reader(api.request(asked_for_stream), 200, content_type, ""), chunks)
    ollama = name.startswith("ollama")
    del facts["ended"]
    assert facts == {
        "parsed": True,
        "finished": True,
        "error": None,
        "error_event": False,
        "finish_reasons": (api.finish,),
        "response_id": None if ollama else "r1",
        "response_model": "m-1",
        "input_tokens": 30,
        "output_tokens": 12,
        "cache_read_tokens": None if ollama else 20,
        "cache_write_tokens": None if ollama or name.startswith(("gemini", "inter")) else 4,
        "reasoning_tokens": None if ollama else 5,
        "text": "".join(WORDS),
    }


@pytest.mark.parametrize("name", APIS)
def test_each_token_is_an_output_and_the_end_is_flagged(name):
    reader, said = APIS[name].open(), []
    for chunk in APIS[name].stream(WORDS):
        before = (reader.finished, reader.ended)
        flags = reader.feed(chunk)
        assert bool(flags & END) == (before != (reader.finished, reader.ended))
        assert not flags & HEARTBEAT
        if flags & OUTPUT:
            assert not reader.finished
            said.append(reader.text())
    assert said == ["".join(WORDS[: n + 1]) for n in range(len(WORDS))]
    assert reader.ended == (not name.startswith("gemini"))


@pytest.mark.parametrize(
    ("name", "path", "text", "expected"),
    [
        ("chat", "/v1/chat/completions", "The capital of France is Paris.", (37, 8, 0, "stop")),
        (
            "messages",
            "/v1/messages",
            "The capital of France is Paris. It is a city that",
            (37, 12, 36, "max_tokens"),
        ),
    ],
)
@pytest.mark.parametrize("size", [1, 100, 9999])
def test_real_llama_cpp_streams(name, path, text, expected, size):
    request = recognise(
        "localhost", path, (CAPTURES / f"llamacpp-{name}.request.json").read_bytes()
    )
    reader = open_reader(request, 200, "text/event-stream", "")
    facts = read(reader, pieces((CAPTURES / f"llamacpp-{name}.sse").read_bytes(), size))
    assert (facts["text"], reader.ended, reader.response_model) == (text, True, "smollm2")
    tokens = (reader.input_tokens, reader.output_tokens, reader.cache_read_tokens)
    assert (*tokens, *reader.finish_reasons) == expected


def block(**delta):
    return typed("content_block_delta", index=0, delta=delta)


def part(**fields):
    return sse({"candidates": [{"content": {"parts": [fields]}}]})


def step(**delta):
    return interaction_event("step.delta", delta=delta)


@pytest.mark.parametrize(
    ("name", "chunk", "flags"),
    [
        ("chat", chat_delta({"role": "assistant", "content": None, "tool_calls": []}), 0),
        ("chat", sse({"id": "", "model": "", "choices": [], "prompt_filter_results": []}), 0),
        ("chat", chat_delta({"content": None, "reasoning_content": ""}), 0),
        ("chat", chat_delta({"content": None, "reasoning_content": "hm"}), OUTPUT),
        ("chat", chat_delta({"content": "", "reasoning": "hm"}), OUTPUT),
        ("chat", chat_delta({"content": [{"type": "thinking", "thinking": []}]}), OUTPUT),
        ("chat", chat_delta({"tool_calls": [{"function": {"arguments": '{"a'}}]}), OUTPUT),
        ("chat", chat_delta({"refusal": "No"}), OUTPUT),
        ("chat", chat_delta({"audio": {"data": "AAAA"}}), OUTPUT),
        ("chat", chat_delta({"content": "the second choice"}, index=1), OUTPUT),
        ("chat", b": keep-alive\n\n", HEARTBEAT),
        ("chat", b"\n", HEARTBEAT),
        ("chat", b"data:\n\n", HEARTBEAT),
        ("responses", typed("response.reasoning_summary_text.delta", delta="hm"), OUTPUT),
        ("responses", typed("response.function_call_arguments.delta", delta="{"), OUTPUT),
        ("responses", typed("response.output_text.delta", delta=""), 0),
        ("responses", typed("response.output_text.done", text="all of it"), 0),
        ("responses", typed("response.web_search_call.completed"), 0),
        ("responses", sse({"type": "keepalive"}), HEARTBEAT),
        ("anthropic", block(type="thinking_delta", thinking="hm"), OUTPUT),
        ("anthropic", block(type="signature_delta", signature="abc"), OUTPUT),
        ("anthropic", block(type="input_json_delta", partial_json="{"), OUTPUT),
        ("anthropic", block(type="input_json_delta", partial_json=""), 0),
        ("anthropic", typed("ping"), HEARTBEAT),
        ("gemini", part(text="hm", thought=True), OUTPUT),
        ("gemini", part(functionCall={"name": "f"}), OUTPUT),
        ("gemini", part(inlineData={"data": "AAAA"}), OUTPUT),
        ("gemini", part(text=""), 0),
        ("interactions", step(type="thought_summary", content={"text": "hm"}), OUTPUT),
        ("interactions", step(type="arguments_delta", arguments="{"), OUTPUT),
        ("interactions", step(type="text", text=""), 0),
        ("ollama chat", b'{"message":{"content":"","thinking":"hm"},"done":false}\n', OUTPUT),
        ("ollama chat", b'{"message":{"tool_calls":[{"function":{}}]},"done":false}\n', OUTPUT),
        ("ollama chat", b'{"message":{"content":""},"done":false}\n', 0),
    ],
)
def test_what_is_not_the_answer(name, chunk, flags):
    reader = APIS[name].open()
    assert [reader.feed(chunk) for _ in range(4)] == [flags] * 4
    assert (reader.parsed, reader.finished, reader.text()) == (True, False, "")


def aws_error(kind):
    return aws_frame({b":exception-type": kind, b":message-type": b"exception"}, b'{"message":""}')


def last_response(status, **changes):
    return typed(f"response.{status}", response=responses_body("", status=status, **changes))


GEMINI_ERROR = {"error": {"code": 503, "message": "a } in it", "status": "UNAVAILABLE"}}


@pytest.mark.parametrize(
    ("name", "chunk", "error"),
    [
        ("chat", sse({"error": {"type": "server_error", "code": None}}), "server_error"),
        ("chat", sse({"error": {"code": "rate_limit_exceeded"}}), "rate_limited"),
        ("chat", sse({"error": {"code": 429}}), "rate_limited"),
        ("chat", sse({"error": {"code": "402"}}), "client_error"),
        ("chat", sse({"error": {"code": 408}}), "server_error"),
        ("chat", sse({"error": {"message": "invalid rate limit"}}), "server_error"),
        (
            "chat",
            sse({"error": {"code": 502}, "choices": [{"finish_reason": "error"}]}),
            "server_error",
        ),
        ("chat", sse({"object": "error", "type": "BadRequestError", "code": 400}), "client_error"),
        ("chat", b'error: {"code":400,"type":"invalid_request_error"}\n\n', "client_error"),
        ("chat", b"event: error\ndata: upstream fell over\n\n", "server_error"),
        ("responses", typed("error", code="rate_limit_exceeded", message=""), "rate_limited"),
        ("responses", sse({"type": "error", "code": "invalid_prompt"}), "client_error"),
        ("responses", last_response("failed", error={"code": "server_error"}), "server_error"),
        ("anthropic", typed("error", error={"type": "overloaded_error"}), "server_error"),
        ("anthropic", typed("error", error={"type": "rate_limit_error"}), "rate_limited"),
        ("anthropic", typed("error", error={"type": "invalid_request_error"}), "client_error"),
        ("bedrock", aws_error(b"throttlingException"), "rate_limited"),
        ("bedrock", aws_error(b"validationException"), "client_error"),
        ("bedrock", aws_error(b"modelStreamErrorException"), "server_error"),
        ("gemini", sse({"error": {"status": "RESOURCE_EXHAUSTED"}}), "rate_limited"),
        ("gemini", json.dumps(GEMINI_ERROR, indent=2).encode() + b"\n", "server_error"),
        ("gemini array", b"," + dump(GEMINI_ERROR), "server_error"),
        ("interactions", interaction_event("error", error={"code": "not_found"}), "client_error"),
        ("ollama chat", b'{"error":"the runner stopped"}\n', "server_error"),
    ],
)
@pytest.mark.parametrize("first", [True, False])
def test_an_error_inside_a_200(name, chunk, error, first):
    reader = APIS[name].open()
    for earlier in [] if first else APIS[name].stream(WORDS)[:4]:
        reader.feed(earlier)
    assert reader.feed(chunk.removeprefix(b",") if first else chunk) == END
    assert (reader.parsed, reader.error, reader.error_event) == (True, error, True)
    assert reader.text().startswith("The capital") != first


@pytest.mark.parametrize("api", [*APIS.values(), EMBEDDINGS])
def test_an_error_as_the_whole_body_of_a_200(api):
    reader = api.open(stream=False)
    read(reader, [dump({"error": {"code": 502, "message": "down"}})])
    assert (reader.error, reader.error_event, reader.finished) == ("server_error", True, False)


FILTERED = {"reason": "content_filter"}


@pytest.mark.parametrize(
    ("name", "chunk", "error"),
    [
        ("chat", chat_delta({}, "length"), None),
        ("chat", chat_delta({}, "content_filter"), "content_filter"),
        ("chat", chat_delta({}, "insufficient_system_resource"), "server_error"),
        ("responses", last_response("incomplete", incomplete_details=FILTERED), "content_filter"),
        ("responses", last_response("incomplete", incomplete_details={"reason": "steered"}), None),
        ("anthropic", typed("message_delta", delta={"stop_reason": "refusal"}), "content_filter"),
        ("anthropic", dump({**anthropic_body(""), "stop_reason": "refusal"}), "content_filter"),
        ("gemini", sse(gemini_body("", "SAFETY")), "content_filter"),
        ("gemini", sse(gemini_body("", "MAX_TOKENS")), None),
        ("gemini", sse({"promptFeedback": {"blockReason": "OTHER"}}), "content_filter"),
        ("interactions", dump({**interaction(""), "status": "failed"}), "server_error"),
    ],
)
def test_some_finish_reasons_are_failures(name, chunk, error):
    reader = APIS[name].open()
    assert reader.feed(chunk) == END
    assert (reader.finished, reader.error, reader.error_event) == (True, error, False)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (dump({"error": {"code": "content_filter", "status": 400}}), "content_filter"),
        (
            dump({"error": {"innererror": {"code": "ResponsibleAIPolicyViolation"}}}),
            "content_filter",
        ),
        (dump({"error": {"code": "rate_limit_exceeded"}}), None),
        (dump(chat_body("Hi")), None),
        (b"<html>Bad gateway</html>", None),
    ],
)
def test_an_error_status_can_only_reveal_a_filter(body, error):
    facts = read(APIS["chat"].open(status=400), pieces(body, 7))
    assert (facts["error"], facts["finished"]) == (error, False)


@pytest.mark.parametrize("status", [202, 204, 307])
def test_a_status_that_carries_no_answer_is_unparsed(status):
    assert not read(APIS["chat"].open(status=status), [])["parsed"]


@pytest.mark.parametrize(
    ("name", "fields"), [("chat", {"n": 2}), ("completions", {"prompt": ["a", "b"]})]
)
def test_every_choice_must_finish(name, fields):
    reader = APIS[name].open(**fields)
    assert reader.feed(chat_delta({}, "length", index=1)) == 0
    assert reader.feed(chat_delta({}, "length", index=1)) == 0
    assert reader.feed(chat_delta({}, "stop")) == END
    assert (reader.finished, reader.finish_reasons) == (True, ("stop", "length"))


def test_nothing_counts_after_the_end_marker():
    facts = read(APIS["chat"].open(), [DONE + sse({"error": "late"}), b"<junk>"])
    assert (facts["ended"], facts["parsed"], facts["error"]) == (True, True, None)


def test_usage_as_compatible_servers_spell_it():
    reader = APIS["chat"].open()
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 14}
    usage |= {"prompt_cache_hit_tokens": 8, "completion_tokens_details": {"reasoning_tokens": 3}}
    reader.feed(chat_event([{"delta": {"content": "."}, "finish_reason": "stop"}], usage))
    assert (reader.input_tokens, reader.output_tokens, reader.cache_read_tokens) == (9, 5, 8)


def test_anthropic_can_revise_its_input_count():
    reader = APIS["anthropic"].open()
    reader.feed(APIS["anthropic"].stream([])[0])
    assert (reader.input_tokens, reader.output_tokens) == (30, None)
    reader.feed(typed("message_delta", usage={"input_tokens": 106, "output_tokens": 3}))
    assert (reader.input_tokens, reader.output_tokens) == (130, 3)


def test_what_a_server_reports_is_bounded():
    event = {"id": "i" * 999, "model": "a\nb", "choices": [{"finish_reason": "f" * 999}]}
    event["usage"] = {"prompt_tokens": -1, "completion_tokens": 2**62}
    reader = APIS["chat"].open()
    reader.feed(sse(event))
    assert (reader.response_id, reader.response_model) == ("i" * 200, None)
    assert reader.finish_reasons == ("f" * 64,)
    assert (reader.input_tokens, reader.output_tokens) == (None, None)


def test_json_that_only_the_standard_library_accepts():
    choice = {"delta": {"content": "a\ud83d"}, "logprobs": {"logprob": float("-inf")}}
    event = b"data: " + json.dumps({"choices": [choice]}).encode() + b"\n\n"
    facts = read(APIS["chat"].open(), [event, DONE])
    assert (facts["parsed"], facts["finished"], facts["text"]) == (True, True, "a?")


def test_a_new_kind_of_event_is_passed_over():
    start, *others = APIS["anthropic"].stream(WORDS)
    facts = read(APIS["anthropic"].open(), [start, typed("novelty"), *others])
    assert (facts["parsed"], facts["text"]) == (True, "".join(WORDS))


@pytest.mark.parametrize("length", [3, 9000])
@pytest.mark.parametrize(
    ("path", "shape", "tokens"),
    [
        ("/v1/embeddings", lambda v: EMBEDDINGS.body([v, v]), 30),
        ("/v1/embeddings", lambda v: {"usage": {"prompt_tokens": 30}, "data": [{"e": v}]}, 30),
        ("/api/embed", lambda v: {"model": "m", "embeddings": [v], "prompt_eval_count": 30}, 30),
        ("/api/embeddings", lambda v: {"embedding": v}, None),
        ("/v1/models/e:embedContent", lambda v: {"embedding": {"values": v}}, None),
        (
            "/v1/models/e:batchEmbedContents",
            lambda v: {"embeddings": [{"values": v}], "usageMetadata": {"promptTokenCount": 30}},
            30,
        ),
        (
            "/v1/publishers/google/models/embedding:predict",
            lambda v: {
                "predictions": [{"embeddings": {"values": v, "statistics": {"token_count": 15}}}]
                * 2
            },
            30,
        ),
    ],
)
def test_embeddings(path, shape, tokens, length):
    field = "prompt" if path == "/api/embeddings" else "input"
    request = recognise("localhost", path, dump({"model": "m", field: "Hi"}))
    whole = shape([-0.125] * length)
    for body in (dump(whole), json.dumps(whole, indent=2).encode()):
        for size in (7, 5000, len(body)):
            facts = read(open_reader(request, 200, "", ""), pieces(body, size))
            assert (facts["parsed"], facts["finished"], facts["input_tokens"]) == (
                True,
                True,
                tokens,
            )
        half = read(open_reader(request, 200, "", ""), [body[: body.rindex(b"0.125")]])
        assert (half["parsed"], half["finished"]) == (True, False)


def test_ollama_may_be_answered_over_several_lines():
    body = json.dumps(ollama_line("Hi"), indent=2).encode()
    assert read(APIS["ollama chat"].open(), body.splitlines(keepends=True))["finished"]
