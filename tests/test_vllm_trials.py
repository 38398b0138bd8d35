"""The judge of the trials on vLLM: a wrong finding, or a harmless fault, must not pass."""

from pathlib import Path

import pytest

from benchmarks.vllm import incidents
from benchmarks.vllm.scoring import Score, place_known_to, print_scores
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


def test_spans_are_asked_for_the_server_but_not_for_the_rank_or_the_app():
    place = {"replica": "a:1/0", "app": "search"}
    assert place_known_to("gateway", place) == place
    assert place_known_to("spans", place) == {"replica": "a:1"}


@pytest.mark.parametrize(
    ("cause", "replica", "opened_s", "closed_s", "met"),
    [
        ("stall", "a", 160, 280, [True, True, True]),
        ("stall", "a", 161, 280, [False, True, True]),
        ("stall", "a", 110, 281, [True, False, True]),
        ("stall", "a", 110, 150, [True, False, True]),
        ("stall", "a", 110, None, [True, False, True]),
        ("stall", "a", 99, 200, [False, False, False]),
        ("stall", "b", 110, 200, [False, False, False]),
        ("retry", "a", 110, 200, [False, False, False]),
    ],
)
def test_an_incident_must_be_right_and_open_and_close_in_time(
    cause, replica, opened_s, closed_s, met
):
    fault = {"causes": ["stall"], "place": {"replica": "a"}, "onset_s": 100, "end_s": 160}
    seen = incidents.Sighting({"cause": cause, "replica": replica, "app": ""}, opened_s, closed_s)
    _, targets = incidents.judge("gateway", [fault], [seen])
    assert [judged["met"] for judged in targets] == met


@pytest.mark.parametrize(("cause", "met"), [("stall", True), ("retry", False)])
def test_a_notification_must_hold_the_cause(cause, met):
    fault = {"causes": ["stall"], "place": {}, "onset_s": 100, "end_s": 160}
    page = incidents.Sighting({"cause": cause, "summary": ""}, 170)
    assert incidents.judge_pages([fault], [page])[1]["met"] is met


def test_only_spans_are_excused_from_faults_outside_the_engine():
    onset = "2026-01-01T00:00:00+00:00"
    scores = [
        Score(Path(), {"staged": kind, "causes": [kind], "place": {}, "seed": 0, "onset": onset}, f)
        for kind, f in (("stall", {"cause": "stall", "where": {}}), ("retry", None))
    ]
    assert print_scores(scores, "gateway")[0]["value"] == "1 of 2"
    assert print_scores(scores, "spans")[0]["value"] == "1 of 1"


def test_the_faults_of_a_shift_follow_each_other_with_healthy_time_between():
    shift = incidents.Shift(0, incidents.FAULTS)
    assert [fault.causes[0] for fault in shift.faults] == list(incidents.FAULTS)
    onsets = [fault.onset_s for fault in shift.faults[1:]] + [shift.duration_s]
    for fault, next_onset_s in zip(shift.faults, onsets, strict=True):
        assert next_onset_s - fault.end_s > incidents.CLOSES_WITHIN_S
