"""kill -9 of a gateway under traffic, again and again on one store."""

import asyncio
import random
import sqlite3
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.soak import stores
from benchmarks.soak.checks import differences, no_wrong_byte
from benchmarks.soak.processes import comes_true
from benchmarks.soak.run import is_owed_a_record
from benchmarks.soak.traffic import Traffic

MOST_LOST_S = 1.0
_TRAFFIC_S = (1.3, 2.5)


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
    file: list[stores.Row] = field(default_factory=list)  # after a last, orderly run
    postgres: list[stores.Row] | None = None


async def kill_repeatedly(stage, store, times, rate):
    path, chance = stage.folder / f"{store}.db", random.Random(f"{stage.seed}/{store}")
    url = stage.postgres.new_database() if store == "postgres" else None
    records = {"url": url, "spool": str(path)} if url else {"url": str(path)}
    gateway = stage.gateway(store, records)
    traffic = Traffic(gateway.data_port, stage.seed, rate)
    killed = Killed(store, seen=traffic.seen)
    flows = []
    for turn in range(times):
        began = time.monotonic()
        await gateway.start()
        start_s, since, is_dead = time.monotonic() - began, time.time(), asyncio.Event()
        flows.append(asyncio.create_task(traffic.flow(is_dead.is_set)))
        await asyncio.sleep(chance.uniform(*_TRAFFIC_S))
        killed_at = time.time()
        gateway.kill()
        is_dead.set()
        ended = [seen for seen in traffic.seen if seen.began >= since]
        if turn % 2 == 0:  # and once more, while it opens what the last kill left
            gateway.launch()
            await asyncio.sleep(start_s * chance.uniform(0.5, 1))
            gateway.kill()
        killed.kills.append(await asyncio.to_thread(_inspect, path, ended, killed_at, killed.kept))

    async def is_forwarded():
        return len(await asyncio.to_thread(stores.rows_in_postgres, url)) >= len(killed.kept)

    await gateway.start()
    if url:
        await comes_true(is_forwarded)
    await asyncio.gather(gateway.terminate(), *flows)
    killed.file, killed.postgres = stores.rows_in_file(path), url and stores.rows_in_postgres(url)
    return killed


def _inspect(path, ended, killed_at, kept):
    try:
        integrity = stores.query(path, "PRAGMA integrity_check")[0][0]
        kept.update(row.request_id for row in stores.rows_in_file(path))
    except sqlite3.Error as error:
        integrity = str(error)
    owed = [seen for seen in ended if is_owed_a_record(seen)]
    return Kill(integrity, len(owed), [killed_at - s.ended for s in owed if s.marker not in kept])


def the_store_opens(killed):
    return (kill.integrity for kill in killed.kills if kill.integrity != "ok")


def at_most_the_last_second_is_missing(killed):
    for number, kill in enumerate(killed.kills, 1):
        if (oldest := max(kill.lost_s, default=0)) > MOST_LOST_S:
            yield f"kill {number} lost a record of {oldest:.2f} s before"
        if kill.answered == len(kill.lost_s):
            yield f"kill {number} came before any record was stored"


def a_restart_loses_and_doubles_nothing(killed):
    counts = Counter(row.request_id for row in killed.file)
    yield from (f"{marker} is there {count} times" for marker, count in counts.items() if count > 1)
    yield from (f"{marker} is gone" for marker in killed.kept - counts.keys())
    if killed.postgres is not None:
        yield from differences(killed.file, killed.postgres)


def no_cut_stream_looks_complete(killed):
    return (seen.marker for seen in killed.seen if seen.saw == "hidden_break")


KILL_CHECKS = (
    the_store_opens,
    at_most_the_last_second_is_missing,
    a_restart_loses_and_doubles_nothing,
    no_wrong_byte,
    no_cut_stream_looks_complete,
)
