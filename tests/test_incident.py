"""The incident benchmark still runs, and its scenario is the one that the docs describe."""

from collections import Counter

import pytest

from tests.benchmarks.incident import report
from tests.benchmarks.incident.lag import percentile
from tests.benchmarks.incident.replay import replay
from tests.benchmarks.incident.scenario import Scenario


@pytest.mark.parametrize(
    ("step", "p50", "p99", "faults"),
    [
        ("plan", 2, 6, {"stall": 0.02, "drop": 0.01, "429": 0.01, "503": 0.01, None: 0.95}),
        ("search", 0.5, 3, {"hang": 0.03, None: 0.97}),
    ],
)
def test_latencies_and_faults(step, p50, p99, faults):
    draws = [Scenario().luck(task, step, 1) for task in range(20_000)]
    seconds, counts = [each for each, _ in draws], Counter(fault for _, fault in draws)
    assert [percentile(seconds, 50), percentile(seconds, 99)] == pytest.approx([p50, p99], rel=0.05)
    shares = {fault: count / len(draws) for fault, count in counts.items()}
    assert shares == pytest.approx(faults, abs=0.003)


@pytest.mark.timeout(400)
def test_a_dropped_stream_in_each_setup():
    pytest.importorskip("fastapi")
    pytest.importorskip("langchain_openai")
    scenario = Scenario(seed=1686, tasks=2)
    assert scenario.luck(task=1, step="plan", attempt=1)[1] == "drop"

    cells = replay(scenario)

    assert {setup: [each.kind for each in cell.outcomes] for setup, cell in cells.items()} == {
        "a": ["complete", "error"],
        "b": ["complete", "degraded"],
        "c": ["complete", "complete"],
    }
    assert "| 1 | b | 0.0% | 50.0% | 50.0% |" in report.everything({1: cells})
