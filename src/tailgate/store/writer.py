"""Writing to the store. Every call blocks, so the gateway makes them from a thread."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import chain, compress, cycle, islice
from pathlib import Path

from tailgate.record import FleetEvent, Record, format_time
from tailgate.store.errors import StoreError
from tailgate.store.room import is_disk_full, leaving_room
from tailgate.store.rows import RECORDS, TABLES, Row, Table, cleaned, rows_by_table
from tailgate.store.schema import VERSION, migrate, stored_version
from tailgate.store.spool import keep_mark, mark_of

_EXPIRE_AT_ONCE = 2000
_KEPT_STATEMENTS = 24  # there is a large one for each set of filled columns
_ROWS_A_STATEMENT = 10  # each statement gives the interpreter up, and has to win it back


class StoreWriter:
    def __init__(self, path: Path, waits_for_room: bool = False) -> None:
        """With `waits_for_room`, a full disk fails each write while it lasts, but not this call."""
        self._path = path
        self._is_prepared = False
        self.expired_unforwarded = 0  # records; it means something only in a spool
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                path,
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
        self._db.execute("PRAGMA journal_mode = WAL")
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
        """All or nothing. Writing an item again changes nothing."""
        with self._prepared() as db, leaving_room(db, self._path):
            self.add(items)

    def add(self, items: Sequence[Record | FleetEvent]) -> int:
        """As `write`. Returns how many were new."""
        tables = rows_by_table(items)
        with self.transaction() as db:
            before = db.total_changes
            for table, rows in tables:
                try:
                    _insert(db, table, rows)
                except (OverflowError, UnicodeEncodeError):
                    _insert(db, table, [*map(cleaned, rows)])
            return db.total_changes - before

    def expire(self, before: datetime) -> int:
        """Delete some of what is older, few enough not to hold up writing. Returns how many."""
        return sum(self._expire(table, format_time(before)) for table in TABLES)

    def _expire(self, table: Table, before: str) -> int:
        # In whole statements: for each row of a loop, this thread would take the interpreter back.
        old = (
            f"SELECT rowid AS row FROM {table.name} WHERE {table.time} < :before "
            f"ORDER BY {table.time}, rowid LIMIT {_EXPIRE_AT_ONCE}"
        )
        with self.transaction() as db:
            mark = mark_of(db, table)
            given = {"before": before, "mark": mark.row}
            counts = f"SELECT count(*), total(row > :mark), total(row = :mark) FROM ({old})"
            gone, unforwarded, marked = db.execute(counts, given).fetchone()
            db.execute(f"DELETE FROM {table.name} WHERE rowid IN ({old})", given)
            if marked:
                keep_mark(db, table, mark.row)
        if table is RECORDS:
            self.expired_unforwarded += int(unforwarded)
        return int(gone)

    def close(self) -> None:
        self._db.close()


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
