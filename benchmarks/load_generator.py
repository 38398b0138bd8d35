"""How late the load generator sends while it holds many streams on one core.

The simulator gives every stream its token in the same instant, as an engine's step does, which is
the hard case. It runs on another core. Exits 1 if a median of rounds misses the target.
"""

import argparse
import os
import resource
import statistics
import sys
import time
from random import Random

import uvloop

from benchmarks.processes import Processes
from tailgate.load.results import percentile
from tailgate.load.sender import TOLERATED_LATENESS_MS, Limits, LoadRun, prepared_for_load
from tailgate.load.traces import TraceRequest
from tailgate.load.workloads import replay

STREAM_S = 8
PROMPT_TOKENS = 1000


def most_open(results):
    changes = [(r.at_s, 1) for r in results] + [(r.at_s + r.total_ms / 1e3, -1) for r in results]
    count = 0
    return max(count := count + change for _, change in sorted(changes))


def one_round(url, streams, tokens_per_s, seconds, seed):
    random, count = Random(seed), round(streams / STREAM_S * seconds)
    times = sorted(random.uniform(0, seconds) for _ in range(count))
    trace = [TraceRequest(at_s, PROMPT_TOKENS, STREAM_S * tokens_per_s) for at_s in times]
    limits = Limits(requests=count, duration_s=seconds, request_timeout_s=60, in_flight=4 * streams)
    run = LoadRun(url, run="generator", limits=limits)
    with prepared_for_load():
        cpu_s, preempted = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        results = uvloop.run(run.send(replay(trace, model="sim", salt=str(seed))))
        cpu_s = time.process_time() - cpu_s
        preempted = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw - preempted
    if failed := sum(result.error is not None for result in results):
        sys.exit(f"{failed} of {count} requests failed")
    late = [result.late_ms for result in results]
    tokens = sum(result.output_tokens for result in results)
    print(
        f"| {tokens_per_s} | {most_open(results)} | {count} | {percentile(late, 50):.2f} "
        f"| {percentile(late, 99):.2f} | {max(late):.1f} | {cpu_s / tokens * 1e6:.1f} "
        f"| {preempted} |",
        flush=True,
    )
    return percentile(late, 99)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--tokens-per-s", type=int, nargs="+", default=[20, 40])
    parser.add_argument("--seconds", type=float, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    *others, own = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {own})
    print(
        "| tokens/s a stream | most open | requests | send error P50, ms | P99 | worst "
        "| CPU µs a token | times preempted |\n" + "|--:" * 8 + "|"
    )
    medians = []
    for rate in options.tokens_per_s:
        with Processes() as processes:
            simulator, (url,) = processes.simulate("--flat", "--tpot-ms", 1000 / rate)
            simulator.pin(others or {own})
            rounds = range(options.rounds)
            p99s = [one_round(url, options.streams, rate, options.seconds, n) for n in rounds]
        medians.append(statistics.median(p99s))
    met = max(medians) < TOLERATED_LATENESS_MS
    print(f"\nP99 under {TOLERATED_LATENESS_MS:g} ms: {'met' if met else 'MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
