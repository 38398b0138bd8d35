"""Each cause on one simulated fleet. benchmarks/diagnosis.py measures how often they are right."""

import re

import pytest

from benchmarks.trials import CAUSES, WORKLOAD, is_right, run_trial
from tailgate.diagnosis import attribution
from tailgate.diagnosis.tail import explain
from tests.diagnosis.formula import diagnosed


def test_every_cause_is_staged():
    by_formula = {"replicas_down", "gateway_failure", "deferred"}  # in test_faults.py
    assert {*CAUSES, *by_formula} == set(attribution.CAUSES)


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_is_named_with_its_place_in_the_report_and_for_one_request(cause):
    trial = run_trial(cause, 0)
    diagnosis = diagnosed(trial.records, trial.events)
    assert is_right(trial.truth, diagnosis.findings), diagnosis.findings
    top = diagnosis.findings[0]
    assert diagnosis.verdict == top.kind == ("workload" if cause in WORKLOAD else "system")
    assert re.search(r"\d", top.evidence)
    assert not re.search(r"\b(nan|None|inf)\b", f"{top.summary} {top.evidence} {top.fix}")
    assert sum(found.share for found in diagnosis.findings) <= 1 + 1e-9
    table = diagnosis.table
    assert table["slow"].equals(table["cause"].is_not_null())

    slowest = table.filter(cause=cause).sort("total_ms")["record_id"][-1]
    own = explain(slowest, table, trial.events)
    assert (own.verdict, own.findings[0].cause) == (top.kind, cause)
    assert not re.search(r"\b(nan|None|inf)\b", f"{own.headline} {own.findings[0].evidence}")


def test_the_scoring_minds_cause_and_place():
    trial = run_trial("slow_client", 0)
    findings = diagnosed(trial.records).findings
    for truth in ({}, {"stall": {}}, {"slow_client": {"app": "another"}}):
        assert not is_right(truth, findings)
