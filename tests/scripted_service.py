"""The service that `test_dashboards_live.py` watches. Each line of input plays the script once."""

import sys
import time
from contextlib import suppress

ODD_MODEL = 'team/o\'k "v4.1" (a|b)+\\'
# Would be chosen too, if the dot in the name above were not escaped.
LOOKALIKE_MODEL = ODD_MODEL.replace(".", "x")


def main():
    import httpx
    import openai

    import llmtrace
    import llmtrace.auto
    from llmtrace.testing import FakeProvider, Reply

    provider = FakeProvider().start()
    client = openai.OpenAI(base_url=provider.url + "/v1", api_key="unused", max_retries=0)
    buggy = httpx.Client(transport=httpx.MockTransport(lambda request: 1 / 0))
    # An SDK that is built on httpx lets its errors out of a stream as they are.
    leaked = [httpx.TransportError] if issubclass(openai.DefaultHttpxClient, httpx.Client) else []
    quick = {"max_wait": 0.01, "breaker_min_calls": 20}

    def ask(model, *replies, prompt="Hello"):
        provider.script(*replies)
        with suppress(openai.OpenAIError, *leaked):
            options = {"stream": True, "stream_options": {"include_usage": True}}
            messages = [{"role": "user", "content": prompt}]
            list(client.chat.completions.create(model=model, messages=messages, **options))

    @llmtrace.guard_tool(kind="query")
    def search(fails):
        if fails:
            raise LookupError

    def play():
        # 4 calls: 3 ok, with 7 output tokens each, and 1 truncated.
        for prompt in ("Hello", "Hello " * 1000):
            ask("steady", Reply(first_token=0.5, output_tokens=7), prompt=prompt)
        ask("steady", Reply(first_token=0.5, output_tokens=7))
        ask("steady", Reply(first_token=0.5, fault="truncate", after=1))

        # 3 calls that are not failures of the provider's.
        ask(ODD_MODEL, Reply(status=400))
        for _ in range(2):
            ask(LOOKALIKE_MODEL, Reply(status=400))

        # 1 call that fails for no known reason.
        with suppress(ZeroDivisionError):
            body = {"model": "buggy", "messages": [{"role": "user", "content": "Hello"}]}
            buggy.post(provider.url + "/v1/chat/completions", json=body)

        # 5 calls: 4 retried, of which 3 end ok, and 1 idle timeout.
        with llmtrace.policy("agent", first_token_ceiling=2, idle=0.5, **quick):
            ask("flaky", Reply(fault="stall"), Reply("Hi"))
            ask("flaky", Reply(status=429), Reply("Hi"))
            ask("flaky", Reply(status=503), Reply("Hi"))
            ask("flaky", Reply(fault="reset"))
            ask("flaky", Reply(fault="stall", after=1))

        # 10 calls. In the first round they fail and open the breaker; then they are refused.
        with llmtrace.policy("agent", max_attempts=1, breaker_open_for=600):
            for _ in range(10):
                ask("down", Reply(status=500))

        # 2 budgets: one ends in time, and one warns and runs out during its 1 call.
        with llmtrace.budget(60, name="chat"):
            with llmtrace.stage("load history"):
                time.sleep(0.3)
            time.sleep(0.1)
            search(fails=False)
            with suppress(LookupError):
                search(fails=True)
        with llmtrace.budget(0.3, name="chat"):
            ask("stuck", Reply(fault="stall"))

    for _ in sys.stdin:
        play()
        client = client.copy(http_client=openai.DefaultHttpxClient())  # so that it connects anew
        print("played", flush=True)


if __name__ == "__main__":
    main()
