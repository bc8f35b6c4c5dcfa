"""The few kinds of panel that the dashboards are made of."""

from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, heatmap, prometheus, statetimeline, timeseries
from grafana_foundation_sdk.builders import dashboard as board
from grafana_foundation_sdk.builders import stat as stats
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from llmtrace._sinks.store import Family
from mixin import queries

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

# Counts are differences between points, so a step must be at least one scrape long.
SHORTEST_STEP = "1m"

P = TypeVar("P", stats.Panel, timeseries.Panel, heatmap.Panel, statetimeline.Panel)
Panel = stats.Panel | timeseries.Panel | heatmap.Panel | statetimeline.Panel


def query(expression: str, legend: str = "__auto") -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).legend_format(legend).range()


def legend_for(by: str) -> str:
    return " ".join(f"{{{{{label}}}}}" for label in by.split(", "))


def _panel(panel: P, title: str, description: str, *targets: prometheus.Dataquery) -> P:
    for position, target in enumerate(targets):
        panel.with_target(target.ref_id(chr(ord("A") + position)).datasource(DATASOURCE))
    return panel.title(title).description(description).datasource(DATASOURCE).height(8)


def stat(
    title: str, description: str, unit: str, expression: str, red_from: float | None = None
) -> stats.Panel:
    steps = [models.Threshold(color="text")]
    if red_from is not None:
        steps.append(models.Threshold(value=red_from, color="red"))
    return (
        _panel(stats.Panel(), title, description, query(expression).instant())
        .height(4)
        .unit(unit)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(board.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def graph(
    title: str, description: str, unit: str, *targets: prometheus.Dataquery
) -> timeseries.Panel:
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    return (
        _panel(timeseries.Panel(), title, description, *targets)
        .interval(SHORTEST_STEP)
        .unit(unit)
        .min(0)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
    )


def stacked(
    title: str, description: str, unit: str, *targets: prometheus.Dataquery
) -> timeseries.Panel:
    return (
        graph(title, description, unit, *targets)
        .draw_style(options.GraphDrawStyle.BARS)
        .fill_opacity(80)
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    )


def events(title: str, description: str, counter: str, by: str) -> timeseries.Panel:
    target = query(queries.per_minute(counter, by), legend_for(by))
    return stacked(title, f"{description} Per minute.", units.Short, target)


def percentiles(
    title: str,
    description: str,
    histogram: Family[Any],
    by: str = "provider, model",
    *matchers: str,
    unit: str = units.Seconds,
) -> timeseries.Panel:
    p50 = query(queries.quantile(0.5, histogram, by, *matchers), f"p50 {legend_for(by)}")
    p99 = query(queries.quantile(0.99, histogram, by, *matchers), f"p99 {legend_for(by)}")
    return graph(title, f"{description} A dot leads to a trace.", unit, p50, p99.exemplar(True))


def distribution(title: str, description: str, histogram: Family[Any], unit: str) -> heatmap.Panel:
    target = query(queries.rate(histogram, "_bucket", "le"), "{{le}}")
    colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges")
    return (
        _panel(heatmap.Panel(), title, description, target.format(PromQueryFormat.HEATMAP))
        .interval(SHORTEST_STEP)
        .calculate(False)
        .color(colors.fill("dark-orange").exponent(0.5).steps(64))
        .y_axis(heatmap.YAxisConfig().unit(unit))
    )


def timeline(
    title: str, description: str, gauge: Family[Any], by: str, states: dict[int, tuple[str, str]]
) -> statetimeline.Panel:
    """`states` gives a name and a colour for each value of the gauge."""
    names = {
        str(value): models.ValueMappingResult(text=text, color=color)
        for value, (text, color) in states.items()
    }
    in_shadow = f"label_replace({queries.highest(gauge, f'{by}, enforced')}, "
    in_shadow += '"mode", "(shadow)", "enforced", "false")'
    target = query(in_shadow, legend_for(f"{by}, mode"))
    return (
        _panel(statetimeline.Panel(), title, description, target)
        .interval(SHORTEST_STEP)
        .mappings([models.ValueMap(options=names)])
        # Under the default scheme, thresholds would replace the mapped names.
        .color_scheme(board.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("gray"))
        .legend(common.VizLegendOptions().show_legend(True))
    )
