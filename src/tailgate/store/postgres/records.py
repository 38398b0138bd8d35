"""What `RecordStore` does on PostgreSQL."""

import io
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import polars as pl

from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS, FleetEvent, Record, format_time
from tailgate.store.conditions import FILL_ENGINE_TIMES, IMPORTS, EngineTimes, between, matching
from tailgate.store.errors import StoreError
from tailgate.store.postgres.database import Connection, Database
from tailgate.store.postgres.reader import bound, find_by_id, reading, select, utc_text
from tailgate.store.postgres.schema import as_stored, migrate, stored_version
from tailgate.store.postgres.writing import insert, remove_import, searchable
from tailgate.store.rows import EVENTS, RECORDS, event_from_row, from_row, rows_by_table
from tailgate.store.schema import LONG_MS
from tailgate.store.selection import Selection
from tailgate.store.text_frame import TEXT_SCHEMA, parse_csv, typed

_BATCH = 10_000
_INSERT_AT_ONCE = 2000
_PARSE_AT_BYTES = 8 << 20
_OLDEST_FIRST = "ORDER BY records.started_at, record_id"


class PostgresRecords:
    def __init__(self, url: str) -> None:
        self._database = Database(url)
        self.name = self._database.name

    def by_id(self, any_id: str) -> list[Record]:
        with reading(self._database) as db:
            return find_by_id(db, any_id)

    def by_traces(self, trace_ids: Sequence[str]) -> list[Record]:
        ids = {"ids": [searchable(one) for one in trace_ids]}
        with reading(self._database) as db:
            rows = select(db, RECORDS, f"trace_id = ANY(:ids) {_OLDEST_FIRST}", ids)
        return [from_row(row) for row in rows]

    def frames(
        self, selection: Selection, columns: Sequence[str], latest: int | None
    ) -> list[pl.DataFrame]:
        where, values = matching(selection)
        with reading(self._database) as db:
            if latest is None:
                return _copy(db, columns, f"{where} {_OLDEST_FIRST}", values)
            newest = f"{where} ORDER BY records.started_at DESC, record_id DESC LIMIT {latest}"
            return [part.reverse() for part in reversed(_copy(db, columns, newest, values))]

    def batches(self, selection: Selection) -> Iterator[pl.DataFrame]:
        """A query each, so that a slow consumer holds no snapshot."""
        where, values = matching(selection)
        after = ""
        with reading(self._database) as db:
            while parts := _copy(
                db, COLUMNS, f"{where} {after} {_OLDEST_FIRST} LIMIT {_BATCH}", values
            ):
                yield (batch := pl.concat(parts))
                after = "AND (started_at, record_id) > (:last_at, :last_id)"
                values["last_at"] = format_time(batch["started_at"][-1])
                values["last_id"] = batch["record_id"][-1]

    def around(
        self, start: datetime, near: Selection, before: Selection, columns: Sequence[str]
    ) -> list[pl.DataFrame]:
        where, values = matching(before)
        still_open = "date_part('epoch', started_at) + total_ms / 1000 + 1 >= :start"
        long = f"{where} AND total_ms > {LONG_MS} AND {still_open} {_OLDEST_FIRST}"
        with reading(self._database) as db:
            early = _copy(db, columns, long, {**values, "start": start.timestamp()})
        return early + self.frames(near, columns, None)

    def period(self, selection: Selection) -> tuple[datetime, datetime] | None:
        where, values = matching(selection)
        ends = f"{utc_text('min(started_at)')}, {utc_text('max(started_at)')}"
        with reading(self._database) as db:
            ((first, last),) = db.execute(
                *bound(f"SELECT {ends} FROM records WHERE {where}", values)
            )
        return (datetime.fromisoformat(first), datetime.fromisoformat(last)) if first else None

    def events(self, since: datetime | None, until: datetime | None) -> list[FleetEvent]:
        where, values = between("at", since, until)
        with reading(self._database) as db:
            rows = select(db, EVENTS, f"{where} ORDER BY at, event_id", values)
        return [event_from_row(row) for row in rows]

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None) -> int:
        added = 0
        with self._database.connected() as db:
            migrate(db, self.name)
            with db.transaction():
                for table, rows in rows_by_table(items, imported_from):
                    for at in range(0, len(rows), _INSERT_AT_ONCE):
                        new, refusals = insert(db, table, rows[at : at + _INSERT_AT_ONCE])
                        if refusals:
                            raise StoreError(f"{self.name}: refused a record: {refusals[0]}")
                        added += new
        return added

    def imports(self) -> list[str]:
        with self._database.connected() as db:
            if not stored_version(db, self.name) or as_stored(db, RECORDS) != RECORDS:
                return []
            return [name for (name,) in db.execute(IMPORTS)]

    def remove_import(self, imported_from: str) -> int:
        with reading(self._database) as db:
            return remove_import(db, imported_from)

    def fill_engine_times(self, times: EngineTimes) -> int:
        given = "(SELECT %s::text AS id, %s::float8 AS queue, %s::float8 AS prefill)"
        with reading(self._database) as db, db.transaction(), db.cursor() as cursor:
            cursor.executemany(FILL_ENGINE_TIMES.format(given=given), times)
            return max(0, cursor.rowcount)


def _copy(
    db: Connection, columns: Sequence[str], clauses: str, values: Mapping[str, Any]
) -> list[pl.DataFrame]:
    stored = as_stored(db, RECORDS).columns
    listed = ", ".join(_printed(name) if name in stored else "NULL" for name in columns)
    query = f"COPY (SELECT {listed} FROM records WHERE {clauses}) TO STDOUT (FORMAT csv)"
    parts, text = [], io.BytesIO()
    with db.cursor() as cursor, cursor.copy(*bound(query, values)) as lines:
        for line in lines:
            text.write(line)
            if text.tell() > _PARSE_AT_BYTES:
                parts.append(_parse(text, columns))
                text = io.BytesIO()
    return [*parts, _parse(text, columns)] if text.tell() else parts


def _printed(name: str) -> str:
    if name == "started_at":
        return utc_text(name)
    return f"{name}::integer" if SCHEMA[name] == pl.Boolean else f'"{name}"'


def _parse(text: io.BytesIO, columns: Sequence[str]) -> pl.DataFrame:
    schema = {name: TEXT_SCHEMA[name] for name in columns}
    frame = typed(parse_csv(text.getvalue(), schema))
    # About half of the columns are the same in all rows, and a constant takes no memory.
    same = frame.select(pl.all().eq_missing(pl.all().first()).all()).row(0, named=True)
    first = frame.row(0, named=True)
    return frame.with_columns(
        pl.lit(first[name], SCHEMA[name]).alias(name) for name in columns if same[name]
    )
