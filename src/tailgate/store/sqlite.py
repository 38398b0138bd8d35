"""Reading the store, also while a gateway writes to it.

How long a store keeps its records. The store remembers that, so no one gateway decides it.

Each gateway leaves the retention that it asks for in the store, and the longest one holds. A
gateway without the setting takes the store's.

The room on a store's disk.

SQLite needs space in its log even to delete. So a store that had taken the last byte could never
apply its retention, and would stay full for ever.

How far each table of a SQLite store has been forwarded to PostgreSQL.

SQLite numbers a new row one above the highest, so all that follows the last forwarded row is
unsent. Once that row is deleted its number may be used again, so a mark also holds the row's ID.
A mark that no longer fits counts as none, and sending a row twice is harmless.

Writing to the store. Every call blocks, so the gateway makes them from a thread.
"""

import bisect
import contextlib
import errno
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, compress, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from tailgate.config.schema import RecordSettings
from tailgate.errors import StoreError
from tailgate.record import FleetEvent, Record, format_time
from tailgate.store.schema import (
    RECORDS,
    TABLES,
    VERSION,
    Row,
    Table,
    cleaned,
    from_row,
    migrate,
    rows_by_table,
    storable,
    stored_version,
)

MOST_MATCHES = 1000
BY_ANY_ID = "request_id = :id OR upstream_request_id = :id OR record_id = :id OR trace_id = :id"


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Takes no lock that a writer waits for. Each statement is a transaction of its own."""
    try:
        if not path.is_file():
            raise StoreError(
                f"{path}: no such store; run this where `tailgate serve` or `import` ran, "
                "or pass its --records"
            )
        with closing(_connect(path.resolve())) as db:
            if not stored_version(db, path):
                raise StoreError(f"{path}: is empty, and no tailgate store. {_copying(path)}")
            db.row_factory = sqlite3.Row
            db.text_factory = partial(str, errors="replace")
            yield db
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(f"{path}: cannot be read: {error.strerror}") from None
    except sqlite3.Error as error:
        hint = ""
        if "malformed" in str(error):
            hint = f". {_copying(path)}"
        elif "unable to open" in str(error) and not os.access(path.parent, os.W_OK):
            hint = f". Copy it and {path.name}-wal to a folder that you may write to"
        raise StoreError(f"{path}: cannot be read as a tailgate store: {error}{hint}") from None


def _connect(path: Path) -> sqlite3.Connection:
    if not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    # SQLite makes a -wal file even to read. Where it can't and there is none, nobody is writing.
    at_rest = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    return sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={at_rest:d}", uri=True)


def _copying(path: Path) -> str:
    return f"A copy made while a gateway runs needs {path.name}-wal beside it"


def check_readable(path: Path) -> None:
    with reading(path):
        pass


def find_by_id(path: Path, any_id: str) -> list[Record]:
    """The latest records with this request, upstream, record or trace ID, oldest first."""
    with reading(path) as db:
        rows = db.execute(
            f"SELECT * FROM records WHERE {BY_ANY_ID} ORDER BY +started_at DESC LIMIT :most",
            {"id": storable(any_id), "most": MOST_MATCHES},
        ).fetchall()
    return [from_row(row) for row in reversed(rows)]


log = logging.getLogger("tailgate")

Execute = Callable[[str, Mapping[str, Any]], Any]  # runs SQL that has `:name` parameters

_DAY_S = 86_400
_DEFAULT_S = int(RecordSettings().retention)
_MOST_DAYS = 3650
_APPLY_EVERY_S = 60.0
_FORGOTTEN_AFTER = timedelta(days=1)
# After a weekend or an outage, every gateway looks gone to the first one that is back.
_WAITS_FOR_OTHERS_S = 600.0

_ASK = (
    "INSERT INTO tailgate_retention VALUES (:gateway, :seconds, :now) ON CONFLICT (gateway) "
    "DO UPDATE SET seconds = excluded.seconds, asked_at = excluded.asked_at"
)
_FORGET = "DELETE FROM tailgate_retention WHERE asked_at < :since"
_HAS_OLDER = f"SELECT 1 FROM records WHERE started_at < :before AND {RECORDS.expires} LIMIT 1"


class Retention:
    """One gateway's, in one store."""

    def __init__(self, gateway: str, setting_s: float | None) -> None:
        self.setting_s = setting_s
        self._gateway = gateway
        self._kept_s: float = _DEFAULT_S
        self._told = (0.0, 0.0)
        self._asking_since: float | None = None
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def again_soon(self) -> None:
        """For when more is left to delete."""
        self._due_at = 0.0

    def reconnected(self) -> None:
        self._asking_since = None

    def cutoff(self, execute: Execute) -> datetime:
        """Asks the store for this gateway's retention. What is older than the answer may go."""
        clock, now = time.monotonic(), datetime.now(UTC)
        self._due_at = clock + min(_APPLY_EVERY_S, (self.setting_s or self._kept_s) / 2)
        since, self._asking_since = self._asking_since or clock, None
        asked = dict(map(tuple, execute("SELECT gateway, seconds FROM tailgate_retention", {})))
        own_s = (
            self.setting_s
            or asked.get(self._gateway)
            or max(asked.values(), default=None)
            or _as_found_s(execute, now)
        )
        execute(_ASK, {"gateway": self._gateway, "seconds": own_s, "now": format_time(now)})
        if clock - since >= _WAITS_FOR_OTHERS_S:
            execute(_FORGET, {"since": format_time(now - _FORGOTTEN_AFTER)})
        self._asking_since = since
        self._take_longest(asked | {self._gateway: own_s})
        return now - timedelta(seconds=self._kept_s)

    def _take_longest(self, asked: Mapping[str, float]) -> None:
        gateway = max(asked, key=lambda name: (asked[name], name == self._gateway))
        self._kept_s = asked[gateway]
        expected_s = self.setting_s or _DEFAULT_S
        if self._kept_s != expected_s and self._told != (self._kept_s, expected_s):
            why = "the store remembers" if gateway == self._gateway else f"{gateway} has asked"
            log.info("records: kept for %g days, as %s", round(self._kept_s / _DAY_S, 3), why)
        self._told = (self._kept_s, expected_s)


def _as_found_s(execute: Execute, now: datetime) -> float:
    """For a store that remembers none. If its records go further back, someone wanted them."""

    def holds_all(days: int) -> bool:
        before = format_time(now - timedelta(days=days))
        return not execute(_HAS_OLDER, {"before": before}).fetchall()

    if holds_all(_DEFAULT_S // _DAY_S + 1):  # a day's grace for a gateway that was stopped
        return _DEFAULT_S
    return bisect.bisect_left(range(_MOST_DAYS), True, key=holds_all) * _DAY_S


_RESERVE_BYTES = 64 << 20  # twice the log of a retention step that changes a page for each entry
_NEEDED_TO_OPEN_BYTES = 1 << 20
_PAGE_BYTES = 4096
_MOST_PAGES_A_RECORD = 12  # four of its own, and one for each index that has to split a page


def is_disk_full(store: Path) -> bool:
    return shutil.disk_usage(store.parent).free < _NEEDED_TO_OPEN_BYTES


def lacks_pages(db: sqlite3.Connection, records: int) -> bool:
    """If so many would fit the file's free pages, it is the log that is short: deleting is vain."""
    ((free_pages,),) = db.execute("PRAGMA freelist_count")
    return bool(free_pages < records * _MOST_PAGES_A_RECORD)


def rows_that_fit_the_log(store: Path) -> int:
    """A log that had taken the last byte would leave the file no room to take the log in."""
    return shutil.disk_usage(store.parent).free // (_MOST_PAGES_A_RECORD * _PAGE_BYTES)


@contextmanager
def leaving_room(db: sqlite3.Connection, store: Path) -> Iterator[None]:
    """Within it, growth into the reserve fails as on a full disk. Freed pages are still used."""
    available = _RESERVE_BYTES * 2
    with suppress(OSError):
        available = shutil.disk_usage(store.parent).free
    if available >= _RESERVE_BYTES * 2:
        yield
        return
    for file in (store, Path(f"{store}-wal")):
        with suppress(OSError):
            available += file.stat().st_size
    ((page_bytes,),) = db.execute("PRAGMA page_size")
    ((unlimited,),) = db.execute("PRAGMA max_page_count")
    allowed = max(available - _RESERVE_BYTES, available // 2)
    db.execute(f"PRAGMA max_page_count = {max(1, allowed // page_bytes)}")
    try:
        yield
    finally:
        db.execute(f"PRAGMA max_page_count = {unlimited}")


class Mark(NamedTuple):
    row: int = 0
    id: str | None = None


def mark_of(db: sqlite3.Connection, table: Table) -> Mark:
    found = db.execute(
        f"SELECT last_row, last_id FROM forwarded JOIN {table.name} AS t "
        f"ON t.rowid = last_row AND t.{table.key} = last_id WHERE table_name = ?",
        (table.name,),
    ).fetchone()
    return Mark(*found or ())


def set_mark(db: sqlite3.Connection, table: Table, mark: Mark) -> None:
    db.execute("INSERT OR REPLACE INTO forwarded VALUES (?, ?, ?)", (table.name, *mark))


def keep_mark(db: sqlite3.Connection, table: Table, deleted_row: int) -> None:
    """Moves the mark from a row that has just been deleted to the one before."""
    found = db.execute(
        f"SELECT rowid, {table.key} FROM {table.name} WHERE rowid < ? ORDER BY rowid DESC LIMIT 1",
        (deleted_row,),
    ).fetchone()
    set_mark(db, table, Mark(*found or ()))


class Marks:
    """Those that a full disk won't take are held in memory, so that forwarding goes on."""

    def __init__(self) -> None:
        self._unsaved: dict[Table, Mark] = {}

    def of(self, db: sqlite3.Connection, table: Table) -> Mark:
        held = self._unsaved.get(table)
        fits = f"SELECT 1 FROM {table.name} WHERE rowid = ? AND {table.key} = ?"
        if held is not None and (held == Mark() or db.execute(fits, held).fetchone()):
            return held
        return mark_of(db, table)

    def move(self, db: sqlite3.Connection, table: Table, mark: Mark) -> None:
        self._unsaved[table] = mark
        self.save(db, table)

    def save(self, db: sqlite3.Connection, table: Table) -> None:
        if table in self._unsaved:
            with contextlib.suppress(sqlite3.OperationalError):
                set_mark(db, table, self.of(db, table))
                del self._unsaved[table]


def count_unsent(db: sqlite3.Connection, table: Table, mark: Mark) -> int:
    """From the row numbers alone, so rows that expired out of order are still counted."""
    (count,) = db.execute(
        f"SELECT (SELECT max(rowid) FROM {table.name}) + 1 - "
        f"(SELECT min(rowid) FROM {table.name} WHERE rowid > ?)",
        (mark.row,),
    ).fetchone()
    return int(count or 0)


_EXPIRE_AT_ONCE = 2000
_FEW = 64  # rows, whose deletion fits the log that is there
_LOCK_WAIT_S = 5.0
_TRY_AGAIN_S = 0.01
_WARN_EVERY_S = 3600.0
_KEPT_STATEMENTS = 24  # there is a large one for each set of filled columns
_ROWS_A_STATEMENT = 10  # each statement gives the interpreter up, and has to win it back


class StoreWriter:
    def __init__(self, path: Path, waits_for_room: bool = False) -> None:
        """With `waits_for_room`, a full disk fails each write while it lasts, but not this call."""
        self._path = path
        self._is_prepared = False
        self._quiet_until = 0.0
        self.expired_unforwarded = 0  # records; it means something only in a spool
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                path,
                timeout=_LOCK_WAIT_S,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=_KEPT_STATEMENTS,
            )
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"{path}: cannot be opened: {error}; pass another --records") from None
        try:
            self._prepare()
        except StoreError:
            self._db.close()
            raise
        except sqlite3.Error as error:
            if (
                waits_for_room
                and isinstance(error, sqlite3.OperationalError)
                and is_disk_full(path)
            ):
                return
            self._db.close()
            raise StoreError(f"{path}: {error}; pass another --records") from None

    def _prepare(self) -> None:
        version = stored_version(self._db, self._path)  # before anything that writes
        _switch_to_wal(self._db)
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute(f"PRAGMA journal_size_limit = {64 * 1024 * 1024}")
        if version < VERSION:
            migrate(self._db, self._path)
        self._is_prepared = True

    @contextmanager
    def _prepared(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self._is_prepared:
                self._prepare()
            yield self._db
        except sqlite3.Error as error:
            why = error if self._is_prepared or not is_disk_full(self._path) else "the disk is full"
            raise StoreError(f"{self._path}: {why}") from None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._prepared() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def write(self, items: Sequence[Record | FleetEvent]) -> None:
        """All or nothing. Writing an item again changes nothing. The oldest make room for it."""
        with self._prepared() as db:
            while not self._fits(items):
                # The log is written from its start again only once the file has taken all of it.
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")
                self._make_room(len(items))

    def _fits(self, items: Sequence[Record | FleetEvent]) -> bool:
        try:
            with leaving_room(self._db, self._path):
                self._add(items, None)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            return False
        return True

    def _make_room(self, records: int) -> None:
        is_of_use = lacks_pages(self._db, records)
        if not (is_of_use and self._delete(RECORDS, RECORDS.expires, {}, records)):
            raise StoreError(f"{self._path}: the disk is full")
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY_S
            log.warning("records: %s has filled its disk, so the oldest make room", self._path)

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None = None) -> int:
        """As `write`, but nothing makes room. Returns how many were new."""
        with self._prepared():
            return self._add(items, imported_from)

    def _add(self, items: Sequence[Record | FleetEvent], imported_from: str | None) -> int:
        tables = rows_by_table(items, imported_from)
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            before = db.total_changes
            for table, rows in tables:
                try:
                    _insert(db, table, rows)
                except (OverflowError, UnicodeEncodeError):
                    _insert(db, table, [*map(cleaned, rows)])
            return db.total_changes - before

    def apply(self, retention: Retention) -> None:
        with self.transaction() as db:
            cutoff = retention.cutoff(db.execute)
        if self.expire(cutoff):
            retention.again_soon()

    def expire(self, before: datetime) -> int:
        """Delete some of what is older, few enough not to hold up writing. Returns how many."""
        given = {"before": format_time(before)}
        return sum(
            self._delete(table, f"{table.time} < :before AND {table.expires}", given)
            for table in TABLES
        )

    def remove_import(self, imported_from: str) -> int:
        """Some of its records, as `expire` does."""
        return self._delete(RECORDS, "imported_from = :file", {"file": imported_from})

    def _delete(
        self, table: Table, where: str, values: Mapping[str, Any], most: int = _EXPIRE_AT_ONCE
    ) -> int:
        """The oldest such rows. The search may pass many imported ones, so it holds no lock."""
        most = max(_FEW, min(most, rows_that_fit_the_log(self._path)))
        # In whole statements: for each row of a loop, this thread would take the interpreter back.
        oldest = f"SELECT rowid AS n FROM {table.name} WHERE {where} ORDER BY {table.time}, rowid"
        listed = f"SELECT json_group_array(n), count(*) FROM ({oldest} LIMIT {most})"
        with self._prepared() as db:
            ((rowids, count),) = db.execute(listed, values)
        if not count:
            return 0
        found = (
            f"FROM {table.name} NOT INDEXED "
            f"WHERE rowid IN (SELECT value FROM json_each(:rowids)) AND {where}"
        )
        with self.transaction() as db:
            mark = mark_of(db, table)
            given = {**values, "rowids": rowids, "mark": mark.row}
            counts = f"SELECT total(rowid > :mark), total(rowid = :mark) {found}"
            ((unforwarded, marked),) = db.execute(counts, given)
            db.execute(f"DELETE {found}", given)
            if marked:
                keep_mark(db, table, mark.row)
        if table is RECORDS:
            self.expired_unforwarded += int(unforwarded)
        return int(count)

    def close(self) -> None:
        self._db.close()


def _switch_to_wal(db: sqlite3.Connection) -> None:
    """Alone among statements, this one doesn't wait for a gateway that starts on the same file."""
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_TRY_AGAIN_S)


def _insert(db: sqlite3.Connection, table: Table, rows: Sequence[Row]) -> None:
    if not rows:
        return
    # Binding a null costs Python more than a value does, and a log fills few columns.
    filled = [
        cells[0] is not None or cells.count(None) < len(rows) for cells in zip(*rows, strict=True)
    ]
    names = [*compress(table.columns, filled)]
    listed, places = '", "'.join(names), f"({', '.join('?' * len(names))})"
    values = compress(chain.from_iterable(rows), cycle(filled))
    statements, left_over = divmod(len(rows), _ROWS_A_STATEMENT)
    for times, size in ((statements, _ROWS_A_STATEMENT), (left_over, 1)):
        insert = (
            f'INSERT OR IGNORE INTO {table.name} ("{listed}") VALUES {", ".join([places] * size)}'
        )
        db.executemany(insert, ([*islice(values, size * len(names))] for _ in range(times)))
