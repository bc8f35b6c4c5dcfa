"""The real SDKs' requests are recognised, and they read the sample replies as llmtrace does."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from llmtrace._wire import open_reader, recognise
from tests.wire_samples import APIS, MESSAGES, read

WORDS = ["The", " capital", ' is "Paris"', " é🙂"]
LONG = [{"role": "user", "content": 'Say "hi". ' * 9000}]


def openai_client(url):
    return pytest.importorskip("openai").OpenAI(base_url=url, api_key="k")


def chat(url):
    stream = openai_client(url).chat.completions.create(
        model="m", messages=LONG, stream=True, max_completion_tokens=7, reasoning_effort="low"
    )
    return [choice.delta.content or "" for chunk in stream for choice in chunk.choices]


def responses(url):
    stream = openai_client(url).responses.create(
        model="m", input=LONG, stream=True, max_output_tokens=7, reasoning={"effort": "low"}
    )
    return [event.delta for event in stream if event.type == "response.output_text.delta"]


def claude(client):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    stream = client.messages.create(
        model="m", messages=LONG, stream=True, max_tokens=7, thinking=thinking
    )
    return [event.delta.text for event in stream if event.type == "content_block_delta"]


def anthropic(url):
    return claude(pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="k"))


def bedrock(url):
    pytest.importorskip("botocore")
    sdk = pytest.importorskip("anthropic")
    return claude(sdk.AnthropicBedrock(base_url=url, api_key="k", aws_region="us-east-1"))


def vertex(url):
    sdk = pytest.importorskip("anthropic")
    return claude(sdk.AnthropicVertex(base_url=url, access_token="k", region="r", project_id="p"))


def google_client(url):
    genai = pytest.importorskip("google.genai")
    return genai.Client(api_key="k", vertexai=False, http_options={"base_url": url})


def gemini(url):
    config = {"max_output_tokens": 7, "thinking_config": {"thinking_level": "low"}}
    with google_client(url) as client:
        stream = client.models.generate_content_stream(model="m", contents="Hi", config=config)
        return [chunk.text or "" for chunk in stream]


def interactions(url):
    config = {"max_output_tokens": 7, "thinking_level": "low"}
    with google_client(url) as client:
        stream = client.interactions.create(
            model="m", input="Hi", stream=True, generation_config=config
        )
        return [event.delta.text for event in stream if event.event_type == "step.delta"]


def ollama(url):
    client = pytest.importorskip("ollama").Client(url)
    stream = client.chat("m", MESSAGES, stream=True, think="low", options={"num_predict": 7})
    return [line.message.content for line in stream]


@pytest.mark.parametrize(
    ("call", "name", "provider"),
    [
        (chat, "chat", "openai"),
        (responses, "responses", "openai"),
        (anthropic, "anthropic", "anthropic"),
        (bedrock, "bedrock", "aws.bedrock"),
        (vertex, "anthropic", "gcp.vertex_ai"),
        (gemini, "gemini", "gcp.gemini"),
        (interactions, "interactions", "gcp.gemini"),
        (ollama, "ollama chat", "ollama"),
    ],
)
def test_llmtrace_and_the_sdk_agree(call, name, provider):
    api, requests = APIS[name], []
    reply = b"".join(api.stream(WORDS))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            requests.append(recognise("127.0.0.1", self.path.partition("?")[0], body))
            self.send_response(200)
            self.send_header("content-type", api.stream_type)
            self.end_headers()
            self.wfile.write(reply)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            text = "".join(call(f"http://127.0.0.1:{server.server_port}"))
        finally:
            server.shutdown()

    [request] = requests
    assert (request.provider, request.model, request.stream) == (provider, "m", True)
    assert (request.max_tokens, request.effort) == (7, "low")
    assert read(open_reader(request, 200, api.stream_type, ""), [reply])["text"] == text
    assert text == "".join(WORDS)
