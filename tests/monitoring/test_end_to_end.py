"""What Alertmanager and the dashboards show of one incident."""

import math
import re
from statistics import mean

import pytest
import uvloop

from tests.monitoring.incident import TOKENS, run
from tests.monitoring.scenarios import GROUPS

pytestmark = [pytest.mark.real, pytest.mark.timeout(300), pytest.mark.xdist_group("incident")]

# Stock vLLM gives no cached count per request, and the cost depends on it.
NOT_ON_STOCK_VLLM = {"TTFT, median", "Tokens read and written", "Money", "Cost by template"}


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    return uvloop.run(run(tmp_path_factory.mktemp("incident")))


def served(incident, **fields):
    wanted = fields | {"outcome": "ok"}
    return [r for r in incident.records if all(getattr(r, k) == v for k, v in wanted.items())]


def value(rows, **labels):
    (row,) = (row for row in rows if labels.items() <= row["metric"].items())
    return float(row["value"][1])


def hit_rate(records):
    return sum(r.cached_tokens for r in records) / sum(r.input_tokens for r in records)


@pytest.mark.parametrize(("pool", "template"), [("flagged", "support-bot"), ("stock", "mailer")])
def test_the_alert_reaches_alertmanager_with_the_template_and_the_reason(incident, pool, template):
    assert incident.alerts_before == []
    wanted = {"alertname": "TailgateTemplateCacheDrop", "pool": pool}
    (alert,) = (a for a in incident.alerts if wanted.items() <= a["labels"].items())
    assert alert["labels"].items() >= {"template": template, "severity": "ticket"}.items()
    assert f"template {template} in pool {pool}" in alert["annotations"]["summary"]
    assert alert["annotations"]["reason"] == "prefix_changed"
    assert float(alert["annotations"]["usual"].rstrip("%")) > 90
    assert alert["annotations"]["command"].endswith(f"--template '{template}'")


def test_the_pool_of_stock_vllm_alerts_from_its_counters(incident):
    assert {record.cached_tokens for record in served(incident, pool="stock")} == {None}
    reasons = {
        alert["labels"]["pool"]: alert["annotations"]["reason"]
        for alert in incident.alerts
        if alert["labels"]["alertname"] == "TailgatePoolCacheDrop"
    }
    assert reasons == {"flagged": "prefix_changed", "stock": "prefix_changed"}


def test_every_rule_runs_and_reads_metrics_that_exist(incident):
    assert incident.rule_errors == []
    text = " ".join(rule["expr"] for group in GROUPS for rule in group["rules"])
    read = set(re.findall(r"\b(?:tailgate[_:]|gen_ai_)[\w:]+", text))
    assert read - incident.metric_names == {"tailgate_spool_backlog_records"}  # needs PostgreSQL


@pytest.mark.parametrize("choice", ["all", "one", "stock"])
def test_every_query_returns_numbers(incident, choice):
    drawn = {key: rows for key, rows in incident.drawn.items() if key[0] == choice}
    empty = {title for (_, _, title, *_), rows in drawn.items() if not rows}
    assert empty == (NOT_ON_STOCK_VLLM if choice == "stock" else set())
    for key, rows in drawn.items():
        for row in rows:
            assert set(re.findall(r"{{(\w+)}}", key[-1])) <= row["metric"].keys(), key
            points = row.get("values") or [row["value"]]
            assert all(math.isfinite(float(number)) for _, number in points), key


def test_the_variables_offer_what_exists_and_narrow_the_panels(incident):
    assert incident.options == {
        "pool": ["flagged", "stock"],
        "model": ["m"],
        "replica": ["quick", "slow"],
        "template": ["search", "support-bot"],
    }
    shown = {
        pair
        for key, rows in incident.drawn.items()
        for row in rows
        for pair in row["metric"].items()
        if key[0] == "one" and pair[0] in incident.options
    }
    assert {name for _, name in shown} == {"flagged", "m", "slow", "support-bot"}


def test_latency_panels_lead_to_records(incident):
    known = {record.record_id for record in incident.records}
    assert incident.exemplars
    for key, found in incident.exemplars.items():
        labels = [exemplar["labels"] for series in found for exemplar in series["exemplars"]]
        assert labels, key
        assert all(one["record_id"] in known and one["trace_id"] for one in labels), key


def test_the_slow_replica_comes_first(incident):
    rows = incident.drawn[
        "all", "which-replica", "TPOT against peers", "bargauge", "{{replica}} {{model}}"
    ]
    slow, quick = (
        mean(r.tpot_ms or 0 for r in served(incident, replica=n)) for n in ("slow", "quick")
    )
    assert rows[0]["metric"]["replica"] == "slow"
    assert value(rows, replica="slow") == pytest.approx(slow / quick, rel=0.4)


def test_gateways_add_up_and_engines_count_once(incident):
    def of_replica(title, name):
        return value(
            incident.whole["which-replica", title, "timeseries", "{{replica}}"], replica=name
        )

    for name in ("slow", "stock-1"):
        per_second = len(served(incident, replica=name)) / incident.seconds
        assert of_replica("Requests", name) == pytest.approx(per_second, rel=0.25)
        assert of_replica("Tokens generated", name) == pytest.approx(per_second * TOKENS, rel=0.25)
        assert of_replica("GPU use", name) == 0.85


def test_hit_rates_money_and_burn_are_those_of_the_records(incident):
    def stat(board, title, legend, **labels):
        return value(incident.drawn["all", board, title, "stat", legend], **labels)

    by_template = incident.whole[
        "cache", "Hit rate by template", "timeseries", "{{template}} ({{pool}})"
    ]
    for name in ("support-bot", "search"):
        expected = hit_rate(served(incident, template=name))
        assert value(by_template, template=name) == pytest.approx(expected, abs=0.05)
    # The mailer changed when the support bot did, but has no cached counts.
    stamped = hit_rate(served(incident, template="support-bot"))
    assert stat("cache", "Hit rate", "{{pool}}", pool="stock") == pytest.approx(stamped, abs=0.1)
    assert value(by_template, template="mailer") == pytest.approx(stamped, abs=0.1)

    spent = sum(record.cost or 0 for record in incident.records)
    assert stat("cache", "Money", "spent") == pytest.approx(spent, rel=0.25)
    missed = mean(not record.transient.slo_met for record in incident.records)
    burn = stat("workload-or-system", "SLO burn rate", "{{class}}")
    assert burn == pytest.approx(missed / 0.1, rel=0.25)
