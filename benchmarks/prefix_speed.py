"""Microseconds to fingerprint a prompt and pick its replica. Exits 1 if 100 kB takes too long."""

import random
import statistics
import sys
import time
import tracemalloc
from collections import deque

import msgspec
from virtual_fleet import VirtualFleet

from tailgate.fleet.replica import Result, RoutingRequest
from tailgate.fleet.signals import Signals
from tailgate.prefix import PrefixTracker
from tailgate.sim import EngineConfig
from tailgate.wire.prompt import prompt_parts

REPLICAS = 100
IN_FLIGHT, IN_PREFILL = 300, 20
TARGET_US = 400  # for 100 kB
rng = random.Random(1)
WORDS = ["".join(rng.choices("etaoinshrdlucm", k=rng.randint(2, 9))) for _ in range(3000)]
TEXT = "".join(
    rng.choice(WORDS) + rng.choice([" "] * 20 + [", ", ". ", ".\n"]) for _ in range(10**5)
)


def text(size):
    start = rng.randrange(len(TEXT) - size)
    return TEXT[start : start + size]


def chat(system, sizes, tools=()):
    messages = [{"role": "user", "content": text(size)} for size in sizes]
    return {"messages": [{"role": "system", "content": system}, *messages], "tools": tools}


def tool(number):
    properties = {f"p{n}": {"type": "string", "description": text(100)} for n in range(5)}
    function = {"name": f"t{number}", "description": text(250), "parameters": properties}
    return {"type": "function", "function": function}


def later_turn():
    return {"messages": [*rng.choice(HISTORIES), {"role": "user", "content": text(980)}]}


SYSTEM, LONG_SYSTEM, TOOLS = text(2000), text(99_000), [tool(n) for n in range(40)]
HISTORIES = [chat(SYSTEM, [980] * 99)["messages"] for _ in range(200)]
SHAPES = {
    "300 B": lambda: chat(SYSTEM[:100], [200]),
    "3 kB": lambda: chat(SYSTEM, [1000]),
    "100 kB, one message": lambda: chat(SYSTEM, [98_000]),
    "100 kB, 100 messages": lambda: chat(SYSTEM, [980] * 100),
    "100 kB, 100 messages, seen before": later_turn,
    "100 kB, 400 messages": lambda: chat(SYSTEM, [245] * 400),
    "100 kB, 1,000 messages": lambda: chat(SYSTEM, [98] * 1000),
    "100 kB, 40 tools and 50 messages": lambda: chat(SYSTEM, [1150] * 50, TOOLS),
    "100 kB system prompt": lambda: chat(LONG_SYSTEM, [1000]),
    "100 kB system prompt with a timestamp": lambda: chat(f"{rng.random()} {LONG_SYSTEM}", [1000]),
    "500 kB, one message": lambda: chat(SYSTEM, [498_000]),
}


def scrape(pool, now):
    for replica in pool.replicas:
        running = replica.inflight + rng.randrange(8)  # the rest are other gateways'
        signals = Signals(running, 0, rng.random() / 2, kv_capacity_tokens=400_000)
        pool.take_signals(replica, signals, now)


def time_shape(make):
    """From a split body to a lease, and the lease's end. Replicas have requests and signals."""
    (pool,) = VirtualFleet("prefix", EngineConfig(), REPLICAS).pools
    leases, deciding, ending = deque(), [], []
    for n in range(2 * IN_FLIGHT + 100):
        now = n / REPLICAS
        if n % REPLICAS == 0:
            scrape(pool, now)
        fields = msgspec.json.decode(msgspec.json.encode(make()), type=dict[str, msgspec.Raw])
        start = time.perf_counter()
        prompt = pool.tracker.read("m", prompt_parts("chat", fields))
        pool.request(RoutingRequest("m", prompt), now, leases.append)
        deciding.append(time.perf_counter() - start)
        leases[max(0, len(leases) - IN_PREFILL)].first_token()
        if len(leases) > IN_FLIGHT:
            lease = leases.popleft()
            served = Result("served", lease.demand.prompt.size // 4, lease.visit.warm_bytes // 4)
            start = time.perf_counter()
            pool.release(lease, served, now)
            lease.demand.prompt.stored()
            ending.append(time.perf_counter() - start)
    return statistics.median(deciding[IN_FLIGHT:]) * 1e6, statistics.median(ending) * 1e6


def memory_mb(size, prompts):
    tracemalloc.start()
    tracker = PrefixTracker(b"key")
    filler = text(size).encode()
    for n in range(prompts):
        prompt = tracker.read("m", [("messages", [b"%d" % n + filler])])
        tracker.finished(tracker.dispatched(prompt, f"r{n % 8}", n), size // 4, 0, n)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / 1e6, peak / 1e6


def main():
    # Rounds are spread out and the best is kept, because a shared machine is slow in spells.
    rounds = [[time_shape(make) for make in SHAPES.values()] for _ in range(5)]
    print(f"{'median µs':40} {'to a lease':>12} {'its end':>9}")
    best = {name: min(results) for name, *results in zip(SHAPES, *rounds, strict=True)}
    for name, (deciding, ending) in best.items():
        print(f"{name:40} {deciding:12.0f} {ending:9.0f}")
    for size in (100, 20_000):
        held, peak = memory_mb(size, 100_000)
        print(f"100,000 distinct prompts of {size:,} bytes: {held:.0f} MB held, {peak:.0f} MB peak")
    slow = [name for name in best if name.startswith("100 kB") and best[name][0] >= TARGET_US]
    for name in slow:
        print(f"MISSED {name}: not under {TARGET_US} µs")
    return 1 if slow else 0


if __name__ == "__main__":
    sys.exit(main())
