"""Trials recorded on real vLLM, and the properties that a diagnosis of any records must have."""

import json
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.vllm.scoring import Score
from tailgate.diagnosis.tail import attribute, diagnose, explain
from tailgate.frame import SCHEMA
from tailgate.watch.incidents import ENDED_AT
from tests.diagnosis.formula import system_causes

RECORDED = Path(__file__).parents[1] / "recorded"
NAMES = sorted(path.stem for path in RECORDED.glob("*.json"))
WORKLOAD = ("long_output", "reasoning", "long_prompt")


@cache
def recorded(name):
    frame = pl.read_parquet(RECORDED / f"{name}.parquet").sort("started_at")
    frame = pl.concat((pl.DataFrame(schema=SCHEMA), frame), how="diagonal")
    return frame, json.loads((RECORDED / f"{name}.json").read_text()), diagnose(frame)


# A bypass shows as requests with no record, so it can't be told once records are dropped.
@pytest.fixture(params=[name for name in NAMES if name != "bypassed_replica"])
def trial(request):
    return recorded(request.param)


@pytest.mark.parametrize("name", NAMES)
def test_the_cause_its_place_and_its_onset_are_right(name):
    _, truth, diagnosis = recorded(name)
    top = diagnosis.findings[0].to_json() if diagnosis.verdict == "system" else None
    score = Score(RECORDED, truth, top)
    assert score.is_right, top
    assert top is None or score.onset_error_s <= 10


def test_requests_that_are_still_running_are_no_bypass():
    frame, truth, _ = recorded("replica_overload")
    now = datetime.fromisoformat(truth["onset"]) + timedelta(seconds=34)
    top = diagnose(frame.filter(ENDED_AT.le(now))).findings[0]
    assert top.cause == "replica_overload" and "no record here" not in top.summary
    assert "no record here" in recorded("bypassed_replica")[2].findings[0].summary


def test_the_claimed_times_add_up_and_all_views_agree(trial):
    frame, _, diagnosis = trial
    assert attribute(frame).equals(diagnosis.table)
    for record in diagnosis.table.top_k(2, by="lost_ms").iter_rows(named=True):
        own = explain(record["record_id"], frame)
        assert min(own.claims_ms.values()) > 0
        assert sum(own.claims_ms.values()) == pytest.approx(record["lost_ms"])
        assert own.healthy_ms + record["lost_ms"] == pytest.approx(record["total_ms"])
        assert not record["harm"] or own.findings[0].cause == record["cause"]


def test_renaming_changes_nothing(trial):
    frame, _, diagnosis = trial
    keys = ("replica", "app", "template", "user", "model", "pool")
    renamed = frame.with_columns(
        *(pl.col(key).str.reverse().replace("enon", "none") for key in keys),
        pl.col("failed_attempts").str.replace_many(
            {name: name[::-1] for name in frame["replica"].drop_nulls().unique()}
        ),
    )
    other = diagnose(renamed)
    assert other.table["cause"].equals(diagnosis.table["cause"])
    assert [(f.cause, f.began, f.lost_s) for f in other.findings] == [
        (f.cause, f.began, f.lost_s) for f in diagnosis.findings
    ]


@pytest.mark.parametrize("kept", [0.8, 0.5])
def test_dropping_records_adds_no_cause_but_unexplained(trial, kept):
    frame, _, diagnosis = trial
    some = frame.filter(np.random.default_rng(0).random(len(frame)) < kept)
    assert set(system_causes(diagnose(some))) <= {*system_causes(diagnosis), "unexplained"}


@pytest.mark.parametrize("key", ["app", "replica", "started_at"])
def test_a_filter_never_turns_harm_into_workload(trial, key):
    frame, _, diagnosis = trial
    struck = diagnosis.table.filter(cause=diagnosis.findings[0].cause)
    worst = struck[key][len(struck) // 2]
    only = pl.col(key) >= worst if key == "started_at" else pl.col(key).eq_missing(worst)
    narrowed = diagnose(frame, only=only)
    assert narrowed.table.equals(diagnosis.table.filter(only))
    assert not narrowed.table.filter(pl.col("harm") > 0, pl.col("cause").is_in(WORKLOAD)).height
    assert narrowed.verdict == diagnosis.verdict
