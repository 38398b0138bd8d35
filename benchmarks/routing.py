"""TTFT and hit rate of each routing policy on public traces. Exits 1 if a target is missed.

docs/routing.md gives the method.
"""

import argparse
import asyncio
import gc
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # it is run by its path

from benchmarks import routing_sockets
from benchmarks.processes import BrokenRun
from benchmarks.routing_scores import Score, Targets
from benchmarks.routing_workloads import (
    REPLICAS,
    SYSTEM,
    build,
    ideal_hit_rate,
    round_robin_capacity,
    without_reuse,
)
from benchmarks.virtual_fleet import VirtualFleet
from tailgate.load.traces import BLOCK_TOKENS, TraceError, read_trace
from tailgate.sim import EngineConfig

MOONCAKE, AZURE = "mooncake_conversation.jsonl", "azure_2023_conversation.csv"
LOADS = (0.5, 0.7, 0.9)
GATEWAYS = (1, 3)
SHARE_OF_IDEAL = 0.8
MOST_OVER_LEAST_LOAD = 1.05
# Ratios are to the first. Without sessions, `sticky` is `least_load`.
POLICIES = {
    "mooncake": ("round_robin", "least_load", "sticky", "prefix"),
    "mooncake-no-reuse": ("least_load", "prefix"),
    "azure": ("least_load", "round_robin", "prefix"),
    "azure-system-prompt": ("least_load", "prefix"),
}
ENGINES = {
    "default": {},
    "stock": {"prompt_tokens_details": False},
    "small": {"kv_tokens": 200_000, "prefill_ms": 120, "tpot_ms": 30, "chunk_tokens": 2048},
    "large": {"kv_tokens": 1_500_000, "prefill_ms": 15, "attention_ms": 0.2, "slots": 32},
}


def prepare(name, requests, args):
    is_mooncake = name.startswith("mooncake")
    trace = read_trace(args.traces / (MOONCAKE if is_mooncake else AZURE))[:requests]
    # Mooncake knows of sharing only in blocks of 512. Azure's prompts are too short for those.
    config = EngineConfig(block_size=BLOCK_TOKENS if is_mooncake else 128, **ENGINES[args.engine])
    if name.endswith("no-reuse"):
        trace = without_reuse(trace)
    system = SYSTEM if name.endswith("system-prompt") else None
    return trace, build(trace, config.block_size, system), config


def replay(workload, config, policy, per_s, gateways, args):
    outcomes = []
    for seed in range(args.seeds):
        fleet = VirtualFleet(policy, config, REPLICAS, gateways, seed, not args.no_signals)
        for at, call in workload.arrivals(per_s, seed):
            fleet.send(call, at)
        outcomes += fleet.run()
    return Score.of(outcomes)


def on_virtual_clock(name, args, targets):
    _, workload, config = prepare(name, args.requests, args)
    capacity, ideal = round_robin_capacity(workload, config), ideal_hit_rate(workload, config)
    gc.freeze()  # or each collection walks every prompt
    baseline = POLICIES[name][0]
    print(f"\n{name}: {len(workload.calls):,} requests, {args.seeds} seeds, ratios to {baseline}")
    print(f"round robin's capacity {capacity:.2f} a second, ideal hit rate {ideal:.1%}")
    for load in args.loads:
        for gateways in GATEWAYS:
            case, scores = f"load {load:.0%}, gateways {gateways}", {}
            for policy in POLICIES[name]:
                score = replay(workload, config, policy, load * capacity, gateways, args)
                scores[policy] = score
                of_ideal = f"  {score.hit_rate / ideal:.1%} of ideal" if ideal else ""
                print(f"{case}  {policy:11}  {score.describe(scores[baseline])}{of_ideal}")
            check(f"{name}, {case}", scores, baseline, ideal, targets)
    gc.unfreeze()


def check(case, scores, baseline, ideal, targets):
    is_control = baseline == "least_load"
    for percentile, ratio in scores["prefix"].over(scores[baseline]).items():
        met = ratio <= MOST_OVER_LEAST_LOAD if is_control else ratio < 1
        targets.check(met, f"{case}: {percentile} is {ratio:.3f} of {baseline}'s")
    if not is_control:
        share = scores["prefix"].hit_rate / ideal
        targets.check(share >= SHARE_OF_IDEAL, f"{case}: hit rate is {share:.1%} of the ideal")


def over_sockets(args, targets):
    trace, workload, config = prepare("mooncake", args.slice, args)
    capacity = round_robin_capacity(workload, config)
    print(f"\nsockets: the first {len(trace):,} requests of mooncake, ratios to vllm-router")
    print(f"ideal hit rate {ideal_hit_rate(workload, config):.1%}")
    for load in args.loads:
        case, per_s = f"sockets, load {load:.0%}", load * capacity
        runs = asyncio.run(routing_sockets.race(trace, per_s, config, args.peer))
        ours, peers = Score.of(runs["tailgate"][0]), Score.of(runs["vllm-router"][0])
        late_ms = max(late_ms for _, late_ms in runs.values())
        blind = replay(workload, config, "round_robin", per_s, 1, args).hit_rate
        print(f"{case}  vllm-router  {peers.describe(peers)}")
        print(f"{case}  tailgate     {ours.describe(peers)}")
        print(f"{case}  round robin would hit {blind:.1%}; sent up to {late_ms:.0f} ms late")
        fair = peers.hit_rate > 1.5 * blind and not peers.failed
        targets.check(fair, f"{case}: vllm-router failed requests, or did not route by prefix")
        for percentile, ratio in ours.over(peers).items():
            targets.check(ratio <= 1, f"{case}: {percentile} is {ratio:.3f} of vllm-router's")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*POLICIES, "sockets"]
    traces = Path(__file__).resolve().parents[2] / "shared" / "traces"
    parser.add_argument("--only", nargs="+", choices=parts, help="default: all")
    parser.add_argument("--quick", action="store_true", help="70%% load, 1 seed, fewer requests")
    parser.add_argument("--seeds", type=int, help="default: 5")
    parser.add_argument("--traces", type=Path, default=traces, help="default: %(default)s")
    parser.add_argument("--peer", default="vllm-router", help="the vllm-router command")
    parser.add_argument("--engine", choices=ENGINES, default="default")
    parser.add_argument("--no-signals", action="store_true", help="on the virtual clock")
    args = parser.parse_args()
    args.only = args.only or (list(POLICIES) if args.quick else parts)
    args.seeds = args.seeds or (1 if args.quick else 5)
    args.loads, args.requests, args.slice = (
        ((0.7,), 6000, 400) if args.quick else (LOADS, None, 1000)
    )
    for name in (MOONCAKE, AZURE):
        if not (args.traces / name).is_file():
            parser.error(f"no {name} in {args.traces}; see docs/traces.md, and give --traces")
    if "sockets" in args.only and not shutil.which(args.peer):
        parser.error(f"no {args.peer}; install vllm-router and give --peer, or choose with --only")
    return args


def main():
    sys.stdout.reconfigure(line_buffering=True)
    args, targets = parse_arguments(), Targets()
    try:
        for name in args.only:
            if name == "sockets":
                over_sockets(args, targets)
            else:
                on_virtual_clock(name, args, targets)
    except (TraceError, BrokenRun) as error:
        print(error, file=sys.stderr)
        return 2
    print(f"\n{targets.checked - len(targets.missed)} of {targets.checked} targets met")
    for what in targets.missed:
        print(f"MISSED {what}")
    return 1 if targets.missed else 0


if __name__ == "__main__":
    sys.exit(main())
