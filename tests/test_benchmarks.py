"""The benchmarks still run, and their arithmetic is right. No timing is asserted."""

import subprocess
import sys

import pytest

from tests.benchmarks.harness import ROOT
from tests.benchmarks.overhead.measure import Turns
from tests.benchmarks.overhead.report import Added, added, share

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


def run(benchmark, arguments):
    command = [sys.executable, "-m", f"tests.benchmarks.{benchmark}", *arguments.split()]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def tables(output):
    """Each Markdown table, as a list of dicts."""
    found = []
    for block in output.split("\n\n"):
        if block.startswith("|"):
            headings, _, *rows = (line[2:-2].split(" | ") for line in block.splitlines())
            found.append([dict(zip(headings, row, strict=True)) for row in rows])
    return found


def soak_module():
    for package in "anthropic", "langchain_openai":
        pytest.importorskip(package)
    from tests.benchmarks import soak

    return soak


def test_overhead_counts_the_spans_of_each_contender():
    done = run("overhead", "--workloads http --sets 1 --rounds 1")
    assert done.returncode == 0, done.stderr
    [summary], details = tables(done.stdout)
    assert summary["OpenLLMetry"] == "n/a"
    spans = {row["contender"]: float(row["spans for each call"]) for row in details}
    assert spans.pop("llmtrace enforcing") >= 1
    assert spans == {"bare again": 0, "OpenTelemetry GenAI": 1, "llmtrace": 1}


def test_profile_names_llmtraces_functions(tmp_path):
    pytest.importorskip("openai")
    stats = tmp_path / "stream.prof"
    done = run(
        "overhead", f"--workloads stream --contenders llmtrace --seconds 1 --profile {stats}"
    )
    assert done.returncode == 0, done.stderr
    assert any("llmtrace/_wire/" in row["function"] for row in tables(done.stdout)[0])
    assert stats.stat().st_size


def test_added_cost_ignores_drift_and_an_outlier():
    drifting = Turns([1100, 2200, 4400, 9000, 2200], [1000, 2000, 4000, 2000, 2000], 1, [])
    dearer = Turns([2240] * 3, [2000] * 3, 1, [])
    assert added([drifting]).median == pytest.approx(200)
    assert added([drifting]).mean > 1000
    assert added([drifting, dearer]).spread == pytest.approx(40)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (200, "0.33 (target 0.5: met)"),
        (312, "0.52 (target 0.5: too close to tell)"),
        (420, "0.70 (target 0.5: missed)"),
    ],
)
def test_a_verdict_needs_more_than_the_noise(ours, expected):
    assert share(Added(ours, 20, ours), Added(600, 20, 600), 0.5) == expected


def test_startup_reports_each_phase():
    done = run("startup", "--runs 1")
    assert done.returncode == 0, done.stderr
    [rows] = tables(done.stdout)
    assert {"start-up", "first model call", "exit"} <= {row["phase"] for row in rows}


def test_a_short_soak_ends_every_call():
    soak_module()
    # One sample cannot show growth, and so few calls are all warm-up.
    done = run("soak", "--calls 150 --samples 1")
    assert done.returncode == 0, done.stdout + done.stderr
    [[sample]] = tables(done.stdout)
    assert sample["calls"] == "150"
    assert "abandoned" in done.stdout


def test_the_soak_tells_a_leak_from_warm_up():
    soak = soak_module()
    flat = dict.fromkeys([*soak.ALLOWED_GROWTH, *soak.MUST_BE_ZERO], 0)
    warming = [flat | {"sockets": 10 * min(step, 7)} for step in range(20)]
    leaking = [flat | {"sockets": step} for step in range(20)]
    assert list(soak.faults_in(warming)) == []
    assert list(soak.faults_in(leaking)) == ["sockets grew by 8, and 4 is allowed"]
    assert list(soak.faults_in([flat | {"open spans": 1}])) == [
        "open spans reached 1 between calls"
    ]
