"""Microseconds to read a prompt and look it up, and the memory of a full tracker."""

import json
import random
import statistics
import time
import tracemalloc

import msgspec

from tailgate.prefix import PrefixTracker
from tailgate.wire.prompt import prompt_parts

REPLICAS = 100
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


SYSTEM, LONG_SYSTEM, TOOLS = text(2000), text(99_000), [tool(n) for n in range(40)]
SHAPES = {
    "300 B": lambda: chat(SYSTEM[:100], [200]),
    "3 kB": lambda: chat(SYSTEM, [1000]),
    "100 kB, one message": lambda: chat(SYSTEM, [98_000]),
    "100 kB, 100 messages": lambda: chat(SYSTEM, [980] * 100),
    "100 kB, 400 messages": lambda: chat(SYSTEM, [245] * 400),
    "100 kB, 1,000 messages": lambda: chat(SYSTEM, [98] * 1000),
    "100 kB, 40 tools and 50 messages": lambda: chat(SYSTEM, [1150] * 50, TOOLS),
    "100 kB system prompt": lambda: chat(LONG_SYSTEM, [1000]),
    "100 kB system prompt with a timestamp": lambda: chat(f"{rng.random()} {LONG_SYSTEM}", [1000]),
    "500 kB, one message": lambda: chat(SYSTEM, [498_000]),
}


def time_shape(make):
    tracker = PrefixTracker(b"key")
    deciding, afterwards = [], []
    for n in range(5 * REPLICAS):
        fields = msgspec.json.decode(json.dumps(make()), type=dict[str, msgspec.Raw])
        start = time.perf_counter()
        prompt = tracker.read("m", prompt_parts("chat", fields))
        tracker.warm(prompt, n)
        decided = time.perf_counter()
        visit = tracker.dispatched(prompt, f"r{n % REPLICAS}", n)
        tracker.finished(visit, prompt.size // 4, visit.warm_bytes // 4, n)
        prompt.stored()
        deciding.append(decided - start)
        afterwards.append(time.perf_counter() - decided)
    return [statistics.median(times[REPLICAS:]) * 1e6 for times in (deciding, afterwards)]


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


def huge_ms(messages):
    fields = {"messages": msgspec.Raw(messages)}
    start = time.perf_counter()
    PrefixTracker(b"key").read("m", prompt_parts("chat", fields))
    return (time.perf_counter() - start) * 1e3


def main():
    # Rounds are spread out and the best is kept, because a shared machine is slow in spells.
    rounds = [[time_shape(make) for make in SHAPES.values()] for _ in range(5)]
    print(f"{'median µs':40} {'read + warm':>12} {'the rest':>9}")
    for name, *results in zip(SHAPES, *rounds, strict=True):
        print("{:40} {:12.0f} {:9.0f}".format(name, *min(results)))
    for count in (1, 100_000):
        message = {"role": "user", "content": "x" * (64_000_000 // count)}
        print(
            f"64 MB in {count:,} messages: {huge_ms(msgspec.json.encode([message] * count)):.0f} ms"
        )
    for size in (100, 20_000):
        held, peak = memory_mb(size, 100_000)
        print(f"100,000 distinct prompts of {size:,} bytes: {held:.0f} MB held, {peak:.0f} MB peak")


if __name__ == "__main__":
    main()
