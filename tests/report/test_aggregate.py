"""An aggregate-only report says the same as a full one, and keeps what a vendor asks for."""

from datetime import UTC

import pytest
from msgspec.structs import replace

from benchmarks.trials import run_trial
from tailgate.report.build import load_report
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tests.report.command import as_json, flowed, run
from tests.report.stores import story, write_store


@pytest.mark.parametrize(
    ("version", "shown"),
    [
        ("0.32.0", "0.32.0"),
        ("0.32.1rc1.dev7+sekret.g12ab", "0.32.1rc1.dev7+build#1"),
        ("b7410-sekret", "b7410+build#1"),
        ("sekret-0.32.0", "engine_version#1"),
        ("10.8.0.12", "engine_version#1"),
    ],
)
def test_the_engine_and_its_public_version_stay(tmp_path, version, shown):
    labels = {"engine_version": version}
    records = [replace(record, engine="vllm", replica_labels=labels) for record in story()[:60]]
    store = write_store(tmp_path, records)
    found = as_json(store, "--aggregate-only")
    assert found["engines"] == [{"engine": "vllm", "version": shown, "replicas": 4}]
    assert f"vLLM {shown}" in flowed(run(store, "--aggregate-only"))


@pytest.mark.parametrize("fault", ["retry", "cold_start"])
def test_no_cause_changes(tmp_path, fault):
    trial = run_trial(fault, 0)
    store = RecordStore(str(write_store(tmp_path, [*trial.records, *trial.events])))
    full, hidden = (
        [(f.cause, f.requests) for f in load_report(store, Selection(), UTC, aggregate).findings]
        for aggregate in (False, True)
    )
    assert full
    assert hidden == full
