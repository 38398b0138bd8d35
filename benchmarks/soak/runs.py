"""The soak's two runs, and all that is observed of them.

In the first, one gateway lives through every fault. In the second, gateways are killed under
traffic, again and again on one store.
"""

import asyncio
import json
import random
import signal
import sqlite3
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.processes import BrokenRun, comes_true, query
from benchmarks.results import progress
from benchmarks.soak.clients import Seen, Traffic
from benchmarks.soak.counted_serve import COUNTS_FILE
from benchmarks.soak.faults import Fault, Faults
from benchmarks.soak.plans import DECK_SIZE
from benchmarks.soak.stage import Gateway, Row, count_in_file, rows_in_file, rows_in_postgres
from tailgate.net.connections import IDLE_CONNECTION_S, IDLE_TLS_CONNECTION_S

# The largest of the gateway's bounded caches is full after 50,000 requests.
CACHES_FULL_AFTER = 60_000
# The other labels have a few fixed values each, which appear as they first occur.
_OPEN_ENDED_LABELS = ("pool", "replica", "model", "template")
_SAMPLES = 5
_TRAFFIC_S = (1.3, 2.5)


@dataclass
class Held:
    """What the gateway holds while no request is open."""

    requests: int  # so far
    resident_bytes: int
    blocks: int  # of memory that Python has allocated: about one an object
    counts: dict[str, int]
    series: int = 0
    label_values: set[tuple[str, str]] = field(default_factory=set)


@dataclass
class Observed:
    seen: list[Seen]
    faults: list[Fault]
    spool: list[Row]
    postgres: list[Row]
    spans: Counter
    access_log: Counter
    dropped: dict[str, int]
    before: Held  # before any fault
    warm: Held | None  # at half time, in a run long enough to fill the caches by then
    after: Held
    log: str
    exit_code: int | None


def is_owed_a_record(seen):
    return seen.kind.client != "leaves_in_head"


async def soak(stage, requests, rate):
    spool, url = stage.disk.folder / "spool.db", stage.postgres.new_database()
    records = {"url": url, "spool": str(spool)}
    gateway = Gateway(stage, "gateway", records, stage.collector.env)
    await gateway.ready()
    traffic = Traffic(gateway.port, stage.seed, rate, stage.client_tls)
    faults = Faults(stage, gateway, records, traffic)
    is_long = requests >= 2 * CACHES_FULL_AFTER

    async def dropped():
        samples = await gateway.samples("tailgate_dropped_total")
        return {sample.labels["kind"]: int(sample.value) for sample in samples}

    async def is_all_delivered():
        owed, lost = sum(map(is_owed_a_record, traffic.seen)), await dropped()
        return (
            count_in_file(spool) + lost["records"] >= owed
            and stage.collector.traces.total() + lost["spans"] >= owed
            and await gateway.metric("tailgate_spool_backlog_records") == 0
        )

    def say_progress():
        progress(f"{traffic.sent:,} requests, {len(faults.done)} faults")

    async def rest(baseline):
        await comes_true(is_all_delivered)
        say_progress()
        idle_s = IDLE_TLS_CONNECTION_S if stage.client_tls else IDLE_CONNECTION_S
        return await held_at_rest(gateway, traffic.sent, idle_s, baseline)

    async def stretch(until):
        coming = faults.keep_coming(lambda: traffic.sent >= until, overflow=is_long)
        async with asyncio.TaskGroup() as group:
            inflicting = group.create_task(coming)
            group.create_task(traffic.flow(inflicting.done))
            while (await asyncio.wait([inflicting], timeout=60))[1]:
                say_progress()
        return await rest(before)

    await traffic.flow(lambda: traffic.sent >= DECK_SIZE)
    before = await rest(None)
    warm = await stretch(requests // 2) if is_long else None
    after = await stretch(requests)
    lost, exit_code = await dropped(), await gateway.program.stop()
    with gateway.program.output.open() as lines:
        access_log = Counter(json.loads(line)["request_id"] for line in lines)
    return Observed(
        seen=traffic.seen,
        faults=faults.done,
        spool=rows_in_file(spool),
        postgres=rows_in_postgres(url),
        spans=stage.collector.traces,
        access_log=access_log,
        dropped=lost,
        before=before,
        warm=warm,
        after=after,
        log=gateway.log,
        exit_code=exit_code,
    )


async def held_at_rest(gateway, requests, idle_s, baseline=None):
    """Probes come and go, so each count is the least of several, once idle connections close."""
    process, least = gateway.program.process, {}

    async def sample():
        inside = await _counts_inside(gateway)
        files = {
            "sockets": len(process.net_connections("all")),
            "descriptors": process.num_fds(),
            "threads": process.num_threads(),
            "tasks": inside["tasks"],
        }
        least.update({name: min(count, least.get(name, count)) for name, count in files.items()})
        return inside["blocks"]

    async def is_back():
        await sample()
        counts_are = all(least[name] <= count for name, count in baseline.counts.items())
        return counts_are and _label_values(await gateway.samples()) <= baseline.label_values

    if baseline is None:
        await asyncio.sleep(idle_s + 0.2)
    else:
        await comes_true(is_back, idle_s + 12)
    blocks = min([await sample() for _ in range(_SAMPLES)])
    samples = await gateway.samples()
    resident = process.memory_info().rss
    return Held(requests, resident, blocks, least, len(samples), _label_values(samples))


def _label_values(samples):
    return {pair for one in samples for pair in one.labels.items() if pair[0] in _OPEN_ENDED_LABELS}


async def _counts_inside(gateway):
    (path := gateway.program.log.parent / COUNTS_FILE).unlink(missing_ok=True)
    gateway.program.process.send_signal(signal.SIGUSR1)
    if not await comes_true(path.exists):
        raise BrokenRun(f"the gateway does not answer a signal:\n{gateway.log[-2000:]}")
    return json.loads(path.read_text())


@dataclass
class Kill:
    integrity: str  # SQLite's own word on the file
    answered: int  # requests whose end a client saw before it
    lost_s: list[float]  # how long before it each of those ended that has no record


@dataclass
class Killed:
    store: str
    kills: list[Kill] = field(default_factory=list)
    seen: list = field(default_factory=list)
    kept: set[str] = field(default_factory=set)  # in the file after any of the kills
    file: list[Row] = field(default_factory=list)  # after a last, orderly run
    postgres: list[Row] | None = None


async def kill_repeatedly(stage, store, times, rate):
    path, chance = stage.folder / f"{store}.db", random.Random(f"{stage.seed}/{store}")
    url = stage.postgres.new_database() if store == "postgres" else None
    records = {"url": url, "spool": str(path)} if url else {"url": str(path)}
    gateway = Gateway(stage, store, records)
    traffic = Traffic(gateway.port, stage.seed, rate, stage.client_tls)
    killed = Killed(store, seen=traffic.seen)
    flows, began = [], time.monotonic()
    for turn in range(times):
        await gateway.ready()
        start_s, since, is_dead = time.monotonic() - began, time.time(), asyncio.Event()
        flows.append(asyncio.create_task(traffic.flow(is_dead.is_set)))
        await asyncio.sleep(chance.uniform(*_TRAFFIC_S))
        killed_at = time.time()
        gateway.program.kill()
        is_dead.set()
        ended = [seen for seen in traffic.seen if seen.began >= since]
        if turn % 2 == 0:  # and once more, while it opens what the last kill left
            gateway.program.launch()
            await asyncio.sleep(start_s * chance.uniform(0.5, 1))
            gateway.program.kill()
        killed.kills.append(await asyncio.to_thread(_inspect, path, ended, killed_at, killed.kept))
        began = time.monotonic()
        gateway.program.launch()

    async def is_forwarded():
        return len(await asyncio.to_thread(rows_in_postgres, url)) >= len(killed.kept)

    await gateway.ready()
    if url:
        await comes_true(is_forwarded)
    await asyncio.gather(gateway.program.stop(), *flows)
    killed.file, killed.postgres = rows_in_file(path), url and rows_in_postgres(url)
    return killed


def _inspect(path, ended, killed_at, kept):
    try:
        integrity = query(path, "PRAGMA integrity_check")[0][0]
        kept.update(row.request_id for row in rows_in_file(path))
    except sqlite3.Error as error:
        integrity = str(error)
    owed = [seen for seen in ended if is_owed_a_record(seen)]
    return Kill(integrity, len(owed), [killed_at - s.ended for s in owed if s.marker not in kept])
