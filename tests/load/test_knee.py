"""The sweep's steps and its knee, against a queue that takes no real time."""

import heapq

import pytest

from tailgate.load.experiments import Bench, Sweep
from tailgate.load.results import Result, tell_hits
from tailgate.load.target import Target
from tailgate.load.workloads import Lengths
from tailgate.views.load import headline


class Slots:
    """Stands in for a LoadRun. A request takes a second once it has a slot."""

    def __init__(self, slots, sheds=False):
        self.results, self.stopped_by = [], None
        self._free_at, self._sheds = [0.0] * slots, sheds

    def _serve(self, due):
        if self._sheds and self._free_at[0] > due:
            error, end = "status", due + 0.001
        else:
            error, end = None, max(due, self._free_at[0]) + 1
            heapq.heapreplace(self._free_at, end)
        self.results.append(
            Result(len(self.results), 0, error, total_ms=(end - due) * 1e3, due_at=due)
        )
        return end

    async def send(self, arrivals):
        start = max(self._free_at)
        for arrival in arrivals:
            self._serve(start + arrival.at_s)

    async def send_in_turn(self, arrivals, concurrency):
        places = [max(self._free_at)] * concurrency
        for _ in arrivals:
            heapq.heapreplace(places, self._serve(places[0]))


async def swept(run, mode="doubling", seed=0):
    levels = [2**power for power in range(9)]
    settings = {"requests_per_step": None, "prompts": Lengths(0, 4, 1), "duration_s": 1e4}
    sweep = Sweep(mode=mode, levels=levels, seed=seed, **settings)
    await sweep.run(Bench(run, Target(url="http://127.0.0.1", model="m"), "s", 1.0))
    findings, warnings = sweep.findings(run.results, tell_hits(run.results))
    return findings | {"warnings": warnings, "test": "sweep", "ok": len(run.results), "errors": {}}


@pytest.mark.parametrize("slots", [1, 4, 32])
async def test_a_closed_loop_finds_the_number_of_slots(slots):
    found = await swept(Slots(slots), "concurrency")
    assert (found["knee"]["concurrency"], found["knee"]["requests_per_s"]) == (slots, slots)
    assert found["steps"][-1]["total_ms"]["p99"] == 256_000 / slots


@pytest.mark.parametrize("sheds", [False, True])
@pytest.mark.parametrize("slots", [6, 16, 40])
async def test_the_open_loop_finds_the_capacity_and_stops_soon_after(slots, sheds):
    for seed in range(5):
        found = await swept(run := Slots(slots, sheds), seed=seed)
        assert slots / 3 <= found["knee"]["offered_per_s"] <= slots
        assert found["steps"][-1]["offered_per_s"] <= 4 * slots
        assert run.stopped_by is None


async def test_a_sweep_that_never_saturates_names_no_knee():
    found = await swept(Slots(1000))
    assert found["knee"] is None and "Go higher" in found["warnings"][0]
    assert headline(found).startswith("No knee was found")
