"""Reading the store, also while a gateway writes to it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tailgate.record import Record
from tailgate.store.errors import StoreError
from tailgate.store.rows import from_row
from tailgate.store.schema import stored_version

MOST_MATCHES = 1000


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    if not path.is_file():
        raise StoreError(f"{path}: no such store; pass the --records that `tailgate serve` writes")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
            if not stored_version(db, path):
                raise StoreError(f"{path}: is empty, and no tailgate store")
            db.row_factory = sqlite3.Row
            yield db
    except sqlite3.Error as error:
        raise StoreError(f"{path}: cannot be read as a tailgate store: {error}") from None


def check_readable(path: Path) -> None:
    with _reading(path):
        pass


def find_by_id(path: Path, any_id: str) -> list[Record]:
    """The latest records with this request, upstream, record or trace ID, oldest first."""
    with _reading(path) as db:
        rows = db.execute(
            "SELECT * FROM records WHERE request_id = :id OR upstream_request_id = :id "
            "OR record_id = :id OR trace_id = :id ORDER BY +started_at DESC LIMIT :most",
            {"id": any_id.encode(errors="replace").decode(), "most": MOST_MATCHES},
        ).fetchall()
    return [from_row(row) for row in reversed(rows)]
