"""Several stores read as one. Of a record that is in two, the first store's copy counts.

The store as commands use it, or several that they read as one.

Records to a Parquet, CSV or JSON Lines file, a batch at a time.
"""

import gzip
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from operator import attrgetter
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar, cast

import msgspec
import polars as pl

from tailgate.config import ConfigError
from tailgate.errors import StoreError
from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS, JSON_COLUMNS, FleetEvent, Record
from tailgate.store.frames import SqliteRecords
from tailgate.store.location import is_postgres, store_path
from tailgate.store.query import EngineTimes, Selection
from tailgate.store.schema import LONG_MS

if TYPE_CHECKING:
    from tailgate.store.frames import PostgresRecords

    _Store = SqliteRecords | PostgresRecords


Item = TypeVar("Item", Record, FleetEvent)


def merged_items(lists: Iterable[Sequence[Item]], key: str, time: str) -> list[Item]:
    found: dict[str, Item] = {}
    for items in lists:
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


log = logging.getLogger("tailgate")


def _open(url: str) -> "_Store":
    if not is_postgres(url):
        return SqliteRecords(store_path(url))
    from tailgate.store.frames import PostgresRecords  # psycopg is slow to import

    return PostgresRecords(url)


class RecordStore:
    """Each call opens its own connection, so any thread may make it. Raises StoreError.

    It reads from all of its stores, and writes to the first.
    """

    def __init__(self, url: str, *others: str) -> None:
        self._stores = [_open(one) for one in (url, *others)]
        self.names = [store.name for store in self._stores]  # for messages: never with a password
        self.name = " + ".join(self.names)

    def by_id(self, any_id: str) -> list[Record]:
        """The records with this request, upstream, record or trace ID, oldest first."""
        return merged_items((s.by_id(any_id) for s in self._stores), "record_id", "started_at")

    def by_traces(self, ids: Sequence[str]) -> list[Record]:
        return merged_items((s.by_traces(ids) for s in self._stores), "record_id", "started_at")

    def frame(
        self, selection: Selection, columns: Sequence[str] = COLUMNS, latest: int | None = None
    ) -> pl.DataFrame:
        """Oldest first. `latest` keeps only so many of the newest."""
        read = self._with(columns)
        frame = merged_frames(
            [_joined(s, s.frames(selection, read, latest or None), read) for s in self._stores]
        )
        return (frame.tail(latest) if latest else frame).select(columns)

    def batches(self, selection: Selection) -> Iterator[pl.DataFrame]:
        """Every column, oldest first, in frames small enough for any store."""
        return merged_batches([_batches(store, selection) for store in self._stores])

    def overlapping(
        self, start: datetime, end: datetime, selection: Selection, columns: Sequence[str] = COLUMNS
    ) -> pl.DataFrame:
        """The requests that were open at some time from `start` to `end`, oldest first."""
        # Whatever began before this and was still open is long, and has an index of its own.
        reach = start - timedelta(milliseconds=LONG_MS)
        after = end + timedelta(microseconds=1)
        near = replace(
            selection,
            since=max(reach, selection.since or reach),
            until=min(after, selection.until or after),
        )
        before = replace(selection, until=min(reach, selection.until or reach))
        read = self._with(columns, "total_ms")
        frame = merged_frames(
            [_joined(s, s.around(start, near, before, read), read) for s in self._stores]
        )
        head_start_us = start.timestamp() * 1e6 - pl.col("started_at").dt.epoch("us")
        was_open = (pl.col("total_ms").fill_null(0) * 1000).round() >= head_start_us.round()
        return frame.filter(was_open).select(columns)

    def period(self, selection: Selection) -> tuple[datetime, datetime] | None:
        """When the first and the last of them started."""
        ends = [end for store in self._stores for end in store.period(selection) or ()]
        return (min(ends), max(ends)) if ends else None

    def events(self, since: datetime | None, until: datetime | None) -> list[FleetEvent]:
        return merged_items((s.events(since, until) for s in self._stores), "event_id", "at")

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None = None) -> int:
        """All or nothing, making the store if there is none. Returns how many were new."""
        return self._stores[0].add(items, imported_from)

    def imports(self) -> list[str]:
        """Each `imported_from` that the store holds. None if there is no store yet."""
        return self._stores[0].imports()

    def remove_import(self, imported_from: str) -> int:
        return self._stores[0].remove_import(imported_from)

    def fill_engine_times(self, times: EngineTimes) -> int:
        """Sets null fields from (record_id, queue_ms, prefill_ms). Returns how many changed."""
        return self._stores[0].fill_engine_times(times)

    def _with(self, columns: Sequence[str], *needed: str) -> list[str]:
        key = ("record_id",) if len(self._stores) > 1 else ()
        return list(dict.fromkeys([*columns, "started_at", *needed, *key]))


def _batches(store: "_Store", selection: Selection) -> Iterator[pl.DataFrame]:
    for batch in store.batches(selection):
        if (joined := _joined(store, [batch], COLUMNS)).height:
            yield joined


def _joined(store: "_Store", parts: list[pl.DataFrame], columns: Sequence[str]) -> pl.DataFrame:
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


# Goes before CSV text that a spreadsheet would run, before itself, and stands for empty text.
TEXT_MARK = "'"

_NEEDS_MARK = r"^(?:$|['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"
_TIME_AS_TEXT = pl.col("started_at").dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ")
_ROWS_AT_ONCE = 10_000
_Row = msgspec.defstruct("_Row", COLUMNS)

Writer = Callable[[Iterable[pl.DataFrame], Path], None]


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


def _writer_for(path: Path) -> Writer:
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


_WRITERS: dict[str | tuple[str, ...], Writer] = {
    ".parquet": _write_parquet,
    (".csv", ".csv.gz"): _write_csv,
    (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz"): _write_json_lines,
}
