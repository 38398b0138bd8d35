"""Where a store lives, and the fingerprint key kept beside it."""

import fcntl
import os
import re
import secrets
from pathlib import Path

from tailgate.config.schema import RecordSettings
from tailgate.errors import StoreError
from tailgate.store.sqlite import reading


def is_postgres(url: str) -> bool:
    return url.lstrip().lower().startswith(("postgres://", "postgresql://"))


def local_store(records: RecordSettings) -> Path:
    """The SQLite file that a gateway writes: the store itself, or the spool for PostgreSQL."""
    if not is_postgres(records.url):
        return store_path(records.url)
    if "://" in records.spool.removeprefix("sqlite:///"):
        raise StoreError("records.spool: must be the path of a SQLite file")
    return store_path(records.spool)


def store_path(url: str) -> Path:
    path = url.removeprefix("sqlite:///")
    if "://" in path:  # The URL is not quoted, as it may hold a password.
        scheme = path.partition("://")[0]
        raise StoreError(
            f"records: {scheme}:// is not supported; give the path of a SQLite file or a "
            "postgresql:// URL"
        )
    if re.search(r"(?i)(^|[\s;])(host|dbname|password)\s*=|^postgres(ql)?:", path):
        raise StoreError("records: write PostgreSQL's address as postgresql://USER@HOST/DATABASE")
    if path == ":memory:":
        raise StoreError("records: must be a file, as other processes read it")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise StoreError(f"records: {path}: there is no such user") from None


def check_usable(store: Path) -> None:
    """Raises what opening it for writing would, and changes nothing."""
    if store.exists() and (store.is_dir() or store.stat().st_size):
        with reading(store):
            pass
    folder = next(parent for parent in store.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise StoreError(f"{store}: {folder} is no writable folder; pass another --records")


def fingerprint_key_beside(store: Path) -> bytes:
    """Made on first use. It is a file of its own so that a copy of the store reveals nothing."""
    path = store.with_name(store.name + ".key")
    try:
        if not path.exists():
            _make_key(path)
        key = path.read_bytes().strip()
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}; fix that or set fingerprint_key_env") from None
    if not key:
        raise StoreError(f"{path}: is empty; delete it to get a new fingerprint key")
    return key


def _make_key(path: Path) -> None:
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # Gateways that start together must get the same key.
        if not path.exists():
            draft = path.with_name(f"{path.name}.new")
            draft.touch(0o600)
            draft.write_text(secrets.token_hex(32) + "\n")
            draft.replace(path)
    finally:
        os.close(folder)
