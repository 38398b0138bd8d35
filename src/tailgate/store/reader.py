"""Reading the store, also while a gateway writes to it."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from tailgate.record import Record
from tailgate.store.errors import StoreError
from tailgate.store.rows import from_row, storable
from tailgate.store.schema import stored_version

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
