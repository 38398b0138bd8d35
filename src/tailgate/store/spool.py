"""How far each table of a SQLite store has been forwarded to PostgreSQL.

SQLite numbers a new row one above the highest, so all that follows the last forwarded row is
unsent. Once that row is deleted its number may be used again, so a mark also holds the row's ID.
A mark that no longer fits counts as none, and sending a row twice is harmless.
"""

import contextlib
import sqlite3
from typing import NamedTuple

from tailgate.store.rows import Table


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
