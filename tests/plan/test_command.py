"""`tailgate plan`, and its page in the UI."""

import json
from datetime import UTC, timedelta

import numpy as np
import pytest
from msgspec.structs import replace

from tailgate.config import ConfigError, Settings
from tailgate.plan import period
from tailgate.plan.planner import make_plan
from tailgate.report.contents import as_builtin
from tailgate.report.plan import Question
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.views.plan import answers, headline, print_plan
from tests.support.commands import tailgate
from tests.support.planning import recorded, stored
from tests.support.ui import visiting


def test_a_plan_answers_with_its_error_its_range_and_its_doubts(tmp_path, capsys):
    question = Question.parse({"traffic": ["2.5"], "slo": ["total=2s,target=90%"]})
    plan = make_plan(RecordStore(stored(tmp_path, recorded())), Selection(), question, Settings())
    (model,) = json.loads(json.dumps(as_builtin(plan), allow_nan=False))["models"]

    truth = np.quantile([record.total_ms for record in recorded(3, 2.5)], 0.95)
    assert model["low"]["total_ms"]["p95"] < truth < model["high"]["total_ms"]["p95"]
    assert set(model["ttft_ms"]) == {"requests", "p50", "p95", "p99"}
    assert abs(model["as_it_was"]["error"]["total_ms"]["p50"]) < 0.1
    assert model["beyond_seen"] and not model["holds_slo"]
    assert 1 < model["knee"]["traffic"] < 2.5

    def holds(replicas):
        return np.mean([record.total_ms <= 2000 for record in recorded(replicas, 2.5)]) >= 0.9

    needed = model["replicas_for_slo"]
    assert holds(needed["at_worst"]) and not holds(needed["replicas"] - 1)

    print_plan(plan, UTC)
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith("With 2.5 times the traffic, the P95 of TTFT would be")
    assert "The plan lies past it" in text and "more load than the records show" in text


def test_an_app_less_and_fewer_slots_from_a_bare_log(tmp_path):
    bare = dict.fromkeys(("replica", "prefix", "replica_labels", "engine_running", "mode"))
    fleet = {"first": 60, "prefix_caching": False}
    store = stored(tmp_path, (replace(r, template=None, **bare) for r in recorded(1, 0.4, **fleet)))
    flags = ("--without", "search", "--set", "max-num-seqs=1", "--html", tmp_path / "plan.html")
    (model,) = tailgate("plan", "--records", store, "--json", *flags).json["models"]
    truth = recorded(1, 0.4, "search", slots=1, **fleet)
    assert model["requests"] == model["as_it_was"]["recorded"]["requests"] == len(truth)
    assert model["overloaded"]
    median = np.median([record.ttft_ms for record in truth])
    assert model["ttft_ms"]["p50"] == pytest.approx(median, rel=0.2)
    notes = " ".join(model["notes"])
    assert "--had-replicas" in notes and "kv_cache_tokens" in notes
    assert (tmp_path / "plan.html").read_text().count('class="chart"') == 2


def test_a_balancer_that_avoids_load_is_told_from_a_round_robin(tmp_path):
    records = (replace(record, mode=None) for record in recorded(3, 2, first=60))
    plan = make_plan(RecordStore(stored(tmp_path, records)), Selection(), Question(), Settings())
    facts = {fact.name: fact.value for fact in plan.models[0].as_it_was.facts}
    assert facts["routing.policy"] == "least_load"


def planned(tmp_path, records, **given):
    question = Question.parse({name: [text] for name, text in given.items()})
    store = RecordStore(stored(tmp_path, records))
    return question, make_plan(store, Selection(), question, Settings()).models[0]


def test_a_replay_that_is_too_fast_does_not_make_more_traffic_a_gain(tmp_path):
    records = [
        r if at % 8 else replace(r, total_ms=r.total_ms + 9000, client_blocked_ms=9000)
        for at, r in enumerate(recorded(2, 0.5, first=40))
    ]
    question, model = planned(tmp_path, records, traffic="1.2")
    was = model.as_it_was
    assert was.replayed.total_ms.p95 < was.recorded.total_ms.p95 / 2
    assert was.recorded.total_ms.p95 <= model.total_ms.p95 <= model.high.total_ms.p95
    assert model.high.total_ms.p95 <= model.high.total_ms.p99
    assert model.rough and "only a rough guide" in headline(question, model)


def test_unstreamed_calls_with_a_pause_and_failures(tmp_path):
    unstreamed = dict.fromkeys(("ttft_ms", "upstream_ttft_ms", "tpot_ms", "decode_ms", "chunks"))
    records = [
        replace(r, stream=False, started_at=r.started_at + timedelta(days=at > 20), **unstreamed)
        for at, r in enumerate(recorded(2, 0.5, first=40))
    ]
    records[:4] = [replace(r, outcome="upstream_error") for r in records[:4]]
    question, model = planned(tmp_path, records, slo="ttft=1s")
    assert model.holds_slo is None and model.replicas_for_slo is None
    assert "No recorded request can be judged" in dict(answers(question, model))["SLO"]
    unpaused = records[-1].started_at - records[0].started_at - timedelta(days=1)
    assert model.requests_per_s == pytest.approx(40 / unpaused.total_seconds(), rel=0.1)
    assert "10% of the recorded requests failed" in " ".join(model.notes)


def test_a_plan_that_takes_too_long_is_given_up(tmp_path):
    store = RecordStore(stored(tmp_path, recorded(2, first=32)))
    with pytest.raises(ConfigError, match="takes too long"):
        make_plan(store, Selection(), Question(), Settings(), longest_s=0)


@pytest.mark.parametrize(
    ("flags", "changes", "said"),
    [
        ("--replicas 0", {}, "--replicas: '0' is not a whole number from 1 to 256"),
        ("--traffic nan", {}, "--traffic: 'nan' is not a factor"),
        ("--set gpus=2", {}, "is not NAME=VALUE with one of max_num_seqs"),
        ("--set routing.policy=best", {}, "--set: routing.policy: 'best' is none of prefix"),
        ("--slo ttft=0s", {}, "--slo: ttft: a limit must be above zero"),
        ("--slo target=100%", {}, "--slo: target: '100%' is not a share"),
        ("--without serch", {}, "of the app 'serch'; try 'search'"),
        ("--without chat --without search", {}, "qwen has 0 requests left"),
        ("--model other", {}, "no record that matches the filters"),
        ("", {"is_provider": True}, "a provider serves it"),
        ("", {"operation": "embeddings"}, "it makes embeddings"),
        ("", {"output_tokens": None}, "lack input_tokens, output_tokens or total_ms"),
        ("", {"outcome": "upstream_error"}, "0 requests succeeded, and it takes 30"),
    ],
)
def test_what_cannot_be_planned_says_why(tmp_path, flags, changes, said):
    store = stored(tmp_path, (replace(record, **changes) for record in recorded()[:35]))
    ran = tailgate("plan", "--records", store, *flags.split())
    assert ran.code == 2 and said in ran.err


def test_a_long_period_is_cut_to_its_busiest_hours(tmp_path, monkeypatch):
    monkeypatch.setattr(period, "MOST_RECORDS", 100)
    hours = [0] * 20 + [1] * 30 + [2] * 60 + [3] * 15 + [4] * 25
    records = [
        replace(record, started_at=record.started_at + timedelta(hours=hour))
        for record, hour in zip(recorded(), hours, strict=True)
    ]
    frame = period.read_period(RecordStore(stored(tmp_path, records)), Selection(), notes := [])
    assert frame["record_id"].to_list() == [record.record_id for record in records[20:110]]
    assert "its busiest time" in notes[0]


def test_an_adapter_is_planned_with_the_load_of_its_neighbours(tmp_path):
    records = [replace(r, model="lora" if r.app == "search" else "qwen") for r in recorded()]
    store = RecordStore(stored(tmp_path, records))
    frame = period.read_period(store, Selection(model="lora"), [])
    (served,) = period.models_in(frame, "lora", [])
    assert (served.model, served.frame.height) == ("lora", len(records))


async def test_the_page_plans_only_when_asked_and_keeps_the_form_after_a_mistake(tmp_path):
    records = [replace(record, model="<b>qwen") for record in recorded(2, first=32)]
    async with visiting(stored(tmp_path, records)) as http:
        empty, wrong, asked = [
            (await http.get(f"/plan{query}")).text for query in ("", "?traffic=<i>", "?replicas=1")
        ]
    assert 'name="replicas"' in empty and "<h1>" not in empty
    assert 'value="&lt;i&gt;"' in wrong and "is not a factor" in wrong
    assert "With 1 replica instead of 2" in asked and "the knee" in asked
    assert "<b>" not in asked and "<i>" not in wrong
