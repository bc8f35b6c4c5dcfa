"""What the overhead, start-up and soak benchmarks share. They run on Linux."""

import argparse
import multiprocessing
import os
import re
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from llmtrace.testing import FakeProvider

ROOT = Path(__file__).parents[2]
_INHERITED = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "TMPDIR")
_WANTED_LINE = re.compile(rb"llmtrace_\w+\b(?<!_bucket)(?<!_sum)(?<!_created)")


def environment(metrics_port):
    """Without the caller's keys, proxies and exporters, so that nothing leaves loopback."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "PYTHONHASHSEED": "0",
        "LLMTRACE_LISTEN": f"127.0.0.1:{metrics_port}",
        # Anthropic's SDK would add a span of its own as soon as there is a tracer provider.
        "ANTHROPIC_OPEN_TELEMETRY": "false",
    }


def replace_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


@contextmanager
def provider_process(respond):
    """The URL of a FakeProvider on the first core. It forks, so call it before any thread."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        def respond_and_forget(request):
            provider.requests.clear()  # Prompts of 10 MB would add up.
            return respond(request)

        ours.close()
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        with FakeProvider() as provider:
            provider.respond = respond_and_forget
            theirs.send(provider.url)
            theirs.poll(None)

    process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        ours.close()
        process.join()


def scrape(port):
    """llmtrace's samples from /metrics, with each histogram as its count alone."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        text = b"".join(filter(_WANTED_LINE.match, response)).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(samples, name, **labels):
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"llmtrace_{name}" and labels.items() <= sample.labels.items()
    )


def markdown(rows):
    """A table from dicts, whose keys are the headings."""
    headings = list(rows[0])
    lines = [headings, ["---"] * len(headings), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def positive(text):
    """An argparse type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
