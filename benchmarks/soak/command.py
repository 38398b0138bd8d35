"""Traffic through a real gateway while everything around it fails, and then kill -9.

It runs in network and mount namespaces of its own, so no request can leave, and the disk that
fills is nobody else's.
"""

import argparse
import asyncio
import gc
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.processes import BrokenRun
from benchmarks.results import target
from benchmarks.soak.checks import CHECKS, KILL_CHECKS, growth
from benchmarks.soak.runs import kill_repeatedly, soak
from benchmarks.soak.stage import Stage

_ISOLATE = ("unshare", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
_EXAMPLES = 5


def add_arguments(parser):
    parser.add_argument("--requests", type=int, default=200_000, help="at least so many")
    parser.add_argument("--rate", type=int, default=700, help="requests a second, at most")
    parser.add_argument("--kills", type=int, default=10, help="for each kind of store")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tls", action="store_true", help="on the data port, and to most replicas")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)


async def run(options):
    if not options.isolated:
        if needed := lacking():
            raise BrokenRun(f"the soak needs {needed}")
        os.execvp(_ISOLATE[0], [*_ISOLATE, sys.executable, *sys.orig_argv[1:], "--isolated"])
    gc.set_threshold(50_000, 50, 1000)  # a full collection of all that was seen would stall clients
    with Stage(options.seed, options.tls) as stage:
        await stage.set_up()
        observed = await soak(stage, options.requests, options.rate)
        print(*soak_figures(observed), sep="\n", flush=True)
        failed = list(failures(CHECKS, observed))
        stores = ("sqlite", "postgres") if options.kills else ()
        rounds = (kill_repeatedly(stage, name, options.kills, options.rate / 2) for name in stores)
        for killed in await asyncio.gather(*rounds):
            print(*kill_figures(killed), sep="\n")
            failed += failures(KILL_CHECKS, killed, f"after kill -9 with {killed.store}, ")
    print(*failed, sep="\n")
    return [target("no check fails", len(failed), not failed)]


def lacking():
    if not (shutil.which("initdb") or any(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
        return "PostgreSQL: apt-get install postgresql"
    if not all(map(shutil.which, ("unshare", "ip", "mount"))):
        return "Linux with unshare, mount and ip: apt-get install util-linux mount iproute2"
    if os.geteuid() or subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode:
        return "root, with the right to make network and mount namespaces"
    return None


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def soak_figures(observed):
    yield f"clients saw: {_listed(Counter(seen.saw for seen in observed.seen))}"
    yield f"records: {_listed(Counter(row.outcome for row in observed.spool))}"
    lag_ms = max((row.loop_lag_ms for row in observed.spool), default=0)
    yield f"the gateway's event loop was up to {lag_ms:,.0f} ms late"
    yield f"counted as dropped: {_listed(observed.dropped)}"
    for name, times in sorted(Counter(fault.name for fault in observed.faults).items()):
        hit = sum(fault.hit for fault in observed.faults if fault.name == name)
        yield f"{name}: {times} times, hit {hit:,} requests"
    for held in filter(None, (observed.before, observed.warm, observed.after)):
        yield (
            f"at rest after {held.requests:,} requests: {held.resident_bytes / 1e6:.1f} MB, "
            f"{held.blocks:,} blocks, {_listed(held.counts)}, series {held.series:,}"
        )
    resident, blocks = growth(observed.warm or observed.before, observed.after)
    when = "in the second half" if observed.warm else "while caches fill, so not judged"
    yield f"memory per request, {when}: {resident:+.0f} bytes, {blocks:+.3f} blocks"


def kill_figures(killed):
    lost_s = [seconds for kill in killed.kills for seconds in kill.lost_s]
    yield (
        f"{killed.store}: {len(killed.kills)} kills under traffic lost {len(lost_s):,} of "
        f"{sum(kill.answered for kill in killed.kills):,} records, "
        f"the oldest from {max(lost_s, default=0):.2f} s before"
    )


def failures(checks, observed, where=""):
    for check in checks:
        if breaches := list(check(observed)):
            name = check.__name__.replace("_", " ")
            examples = "".join(f"\n  {breach}" for breach in breaches[:_EXAMPLES])
            yield f"FAILED: {where}{name} ({len(breaches):,}){examples}"
