"""Records and fleet events as table rows, and back.

The tables, and the steps that bring an older store up to date.
"""

import contextlib
import math
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from tailgate.errors import StoreError
from tailgate.record import COLUMNS, JSON_COLUMNS, FleetEvent, Record, format_time

Row = Sequence[Any]

_JSON_POSITIONS = tuple(COLUMNS.index(name) for name in JSON_COLUMNS)
_TIME_POSITION = COLUMNS.index("started_at")


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]  # the first is the unique ID
    time: str
    expires: str = "true"  # SQL for the rows that retention and a full disk may delete

    @property
    def key(self) -> str:
        return self.columns[0]

    @property
    def listed(self) -> str:
        return ", ".join(f'"{name}"' for name in self.columns)

    def within(self, names: Iterable[str]) -> "Table":
        known = set(names)
        return replace(self, columns=tuple(name for name in self.columns if name in known))


# An imported export keeps its `source`, and an older store's imports have nothing else to show.
_NOT_IMPORTED = "imported_from IS NULL AND coalesce(source, '') <> 'import'"
RECORDS = Table("records", (*COLUMNS, "imported_from"), "started_at", _NOT_IMPORTED)
EVENTS = Table("fleet_events", FleetEvent.__struct_fields__, "at")
TABLES = (RECORDS, EVENTS)


def rows_by_table(
    items: Sequence[Record | FleetEvent], imported_from: str | None = None
) -> list[tuple[Table, list[Row]]]:
    records: list[Row] = [to_row(item, imported_from) for item in items if isinstance(item, Record)]
    events: list[Row] = [
        (item.event_id, format_time(item.at), *msgspec.structs.astuple(item)[2:])
        for item in items
        if isinstance(item, FleetEvent)
    ]
    return [(RECORDS, records), (EVENTS, events)]


def to_row(record: Record, imported_from: str | None = None) -> list[Any]:
    row = [*msgspec.structs.astuple(record)[: len(COLUMNS)], imported_from]
    row[_TIME_POSITION] = format_time(record.started_at)
    for position in _JSON_POSITIONS:
        if row[position] is not None:
            try:
                row[position] = msgspec.json.encode(row[position]).decode()
            except UnicodeEncodeError:
                row[position] = None
    return row


def storable(text: str) -> str:
    """Without lone surrogates, which no database takes."""
    return text.encode(errors="replace").decode()


def cleaned(row: Row) -> list[Any]:
    """With what a database can't hold replaced, so that the rest of the row is kept."""
    return [_cleaned(value) for value in row]


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else None
    return value if isinstance(value, float) and math.isfinite(value) else None


def from_row(row: sqlite3.Row | Mapping[str, Any]) -> Record:
    fields = dict(row)
    try:
        return _record(fields)
    except (msgspec.MsgspecError, TypeError):  # someone's own SQL wrote it
        return _readable_part(fields)


def _record(fields: Mapping[str, Any]) -> Record:
    decoded = {
        name: msgspec.json.decode(value) if name in JSON_COLUMNS else value
        for name, value in fields.items()
        if value is not None
    }
    return msgspec.convert(decoded, Record, strict=False)


def _readable_part(fields: Mapping[str, Any]) -> Record:
    kept = {name: fields[name] for name in ("record_id", "started_at")}
    for name, value in fields.items():
        with contextlib.suppress(msgspec.MsgspecError, TypeError):
            _record(kept | {name: value})
            kept[name] = value
    try:
        return _record(kept)
    except msgspec.MsgspecError as error:
        raise StoreError(f"the record {kept['record_id']!r} cannot be read: {error}") from None


def event_from_row(row: sqlite3.Row | Mapping[str, Any]) -> FleetEvent:
    fields = dict(row)
    try:
        return msgspec.convert(fields | {"gateway": fields["gateway"] or ""}, FleetEvent)
    except msgspec.MsgspecError as error:
        raise StoreError(f"the event {fields['event_id']!r} cannot be read: {error}") from None


APPLICATION_ID = 0x7461696C  # "tail"
LONG_MS = 60_000  # longer requests are in the index `long_records`, here and in PostgreSQL

# Step n leads from version n to n + 1. A released step never changes: add another.
MIGRATIONS = (
    """
    CREATE TABLE records (
        record_id TEXT NOT NULL UNIQUE, request_id TEXT, upstream_request_id TEXT, trace_id TEXT,
        started_at TEXT NOT NULL, gateway TEXT, source TEXT,
        pool TEXT, replica TEXT, replica_labels TEXT, model TEXT, operation TEXT, dialect TEXT,
        stream BOOLEAN,
        app TEXT, user TEXT, session TEXT, run TEXT, request_class TEXT, template TEXT,
        thinking TEXT, max_tokens INTEGER, choices INTEGER, has_tools BOOLEAN,
        structured_output BOOLEAN, images INTEGER, prompt_bytes INTEGER,
        status INTEGER, finish_reason TEXT, attempts INTEGER, failed_attempts TEXT,
        client_retry INTEGER, outcome TEXT, error_reason TEXT, error_status INTEGER,
        input_tokens INTEGER, cached_tokens INTEGER, cache_write_tokens INTEGER,
        output_tokens INTEGER, reasoning_tokens INTEGER,
        prefix TEXT, cache TEXT, miss_reason TEXT, changed_part TEXT, changed_offset INTEGER,
        cost REAL,
        upload_ms REAL, gateway_ms REAL, wait_ms REAL, retry_ms REAL, connect_ms REAL,
        upstream_ttft_ms REAL, headers_ms REAL, queue_ms REAL, prefill_ms REAL,
        ttft_ms REAL, first_answer_ms REAL, decode_ms REAL, tpot_ms REAL,
        chunks INTEGER, reads INTEGER, median_gap_ms REAL, max_gap_ms REAL, gaps TEXT,
        stalls INTEGER, held_ms REAL,
        client_blocked_ms REAL, loop_lag_ms REAL, finish_ms REAL, total_ms REAL,
        inflight INTEGER, "limit" INTEGER, mode TEXT, engine_running INTEGER,
        engine_waiting INTEGER, kv_usage REAL, gpu_usage REAL, replica_age_s REAL,
        signals_age_ms REAL,
        kv_usage_max REAL, engine_waiting_max INTEGER, replica_preemptions INTEGER
    );
    CREATE INDEX records_by_time ON records (started_at);
    CREATE INDEX records_by_request ON records (request_id);
    CREATE INDEX records_by_upstream_request ON records (upstream_request_id);
    CREATE INDEX records_by_trace ON records (trace_id);
    CREATE TABLE fleet_events (
        event_id TEXT NOT NULL UNIQUE, at TEXT NOT NULL, gateway TEXT, kind TEXT NOT NULL,
        pool TEXT, replica TEXT, reason TEXT
    );
    CREATE INDEX fleet_events_by_time ON fleet_events (at)
    """,
    """
    CREATE INDEX records_by_model ON records (model, started_at);
    CREATE INDEX long_records ON records (started_at, total_ms) WHERE total_ms > 60000;
    CREATE TABLE forwarded (table_name TEXT PRIMARY KEY, last_row INTEGER NOT NULL, last_id TEXT)
    """,
    """
    ALTER TABLE records ADD engine TEXT;
    ALTER TABLE records ADD is_provider BOOLEAN;
    ALTER TABLE records ADD engine_hit_rate REAL;
    ALTER TABLE records ADD engine_deferred_max INTEGER;
    ALTER TABLE records ADD imported_from TEXT;
    CREATE TABLE tailgate_retention (
        gateway TEXT PRIMARY KEY, seconds REAL NOT NULL, asked_at TEXT NOT NULL
    )
    """,
)
VERSION = len(MIGRATIONS)


def stored_version(connection: sqlite3.Connection, path: Path) -> int:
    """0 for an empty database. Refuses another program's database and a newer tailgate's."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise StoreError(f"{path}: is another program's database; pass another --records")
    if version > VERSION:
        raise StoreError(
            f"{path}: was written by a newer tailgate (store version {version}, this one reads "
            f"up to {VERSION}); upgrade tailgate. The file was not changed"
        )
    return int(version)


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")  # another gateway may be starting on the same file
        for step in MIGRATIONS[stored_version(connection, path) :]:
            for statement in step.split(";"):
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {VERSION}")
