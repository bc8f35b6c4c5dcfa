"""Which requests are model calls, and what is read from them."""

import json
import random

import pytest

from llmtrace._wire import recognise
from tests.wire_samples import APIS, MESSAGES, dump

CHAT = {"model": "m", "messages": MESSAGES}
CLAUDE = {**CHAT, "max_tokens": 9}
CLOUD = {"anthropic_version": "1", "messages": MESSAGES, "max_tokens": 9}
INPUT = {"model": "m", "input": "Hi"}
PROMPT = {"model": "m", "prompt": "Hi"}
VERTEX = "/v1/projects/p/locations/l/publishers"


def post(path, body, host="localhost"):
    return recognise(host, path, body if isinstance(body, bytes) else dump(body))


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/chat/completions", CHAT, "chat openai m"),
        ("/chat/completions/", {**CHAT, "stream": True}, "chat openai m stream"),
        ("/v1/chat/completions", {"messages": MESSAGES}, "chat openai unknown"),
        ("/openai/deployments/d%20e/chat/completions", {"messages": MESSAGES}, "chat openai d e"),
        ("/openai/deployments/d/chat/completions", b"", "chat openai d"),
        ("/openai/deployments/d/embeddings", {"input": [[1, 2]]}, "embeddings openai d"),
        ("/v1/completions", PROMPT, "text_completion openai m"),
        ("/v1/embeddings", INPUT, "embeddings openai m"),
        ("/openai/responses", {**INPUT, "stream": True}, "chat openai m stream"),
        ("/v1/responses", {"prompt": {"id": "pmpt_1"}}, "chat openai unknown"),
        ("/v1/responses", {"model": "m", "previous_response_id": "r"}, "chat openai m"),
        ("/v1/messages", CLAUDE, "chat anthropic m"),
        ("/model/arn:a%2Fb:0/invoke", CLOUD, "chat aws.bedrock arn:a/b:0"),
        (
            "/model/anthropic.c/invoke-with-response-stream",
            b"",
            "chat aws.bedrock anthropic.c stream",
        ),
        (f"{VERTEX}/anthropic/models/c@1:rawPredict", CLOUD, "chat gcp.vertex_ai c@1"),
        (f"{VERTEX}/anthropic/models/c:streamRawPredict", CLOUD, "chat gcp.vertex_ai c stream"),
        ("/v1beta/models/g:generateContent", b"", "generate_content gcp.gemini g"),
        ("/v1/tunedModels/g:streamGenerateContent", {}, "generate_content gcp.gemini g stream"),
        (f"{VERTEX}/google/models/g:generateContent", {}, "generate_content gcp.vertex_ai g"),
        ("/v1/models/e:batchEmbedContents", {}, "embeddings gcp.gemini e"),
        (f"{VERTEX}/google/models/embedding-5:predict", {}, "embeddings gcp.vertex_ai embedding-5"),
        ("/v1beta/interactions", INPUT, "generate_content gcp.gemini m"),
        ("/api/chat", CHAT, "chat ollama m stream"),
        ("/api/generate", {**PROMPT, "stream": False}, "text_completion ollama m"),
        ("/api/embed", INPUT, "embeddings ollama m"),
        ("/api/embeddings", PROMPT, "embeddings ollama m"),
    ],
)
def test_model_calls_are_recognised(path, body, expected):
    request = post(path, body)
    found = f"{request.operation} {request.provider} {request.model}"
    assert found + " stream" * request.stream == expected
    assert request.size == len(body if isinstance(body, bytes) else dump(body))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/orders", CHAT),
        ("/v1/messages/count_tokens", CLAUDE),
        ("/v1/messages/batches", {"requests": [{"params": CLAUDE}]}),
        ("/v1/threads/t/messages", {"role": "user", "content": "Hi"}),
        ("/v1/responses/input_tokens", INPUT),
        ("/v1/responses/r/cancel", b""),
        ("/v1/chat/completions/c", {"metadata": {}}),
        ("/v1/models/g:countTokens", {"contents": []}),
        ("/model/c/count-tokens", CLOUD),
        (f"{VERTEX}/anthropic/models/count-tokens:rawPredict", CLOUD),
        (f"{VERTEX}/google/models/imagen-4:predict", {"instances": []}),
        ("/v1/models/embedding-of-ours:predict", {"instances": []}),
        ("/model/meta.llama/invoke", {"prompt": "Hi"}),
        ("/chain/invoke", CLOUD),
        ("/v1/interactions", {"agent": "research", "input": "Hi"}),
        ("/crm/interactions", INPUT),
        ("/api/generate", {"model": "m", "keep_alive": 0}),
        ("/api/chat", {"model": "m", "messages": []}),
        ("/api/chat", {"messages": MESSAGES}),
        ("/chat", CHAT),
        ("/messages", {**CLAUDE, "messages": [{"to": "+1555", "content": "Hi"}]}),
        ("/messages", {**CLAUDE, "messages": [{"content": "Hi" * 20_000}]}),
        ("/responses", {"model": "Golf", "input": 4}),
        ("/responses", {"model": "Golf", "prompt": {"id": "question-4"}}),
    ],
)
def test_other_requests_are_not(path, body):
    assert post(path, body) is None


@pytest.mark.parametrize(
    "path",
    [
        *("/messages", "/api/chat", "/api/generate", "/api/embed", "/responses", "/completions"),
        *("/chat/completions", "/embeddings", "/v1/interactions", "/model/golf/invoke"),
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        dump({"model": "Golf", "year": 2019, "message": "Is it for sale?"}),
        dump({"model": "Golf", "messages": ["Is it for sale?"], "max_tokens": 1}),
        dump({"car": {**CLAUDE, **INPUT, **PROMPT}}),
        dump([CLAUDE]),
        dump(CLAUDE)[:-1],
        b"",
        b"model=Golf&input=4",
        b"\xff\xfe\x00",
        pytest.param(b'{"a":' + b"[" * 100_000, id="deep"),
    ],
)
def test_an_ordinary_api_at_a_model_path_is_not(path, body):
    assert post(path, body) is None


@pytest.mark.parametrize(
    ("host", "provider"),
    [
        ("API.DeepSeek.com", "deepseek"),
        ("mine.openai.azure.com", "azure.ai.openai"),
        ("mine.services.ai.azure.com", "azure.ai.inference"),
        ("bedrock-runtime.eu-west-1.amazonaws.com", "aws.bedrock"),
        ("bedrock-mantle.us-east-1.api.aws", "aws.bedrock"),
        ("us-central1-aiplatform.googleapis.com", "gcp.vertex_ai"),
        ("aiplatform.eu.rep.googleapis.com", "gcp.vertex_ai"),
        ("generativelanguage.googleapis.com", "gcp.gemini"),
        ("api.x.ai", "x_ai"),
        ("api.minimax.ai", "openai"),
        ("api.deepseek.com.example", "openai"),
    ],
)
def test_a_known_host_names_the_provider(host, provider):
    assert post("/v1/chat/completions", CHAT, host).provider == provider


SAMPLING = {"temperature": 1, "top_p": 0.5}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"max_completion_tokens": 7, **SAMPLING}),
        ("completions", {"max_tokens": 7, **SAMPLING}),
        ("responses", {"max_output_tokens": 7, **SAMPLING}),
        ("anthropic", {"max_tokens": 7, **SAMPLING}),
        ("gemini", {"generationConfig": {"maxOutputTokens": 7, "temperature": 1, "topP": 0.5}}),
        ("gemini", {"generation_config": {"max_output_tokens": 7, **SAMPLING}}),
        ("interactions", {"generation_config": {"max_output_tokens": 7, **SAMPLING}}),
        ("ollama chat", {"options": {"num_predict": 7, **SAMPLING}}),
    ],
)
def test_sampling_options(api, fields):
    request = APIS[api].request(**fields)
    assert (request.max_tokens, request.temperature, request.top_p) == (7, 1.0, 0.5)


@pytest.mark.parametrize(
    ("api", "fields", "effort"),
    [
        ("chat", {}, ""),
        ("chat", {"reasoning_effort": "high"}, "high"),
        ("chat", {"reasoning": {"max_tokens": 8000}}, "medium"),
        ("chat", {"reasoning_effort": "a whole sentence"}, ""),
        ("responses", {"reasoning": {"effort": "minimal"}}, "minimal"),
        ("anthropic", {}, ""),
        ("anthropic", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ("anthropic", {"thinking": {"type": "enabled", "budget_tokens": 32000}}, "high"),
        ("anthropic", {"thinking": {"type": "disabled"}}, "none"),
        ("anthropic", {"thinking": {"type": "adaptive"}}, "auto"),
        (
            "anthropic",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            "max",
        ),
        ("gemini", {"generationConfig": {"thinkingConfig": {"thinking_level": "LOW"}}}, "low"),
        ("gemini", {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}, "none"),
        ("gemini", {"generationConfig": {"thinkingConfig": {"thinkingBudget": -1}}}, "auto"),
        ("ollama chat", {"think": True}, "auto"),
    ],
)
def test_effort(api, fields, effort):
    assert APIS[api].request(**fields).effort == effort


def test_odd_values_are_dropped_and_the_call_is_still_seen():
    fields = {"model": "m" * 999, "temperature": "hot", "top_p": float("nan"), "max_tokens": -1}
    request = post("/chat/completions", json.dumps({**CHAT, **fields}).encode())
    assert request.model == "m" * 200
    assert (request.temperature, request.top_p, request.max_tokens) == (None, None, None)


DECOYS = ['"],"stream":true,"model":"decoy"}', '","model":"decoy"}', "]", "]}", "\\", '"', "é\n"]


@pytest.mark.parametrize("seed", range(200))
def test_a_long_prompt_changes_nothing_but_the_size(seed):
    rng = random.Random(seed)
    decoy = "".join(rng.choices(DECOYS, k=rng.randrange(3)))
    text = rng.choice([decoy + "PAD", "PAD" + decoy, "PAD" + decoy + "PAD"])
    content = rng.choice([text, [{"type": "text", "text": text}]])
    message = dict(rng.sample([("role", "user"), ("content", content)], 2))
    path, prompt = rng.choice(
        [
            ("/chat/completions", ("messages", [message] * rng.randint(1, 2))),
            ("/messages", ("messages", [message])),
            ("/responses", ("input", rng.choice([text, [message]]))),
            ("/api/generate", ("prompt", text)),
        ]
    )
    optional = [
        ("stream", rng.random() < 0.5),
        ("temperature", 0.5),
        ("role", "admin"),
        ("system", text),
        ("tools", [{"description": text, "required": ["a"], "model": "decoy"}]),
        ("metadata", {"input": [text], "stream": True, "messages": [message]}),
    ]
    members = [prompt, ("model", "m"), ("max_tokens", 9), *rng.sample(optional, rng.randrange(7))]
    rng.shuffle(members)
    style = rng.choice([{}, {"separators": (",", ":")}, {"indent": 1}])
    body = json.dumps(dict(members), **style).encode()
    short, long = post(path, body), post(path, body.replace(b"PAD", b"word " * 9000))
    assert long.model == "m"
    for field in ("stream", "temperature", "max_tokens"):
        assert getattr(long, field) == getattr(short, field)
