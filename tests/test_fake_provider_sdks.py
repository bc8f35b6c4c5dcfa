"""Each real client reads the fake provider's version of its dialect."""

import json

import pytest

from llmtrace.testing import FakeProvider, Reply, ToolCall

TEXT = "Grüße,\n  世界 \u2028 🙂"
ARGUMENTS = {"city": "Oslo"}
PROMPT = [{"role": "user", "content": "hi"}]
# Keep-alives and split events are in every reply, so each client is shown to tolerate them.
FULL = Reply(
    TEXT,
    reasoning="let me think",
    tool_calls=[ToolCall("weather", ARGUMENTS)],
    first_token=0.03,
    keep_alive=0.005,
    split=16,
    input_tokens=7,
    output_tokens=9,
)
FAILING = Reply(fault="error", after=1, error_message="boom")
LIMITED = Reply(status=429, error_message="slow down")

streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture
def fake():
    with FakeProvider(FULL) as provider:
        yield provider


@pytest.fixture
def openai():
    return pytest.importorskip("openai")


@pytest.fixture(params=["direct", "azure"])
def gpt(request, openai, fake):
    options = {"api_key": "k", "max_retries": 0}
    if request.param == "azure":
        return openai.AzureOpenAI(azure_endpoint=fake.url, api_version="2024-10-21", **options)
    return openai.OpenAI(base_url=fake.url + "/v1", **options)


@pytest.fixture
def anthropic():
    return pytest.importorskip("anthropic")


@pytest.fixture(params=["direct", "bedrock", "vertex"])
def claude(request, anthropic, fake):
    options = {"base_url": fake.url, "max_retries": 0}
    if request.param == "bedrock":
        pytest.importorskip("botocore")
        return anthropic.AnthropicBedrock(api_key="k", aws_region="us-east-1", **options)
    if request.param == "vertex":
        return anthropic.AnthropicVertex(region="r", project_id="p", access_token="t", **options)
    return anthropic.Anthropic(api_key="k", **options)


@pytest.fixture
def genai():
    return pytest.importorskip("google.genai")


@pytest.fixture
def gemini(genai, fake):
    with genai.Client(vertexai=False, api_key="k", http_options={"base_url": fake.url}) as client:
        yield client


@streamed_or_not
def test_openai_chat(gpt, fake, stream):
    if stream:
        options = {"stream_options": {"include_usage": True}}
        with gpt.chat.completions.stream(model="m", messages=PROMPT, **options) as events:
            completion = events.get_final_completion()
    else:
        completion = gpt.chat.completions.create(model="m", messages=PROMPT)
    [choice] = completion.choices
    assert (choice.message.content, choice.message.reasoning_content) == (TEXT, "let me think")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS
    assert (choice.finish_reason, completion.usage.total_tokens) == ("tool_calls", 16)
    assert (fake.requests[0].model, fake.requests[0].stream) == ("m", stream)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_completions_and_embeddings(gpt):
    assert gpt.completions.create(model="m", prompt="hi").choices[0].text == TEXT
    chunks = gpt.completions.create(model="m", prompt="hi", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == TEXT
    embeddings = gpt.embeddings.create(model="m", input=["a", "b"])
    assert [len(item.embedding) for item in embeddings.data] == [4, 4]
    assert embeddings.usage.prompt_tokens == 7


@streamed_or_not
def test_openai_responses(gpt, stream):
    if stream:
        with gpt.responses.stream(model="m", input="hi") as events:
            response = events.get_final_response()
    else:
        response = gpt.responses.create(model="m", input="hi")
    reasoning, _, call = response.output
    assert (response.output_text, reasoning.summary[0].text) == (TEXT, "let me think")
    assert (json.loads(call.arguments), response.usage.total_tokens) == (ARGUMENTS, 16)


def test_openai_responses_events_match_the_sdk_schema(gpt, fake):
    fake.script(FULL, Reply(finish_reason="length"), FAILING)
    for last in ["response.completed", "response.incomplete", "response.failed"]:
        events = list(gpt.responses.create(model="m", input="hi", stream=True))
        for event in events:
            type(event).model_validate(event.to_dict())
        assert events[-1].type == last


def test_openai_errors(openai, gpt, fake):
    fake.script(LIMITED, FAILING)
    with pytest.raises(openai.RateLimitError, match="slow down"):
        gpt.chat.completions.create(model="m", messages=PROMPT, stream=True)
    with pytest.raises(openai.APIError, match="boom"):
        list(gpt.chat.completions.create(model="m", messages=PROMPT, stream=True))


@streamed_or_not
def test_anthropic(claude, fake, stream):
    options = {"model": "claude:0", "max_tokens": 9, "messages": PROMPT}
    if stream:
        with claude.messages.stream(**options) as events:
            message = events.get_final_message()
    else:
        message = claude.messages.create(**options)
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, call.input) == ("let me think", TEXT, ARGUMENTS)
    assert (message.usage.input_tokens, message.usage.output_tokens) == (7, 9)
    assert message.stop_reason == "tool_use"
    assert (fake.requests[0].model, fake.requests[0].stream) == ("claude:0", stream)


def test_anthropic_endings(anthropic, claude, fake):
    fake.script(LIMITED, FAILING, Reply(finish_reason="content_filter"))
    options = {"model": "m", "max_tokens": 9, "messages": PROMPT}
    with pytest.raises(anthropic.RateLimitError, match="slow down"):
        claude.messages.create(**options)
    with pytest.raises(anthropic.APIStatusError, match="boom"):
        list(claude.messages.create(**options, stream=True))
    assert claude.messages.create(**options).stop_reason == "refusal"


@streamed_or_not
def test_gemini(gemini, fake, stream):
    if stream:
        chunks = list(gemini.models.generate_content_stream(model="g", contents="hi"))
    else:
        chunks = [gemini.models.generate_content(model="g", contents="hi")]
    parts = [part for chunk in chunks for part in chunk.parts]
    assert "".join(part.text or "" for part in parts if not part.thought) == TEXT
    assert [part.function_call.args for part in parts if part.function_call] == [ARGUMENTS]
    assert chunks[-1].candidates[0].finish_reason == "STOP"
    assert chunks[-1].usage_metadata.total_token_count == 16
    assert (fake.requests[0].model, fake.requests[0].stream) == ("g", stream)


def test_gemini_errors(genai, gemini, fake):
    fake.script(LIMITED, FAILING)
    with pytest.raises(genai.errors.ClientError, match="slow down"):
        gemini.models.generate_content(model="g", contents="hi")
    with pytest.raises(genai.errors.ServerError, match="boom"):
        list(gemini.models.generate_content_stream(model="g", contents="hi"))


def test_gemini_interactions(gemini, fake):
    interaction = gemini.interactions.create(model="g", input="hi")
    _, output, call = interaction.steps
    assert (output.content[0].text, call.arguments) == (TEXT, ARGUMENTS)
    events = list(gemini.interactions.create(model="g", input="hi", stream=True))
    deltas = [event.delta for event in events if event.event_type == "step.delta"]
    assert "".join(delta.text for delta in deltas if delta.type == "text") == TEXT
    assert events[-1].interaction.usage.total_output_tokens == 9
    fake.script(FAILING)
    events = list(gemini.interactions.create(model="g", input="hi", stream=True))
    assert events[-1].error.message == "boom"


def test_ollama(fake):
    ollama = pytest.importorskip("ollama")
    client = ollama.Client(host=fake.url)
    message = client.chat("m", PROMPT).message
    assert (message.content, message.tool_calls[0].function.arguments) == (TEXT, ARGUMENTS)
    chunks = list(client.chat("m", PROMPT, stream=True))
    assert "".join(chunk.message.content for chunk in chunks) == TEXT
    assert (chunks[-1].prompt_eval_count, chunks[-1].eval_count) == (7, 9)
    assert "".join(chunk.response for chunk in client.generate("m", "hi", stream=True)) == TEXT
    fake.script(FAILING)
    with pytest.raises(ollama.ResponseError, match="boom"):
        list(client.chat("m", PROMPT, stream=True))


@streamed_or_not
@pytest.mark.parametrize(
    ("package", "name"),
    [("langchain_openai", "ChatOpenAI"), ("langchain_anthropic", "ChatAnthropic")],
)
def test_langchain(fake, package, name, stream):
    model = getattr(pytest.importorskip(package), name)(
        model="m", api_key="k", base_url=fake.url, max_tokens=9, streaming=stream, stream_usage=True
    )
    tool = {"name": "weather", "description": "", "parameters": {"type": "object"}}
    message = model.bind_tools([tool]).invoke("hi")
    assert (message.text, message.tool_calls[0]["args"]) == (TEXT, ARGUMENTS)
    assert (message.usage_metadata["output_tokens"], fake.requests[0].stream) == (9, stream)
