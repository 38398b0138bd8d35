"""The store as commands use it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import polars as pl

from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS, FleetEvent, Record
from tailgate.store.conditions import EngineTimes
from tailgate.store.location import is_postgres, store_path
from tailgate.store.schema import LONG_MS
from tailgate.store.selection import Selection
from tailgate.store.sqlite_records import SqliteRecords

if TYPE_CHECKING:
    from tailgate.store.postgres.records import PostgresRecords

log = logging.getLogger("tailgate")


def _open(url: str) -> "SqliteRecords | PostgresRecords":
    if not is_postgres(url):
        return SqliteRecords(store_path(url))
    from tailgate.store.postgres.records import PostgresRecords  # psycopg is slow to import

    return PostgresRecords(url)


class RecordStore:
    """Each call opens its own connection, so any thread may make it. Raises StoreError."""

    def __init__(self, url: str) -> None:
        self._store = _open(url)
        self.name = self._store.name  # for messages: never with a password

    def by_id(self, any_id: str) -> list[Record]:
        """The records with this request, upstream, record or trace ID, oldest first."""
        return self._store.by_id(any_id)

    def by_traces(self, trace_ids: Sequence[str]) -> list[Record]:
        return self._store.by_traces(trace_ids)

    def frame(
        self, selection: Selection, columns: Sequence[str] = COLUMNS, latest: int | None = None
    ) -> pl.DataFrame:
        """Oldest first. `latest` keeps only so many of the newest."""
        read = _with(columns, "started_at")
        return self._joined(self._store.frames(selection, read, latest or None), read).select(
            columns
        )

    def batches(self, selection: Selection) -> Iterator[pl.DataFrame]:
        """Every column, oldest first, in frames small enough for any store."""
        for batch in self._store.batches(selection):
            if not batch.is_empty():
                yield self._joined([batch], COLUMNS)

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
        read = _with(columns, "started_at", "total_ms")
        frame = self._joined(self._store.around(start, near, before, read), read)
        head_start_us = start.timestamp() * 1e6 - pl.col("started_at").dt.epoch("us")
        was_open = (pl.col("total_ms").fill_null(0) * 1000).round() >= head_start_us.round()
        return frame.filter(was_open).select(columns)

    def period(self, selection: Selection) -> tuple[datetime, datetime] | None:
        """When the first and the last of them started."""
        return self._store.period(selection)

    def events(self, since: datetime | None, until: datetime | None) -> list[FleetEvent]:
        return self._store.events(since, until)

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None = None) -> int:
        """All or nothing, making the store if there is none. Returns how many were new."""
        return self._store.add(items, imported_from)

    def imports(self) -> list[str]:
        """Each `imported_from` that the store holds. None if there is no store yet."""
        return self._store.imports()

    def remove_import(self, imported_from: str) -> int:
        return self._store.remove_import(imported_from)

    def fill_engine_times(self, times: EngineTimes) -> int:
        """Sets null fields from (record_id, queue_ms, prefill_ms). Returns how many changed."""
        return self._store.fill_engine_times(times)

    def _joined(self, parts: list[pl.DataFrame], columns: Sequence[str]) -> pl.DataFrame:
        """In one piece, or Polars would copy it all in the middle of some later step."""
        frame = pl.concat(parts or [pl.DataFrame(schema={n: SCHEMA[n] for n in columns})])
        parts.clear()
        for place, chunks in enumerate(frame.n_chunks("all")):
            if chunks > 1:  # a column at a time, so that little is held twice
                frame.replace_column(place, frame.to_series(place).rechunk())
        if timeless := frame["started_at"].null_count():
            log.warning("%s: left out %d records whose started_at is no time", self.name, timeless)
            frame = frame.drop_nulls("started_at")
        if not frame["started_at"].is_sorted():  # times in another spelling
            frame = frame.sort("started_at", maintain_order=True)
        return frame


def _with(columns: Sequence[str], *needed: str) -> list[str]:
    return list(dict.fromkeys([*columns, *needed]))
