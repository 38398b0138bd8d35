"""How often `tailgate compare` claims a difference that isn't there, and finds one that is.

python -m benchmarks.compare [--trials N] [--seed N] [--only WORD]
"""

import argparse
import time
from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks.compare_runs import Engine, Series, slowed
from tailgate.report.compare import compare

judge = partial(compare, intervals=False)
LATER_S = 86_400
SYSTEMS = {
    "series, independent": Series(),
    "series, very wide answers": Series(spread=1.2),
    "series, no token counts": Series(tokens_known=False),
    "series, very wide, no token counts": Series(spread=1.2, tokens_known=False),
    "series, drift over 20 requests, 2% failing": Series(drift=0.2, memory=20, failing=0.02),
    "series, drift over 100 requests": Series(drift=0.2, memory=100),
    "series, drift over 300 requests": Series(drift=0.2, memory=300),
    "series, faint slow drift, no token counts": Series(drift=0.1, memory=200, tokens_known=False),
    "series, drift over 300 requests, shared as by a canary": Series(drift=0.2, memory=300),
    "simulator, light": Engine(rate=3),
    "simulator, moderate": Engine(rate=6),
    "simulator, busy": Engine(rate=10),
    "simulator, slots nearly full": Engine(rate=4, slots=16),
}
replay = partial(Engine, requests=63, noise=0.01)
REPLAYS = {
    "replay of 63, light": replay(rate=3),
    "replay of 63, slots nearly full": replay(rate=4, slots=16),
    "replay of 63, overloaded": replay(rate=4, slots=8),
    "replay of 63, three full replicas at random": replay(rate=7, slots=8, replicas=3),
    "replay of 500, slots nearly full": replay(rate=4, slots=16, requests=500),
}


def pairs(name, system, trials, seed):
    seeds = range(seed, seed + trials + 1)
    if "shared" in name:
        return ([system.run([s, side + 2], 0, [s, 1]) for side in (0, 1)] for s in seeds[1:])
    return pairwise(system.run(s, (s - seed) * LATER_S) for s in seeds)


def print_replays(trials, first_seed, only):
    """Here the engines themselves are slowed, so queues grow as they would."""
    print("\n| system | false claims | 10% slower | twice as slow |")
    print("|---|--:|--:|--:|")
    for number, (name, engine) in enumerate(REPLAYS.items()):
        if only not in name:
            continue
        counts = np.zeros(3)
        for seed in range(first_seed + number * trials, first_seed + (number + 1) * trials):
            a = engine.run(seed)
            same, *slower = (
                judge(a, engine.run(seed, LATER_S, luck=1, slowdown=factor)).verdict
                for factor in (1, 1.1, 2)
            )
            counts += [same != "no_difference_shown", *(found == "worse" for found in slower)]
        print(f"| {name} | {' | '.join(f'{n / trials:.1%}' for n in counts)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument(
        "--seed", type=int, default=1_000_000, help="Tuning used those below 10000."
    )
    parser.add_argument("--only", default="", help="Systems whose name holds this.")
    arguments = parser.parse_args()
    print(
        "| system | P95 between runs | false claims | workload warning | all 25% slower "
        "| slowest tenth 25% slower |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for number, (name, system) in enumerate(SYSTEMS.items()):
        if arguments.only not in name:
            continue
        counts, p95s = [0, 0, 0, 0], []
        for a, b in pairs(name, system, arguments.trials, arguments.seed * (number + 1)):
            same = judge(a, b)
            p95s.append(same.metric("total_p95_ms").b)
            # Only total time is changed, so that TTFT and TPOT cannot give the shift away.
            found = [judge(a, slowed(b, above=part)).verdict == "worse" for part in (0, 0.9)]
            hits = (same.verdict != "no_difference_shown", same.workloads_differ, *found)
            counts = [count + hit for count, hit in zip(counts, hits, strict=True)]
        shares = " | ".join(f"{count / arguments.trials:.1%}" for count in counts)
        print(f"| {name} | ±{np.log(p95s).std():.0%} | {shares} |", flush=True)
    print_replays(arguments.trials, arguments.seed, arguments.only)
    print(f"{arguments.trials} trials each, {time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
