"""What a huge prompt, a large fleet's metrics and a retention sweep do to running streams.

Exits 1 if a target is missed, and 2 if a run was broken.
"""

import argparse
import asyncio
import fcntl
import os
import shutil
import struct
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import results
from benchmarks.client import Reply
from benchmarks.gaps import lengths_ms, streams_during, window_of
from benchmarks.large_store import store_in
from benchmarks.processes import BrokenRun, fetch
from benchmarks.routes import DIRECT, TAILGATE
from benchmarks.stack import REPLICAS, Stack

ADDS_UNDER_MS = 10
STREAMS, TOKEN_MS = 100, 25
PROMPT_BYTES, TURNS = 4_000_000, 2001
FLEET = 100
_LEAST_GAPS = 1000
_PAUSE_S = 0.21  # no multiple of the time between tokens
_QUIET_S = 3
_SWEEP_S = 10
_WITHIN_S = 300
_SERIES_OF_A_REPLICA = {
    b"gen_ai_server_time_to_first_token_seconds_count": 2,  # hit and miss
    b"gen_ai_server_time_per_output_token_seconds_count": 1,
    b"gen_ai_server_request_duration_seconds_count": 1,
    b"tailgate_chunk_gap_seconds_count": 1,
    b"tailgate_engine_queue_seconds_count": 1,
    b"tailgate_output_tokens_total": 1,
    b"tailgate_engine_running_requests": 1,
}
# SQLite's file format puts the locks for writing and for checkpoints at these bytes of `-shm`.
_FLOCK = "hhqqi4x"
_WRITERS_LOCKS = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 120, 2, 0)


@dataclass
class Effect:
    name: str
    quiet_ms: list
    disturbed_ms: list
    windows: list
    is_judged: bool = True

    def judge(self):
        if min(len(self.quiet_ms), len(self.disturbed_ms)) < _LEAST_GAPS:
            raise BrokenRun(f"{self.name}: too few gaps for a P99")
        added = results.percentile(self.disturbed_ms, 99) - results.percentile(self.quiet_ms, 99)
        return results.target(f"under {ADDS_UNDER_MS}", added, added < ADDS_UNDER_MS)


async def effect_of(name, route, actions, is_judged=True):
    """Each blocking action runs in a thread. The quiet spell is first, out of their aftermath."""

    async def act():
        quiet, disturbed = await window_of(asyncio.sleep(_QUIET_S)), []
        for action in actions:
            await asyncio.sleep(_PAUSE_S)
            disturbed.append(await window_of(asyncio.to_thread(action)))
        return [quiet], disturbed

    gaps, (quiet, disturbed) = await streams_during(route, STREAMS, act())
    await route.settle()
    return Effect(name, lengths_ms(gaps, quiet), lengths_ms(gaps, disturbed), disturbed, is_judged)


async def quiet_gaps_ms(route):
    gaps, window = await streams_during(route, STREAMS, window_of(asyncio.sleep(_QUIET_S)))
    return lengths_ms(gaps, [window]), window


async def huge_prompts(stack, options):
    def send(route, seed, body):
        answer = fetch(route.port, "/v1/chat/completions", body)
        Reply(seed, 1, status=200, pieces=[answer]).verify()

    urls = stack.replay(TOKEN_MS, TOKEN_MS)
    gateway, direct = stack.route(TAILGATE, urls), stack.route(DIRECT, urls)
    stack.keep_scraping(gateway)
    for name, route, turns in (
        ("A 4 MB prompt in one message", gateway, 1),
        (f"A 4 MB prompt in {TURNS:,} messages", gateway, TURNS),
        ("The latter, with no gateway", direct, TURNS),
    ):
        requests = [route.prompts.next(1, PROMPT_BYTES, turns) for _ in range(options.repeats)]
        route.requests += len(requests)
        sends = [partial(send, route, *request) for request in requests]
        yield await effect_of(name, route, sends, is_judged=route is gateway)


async def fill_series(gateway):
    async def visit(replica, connection):
        pinned = f"x-tailgate-replica: r{replica}\r\n"
        for _ in range(12):  # more than there are system prompts, so some hit
            (await gateway.stream(connection, 3, prompt_bytes=1700, headers=pinned)).verify()

    async with gateway.connections(FLEET) as opened:
        await asyncio.gather(*map(visit, range(FLEET), opened))
    await gateway.settle()
    page = fetch(gateway.metrics_port, "/metrics")
    for name, each in _SERIES_OF_A_REPLICA.items():
        if (count := page.count(b"\n%b{" % name)) < each * FLEET:
            raise BrokenRun(f"{name.decode()} has only {count} series")
    return page.count(b"\n")


async def large_fleet(stack, options):
    with Stack() as apart:
        of_few, _ = await quiet_gaps_ms(apart.route(TAILGATE, apart.replay(TOKEN_MS, TOKEN_MS)))
    gateway = stack.route(TAILGATE, stack.replay(TOKEN_MS, TOKEN_MS, FLEET))
    lines = await fill_series(gateway)
    of_many, window = await quiet_gaps_ms(gateway)
    yield Effect(f"Polling {FLEET} replicas in place of {REPLICAS}", of_few, of_many, [window])
    name = f"A scrape of {FLEET} replicas, {lines:,} lines"
    yield await effect_of(name, gateway, [gateway.scrape] * options.repeats)


async def windows_of_writing(store, seconds):
    """When the gateway held the store's locks. The sweep rests in between, which would dilute."""
    windows, was_locked = [], False
    with Path(f"{store}-shm").open("rb") as locks:
        before = began = time.perf_counter()
        while before < began + seconds:
            await asyncio.sleep(0.002)
            kind, *_ = struct.unpack(_FLOCK, fcntl.fcntl(locks, fcntl.F_GETLK, _WRITERS_LOCKS))
            now, is_locked = time.perf_counter(), kind != fcntl.F_UNLCK
            if is_locked or was_locked:
                windows.append((windows.pop()[0] if was_locked else before, now))
            before, was_locked = now, is_locked
    return windows


async def sweep(stack, options):
    def swept():
        return gateway.query("SELECT min(rowid) - 1 FROM records")[0][0]

    async def watch():
        before = swept()
        return await windows_of_writing(store, _SWEEP_S), swept() - before

    store = store_in(options.keep or stack.folder, options.records)
    if options.keep:
        store = Path(shutil.copy(store, stack.folder))
    urls = stack.replay(TOKEN_MS, TOKEN_MS)
    gateway = stack.route(TAILGATE, urls, store=store, retention="10m")
    stack.keep_scraping(gateway)
    gaps, (windows, deleted) = await streams_during(gateway, STREAMS, watch())
    if deleted < options.records // 100:
        raise BrokenRun(f"the sweep deleted only {deleted} records")
    gateway.keep_records_for("3650d")
    gateway.proxy.wait_for_log("settings reloaded")
    quiet_ms, _ = await quiet_gaps_ms(gateway)
    await gateway.settle()
    name = f"A sweep of {deleted:,} of {options.records:,} records"
    yield Effect(name, quiet_ms, lengths_ms(gaps, windows), windows)


DISTURBANCES = {"prompt": huge_prompts, "fleet": large_fleet, "sweep": sweep}


def row(effect):
    judged, figure = effect.judge(), results.figure
    lasted_ms = sum(end - start for start, end in effect.windows) / len(effect.windows) * 1000
    return [
        effect.name,
        f"{len(effect.windows)} of {figure(lasted_ms)} ms",
        f"{len(effect.disturbed_ms):,}",
        *(
            f"{figure(results.percentile(gaps, 99))}, {figure(max(gaps))}"
            for gaps in (effect.quiet_ms, effect.disturbed_ms)
        ),
        results.verdict(judged) if effect.is_judged else figure(judged["value"]),
    ]


async def benchmark(options):
    results.print_machine(results.machine())
    effects = []
    for name in options.only or DISTURBANCES:
        results.progress(name)
        with Stack() as stack:
            async with asyncio.timeout(_WITHIN_S + options.records / 1000):
                effects += [effect async for effect in DISTURBANCES[name](stack, options)]
    head = ["Disturbance", "Spells", "Gaps in them", "Quiet: P99, worst (ms)"]
    head += ["Disturbed: P99, worst (ms)", "Added to P99 (ms)"]
    results.print_table(head, list(map(row, effects)))
    return [effect.judge() for effect in effects if effect.is_judged]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=DISTURBANCES, action="append", help="may be repeated")
    parser.add_argument("--repeats", type=int, default=20, help="of each prompt, and of the scrape")
    parser.add_argument("--records", type=int, default=1_000_000, help="in the swept store")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse the store")
    options = parser.parse_args()
    if options.repeats < 10 or options.records < 200_000:
        parser.error("needs at least 10 repeats and 200,000 records")
    return results.exit_status(benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
