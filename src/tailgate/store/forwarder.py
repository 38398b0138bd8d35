"""Sending what a gateway has written to its spool on to PostgreSQL, from a thread of its own."""

import contextlib
import logging
import sqlite3
import threading
import time
from datetime import datetime
from functools import partial
from pathlib import Path

from psycopg.errors import InsufficientPrivilege, UndefinedTable

from tailgate.errors import StoreError
from tailgate.record import Record, format_time
from tailgate.store import postgres, sqlite
from tailgate.store.postgres import (
    NEEDS_OWNER,
    VERSION,
    Connection,
    Database,
    cause_of,
    deadline,
    expire,
    fits_since,
    holds,
    insert,
    migrate,
    stored_version,
    transaction,
)
from tailgate.store.schema import RECORDS, TABLES, Table
from tailgate.store.sqlite import Mark, Marks, Retention, count_unsent

log = logging.getLogger("tailgate")

_BATCH = 200  # encoded in about a millisecond, for which streams may have to wait
_INTERVAL_S = 0.5
_RETRY_AFTER_S = 1.0
_ANSWER_WITHIN_S = 30.0
_MIGRATE_WITHIN_S = 600.0
_COMPLAIN_EVERY_S = 60.0
_WARN_OF_SIZE_EVERY_S = 3600.0
_LOOKUP_WITHIN_S = 2
_PATIENCE_AT_EXIT_S = 1.5


class Forwarder:
    """The spool must exist before `start`."""

    def __init__(self, url: str, spool: Path, retention: Retention) -> None:
        self.retention = retention
        self.refused = 0  # records that PostgreSQL would not take
        self.backlog = 0
        self._database = Database(url)
        self._path = spool
        self._marks = Marks()
        self._reachable = False
        self._failing = False
        self._quiet_until = self._warn_of_size_at = 0.0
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
            with (
                postgres.reading_postgres(self._database, _LOOKUP_WITHIN_S) as db,
                deadline(db, _LOOKUP_WITHIN_S),
            ):
                return postgres.find_in_postgres(db, any_id)
        except StoreError:
            self._reachable = False
            return sqlite.find_by_id(self._path, any_id)

    def close(self, by: float) -> None:
        """Sends the rest until this `time.monotonic()`, as long as the server keeps answering."""
        self._closing.set()
        before = -1
        while self._thread.is_alive() and before != self._batches and time.monotonic() < by:
            before = self._batches
            self._thread.join(min(_PATIENCE_AT_EXIT_S, by - time.monotonic()))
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
            except Exception as error:  # whatever it was, the rows are still in the spool
                self._reachable, self._failing = False, True
                self._complain(f"{error}. Records wait in {self._path}")
                self._closing.wait(_RETRY_AFTER_S)

    def _prepare(self, db: Connection, spool: sqlite3.Connection) -> None:
        spool.execute("PRAGMA synchronous = NORMAL")
        spool.text_factory = partial(str, errors="replace")
        self.retention.reconnected()
        with deadline(db, _ANSWER_WITHIN_S), transaction(db):
            version = stored_version(db, self._database.name)
        if version < VERSION:
            try:
                with deadline(db, _MIGRATE_WITHIN_S):
                    migrate(db, self._database.name)
            except InsufficientPrivilege:  # an older store still takes the columns that it has
                if not version:
                    raise
        with deadline(db, _ANSWER_WITHIN_S), transaction(db):
            for table in TABLES:
                last = self._marks.of(spool, table).id
                # Another database, or one restored from a backup: it gets all that the spool has.
                if last is not None and not holds(db, table, last):
                    self._marks.move(spool, table, Mark())

    def _forward_until_closed(self, db: Connection, spool: sqlite3.Connection) -> None:
        while True:
            closing = self._closing.is_set()
            with deadline(db, _ANSWER_WITHIN_S):
                more = max(self._forward(db, spool, table) for table in TABLES) == _BATCH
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
            refusals = insert(db, table, [row[:-1] for row in rows]).refusals
            self._marks.move(spool, table, Mark(rows[-1][-1], rows[-1][0]))
            self._batches += 1
            if refusals:
                self.refused += len(refusals) if table is RECORDS else 0
                self._complain(f"{self._database.name}: refused one: {refusals[0]}")
        else:
            self._marks.save(spool, table)
        return len(rows)

    def _expire(self, db: Connection) -> bool:
        if not self.retention.is_due:
            return False
        try:
            with transaction(db):
                cutoff = self.retention.cutoff(lambda *query: db.execute(*postgres.bound(*query)))
            with transaction(db):
                more = expire(db, self._fitted(db, cutoff))
        except (InsufficientPrivilege, UndefinedTable) as error:
            is_older = stored_version(db, self._database.name) in range(1, VERSION)
            if isinstance(error, UndefinedTable) and not is_older:
                raise
            why = NEEDS_OWNER if is_older else cause_of(error)
            self._complain(f"{self._database.name}: retention is not applied: {why}")
            return False
        if more:
            self.retention.again_soon()
        return more

    def _fitted(self, db: Connection, cutoff: datetime) -> datetime:
        """Retention's cutoff, or a later one if the store can't hold that much."""
        since = fits_since(db)
        if since is None or since <= cutoff:
            return cutoff
        if time.monotonic() >= self._warn_of_size_at:
            self._warn_of_size_at = time.monotonic() + _WARN_OF_SIZE_EVERY_S
            log.warning(
                "records: %s has reached its tailgate.max_size, so those before %s make room",
                *(self._database.name, format_time(since)),
            )
        return since

    def _complain(self, problem: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _COMPLAIN_EVERY_S
            log.warning("records: %s", problem)
