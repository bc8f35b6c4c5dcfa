"""The status page, as one HTML file that needs nothing else."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from llmtrace._core.sizes import SIZE_CLASSES
from llmtrace._serve import figures, suspects
from llmtrace._serve.snapshot import Snapshot
from llmtrace._sinks import catalog
from llmtrace._version import __version__

RECENT_MINUTES = 15
MAX_IN_FLIGHT_ROWS = 50


def _percent(part: float, whole: float) -> str:
    return f"{min(max(part / whole, 0), 1) * 100:.2f}%" if whole > 0 else "0%"


def _ago(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update(
    duration=figures.duration,
    of=_percent,
    ago=_ago,
    number="{:,}".format,
    utc=lambda unix_time: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time)),
    phases=suspects.phases,
)
_environment.tests["failure"] = figures.is_failure


def render(snapshot: Snapshot) -> str:
    requests = sorted(snapshot.status.requests, key=lambda request: -request.unix_time)
    flagged = [request for request in requests if request.flags]
    since = snapshot.unix_time - RECENT_MINUTES * 60
    recent = [request for request in flagged if request.unix_time + request.seconds >= since]
    models = figures.models(snapshot)
    outcomes = sum((model.outcomes for model in models), Counter[str]())
    html = _environment.get_template("status.html").render(
        snapshot=snapshot,
        version=__version__,
        calls=outcomes.total(),
        failed=sum(count for outcome, count in outcomes.items() if figures.is_failure(outcome)),
        models=models,
        phase_names=list(figures.PHASES),
        recent=recent,
        recent_minutes=RECENT_MINUTES,
        suspects=suspects.suspects(recent),
        in_flight=sorted(snapshot.status.in_flight, key=lambda call: -call.age),
        max_in_flight=MAX_IN_FLIGHT_ROWS,
        flagged=flagged,
        ordinary=[request for request in requests if not request.flags],
        breakers=_breakers(snapshot),
        limits=_limits(snapshot),
        steps=_steps(snapshot),
        budgets=_budgets(snapshot),
    )
    # A name may hold a lone surrogate, which no file or socket would take.
    return html.encode(errors="replace").decode()


def _breakers(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Open ones first."""
    names = {value: name for name, value in catalog.BREAKER_STATE_VALUES.items()}
    changes = figures.tally(snapshot, catalog.BREAKER_TRANSITIONS, ("breaker", "enforced"), "to")
    states = sorted(snapshot.of(catalog.BREAKER_STATE), key=lambda found: -found[1].cells[0])
    return [
        {**labels, "state": names[int(series.cells[0])], "opened": changes[series.labels]["open"]}
        for labels, series in states
    ]


def _limits(snapshot: Snapshot) -> list[dict[str, Any]]:
    by = catalog.LIMIT_CUTS.label_names
    cuts = {series.labels: int(series.cells[0]) for _, series in snapshot.of(catalog.LIMIT_CUTS)}
    overloaded = {s.labels for _, s in snapshot.of(catalog.LIMIT_OVERLOADED) if s.cells[0]}
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for labels, series in snapshot.of(catalog.LIMIT):
        key = tuple(labels[name] for name in by)
        new = {**labels, "cuts": cuts.get(key, 0), "overloaded": key in overloaded}
        row = rows.setdefault(
            (*key, labels["effort"]), new | {"sizes": dict.fromkeys(SIZE_CLASSES)}
        )
        row["sizes"][labels["size"]] = series.cells[0]
    return list(rows.values())


def _steps(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Tools and stages, those that took the most time first."""
    outcomes = figures.tally(snapshot, catalog.TOOL_CALLS, ("tool",), "outcome")
    timings = figures.timings(snapshot, catalog.STAGE, ("stage", "kind"))
    return [
        {
            "name": name,
            "kind": kind,
            "timing": timing,
            "outcomes": outcomes[name,],
        }
        for (name, kind), timing in sorted(timings.items(), key=lambda item: -item[1].total)
        if kind != "model"
    ]


def _budgets(snapshot: Snapshot) -> list[dict[str, Any]]:
    outcomes = figures.tally(snapshot, catalog.BUDGETS, ("budget",), "outcome")
    warnings = figures.tally(snapshot, catalog.BUDGET_WARNINGS, ("budget",), "budget")
    used = figures.timings(snapshot, catalog.BUDGET_USED, ("budget",))
    unaccounted = figures.timings(snapshot, catalog.UNACCOUNTED, ("budget",))
    return [
        {
            "name": key[0],
            "outcomes": outcomes[key],
            "warnings": warnings[key].total(),
            "used": used.get(key),
            "unaccounted": unaccounted.get(key),
        }
        for key in sorted({*outcomes, *warnings})
    ]
