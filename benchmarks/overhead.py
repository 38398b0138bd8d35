"""What tailgate costs, beside vllm-router and a direct connection. Run it with `make bench`.

Exits 1 if a target is missed, and 2 if a run was broken.
"""

import argparse
import asyncio
import json
import os
import platform
import resource
import shutil
import sys
from collections import defaultdict
from statistics import median

import uvloop

from benchmarks import scenarios
from benchmarks.client import BrokenRun
from benchmarks.stack import DIRECT, ROUTER, ROUTER_POLICY, TAILGATE, Stack

# Each load, and the engine's pace for it.
SCENARIOS = {
    "streams": (scenarios.busy_streams, {"ttft_ms": 25, "tpot_ms": 25}),
    "short": (scenarios.short_requests, {"ttft_ms": 5, "tpot_ms": 5}),
    "quiet": (scenarios.quiet_requests, {"ttft_ms": 5, "tpot_ms": 5}),
    "memory": (scenarios.open_streams, {"ttft_ms": 1000, "tpot_ms": 1000}),
}
LABELS = {
    "cpu_us_per_token": "CPU per token at 100 streams (µs)",
    "stream_s": "Time for one of those streams (s)",
    "cpu_us_per_request": "CPU per one-token request (µs)",
    "ttft_ms": "TTFT when quiet (ms)",
    "added_ttft_ms": "Added TTFT when quiet (ms)",
    "resident_mb": "Resident at 1,000 open streams (MB)",
}
MOST_CPU_RATIO = 1.7
ADDED_TTFT_UNDER_MS = 2
RESIDENT_UNDER_MB = 200
_SCENARIO_WITHIN_S = 120


async def measure(names, runs):
    """Every run's value, by measure and route."""
    values = defaultdict(lambda: defaultdict(list))
    for name in names:
        scenario, pace = SCENARIOS[name]
        async with Stack(**pace) as stack:
            routes = [stack.direct, stack.router, stack.tailgate]
            await asyncio.wait_for(scenarios.warm_up(stack, routes), _SCENARIO_WITHIN_S)
            for run in range(runs):
                print(f"{name}: run {run + 1} of {runs}", file=sys.stderr)
                async with asyncio.timeout(_SCENARIO_WITHIN_S):
                    async for key, route, value in scenario(stack, routes):
                        values[key][route.name].append(value)
                routes.append(routes.pop(0))  # so that none always goes first
    return values


def judge(values):
    targets = {}
    if cpu := values.get("cpu_us_per_token"):
        ratio = median(cpu[TAILGATE]) / median(cpu[ROUTER])
        goal = f"at most {MOST_CPU_RATIO}x {ROUTER}'s"
        targets["cpu_us_per_token"] = {"goal": goal, "value": ratio, "met": ratio <= MOST_CPU_RATIO}
    for key, limit in (("added_ttft_ms", ADDED_TTFT_UNDER_MS), ("resident_mb", RESIDENT_UNDER_MB)):
        if key in values:
            value = median(values[key][TAILGATE])
            targets[key] = {"goal": f"under {limit}", "value": value, "met": value < limit}
    return targets


def figure(value):
    return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"


def print_table(values, targets):
    def cell(runs):
        return (
            f"{figure(median(runs))} ({figure(min(runs))} to {figure(max(runs))})" if runs else ""
        )

    rows = [["Median (range)", DIRECT, f"{ROUTER}, {ROUTER_POLICY}", TAILGATE, "Target"]]
    for key in filter(values.__contains__, LABELS):
        verdict = ""
        if target := targets.get(key):
            met = "met" if target["met"] else "MISSED"
            verdict = f"{target['goal']}: {figure(target['value'])}, {met}"
        cells = [cell(values[key].get(route)) for route in (DIRECT, ROUTER, TAILGATE)]
        rows.append([LABELS[key], *cells, verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each load (default: 5)")
    parser.add_argument("--only", choices=SCENARIOS, action="append", help="may be repeated")
    parser.add_argument("--json", action="store_true", help="print every run's values as JSON")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    if not shutil.which(ROUTER):
        parser.error(f"{ROUTER} is not on PATH; `make bench` installs it")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "load_at_start": round(os.getloadavg()[0], 2),
    }
    try:
        values = uvloop.run(measure(arguments.only or SCENARIOS, arguments.runs))
    except (BrokenRun, TimeoutError) as error:
        print(f"The run is broken: {str(error) or 'it took too long'}", file=sys.stderr)
        return 2
    targets = judge(values)
    if arguments.json:
        medians = {key: {r: median(runs) for r, runs in by.items()} for key, by in values.items()}
        report = {"machine": machine, "router_policy": ROUTER_POLICY, "targets": targets}
        print(json.dumps(report | {"medians": medians, "runs": values}, indent=2))
    else:
        print(", ".join(f"{name}: {value}" for name, value in machine.items()), end="\n\n")
        print_table(values, targets)
    return 0 if all(target["met"] for target in targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
