"""What the dashboards share: the first row with the incidents, variables, links and layout."""

import json
from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

from monitoring.dashboards.panels import GRAPH_HEIGHT, SOURCE, Panel, lines, listing, number
from monitoring.dashboards.queries import STEP, gauge, rate
from monitoring.promql import INCIDENT_INFO, LAST_LOOK, once, total

_GRID_WIDTH = 24
_INCIDENT_WIDTHS = (3, 13, 8)
_ANNOTATION_STEP = "1m"  # the longest scrape interval that the rules allow
_COLUMNS = ("since", "cause", "model", "summary", "fix", "link")
# An incident of the whole fleet has no replica, and concerns whichever is chosen.
_CHOSEN = '{model=~"$model|", replica=~"$replica|"}'

Variable = dashboard.QueryVariable | dashboard.CustomVariable


def label_variable(name: str, series: str) -> dashboard.QueryVariable:
    query = f"label_values({series}, {name})"
    return (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(SOURCE)
        .query(query)
        .definition(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def _open_incidents(by: str, over: str = STEP) -> str:
    return once(f"last_over_time({INCIDENT_INFO}{_CHOSEN}[{over}])", by)


def _incident_panels() -> list[Panel]:
    is_watching = f"max({gauge(LAST_LOOK)}) > 0"
    lost = total("cause", rate("tailgate_lost_seconds_total"))
    return [
        number(
            "Open incidents",
            "Faults that `tailgate watch` has found, and that still go on. Pool doesn't apply.",
            "short",
            {"": f"count({_open_incidents('incident')}) or 0 * ({is_watching})"},
            amber_from=1,
            if_empty="Needs tailgate watch",
        ).height(GRAPH_HEIGHT),
        listing(
            "Causes and fixes",
            "Each link leads to the evidence, and to the requests that were harmed.",
            _open_incidents(", ".join(_COLUMNS)),
            _COLUMNS,
            link="link",
        ),
        lines(
            "Time lost by cause",
            "The time that requests lose to incidents in each second. It is counted when `watch` "
            "finds it, so an incident starts with a peak. Pool and replica don't apply.",
            "s",
            {"{{cause}}": f"{lost} > 0"},
            stacked=True,
            if_empty="None",
        ),
    ]


def _incident_annotations() -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name("Incidents")
        .datasource(SOURCE)
        .enable(True)
        .icon_color("red")
        .expr(_open_incidents("incident, cause, model, replica, summary", over="$__interval"))
        .step(_ANNOTATION_STEP)
        .title_format("{{cause}}")
        .text_format("{{summary}}")
        .tag_keys("model,replica")
    )


def board(
    uid: str,
    title: str,
    description: str,
    sections: Mapping[str, Sequence[Sequence[Panel]]],
    more_variables: Sequence[Variable] = (),
) -> str:
    """A dashboard's JSON. A section is a list of rows, whose panels share the width equally."""
    others = dashboard.DashboardLink("tailgate").type(DashboardLinkType.DASHBOARDS)
    whole = (
        dashboard.Dashboard(f"tailgate: {title}")
        .uid(f"tailgate-{uid}")
        .description(description)
        .tags(["tailgate"])
        .time("now-3h", "now")
        .refresh("1m")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["tailgate"]).include_vars(True).keep_time(True))
        .annotation(_incident_annotations())
    )
    for variable in (
        dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"),
        label_variable("pool", "tailgate_queued_requests"),
        label_variable("model", 'tailgate_requests_total{pool=~"$pool"}'),
        label_variable("replica", 'tailgate_replica_healthy{pool=~"$pool"}'),
        *more_variables,
    ):
        whole.with_variable(variable)
    whole.with_row(dashboard.Row("Is there an incident?"))
    for panel, width in zip(_incident_panels(), _INCIDENT_WIDTHS, strict=True):
        whole.with_panel(panel.span(width))
    for heading, rows in sections.items():
        whole.with_row(dashboard.Row(heading))
        for row in rows:
            for panel in row:
                whole.with_panel(panel.span(_GRID_WIDTH // len(row)))
    built = json.loads(JSONEncoder().encode(whole.build()))
    # The SDK's defaults hide the links and the switch for the annotations in a menu.
    del built["links"][0]["placement"], built["annotations"]["list"][0]["placement"]
    for place, placed in enumerate(built["panels"], 1):
        placed["id"] = place
    return json.dumps(built, indent=1, sort_keys=True) + "\n"
