"""From batches to figures, and from figures to Markdown."""

from math import hypot
from statistics import mean, median, stdev
from typing import NamedTuple

from tests.benchmarks.harness import markdown
from tests.benchmarks.overhead.contenders import OURS, PEERS, TITLES
from tests.benchmarks.overhead.workloads import WORKLOADS

ENFORCING_TARGET = 1.0
LEGEND = """\
Added CPU in microseconds for each call: the median ratio of a batch to the bare batch of the same
round, less one, times the bare call. ± is two standard errors between sets of processes. "Bare
again" adds nothing, so it shows the noise. A share is of the lightest peer. For a call that is not
to a model, OpenTelemetry's figure is that of its plain httpx instrumentation."""
DETAILS_LEGEND = """\
A median leaves out what happens in few batches, such as a full garbage collection or a background
thread's work. The mean has all of that, and is noisier."""


class Added(NamedTuple):
    median: float
    spread: float | None
    mean: float

    def __str__(self):
        return f"{self.median:,.0f}" + ("" if self.spread is None else f" ± {self.spread:,.0f}")


def bare_call(sets):
    return median(cost for turns in sets for cost in turns.bare)


def added(sets):
    """`sets` has one contender's Turns from each set of processes."""
    scale = bare_call(sets)
    pairs = [list(zip(turns.own, turns.bare, strict=True)) for turns in sets]
    extras = [[(own / bare - 1) * scale for own, bare in of_set] for of_set in pairs]
    # A process keeps its luck with memory layout for life, so its batches are not independent.
    spread = 2 * stdev(map(median, extras)) / len(sets) ** 0.5 if len(sets) > 1 else None
    in_all = sum(sum(turns.own) for turns in sets) / sum(sum(turns.bare) for turns in sets)
    return Added(median(x for of_set in extras for x in of_set), spread, (in_all - 1) * scale)


def share(ours, lightest, target):
    if lightest is None or lightest.median <= (lightest.spread or 0):
        return "n/a"
    ratio = ours.median / lightest.median
    if target is None:
        return f"{ratio:.2f}"
    if ours.spread is None:
        return f"{ratio:.2f} (target {target})"
    doubt = hypot(ours.spread, target * (lightest.spread or 0))
    excess = ours.median - target * lightest.median
    verdict = "too close to tell" if abs(excess) < doubt else "missed" if excess > 0 else "met"
    return f"{ratio:.2f} (target {target}: {verdict})"


def _summary(name, by_contender, contenders):
    workload = WORKLOADS[name]
    figures = {each: added(sets) for each, sets in by_contender.items()}
    row = {"workload": workload.title, "bare call": f"{bare_call(by_contender['control']):,.0f}"}
    row |= {TITLES[each]: figures.get(each, "n/a") for each in contenders}
    if any(each in PEERS for each in contenders):
        peers = [figure for each, figure in figures.items() if each in PEERS]
        lightest = min(peers, key=lambda figure: figure.median, default=None)
        targets = {"llmtrace": workload.target, "enforcing": workload.target and ENFORCING_TARGET}
        for each in OURS:
            if each in figures:
                row[f"share, {OURS[each]}"] = share(figures[each], lightest, targets[each])
    return row


def _details(name, contender, sets):
    figure = added(sets)
    return {
        "workload": name,
        "contender": TITLES[contender],
        "median": figure,
        "mean": f"{figure.mean:,.0f}",
        "spans for each call": f"{mean(turns.spans_per_call for turns in sets):.3g}",
        "remarks": ", ".join(sorted({remark for turns in sets for remark in turns.remarks})),
    }


def report(results, contenders):
    """`results[workload][contender]` is a list of Turns."""
    summary = [_summary(name, found, contenders) for name, found in results.items()]
    details = [
        _details(name, each, sets)
        for name, found in results.items()
        for each, sets in found.items()
    ]
    return "\n\n".join([markdown(summary), LEGEND, markdown(details), DETAILS_LEGEND])
