"""Soaks a gateway in traffic and faults, then kills gateways. Exits 1 if a check fails."""

import argparse
import asyncio
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import uvloop

from benchmarks.client import BrokenRun
from benchmarks.soak import report
from benchmarks.soak.checks import CHECKS
from benchmarks.soak.kills import KILL_CHECKS, kill_repeatedly
from benchmarks.soak.run import soak
from benchmarks.soak.stage import Stage

_ISOLATE = ("unshare", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


def lacking():
    if not (shutil.which("initdb") or any(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
        return "PostgreSQL: apt-get install postgresql"
    if not all(map(shutil.which, ("unshare", "ip", "mount"))):
        return "Linux with unshare, mount and ip: apt-get install util-linux mount iproute2"
    if os.geteuid() or subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode:
        return "root, with the right to make network and mount namespaces"
    return None


async def run(options):
    began = time.monotonic()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)

    def say(line):
        print(f"{time.monotonic() - began:4.0f} s  {line}", flush=True)

    async with Stage(options.seed) as stage:
        observed = await soak(stage, options.requests, options.rate, say)
        print(*report.soak_figures(observed), sep="\n", flush=True)
        failures = list(report.failures(CHECKS, observed))
        stores = ("sqlite", "postgres") if options.kills else ()
        rounds = (kill_repeatedly(stage, name, options.kills, options.rate / 2) for name in stores)
        for killed in await asyncio.gather(*rounds):
            print(*report.kill_figures(killed), sep="\n")
            failures += report.failures(KILL_CHECKS, killed, f"after kill -9 with {killed.store}, ")
    say(
        "\n".join([f"{len(failures)} checks failed", *failures])
        if failures
        else "all checks passed"
    )
    return 1 if failures else 0


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000, help="at least so many")
    parser.add_argument("--rate", type=int, default=700, help="requests a second, at most")
    parser.add_argument("--kills", type=int, default=10, help="for each kind of store")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rate < 1 or options.kills < 0:
        parser.error("--rate must be at least 1, and --kills at least 0")
    if not options.isolated:
        if needed := lacking():
            parser.exit(2, f"The soak needs {needed}\n")
        again = [sys.executable, "-m", "benchmarks.soak", "--isolated", *sys.argv[1:]]
        os.execvp(_ISOLATE[0], [*_ISOLATE, *again])
    gc.set_threshold(50_000, 50, 1000)  # a full collection of all that was seen would stall clients
    try:
        return uvloop.run(run(options))
    except* (BrokenRun, httpx2.HTTPError) as broken:
        parser.exit(1, f"FAILED: the run could not go on: {broken.exceptions[0]!r}\n")


if __name__ == "__main__":
    sys.exit(main())
