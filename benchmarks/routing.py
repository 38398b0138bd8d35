"""TTFT and hit rate of each routing policy on public traces, and beside vllm-router.

The policies run in real pools before simulated engines, on the virtual clock. For `sockets`,
`tailgate serve` and vllm-router get the same requests at the same moments, and each has its own
`tailgate simulate`.
"""

import asyncio
import gc
import hashlib
import json
import math
from collections import OrderedDict
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from benchmarks.processes import HOST, BrokenRun
from benchmarks.results import percentile, target
from benchmarks.routes import ROUTER, Stack
from tailgate import sim
from tailgate.load.sender import Limits, LoadRun
from tailgate.load.traces import BLOCK_TOKENS, TraceError, TraceRequest, read_trace
from tailgate.load.workloads import Arrival, made_up_text
from tailgate.plan.virtual_fleet import KEY, Call, Outcome, VirtualFleet
from tailgate.prefix import PrefixTracker

MOONCAKE, AZURE = "mooncake_conversation.jsonl", "azure_2023_conversation.csv"
REPLICAS = 8
GATEWAYS = (1, 2)  # the chart installs two
SHARE_OF_IDEAL = 0.8
MOST_OVER_LEAST_LOAD = 1.05
# Ratios are to the first. Without sessions, `sticky` is `least_load`.
POLICIES = {
    "mooncake": ("round_robin", "least_load", "sticky", "prefix"),
    "mooncake-no-reuse": ("least_load", "prefix"),
    "azure": ("least_load", "round_robin", "prefix"),
    "azure-system-prompt": ("least_load", "prefix"),
}
_SYSTEM = TraceRequest(0, 4 * BLOCK_TOKENS, 0, (-1, -2, -3, -4))
_AZURE_BLOCK_TOKENS = 128  # its prompts are too short for Mooncake's blocks
_SOCKET_REQUESTS = 1000
_REQUEST_TIMEOUT_S = 300
_FIND_REPLICAS_S = 2
_ROUTES_BY_PREFIX = 1.5  # times round robin's hit rate


class Workload:
    """A trace whose prompts are fingerprinted once, from real text, and then serve every run."""

    def __init__(self, name, folder, requests):
        is_mooncake = name.startswith("mooncake")
        try:
            self.trace = read_trace(folder / (MOONCAKE if is_mooncake else AZURE))[:requests]
        except TraceError as error:
            raise BrokenRun(str(error)) from error
        if name.endswith("no-reuse"):
            self.trace = [replace(request, block_ids=()) for request in self.trace]
        block_size = BLOCK_TOKENS if is_mooncake else _AZURE_BLOCK_TOKENS
        self.config = sim.EngineConfig(block_size=block_size)
        system, tracker = _SYSTEM if name.endswith("system-prompt") else None, PrefixTracker(KEY)
        head = [("system", [_text(system, 0).encode()])] if system else []
        self.calls = []
        for index, request in enumerate(self.trace):
            prompt = tracker.read("sim", [*head, ("messages", [_text(request, index).encode()])])
            tokens = request.input_tokens + (system.input_tokens if system else 0)
            tokenized = sim.Prompt.from_ids((system or request).block_ids, tokens, block_size)
            answer = max(1, request.output_tokens)
            self.calls.append(Call(prompt, tokenized, answer, _session(request)))

    def times(self, per_s):
        """The trace's, stretched to that mean rate."""
        first, last = self.trace[0].at_s, self.trace[-1].at_s
        return [(one.at_s - first) * len(self.trace) / per_s / (last - first) for one in self.trace]

    def replay(self, policy, per_s, gateways, seeds):
        outcomes = []
        for seed in range(seeds):
            fleet, rng = VirtualFleet(policy, self.config, REPLICAS, gateways, seed), Random(seed)
            arrivals = zip(self.times(per_s), self.calls, strict=True)
            for at, call in sorted(arrivals, key=lambda pair: (pair[0], rng.random())):
                fleet.send(call, at)
            outcomes += fleet.run()
        return Score.of(outcomes)

    def round_robin_capacity(self):
        """Requests a second that replicas finish when dealt the whole workload in turn, at once."""
        clock = sim.VirtualClock()
        engines = sim.make_engines(clock, REPLICAS, self.config)
        for index, call in enumerate(self.calls):
            engines[index % REPLICAS].submit(sim.Request(call.tokenized, call.output_tokens))
        clock.run()
        return len(self.calls) / clock.now

    def ideal_hit_rate(self):
        """Of one LRU cache as large as all the replicas' together, which holds only prompts."""
        cache, hits = OrderedDict(), 0
        for call in self.calls:
            blocks = call.tokenized.blocks
            hits += next((n for n, block in enumerate(blocks) if block not in cache), len(blocks))
            for block in reversed(blocks):
                cache[block] = None
                cache.move_to_end(block)
            while len(cache) > REPLICAS * self.config.kv_blocks:
                cache.popitem(last=False)
        return hits * self.config.block_size / sum(call.tokenized.tokens for call in self.calls)


def _text(request, index):
    """Requests with equal leading blocks get equal leading text, a word for each token."""
    passages, left = [], max(1, request.input_tokens)
    for block in request.block_ids:
        passages.append((f"routing/block/{block}", tokens := min(left, BLOCK_TOKENS)))
        left -= tokens
    return made_up_text([*passages, (f"routing/request/{index}", left)])[1:]


def _session(request):
    """The traces name no sessions. Mooncake's first block is common, so the second tells."""
    if len(request.block_ids) < 2:
        return None
    return hashlib.sha256(b"%d" % request.block_ids[1]).hexdigest()[:16]


@dataclass(frozen=True)
class Score:
    p50_s: float
    p99_s: float
    hit_rate: float
    failed: int

    @classmethod
    def of(cls, outcomes):
        """A request that was rejected or failed has an infinite TTFT."""
        times = [outcome.ttft_s for outcome in outcomes]
        cached = sum(outcome.cached_tokens for outcome in outcomes)
        hit_rate = cached / (sum(outcome.prompt_tokens for outcome in outcomes) or 1)
        return cls(percentile(times, 50), percentile(times, 99), hit_rate, times.count(math.inf))

    def over(self, other):
        return {"P50": self.p50_s / other.p50_s, "P99": self.p99_s / other.p99_s}

    def describe(self, baseline):
        p50, p99 = self.over(baseline).values()
        return (
            f"P50 {self.p50_s * 1e3:6.0f} ms ({p50:.3f})  P99 {self.p99_s * 1e3:6.0f} ms "
            f"({p99:.3f})  hit rate {self.hit_rate:5.1%}  failed {self.failed}"
        )


def add_arguments(parser):
    parts = [*POLICIES, "sockets"]
    parser.add_argument("traces", type=Path, help=f"a folder with {MOONCAKE} and {AZURE}")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--loads", nargs="+", type=float, default=(0.5, 0.7, 0.9))
    parser.add_argument("--requests", type=int, help="the first so many of each trace")
    parser.add_argument("--seeds", type=int, default=5)


async def run(options):
    targets = []
    for name in options.only:
        if name == "sockets":
            targets += await _over_sockets(options)
        else:
            targets += _on_the_virtual_clock(name, options)
    return targets


def _on_the_virtual_clock(name, options):
    workload, baseline = Workload(name, options.traces, options.requests), POLICIES[name][0]
    capacity, ideal = workload.round_robin_capacity(), workload.ideal_hit_rate()
    gc.freeze()  # or each collection walks every prompt
    print(f"\n{name}: {len(workload.calls):,} requests, ratios to {baseline}")
    print(f"round robin's capacity {capacity:.2f} a second, ideal hit rate {ideal:.1%}")
    for load, gateways in ((load, gateways) for load in options.loads for gateways in GATEWAYS):
        case, scores = f"{name}, load {load:.0%}, gateways {gateways}", {}
        for policy in POLICIES[name]:
            scores[policy] = workload.replay(policy, load * capacity, gateways, options.seeds)
            print(f"{case}  {policy:11}  {scores[policy].describe(scores[baseline])}", flush=True)
        has_nothing_to_gain = baseline == "least_load"
        for which, ratio in scores["prefix"].over(scores[baseline]).items():
            met = ratio <= MOST_OVER_LEAST_LOAD if has_nothing_to_gain else ratio < 1
            yield target(f"{case}: {which} over {baseline}'s", ratio, met)
        if not has_nothing_to_gain:
            share = scores["prefix"].hit_rate / ideal
            yield target(f"{case}: hit rate over the ideal", share, share >= SHARE_OF_IDEAL)
    gc.unfreeze()


async def _over_sockets(options):
    workload = Workload("mooncake", options.traces, options.requests or _SOCKET_REQUESTS)
    capacity, targets = workload.round_robin_capacity(), []
    print(f"\nsockets: {len(workload.calls):,} requests of mooncake, ratios to {ROUTER}")
    for load in options.loads:
        case, per_s = f"sockets, load {load:.0%}", load * capacity
        ours, peers = await _race(workload, per_s)
        print(f"{case}  {ROUTER}  {peers.describe(peers)}")
        print(f"{case}  tailgate     {ours.describe(peers)}", flush=True)
        blind = workload.replay("round_robin", per_s, gateways=1, seeds=options.seeds)
        if peers.failed or peers.hit_rate <= _ROUTES_BY_PREFIX * blind.hit_rate:
            raise BrokenRun(f"{ROUTER} failed requests, or did not route by prefix")
        for which, ratio in ours.over(peers).items():
            targets.append(target(f"{case}: {which} over {ROUTER}'s", ratio, ratio <= 1))
    return targets


async def _race(workload, per_s):
    """The scores of tailgate and of vllm-router."""
    arrivals = [
        Arrival(at_s, _chat(_text(request, index), max(1, request.output_tokens)))
        for index, (at_s, request) in enumerate(
            zip(workload.times(per_s), workload.trace, strict=True)
        )
    ]
    with Stack() as stack:
        flag = f"--block-size={workload.config.block_size}"
        _, urls = await stack.simulate(flag, replicas=REPLICAS)
        _, port, _ = await stack.serve(*(f"--upstream={url}" for url in urls))
        _, urls = await stack.simulate(flag, replicas=REPLICAS)
        peer = await stack.route(ROUTER, urls, policy="cache_aware")
        await asyncio.sleep(_FIND_REPLICAS_S)
        both = (f"http://{HOST}:{port}", peer.url)
        return await asyncio.gather(*(_send(url, arrivals) for url in both))


def _chat(prompt, tokens):
    body = {"model": "sim", "messages": [{"role": "user", "content": prompt}], "stream": True}
    body |= {"stream_options": {"include_usage": True}, "max_tokens": tokens, "ignore_eos": True}
    return json.dumps(body).encode()


async def _send(url, arrivals):
    duration_s = arrivals[-1].at_s + _REQUEST_TIMEOUT_S
    limits = Limits(
        requests=len(arrivals), duration_s=duration_s, request_timeout_s=_REQUEST_TIMEOUT_S
    )
    results = await LoadRun(url, run="routing", limits=limits).send(arrivals)
    served = [
        Outcome(result.input_tokens, None, result.ttft_ms / 1e3, result.cached_tokens)
        for result in results
        if not result.error
    ]
    return Score.of(served + [Outcome(0)] * (len(arrivals) - len(served)))
