"""Single records from PostgreSQL. The gateway uses this too, so it knows no frames."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tailgate.record import JSON_COLUMNS, Record
from tailgate.store.errors import StoreError
from tailgate.store.postgres.database import Connection, Database, deadline
from tailgate.store.postgres.schema import as_stored, stored_version
from tailgate.store.postgres.writing import searchable
from tailgate.store.reader import BY_ANY_ID, MOST_MATCHES
from tailgate.store.rows import RECORDS, Table, from_row

_FIRST_ANSWER_S = 10
_PARAMETER = re.compile(r"(?<![:\w]):([a-z_]+)")


@contextlib.contextmanager
def reading(database: Database, within_s: int | None = None) -> Iterator[Connection]:
    with database.connected(within_s) as db:
        with deadline(db, within_s or _FIRST_ANSWER_S):
            version = stored_version(db, database.name)
        if not version:
            raise StoreError(
                f"{database.name}: has no tailgate store; pass the --records that "
                "`tailgate serve` writes"
            )
        yield db


def bound(query: str, values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """A query with `:name` parameters, as psycopg takes it."""
    given = {name: searchable(v) if isinstance(v, str) else v for name, v in values.items()}
    return _PARAMETER.sub(r"%(\1)s", query), given


def utc_text(column: str) -> str:
    """SQL for a time as SQLite holds it, whatever the session's zone and date style."""
    return f"""to_char({column} AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"""


def select(
    db: Connection, table: Table, clauses: str, values: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Rows as SQLite would give them."""
    table = as_stored(db, table)
    special = {name: f"{name}::text" for name in JSON_COLUMNS} | {table.time: utc_text(table.time)}
    listed = ", ".join(special.get(name, f'"{name}"') for name in table.columns)
    rows = db.execute(*bound(f"SELECT {listed} FROM {table.name} WHERE {clauses}", values))
    return [dict(zip(table.columns, row, strict=True)) for row in rows]


def find_by_id(db: Connection, any_id: str) -> list[Record]:
    """The latest records with this request, upstream, record or trace ID, oldest first."""
    # By an expression, or the planner may walk the whole time index in search of a match.
    clauses = f"{BY_ANY_ID} ORDER BY started_at + '0 s' DESC LIMIT {MOST_MATCHES}"
    return [from_row(row) for row in reversed(select(db, RECORDS, clauses, {"id": any_id}))]
