"""One contender's calls in this process, for a profiler."""

import cProfile
import pstats
import time
from contextlib import closing, nullcontext

from tests.benchmarks.harness import environment, markdown, replace_environment
from tests.benchmarks.overhead.contenders import CONTENT_OFF
from tests.benchmarks.overhead.runner import Runner
from tests.support import free_port

LINES = 40


def profile(contender, workload, provider_url, seconds, stats_path):
    """Loop for a sampling profiler, or under cProfile if there is a path for its statistics."""
    replace_environment(environment(free_port()) | CONTENT_OFF)
    with closing(Runner(contender, workload, provider_url)) as runner:
        runner.run(workload.batch * workload.warm_up)
        with cProfile.Profile() if stats_path else nullcontext() as profiler:
            calls = _loop(runner, workload.batch, seconds)
    if profiler:
        profiler.dump_stats(stats_path)
        _print_dearest(profiler, calls)


def _print_dearest(profiler, calls):
    rows = [
        {
            "function": f"{path.rpartition('/site-packages/')[2]}:{line} {function}",
            "runs for each call": f"{runs / calls:.1f}",
            "own µs": round(own / calls * 1e6),
            "µs with callees": round(whole / calls * 1e6),
        }
        for (path, line, function), (_, runs, own, whole, _) in pstats.Stats(profiler).stats.items()
        if any(part in path for part in ("/llmtrace/_", "/opentelemetry/", "/openinference/"))
    ]
    if rows:
        print(markdown(sorted(rows, key=lambda row: -row["own µs"])[:LINES]))


def _loop(runner, batch, seconds):
    costs = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        costs.append(runner.run(batch))
    print(f"{len(costs) * batch} calls, {sum(costs) / len(costs):,.0f} µs of CPU each\n")
    return len(costs) * batch
