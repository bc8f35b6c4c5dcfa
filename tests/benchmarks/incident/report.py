"""The results as Markdown tables. `results` maps each load to its set-ups' cells."""

from collections import Counter


def table(*rows):
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def figures(results):
    head = "Load", "Set-up", "504s", "Complete", "Degraded", "Errors", "Wrong", "p50 (s)", "p99 (s)"
    rows = [
        [
            f"{load:g}",
            setup,
            *(
                f"{cell.share(kind):.1%}"
                for kind in ("504", "complete", "degraded", "error", "wrong")
            ),
            *(f"{cell.seconds(percent):.1f}" for percent in (50, 99)),
            f"{cell.requests / len(cell.outcomes):.2f}",
        ]
        for load, cells in results.items()
        for setup, cell in cells.items()
    ]
    return table([*head, "Requests a task"], *rows)


def targets(b, c):
    """Each target for c: whether it is met, and the figures."""
    return {
        "504s, at most 0.1%": (c.share("504") <= 0.001, f"{c.count('504')}"),
        "Not complete, at most half of b": (
            2 * c.incomplete <= b.incomplete,
            f"{c.incomplete} against {b.incomplete}",
        ),
        "p99, below b": (
            c.seconds(99) < b.seconds(99),
            f"{c.seconds(99):.1f} s against {b.seconds(99):.1f} s",
        ),
        "Requests, at most 10% above b": (
            c.requests <= 1.1 * b.requests,
            f"{c.requests / b.requests - 1:+.1%}",
        ),
    }


def verdicts(results):
    columns = [targets(cells["b"], cells["c"]) for cells in results.values()]
    rows = [
        [
            name,
            *(text if met else f"**missed**: {text}" for met, text in (c[name] for c in columns)),
        ]
        for name in columns[0]
    ]
    return table(["Target for c", *(f"Load {load:g}" for load in results)], *rows)


def diagnostics(results):
    rows = [
        [
            f"{load:g}",
            setup,
            f"{cell.lag * 1000:.0f}",
            f"{cell.cores:.2f}",
            f"{cell.seconds(100):.1f}",
            str(dict(Counter(outcome.detail for outcome in cell.outcomes if outcome.detail))),
        ]
        for load, cells in results.items()
        for setup, cell in cells.items()
    ]
    return table(["Load", "Set-up", "p99 lag (ms)", "Cores", "Slowest (s)", "Failures"], *rows)


def everything(results):
    return "\n\n".join(part(results) for part in (figures, verdicts, diagnostics))
