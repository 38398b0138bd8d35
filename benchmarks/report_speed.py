"""Can `report` cope with a fleet's week, and does it disturb a gateway on the same store?

The week has one incident of ten minutes. The first report diagnoses every hour and leaves their
digests in the store. The later ones find the hours known.
"""

import asyncio
import json
import multiprocessing
import os
import sqlite3
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.gaps import lengths_ms, streams_during, window_of
from benchmarks.large_store import INCIDENT, WEEK_HOURS, fill_with_a_week
from benchmarks.processes import (
    HOST,
    TAILGATE_COMMAND,
    BrokenRun,
    Processes,
    comes_true,
    fetch,
    free_ports,
    query,
)
from benchmarks.results import percentile, print_table, progress, target
from benchmarks.routes import TAILGATE, Stack
from tailgate.store.records import RecordStore

REPORT_UNDER_S, REPORT_UNDER_MB = 10, 1000
EXPLAIN_UNDER_S = 1.5
PAGE_UNDER_S = 2
DATED_WITHIN = timedelta(minutes=1)
TOKEN_MS = 25
_STREAMS = 20
_QUIET_S = 5
_HOURS_BESIDE_A_GATEWAY = 4


@dataclass
class Usage:
    wall_s: float
    cpu_s: float
    peak_mb: float
    printed: str = ""
    server_cpu_s: float | None = None


def add_arguments(parser):
    parser.add_argument("--records", type=int, default=10_000_000, help="of about 1 kB each")
    parser.add_argument("--runs", type=int, default=3, help="once the hours are known")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse the store")
    parser.add_argument("--postgres", metavar="URL", help="on this machine, to fill or to reuse")


async def run(options):
    with tempfile.TemporaryDirectory() as scratch:
        url = options.postgres or (options.keep or Path(scratch)) / f"{options.records}.db"
        progress(f"filling the store with {options.records:,} records, unless it has them")
        # It gets a process of its own, because a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
            builder.submit(fill_with_a_week, url, options.records).result()
        report = ("report", "--records", url, "--json", "--html", Path(scratch, "report.html"))
        usages, measured = {}, partial(_measured, options.postgres)
        if new_hours := WEEK_HOURS - sum(1 for _ in RecordStore(str(url)).digests(None, None)):
            progress("the first report")
            usages[f"report, {new_hours} hours new"] = measured(1, *report)
        usages["report"] = measured(options.runs, *report)
        found = json.loads(usages["report"].printed)
        explain = ("explain", found["slowest"][0]["record_id"], "--records", url)
        usages["explain"] = measured(options.runs, *explain)
        usages["first page"] = await first_page(url)
        columns = ("wall s", "CPU s", "PostgreSQL's CPU s", "peak MB")
        rows = [(name, u.wall_s, u.cpu_s, u.server_cpu_s, u.peak_mb) for name, u in usages.items()]
        print_table((f"{options.records:,} records", *columns), rows)
        targets = [*judge_usage(usages), *judge_report(found, options.records)]
        return targets if options.postgres else [*targets, *await _beside(url, report, explain)]


async def first_page(url):
    """Of a UI that has just started, so it includes what is loaded only once."""
    with Processes() as processes:
        (port,) = free_ports(1)
        flags = ("--records", url, "--listen", f"{HOST}:{port}")
        ui = processes.start("ui", *TAILGATE_COMMAND, "ui", *flags)
        await ui.wait_for_port(port, "/healthz")
        began, cpu_s = time.perf_counter(), ui.cpu_s()
        await fetch(port, "/")
        return Usage(time.perf_counter() - began, ui.cpu_s() - cpu_s, ui.resident_mb())


def timed(*arguments):
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        command = [*TAILGATE_COMMAND, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=printed, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        printed.seek(0)
        errors.seek(0)
        if process.returncode:
            raise BrokenRun(f"{arguments[0]} exited {process.returncode}:\n{errors.read()[-2000:]}")
        peak_mb = usage.ru_maxrss * 1024 / 1e6
        return Usage(wall_s, usage.ru_utime + usage.ru_stime, peak_mb, printed.read())


def _server_cpu_s(postgres):
    """Of its connections that have ended."""
    import psycopg

    with psycopg.connect(postgres) as db:
        times = psutil.Process(db.info.backend_pid).parent().cpu_times()
    return times.children_user + times.children_system


def _measured(postgres, runs, *arguments):
    """The median of the times, and the highest peak."""
    before_s = postgres and _server_cpu_s(postgres)
    usages = [timed(*arguments) for _ in range(runs)]
    server_s = postgres and (_server_cpu_s(postgres) - before_s) / runs
    wall_s, cpu_s = median(u.wall_s for u in usages), median(u.cpu_s for u in usages)
    return Usage(wall_s, cpu_s, max(u.peak_mb for u in usages), usages[0].printed, server_s)


def judge_usage(usages):
    peak_mb = max(usage.peak_mb for usage in usages.values())
    report_s, explain_s = usages["report"].wall_s, usages["explain"].wall_s
    yield target(f"peak memory under {REPORT_UNDER_MB} MB", peak_mb, peak_mb < REPORT_UNDER_MB)
    yield target(
        f"report of known hours under {REPORT_UNDER_S} s", report_s, report_s < REPORT_UNDER_S
    )
    yield target(f"explain under {EXPLAIN_UNDER_S} s", explain_s, explain_s < EXPLAIN_UNDER_S)
    page_s = usages["first page"].wall_s
    yield target(f"the UI's first page under {PAGE_UNDER_S} s", page_s, page_s < PAGE_UNDER_S)


def judge_report(found, count):
    yield target("requests counted", found["requests"], found["requests"] == count)
    faults = [finding for finding in found["findings"] if finding["kind"] == "system"]
    places = [(fault["cause"], fault["where"].get("replica")) for fault in faults]
    yield target(
        "the incident alone is found", places, places == [("slow_replica", INCIDENT.replica)]
    )
    start = datetime.fromisoformat(found["from"]).replace(minute=0, second=0, microsecond=0)
    for key, truth in (("began", INCIDENT.since), ("ended", INCIDENT.until)):
        if faults:
            error = abs(datetime.fromisoformat(faults[0][key] or found["to"]) - start - truth)
            goal = f"when it {key}, off by under {DATED_WITHIN.seconds} s"
            yield target(goal, error.total_seconds(), error < DATED_WITHIN)


def judge_gateway(quiet_gaps_ms, busy_gaps_ms, lost):
    added_ms = percentile(busy_gaps_ms, 99) - percentile(quiet_gaps_ms, 99)
    yield target("records that the gateway lost", lost, not lost)
    yield target(f"added to its P99 token gap, under {TOKEN_MS} ms", added_ms, added_ms < TOKEN_MS)


async def _beside(store, *commands):
    """A few digests are deleted first, so that the report writes to the gateway's store too."""

    async def gaps_ms_during(work):
        gaps, window = await streams_during(gateway, _STREAMS, window_of(work))
        return lengths_ms(gaps, [window])

    def lost():
        return gateway.requests - len(query(store, "SELECT 1 FROM records WHERE rowid > ?", kept))

    ((kept,),) = query(store, "SELECT max(rowid) FROM records")
    latest = f"SELECT hour FROM tailgate_digests ORDER BY hour DESC LIMIT {_HOURS_BESIDE_A_GATEWAY}"
    _change(store, f"DELETE FROM tailgate_digests WHERE hour IN ({latest})")
    try:
        with Stack() as stack:
            gateway = await stack.route(
                TAILGATE, await stack.replay(TOKEN_MS, TOKEN_MS), store=store
            )
            quiet = await gaps_ms_during(asyncio.sleep(_QUIET_S))
            busy = await gaps_ms_during(asyncio.to_thread(lambda: [timed(*c) for c in commands]))
            await comes_true(lambda: not lost())
            return list(judge_gateway(quiet, busy, lost()))
    finally:  # The store may be used again.
        _change(store, f"DELETE FROM records WHERE rowid > {kept}; DELETE FROM fleet_events")


def _change(store, script):
    with closing(sqlite3.connect(store)) as db:
        db.executescript(script)
