"""Does `tailgate load replay --records` reproduce the traffic that left the records?

Each workload is sent through a gateway to simulated replicas, as chat messages with answers of
random length. Its records are then replayed through a new gateway to new replicas. Both sides'
figures come from their gateway's records. Exits 1 if a target is missed.
"""

import argparse
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random

import uvloop

from benchmarks.processes import HOST, TAILGATE_COMMAND, Processes
from tailgate.load.results import percentile
from tailgate.load.sender import Limits, LoadRun
from tailgate.load.workloads import Arrival

HIT_RATE_POINTS, P99_SHARE = 5, 0.2
SYLLABLES = ("ka", "lo", "mi", "ren", "tus", "vo", "na", "pe", "shi", "dor")


def text(random, median_bytes, spread=0.5):
    size = round(random.lognormvariate(0, spread) * median_bytes)
    words = ("".join(random.choices(SYLLABLES, k=3)) for _ in range(size // 7 + 1))
    return " ".join(words)[:size]


def say(role, content):
    return {"role": role, "content": content}


def shared_system_prompts(random, count):
    systems = [say("system", text(random, 6000)) for _ in range(12)]
    for system in random.choices(systems, [1 / rank for rank in range(1, 13)], k=count):
        yield [system, say("user", text(random, 800, spread=1))]


def growing_conversations(random, count):
    system = say("system", text(random, 1200))
    talks = [[system] for _ in range(max(3, count // 20))]
    for _ in range(count):
        talk = talks.pop(random.randrange(len(talks) // 2))  # one that has waited a while
        talk = [*talk, say("user", text(random, 700))]
        yield talk
        talks.append(
            [system] if random.random() < 0.1 else [*talk, say("assistant", text(random, 500))]
        )


def questions_on_documents(random, count):
    """The shared part ends in the middle of a message."""
    documents = [text(random, 7000) for _ in range(count // 8)]
    for document in random.choices(documents, k=count):
        yield [say("user", f"{document}\n{text(random, 600)}")]


def no_sharing(random, count):
    for _ in range(count):
        yield [say("user", text(random, 3000, spread=0.8))]


WORKLOADS = (shared_system_prompts, growing_conversations, questions_on_documents, no_sharing)


async def send_original(url, model, workload, count, per_s, seed):
    random, at_s, arrivals = Random(seed), 0.0, []
    for messages in workload(random, count):
        body = json.dumps({"model": model, "messages": messages, "stream": True}).encode()
        arrivals.append(Arrival(at_s, body, {"x-tailgate-source": "app"}))
        at_s += random.expovariate(per_s)
    limits = Limits(requests=count, duration_s=at_s + 60)
    await LoadRun(url, run="original", limits=limits).send(arrivals)


@contextmanager
def gateway(store, seed, *engine_flags):
    with Processes() as processes:
        flags = ("--answer-tokens", 60, "--seed", seed, *engine_flags)
        upstreams = (f"--upstream={url}" for url in processes.simulate(*flags, replicas=3)[1])
        program, port, _ = processes.serve("--records", store, "--no-access-log", *upstreams)
        time.sleep(1)  # for it to learn what its replicas are
        yield f"http://{HOST}:{port}"
        program.stop()


def figures(store, run):
    query = "SELECT input_tokens, cached_tokens, ttft_ms, total_ms FROM records WHERE run = ?"
    with closing(sqlite3.connect(store)) as db:
        inputs, cached, ttft, total = zip(*db.execute(query, [run]), strict=True)
    return 100 * sum(cached) / sum(inputs), percentile(ttft, 99), percentile(total, 99)


def compare(workload, options, folder):
    original, replayed, blind = (Path(folder, f"{name}.db") for name in "abc")
    with gateway(original, options.seed) as url:
        uvloop.run(
            send_original(url, "sim", workload, options.requests, options.rate, options.seed)
        )
    source = original
    if options.stock:
        with (
            closing(sqlite3.connect(original)) as db,
            closing(sqlite3.connect(blind)) as copy,
            copy,
        ):
            db.backup(copy)
            copy.execute("UPDATE records SET cached_tokens = NULL")
        source = blind
    with gateway(replayed, options.seed + 1) as url:
        command = [
            *TAILGATE_COMMAND,
            "load",
            "replay",
            "--url",
            url,
            "--model",
            "sim",
            "--label",
            "replay",
        ]
        command += ["--records", source, "--requests", str(options.requests)]
        subprocess.run(command, check=True, capture_output=True)
    (hit, *p99s), (hit_again, *p99s_again) = (
        figures(original, "original"),
        figures(replayed, "replay"),
    )
    cells = [workload.__name__.replace("_", " "), f"{hit:.1f}%, {hit_again:.1f}%"]
    pairs = list(zip(p99s, p99s_again, strict=True))
    cells += [f"{was:.0f}, {now:.0f} ({now / was - 1:+.0%})" for was, now in pairs]
    print(f"| {' | '.join(cells)} |", flush=True)
    close = all(abs(now / was - 1) <= P99_SHARE for was, now in pairs)
    return close and abs(hit - hit_again) <= HIT_RATE_POINTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=25, help="requests a second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--stock",
        action="store_true",
        help="hide the cached tokens from the replay, as stock vLLM does",
    )
    options = parser.parse_args()
    print("| original, replay | hit rate | TTFT P99, ms | total P99, ms |\n|---|--:|--:|--:|")
    met = []
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            met.append(compare(workload, options, folder))
    verdict = "met" if all(met) else "MISSED"
    print(f"\nHit rate within {HIT_RATE_POINTS} points and P99 within {P99_SHARE:.0%}: {verdict}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
