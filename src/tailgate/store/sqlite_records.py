"""What `RecordStore` does on a SQLite file."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS, FleetEvent, Record, format_time
from tailgate.store.conditions import FILL_ENGINE_TIMES, IMPORTS, EngineTimes, between, matching
from tailgate.store.packing import Rows
from tailgate.store.reader import find_by_id, reading
from tailgate.store.rows import event_from_row, from_row, storable
from tailgate.store.schema import LONG_MS
from tailgate.store.selection import Selection
from tailgate.store.text_frame import moments
from tailgate.store.writer import StoreWriter

_CHUNK = 16_000  # rows of one read transaction, short enough for a gateway's log to be reused
_EXACT_UP_TO = 5000
_MOST_THREADS = 4


class SqliteRecords:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = str(path)

    def by_id(self, any_id: str) -> list[Record]:
        return find_by_id(self._path, any_id)

    def by_traces(self, trace_ids: Sequence[str]) -> list[Record]:
        rows = self._ask(
            "SELECT * FROM records WHERE trace_id IN (SELECT value FROM json_each(:ids)) "
            "ORDER BY +started_at",
            {"ids": msgspec.json.encode([storable(one) for one in trace_ids]).decode()},
        )
        return [from_row(row) for row in rows]

    def frames(
        self, selection: Selection, columns: Sequence[str], latest: int | None
    ) -> list[pl.DataFrame]:
        if latest is None:
            return self._read_all(self._in_period(selection), columns, selection)
        where, values = matching(selection)
        newest = self._rowids(
            f"{where} ORDER BY started_at DESC, rowid DESC LIMIT {latest}", values
        )
        return self._read_all(newest[::-1], columns, selection)

    def batches(self, selection: Selection) -> Iterator[pl.DataFrame]:
        for chunk in _chunks(self._in_period(selection)):
            yield self._read(chunk, COLUMNS, selection, exact=True)

    def around(
        self, start: datetime, near: Selection, before: Selection, columns: Sequence[str]
    ) -> list[pl.DataFrame]:
        where, values = matching(Selection(since=before.since, until=before.until))
        still_open = "julianday(started_at) + (total_ms + 2) / 864e5 >= julianday(:start)"
        long = self._rowids(
            f"{where} AND total_ms > {LONG_MS} AND {still_open} ORDER BY started_at",
            values | {"start": format_time(start)},
        )
        return self._read_all(long + self._in_period(near), columns, near)

    def period(self, selection: Selection) -> tuple[datetime, datetime] | None:
        where, values = matching(selection)
        end = f"SELECT started_at FROM records WHERE {where} ORDER BY started_at"
        (ends,) = self._ask(f"SELECT ({end} LIMIT 1), ({end} DESC LIMIT 1)", values)
        found = moments(pl.Series([str(end) for end in ends])).drop_nulls()
        return (found[0], found[-1]) if len(found) else None

    def events(self, since: datetime | None, until: datetime | None) -> list[FleetEvent]:
        where, values = between("at", since, until)
        rows = self._ask(f"SELECT * FROM fleet_events WHERE {where} ORDER BY at", values)
        return [event_from_row(row) for row in rows]

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None) -> int:
        with closing(StoreWriter(self._path)) as writer:
            return writer.add(items, imported_from)

    def imports(self) -> list[str]:
        if not (self._path.exists() and self._path.stat().st_size):
            return []
        with reading(self._path) as db:
            found = db.execute(IMPORTS) if "imported_from" in _columns(db) else ()
            return [name for (name,) in found]

    def remove_import(self, imported_from: str) -> int:
        with closing(StoreWriter(self._path)) as writer:
            return sum(iter(partial(writer.remove_import, imported_from), 0))

    def fill_engine_times(self, times: EngineTimes) -> int:
        given = "(SELECT ?1 AS id, ?2 AS queue, ?3 AS prefill)"
        with closing(StoreWriter(self._path)) as writer, writer.transaction() as db:
            return db.executemany(FILL_ENGINE_TIMES.format(given=given), times).rowcount

    def _ask(self, query: str, values: Mapping[str, Any]) -> list[Any]:
        with reading(self._path) as db:
            return db.execute(query, values).fetchall()

    def _in_period(self, selection: Selection) -> list[int]:
        """From an index alone. The other filters apply as each chunk is read."""
        where, values = matching(Selection(since=selection.since, until=selection.until))
        return self._rowids(f"{where} ORDER BY started_at", values)

    def _rowids(self, clauses: str, values: Mapping[str, Any]) -> list[int]:
        rows = f"SELECT rowid AS n FROM records WHERE {clauses}"
        ((listed,),) = self._ask(f"SELECT json_group_array(n) FROM ({rows})", values)
        return msgspec.json.decode(listed, type=list[int])

    def _read_all(
        self, rowids: list[int], columns: Sequence[str], selection: Selection
    ) -> list[pl.DataFrame]:
        exact = len(rowids) <= _EXACT_UP_TO
        read = partial(self._read, columns=columns, selection=selection, exact=exact)
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
            return list(threads.map(read, _chunks(rowids)))

    def _read(
        self, rowids: list[int], columns: Sequence[str], selection: Selection, *, exact: bool
    ) -> pl.DataFrame:
        equal = {name: storable(value) for name, value in selection.equal.items()}
        with reading(self._path) as db:
            db.execute("PRAGMA cache_size = 20")  # pages are read once; few stay in the CPU's cache
            stored = _columns(db)
            rows, read = Rows(db, rowids, equal), [name for name in columns if name in stored]
            frame = rows.exactly(read) if exact else rows.quickly(read)
        # An older store lacks some columns.
        lacking = (pl.lit(None, SCHEMA[name]).alias(name) for name in columns if name not in stored)
        return frame.with_columns(lacking).select(columns)


def _columns(db: sqlite3.Connection) -> set[str]:
    return {column["name"] for column in db.execute("PRAGMA table_info(records)")}


def _chunks(rowids: list[int]) -> Iterator[list[int]]:
    return (rowids[at : at + _CHUNK] for at in range(0, len(rowids), _CHUNK))
