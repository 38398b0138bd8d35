"""The traffic that routing.py replays, and the two yardsticks that need no router."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, replace
from random import Random

from benchmarks.virtual_fleet import KEY, Call
from tailgate import sim
from tailgate.load.traces import BLOCK_TOKENS, TraceRequest
from tailgate.load.workloads import synthesize_prompt
from tailgate.prefix import PrefixTracker

REPLICAS = 8
SYSTEM = TraceRequest(0, 4 * BLOCK_TOKENS, 0, (-1, -2, -3, -4))


@dataclass(frozen=True)
class Workload:
    times: list[float]
    calls: list[Call]

    def arrivals(self, per_s, seed):
        """At that mean rate. The seed shuffles the requests that share a timestamp."""
        rng = Random(seed)
        stretch = len(self.times) / per_s / (self.times[-1] - self.times[0])
        order = sorted(range(len(self.times)), key=lambda n: (self.times[n], rng.random()))
        return [((self.times[n] - self.times[0]) * stretch, self.calls[n]) for n in order]


def without_reuse(trace):
    return [replace(request, block_ids=()) for request in trace]


def build(trace, block_size, system=None):
    """Prompts are fingerprinted once, from real text, and then serve every run."""
    tracker = PrefixTracker(KEY)
    head = [("system", [_text(system, 0)])] if system else []
    calls = []
    for index, request in enumerate(trace):
        prompt = tracker.read("sim", [*head, ("messages", [_text(request, index)])])
        ids = system.block_ids if system else request.block_ids
        tokens = request.input_tokens + (system.input_tokens if system else 0)
        tokenized = sim.Prompt.from_ids(ids, tokens, block_size)
        calls.append(Call(prompt, tokenized, max(1, request.output_tokens), _session(request)))
    return Workload([request.at_s for request in trace], calls)


def _text(request, index):
    return synthesize_prompt(request, salt="routing", index=index).encode()


def _session(request):
    """The traces name no sessions. Mooncake's first block is common, so the second tells."""
    if len(request.block_ids) < 2:
        return None
    return hashlib.sha256(b"%d" % request.block_ids[1]).hexdigest()[:16]


def round_robin_capacity(workload, config):
    """Requests a second that replicas finish when dealt the whole workload in turn, at once."""
    clock = sim.VirtualClock()
    engines = sim.make_engines(clock, REPLICAS, config)
    for index, call in enumerate(workload.calls):
        engines[index % REPLICAS].submit(sim.Request(call.tokenized, call.output_tokens))
    clock.run()
    return len(workload.calls) / clock.now


def ideal_hit_rate(workload, config):
    """Of one LRU cache as large as all the replicas' together, which holds nothing but prompts."""
    cache, hits = OrderedDict(), 0
    for call in workload.calls:
        blocks = call.tokenized.blocks
        hits += next((n for n, block in enumerate(blocks) if block not in cache), len(blocks))
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > REPLICAS * config.kv_blocks:
            cache.popitem(last=False)
    return hits * config.block_size / sum(call.tokenized.tokens for call in workload.calls)
