"""A fleet's week in a store of any size, with nights, a weekend and one ten-minute incident.

The simulator would take hours for ten million requests, so they are drawn an hour at a time from
a formula: a replica's pace depends on its batch, and a few requests fail or start late by chance.
"""

import math
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice

import numpy as np
import polars as pl

from tailgate.store.location import is_postgres
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore

HOUR = timedelta(hours=1)
WEEK_HOURS = 168
SLOW_REPLICA = "qwen-1"
_APPS = {"chat": (0.5, 900), "search": (0.3, 2400), "agent": (0.2, 4000)}  # share, system prompt
_BATCH_AT_PEAK = 8
_MEAN_S = 2.5
_BY_CHANCE = 0.001  # of the requests fail, and as many start late
_LABELS = '{"zone":"europe-west4-a","gpu":"nvidia-h100-80gb","engine_version":"0.32.0"}'
_PREFIX = str([[256 << step, f"{step:016x}"] for step in range(8)]).replace("'", '"')


@dataclass(frozen=True)
class Slowdown:
    """Its times are counted from the start of the week. Without a replica, all are slow."""

    since: timedelta
    until: timedelta
    replica: str | None = SLOW_REPLICA
    factor: float = 3


INCIDENT = Slowdown(timedelta(hours=82, minutes=55), timedelta(hours=83, minutes=5))


def hours_of(count, start, hours=WEEK_HOURS, fault=INCIDENT, seed=0):
    """A frame for each hour. Together they have exactly `count` records."""
    rng, hour = np.random.default_rng(seed), np.arange(hours)
    daylight = np.maximum(0, np.sin((hour % 24 - 6) / 14 * np.pi))
    traffic = 0.1 + daylight * np.where(hour // 24 % 7 < 5, 1, 0.25)
    sizes = rng.multinomial(count, traffic / traffic.sum())
    replicas = max(4, math.ceil(sizes.max() / 3600 * _MEAN_S / _BATCH_AT_PEAK))
    for number, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)):
        at = np.sort(rng.uniform(0, 3600, size)) + 3600 * number
        yield _records(rng, start, at, np.arange(end - size, end), replicas, fault)


def _records(rng, start, at, serial, replicas, fault):
    size = len(at)
    shares, system_prompts = zip(*_APPS.values(), strict=True)
    app, replica = rng.choice(len(_APPS), size, p=shares), rng.integers(replicas, size=size)
    names = pl.Series([f"qwen-{number}" for number in range(replicas)]).gather(replica)
    system, hit = np.array(system_prompts)[app], rng.random(size) < 0.97
    sent = system + rng.lognormal(5.5, 0.6, size).astype(int)
    output = 2 + rng.lognormal(4.7, 0.7, size).astype(int)
    ttft = (40 + 0.04 * (sent - hit * system)) * rng.lognormal(0, 0.1, size)
    ttft += (rng.random(size) < _BY_CHANCE) * rng.uniform(1000, 4000, size)
    alone = 14 * rng.lognormal(0, 0.03, size)
    if fault:
        is_struck = (names == fault.replica).to_numpy() if fault.replica else True
        during = (at >= fault.since.total_seconds()) & (at < fault.until.total_seconds())
        alone *= np.where(is_struck & during, fault.factor, 1)
    # Each replica gets a stretch of one time axis, so that one search counts its open requests.
    began = at + replica * 1e7
    ended = began + (ttft + alone * output) / 1000
    others = np.searchsorted(np.sort(began), began) - np.searchsorted(np.sort(ended), began)
    tpot = alone * (1 + 0.01 * others)
    decode, failed = tpot * (output - 1), rng.random(size) < _BY_CHANCE
    drawn = pl.DataFrame(
        {
            "record_id": pl.Series(serial).cast(pl.String).str.zfill(32),
            "started_at": ((start.timestamp() + at) * 1e6).astype(np.int64),
            "replica": names,
            "app": pl.Series(list(_APPS)).gather(app),
            "user": rng.integers(2000, size=size),
            "session": serial // 200 * 50 + rng.integers(50, size=size),
            "outcome": pl.Series(["ok", "truncated"]).gather(failed.astype(int)),
            "input_tokens": sent,
            "cached_tokens": hit * system,
            "output_tokens": output,
            "cache": pl.Series(["miss", "hit"]).gather(hit.astype(int)),
            "ttft_ms": ttft + 0.5,
            "upstream_ttft_ms": ttft,
            "decode_ms": decode,
            "tpot_ms": tpot,
            "max_gap_ms": tpot * rng.uniform(1.1, 2, size),
            "loop_lag_ms": rng.exponential(0.5, size),
            "total_ms": ttft + 0.5 + decode,
            "inflight": others,
            "kv_usage": others * 0.01,
            "signals_age_ms": rng.uniform(0, 20, size),
        }
    )
    texts = {"gateway": "g", "source": "gateway", "pool": "main", "model": "qwen", "engine": "vllm"}
    texts |= {"operation": "chat", "dialect": "chat", "request_class": "interactive"}
    texts |= {"finish_reason": "stop", "replica_labels": _LABELS, "prefix": _PREFIX}
    numbers = {"stream": 1, "status": 200, "attempts": 1, "stalls": 0, "engine_waiting": 0}
    numbers |= {"upload_ms": 0.1, "gateway_ms": 0.4, "wait_ms": 0.0, "finish_ms": 0.0}
    return drawn.with_columns(pl.col(pl.Float64).round(3)).with_columns(
        pl.col("started_at").cast(pl.Datetime("us")).dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ"),
        pl.col("user", "session").cast(pl.String).str.zfill(16),
        **{name: pl.lit(value) for name, value in (texts | numbers).items()},
        **dict.fromkeys(("request_id", "trace_id"), "record_id"),
        **dict.fromkeys(("chunks", "reads"), "output_tokens"),
        upstream_request_id="chatcmpl-" + pl.col("record_id"),
        template=pl.col("app") + "-v1",
        miss_reason=pl.when(cache="miss").then(pl.lit("evicted")),
        error_reason=pl.when(outcome="truncated").then(pl.lit("ended_early")),
        median_gap_ms="tpot_ms",
        engine_running="inflight",
    )


def fill(url, frames):
    """It makes the store. Rows go straight to the database, as Records would take far longer."""
    RecordStore(str(url)).add([])
    (_fill_postgres if is_postgres(str(url)) else _fill_sqlite)(url, frames)


def fill_with_a_week(url, count):
    """It ends with the last hour but one. A store that was left half full gets the rest."""
    (store := RecordStore(str(url))).add([])
    first, last = store.period(Selection()) or (datetime.now(UTC) - (WEEK_HOURS + 1) * HOUR, None)
    start = first.replace(minute=0, second=0, microsecond=0)
    filled = (last - start) // HOUR + 1 if last else 0
    if filled < WEEK_HOURS:
        fill(url, islice(hours_of(count, start), filled, None))


def _listed(frame):
    return ", ".join(f'"{name}"' for name in frame.columns)


def _fill_sqlite(path, frames):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -200000")
        for frame in frames:
            places = ", ".join("?" * frame.width)
            with db:
                insert = f"INSERT INTO records ({_listed(frame)}) VALUES ({places})"
                db.executemany(insert, frame.iter_rows())


def _fill_postgres(url, frames):
    """In the partitions that a gateway with a week's retention would have made."""
    import psycopg

    from tailgate.store.postgres import rotate

    newest = (
        "SELECT coalesce(max(inhrelid::regclass::text), 'records') FROM pg_inherits "
        "WHERE inhparent = 'records'::regclass"
    )
    with psycopg.connect(url, autocommit=True) as db:
        for frame in (frame for frame in frames if frame.height):
            now = datetime.fromisoformat(frame["started_at"][0])
            rotate(db, now - WEEK_HOURS * HOUR - 2 * HOUR, now)
            ((table,),) = db.execute(newest)
            statement = f"COPY {table} ({_listed(frame)}) FROM STDIN (FORMAT csv)"
            with db.cursor() as cursor, cursor.copy(statement) as copy:
                copy.write(frame.write_csv(include_header=False))
        db.execute("VACUUM ANALYZE")  # as autovacuum would have done during the week
