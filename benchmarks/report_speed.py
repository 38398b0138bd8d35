"""How `report` and `explain` cope with a large store, and what they do to a gateway beside them.

Run it as `python -m benchmarks.report_speed`. Exits 1 if a target is missed, and 2 if a run was
broken.
"""

import argparse
import asyncio
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import uvloop

from benchmarks.gaps import lengths_ms, streams_during, window_of
from benchmarks.large_store import cut_back, last_row, slow_request_in, store_in
from benchmarks.processes import TAILGATE_COMMAND, BrokenRun
from benchmarks.routes import TAILGATE, Stack

REPORT_UNDER_S = 15
REPORT_UNDER_MB = 2000
EXPLAIN_UNDER_S = 1.5
MOST_GROWTH = 1.5  # of the time per record, from a tenth of the records to all
TOKEN_MS = 25
ADDED_GAP_UNDER_MS = TOKEN_MS
_STREAMS = 20
_QUIET_S = 5


@dataclass
class Usage:
    wall_s: float
    cpu_s: float
    peak_mb: float


@dataclass
class Disturbance:
    quiet_gaps_ms: list
    busy_gaps_ms: list
    lost: int
    log_mb: float


def timed(*arguments):
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        command = [*TAILGATE_COMMAND, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise BrokenRun(f"{arguments[0]} exited {process.returncode}:\n{output.read()[-2000:]}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(wall_s, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def report(store):
    return timed("report", "--records", store, "--html", store.with_suffix(".html"))


def explain(store):
    return timed("explain", slow_request_in(store), "--records", store)


def repeated(command, store, runs):
    """The median of the times, and the highest peak."""
    usages = [command(store) for _ in range(runs)]
    wall_s, cpu_s = median(u.wall_s for u in usages), median(u.cpu_s for u in usages)
    return Usage(wall_s, cpu_s, max(u.peak_mb for u in usages))


async def gaps_ms_during(gateway, work):
    gaps, window = await streams_during(gateway, _STREAMS, window_of(work))
    return lengths_ms(gaps, [window])


async def disturbance(store):
    with Stack() as stack:
        gateway = stack.route(TAILGATE, stack.replay(TOKEN_MS, TOKEN_MS), store=store)
        before = last_row(store)
        quiet = await gaps_ms_during(gateway, asyncio.sleep(_QUIET_S))
        commands = asyncio.to_thread(lambda: (report(store), explain(store)))
        busy = await gaps_ms_during(gateway, commands)
        await asyncio.sleep(2)  # within which a record must be visible
        lost = gateway.requests - (last_row(store) - before)
        log_mb = Path(f"{store}-wal").stat().st_size / 1e6
        return Disturbance(quiet, busy, lost, log_mb)


def p99(values):
    return quantiles(values, n=100)[-1]


def judge(small, large, explained, beside):
    """Each target as (what, value, the limit that it must stay under)."""
    added_ms = p99(beside.busy_gaps_ms) - p99(beside.quiet_gaps_ms)
    return [
        ("report: time (s)", large.wall_s, REPORT_UNDER_S),
        ("report: peak memory (MB)", large.peak_mb, REPORT_UNDER_MB),
        ("report: growth of the time per record", large.wall_s / small.wall_s / 10, MOST_GROWTH),
        ("explain: time (s)", explained.wall_s, EXPLAIN_UNDER_S),
        ("gateway: records lost or late", beside.lost, 1),
        ("gateway: added P99 token gap (ms)", added_ms, ADDED_GAP_UNDER_MS),
    ]


def measure(folder, count, runs):
    usages = []
    for size in (count // 10, count):
        store = store_in(folder, size)
        for command in (report, explain):
            usages.append(usage := repeated(command, store, runs))
            print(
                f"{command.__name__:8}{size:>10,} records {usage.wall_s:6.2f} s, "
                f"CPU {usage.cpu_s:6.2f} s, peak {usage.peak_mb:5,.0f} MB, "
                f"load average {os.getloadavg()[0]:.1f}",
                flush=True,
            )
    kept = last_row(store)
    try:
        beside = uvloop.run(disturbance(store))
    finally:
        cut_back(store, kept)
    for name, gaps in (("alone", beside.quiet_gaps_ms), ("beside both", beside.busy_gaps_ms)):
        print(f"token gaps {name}: P99 {p99(gaps):.1f} ms, longest {max(gaps):.1f} ms")
    print(f"the store's log grew to {beside.log_mb:.1f} MB\n")
    small, _, large, explained = usages
    return judge(small, large, explained, beside)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="in the larger store")
    parser.add_argument("--runs", type=int, default=3, help="of each command")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse the stores")
    arguments = parser.parse_args()
    if arguments.records < 10_000 or arguments.runs < 1:
        parser.error("needs at least 10,000 records and one run")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            targets = measure(arguments.keep or Path(scratch), arguments.records, arguments.runs)
    except BrokenRun as error:
        print(f"broken run: {error}", file=sys.stderr)
        return 2
    for what, value, limit in targets:
        print(f"{what:40}{value:9,.2f}  under {limit:<6,} {'met' if value < limit else 'MISSED'}")
    return 0 if all(value < limit for _, value, limit in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
