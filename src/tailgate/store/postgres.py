"""Reaching a PostgreSQL database without ever showing its password.

The tables in PostgreSQL, and the steps that bring an older store up to date.

Rows into PostgreSQL, and out again when they expire.

Single records from PostgreSQL. The gateway uses this too, so it knows no frames.

Which records fit PostgreSQL's `tailgate.max_size`.

On a full disk PostgreSQL can't even delete, so the oldest must go before that. Its files don't
shrink, and a vacuum hands the space of deleted rows to new ones. So what counts is the size of the
rows that are left. The server holds the bound, so that all gateways come to the same answer.

Whether a gateway could use a database, found out without changing it.
"""

import contextlib
import os
import re
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from tailgate.errors import StoreError
from tailgate.record import JSON_COLUMNS, Record
from tailgate.store.schema import APPLICATION_ID, RECORDS, TABLES, Row, Table, cleaned, from_row
from tailgate.store.sqlite import BY_ANY_ID, MOST_MATCHES

Connection = psycopg.Connection[Any]

_CONNECT_S = 5
_LOCK_WAIT = "20s"
# Unless the URL says otherwise. They notice a peer that vanished without a word.
_DEFAULTS = {
    "fallback_application_name": "tailgate",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_BAD_URL = (
    "records: is no valid PostgreSQL URL; write postgresql://USER@HOST:PORT/DATABASE. Put the "
    "password in PGPASSWORD, or percent-encode its @ / and % (as %40 %2F %25)"
)


class Database:
    def __init__(self, url: str) -> None:
        self._given = _parse(url)
        part = self._part
        user, port = part("user", "PGUSER"), part("port", "PGPORT")
        host = part("host", "PGHOST") or part("hostaddr", "PGHOSTADDR")
        service = part("service", "PGSERVICE")
        self.name = (
            f"postgresql://{user and f'{user}@'}{f'[{host}]' if ':' in host else host}"
            f"{port and f':{port}'}/{part('dbname', 'PGDATABASE')}"
            f"{service and f'?service={service}'}"
        )

    def _part(self, key: str, variable: str) -> str:
        return str(self._given.get(key) or os.environ.get(variable, ""))

    @contextlib.contextmanager
    def connected(self, within_s: int | None = None) -> Iterator[Connection]:
        """In autocommit mode. The server's errors leave the block as StoreError."""
        timeout = within_s or self._part("connect_timeout", "PGCONNECT_TIMEOUT") or _CONNECT_S
        options: dict[str, Any] = _DEFAULTS | self._given
        options |= {"connect_timeout": timeout, "client_encoding": "UTF8"}
        try:
            # Nothing is prepared, so that a pooler in transaction mode works.
            db = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
            with contextlib.closing(db):
                yield db
        except psycopg.Error as error:
            raise StoreError(f"{self.name}: {cause_of(error)}") from None
        except UnicodeError:  # from encoding the host's name
            raise StoreError(_BAD_URL) from None


def cause_of(error: psycopg.Error) -> str:
    """One line, without the detail, which quotes rows."""
    return error.diag.message_primary or " ".join(str(error).partition("\n")[0].split())


def _parse(url: str) -> dict[str, Any]:
    """libpq's own messages quote the URL, and it takes the end of `pass@word` for the host."""
    address = url.strip().partition("://")[2]
    try:
        given = conninfo_to_dict(f"postgresql://{address}")
    except (psycopg.Error, ValueError):
        raise StoreError(_BAD_URL) from None
    host, database, port = (str(given.get(key, "")) for key in ("host", "dbname", "port"))
    if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
        raise StoreError(_BAD_URL)
    return given


@contextlib.contextmanager
def transaction(db: Connection) -> Iterator[None]:
    """Waits for a lock only so long, or each try that we give up on leaves a session waiting."""
    with db.transaction():
        # Not for the session: behind a pooler in transaction mode, that is someone else's next.
        db.execute(f"SET LOCAL lock_timeout = '{_LOCK_WAIT}'")
        yield


@contextlib.contextmanager
def deadline(db: Connection, seconds: float) -> Iterator[None]:
    """Cuts the connection if the block takes longer. A hung server enforces no timeout itself."""
    passed = threading.Event()
    with socket.socket(fileno=os.dup(db.fileno())) as line:

        def cut() -> None:
            passed.set()
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(seconds, cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        except psycopg.OperationalError:
            if passed.is_set():
                raise psycopg.OperationalError(f"no answer within {seconds:g} s") from None
            raise
        finally:
            timer.cancel()


# Step n leads from version n to n + 1. A released step never changes: add another.
MIGRATIONS = (
    """
    CREATE TABLE tailgate_schema (version integer PRIMARY KEY);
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
    # It reads no row, so gateways that are writing wait only for a moment.
    """
    ALTER TABLE records ADD engine text, ADD is_provider boolean, ADD engine_hit_rate float8,
        ADD engine_deferred_max bigint, ADD imported_from text;
    CREATE TABLE IF NOT EXISTS tailgate_retention (
        gateway text PRIMARY KEY, seconds float8 NOT NULL, asked_at timestamptz NOT NULL
    )
    """,
)
VERSION = len(MIGRATIONS)
NEEDS_OWNER = (
    "the store is of an older version, and this user may not migrate it; start one gateway as the "
    "tables' owner. Until then newer fields are not stored"
)


def stored_version(db: Connection, name: str) -> int:
    """0 where there are no tables yet. Refuses another program's and a newer tailgate's."""
    found = db.execute(
        "SELECT relname FROM pg_class WHERE pg_table_is_visible(oid) "
        "AND relname IN ('tailgate_schema', 'records', 'fleet_events')"
    )
    tables = {table for (table,) in found}
    if not tables:
        return 0
    if "tailgate_schema" not in tables:
        raise StoreError(
            f"{name}: has another program's table {min(tables)}; use another database, or a "
            "schema of its own by adding ?options=-csearch_path%3DNAME to the URL"
        )
    ((version,),) = db.execute("SELECT coalesce(max(version), 0) FROM tailgate_schema")
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{name}: was written by a newer tailgate (store version {version}, this one reads "
            f"up to {len(MIGRATIONS)}); upgrade tailgate. The database was not changed"
        )
    return int(version)


def as_stored(db: Connection, table: Table) -> Table:
    """Without the columns that an older store lacks."""
    found = db.execute(f"SELECT * FROM {table.name} LIMIT 0").description or ()
    return table.within(column.name for column in found)


def migrate(db: Connection, name: str) -> None:
    """Needs no right to create anything if the store is up to date."""
    if stored_version(db, name) == len(MIGRATIONS):
        return
    with transaction(db):
        db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # to see who was first
        db.execute("SELECT pg_advisory_xact_lock(%s)", (APPLICATION_ID,))
        for version in range(stored_version(db, name), len(MIGRATIONS)):
            db.execute(MIGRATIONS[version])
            db.execute("INSERT INTO tailgate_schema VALUES (%s)", (version + 1,))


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


_FIRST_ANSWER_S = 10
_PARAMETER = re.compile(r"(?<![:\w]):([a-z_]+)")


@contextlib.contextmanager
def reading_postgres(database: Database, within_s: int | None = None) -> Iterator[Connection]:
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


def find_in_postgres(db: Connection, any_id: str) -> list[Record]:
    """The latest records with this request, upstream, record or trace ID, oldest first."""
    # By an expression, or the planner may walk the whole time index in search of a match.
    clauses = f"{BY_ANY_ID} ORDER BY started_at + '0 s' DESC LIMIT {MOST_MATCHES}"
    return [from_row(row) for row in reversed(select(db, RECORDS, clauses, {"id": any_id}))]


_SMALLEST_BOUND = 1 << 20  # Less is a number without its unit, and would delete everything.
_SAMPLED_PAGES = 1000
_INDEX_BYTES_A_RECORD = 600

_SIZES = """
    SELECT pg_size_bytes(nullif(current_setting('tailgate.max_size', true), '')),
        pg_total_relation_size('records'),
        pg_relation_size('records') / current_setting('block_size')::integer
"""
# The sample is always of the same pages, so they stay cached. It is materialized, or the sort
# would carry whole rows and need the disk. Imported records are counted first.
_NEWEST_THAT_DOES_NOT_FIT = f"""
    WITH sample AS MATERIALIZED (
        SELECT started_at, {RECORDS.expires} AS expires,
            pg_column_size(records.*) + {_INDEX_BYTES_A_RECORD} AS bytes
        FROM records TABLESAMPLE SYSTEM (%(percent)s) REPEATABLE (0)
    )
    SELECT {utc_text("max(started_at)")}
    FROM (SELECT *, sum(bytes) OVER (ORDER BY expires, started_at DESC) FROM sample) AS running
    WHERE expires AND sum > %(bytes)s
"""


def fits_since(db: Connection) -> datetime | None:
    """The records from this time on fit. None if all do, or if the server sets no bound."""
    ((bound, file_bytes, pages),) = db.execute(_SIZES)
    if bound is not None and bound < _SMALLEST_BOUND:
        raise StoreError("PostgreSQL's tailgate.max_size is under 1MB; write a size such as 25GB")
    if bound is None or file_bytes <= bound:
        return None
    share = _SAMPLED_PAGES / max(pages, _SAMPLED_PAGES)
    sample = {"percent": 100 * share, "bytes": bound * share}
    ((since,),) = db.execute(_NEWEST_THAT_DOES_NOT_FIT, sample)
    return datetime.fromisoformat(since) if since else None


_ANSWER_WITHIN_S = 5.0
_MAY_MIGRATE = (
    "SELECT pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE') "
    "FROM pg_class WHERE oid = 'records'::regclass"
)


def check_database(database: Database) -> str:
    """Its state in a few words. Raises StoreError if records could not go there."""
    with database.connected() as db, deadline(db, _ANSWER_WITHIN_S):
        version = stored_version(db, database.name)
        rights = "has_schema_privilege(current_schema(), 'CREATE')"
        lack = "this user may not create tables there; grant it CREATE on a schema"
        if version:
            rights = " AND ".join(
                f"has_table_privilege('{table.name}', '{right}')"
                for table in TABLES
                for right in ("SELECT", "INSERT")
            )
            lack = "this user lacks SELECT or INSERT on records and fleet_events"
        ((allowed, read_only),) = db.execute(
            f"SELECT {rights}, current_setting('transaction_read_only')::boolean"
        )
        if read_only or not allowed:
            why = "is read-only; give the primary's address" if read_only else lack
            raise StoreError(f"{database.name}: {why}")
        tables = f"store version {version}" if version else "`serve` will create the tables"
        upgrade = ""
        if 0 < version < VERSION:
            ((may_migrate,),) = db.execute(_MAY_MIGRATE)
            upgrade = ", which `serve` will migrate" if may_migrate else f": {NEEDS_OWNER}"
        encryption = "TLS" if db.pgconn.ssl_in_use else "no TLS"
        return f"PostgreSQL {db.info.server_version // 10000}, {encryption}, {tables}{upgrade}"
