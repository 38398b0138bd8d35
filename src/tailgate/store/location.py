"""Where a store lives, and the fingerprint key kept beside it."""

import os
import secrets
from pathlib import Path

from tailgate.store.errors import StoreError


def store_path(url: str) -> Path:
    path = url.removeprefix("sqlite:///")
    if "://" in path:  # not quoted: it may hold a password
        scheme = path.partition("://")[0]
        raise StoreError(f"records: {scheme}:// is not supported; give the path of a SQLite file")
    return Path(path).expanduser()


def fingerprint_key_beside(store: Path) -> bytes:
    """Made on first use. It is a file of its own so that a copy of the store reveals nothing."""
    path = store.with_name(store.name + ".key")
    try:
        if not path.exists():
            draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(secrets.token_hex(32) + "\n")
            draft.replace(path)
        key = path.read_bytes().strip()
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}; fix that or set fingerprint_key_env") from None
    if not key:
        raise StoreError(f"{path}: is empty; delete it to get a new fingerprint key")
    return key
