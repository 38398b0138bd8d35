"""A store in PostgreSQL, which several gateways share. No message here shows a password.

A large store keeps its records in partitions, so that retention drops a table instead of deleting
its rows. They are tables that inherit from `records`, each named for the time at which it begins.
Unlike declarative partitioning, this needs no change to an existing table, to its grants or to the
views on it. `records` itself holds whatever no partition is for: imports, rows with a far-off
time, and those from before the first partition.
"""

import bisect
import contextlib
import os
import re
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import set_json_loads

from tailgate.errors import StoreError
from tailgate.record import JSON_COLUMNS, FleetEvent, Record, format_time
from tailgate.store.query import (
    BY_ANY_ID,
    MOST_MATCHES,
    Execute,
    Reading,
    Retention,
    drop_digests,
    take_lease,
)
from tailgate.store.schema import (
    APPLICATION_ID,
    EXPIRING,
    FORWARDED,
    POSTGRES_MIGRATIONS,
    RECORDS,
    TIME_POSITION,
    Row,
    Table,
    cleaned,
    from_row,
    is_imported,
    rows_by_table,
    storable,
)

Connection = psycopg.Connection[Any]

_CONNECT_S = 5
_FIRST_ANSWER_S = 10
_CHECK_WITHIN_S = 5
_LOCK_WAIT = "20s"
# Unless the URL says otherwise. The keepalives notice a server that vanished without a word.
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
NEEDS_OWNER = (
    "the store is of an older version, and this user may not migrate it; start one gateway as the "
    "tables' owner. Until then newer fields are not stored"
)
_PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")

_ROWS_AT_ONCE = 2000  # that are inserted or deleted
_LONGEST_TEXT = 600  # characters that always fit an index entry
_NUL = re.compile(rb"(\\\\)|\\u0000")
_ROW_FAULTS = ("22", "23", "54")  # SQLSTATE classes: a bad value, a broken constraint, too large

_SMALL_BYTES = 16 << 20  # A smaller table is quick to index, and cheap to delete from row by row.
_USER_INDEX = 'records_by_user ON records ("user", started_at) WHERE "user" IS NOT NULL'
_INDEX_WITHIN_S = 3600
_PARTITIONS = 16  # A lookup by ID asks each one, so their number is fixed and their width is not.
_CLOCK_SKEW = timedelta(minutes=1)
_PARTITION_LOCK = APPLICATION_ID + 1  # Writers share it, and a change of partitions has it alone.
_PARTITION_LOCK_WAIT = "5s"  # Everyone else queues behind a change that waits for a reader.

_SMALLEST_MAX_SIZE = 1 << 20  # Less is a number without its unit, and would delete everything.
_SAMPLED_PAGES = 1000
_INDEX_BYTES_A_RECORD = 600


class Database:
    """What `RecordStore` does on a server, each time through a new connection."""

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
                # Whoever gets a lock has to see what its last holder did.
                db.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
                set_json_loads(lambda text: text if isinstance(text, str) else text.decode(), db)
                yield db
        except psycopg.Error as error:
            raise StoreError(f"{self.name}: {cause_of(error)}") from None
        except UnicodeError:  # from encoding the host's name
            raise StoreError(_BAD_URL) from None

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reading]:
        with self._existing() as (db, version):
            yield Reading(partial(_ask, db), version >= len(POSTGRES_MIGRATIONS))

    @contextlib.contextmanager
    def writing(self) -> Iterator[Execute]:
        with self._migrated() as db, transaction(db):
            yield partial(_execute, db)

    def exists(self) -> bool:
        with self.connected() as db:
            return stored_version(db, self.name) > 0

    def by_id(self, any_id: str, within_s: int | None = None) -> list[Record]:
        """The latest records with this request, upstream, record or trace ID, oldest first."""
        # Sorting by an expression keeps the planner from walking the whole index by time.
        latest = f"ORDER BY started_at + '0 s' DESC LIMIT {MOST_MATCHES}"
        with self._existing(within_s) as (db, _), deadline(db, within_s or _FIRST_ANSWER_S):
            rows = _ask(db, f"SELECT * FROM records WHERE {BY_ANY_ID} {latest}", {"id": any_id})
        return [from_row(row) for row in reversed(rows)]

    def copy(
        self, fields: Mapping[str, str], clauses: str, values: Mapping[str, Any]
    ) -> Iterator[psycopg.abc.Buffer]:
        """A CSV line for each record. `fields` has the SQL that prints each column."""
        with self._existing() as (db, _):
            stored = _columns(db, RECORDS)
            listed = ", ".join(sql if name in stored else "NULL" for name, sql in fields.items())
            query = f"COPY (SELECT {listed} FROM records WHERE {clauses}) TO STDOUT (FORMAT csv)"
            with db.cursor() as cursor, cursor.copy(*_bound(query, values)) as lines:
                yield from lines

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None) -> int:
        added = 0
        with self._migrated() as db, db.transaction():
            for table, rows in rows_by_table(items, imported_from):
                for at in range(0, len(rows), _ROWS_AT_ONCE):
                    new, refusals = insert(db, table, rows[at : at + _ROWS_AT_ONCE])
                    if refusals:
                        raise StoreError(f"{self.name}: refused a record: {refusals[0]}")
                    added += new
        return added

    def remove_import(self, imported_from: str) -> int:
        with self._migrated() as db, transaction(db):
            return _delete(db, RECORDS, "WHERE imported_from = :file", {"file": imported_from})

    def apply(self, retention: Retention) -> None:
        with self._migrated() as db:
            apply(db, retention, self.name)

    def index_users(self) -> None:
        """For a large store that was migrated. It takes a while, but nobody waits for it."""
        with self.connected() as db:
            lease = partial(take_lease, partial(_execute, db), "index", secrets.token_hex())
            if lease(_INDEX_WITHIN_S) and lacks_user_index(db):
                try:
                    db.execute("DROP INDEX CONCURRENTLY IF EXISTS records_by_user")  # half built
                    db.execute(f"CREATE INDEX CONCURRENTLY {_USER_INDEX}")
                finally:
                    lease(0)

    @contextlib.contextmanager
    def _existing(self, within_s: int | None = None) -> Iterator[tuple[Connection, int]]:
        with self.connected(within_s) as db:
            with deadline(db, within_s or _FIRST_ANSWER_S):
                version = stored_version(db, self.name)
            if not version:
                raise StoreError(
                    f"{self.name}: has no tailgate store; pass the --records that "
                    "`tailgate serve` writes"
                )
            yield db, version

    @contextlib.contextmanager
    def _migrated(self) -> Iterator[Connection]:
        with self.connected() as db:
            with deadline(db, _FIRST_ANSWER_S):
                version = stored_version(db, self.name)
            if version < len(POSTGRES_MIGRATIONS):
                migrate(db, self.name)
            yield db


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
def transaction(db: Connection, lock_wait: str | None = None) -> Iterator[None]:
    """Waits for a lock only so long, or each try that we give up on leaves a session waiting."""
    with db.transaction():
        # It is LOCAL because behind a pooler, the session goes on to serve someone else.
        db.execute(f"SET LOCAL lock_timeout = '{lock_wait or _LOCK_WAIT}'")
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


def _storable(text: str) -> str:
    return storable(text).replace("\0", "\ufffd")


def _bound(query: str, values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """A query with `:name` parameters, as psycopg takes it."""
    given = {name: _storable(v) if isinstance(v, str) else v for name, v in values.items()}
    return _PARAMETER.sub(r"%(\1)s", query), given


def _execute(db: Connection, query: str, values: Mapping[str, Any]) -> psycopg.Cursor[Any]:
    """The answer comes in binary, so that the server's date style doesn't matter."""
    return db.execute(*_bound(query, values), binary=True)


def _ask(db: Connection, query: str, values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Rows as SQLite would give them."""
    cursor = _execute(db, query, values)
    names = [column.name for column in cursor.description or ()]
    return [
        {
            n: format_time(v) if isinstance(v, datetime) else v
            for n, v in zip(names, row, strict=True)
        }
        for row in cursor
    ]


def _columns(db: Connection, table: Table) -> list[str]:
    """Without those that an older store lacks."""
    found = db.execute(f"SELECT * FROM {table.name} LIMIT 0").description or ()
    return [column.name for column in found if column.name in table.columns]


def stored_version(db: Connection, name: str) -> int:
    """How many migrations it has had. Refuses another program's, and one too new to be used."""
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
    ((version, steps),) = db.execute(  # The first version has no column `steps`.
        "SELECT coalesce(max(version), 0), max((to_jsonb(stored) ->> 'steps')::integer) "
        "FROM tailgate_schema AS stored"
    )
    if version > len(POSTGRES_MIGRATIONS):
        raise StoreError(
            f"{name}: was written by a newer tailgate (store version {version}, this one reads "
            f"up to {len(POSTGRES_MIGRATIONS)}); upgrade tailgate. The database was not changed"
        )
    return int(max(version, steps or 0))


def migrate(db: Connection, name: str) -> None:
    with transaction(db):
        db.execute("SELECT pg_advisory_xact_lock(%s)", (APPLICATION_ID,))
        if not (steps := POSTGRES_MIGRATIONS[stored_version(db, name) :]):
            return  # Another gateway was first.
        for step in steps:
            db.execute(step)
        db.execute("UPDATE tailgate_schema SET steps = %s", (len(POSTGRES_MIGRATIONS),))
        made = db.execute(
            "SELECT oid::regclass::text FROM pg_class WHERE xmin = pg_current_xact_id()::xid "
            "AND relkind = 'r' AND relname NOT IN ('records', 'tailgate_schema')"
        )
        for (table,) in made.fetchall():
            _grant_as_on_records(db, table)
        if _file_bytes(db, "records") < _SMALL_BYTES:
            db.execute(f"CREATE INDEX IF NOT EXISTS {_USER_INDEX}")


def _grant_as_on_records(db: Connection, table: str) -> None:
    """So that the users of a store lose nothing when it is migrated."""
    grants = db.execute(
        "SELECT privilege_type, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') "
        "FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) "
        "WHERE oid = 'records'::regclass AND NOT relrowsecurity"
    )
    for right, role in grants.fetchall():
        db.execute(f"GRANT {right} ON {table} TO {role}")


def _owner(db: Connection) -> tuple[str, str] | None:
    """The owner and the schema of `records`, if this user may change it and add tables to it."""
    return db.execute(
        "SELECT relowner::regrole::text, relnamespace::regnamespace::text FROM pg_class "
        "WHERE oid = 'records'::regclass AND pg_has_role(relowner, 'USAGE') "
        "AND has_schema_privilege(relnamespace, 'CREATE')"
    ).fetchone()


def lacks_user_index(db: Connection) -> bool:
    """Only if this user could build it."""
    built = "SELECT FROM pg_index WHERE indexrelid = to_regclass('records_by_user') AND indisvalid"
    return not db.execute(built).rowcount and _owner(db) is not None


def check_database(database: Database) -> str:
    """Its state in a few words. Changes nothing, and raises StoreError if it takes no records."""
    with database.connected() as db, deadline(db, _CHECK_WITHIN_S):
        version = stored_version(db, database.name)
        rights = "has_schema_privilege(current_schema(), 'CREATE')"
        lack = "this user may not create tables there; grant it CREATE on a schema"
        if version:
            rights = " AND ".join(
                f"has_table_privilege('{table.name}', '{right}')"
                for table in FORWARDED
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
        if 0 < version < len(POSTGRES_MIGRATIONS):
            upgrade = ", which `serve` will migrate" if _owner(db) else f": {NEEDS_OWNER}"
        encryption = "TLS" if db.pgconn.ssl_in_use else "no TLS"
        return f"PostgreSQL {db.info.server_version // 10000}, {encryption}, {tables}{upgrade}"


class Inserted(NamedTuple):
    new: int
    refusals: list[str]  # the cause, for each row that was left out


def insert(db: Connection, table: Table, rows: Sequence[Row]) -> Inserted:
    """One that is there already is skipped. A bad one is found by halving, and costs no other."""
    if isinstance(new := _try_insert(db, table, rows), int):
        return Inserted(new, [])
    if middle := len(rows) // 2:
        first, second = insert(db, table, rows[:middle]), insert(db, table, rows[middle:])
        return Inserted(first.new + second.new, first.refusals + second.refusals)
    trimmed = [
        value[:_LONGEST_TEXT] if type(value) is str and name not in JSON_COLUMNS else value
        for name, value in zip(table.columns, cleaned(rows[0]), strict=True)
    ]
    new = _try_insert(db, table, [trimmed])
    return Inserted(new, []) if isinstance(new, int) else Inserted(0, [new])


def _try_insert(db: Connection, table: Table, rows: Sequence[Row]) -> int | str:
    """How many were new, or why one of them can't be stored."""
    try:
        with transaction(db):
            listed = ", ".join(f'"{name}"' for name in _columns(db, table))
            targets = _by_partition(db, rows) if table is RECORDS else {table.name: rows}
            return sum(
                db.execute(
                    f"INSERT INTO {target} ({listed}) SELECT {listed} "
                    f"FROM json_populate_recordset(NULL::{table.name}, %s::json) "
                    f"ORDER BY {table.key} ON CONFLICT DO NOTHING",  # in order, against deadlocks
                    (_as_json(table, its_rows),),
                ).rowcount
                for target, its_rows in sorted(targets.items())
            )
    except UnicodeError:
        return "text that is not Unicode"
    except psycopg.Error as error:
        if (error.sqlstate or "").startswith(_ROW_FAULTS):
            return cause_of(error)
        raise


def _as_json(table: Table, rows: Sequence[Row]) -> str:
    """One parameter for all rows costs a tenth of the time that one for each value would."""
    objects = [dict(zip(table.columns, row, strict=True)) for row in rows]
    for fields in objects:
        for name in JSON_COLUMNS:
            if isinstance(text := fields.get(name), str):
                fields[name] = msgspec.Raw(text)
    encoded = msgspec.json.encode(objects)
    if b"\\u0000" in encoded:  # PostgreSQL's text can't hold a NUL.
        encoded = _NUL.sub(lambda match: match[1] or b"\\ufffd", encoded)
    return encoded.decode()


def holds(db: Connection, table: Table, key: str) -> bool:
    return bool(_ask(db, f"SELECT 1 FROM {table.name} WHERE {table.key} = :key", {"key": key}))


class _Partition(NamedTuple):
    name: str
    begins: datetime
    is_writable: bool


def _partitions(db: Connection) -> list[_Partition]:
    """Oldest first."""
    found = db.execute(
        "SELECT oid::regclass::text, relname, has_table_privilege(oid, 'INSERT') "
        "FROM pg_inherits JOIN pg_class ON oid = inhrelid WHERE inhparent = 'records'::regclass "
        r"AND relname ~ '^records_\d{8}_\d{6}$' ORDER BY relname"
    )
    return [
        _Partition(name, datetime.strptime(f"{bare}Z", "records_%Y%m%d_%H%M%S%z"), bool(writable))
        for name, bare, writable in found
    ]


def _keep_partitions(db: Connection) -> None:
    """None is made or dropped until the transaction ends."""
    db.execute("SELECT pg_advisory_xact_lock_shared(%s)", (_PARTITION_LOCK,))


def _by_partition(db: Connection, rows: Sequence[Row]) -> Mapping[str, Sequence[Row]]:
    """The records that no table holds yet, by the table that each belongs in."""
    if not all(map(is_imported, rows)):  # An import may be long, and would hold up every change.
        _keep_partitions(db)
    if not (partitions := _partitions(db)):
        return {"records": rows}
    times = [str(row[TIME_POSITION]) for row in rows]
    stored = _execute(
        db,
        "SELECT record_id FROM records "
        "WHERE record_id = ANY(:ids) AND started_at BETWEEN :first AND :last",
        {"ids": [_storable(row[0]) for row in rows], "first": min(times), "last": max(times)},
    )
    known = {record_id for (record_id,) in stored}
    begins = [format_time(partition.begins) for partition in partitions]
    tables = ["records", *(p.name if p.is_writable else "records" for p in partitions)]
    future = format_time(datetime.now(UTC) + _CLOCK_SKEW)
    targets = defaultdict(list)
    for row, time in zip(rows, times, strict=True):
        if row[0] not in known:
            outlives_it = is_imported(row) or time > future
            targets[tables[0 if outlives_it else bisect.bisect(begins, time)]].append(row)
    return targets


def apply(db: Connection, retention: Retention, name: str) -> bool:
    """Deletes some of what is too old or doesn't fit. Returns whether more is left."""
    with transaction(db):
        cutoff = retention.cutoff(partial(_execute, db))
    with transaction(db):
        _keep_partitions(db)
        since = fits_since(db)
    if since and since > cutoff:
        retention.warn_of_size(name, cutoff := since)
    now = datetime.now(UTC)
    rotate(db, cutoff, now)
    with transaction(db):
        deleted = [_expire(db, table, cutoff, only=True) for table in EXPIRING]
        if _partitions(db):
            # Rows are this late only if their partition is small, too wide or can't be dropped.
            deleted.append(_expire(db, RECORDS, cutoff - 2 * (now - cutoff) / _PARTITIONS))
    if is_more := _ROWS_AT_ONCE in deleted:
        retention.again_soon()
    return is_more


def _expire(db: Connection, table: Table, before: datetime, only: bool = False) -> int:
    """Deletes the oldest rows, but not those that another gateway is deleting."""
    oldest = (
        f"SELECT {table.key} FROM {'ONLY' * only} {table.name} "
        f"WHERE {table.time} < :before AND {table.expires} "
        f"ORDER BY {table.time} LIMIT {_ROWS_AT_ONCE} FOR UPDATE SKIP LOCKED"
    )
    where = f"WHERE {table.key} = ANY(ARRAY({oldest})) AND {table.time} < :before"
    return _delete(db, table, where, {"before": format_time(before)})


def _delete(db: Connection, table: Table, where: str, values: Mapping[str, Any]) -> int:
    (gone,) = _ask(
        db,
        f"WITH gone AS (DELETE FROM {table.name} {where} RETURNING {table.time} AS time) "
        "SELECT count(*), min(time), max(time) FROM gone",
        values,
    )
    if table is RECORDS and gone["count"]:
        drop_digests(partial(_execute, db), gone["min"], gone["max"])
    return int(gone["count"])


def rotate(db: Connection, cutoff: datetime, now: datetime) -> None:
    """Begins the next partition if it is due, and drops those whose records all precede `cutoff`.

    What can't get its lock soon is left for the next time.
    """
    with contextlib.suppress(psycopg.errors.LockNotAvailable):
        for _ in range(_PARTITIONS):
            with transaction(db):
                _keep_partitions(db)
                if not _next_change(db, cutoff, now):
                    return
            with transaction(db, _PARTITION_LOCK_WAIT):
                db.execute("SELECT pg_advisory_xact_lock(%s)", (_PARTITION_LOCK,))
                # Another gateway may have made the change while this one waited.
                if change := _next_change(db, cutoff, now):
                    db.execute(change)


def _next_change(db: Connection, cutoff: datetime, now: datetime) -> str | None:
    owner_and_schema = _owner(db)
    if owner_and_schema is None or lacks_user_index(db):  # A partition copies the indexes.
        return None
    owner, schema = owner_and_schema
    partitions = _partitions(db)
    if _is_partition_due(db, partitions, cutoff, now):
        new = f"{schema}.records_{now.astimezone(UTC):%Y%m%d_%H%M%S}"
        return (
            f"CREATE TABLE {new} (LIKE records INCLUDING INDEXES) INHERITS (records); "
            f"ALTER TABLE {new} OWNER TO {owner}"
        )
    for partition in partitions[:-1]:
        newest = _newest(db, partition.name)
        if newest is None or newest < cutoff:
            return (
                "DELETE FROM tailgate_digests USING (SELECT min(started_at), max(started_at) "
                f"FROM {partition.name}) AS held WHERE hour > min - interval '1h' AND hour <= max; "
                f"DROP TABLE {partition.name}"
            )
    if partitions and _file_bytes(db, "records") >= _SMALL_BYTES and not _newest(db, "records"):
        # Its rows have expired, but its files haven't shrunk. A row may arrive before the lock.
        return (
            "LOCK ONLY records; DO $$ BEGIN IF (SELECT max(started_at) FROM ONLY records) IS NULL "
            "THEN TRUNCATE ONLY records; END IF; END $$"
        )
    return None


def _is_partition_due(
    db: Connection, partitions: Sequence[_Partition], cutoff: datetime, now: datetime
) -> bool:
    size = _file_bytes(db, partitions[-1].name if partitions else "records")
    max_size = _max_size(db)
    if size < _SMALL_BYTES:
        return False
    if not partitions:
        # Partitions can't use the room that is freed in `records`, so they need as much again.
        return max_size is None or 2 * size <= max_size
    age = now.replace(microsecond=0) - partitions[-1].begins
    is_full = max_size is not None and size >= max_size / _PARTITIONS
    return age > timedelta(0) and (is_full or age >= (now - cutoff) / _PARTITIONS)


def _newest(db: Connection, table: str) -> datetime | None:
    return _moment(_execute(db, f"SELECT max(started_at) FROM ONLY {table}", {}))


def _moment(cursor: psycopg.Cursor[tuple[datetime | None]]) -> datetime | None:
    ((moment,),) = cursor.fetchall()
    return moment and moment.astimezone(UTC)


def _file_bytes(db: Connection, table: str) -> int:
    ((size,),) = db.execute("SELECT pg_total_relation_size(%s::regclass)", (table,))
    return int(size)


def _max_size(db: Connection) -> int | None:
    """The server holds the bound, so that all gateways come to the same answer."""
    setting = "nullif(current_setting('tailgate.max_size', true), '')"
    ((size,),) = db.execute(f"SELECT pg_size_bytes({setting})")
    if size is not None and size < _SMALLEST_MAX_SIZE:
        raise StoreError("PostgreSQL's tailgate.max_size is under 1MB; write a size such as 25GB")
    return None if size is None else int(size)


def fits_since(db: Connection) -> datetime | None:
    """The records from this time on fit `tailgate.max_size`. None if all do, or it isn't set.

    On a full disk PostgreSQL can't even delete, so the oldest must go before that.
    """
    if (max_size := _max_size(db)) is None:
        return None
    # Incidents and digests expire with the records, but never take more than half of their room.
    beside = _file_bytes(db, "tailgate_incidents") + _file_bytes(db, "tailgate_digests")
    room = max(max_size - beside, max_size // 2)
    files = _file_bytes(db, "records")
    ends = []
    for number, partition in enumerate(reversed(_partitions(db))):
        files += _file_bytes(db, partition.name)
        if number and files > room and (newest := _newest(db, partition.name)):
            ends.append(newest + timedelta(microseconds=1))
    if files > room and (sampled := _newest_row_beyond(db, room, files)):
        ends.append(sampled)
    return max(ends, default=None)


def _newest_row_beyond(db: Connection, room: int, file_bytes: int) -> datetime | None:
    """A table's files don't shrink, but new rows reuse them. So this adds up rows, by a sample."""
    ((page_bytes,),) = db.execute("SELECT current_setting('block_size')::integer")
    share = min(1.0, _SAMPLED_PAGES * page_bytes / file_bytes)
    # The sample is always of the same pages, so they stay cached. It is materialized, or the sort
    # would carry whole rows and need the disk. Imported records are counted first.
    query = f"""
        WITH sample AS MATERIALIZED (
            SELECT started_at, {RECORDS.expires} AS expires,
                pg_column_size(records.*) + {_INDEX_BYTES_A_RECORD} AS bytes
            FROM records TABLESAMPLE SYSTEM (:percent) REPEATABLE (0)
        )
        SELECT max(started_at)
        FROM (SELECT *, sum(bytes) OVER (ORDER BY expires, started_at DESC) FROM sample) AS running
        WHERE expires AND sum > :bytes
    """
    return _moment(_execute(db, query, {"percent": 100 * share, "bytes": room * share}))
