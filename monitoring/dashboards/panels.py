"""The few kinds of panel that the dashboards are made of. Each takes its queries by legend."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    heatmap,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.builders.dashboard import FieldColor, ThresholdsConfig
from grafana_foundation_sdk.models import common as look
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
)
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode, HeatmapColorScale
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from monitoring.dashboards.queries import rate
from monitoring.promql import total

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
SHARE = "percentunit"
Panel = timeseries.Panel | stat.Panel | bargauge.Panel | heatmap.Panel | table.Panel
Queries = Mapping[str, str]

GRAPH_HEIGHT, NUMBER_HEIGHT = 8, 4  # in cells of Grafana's grid
MOST_BARS = 10
MOST_HEATMAP_COLUMNS = 120

_REFERENCE_LINES = "/^(fleet|before): .*/"
_DASHED = [
    DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
    DynamicConfigValue("custom.lineWidth", 2),
]


def _targets(queries: Queries) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().datasource(SOURCE).ref_id(letter).legend_format(name).expr(expr)
        for letter, (name, expr) in zip(ascii_uppercase, queries.items(), strict=False)
    ]


def _described(panel: Any, title: str, how_to_read: str, unit: str) -> Any:
    panel.title(title).description(how_to_read).unit(unit)
    return panel.datasource(SOURCE).height(GRAPH_HEIGHT)


def _colours(amber_from: float | None) -> ThresholdsConfig:
    steps = [Threshold(None, "blue")]
    if amber_from is not None:
        steps = [Threshold(None, "green"), Threshold(amber_from, "orange")]
    return ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps)


def _latest() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def lines(
    title: str,
    how_to_read: str,
    unit: str,
    queries: Queries,
    *,
    stacked: bool = False,
    exemplars: bool = False,
    if_empty: str = "No data",
) -> Panel:
    targets = [target.range().exemplar(exemplars) for target in _targets(queries)]
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(look.LegendDisplayMode.LIST)
        .placement(look.LegendPlacement.BOTTOM)
    )
    tooltip = (
        common.VizTooltipOptions()
        .mode(look.TooltipDisplayMode.MULTI)
        .sort(look.SortOrder.DESCENDING)
    )
    panel: timeseries.Panel = _described(timeseries.Panel(), title, how_to_read, unit)
    panel.targets(list(targets)).legend(legend).tooltip(tooltip).no_value(if_empty).axis_soft_min(0)
    panel.color_scheme(FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
    if stacked:
        panel.stacking(common.StackingConfig().mode(look.StackingMode.NORMAL)).fill_opacity(60)
    return panel.override_by_regexp(_REFERENCE_LINES, _DASHED)


def number(
    title: str,
    how_to_read: str,
    unit: str,
    queries: Queries,
    *,
    amber_from: float | None = None,
    if_empty: str = "No data",
) -> Panel:
    panel: stat.Panel = _described(stat.Panel(), title, how_to_read, unit)
    panel.targets([target.instant() for target in _targets(queries)]).no_value(if_empty)
    if any(queries):
        panel.text_mode(look.BigValueTextMode.VALUE_AND_NAME)
    panel.graph_mode(look.BigValueGraphMode.NONE).thresholds(_colours(amber_from))
    return panel.reduce_options(_latest()).height(NUMBER_HEIGHT)


def ranking(
    title: str,
    how_to_read: str,
    unit: str,
    legend: str,
    expr: str,
    *,
    amber_from: float | None = None,
    if_empty: str = "No data",
) -> Panel:
    (target,) = _targets({legend: f"sort_desc(topk({MOST_BARS}, {expr}))"})
    panel: bargauge.Panel = _described(bargauge.Panel(), title, how_to_read, unit)
    panel.with_target(target.instant()).reduce_options(_latest()).no_value(if_empty).min(0)
    panel.orientation(look.VizOrientation.HORIZONTAL).display_mode(look.BarGaugeDisplayMode.BASIC)
    # Without a display name, Grafana leaves a lone bar unnamed.
    name = legend.replace("{{", "${__field.labels.").replace("}}", "}")
    return panel.display_name(name).thresholds(_colours(amber_from))


def listing(title: str, how_to_read: str, expr: str, columns: Sequence[str], link: str) -> Panel:
    """A row for each series and a column for each label. The label `link` holds the row's URL."""
    (target,) = _targets({"": expr})
    panel: table.Panel = _described(table.Panel(), title, how_to_read, "string")
    panel.with_target(target.instant().format(PromQueryFormat.TABLE)).no_value("None")
    layout = {
        "indexByName": {name: place for place, name in enumerate(columns)},
        "excludeByName": {"Time": True, "Value": True},
    }
    panel.with_transformation(DataTransformerConfig("organize", options=layout))
    opens = [{"title": "Open", "url": "${__value.raw}", "targetBlank": True}]
    return panel.override_by_name(link, [DynamicConfigValue("links", opens)])


def spread(title: str, how_to_read: str, histogram: str) -> Panel:
    (target,) = _targets({"{{le}}": total("le", rate(f"{histogram}_bucket"))})
    panel: heatmap.Panel = _described(heatmap.Panel(), title, how_to_read, "short")
    panel.with_target(target.range().format(PromQueryFormat.HEATMAP).exemplar(True))
    colours = (
        heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").steps(64)
    )
    colours.scale(HeatmapColorScale.EXPONENTIAL).exponent(0.5).fill("dark-orange")
    panel.calculate(False).y_axis(heatmap.YAxisConfig().unit("s")).color(colours)
    return panel.max_data_points(MOST_HEATMAP_COLUMNS)
