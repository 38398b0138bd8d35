"""Faults staged on real vLLM at a GPU's pace, and what the report calls them."""

import pytest

from benchmarks.processes import Processes
from benchmarks.vllm.engines import start_servers
from benchmarks.vllm.recording import record
from benchmarks.vllm.scoring import ONSET_WITHIN_S, score
from benchmarks.vllm.trials import Trial
from tests.real.parts import program

pytestmark = [pytest.mark.real, pytest.mark.only_on("vllm"), pytest.mark.timeout(1200)]

# Tuning seeds whose fleets are one or two servers on stock flags.
SEEDS = {"slow_replica": 19, "cache_miss": 23, "fleet_overload": 25}


async def test_each_fault_is_named_with_its_place_and_onset(tmp_path):
    program("vllm", "scripts/install-part.sh vllm")
    with Processes() as processes:
        servers = await start_servers(processes, "stock", 2)
        for fault, seed in SEEDS.items():
            trial = Trial(seed)
            truth = await record(trial, trial.fault, servers[: trial.servers], tmp_path / fault)
            assert (truth["staged"], truth["counts"]) == (fault, True), truth

    for fault in SEEDS:
        scored = score(tmp_path / fault)
        assert scored.is_right, scored.finding
        assert scored.onset_error_s <= ONSET_WITHIN_S, scored.finding
    scored = score(tmp_path / "slow_replica", "spans")
    assert scored.is_right, scored.finding
