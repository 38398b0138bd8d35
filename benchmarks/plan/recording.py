"""Plays one workload on paced vLLM several times: as it is, on one replica fewer, and faster."""

from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from benchmarks.processes import query
from benchmarks.results import progress
from benchmarks.vllm.recording import SOURCES, Run
from benchmarks.vllm.traffic import App, app_calls, arrivals, trace_calls
from tailgate.load.traces import read_trace

REPLICAS = 3
# Replicas, and a factor on the traffic. Every plan is made from the first run alone.
RUNS = ((REPLICAS, 1), (REPLICAS - 1, 1), *((REPLICAS, factor) for factor in (1.5, 2, 2.5, 3)))
DONE = "done"
_DURATION_S = 130
_MOST_STARVED = 0.05


@dataclass(frozen=True)
class Workload:
    seed: int
    rate: float
    busy: float  # the share of a replica's time that new prompt tokens take
    weights: float  # these two are fields of paced vLLM's `Pace`
    kv_read: float
    apps: tuple = ()
    trace: str | None = None
    build: str = "stock"

    def calls(self, traces):
        random = Random(self.seed)
        if self.trace:
            trace = read_trace(traces / self.trace)
            return list(trace_calls(random, trace, self.rate, 0, _DURATION_S, 1))
        return list(app_calls(random, self.apps, arrivals(random, self.rate, 0, _DURATION_S)))


# The planner was developed on `tuning` alone.
WORKLOADS = {
    "tuning": Workload(
        *(1, 2.4, 0.24, 0.03, 2e-7),
        apps=(
            App("support", 2, 600, 90, 45, follow_ups=0.7),
            App("search", 2, 300, 1800, 30, templates=2),
            App("agent", 1, 4000, 300, 22, follow_ups=0.85),
        ),
    ),
    "mooncake": Workload(1001, 2.4, 0.26, 0.036, 1e-7, trace="mooncake_conversation.jsonl"),
    "long_answers": Workload(
        *(1002, 2.0, 0.16, 0.034, 1.1e-6),
        apps=(
            App("wiki", 3, 1200, 250, 70, answer_sigma=0.6, follow_ups=0.6, templates=3),
            App("cards", 1, 200, 2600, 40, answer_sigma=0.6, streamed=0),
        ),
    ),
    "documents": Workload(
        *(1003, 2.2, 0.22, 0.038, 3e-7),
        apps=(
            App("branch", 8, 900, 140, 36, answer_sigma=0.5, follow_ups=0.5, templates=4),
            App("loans", 1, 150, 7000, 24),
            App("fraud", 2, 2500, 600, 16, follow_ups=0.8),
        ),
    ),
}


@dataclass(frozen=True)
class _Trial:
    """What `Run` needs of a trial."""

    build: str
    calls: list
    pace: dict
    staged = "healthy"

    def alone_s(self, call):
        return 0, 0


def folder_of(folder, replicas, traffic):
    return folder / f"{replicas}-replicas-{traffic:g}x"


async def record(workload, servers, folder, traces=None, runs=RUNS):
    """Keeps the runs that are there."""
    calls = workload.calls(traces)
    compute = workload.busy * REPLICAS / workload.rate / fmean(call.new_tokens for call in calls)
    pace = {"weights": workload.weights, "kv_read": workload.kv_read, "compute": compute}
    for replicas, traffic in runs:
        if ((out := folder_of(folder, replicas, traffic)) / DONE).exists():
            continue
        faster = [replace(call, at_s=call.at_s / traffic) for call in calls]
        with Run(_Trial(workload.build, faster, pace), None, servers[:replicas], out) as run:
            await run.set_up()
            await run.play()
            await run.stop()
        if (starved := starved_share(out)) > _MOST_STARVED:
            progress(f"{out}: the host starved {starved:.0%} of the streams. Record it again.")
        else:
            (out / DONE).touch()
            progress(f"Recorded {out}")


def starved_share(run):
    """vLLM merges tokens into one event when its server gets no processor in time."""
    merged = "SELECT avg(chunks < 0.8 * output_tokens) FROM records WHERE stream"
    return query(run / SOURCES["gateway"], merged)[0][0]
