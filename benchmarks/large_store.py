"""A store of any size: one blind trial, repeated back to back up to now."""

import itertools
import multiprocessing
import random
import sqlite3
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

from msgspec.structs import replace

from benchmarks.trials import run_trial
from tailgate.store.sqlite import StoreWriter

CAUSE = "slow_replica"
_BATCH = 5000
_LABELS = {"zone": "europe-west4-a", "gpu": "nvidia-h100-80gb", "engine_version": "0.32.0"}


def store_in(folder, count):
    """Built unless it is there already."""
    store = folder / f"{count}.db"
    if not store.exists():
        print(f"building {store}", file=sys.stderr)
        # In a process of its own, as a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
            builder.submit(build_store, draft := store.with_suffix(".draft"), count).result()
        draft.rename(store)
    return store


def build_store(path, count, seed=0):
    records = tiled(run_trial(CAUSE, seed).records, count, random.Random(seed))
    with closing(StoreWriter(path)) as writer:
        with writer.transaction() as db:
            db.execute("PRAGMA cache_size = -200000")  # random IDs go all over their indexes
        while batch := list(itertools.islice(records, _BATCH)):
            writer.write(batch)


def tiled(pattern, count, rng):
    """With IDs, labels and prefixes of a real fleet's size, as they are most of a row's bytes."""
    first = min(record.started_at for record in pattern)
    length = (max(record.started_at for record in pattern) - first) * (1 + 1 / len(pattern))
    shift = datetime.now(UTC) - first - length * -(-count // len(pattern))

    def hexadecimal(digits):
        return f"{rng.getrandbits(4 * digits):0{digits}x}"

    users = [hexadecimal(16) for _ in range(2000)]
    prefix = [(256 << step, hexadecimal(16)) for step in range(8)]
    for number in range(count):
        tile, place = divmod(number, len(pattern))
        record = pattern[place]
        yield replace(
            record,
            record_id=f"{number:012x}{hexadecimal(20)}",
            request_id=hexadecimal(32),
            upstream_request_id=f"chatcmpl-{hexadecimal(32)}",
            trace_id=hexadecimal(32),
            started_at=record.started_at + shift + length * tile,
            user=record.user or rng.choice(users),
            replica_labels=_LABELS | (record.replica_labels or {}),
            prefix=record.prefix or prefix,
        )


def slow_request_in(path):
    """The ID of the slowest of a thousand requests from the middle."""
    with closing(sqlite3.connect(path)) as db:
        return db.execute(
            "SELECT request_id FROM (SELECT * FROM records "
            "WHERE rowid > (SELECT max(rowid) / 2 FROM records) LIMIT 1000) ORDER BY total_ms DESC"
        ).fetchone()[0]


def last_row(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT max(rowid) FROM records").fetchone()[0]


def cut_back(path, row):
    """Removes what a gateway added, so that the store can be used again."""
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM records WHERE rowid > ?", (row,))
        db.execute("DELETE FROM fleet_events")
