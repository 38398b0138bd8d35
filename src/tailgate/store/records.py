"""The store as commands use it, whatever its database, and its export to a file.

Several stores are read as one. Of a record that is in two, the first store's copy counts.
"""

import contextlib
import gzip
import logging
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

import msgspec
import polars as pl

from tailgate.config import ConfigError
from tailgate.errors import StoreError
from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS, JSON_COLUMNS, FleetEvent, Incident, Record, format_time
from tailgate.store.frames import PostgresFrames, SqliteFrames, moments
from tailgate.store.location import is_postgres, store_path
from tailgate.store.query import (
    Reading,
    Retention,
    Selection,
    between,
    drop_digests,
    matching,
    take_lease,
)
from tailgate.store.schema import (
    INCIDENTS,
    LONG_MS,
    event_from_row,
    from_row,
    incident_from_row,
    incident_row,
    storable,
)
from tailgate.store.sqlite import SqliteStore

if TYPE_CHECKING:
    from tailgate.store.postgres import Database

log = logging.getLogger("tailgate")

Item = TypeVar("Item", Record, FleetEvent, Incident)
Found = TypeVar("Found")
EngineTimes = Sequence[tuple[str, float | None, float | None]]
_Frames = SqliteFrames | PostgresFrames
_Writer = Callable[[Iterable[pl.DataFrame], Path], None]

_HOUR = timedelta(hours=1)
_IDS_A_STATEMENT = 500
_WATCH = "watch"  # the name of its lease and of its progress
_SAVE_INCIDENT = (
    f"INSERT INTO {INCIDENTS.name} ({INCIDENTS.listed}) VALUES (:{', :'.join(INCIDENTS.columns)}) "
    "ON CONFLICT (incident_id) DO UPDATE SET "
) + ", ".join(f"{name} = excluded.{name}" for name in INCIDENTS.columns[1:])
_FILL_ENGINE_TIMES = """
    UPDATE records
    SET queue_ms = coalesce(queue_ms, column2), prefill_ms = coalesce(prefill_ms, column3)
    FROM (VALUES {rows}) AS given WHERE record_id = column1 AND (
        queue_ms IS NULL AND column2 IS NOT NULL OR prefill_ms IS NULL AND column3 IS NOT NULL
    )
"""

# Goes before CSV text that a spreadsheet would run, before itself, and stands for empty text.
TEXT_MARK = "'"

_NEEDS_MARK = r"^(?:$|['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"
_TIME_AS_TEXT = pl.col("started_at").dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ")
_ROWS_AT_ONCE = 10_000
_Row = msgspec.defstruct("_Row", COLUMNS)


class RecordStore:
    """Each call opens its own connection, so any thread may make it. Raises StoreError.

    It reads from all of its stores, and writes to the first. Reading changes no store. Writing
    makes the store if there is none, and migrates an older one.
    """

    def __init__(self, url: str, *others: str) -> None:
        opened = [_open(one) for one in (url, *others)]
        self._stores = [store for store, _ in opened]
        self._frames = [frames for _, frames in opened]
        self.names = [store.name for store in self._stores]  # for messages: never with a password
        self.name = " + ".join(self.names)

    def by_id(self, any_id: str) -> list[Record]:
        """The records with this request, upstream, record or trace ID, oldest first."""
        found = (record for store in self._stores for record in store.by_id(any_id))
        return _once_each(found, "record_id", "started_at")

    def by_traces(self, ids: Sequence[str], other_than: str = "") -> list[Record]:
        """The records of these traces, but for those with the `source` that is named."""

        def read(db: Reading) -> Iterator[dict[str, Any]]:
            for listed, given in _in_lists(ids):
                where = f"trace_id IN {listed} AND coalesce(source, '?') <> :source"
                yield from db.ask(
                    f"SELECT * FROM records WHERE {where}", given | {"source": other_than}
                )

        return _once_each(map(from_row, self._gather(read)), "record_id", "started_at")

    def frame(
        self, selection: Selection, columns: Sequence[str] = COLUMNS, latest: int | None = None
    ) -> pl.DataFrame:
        """Oldest first. `latest` keeps only so many of the newest."""
        read = self._to_merge(columns)
        frame = merged_frames(
            [_joined(s, s.frames(selection, read, latest or None), read) for s in self._frames]
        )
        return (frame.tail(latest) if latest else frame).select(columns)

    def batches(self, selection: Selection) -> Iterator[pl.DataFrame]:
        """Every column, oldest first, in frames small enough for any store."""
        return merged_batches([_batches(store, selection) for store in self._frames])

    def overlapping(
        self, start: datetime, end: datetime, selection: Selection, columns: Sequence[str] = COLUMNS
    ) -> pl.DataFrame:
        """The requests that were open at some time from `start` to `end`, oldest first."""
        # What began before this and was still open is in the index of long requests.
        reach = start - timedelta(milliseconds=LONG_MS)
        after = end + timedelta(microseconds=1)
        near = replace(
            selection,
            since=max(reach, selection.since or reach),
            until=min(after, selection.until or after),
        )
        before = replace(selection, until=min(reach, selection.until or reach))
        read = self._to_merge(columns, "total_ms")
        frame = merged_frames(
            [_joined(s, s.around(start, near, before, read), read) for s in self._frames]
        )
        head_start_us = start.timestamp() * 1e6 - pl.col("started_at").dt.epoch("us")
        was_open = (pl.col("total_ms").fill_null(0) * 1000).round() >= head_start_us.round()
        return frame.filter(was_open).select(columns)

    def period(self, selection: Selection) -> tuple[datetime, datetime] | None:
        """When the first and the last of them started."""
        where, values = matching(selection)
        end = f"SELECT started_at FROM records WHERE {where} ORDER BY started_at"
        rows = self._ask(f"SELECT ({end} LIMIT 1) AS a, ({end} DESC LIMIT 1) AS z", values)
        ends = moments(pl.Series([str(end) for row in rows for end in row.values()])).drop_nulls()
        return (min(ends), max(ends)) if len(ends) else None

    def events(self, since: datetime | None, until: datetime | None) -> list[FleetEvent]:
        where, values = between("at", since, until)
        rows = self._ask(f"SELECT * FROM fleet_events WHERE {where}", values)
        return _once_each(map(event_from_row, rows), "event_id", "at")

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None = None) -> int:
        """All or nothing. Returns how many were new."""
        return self._stores[0].add(items, imported_from)

    def imports(self) -> list[str]:
        """Each `imported_from` that the first store holds, if there is one yet."""
        if not self._stores[0].exists():
            return []
        query = "SELECT DISTINCT imported_from FROM records WHERE imported_from IS NOT NULL"
        with self._stores[0].reading() as db:
            return [row["imported_from"] for row in db.ask(query, {})] if db.is_current else []

    def remove_import(self, imported_from: str) -> int:
        return self._stores[0].remove_import(imported_from)

    def remove(self, record_ids: Sequence[str]) -> int:
        lists = _in_lists(record_ids)
        return self._change(
            (f"DELETE FROM records WHERE record_id IN {ids}", v) for ids, v in lists
        )

    def fill_engine_times(self, times: EngineTimes) -> int:
        """Sets null fields from (record_id, queue_ms, prefill_ms). Returns how many changed."""

        def statement(some: EngineTimes) -> tuple[str, Mapping[str, Any]]:
            rows, given = [], dict[str, Any]()
            for n, (record_id, queue_ms, prefill_ms) in enumerate(some):
                rows.append(f"(:id{n}, CAST(:q{n} AS float8), CAST(:p{n} AS float8))")
                given |= {f"id{n}": record_id, f"q{n}": queue_ms, f"p{n}": prefill_ms}
            return _FILL_ENGINE_TIMES.format(rows=", ".join(rows)), given

        return self._change(map(statement, _in_statements(times)))

    def expire(self, retention: Retention) -> None:
        """Applies retention, as a gateway does. Call it again whenever `retention.is_due`."""
        self._stores[0].apply(retention)

    def count_by_hour(self, since: datetime | None, until: datetime | None) -> dict[datetime, int]:
        """The records of each whole UTC hour that overlaps the period and has any, oldest first.

        A record that is in two stores counts twice.
        """
        counts: Counter[datetime] = Counter()
        for hour, count in self._gather(lambda db: _counts_by_hour(db, since, until)):
            counts[hour] += count
        return {hour: count for hour, count in sorted(counts.items()) if count}

    def digests(
        self, since: datetime | None, until: datetime | None
    ) -> Iterator[tuple[datetime, bytes]]:
        """What was saved for the hours that overlap the period, oldest first.

        Deleting or changing records drops the digests of their hours, but adding some does not.
        A digest is of one store's records, so several stores have none.
        """
        if len(self._stores) > 1:
            return
        where, values = between("hour", since and _hour_of(since), until)
        listing = f"SELECT hour FROM tailgate_digests WHERE {where} ORDER BY hour"
        with self._stores[0].reading() as db:
            for hour in db.ask(listing, values) if db.is_current else ():
                for row in db.ask("SELECT * FROM tailgate_digests WHERE hour = :hour", hour):
                    yield datetime.fromisoformat(row["hour"]), row["digest"]

    def save_digest(self, hour: datetime, digest: bytes) -> None:
        """Keeps none for an hour without records. A report saves them, so it migrates no store."""
        with self._stores[0].reading() as db:
            if len(self._stores) > 1 or not db.is_current:
                return
        where, values = between("started_at", hour, hour + _HOUR)
        with self._stores[0].writing() as execute:
            execute(
                "INSERT INTO tailgate_digests SELECT :hour, :digest "
                f"WHERE EXISTS (SELECT 1 FROM records WHERE {where}) "
                "ON CONFLICT (hour) DO UPDATE SET digest = excluded.digest",
                {**values, "hour": format_time(hour), "digest": digest},
            )

    def incidents(
        self, since: datetime | None = None, until: datetime | None = None
    ) -> list[Incident]:
        """Those that overlap the period or are open, newest first."""
        began, values = between("began", None, until)
        ended, more = between("coalesce(ended, closed_at)", since, None)
        return self._incidents(f"closed_at IS NULL OR {began} AND {ended}", values | more)[::-1]

    def incident(self, incident_id: str) -> Incident | None:
        return next(iter(self._incidents("incident_id = :id", {"id": storable(incident_id)})), None)

    def save_incidents(
        self,
        incidents: Sequence[Incident],
        watched_until: datetime | None = None,
        holder: str | None = None,
    ) -> None:
        """Adds or replaces them, all or nothing. With a `holder`, only while the lease is its."""
        with self._stores[0].writing() as execute:
            # An update locks the row, so the lease can't change hands before this commits.
            keep = "UPDATE tailgate_leases SET job = job WHERE job = :job AND holder = :holder"
            if holder and not execute(keep, {"job": _WATCH, "holder": holder}).rowcount:
                raise StoreError(f"{self.names[0]}: another `tailgate watch` follows its incidents")
            for incident in incidents:
                execute(_SAVE_INCIDENT, incident_row(incident))
            if watched_until:
                times = {"until": format_time(watched_until), "now": format_time(datetime.now(UTC))}
                execute(
                    "INSERT INTO tailgate_progress VALUES (:job, :until, :now) ON CONFLICT (job) "
                    "DO UPDATE SET done_until = excluded.done_until, saved_at = excluded.saved_at",
                    {"job": _WATCH, **times},
                )

    def watched(self) -> tuple[datetime, datetime] | None:
        """The latest `watched_until` of the first store, and when it was saved."""
        query = "SELECT done_until, saved_at FROM tailgate_progress WHERE job = :job"
        with self._stores[0].reading() as db:
            for row in db.ask(query, {"job": _WATCH}) if db.is_current else ():
                until, saved_at = map(datetime.fromisoformat, row.values())
                return until, saved_at
        return None

    def take_lease(self, holder: str, seconds: float) -> bool:
        """Takes or renews the right to follow the incidents alone. 0 seconds gives it up."""
        with self._stores[0].writing() as execute:
            return take_lease(execute, _WATCH, holder, seconds)

    def _change(self, statements: Iterable[tuple[str, Mapping[str, Any]]]) -> int:
        """Updates or deletes records, all or nothing. Returns how many."""
        starts: list[str] = []
        with self._stores[0].writing() as execute:
            for statement, values in statements:
                changed = execute(f"{statement} RETURNING started_at", values)
                starts += [at if isinstance(at, str) else format_time(at) for (at,) in changed]
            if starts:
                drop_digests(execute, min(starts), max(starts))
        return len(starts)

    def _gather(self, read: Callable[[Reading], Iterable[Found]]) -> list[Found]:
        found: list[Found] = []
        for store in self._stores:
            with store.reading() as db:
                found += read(db)
        return found

    def _ask(self, query: str, values: Mapping[str, Any]) -> list[dict[str, Any]]:
        return self._gather(lambda db: db.ask(query, values))

    def _incidents(self, where: str, values: Mapping[str, Any]) -> list[Incident]:
        query = f"SELECT * FROM {INCIDENTS.name} WHERE {where}"
        rows = self._gather(lambda db: db.ask(query, values) if db.is_current else ())
        return _once_each(map(incident_from_row, rows), "incident_id", "began")

    def _to_merge(self, columns: Sequence[str], *needed: str) -> list[str]:
        """The columns, and those by which the frames of several stores are merged."""
        key = ("record_id",) if len(self._stores) > 1 else ()
        return list(dict.fromkeys([*columns, "started_at", *needed, *key]))


def _open(url: str) -> "tuple[SqliteStore | Database, _Frames]":
    if not is_postgres(url):
        return SqliteStore(path := store_path(url)), SqliteFrames(path)
    from tailgate.store.postgres import Database  # psycopg is slow to import.

    return (database := Database(url)), PostgresFrames(database)


def _hour_of(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(minute=0, second=0, microsecond=0)


def _counts_by_hour(
    db: Reading, since: datetime | None, until: datetime | None
) -> Iterator[tuple[datetime, int]]:
    """The next hour with records is one step away in the index, however many are empty."""
    since = since and _hour_of(since)
    with contextlib.suppress(OverflowError):  # No hour follows the last one of the year 9999.
        while True:
            where, values = between("started_at", since, None)
            (row,) = db.ask(f"SELECT min(started_at) AS at FROM records WHERE {where}", values)
            if (first := moments(pl.Series([str(row["at"])]))[0]) is None:
                return
            hour = max(_hour_of(first), since or _hour_of(first))
            if until and hour >= until:
                return
            where, values = between("started_at", hour, since := hour + _HOUR)
            yield hour, db.ask(f"SELECT count(*) AS n FROM records WHERE {where}", values)[0]["n"]


def _in_statements(items: Sequence[Found]) -> Iterator[Sequence[Found]]:
    return (items[at : at + _IDS_A_STATEMENT] for at in range(0, len(items), _IDS_A_STATEMENT))


def _in_lists(ids: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The SQL and the values that follow `IN`, for each statement that they take."""
    for some in _in_statements(ids):
        values = {f"id{n}": storable(one) for n, one in enumerate(some)}
        yield f"(:{', :'.join(values)})", values


def _once_each(items: Iterable[Item], key: str, time: str) -> list[Item]:
    found: dict[str, Item] = {}
    for item in items:
        found.setdefault(getattr(item, key), item)
    return sorted(found.values(), key=attrgetter(time))


def merged_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Each is oldest first, and so is the result."""
    if len(frames) == 1:
        return frames[0]
    key = pl.col("record_id")  # null in a foreign log that is read without importing it
    once = pl.concat(frames).filter(key.is_first_distinct() | key.is_null())
    return once.sort("started_at", maintain_order=True).rechunk()


def merged_batches(streams: Sequence[Iterator[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """Holds about one batch of each stream. No batch is empty."""
    if len(streams) == 1:
        yield from streams[0]
        return
    held = {n: batch for n, s in enumerate(streams) if (batch := next(s, None)) is not None}
    unfinished = set(held)
    while unfinished:
        # No stream has anything older left than the one that is furthest behind.
        behind = min(unfinished, key=lambda n: held[n]["started_at"][-1])
        is_older = pl.col("started_at") < held[behind]["started_at"][-1]
        if (ready := merged_frames([frame.filter(is_older) for frame in held.values()])).height:
            yield ready
        held = {n: frame.filter(~is_older) for n, frame in held.items()}
        if (batch := next(streams[behind], None)) is None:
            unfinished.remove(behind)
        else:
            held[behind] = pl.concat([held[behind], batch]).sort("started_at", maintain_order=True)
    if held:
        yield merged_frames([*held.values()])


def _batches(store: _Frames, selection: Selection) -> Iterator[pl.DataFrame]:
    for batch in store.batches(selection):
        if (joined := _joined(store, [batch], COLUMNS)).height:
            yield joined


def _joined(store: _Frames, parts: list[pl.DataFrame], columns: Sequence[str]) -> pl.DataFrame:
    """In one piece, or Polars would copy it all in the middle of some later step."""
    frame = pl.concat(parts or [pl.DataFrame(schema={n: SCHEMA[n] for n in columns})])
    parts.clear()
    for place, chunks in enumerate(frame.n_chunks("all")):
        if chunks > 1:  # a column at a time, so that little is held twice
            frame.replace_column(place, frame.to_series(place).rechunk())
    if timeless := frame["started_at"].null_count():
        log.warning("%s: left out %d records whose started_at is no time", store.name, timeless)
        frame = frame.drop_nulls("started_at")
    if not frame["started_at"].is_sorted():  # times in another spelling
        frame = frame.sort("started_at", maintain_order=True)
    return frame


def export_records(batches: Iterable[pl.DataFrame], path: Path) -> int:
    """`path` changes only once the export is whole. Returns the number of records."""
    write, count = _writer_for(path), 0

    def counted() -> Iterator[pl.DataFrame]:
        nonlocal count
        yield pl.DataFrame(schema=SCHEMA)  # so that even an empty export has its columns
        for batch in batches:
            count += batch.height
            yield from batch.iter_slices(_ROWS_AT_ONCE)

    target = Path(os.path.realpath(path))
    try:
        _check_replaceable(path, target)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
            draft = Path(folder, path.name)
            write(counted(), draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except (OSError, pl.exceptions.ComputeError) as error:
        if isinstance(error, StoreError):
            raise
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path}: cannot be written: {cause}") from None
    return count


def _writer_for(path: Path) -> _Writer:
    for ending, writer in _WRITERS.items():
        if path.name.lower().endswith(ending):
            return writer
    raise ConfigError(
        f"{path}: the ending chooses the format; use .parquet, .csv, .jsonl, .csv.gz or .jsonl.gz"
    )


def _check_replaceable(path: Path, target: Path) -> None:
    if not target.exists():
        return
    if not target.is_file():
        raise ConfigError(f"{path}: is a folder or a device; name a file")
    with target.open("rb") as file:
        is_database = file.read(16) == b"SQLite format 3\0"
    if is_database or target.name.endswith(("-wal", "-shm", ".key")):
        raise ConfigError(f"{path}: is a store or part of one; export to another file")


def _open_output(path: Path) -> IO[bytes]:
    if path.suffix.lower() == ".gz":
        return cast(IO[bytes], gzip.open(path, "wb", compresslevel=4))
    return path.open("wb")


def _write_csv(batches: Iterable[pl.DataFrame], path: Path) -> None:
    text = pl.col(pl.String)
    marked = pl.when(text.str.contains(_NEEDS_MARK)).then(TEXT_MARK + text).otherwise(text)
    with _open_output(path) as file:
        file.write(",".join(COLUMNS).encode() + b"\n")
        for batch in batches:
            # All text is quoted, as a spreadsheet may also split cells at semicolons and tabs.
            rows = batch.with_columns(marked.name.keep(), _TIME_AS_TEXT)
            file.write(rows.write_csv(include_header=False, quote_style="non_numeric").encode())


def _write_json_lines(batches: Iterable[pl.DataFrame], path: Path) -> None:
    encoder = msgspec.json.Encoder()
    with _open_output(path) as file:
        for batch in batches:
            columns = batch.with_columns(_TIME_AS_TEXT).to_dict(as_series=False)
            for name in JSON_COLUMNS:
                columns[name] = [text and msgspec.Raw(text) for text in columns[name]]
            file.write(encoder.encode_lines(map(_Row, *(columns[name] for name in COLUMNS))))


def _write_parquet(batches: Iterable[pl.DataFrame], path: Path) -> None:
    # Polars cannot append to a Parquet file, but it streams from many into one.
    parts = []
    for number, batch in enumerate(batches):
        parts.append(path.with_name(f"part-{number}"))
        batch.write_parquet(parts[-1], compression="lz4", statistics=False)
    pl.scan_parquet(parts, glob=False).sink_parquet(path, row_group_size=2 * _ROWS_AT_ONCE)


_WRITERS: dict[str | tuple[str, ...], _Writer] = {
    ".parquet": _write_parquet,
    (".csv", ".csv.gz"): _write_csv,
    (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz"): _write_json_lines,
}
