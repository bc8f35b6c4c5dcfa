"""Lays the panels out as dashboards, with their variables, and writes them as JSON."""

import json
from itertools import count
from typing import Any

from grafana_foundation_sdk.builders import dashboard as board
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models

from llmtrace._sinks import catalog
from mixin import budgets, overview, resilience
from mixin.panels import DATASOURCE, Panel
from mixin.promql import select
from mixin.queries import MODEL_VARIABLES, VARIABLES, chosen

GRID_WIDTH = 24


def files() -> dict[str, str]:
    dashboards = {
        "overview": _dashboard("overview", overview.rows(), MODEL_VARIABLES),
        "resilience": _dashboard("resilience", resilience.rows(), MODEL_VARIABLES),
        "budgets": _dashboard("budgets", budgets.rows(), VARIABLES),
    }
    return {
        f"dashboards/{name}.json": json.dumps(dashboard, sort_keys=True, indent=2) + "\n"
        for name, dashboard in dashboards.items()
    }


def _dashboard(name: str, rows: dict[str, list[Panel]], labels: tuple[str, ...]) -> Any:
    siblings = board.DashboardLink("llmtrace").type(models.DashboardLinkType.DASHBOARDS)
    builder = (
        board.Dashboard(f"llmtrace / {name.title()}")
        .uid(f"llmtrace-{name}")
        .tags(["llmtrace"])
        .readonly()
        .time("now-1h", "now")
        .refresh("1m")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(siblings.tags(["llmtrace"]).include_vars(True).keep_time(True))
        .with_variable(
            board.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
    )
    for label in ("job", *labels):
        builder.with_variable(_variable(label))
    ids = count(1)
    for title, panels in rows.items():
        builder.with_row(board.Row(title).id(next(ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(ids)).span(GRID_WIDTH // len(panels)))

    dashboard = json.loads(JSONEncoder().encode(builder.build()))
    for variable in dashboard["templating"]["list"]:
        # The SDK gives every variable these keys, which only an interval variable may have.
        for key in ("auto", "auto_count", "auto_min"):
            del variable[key]
    for panel in dashboard["panels"]:
        _name_ignored_variables(panel, labels)
    return dashboard


def _variable(label: str) -> board.QueryVariable:
    source = {
        "job": catalog.INFO.name,
        "provider": select(catalog.CALLS.name, chosen("job")),
        "model": select(catalog.CALLS.name, chosen("job"), chosen("provider")),
        "policy": select(catalog.CALLS.name, chosen("job")),
        "budget": select(catalog.BUDGETS.name, chosen("job")),
    }[label]
    return (
        board.QueryVariable(label)
        .label(label.title())
        .datasource(DATASOURCE)
        .query(f"label_values({source}, {label})")
        .regex("/^[^`]*$/")  # a backtick would end the string that the value is put in
        .allow_custom_value(False)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(text="All", value="$__all"))
    )


def _name_ignored_variables(panel: dict[str, Any], labels: tuple[str, ...]) -> None:
    """Say so where a metric lacks a label, or a filtered view would mislead."""
    expressions = " ".join(target["expr"] for target in panel.get("targets", ()))
    ignored = [label for label in labels if chosen(label) not in expressions]
    if expressions and ignored:
        panel["description"] += f" Not filtered by {', '.join(ignored)}."
