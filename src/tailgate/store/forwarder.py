"""Sending what a gateway has written to its spool on to PostgreSQL, from a thread of its own.

A row leaves the backlog only once PostgreSQL has it, so any failure is met by connecting again.
"""

import contextlib
import logging
import sqlite3
import threading
import time
from functools import partial
from pathlib import Path

from psycopg.errors import InsufficientPrivilege, UndefinedTable

from tailgate.errors import StoreError
from tailgate.record import Record
from tailgate.store import postgres, sqlite
from tailgate.store.postgres import Connection, Database, deadline, transaction
from tailgate.store.query import Retention
from tailgate.store.schema import FORWARDED, POSTGRES_MIGRATIONS, RECORDS, Table
from tailgate.store.sqlite import Mark, mark_of, set_mark

log = logging.getLogger("tailgate")

_BATCH = 200  # encoded in about a millisecond, for which streams may have to wait
_INTERVAL_S = 0.5
_RETRY_AFTER_S = 1.0
_ANSWER_WITHIN_S = 30.0
_MIGRATE_WITHIN_S = 600.0
_COMPLAIN_EVERY_S = 60.0
_LOOKUP_WITHIN_S = 2
_WAIT_AT_EXIT_S = 1.5


class Forwarder:
    """The spool must exist before `start`."""

    def __init__(self, url: str, spool: Path, retention: Retention) -> None:
        self.retention = retention
        self.refused = 0  # records that PostgreSQL would not take
        self.backlog = 0
        self._database = Database(url)
        self._path = spool
        self._marks = _Marks()
        self._reachable = False
        self._failing = False
        self._quiet_until = 0.0
        self._batches = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="forwarder", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def count_backlog(self) -> None:
        """For another thread to call now and then, as this one may be waiting for the server."""
        with sqlite.reading(self._path) as spool:
            self.backlog = count_unsent(spool, RECORDS, self._marks.of(spool, RECORDS))

    def lookup(self, any_id: str) -> list[Record]:
        """This gateway's records with the ID, or else the others' if PostgreSQL answers."""
        found = sqlite.find_by_id(self._path, any_id)
        if found or not self._reachable:
            return found
        try:
            return self._database.by_id(any_id, _LOOKUP_WITHIN_S)
        except StoreError:
            self._reachable = False
            return sqlite.find_by_id(self._path, any_id)

    def close(self, by: float) -> None:
        """Sends the rest until this `time.monotonic()`, as long as the server keeps answering."""
        self._closing.set()
        before = -1
        while self._thread.is_alive() and before != self._batches and time.monotonic() < by:
            before = self._batches
            self._thread.join(min(_WAIT_AT_EXIT_S, by - time.monotonic()))
        with contextlib.suppress(StoreError):
            self.count_backlog()
        if self.backlog:
            log.warning("records: %d wait in %s for the next start", self.backlog, self._path)

    def _run(self) -> None:
        last_try = False
        while not last_try:
            last_try = self._closing.is_set()
            try:
                with (
                    self._database.connected() as db,
                    contextlib.closing(sqlite3.connect(self._path, isolation_level=None)) as spool,
                ):
                    self._prepare(db, spool)
                    self._forward_until_closed(db, spool)
                return
            except Exception as error:  # Whatever it was, the rows are still in the spool.
                self._reachable, self._failing = False, True
                self._complain(f"{error}. Records wait in {self._path}")
                self._closing.wait(_RETRY_AFTER_S)

    def _prepare(self, db: Connection, spool: sqlite3.Connection) -> None:
        spool.execute("PRAGMA synchronous = NORMAL")
        spool.text_factory = partial(str, errors="replace")
        self.retention.reconnected()
        with deadline(db, _ANSWER_WITHIN_S), transaction(db):
            version = postgres.stored_version(db, self._database.name)
        if version < len(POSTGRES_MIGRATIONS):
            try:
                with deadline(db, _MIGRATE_WITHIN_S):
                    postgres.migrate(db, self._database.name)
            except InsufficientPrivilege:  # An older store still takes the columns that it has.
                if not version:
                    raise
        with deadline(db, _ANSWER_WITHIN_S), transaction(db):
            for table in FORWARDED:
                last = self._marks.of(spool, table).id
                # Another database, or one restored from a backup: it gets all that the spool has.
                if last is not None and not postgres.holds(db, table, last):
                    self._marks.move(spool, table, Mark())
            if postgres.lacks_user_index(db):
                threading.Thread(target=self._index_users, name="indexer", daemon=True).start()

    def _index_users(self) -> None:
        try:
            self._database.index_users()
        except StoreError as error:
            log.warning("records: the index by user is left for a later start: %s", error)

    def _forward_until_closed(self, db: Connection, spool: sqlite3.Connection) -> None:
        while True:
            closing = self._closing.is_set()
            with deadline(db, _ANSWER_WITHIN_S):
                more = max(self._forward(db, spool, table) for table in FORWARDED) == _BATCH
                if not closing:  # also amid a backlog, which could fill the disk by itself
                    more |= self._expire(db)
            self._reachable = True
            if self._failing:
                self._failing, self._quiet_until = False, 0.0
                log.info("records: %s takes them again", self._database.name)
            if not more:
                if closing:
                    return
                self._closing.wait(_INTERVAL_S)

    def _forward(self, db: Connection, spool: sqlite3.Connection, table: Table) -> int:
        with spool:
            spool.execute("BEGIN")
            rows = spool.execute(
                f"SELECT {table.listed}, rowid FROM {table.name} WHERE rowid > ? "
                f"ORDER BY rowid LIMIT {_BATCH}",
                (self._marks.of(spool, table).row,),
            ).fetchall()
        if rows:
            refusals = postgres.insert(db, table, [row[:-1] for row in rows]).refusals
            self._marks.move(spool, table, Mark(rows[-1][-1], rows[-1][0]))
            self._batches += 1
            if refusals:
                self.refused += len(refusals) if table is RECORDS else 0
                self._complain(f"{self._database.name}: refused one: {refusals[0]}")
        else:
            self._marks.save(spool, table)
        return len(rows)

    def _expire(self, db: Connection) -> bool:
        """Returns whether more is left to delete."""
        try:
            return self.retention.is_due and postgres.apply(db, self.retention, self._database.name)
        except (InsufficientPrivilege, UndefinedTable) as error:
            is_older = (
                0 < postgres.stored_version(db, self._database.name) < len(POSTGRES_MIGRATIONS)
            )
            if isinstance(error, UndefinedTable) and not is_older:
                raise
            why = postgres.NEEDS_OWNER if is_older else postgres.cause_of(error)
            self._complain(f"{self._database.name}: retention is not applied: {why}")
            return False

    def _complain(self, problem: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _COMPLAIN_EVERY_S
            log.warning("records: %s", problem)


class _Marks:
    """Marks that a full disk won't take are held in memory, so that forwarding goes on."""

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
