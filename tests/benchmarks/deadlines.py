"""How exactly warnings and deadlines land, and what a retry storm and an open breaker cost.

python -m tests.benchmarks.deadlines
"""

import asyncio
import logging
import statistics
import threading
import time
from contextlib import ExitStack, suppress

import llmtrace
from llmtrace.testing import FakeProvider, Reply, reset
from tests import clients

SECONDS = 0.5
ROUNDS = 10


def milliseconds(values):
    return f"{statistics.median(values) * 1000:.1f} / {max(values) * 1000:.1f}"


def lateness(sdk, provider):
    provider.script(Reply())
    sdk.ask()
    provider.script(Reply(fault="stall", keep_alive=0.02))
    warnings, deadlines = [], []

    def note(budget):
        warnings.append(0.3 * SECONDS - budget.remaining)

    for _ in range(ROUNDS):
        with llmtrace.budget(SECONDS, on_warning=note) as budget, suppress(sdk.timeout):
            sdk.ask()
        deadlines.append(time.monotonic() - budget.deadline)
    return warnings, deadlines


def our_threads():
    return threading.active_count() - 1


async def many_budgets(opened_over, count=10_000, seconds=10):
    """All are open before the first warns, and they warn as closely as they were opened."""
    late, threads, done = [], [], asyncio.Event()

    def note(budget):
        late.append(0.3 * seconds - budget.remaining)
        threads.append(our_threads())

    async def request(delay):
        await asyncio.sleep(delay)
        async with llmtrace.budget(seconds, on_warning=note):
            await done.wait()

    tasks = [asyncio.create_task(request(opened_over * n / count)) for n in range(count)]
    await asyncio.sleep(opened_over + 1)
    waiting = our_threads()
    while len(late) < count:
        await asyncio.sleep(0.05)
    done.set()
    await asyncio.gather(*tasks)
    p99 = statistics.quantiles(late, n=100)[98]
    print(
        f"{count:,} budgets opened over {opened_over} s: {waiting} thread while waiting, "
        f"{max(threads)} at most while warning; "
        f"warned {p99 * 1000:.1f} ms late at p99, {max(late) * 1000:.1f} ms at worst"
    )


def storm(sdk, provider, policy, callers=200):
    async def call_at_once():
        await asyncio.gather(*(sdk.aask() for _ in range(callers)), return_exceptions=True)

    reset()
    provider.script(Reply(status=500, headers_delay=0.5))
    before = provider.request_count
    with llmtrace.policy(policy):
        sdk.run(call_at_once())
    each = (provider.request_count - before) / callers
    print(f"{callers} callers, only 500s, {policy}: {each:.2f} requests a call")


def refusals(sdk):
    """The whole of create(), so the SDK's own work is counted too."""
    times = []
    with llmtrace.policy("agent"):
        for _ in range(1000):
            start = time.perf_counter()
            with suppress(llmtrace.Refused):
                sdk.ask()
            times.append(time.perf_counter() - start)
    print(f"an open breaker, with the SDK's time, median / worst ms: {milliseconds(times)}")


def main():
    # Formatted and written, as a service's would be.
    logging.basicConfig(filename="/dev/null")
    llmtrace.instrument()
    for opened_over in (0, 2):
        asyncio.run(many_budgets(opened_over))
    with FakeProvider() as provider, ExitStack() as stack:
        print("\n| Client | Warning late, median / worst ms | Deadline late |\n| --- | --- | --- |")
        for name in clients.both("openai", "anthropic", "gemini", "ollama", "ChatOpenAI"):
            warnings, deadlines = lateness(clients.connect(stack, name, provider.url), provider)
            print(f"| {name} | {milliseconds(warnings)} | {milliseconds(deadlines)} |")
        print()
        for policy in ("observe", "agent"):
            storm(clients.connect(stack, "openai-async", provider.url), provider, policy)
        refusals(clients.connect(stack, "openai", provider.url))


if __name__ == "__main__":
    main()
