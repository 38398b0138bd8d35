"""Writing to the store. Every call blocks, so the gateway makes them from a thread."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import chain, compress, cycle, islice
from pathlib import Path
from typing import Any

from tailgate.record import FleetEvent, Record, format_time
from tailgate.store.errors import StoreError
from tailgate.store.retention import Retention
from tailgate.store.room import is_disk_full, lacks_pages, leaving_room, rows_that_fit_the_log
from tailgate.store.rows import RECORDS, TABLES, Row, Table, cleaned, rows_by_table
from tailgate.store.schema import VERSION, migrate, stored_version
from tailgate.store.spool import keep_mark, mark_of

log = logging.getLogger("tailgate")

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
