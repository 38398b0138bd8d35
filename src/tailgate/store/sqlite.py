"""A store in a SQLite file, which is also the spool on the way to PostgreSQL.

Readers take no lock that a writer waits for, and a writer holds its lock only briefly. Every call
blocks, so the gateway makes them from a thread.
"""

import errno
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import chain, compress, cycle, islice
from operator import countOf, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from tailgate.errors import StoreError
from tailgate.record import FleetEvent, Record, format_time
from tailgate.store.query import BY_ANY_ID, MOST_MATCHES, Execute, Reading, drop_digests
from tailgate.store.query import Retention as Retention
from tailgate.store.schema import (
    APPLICATION_ID,
    EXPIRING,
    RECORDS,
    SQLITE_MIGRATIONS,
    Row,
    Table,
    cleaned,
    from_row,
    rows_by_table,
    storable,
)

log = logging.getLogger("tailgate")

_LOCK_WAIT_S = 5.0
_TRY_AGAIN_S = 0.01
_WARN_EVERY_S = 3600.0
_KEPT_STATEMENTS = 24  # There are large ones for each set of filled columns.
# Each statement gives the interpreter up, and has to win it back, so a batch takes few.
_ROWS_A_STATEMENT = (64, 16, 4, 1)
_DELETE_AT_MOST = 2000  # rows at a time
_DELETE_AT_LEAST = 64  # rows, whose deletion fits the log that is already there
_LOG_BYTES = 64 << 20  # to which a longer log is cut back
# SQLite needs room in its log even to delete. Without a reserve, a full store would stay full.
_RESERVE_BYTES = 64 << 20  # twice the log of a deletion that changes a page for each index entry
_NEEDED_TO_OPEN_BYTES = 1 << 20
_PAGE_BYTES = 4096
_MOST_PAGES_A_RECORD = 12  # four of its own, and one for each index that has to split a page


class SqliteStore:
    """What `RecordStore` does on a file, each time through a new connection."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)

    def exists(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    @contextmanager
    def reading(self) -> Iterator[Reading]:
        with reading(self.path) as db:
            is_current = _stored_version(db, self.path) == len(SQLITE_MIGRATIONS)
            yield Reading(lambda query, values: [*map(dict, db.execute(query, values))], is_current)

    @contextmanager
    def writing(self) -> Iterator[Execute]:
        with closing(StoreWriter(self.path)) as writer, writer.transaction() as db:
            yield db.execute

    def by_id(self, any_id: str) -> list[Record]:
        return find_by_id(self.path, any_id)

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None) -> int:
        with closing(StoreWriter(self.path)) as writer:
            return writer.add(items, imported_from) if imported_from else writer.write(items)

    def remove_import(self, imported_from: str) -> int:
        with closing(StoreWriter(self.path)) as writer:
            return sum(iter(partial(writer.remove_import, imported_from), 0))

    def apply(self, retention: Retention) -> None:
        with closing(StoreWriter(self.path)) as writer:
            writer.apply(retention)


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Each statement is a transaction of its own."""
    try:
        if not path.is_file():
            raise StoreError(
                f"{path}: no such store; run this where `tailgate serve` or `import` ran, "
                "or pass its --records"
            )
        with closing(_connect(path.resolve())) as db:
            if not _stored_version(db, path):
                advice = _advice_on_copies(path)
                raise StoreError(f"{path}: is empty, and no tailgate store. {advice}")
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
            hint = f". {_advice_on_copies(path)}"
        elif "unable to open" in str(error) and not os.access(path.parent, os.W_OK):
            hint = f". Copy it and {path.name}-wal to a folder that you may write to"
        raise StoreError(f"{path}: cannot be read as a tailgate store: {error}{hint}") from None


def _connect(path: Path) -> sqlite3.Connection:
    if not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    # SQLite makes a -wal file even to read. Where it can't and there is none, nobody is writing.
    at_rest = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    return sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={at_rest:d}", uri=True)


def _advice_on_copies(path: Path) -> str:
    return f"A copy made while a gateway runs needs {path.name}-wal beside it"


def _stored_version(db: sqlite3.Connection, path: Path) -> int:
    """0 for an empty database. Refuses another program's database and a newer tailgate's."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise StoreError(f"{path}: is another program's database; pass another --records")
    if version > len(SQLITE_MIGRATIONS):
        raise StoreError(
            f"{path}: was written by a newer tailgate (store version {version}, this one reads "
            f"up to {len(SQLITE_MIGRATIONS)}); upgrade tailgate. The file was not changed"
        )
    return int(version)


def find_by_id(path: Path, any_id: str) -> list[Record]:
    """The latest records with this request, upstream, record or trace ID, oldest first."""
    with reading(path) as db:
        rows = db.execute(  # The plus keeps the planner from walking the whole index by time.
            f"SELECT * FROM records WHERE {BY_ANY_ID} ORDER BY +started_at DESC LIMIT :most",
            {"id": storable(any_id), "most": MOST_MATCHES},
        ).fetchall()
    return [from_row(dict(row)) for row in reversed(rows)]


class StoreWriter:
    """Opening one makes the store, or brings it up to date."""

    def __init__(self, path: Path, waits_for_room: bool = False) -> None:
        """With `waits_for_room`, a full disk fails each write while it lasts, but not this call."""
        self._path = path
        self._is_prepared = False
        self._quiet_until = 0.0
        self._empty_columns: dict[str, set[int]] = {}  # by table, in all rows so far
        self.expired_unforwarded = 0  # records; it means something only in a spool
        try:
            _make_private(path)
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
            is_full = isinstance(error, sqlite3.OperationalError) and _is_disk_full(path)
            if not (waits_for_room and is_full):
                self._db.close()
                raise StoreError(f"{path}: {error}; pass another --records") from None

    def write(self, items: Sequence[Record | FleetEvent]) -> int:
        """All or nothing, and the oldest records make room. Returns how many were new."""
        with self._prepared() as db:
            while True:
                try:
                    with _leaving_room(db, self._path):
                        return self._add(items, None)
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                        raise
                self._make_room(len(items))

    def add(self, items: Sequence[Record | FleetEvent], imported_from: str | None = None) -> int:
        """As `write`, but nothing makes room."""
        with self._prepared():
            return self._add(items, imported_from)

    def apply(self, retention: Retention) -> None:
        with self.transaction() as db:
            cutoff = retention.cutoff(db.execute)
        if self.expire(cutoff):
            retention.again_soon()

    def expire(self, before: datetime) -> int:
        """Deletes some of what is older, few enough not to hold up writing. Returns how many."""
        given = {"before": format_time(before)}
        return sum(
            self._delete(table, f"{table.time} < :before AND {table.expires}", given)
            for table in EXPIRING
        )

    def remove_import(self, imported_from: str) -> int:
        """Deletes some of its records, as `expire` does."""
        return self._delete(RECORDS, "imported_from = :file", {"file": imported_from})

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._prepared() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _prepared(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self._is_prepared:
                self._prepare()
            yield self._db
        except sqlite3.Error as error:
            is_full = not self._is_prepared and _is_disk_full(self._path)
            raise StoreError(f"{self._path}: {'the disk is full' if is_full else error}") from None

    def _prepare(self) -> None:
        version = _stored_version(self._db, self._path)  # before anything that writes
        _switch_to_wal(self._db)
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
        if version < len(SQLITE_MIGRATIONS):
            _migrate(self._db, self._path)
        self._is_prepared = True

    def _add(self, items: Sequence[Record | FleetEvent], imported_from: str | None) -> int:
        tables = rows_by_table(items, imported_from)
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            before = db.total_changes
            for table, rows in tables:
                filled = self._filled_columns(table, rows)
                try:
                    _insert(db, table, filled, rows)
                except (OverflowError, UnicodeEncodeError):
                    _insert(db, table, filled, [*map(cleaned, rows)])
            return db.total_changes - before

    def _filled_columns(self, table: Table, rows: Sequence[Row]) -> list[bool]:
        """Binding a null costs Python more than a value does, and a log fills few columns.

        A column that was filled once stays in, so that the statements are seldom prepared anew.
        """
        columns = range(len(table.columns))
        empty = self._empty_columns.setdefault(table.name, set(columns))
        empty -= {at for at in empty if countOf(map(itemgetter(at), rows), None) < len(rows)}
        return [at not in empty for at in columns]

    def _make_room(self, records: int) -> None:
        # The log is written from its start again only once the file has taken all of it.
        self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")
        helps = _lacks_pages(self._db, records)
        if not (helps and self._delete(RECORDS, RECORDS.expires, {}, records)):
            raise StoreError(f"{self._path}: the disk is full")
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY_S
            log.warning("records: %s has filled its disk, so the oldest make room", self._path)

    def _delete(
        self, table: Table, where: str, values: Mapping[str, Any], most: int = _DELETE_AT_MOST
    ) -> int:
        """The oldest such rows. The search may pass many imported ones, so it holds no lock."""
        # A log that had taken the last byte would leave the file no room to take the log in.
        fit_the_log = _free_bytes(self._path) // (_MOST_PAGES_A_RECORD * _PAGE_BYTES)
        most = max(_DELETE_AT_LEAST, min(most, fit_the_log))
        # A loop over the rows would take the interpreter from the gateway for each of them.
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
            ((unforwarded, marked, first, last),) = db.execute(
                "SELECT total(rowid > :mark), total(rowid = :mark), "
                f"min({table.time}), max({table.time}) {found}",
                given,
            )
            db.execute(f"DELETE {found}", given)
            if marked:
                _move_mark_back(db, table, mark.row)
            if table is RECORDS and first:
                drop_digests(db.execute, first, last)
        if table is RECORDS:
            self.expired_unforwarded += int(unforwarded)
        return int(count)


def _make_private(path: Path) -> None:
    """Makes the file and its folders for their owner alone. SQLite's log takes the file's mode."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(0o700, exist_ok=True)
    # Opening and closing a file that exists would drop this process's locks on it.
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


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


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")  # Another gateway may be starting on the same file.
        for step in SQLITE_MIGRATIONS[_stored_version(db, path) :]:
            for statement in step.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(SQLITE_MIGRATIONS)}")


def _insert(db: sqlite3.Connection, table: Table, filled: list[bool], rows: Sequence[Row]) -> None:
    names = [*compress(table.columns, filled)]
    listed, places = '", "'.join(names), f"({', '.join('?' * len(names))})"
    insert = f'INSERT OR IGNORE INTO {table.name} ("{listed}") VALUES '
    values, left = compress(chain.from_iterable(rows), cycle(filled)), len(rows)
    most_values = db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)  # 999 before SQLite 3.32
    for size in _ROWS_A_STATEMENT:
        if size * len(names) > most_values:
            continue
        statements, left = divmod(left, size)
        for _ in range(statements):
            db.execute(insert + ", ".join([places] * size), [*islice(values, size * len(names))])


def _free_bytes(store: Path) -> int:
    return shutil.disk_usage(store.parent).free


def _is_disk_full(store: Path) -> bool:
    return _free_bytes(store) < _NEEDED_TO_OPEN_BYTES


def _lacks_pages(db: sqlite3.Connection, records: int) -> bool:
    """If the file has free pages for so many, the log is what lacks room. Deleting won't help."""
    ((free_pages,),) = db.execute("PRAGMA freelist_count")
    return bool(free_pages < records * _MOST_PAGES_A_RECORD)


@contextmanager
def _leaving_room(db: sqlite3.Connection, store: Path) -> Iterator[None]:
    """Within it, growth into the reserve fails as on a full disk. Freed pages are still used."""
    available = _RESERVE_BYTES * 2
    with suppress(OSError):
        available = _free_bytes(store)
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
    """The last row of a table that was forwarded to PostgreSQL.

    SQLite numbers a new row one above the highest, so all rows after the mark are unsent. The
    number of a deleted row may be used again, so the mark holds the row's ID too. A mark that no
    longer fits counts as none, as sending a row twice is harmless.
    """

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


def _move_mark_back(db: sqlite3.Connection, table: Table, deleted_row: int) -> None:
    found = db.execute(
        f"SELECT rowid, {table.key} FROM {table.name} WHERE rowid < ? ORDER BY rowid DESC LIMIT 1",
        (deleted_row,),
    ).fetchone()
    set_mark(db, table, Mark(*found or ()))
