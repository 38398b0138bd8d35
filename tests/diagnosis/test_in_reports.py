"""Findings as `tailgate report` gives them."""

from benchmarks.trials import run_trial
from tailgate.store.records import RecordStore
from tests.support.commands import tailgate


def reporter(folder, cause):
    trial, path = run_trial(cause, 0), str(folder / "t.db")
    RecordStore(path).add(trial.records)

    def report(*flags):
        return tailgate("report", "--json", "--records", path, *flags).json

    return trial, report


def test_a_filter_keeps_the_other_requests_as_peers_and_culprits(tmp_path):
    trial, report = reporter(tmp_path, "prefill_interference")
    victim = next(record.app for record in trial.records if record.app != "archive")
    narrowed = report("--app", victim)
    assert narrowed["requests"] == sum(record.app == victim for record in trial.records)
    top = narrowed["findings"][0]
    assert (top["cause"], top["where"]["app"]) == ("prefill_interference", "archive")


def test_a_few_requests_that_are_to_blame_stay_out_of_an_aggregate_report(tmp_path):
    _, report = reporter(tmp_path, "lockstep")
    assert "3 prompts" in report()["findings"][0]["evidence"]
    top = report("--aggregate-only")["findings"][0]
    assert top["cause"] == "lockstep"
    assert "prompt" not in top["evidence"]
