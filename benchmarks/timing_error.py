"""The records' times against the simulator's truth, and what the report says past saturation.

Needs Linux and two cores. Exits 1 if a target is missed, and 2 if a run was broken.
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import results
from benchmarks.captured import MODEL
from benchmarks.open_loop import Traffic
from benchmarks.processes import TAILGATE_COMMAND, BrokenRun, clean_environment, fetch
from benchmarks.routes import TAILGATE
from benchmarks.stack import Stack

TTFT_WITHIN_MS, TTFT_WITHIN_SHARE, TPOT_WITHIN_SHARE = 2, 0.02, 0.01
HALF_CORE = (0.45, 0.6)
REPLICAS = 16
_AIM = 0.52
_LONGEST_ANSWER_S = 3
_OUR_OWN_CAUSES = ("gateway_overload", "gateway_queue")
_NEIGHBOURS = 4
_QUOTA_S, _PERIOD_S = 0.02, 0.1


@dataclass
class Timing:
    """One request's, in milliseconds."""

    ttft: float
    upstream_ttft: float
    tpot: float
    true_ttft: float
    true_tpot: float


async def find_half_core(gateway, traffic):
    for _ in range(5):
        await asyncio.sleep(_LONGEST_ANSWER_S)
        cores = await gateway.cores_used(3)
        results.progress(f"{traffic.per_s:.0f} requests a second take {cores:.2f} of a core")
        traffic.per_s *= min(1.7, _AIM / cores)
        if abs(cores - _AIM) < 0.04:
            return
    if not HALF_CORE[0] <= cores <= HALF_CORE[1]:
        raise BrokenRun("no load was found that takes half a core; is the machine busy?")


def start_neighbours(processes, core):
    """Stopped until they are needed. Started later, they would inherit a lower priority."""
    spin = (sys.executable, "-c", "while True: pass")
    neighbours = [processes.start("neighbour", *spin) for _ in range(_NEIGHBOURS)]
    for neighbour in neighbours:
        neighbour.process.suspend()
        neighbour.pin({core})
    return neighbours


@contextlib.asynccontextmanager
async def busy_neighbours(gateway, neighbours):
    for neighbour in neighbours:
        neighbour.process.resume()
    yield
    for neighbour in neighbours:
        neighbour.kill()


@contextlib.asynccontextmanager
async def cpu_limit(gateway, neighbours):
    """As the kernel holds a container to its limit: it stands still for the rest of a period."""

    async def throttle():
        while True:
            await asyncio.sleep(_QUOTA_S)
            gateway.proxy.process.suspend()
            await asyncio.sleep(_PERIOD_S - _QUOTA_S)
            gateway.proxy.process.resume()

    throttling = asyncio.create_task(throttle())
    try:
        yield
    finally:
        throttling.cancel()
        gateway.proxy.process.resume()


STARVATIONS = {"neighbours": busy_neighbours, "limit": cpu_limit}
RUNS = {"half": lambda gateway, neighbours: contextlib.nullcontext(), **STARVATIONS}


def timings_of(gateway, urls, run):
    columns = "upstream_request_id, replica, ttft_ms, upstream_ttft_ms, tpot_ms"
    query = f"SELECT {columns} FROM records WHERE run = ? AND outcome != 'rejected'"
    timings = []
    for answer_id, replica, *recorded in gateway.query(query, run):
        port = int(urls[int(replica.removeprefix("r"))].rpartition(":")[2])
        truth = json.loads(fetch(port, f"/sim/requests/{answer_id.removeprefix('chatcmpl-')}"))
        first_s = truth["ttft_s"] + truth["first_token_late_s"]
        last_s = truth["total_s"] + truth["last_token_late_s"]
        per_token_s = (last_s - first_s) / (truth["generated_tokens"] - 1)
        timings.append(Timing(*recorded, first_s * 1000, per_token_s * 1000))
    if len(timings) < 200:
        raise BrokenRun(f"the run {run} left only {len(timings)} records")
    return timings


def judge_timings(timings):
    def p99(values):
        return results.percentile(list(values), 99)

    def allowed_ms(true_ms):
        return max(TTFT_WITHIN_MS, TTFT_WITHIN_SHARE * true_ms)

    true_p99 = p99(t.true_ttft for t in timings)
    of_p99 = abs(p99(t.ttft for t in timings) - true_p99)
    each = p99(abs(t.upstream_ttft - t.true_ttft) for t in timings)
    of_allowed = p99(abs(t.upstream_ttft - t.true_ttft) / allowed_ms(t.true_ttft) for t in timings)
    tpot = p99(abs(t.tpot / t.true_tpot - 1) for t in timings)
    goal = f"within {TTFT_WITHIN_MS} ms or {TTFT_WITHIN_SHARE:.0%}"
    return {
        "Error of the P99 TTFT (ms)": results.target(goal, of_p99, of_p99 <= allowed_ms(true_p99)),
        "P99 of a request's TTFT error (ms)": results.target(goal, each, of_allowed <= 1),
        "P99 of a request's TPOT error (%)": results.target(
            f"within {TPOT_WITHIN_SHARE:.0%}", tpot * 100, tpot <= TPOT_WITHIN_SHARE
        ),
    }


def judge_report(report):
    """The replicas are healthy, so any fault that isn't the gateway's is a wrong one."""
    faults = [finding for finding in report["findings"] if finding["kind"] == "system"]
    named = [
        " on ".join(filter(None, (fault["cause"], fault["where"].get("replica"))))
        for fault in faults
    ]
    met = "gateway_overload" in named and set(named) <= set(_OUR_OWN_CAUSES)
    return results.target("gateway_overload, and no replica", ", ".join(named) or "nothing", met)


def report_on(store, *filters):
    command = [*TAILGATE_COMMAND, "report", "--json", "--records", store, *filters]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    if done.returncode:
        raise BrokenRun(f"the report failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


async def measure(gateway, neighbours, options):
    """The rate of requests, and the share of a core that the gateway used in each run."""
    cores = {}
    async with Traffic(gateway, options.rate or 60) as traffic:
        if not options.rate:
            await find_half_core(gateway, traffic)
        for run, share_of_core in RUNS.items():
            await asyncio.sleep(_LONGEST_ANSWER_S)  # the rate has settled, or a backlog has gone
            async with share_of_core(gateway, neighbours):
                traffic.run = run
                cores[run] = await gateway.cores_used(options.seconds / (1 if run == "half" else 2))
                traffic.run = "between"
                await asyncio.sleep(_LONGEST_ANSWER_S)  # its streams end as they began
    if "half" in traffic.cut_runs:
        raise BrokenRun("requests piled up at half a core")
    gateway.proxy.stop()
    return traffic.per_s, cores


async def benchmark(options):
    results.print_machine(results.machine())
    *others, core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    with Stack() as stack:
        _, urls = stack.simulate("--model", MODEL, replicas=REPLICAS)
        gateway = stack.route(TAILGATE, urls, store=options.store)
        gateway.proxy.pin({core})
        neighbours = start_neighbours(stack, core)
        os.nice(5)  # the simulator beside this process has times to keep
        per_s, cores = await asyncio.wait_for(
            measure(gateway, neighbours, options), 15 * options.seconds
        )
        timings = {run: timings_of(gateway, urls, run) for run in cores}
        reports = {run: report_on(gateway.store, "--run", run) for run in STARVATIONS}
        reports["all"] = report_on(gateway.store)
    targets = print_results(per_s, cores, timings, reports)
    if not HALF_CORE[0] <= cores["half"] <= HALF_CORE[1]:
        raise BrokenRun(f"the load took {cores['half']:.2f} of a core, not half")
    if max(cores[run] for run in STARVATIONS) > 0.6 * cores["half"]:
        raise BrokenRun("the gateway was not starved: it got most of what its load needs")
    return targets


def print_results(per_s, cores, timings, reports):
    figure = results.figure
    errors = {run: judge_timings(of_run) for run, of_run in timings.items()}
    verdicts = {run: judge_report(report) for run, report in reports.items()}
    rows = [
        ["Share of a core used", *map(figure, cores.values())],
        [f"Requests, at {per_s:.0f} a second", *(f"{len(each):,}" for each in timings.values())],
        [
            "True TTFT: P50, P99 (ms)",
            *(
                ", ".join(
                    figure(results.percentile([t.true_ttft for t in each], p)) for p in (50, 99)
                )
                for each in timings.values()
            ),
        ],
    ]
    for name, judged in errors["half"].items():
        starved = (figure(errors[run][name]["value"]) for run in STARVATIONS)
        rows.append([name, results.verdict(judged), *starved])
    rows.append(
        ["The report's faults", "", *(results.verdict(verdicts[run]) for run in STARVATIONS)]
    )
    results.print_table(["", "Half a core", "Busy neighbours", "A CPU limit"], rows)
    print(f"\nThe report on all the records together: {results.verdict(verdicts['all'])}.")
    return [*errors["half"].values(), *verdicts.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="at half a core (default: 20)")
    parser.add_argument("--rate", type=float, help="requests a second, in place of searching")
    parser.add_argument("--store", type=Path, metavar="FILE", help="keep the records in a new file")
    options = parser.parse_args()
    if options.seconds < 15 or (options.rate is not None and options.rate < 1):
        parser.error("needs at least 15 seconds and one request a second")
    if options.store and options.store.exists():
        parser.error(f"{options.store} exists")
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        parser.error("needs Linux and two cores")
    return results.exit_status(benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
