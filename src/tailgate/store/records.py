"""The store as commands use it, or several that they read as one."""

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
from tailgate.store.merging import merged_batches, merged_frames, merged_items
from tailgate.store.schema import LONG_MS
from tailgate.store.selection import Selection
from tailgate.store.sqlite_records import SqliteRecords

if TYPE_CHECKING:
    from tailgate.store.postgres.records import PostgresRecords

    _Store = SqliteRecords | PostgresRecords

log = logging.getLogger("tailgate")


def _open(url: str) -> "_Store":
    if not is_postgres(url):
        return SqliteRecords(store_path(url))
    from tailgate.store.postgres.records import PostgresRecords  # psycopg is slow to import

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
