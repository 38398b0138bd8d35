"""The tables in PostgreSQL, and the steps that bring an older store up to date."""

from tailgate.store.errors import StoreError
from tailgate.store.postgres.database import Connection, transaction
from tailgate.store.rows import Table
from tailgate.store.schema import APPLICATION_ID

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
