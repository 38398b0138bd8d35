"""Rows into PostgreSQL, and out again when they expire."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
import psycopg

from tailgate.record import JSON_COLUMNS
from tailgate.store.postgres.database import Connection, cause_of, transaction
from tailgate.store.postgres.schema import as_stored
from tailgate.store.rows import TABLES, Row, Table, cleaned

_EXPIRE_AT_ONCE = 2000
_LONGEST_TEXT = 600  # characters that always fit an index entry
_NUL = re.compile(rb"(\\\\)|\\u0000")
# A bad value, a broken constraint, a value too large: the row's fault, so no retry would help.
_ROW_FAULTS = ("22", "23", "54")


class Inserted(NamedTuple):
    new: int
    refusals: list[str]  # the cause, for each row that was left out


def insert(db: Connection, table: Table, rows: Sequence[Row]) -> Inserted:
    """Rows as SQLite holds them. One that is there already is skipped."""
    try:
        return Inserted(_insert(db, table, rows), [])
    except _Refused:
        pass
    if len(rows) > 1:
        first, second = (insert(db, table, half) for half in _halves(rows))
        return Inserted(first.new + second.new, first.refusals + second.refusals)
    try:
        return Inserted(_insert(db, table, [_trimmed(table, rows[0])]), [])
    except _Refused as refusal:
        return Inserted(0, [str(refusal)])


class _Refused(Exception):
    pass


def _halves(rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Row]]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def _insert(db: Connection, table: Table, rows: Sequence[Row]) -> int:
    try:
        with transaction(db):
            listed = as_stored(db, table).listed
            return db.execute(
                f"INSERT INTO {table.name} ({listed}) SELECT {listed} "
                f"FROM json_populate_recordset(NULL::{table.name}, %s::json) "
                f"ORDER BY {table.key} ON CONFLICT DO NOTHING",  # in order: no deadlock
                (_as_json(table, rows),),
            ).rowcount
    except UnicodeError:
        raise _Refused("text that is not Unicode") from None
    except psycopg.Error as error:
        if (error.sqlstate or "").startswith(_ROW_FAULTS):
            raise _Refused(cause_of(error)) from None
        raise


def _as_json(table: Table, rows: Sequence[Row]) -> str:
    """One parameter for all rows takes a tenth of the interpreter's time that one a value does."""
    objects = [dict(zip(table.columns, row, strict=True)) for row in rows]
    for fields in objects:
        for name in JSON_COLUMNS:
            if isinstance(text := fields.get(name), str):
                fields[name] = msgspec.Raw(text)
    encoded = msgspec.json.encode(objects)
    if b"\\u0000" in encoded:  # PostgreSQL's text can't hold it
        encoded = _NUL.sub(lambda match: match[1] or b"\\ufffd", encoded)
    return encoded.decode()


def _trimmed(table: Table, row: Row) -> Row:
    def trim(name: str, value: Any) -> Any:
        return value[:_LONGEST_TEXT] if type(value) is str and name not in JSON_COLUMNS else value

    return [trim(name, value) for name, value in zip(table.columns, cleaned(row), strict=True)]


def holds(db: Connection, table: Table, key: str) -> bool:
    query = f"SELECT FROM {table.name} WHERE {table.key} = %s"
    return db.execute(query, (searchable(key),)).rowcount > 0


def searchable(text: str) -> str:
    """As `insert` would have stored it."""
    return str(cleaned([text])[0]).replace("\0", "\ufffd")


def expire(db: Connection, before: datetime) -> bool:
    """Deletes some of what is older. True if more is left."""
    deleted = [_delete(db, t, f"{t.time} < %s AND {t.expires}", before) for t in TABLES]
    return _EXPIRE_AT_ONCE in deleted


def remove_import(db: Connection, imported_from: str) -> int:
    return db.execute("DELETE FROM records WHERE imported_from = %s", (imported_from,)).rowcount


def _delete(db: Connection, table: Table, where: str, *values: object) -> int:
    """The oldest such rows, leaving those that another gateway is at."""
    return db.execute(
        f"DELETE FROM {table.name} WHERE {table.key} = ANY(ARRAY("
        f"SELECT {table.key} FROM {table.name} WHERE {where} "
        f"ORDER BY {table.time} LIMIT {_EXPIRE_AT_ONCE} FOR UPDATE SKIP LOCKED))",
        values,
    ).rowcount
