"""Reading what a gateway stored, with plain SQL and none of its own code."""

import sqlite3
from contextlib import closing
from datetime import datetime
from typing import NamedTuple

from tests.real.postgres import sql


class Row(NamedTuple):
    request_id: str
    outcome: str
    error_reason: str | None
    status: int | None
    replica: str | None
    attempts: int
    stream: bool | None
    upload_ms: float | None
    wait_ms: float | None
    connect_ms: float | None
    headers_ms: float | None
    chunks: int | None
    client_blocked_ms: float | None
    loop_lag_ms: float
    total_ms: float
    started_at: float  # Unix time


_ALL = f"SELECT {', '.join(Row._fields)} FROM records"


def query(path, statement):
    """Read-only, so that it leaves a killed gateway's log for the next gateway to recover."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        return db.execute(statement).fetchall()


def count_in_file(path):
    return query(path, "SELECT coalesce(max(rowid), 0) FROM records")[0][0]


def rows_in_file(path):
    return [
        Row(*row[:-1], datetime.fromisoformat(row[-1]).timestamp()) for row in query(path, _ALL)
    ]


def rows_in_postgres(url):
    found = sql(f"{url}?options=-cdatestyle%3DISO", _ALL)
    return [Row(*row[:-1], row[-1].timestamp()) for row in found]
