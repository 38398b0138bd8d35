"""The judge of the trials on vLLM: a wrong finding, or a harmless fault, must not pass."""

from pathlib import Path

import pytest

from benchmarks.vllm.scoring import Score
from benchmarks.vllm.trials import Trial
from benchmarks.vllm.truth import Outcome, judge

CALM = {"preemptions": 0, "queued": False}
TRUTH = {"causes": ["kv_pressure", "preemption"], "place": {"app": "reports"}}


@pytest.mark.parametrize(
    ("finding", "right"),
    [
        ({"cause": "preemption", "where": {"app": "reports", "replica": "a"}}, True),
        ({"cause": "preemption", "where": {"app": "search"}}, False),
        ({"cause": "preemption", "where": {}}, False),
        ({"cause": "stall", "where": {"app": "reports"}}, False),
        (None, False),
    ],
)
def test_a_finding_needs_a_true_cause_in_the_true_place(finding, right):
    assert Score(Path(), TRUTH, finding).is_right is right


def test_any_system_finding_on_a_healthy_run_is_wrong():
    healthy = {"causes": [], "place": {}}
    assert Score(Path(), healthy, None).is_right
    assert not Score(Path(), healthy, {"cause": "unexplained", "where": {}}).is_right


@pytest.mark.parametrize(("slowdown", "harms"), [(1.1, False), (3, True)])
def test_a_run_is_a_fault_if_clients_were_slowed_and_healthy_if_not(slowdown, harms):
    trial = Trial(2)
    fault = trial.fault
    assert trial.staged == "fleet_slowdown"
    outcomes = []
    for call in trial.calls:
        factor = slowdown if fault.onset_s <= call.at_s < fault.end_s else 1
        first_s, total_s = trial.alone_s(call)
        took = (factor * first_s, factor * total_s)
        outcomes.append(Outcome(call.at_s, call.app, "a", False, True, *took, first_s, total_s))

    assert judge(trial, fault, {}, outcomes, CALM, host_lag_s=0)["counts"] is harms
    assert judge(trial, None, {}, outcomes, CALM, host_lag_s=0)["counts"] is not harms
    assert not judge(trial, fault, {}, outcomes, CALM, host_lag_s=1)["counts"]
