"""Measure what `import llmtrace.auto` adds to start-up, to the first calls and to the exit."""

import argparse
import json
import subprocess
import sys
import time
from statistics import median, quantiles

from llmtrace.testing import FakeProvider, Reply
from tests.benchmarks.harness import ROOT, environment, markdown, positive
from tests.support import free_port

TARGET_MILLISECONDS = 150
# The monotonic clock is the same in every process, so the first phase starts before the exec.
PROGRAM = """
import sys, time
marks = {}
def mark(phase):
    marks[phase] = time.monotonic(), time.process_time()

if sys.argv[2] == "traced":
    import llmtrace.auto
mark("start-up")
import httpx
client = httpx.Client(base_url=sys.argv[1])
mark("import httpx, make a client")
question = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello"}]}
for phase in "first model call", "second model call":
    client.post("/v1/chat/completions", json=question).raise_for_status()
    mark(phase)
client.get("/orders/7").raise_for_status()
mark("first call that is not to a model")
import json
print(json.dumps(marks))
"""


def run_once(provider_url, mode, variables):
    """Milliseconds for each phase."""
    command = [sys.executable, "-c", PROGRAM, provider_url, mode]
    variables = environment(free_port()) | variables
    wall, cpu = time.monotonic(), 0.0
    output = subprocess.check_output(command, cwd=ROOT, env=variables)
    ended = time.monotonic()
    phases = {}
    for phase, (wall_then, cpu_then) in json.loads(output).items():
        phases[phase] = wall_then - wall
        phases[f"{phase}, CPU"] = cpu_then - cpu
        wall, cpu = wall_then, cpu_then
    phases["exit"] = ended - wall
    return {phase: seconds * 1000 for phase, seconds in phases.items()}


def measure(runs):
    accepted = Reply(body=b"", content_type="application/x-protobuf")
    with FakeProvider() as provider, FakeProvider(accepted) as collector:
        setups = {
            "bare": ("bare", {}),
            "llmtrace": ("traced", {}),
            "llmtrace with OTLP": ("traced", {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}),
        }
        rounds = [
            {name: run_once(provider.url, *setup) for name, setup in setups.items()}
            for _ in range(1 + runs)
        ]
        if collector.request_count < len(rounds):
            raise SystemExit(f"{collector.request_count} exports came from {len(rounds)} runs")
    return rounds[1:]  # The first one wrote the bytecode.


def added(rounds, name, phase):
    return [each[name][phase] - each["bare"][phase] for each in rounds]


def with_quartiles(values):
    if len(values) == 1:
        return f"{values[0]:+.1f}"
    return "{1:+.1f} ({0:.1f} to {2:.1f})".format(*quantiles(values, method="inclusive"))


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.startup", description=__doc__)
    parser.add_argument("--runs", type=positive, default=30, help="of each kind (default: 30)")
    rounds = measure(parser.parse_args().runs)
    traced = list(rounds[0])[1:]
    rows = [
        {"phase": phase, "bare": f"{median(each['bare'][phase] for each in rounds):.1f}"}
        | {name: with_quartiles(added(rounds, name, phase)) for name in traced}
        for phase in rounds[0]["bare"]
    ]
    print(markdown(rows))
    print(f"\nMilliseconds: the median and quartiles of {len(rounds)} paired differences.")
    worst = max(median(added(rounds, name, "start-up")) for name in traced)
    verdict = "met" if worst < TARGET_MILLISECONDS else "missed"
    print(f"The import adds {worst:.0f} ms (target {TARGET_MILLISECONDS}: {verdict}).")


if __name__ == "__main__":
    main()
