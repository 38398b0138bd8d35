"""Other people's logs of load tests on real GPUs."""

import csv
from pathlib import Path

import pytest

from tests.support.commands import tailgate

RUNS = Path(__file__).parents[3] / "shared" / "gpu-runs"
OVERLOADS = ("fleet_overload", "replica_overload", "slot_limit", "kv_pressure", "preemption")


@pytest.mark.skipif(not RUNS.exists(), reason="needs shared/gpu-runs")
def test_every_overload_is_named_and_every_healthy_run_is_left_alone(tmp_path):
    truths, verdicts = {}, {}
    for run in csv.DictReader((RUNS / "index.csv").read_text().splitlines()):
        store = str(tmp_path / f"{run['file']}.db")
        tailgate("import", str(RUNS / run["file"]), "--records", store)
        report = tailgate("report", "--json", "--records", store).json
        cause = report["findings"][0]["cause"] if report["verdict"] == "system" else "healthy"
        truths[run["file"]] = run["truth"]
        verdicts[run["file"]] = "overloaded" if cause in OVERLOADS else cause
    assert verdicts == truths
