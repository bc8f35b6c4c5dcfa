"""How much of their time requests use, and where it goes."""

from grafana_foundation_sdk.models import units

from llmtrace._sinks import catalog
from mixin import thresholds
from mixin.panels import Panel, distribution, events, graph, percentiles, query, stat
from mixin.queries import in_range, quantile_in_range, rate, series, share


def rows() -> dict[str, list[Panel]]:
    return {
        "In the time range": _totals(),
        "Share used": _share_used(),
        "Running out": _running_out(),
        "Where the time goes": _time(),
    }


def _totals() -> list[Panel]:
    budgets = in_range(series(catalog.BUDGETS))
    return [
        stat("Budgets", "Budgets that ended.", units.Short, budgets),
        stat(
            "Exceeded",
            "Budgets that ended after their deadline.",
            units.PercentUnit,
            share(in_range(series(catalog.BUDGETS, 'outcome="exceeded"')), budgets),
            red_from=round(1 - thresholds.BUDGET_OBJECTIVE, 6),
        ),
        stat(
            "Warned",
            "Budgets that reached their warning mark, which is 70% by default.",
            units.PercentUnit,
            share(in_range(series(catalog.BUDGET_WARNINGS, 'budget!="call"')), budgets),
            red_from=thresholds.WARNINGS.share,
        ),
        stat(
            "Share used p99",
            "Over all chosen budgets.",
            units.PercentUnit,
            quantile_in_range(0.99, catalog.BUDGET_USED),
        ),
    ]


def _share_used() -> list[Panel]:
    return [
        percentiles(
            "Share of budget used",
            "Above 100%, the request ran past its deadline.",
            catalog.BUDGET_USED,
            "budget",
            unit=units.PercentUnit,
        ),
        distribution(
            "Share used distribution",
            "A band at 100% is requests that were stopped by their deadline.",
            catalog.BUDGET_USED,
            units.PercentUnit,
        ),
    ]


def _running_out() -> list[Panel]:
    return [
        events(
            "Warnings",
            'Budgets that reached their mark. "call" is a slow model call outside any budget.',
            series(catalog.BUDGET_WARNINGS),
            "budget",
        ),
        events(
            "Budgets that did not end ok",
            '"error" is an exception or a 5xx before the deadline.',
            series(catalog.BUDGETS, 'outcome!="ok"'),
            "budget, outcome",
        ),
        events(
            "Model calls stopped by a budget",
            "Cut short, or refused for lack of time. An earlier stage may have spent it.",
            series(catalog.CALLS, 'outcome="budget"'),
            "provider, model",
        ),
    ]


def _time() -> list[Panel]:
    return [
        graph(
            "Time by stage",
            "Seconds spent in each stage per second, so the highest line is where most time goes."
            " Stages can nest and overlap.",
            units.Seconds,
            query(rate(catalog.STAGE, "_sum", "kind, stage"), "{{kind}} {{stage}}"),
            query(rate(catalog.UNACCOUNTED, "_sum", "budget"), "unaccounted in {{budget}}"),
        ),
        percentiles(
            "Stage duration",
            "One run of a stage. A model's stage includes its retries.",
            catalog.STAGE,
            "kind, stage",
        ),
        percentiles(
            "Unaccounted time",
            "Time in a budget and in no stage: your own code. Wrap it in llmtrace.stage().",
            catalog.UNACCOUNTED,
            "budget",
        ),
    ]
