"""The tables of both databases, and how records, events and incidents become their rows.

A row always has the form that SQLite gives it, with times and JSON as text. So what is read from
a spool can be sent to PostgreSQL as it is, and one piece of code reads the rows of both.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from tailgate.errors import StoreError
from tailgate.record import COLUMNS, JSON_COLUMNS, FleetEvent, Incident, Record, format_time

APPLICATION_ID = 0x7461696C  # "tail"
LONG_MS = 60_000  # longer requests are in the index `long_records`

# Step n leads from version n to n + 1. A released step never changes: add another.
SQLITE_MIGRATIONS = (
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
    );
    CREATE INDEX records_by_user ON records (user, started_at) WHERE user IS NOT NULL;
    CREATE TABLE tailgate_incidents (
        incident_id TEXT PRIMARY KEY, cause TEXT NOT NULL, model TEXT, replica TEXT, app TEXT,
        began TEXT NOT NULL, ended TEXT, opened_at TEXT NOT NULL, closed_at TEXT,
        summary TEXT NOT NULL, fix TEXT NOT NULL, requests INTEGER NOT NULL, lost_s REAL NOT NULL,
        details TEXT NOT NULL
    );
    CREATE TABLE tailgate_digests (hour TEXT PRIMARY KEY, digest BLOB NOT NULL);
    CREATE TABLE tailgate_leases (
        job TEXT PRIMARY KEY, holder TEXT NOT NULL, held_until TEXT NOT NULL
    );
    CREATE TABLE tailgate_progress (
        job TEXT PRIMARY KEY, done_until TEXT NOT NULL, saved_at TEXT NOT NULL
    )
    """,
)
# Older gateways share a database during an upgrade and after a rollback, and they refuse a higher
# `version` in `tailgate_schema`. So only a step that they can't live with adds one there.
POSTGRES_MIGRATIONS = (
    """
    CREATE TABLE tailgate_schema (version integer PRIMARY KEY);
    INSERT INTO tailgate_schema VALUES (1);
    CREATE TABLE records (
        record_id text PRIMARY KEY, request_id text, upstream_request_id text, trace_id text,
        started_at timestamptz NOT NULL, gateway text, source text,
        pool text, replica text, replica_labels jsonb, model text, operation text, dialect text,
        stream boolean,
        app text, "user" text, session text, run text, request_class text, template text,
        thinking text, max_tokens bigint, choices bigint, has_tools boolean,
        structured_output boolean, images bigint, prompt_bytes bigint,
        status bigint, finish_reason text, attempts bigint, failed_attempts jsonb,
        client_retry bigint, outcome text, error_reason text, error_status bigint,
        input_tokens bigint, cached_tokens bigint, cache_write_tokens bigint,
        output_tokens bigint, reasoning_tokens bigint,
        prefix jsonb, cache text, miss_reason text, changed_part text, changed_offset bigint,
        cost float8,
        upload_ms float8, gateway_ms float8, wait_ms float8, retry_ms float8, connect_ms float8,
        upstream_ttft_ms float8, headers_ms float8, queue_ms float8, prefill_ms float8,
        ttft_ms float8, first_answer_ms float8, decode_ms float8, tpot_ms float8,
        chunks bigint, reads bigint, median_gap_ms float8, max_gap_ms float8, gaps jsonb,
        stalls bigint, held_ms float8,
        client_blocked_ms float8, loop_lag_ms float8, finish_ms float8, total_ms float8,
        inflight bigint, "limit" bigint, mode text, engine_running bigint,
        engine_waiting bigint, kv_usage float8, gpu_usage float8, replica_age_s float8,
        signals_age_ms float8,
        kv_usage_max float8, engine_waiting_max bigint, replica_preemptions bigint
    );
    CREATE INDEX records_by_time ON records (started_at, record_id);
    CREATE INDEX records_by_model ON records (model, started_at);
    CREATE INDEX records_by_request ON records (request_id);
    CREATE INDEX records_by_upstream_request ON records (upstream_request_id);
    CREATE INDEX records_by_trace ON records (trace_id);
    CREATE INDEX long_records ON records (started_at, total_ms) WHERE total_ms > 60000;
    CREATE TABLE fleet_events (
        event_id text PRIMARY KEY, at timestamptz NOT NULL, gateway text, kind text NOT NULL,
        pool text, replica text, reason text
    );
    CREATE INDEX fleet_events_by_time ON fleet_events (at)
    """,
    # This step reads no row, so gateways wait only for a moment. The index by user comes after it.
    """
    ALTER TABLE tailgate_schema ADD steps integer;
    ALTER TABLE records ADD engine text, ADD is_provider boolean, ADD engine_hit_rate float8,
        ADD engine_deferred_max bigint, ADD imported_from text;
    CREATE TABLE IF NOT EXISTS tailgate_retention (
        gateway text PRIMARY KEY, seconds float8 NOT NULL, asked_at timestamptz NOT NULL
    );
    CREATE TABLE IF NOT EXISTS tailgate_incidents (
        incident_id text PRIMARY KEY, cause text NOT NULL, model text, replica text, app text,
        began timestamptz NOT NULL, ended timestamptz,
        opened_at timestamptz NOT NULL, closed_at timestamptz,
        summary text NOT NULL, fix text NOT NULL, requests bigint NOT NULL, lost_s float8 NOT NULL,
        details jsonb NOT NULL
    );
    CREATE TABLE IF NOT EXISTS tailgate_digests (
        hour timestamptz PRIMARY KEY, digest bytea NOT NULL
    );
    CREATE TABLE IF NOT EXISTS tailgate_leases (
        job text PRIMARY KEY, holder text NOT NULL, held_until timestamptz NOT NULL
    );
    CREATE TABLE IF NOT EXISTS tailgate_progress (
        job text PRIMARY KEY, done_until timestamptz NOT NULL, saved_at timestamptz NOT NULL
    )
    """,
)

Row = Sequence[Any]


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]  # the first is the unique ID
    time: str  # the column by which rows expire
    expires: str = "true"  # SQL for the rows that retention and a full disk may delete

    @property
    def key(self) -> str:
        return self.columns[0]

    @property
    def listed(self) -> str:
        return ", ".join(f'"{name}"' for name in self.columns)


# An imported export keeps its `source`, and the first release's imports have no `imported_from`.
_NOT_IMPORTED = "imported_from IS NULL AND coalesce(source, '') <> 'import'"
RECORDS = Table("records", (*COLUMNS, "imported_from"), "started_at", _NOT_IMPORTED)
EVENTS = Table("fleet_events", FleetEvent.__struct_fields__, "at")
INCIDENTS = Table(
    "tailgate_incidents",
    (
        *("incident_id", "cause", "model", "replica", "app", "began", "ended", "opened_at"),
        *("closed_at", "summary", "fix", "requests", "lost_s", "details"),
    ),
    "closed_at",
)
FORWARDED = (RECORDS, EVENTS)
EXPIRING = (RECORDS, EVENTS, INCIDENTS)

TIME_POSITION = COLUMNS.index("started_at")
_SOURCE_POSITION = COLUMNS.index("source")
_JSON_POSITIONS = tuple(COLUMNS.index(name) for name in JSON_COLUMNS)


def rows_by_table(
    items: Sequence[Record | FleetEvent], imported_from: str | None = None
) -> list[tuple[Table, list[Row]]]:
    records: list[Row] = [
        _record_row(item, imported_from) for item in items if isinstance(item, Record)
    ]
    events: list[Row] = [
        (item.event_id, format_time(item.at), *msgspec.structs.astuple(item)[2:])
        for item in items
        if isinstance(item, FleetEvent)
    ]
    return [(RECORDS, records), (EVENTS, events)]


def _record_row(record: Record, imported_from: str | None) -> list[Any]:
    row = [*msgspec.structs.astuple(record)[: len(COLUMNS)], imported_from]
    row[TIME_POSITION] = format_time(record.started_at)
    for position in _JSON_POSITIONS:
        if row[position] is not None:
            try:
                row[position] = msgspec.json.encode(row[position]).decode()
            except UnicodeEncodeError:
                row[position] = None
    return row


def is_imported(row: Row) -> bool:
    return row[-1] is not None or row[_SOURCE_POSITION] == "import"


def incident_row(incident: Incident) -> dict[str, Any]:
    """What a person would search by has a column. The other fields are JSON in `details`."""
    fields = {
        name: format_time(value) if isinstance(value, datetime) else value
        for name, value in msgspec.structs.asdict(incident).items()
    }
    row = {name: fields.pop(name) for name in INCIDENTS.columns if name != "details"}
    return row | {"details": msgspec.json.encode(fields).decode()}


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


def from_row(row: Mapping[str, Any]) -> Record:
    try:
        return _record(row)
    except (msgspec.MsgspecError, TypeError):  # Someone's own SQL wrote it.
        return _readable_part(row)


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


def event_from_row(row: Mapping[str, Any]) -> FleetEvent:
    try:
        return msgspec.convert({**row, "gateway": row["gateway"] or ""}, FleetEvent)
    except msgspec.MsgspecError as error:
        raise StoreError(f"the event {row['event_id']!r} cannot be read: {error}") from None


def incident_from_row(row: Mapping[str, Any]) -> Incident:
    try:
        return msgspec.convert({**msgspec.json.decode(row["details"]), **row}, Incident)
    except (msgspec.MsgspecError, TypeError) as error:
        raise StoreError(f"the incident {row['incident_id']!r} cannot be read: {error}") from None
