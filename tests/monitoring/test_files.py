"""The generated files are fresh, and fit what reads them."""

import asyncio
import itertools
import re
import shlex

import pytest
import yaml

from monitoring.__main__ import CHART_FILES, ROOT, generated
from tests.monitoring.dashboards import BOARDS, panels
from tests.monitoring.scenarios import ALERTS, GROUPS
from tests.support.commands import tailgate
from tests.support.events import chat_body

CRDS = ROOT.parent / "shared" / "crds"


def test_the_committed_files_are_fresh():
    files = generated()
    stale = [path for path, text in files.items() if (ROOT / path).read_text() != text]
    assert not stale, "run: python -m monitoring"
    for folder in ("grafana", CHART_FILES / "dashboards"):
        assert {path.relative_to(ROOT) for path in (ROOT / folder).iterdir()} <= files.keys()


def assert_fits(value, schema):
    assert re.search(schema.get("pattern", ""), str(value))
    if isinstance(value, list):
        for item in value:
            assert_fits(item, schema["items"])
    elif "properties" in schema:
        assert set(schema.get("required", ())) <= value.keys() <= schema["properties"].keys()
        for key, item in value.items():
            assert_fits(item, schema["properties"][key])


@pytest.mark.parametrize(
    "crd", ["monitoring.googleapis.com_rules", "monitoring.coreos.com_prometheusrules"]
)
def test_both_kinds_of_rule_object_have_the_fields(crd):
    if not CRDS.exists():
        pytest.skip("needs shared/crds")
    version = yaml.safe_load((CRDS / f"{crd}.yaml").read_text())["spec"]["versions"][0]
    assert_fits({"groups": GROUPS}, version["schema"]["openAPIV3Schema"]["properties"]["spec"])


def test_every_query_names_its_metrics_exactly_as_managed_prometheus_demands():
    queries = [rule["expr"] for group in GROUPS for rule in group["rules"]]
    queries += [target["expr"] for _, panel in panels() for target in panel["targets"]]
    queries += [one["expr"] for board in BOARDS.values() for one in board["annotations"]["list"]]
    assert not [query for query in queries if re.search(r"__name__|(?<!\w){", query)]


async def test_each_runbook_starts_from_a_command_that_works(harness, monkeypatch):
    (engine,) = await harness.simulated(1)
    gateway = await harness.gateway(pool={"replicas": [{"url": engine.url, "name": "REPLICA"}]})
    headers = {"x-tailgate-template": "TEMPLATE", "x-request-id": "one"}
    await gateway.send(chat_body(max_tokens=3), headers=headers)
    await gateway.stored("one")
    monkeypatch.setenv("TAILGATE_CONFIG", str(gateway.config))

    page = (ROOT / "docs" / "alerts.md").read_text()
    commands = dict(re.findall(r"^### (\w+)\n[^#]*?Run\s`([^`]+)`", page, re.M))
    links = [alert["annotations"]["runbook"] for alert in ALERTS.values()]
    assert links == [f"docs/alerts.md#{heading.lower()}" for heading in commands]
    for program, *arguments in {tuple(shlex.split(command)) for command in commands.values()}:
        ran = await asyncio.to_thread(tailgate, *arguments)
        assert (program, ran.code) == ("tailgate", 0), ran.text
        assert re.search(r"\b1 request\b|REPLICA", ran.text), ran.text


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_imports_anywhere(name):
    board = BOARDS[name]
    assert board["uid"] and not board.keys() & {"id", "__inputs"}
    variables = {variable["name"] for variable in board["templating"]["list"]}
    assert variables >= {"datasource", "pool", "model", "replica"}
    used = set(re.findall(r"\$\{?([a-z]\w*)", str(board["panels"])))
    assert used == variables
    assert set(re.findall(r"'uid': '([^']*)'", str(board["panels"]))) == {"${datasource}"}


@pytest.mark.parametrize("name", BOARDS)
def test_the_panels_tile_the_page(name):
    cells = [
        cell
        for place in (panel["gridPos"] for panel in BOARDS[name]["panels"])
        for cell in itertools.product(
            range(place["y"], place["y"] + place["h"]), range(place["x"], place["x"] + place["w"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_starts_with_the_incidents(name):
    first_row = [panel["title"] for panel in BOARDS[name]["panels"] if panel["gridPos"]["y"] == 1]
    assert first_row == ["Open incidents", "Causes and fixes", "Time lost by cause"]


def test_each_panel_has_a_unit_and_says_how_to_read_it():
    for _, panel in panels():
        assert panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert panel["description"].endswith("."), panel["title"]
