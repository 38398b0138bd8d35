"""What tailgate costs, beside other proxies and a direct connection. Run it with `make bench`.

Exits 1 if a target is missed, and 2 if a run was broken.
"""

import argparse
import asyncio
import json
import shlex
import shutil
import sys
from collections import defaultdict
from statistics import median

from benchmarks import results, scenarios
from benchmarks.peers import LITELLM, PEERS, ROUTER, ROUTER_POLICY
from benchmarks.processes import TAILGATE_COMMAND
from benchmarks.routes import DIRECT, TAILGATE
from benchmarks.stack import Stack

ROUTES = (DIRECT, *PEERS, TAILGATE)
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
    "resident_mb": f"Resident at {scenarios.OPEN_STREAMS:,} open streams (MB)",
}
MOST_TIMES_ROUTER = {"cpu_us_per_token": 1.3, "cpu_us_per_request": 4}
LEAST_TIMES_CHEAPER_THAN_LITELLM = 10
UNDER = {"added_ttft_ms": 2, "resident_mb": 200}
_RUN_WITHIN_S = 240


def routes_for(load, chosen):
    if load == "quiet":
        chosen = {DIRECT, *chosen}  # what the added time is added to
    return [name for name in ROUTES if name in chosen and (load, name) != ("memory", LITELLM)]


async def measure(loads, chosen, runs, command):
    """Every run's value, by measure and route."""
    values = defaultdict(lambda: defaultdict(list))
    for load in loads:
        scenario, pace = SCENARIOS[load]
        with Stack() as stack:
            urls = stack.replay(**pace)
            routes = [stack.route(name, urls, command=command) for name in routes_for(load, chosen)]
            stack.callback(stop_gateway, routes)
            stack.keep_scraping(*routes)
            await asyncio.wait_for(scenarios.warm_up(routes), _RUN_WITHIN_S)
            for run in range(runs):
                results.progress(f"{load}: run {run + 1} of {runs}")
                async with asyncio.timeout(_RUN_WITHIN_S):
                    async for key, route, value in scenario(routes):
                        values[key][route.name].append(value)
                routes = routes[1:] + routes[:1]  # so that none always goes first
    return values


def stop_gateway(routes):
    """Gently, so that a profiler around it writes its file."""
    for route in routes:
        if route.name == TAILGATE:
            route.proxy.stop()


def judge(values):
    """The targets whose routes were measured."""
    targets = {}
    for key, by_route in medians(values).items():
        if (ours := by_route.get(TAILGATE)) is None:
            continue
        if limit := UNDER.get(key):
            targets[key] = results.target(f"under {limit}", ours, ours < limit)
        if (most := MOST_TIMES_ROUTER.get(key)) and ROUTER in by_route:
            ratio = ours / by_route[ROUTER]
            targets[key] = results.target(f"at most {most}x {ROUTER}'s", ratio, ratio <= most)
        if most and LITELLM in by_route:
            ratio, least = by_route[LITELLM] / ours, LEAST_TIMES_CHEAPER_THAN_LITELLM
            goal = f"at least {least}x below LiteLLM's"
            targets[f"{key}_{LITELLM}"] = results.target(goal, ratio, ratio >= least)
    return targets


def medians(values):
    return {key: {name: median(runs) for name, runs in by.items()} for key, by in values.items()}


def print_table(values, targets):
    names = [name for name in ROUTES if any(name in by_route for by_route in values.values())]
    rows = [
        [
            LABELS[key],
            *(results.median_and_range(values[key].get(name)) for name in names),
            "; ".join(results.verdict(t) for name, t in targets.items() if name.startswith(key)),
        ]
        for key in LABELS
        if key in values
    ]
    titles = {ROUTER: f"{ROUTER}, {ROUTER_POLICY}", LITELLM: "LiteLLM"}
    results.print_table(["Median (range)", *(titles.get(n, n) for n in names), "Target"], rows)
    if LITELLM in names:
        print(
            f"\nLiteLLM gets {scenarios.LITELLM_STREAMS} of the 100 streams, "
            f"{10 * scenarios.LITELLM_REQUESTS_EACH} of the 2,000 one-token requests, "
            "and none of the open streams."
        )


async def benchmark(options):
    machine = results.machine()
    loads, chosen = options.only or SCENARIOS, options.route or ROUTES
    values = await measure(loads, chosen, options.runs, options.tailgate_command)
    targets = judge(values)
    if options.json:
        report = {"machine": machine, "router_policy": ROUTER_POLICY, "targets": targets}
        print(json.dumps(report | {"medians": medians(values), "runs": values}, indent=2))
    else:
        results.print_machine(machine)
        print_table(values, targets)
    return targets.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7, help="of each load (default: 7)")
    parser.add_argument("--only", choices=SCENARIOS, action="append", help="may be repeated")
    parser.add_argument("--route", choices=ROUTES, action="append", help="may be repeated")
    parser.add_argument("--json", action="store_true", help="print every run's values as JSON")
    parser.add_argument(
        "--tailgate-command",
        type=shlex.split,
        default=TAILGATE_COMMAND,
        metavar="COMMAND",
        help="what `serve` is added to, such as a profiler around tailgate. Use absolute paths",
    )
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be 1 or more")
    for name in options.route or ROUTES:
        if name in PEERS and not shutil.which(name):
            parser.error(f"{name} is not on PATH; `make bench` installs it")
    return results.exit_status(benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
