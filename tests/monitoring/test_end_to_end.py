"""What Alertmanager and the dashboards show of one run on real parts."""

import math
import re
from statistics import mean

import pytest
import uvloop

from tests.monitoring.dashboards import BOARDS
from tests.monitoring.live_run import PUBLIC_URL, TOKENS, play
from tests.monitoring.scenarios import GROUPS

pytestmark = [pytest.mark.real, pytest.mark.timeout(300), pytest.mark.xdist_group("incident")]

# Stock vLLM gives no cached count per request, and the cost depends on it.
NOT_ON_STOCK_VLLM = {"TTFT, median", "Tokens read and written", "Money", "Cost by template"}
# The incident is on the other pool's model.
ONLY_IN_AN_INCIDENT = {"Causes and fixes", "Time lost by cause"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return uvloop.run(play(tmp_path_factory.mktemp("incident")))


def served(run, **fields):
    wanted = fields | {"outcome": "ok"}
    return [r for r in run.records if all(getattr(r, k) == v for k, v in wanted.items())]


def value(rows, **labels):
    (row,) = (row for row in rows if labels.items() <= row["metric"].items())
    return float(row["value"][1])


def hit_rate(records):
    return sum(r.cached_tokens for r in records) / sum(r.input_tokens for r in records)


def test_one_notification_holds_the_cause_the_place_the_fix_the_gain_and_a_link(run):
    (incident,), (alert,) = run.incidents, run.notified
    said = alert["annotations"]
    place = {"cause": "slow_replica", "model": "m", "replica": "slow", "severity": "page"}
    assert alert["status"] == "firing" and place.items() <= alert["labels"].items()
    assert not alert["labels"].keys() & {"instance", "pod", "summary", "fix", "link"}
    assert said["summary"].startswith("slow_replica since 20")
    assert incident.alert["summary"] in said["summary"] and "times as long" in said["summary"]
    assert "routing.exclude: [slow]" in said["fix"]
    assert re.fullmatch(r"Without the fault, P9\d falls from .+ to about .+\.", said["gain"])
    assert said["link"] == f"{PUBLIC_URL}/incidents/{incident.incident_id}"
    assert all(said[part] in said["description"] for part in ("fix", "gain", "link"))


@pytest.mark.parametrize("board", BOARDS)
def test_a_dashboard_counts_lists_and_marks_the_incident(run, board):
    (incident,) = run.incidents
    for choice, count in (("all", 1), ("one", 1), ("stock", 0)):
        assert value(run.drawn[choice, board, "Open incidents", "stat", ""]) == count
        marks = [row["metric"]["summary"] for row in run.marked[choice, board]]
        assert marks == [incident.alert["summary"]] * count
    (row,) = run.drawn["all", board, "Causes and fixes", "table", ""]
    assert row["metric"]["fix"] == incident.alert["fix"]
    lost = run.whole[board, "Time lost by cause", "timeseries", "{{cause}}"]
    assert value(lost, cause="slow_replica") > 0 and len(lost) == 1


@pytest.mark.parametrize(("pool", "template"), [("flagged", "support-bot"), ("stock", "mailer")])
def test_the_alert_reaches_alertmanager_with_the_template_and_the_reason(run, pool, template):
    assert run.alerts_before == []
    wanted = {"alertname": "TailgateTemplateCacheDrop", "pool": pool}
    (alert,) = (a for a in run.alerts if wanted.items() <= a["labels"].items())
    assert alert["labels"].items() >= {"template": template, "severity": "ticket"}.items()
    assert f"template {template} in pool {pool}" in alert["annotations"]["summary"]
    assert alert["annotations"]["reason"] == "prefix_changed"
    assert float(alert["annotations"]["usual"].rstrip("%")) > 90
    assert alert["annotations"]["command"].endswith(f"--template '{template}'")


def test_the_pool_of_stock_vllm_alerts_from_its_counters(run):
    assert {record.cached_tokens for record in served(run, pool="stock")} == {None}
    reasons = {
        alert["labels"]["pool"]: alert["annotations"]["reason"]
        for alert in run.alerts
        if alert["labels"]["alertname"] == "TailgatePoolCacheDrop"
    }
    assert reasons == {"flagged": "prefix_changed", "stock": "prefix_changed"}


def test_every_rule_runs_and_reads_metrics_that_exist(run):
    assert run.rule_errors == []
    text = " ".join(rule["expr"] for group in GROUPS for rule in group["rules"])
    read = set(re.findall(r"\b(?:tailgate[_:]|gen_ai_)[\w:]+", text))
    assert read - run.metric_names == {"tailgate_spool_backlog_records"}  # needs PostgreSQL


@pytest.mark.parametrize("choice", ["all", "one", "stock"])
def test_every_query_returns_numbers(run, choice):
    drawn = {key: rows for key, rows in run.drawn.items() if key[0] == choice}
    empty = {title for (_, _, title, *_), rows in drawn.items() if not rows}
    assert empty == (NOT_ON_STOCK_VLLM | ONLY_IN_AN_INCIDENT if choice == "stock" else set())
    for key, rows in drawn.items():
        for row in rows:
            assert set(re.findall(r"{{(\w+)}}", key[-1])) <= row["metric"].keys(), key
            points = row.get("values") or [row["value"]]
            assert all(math.isfinite(float(number)) for _, number in points), key


def test_the_variables_offer_what_exists_and_narrow_the_panels(run):
    assert run.options == {
        "pool": ["flagged", "stock"],
        "model": ["m"],
        "replica": ["quick", "slow"],
        "template": ["search", "support-bot"],
    }
    shown = {
        pair
        for key, rows in run.drawn.items()
        for row in rows
        for pair in row["metric"].items()
        if key[0] == "one" and pair[0] in run.options
    }
    assert {name for _, name in shown} == {"flagged", "m", "slow", "support-bot"}


def test_latency_panels_lead_to_records(run):
    known = {record.record_id for record in run.records}
    assert run.exemplars
    for key, found in run.exemplars.items():
        labels = [exemplar["labels"] for series in found for exemplar in series["exemplars"]]
        assert labels, key
        assert all(one["record_id"] in known and one["trace_id"] for one in labels), key


def test_the_slow_replica_comes_first(run):
    rows = run.drawn[
        "all", "which-replica", "TPOT against peers", "bargauge", "{{replica}} {{model}}"
    ]
    slow, quick = (mean(r.tpot_ms or 0 for r in served(run, replica=n)) for n in ("slow", "quick"))
    assert rows[0]["metric"]["replica"] == "slow"
    assert value(rows, replica="slow") == pytest.approx(slow / quick, rel=0.4)


def test_gateways_add_up_and_engines_count_once(run):
    def of_replica(title, name):
        return value(run.whole["which-replica", title, "timeseries", "{{replica}}"], replica=name)

    for name in ("slow", "stock-1"):
        per_second = len(served(run, replica=name)) / run.seconds
        assert of_replica("Requests", name) == pytest.approx(per_second, rel=0.25)
        assert of_replica("Tokens generated", name) == pytest.approx(per_second * TOKENS, rel=0.25)
        assert of_replica("GPU use", name) == 0.85


def test_hit_rates_money_and_burn_are_those_of_the_records(run):
    def stat(board, title, legend, **labels):
        return value(run.drawn["all", board, title, "stat", legend], **labels)

    by_template = run.whole[
        "cache", "Hit rate by template", "timeseries", "{{template}} ({{pool}})"
    ]
    for name in ("support-bot", "search"):
        expected = hit_rate(served(run, template=name))
        assert value(by_template, template=name) == pytest.approx(expected, abs=0.05)
    # The mailer changed when the support bot did, but has no cached counts.
    stamped = hit_rate(served(run, template="support-bot"))
    assert stat("cache", "Hit rate", "{{pool}}", pool="stock") == pytest.approx(stamped, abs=0.1)
    assert value(by_template, template="mailer") == pytest.approx(stamped, abs=0.1)

    spent = sum(record.cost or 0 for record in run.records)
    assert stat("cache", "Money", "spent") == pytest.approx(spent, rel=0.25)
    missed = mean(not record.transient.slo_met for record in run.records)
    burn = stat("workload-or-system", "SLO burn rate", "{{class}}")
    assert burn == pytest.approx(missed / 0.1, rel=0.25)
