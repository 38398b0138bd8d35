"""Writing to the store. Every call blocks, so the gateway makes them from a thread."""

import sqlite3
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import msgspec

from tailgate.record import COLUMNS, FleetEvent, Record, format_time
from tailgate.store.errors import StoreError
from tailgate.store.rows import to_row
from tailgate.store.schema import VERSION, migrate, stored_version

_EXPIRE_AT_ONCE = 2000


def _insert(table: str, columns: Sequence[str]) -> str:
    names = ", ".join(f'"{name}"' for name in columns)
    return f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({', '.join('?' * len(columns))})"


_INSERT_RECORD = _insert("records", COLUMNS)
_INSERT_EVENT = _insert("fleet_events", FleetEvent.__struct_fields__)


class StoreWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"{path}: cannot be opened: {error}; pass another --records") from None
        try:
            self._prepare()
        except (StoreError, sqlite3.Error) as error:
            self._db.close()
            if isinstance(error, StoreError):
                raise
            raise StoreError(f"{path}: {error}; pass another --records") from None

    def _prepare(self) -> None:
        version = stored_version(self._db, self._path)  # before anything that writes
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute(f"PRAGMA journal_size_limit = {64 * 1024 * 1024}")
        if version < VERSION:
            migrate(self._db, self._path)

    def write(self, items: Sequence[Record | FleetEvent]) -> None:
        """All or nothing. Writing an item again changes nothing."""
        records = [to_row(item) for item in items if isinstance(item, Record)]
        events = [
            (item.event_id, format_time(item.at), *msgspec.structs.astuple(item)[2:])
            for item in items
            if isinstance(item, FleetEvent)
        ]
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                self._db.executemany(_INSERT_RECORD, records)
                self._db.executemany(_INSERT_EVENT, events)
        except sqlite3.Error as error:
            raise StoreError(f"{self._path}: {error}") from None

    def expire(self, before: datetime) -> int:
        """Delete some of what is older, few enough not to hold up writing. Returns how many."""
        try:
            return sum(
                self._db.execute(
                    f"DELETE FROM {table} WHERE rowid IN "
                    f"(SELECT rowid FROM {table} WHERE {time} < ? LIMIT {_EXPIRE_AT_ONCE})",
                    (format_time(before),),
                ).rowcount
                for table, time in (("records", "started_at"), ("fleet_events", "at"))
            )
        except sqlite3.Error as error:
            raise StoreError(f"{self._path}: {error}") from None

    def close(self) -> None:
        self._db.close()
