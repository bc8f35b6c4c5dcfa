"""Score the timeout controllers on real and synthetic latencies, and measure their cost.

    python -m tests.benchmarks.adaptive DATA_FOLDER [--plot docs/images/adaptive.png]

The folder holds steady.csv, mixed.csv and overload.csv, as docs/adaptive.md describes.
"""

import argparse
import csv
import gc
import time
import tracemalloc
from pathlib import Path
from statistics import median, quantiles

from llmtrace._core.adaptive import AdaptiveTimeout
from llmtrace._core.rule_of_thumb import RuleOfThumb
from tests.replay import SHAPES, count_cuts, replay, score, slowed, synthetic

FILES = ("steady", "mixed", "overload")
BYTES_PER_TOKEN = 4
UNKNOWN_TOKENS = 250
SLOW_FROM, SLOW_UNTIL = 500, 900


class Fixed:
    overloaded = False

    def limit(self, size):
        return 15.0

    def observe(self, size, seconds, cut=False):
        pass


CONTROLLERS = {"Fixed 15 s": Fixed, "Rule of thumb": RuleOfThumb, "Adaptive": AdaptiveTimeout}


def read_trace(path):
    with path.open(newline="") as file:
        return [
            (int(row["prompt_tokens"] or UNKNOWN_TOKENS) * BYTES_PER_TOKEN, float(row["seconds"]))
            for row in csv.DictReader(file)
            if row["status"] == "ok"
        ]


def accuracy(kind, traces):
    figures = {}
    for name in ("steady", "mixed"):
        result = score(kind(), traces[name])
        figures[f"{name}: healthy calls cut"] = f"{result.healthy_cut:.2%}"
        figures[f"{name}: all calls cut"] = f"{result.all_cut:.1%}"
        figures[f"{name}: patience"] = f"{result.patience:.2f}"
    return figures


def slowdown(kind, traces):
    trace = slowed(traces["steady"], SLOW_FROM, SLOW_UNTIL, 10)
    limits = replay(kind(), trace)
    after = slice(SLOW_FROM, SLOW_FROM + 200)
    moments = (SLOW_FROM - 1, SLOW_UNTIL - 1, SLOW_UNTIL + 25)
    return {
        "tenfold slowdown: cut of the next 200": count_cuts(trace[after], limits[after]),
        "its limit before, during, 25 calls after (s)": ", ".join(
            f"{limits[index]:.1f}" for index in moments
        ),
    }


def overload(kind, traces):
    figures = {}
    for name in FILES:
        controller, flagged = kind(), 0
        for call in traces[name]:
            replay(controller, [call])
            flagged += controller.overloaded
        figures[f"{name}: calls with the overload signal on"] = f"{flagged / len(traces[name]):.0%}"
    limits = replay(kind(), traces["overload"])
    figures["overload: range of the limit (s)"] = f"{min(limits):.1f} to {max(limits):.1f}"
    return figures


def cpu_microseconds(controller, trace):
    started = time.process_time()
    replay(controller, trace)
    return (time.process_time() - started) / len(trace) * 1e6


def cost(kind, traces):
    """The replay loop's own cost is included, and is the whole of the fixed limit's."""
    means = [median(cpu_microseconds(kind(), traces[name] * 5) for _ in range(7)) for name in FILES]
    controller = kind()
    each = [cpu_microseconds(controller, [call]) for call in traces["mixed"] * 10]
    tracemalloc.start()
    controller = kind()
    replay(controller, traces["mixed"] * 50)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "CPU per call: steady, mixed, overload (µs)": ", ".join(f"{mean:.1f}" for mean in means),
        "CPU of the p99.9 call, mixed (µs)": f"{quantiles(each, n=1000)[-1]:.0f}",
        "memory after 65,000 calls (kB)": f"{held / 1000:.0f}",
    }


def shapes(kind, _traces):
    figures = {}
    for name, arguments in SHAPES.items():
        results = [score(kind(), synthetic(**arguments, seed=seed)) for seed in range(100, 105)]
        healthy, every, patience = (
            max(getattr(result, figure) for result in results)
            for figure in ("healthy_cut", "all_cut", "patience")
        )
        figures[name] = f"{healthy:.2%} / {every:.1%} / {patience:.1f}"
    return figures


def print_table(title, measures, traces):
    print(f"| {title} | {' | '.join(CONTROLLERS)} |\n|{' --- |' * (len(CONTROLLERS) + 1)}")
    for measure in measures:
        columns = [measure(kind, traces) for kind in CONTROLLERS.values()]
        for row in columns[0]:
            print(f"| {row} | {' | '.join(str(column[row]) for column in columns)} |")
    print()


def plot(traces, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7), layout="constrained")
    panels = {
        "steady": traces["steady"],
        "steady, ten times slower for 400 calls": slowed(
            traces["steady"], SLOW_FROM, SLOW_UNTIL, 10
        ),
        "mixed, by prompt size": traces["mixed"],
        "overload": traces["overload"],
    }
    for axes, (title, trace) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        by_size = trace is traces["mixed"]
        places = [size for size, _ in trace] if by_size else range(len(trace))
        limits = replay(AdaptiveTimeout(), trace)
        for cut, color, label in ((False, "0.65", "call"), (True, "#d55e00", "call that is cut")):
            dots = [
                (place, seconds)
                for place, (_, seconds), limit in zip(places, trace, limits, strict=True)
                if (seconds > limit) == cut
            ]
            axes.plot(*zip(*dots, strict=True), ".", color=color, markersize=4, label=label)
        style = {"marker": "_", "markersize": 3, "linestyle": ""} if by_size else {"linewidth": 1.3}
        axes.plot(
            places, replay(RuleOfThumb(), trace), color="#e69f00", label="rule of thumb", **style
        )
        axes.plot(places, limits, color="#0072b2", label="adaptive limit", **style)
        axes.set(title=title, ylabel="seconds", yscale="log")
        axes.set(
            xlabel="request bytes" if by_size else "call", xscale="log" if by_size else "linear"
        )
        axes.yaxis.set_major_formatter("{x:g}")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False, markerscale=2)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of latency files")
    parser.add_argument("--plot", type=Path, help="a PNG file to draw into; needs matplotlib")
    arguments = parser.parse_args()
    try:
        traces = {name: read_trace(arguments.data / f"{name}.csv") for name in FILES}
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    print_table("DeepSeek", (accuracy, slowdown, overload, cost), traces)
    print_table("Healthy cut / all cut / patience", (shapes,), traces)
    if arguments.plot:
        plot(traces, arguments.plot)


if __name__ == "__main__":
    main()
