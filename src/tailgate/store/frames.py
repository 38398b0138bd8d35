"""Records from either database as a Polars frame, fast.

Making a Python object of each value costs several times what reading it does. So the database
prints thousands of rows into one text, without the interpreter's lock, and Polars parses that.
"""

import math
import os
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import polars as pl

from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS, format_time
from tailgate.store.query import Condition, Selection, matching
from tailgate.store.schema import LONG_MS, storable
from tailgate.store.sqlite import reading

if TYPE_CHECKING:
    from tailgate.store.postgres import Database

_TEXT_SCHEMA: dict[str, pl.DataType] = {
    name: pl.Int64() if kind == pl.Boolean else kind for name, kind in SCHEMA.items()
} | {"started_at": pl.String()}
_OUR_TIME = "%Y-%m-%dT%H:%M:%S.%6fZ"  # Polars parses this spelling four times as fast as %.6f.
_OTHER_TIMES = ("%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%dT%H:%M:%S%.f")

_CHUNK = 16_000  # rows of one SQLite transaction, short enough for a gateway's log to be reused
_EXACT_UP_TO = 5000  # More rows than this are read `quickly`.
_MOST_THREADS = 4
_SAMPLED_ROWS = 50  # that tell which columns are nearly constant
_NULL_OR_QUOTED = re.compile(rb"('[^']*')|NULL")
_FIELD, _LINE = "\x1f", "\x1e"
_UNUSUAL = "unusual_rowid"  # a column for the rows in which those are not
# SQLite prints an integer three times as fast as a fraction, so these go as whole multiples.
_SCALES = {
    name: scale
    for ending, scale in (("_ms", 1e6), ("_s", 1e9), ("_usage", 1e15), ("_usage_max", 1e15))
    for name in SCHEMA
    if name.endswith(ending)
}
_UNKNOWN = -(2**63)  # which is also what minus infinity prints as

_BATCH = 10_000  # rows from PostgreSQL that are parsed at once
_OLDEST_FIRST = "ORDER BY records.started_at, record_id"


def is_selected(selection: Selection) -> pl.Expr:
    """For records that are in memory, what `matching` is in SQL."""
    tests = [
        pl.col(name).eq_missing(pl.lit(storable(value))) for name, value in selection.equal.items()
    ]
    if selection.since:
        tests.append(pl.col("started_at") >= selection.since.astimezone(UTC))
    if selection.until:
        tests.append(pl.col("started_at") < selection.until.astimezone(UTC))
    return pl.all_horizontal(pl.col("started_at").is_not_null(), *tests)


class SqliteFrames:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = str(path)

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
        """A page of the index at a time, so that memory doesn't grow with the period."""
        where, values = _indexed(selection)
        with reading(self._path) as db:  # What is written from now on is left out.
            ((newest,),) = db.execute("SELECT coalesce(max(rowid), 0) FROM records")
        page = f"AND +rowid <= {newest} ORDER BY started_at, rowid LIMIT {_CHUNK}"
        while True:
            with reading(self._path) as db:
                query = f"SELECT rowid, started_at FROM records WHERE {where} {page}"
                if not (rows := db.execute(query, values).fetchall()):
                    return
            yield self._read([rowid for rowid, _ in rows], COLUMNS, selection, exact=True)
            # SQLite seeks by only one lower bound, so this takes the place of `since`.
            where, given = _indexed(replace(selection, since=None))
            where += " AND (started_at, rowid) > (:started_at, :rowid)"
            values = given | dict(rows[-1])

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

    def _in_period(self, selection: Selection) -> list[int]:
        where, values = _indexed(selection)
        return self._rowids(f"{where} ORDER BY started_at", values)

    def _rowids(self, clauses: str, values: Mapping[str, Any]) -> list[int]:
        rows = f"SELECT rowid AS n FROM records WHERE {clauses}"
        with reading(self._path) as db:
            ((listed,),) = db.execute(f"SELECT json_group_array(n) FROM ({rows})", values)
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
            db.execute("PRAGMA cache_size = 20")  # Each page is read once, so a few will do.
            stored = {column["name"] for column in db.execute("PRAGMA table_info(records)")}
            rows, read = _Rows(db, rowids, equal), [name for name in columns if name in stored]
            frame = rows.exactly(read) if exact else rows.quickly(read)
        # An older store lacks some columns.
        lacking = (pl.lit(None, SCHEMA[name]).alias(name) for name in columns if name not in stored)
        return frame.with_columns(lacking).select(columns)


def _indexed(selection: Selection) -> Condition:
    """What an index alone can tell. The other filters apply as each chunk is read."""
    return matching(replace(selection, **dict.fromkeys(selection.equal.keys() - {"model", "user"})))


def _chunks(rowids: list[int]) -> Iterator[list[int]]:
    return (rowids[at : at + _CHUNK] for at in range(0, len(rowids), _CHUNK))


@dataclass(frozen=True)
class _Rows:
    """Those of the `rowids` that have the `equal` values, in that order."""

    db: sqlite3.Connection
    rowids: Sequence[int]
    equal: Mapping[str, str]

    def exactly(self, columns: Sequence[str]) -> pl.DataFrame:
        return _typed(self._quoted(columns))

    def quickly(self, columns: Sequence[str]) -> pl.DataFrame:
        """Durations come to the nanosecond, other numbers to 15 digits, and empty text as null."""
        # About half of the columns are the same in nearly all rows, and comparing beats printing.
        some = self.rowids[:: len(self.rowids) // _SAMPLED_ROWS + 1]
        sample = _Rows(self.db, some, {})._quoted(columns)
        usual = {
            name: values[0]
            for name, values in sample.to_dict(as_series=False).items()
            if len(set(values)) == 1
            and name != "started_at"
            and values[0] not in (math.inf, -math.inf)
        }
        frame = self._bare([name for name in columns if name not in usual], usual)
        if frame is None:
            return self.exactly(columns)
        at = frame[_UNUSUAL].is_not_null().arg_true()
        others = replace(self, rowids=frame.drop_in_place(_UNUSUAL).drop_nulls().to_list())
        found = others._quoted(list(usual))
        if usual and found.height != len(at):  # Some have expired meanwhile.
            return self.exactly(columns)
        filled = _filled(usual, found, at, frame.height)
        return _typed(frame).with_columns(filled).select(columns)

    def _quoted(self, columns: Sequence[str]) -> pl.DataFrame:
        """Through SQL literals, which can hold any value."""
        if not columns:
            return pl.DataFrame()
        fields = [
            ("%s", f"""CASE typeof("{name}") WHEN 'real' THEN quote("{name}") END""")
            if _TEXT_SCHEMA[name] == pl.Float64
            else ("%Q", f'"{name}"')
            for name in columns
        ]
        text, _ = self._print(fields, {})
        null: str | None = "NULL"
        if b"'NULL'" in text:  # a name that Polars would take for null
            text, null = _NULL_OR_QUOTED.sub(rb"\1", text), None
        schema = {name: _TEXT_SCHEMA[name] for name in columns}
        return _parse_csv(
            text, schema, separator=_FIELD, eol_char=_LINE, quote_char="'", null_values=null
        )

    def _bare(self, columns: Sequence[str], usual: Mapping[str, Any]) -> pl.DataFrame | None:
        """With the rowid of each row that isn't usual. None if a value needs quotes."""
        same = " AND ".join(
            f'"{name}" IS {"NULL" if value is None else f":{name}"}'
            for name, value in usual.items()
        )
        fields = [*map(_field, columns)]
        fields.append(("%s", f"CASE WHEN {same or 1} THEN NULL ELSE records.rowid END"))
        text, count = self._print(fields, usual)
        separators = np.count_nonzero(np.frombuffer(text, np.uint8) == ord(_FIELD))
        if separators != count * len(columns) or b"\r" in text:
            return None
        schema = {name: pl.Int64() if name in _SCALES else _TEXT_SCHEMA[name] for name in columns}
        frame = _parse_csv(
            text, schema | {_UNUSUAL: pl.Int64()}, separator=_FIELD, eol_char=_LINE, quote_char=None
        ).rechunk()
        return pl.DataFrame([*map(_unscaled, frame)]) if frame.height == count else None

    def _print(
        self, fields: Sequence[tuple[str, str]], values: Mapping[str, Any]
    ) -> tuple[bytes, int]:
        """From a printf format and an expression for each field, the lines and their number."""
        formats, expressions = zip(*fields, strict=True)
        line = f"printf('{_FIELD.join(formats)}{_LINE}', {', '.join(expressions)})"
        wanted = "".join(f' AND "{name}" = :equal_{name}' for name in self.equal)
        given = {f"equal_{name}": value for name, value in self.equal.items()}
        text, count = self.db.execute(
            f"SELECT CAST(group_concat({line}, '') AS BLOB), count(*) FROM json_each(:rowids) AS n "
            f"CROSS JOIN records ON records.rowid = n.value{wanted}",
            {**values, **given, "rowids": msgspec.json.encode(self.rowids).decode()},
        ).fetchone()
        return text or b"", count


def _field(name: str) -> tuple[str, str]:
    """The printf format and the expression. In SQLite, text is above every number."""
    if scale := _SCALES.get(name):
        scaled = f"{name} * {scale} + 0.5"
        return "%d", f"CASE WHEN {name} < {1e18 / scale} THEN {scaled} ELSE {_UNKNOWN} END"
    return "%s", f'"{name}"'


def _unscaled(column: pl.Series) -> pl.Series:
    if column.name not in _SCALES:
        return column
    # Polars would divide by a constant through its inverse, which isn't exact.
    whole = column.to_numpy()
    values = np.where(whole == _UNKNOWN, np.nan, whole / _SCALES[column.name])
    return pl.Series(column.name, values, nan_to_null=True)


def _filled(
    usual: Mapping[str, Any], others: pl.DataFrame, at: pl.Series, height: int
) -> Iterator[pl.Series | pl.Expr]:
    """Columns that are `usual`, but for the `others` at their places."""
    places = pl.zeros(height, pl.UInt32, eager=True).scatter(at, range(1, len(at) + 1))
    for column in others:
        name, value = column.name, usual[column.name]
        if column.to_list().count(value) == len(column):
            yield pl.lit(value, SCHEMA[name]).alias(name)  # A constant takes no memory.
        else:
            choices = pl.Series(name, [value], column.dtype).append(column).to_frame()
            yield _typed(choices).to_series().gather(places)


class PostgresFrames:
    def __init__(self, database: "Database") -> None:
        self._database = database
        self.name = database.name

    def frames(
        self, selection: Selection, columns: Sequence[str], latest: int | None
    ) -> list[pl.DataFrame]:
        where, values = matching(selection)
        if latest is None:
            return self._copy(columns, f"{where} {_OLDEST_FIRST}", values)
        newest = f"{where} ORDER BY records.started_at DESC, record_id DESC LIMIT {latest}"
        return [part.reverse() for part in reversed(self._copy(columns, newest, values))]

    def batches(self, selection: Selection) -> Iterator[pl.DataFrame]:
        """A query each, so that a slow consumer holds no snapshot."""
        where, values = matching(selection)
        after = ""
        while parts := self._copy(
            COLUMNS, f"{where} {after} {_OLDEST_FIRST} LIMIT {_BATCH}", values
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
        early = self._copy(columns, long, {**values, "start": start.timestamp()})
        return early + self.frames(near, columns, None)

    def _copy(
        self, columns: Sequence[str], clauses: str, values: Mapping[str, Any]
    ) -> list[pl.DataFrame]:
        lines = self._database.copy({name: _printed(name) for name in columns}, clauses, values)
        texts = iter(lambda: b"".join(islice(lines, _BATCH)), b"")
        return [_parse_copied(text, columns) for text in texts]


def _printed(name: str) -> str:
    if name == "started_at":
        return """to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"""
    return f"{name}::integer" if SCHEMA[name] == pl.Boolean else f'"{name}"'


def _parse_copied(text: bytes, columns: Sequence[str]) -> pl.DataFrame:
    schema = {name: _TEXT_SCHEMA[name] for name in columns}
    frame = _typed(_parse_csv(text, schema))
    # About half of the columns are the same in all rows, and a constant takes no memory.
    same = frame.select(pl.all().eq_missing(pl.all().first()).all()).row(0, named=True)
    first = frame.row(0, named=True)
    return frame.with_columns(
        pl.lit(first[name], SCHEMA[name]).alias(name) for name in columns if same[name]
    )


def _parse_csv(text: bytes, schema: Mapping[str, pl.DataType], **dialect: Any) -> pl.DataFrame:
    """A value that isn't of its column's type becomes null."""
    if not text:
        return pl.DataFrame(schema=schema)
    # Without a header, Polars could take the first value's bytes for a BOM or for compression.
    header = dialect.get("separator", ",").join(schema) + dialect.get("eol_char", "\n")
    return pl.read_csv(
        header.encode() + text,
        schema=schema,
        encoding="utf8-lossy",
        ignore_errors=True,
        truncate_ragged_lines=True,
        **dialect,
    )


def _typed(frame: pl.DataFrame) -> pl.DataFrame:
    """From the types of `_TEXT_SCHEMA`. Infinities become null."""
    columns = []
    for column in frame:
        if column.name == "started_at":
            column = moments(column)
        elif SCHEMA[column.name] == pl.Boolean:
            column = column.cast(pl.Boolean)
        elif column.dtype == pl.Float64 and not math.isfinite(column.sum()):
            column = column.set(~column.is_finite().fill_null(True), None)
        columns.append(column)
    return pl.DataFrame(columns)


def moments(texts: pl.Series) -> pl.Series:
    """Also as someone's own SQL may have spelled them. Without a zone they are UTC."""
    found = _parsed(texts, _OUR_TIME)
    for spelling in _OTHER_TIMES if found.has_nulls() else ():
        found = found.fill_null(_parsed(texts.str.replace(" ", "T"), spelling))
    return found


def _parsed(texts: pl.Series, spelling: str) -> pl.Series:
    return texts.str.to_datetime(
        spelling, time_unit="us", time_zone="UTC", strict=False, cache=False
    )
