"""Users and sessions as the gateway stores them."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tailgate.config import ConfigError, Settings, load_secrets
from tailgate.gateway.identity import Pseudonyms
from tailgate.record import LONGEST_LABEL
from tailgate.store.location import fingerprint_key_beside, local_store
from tailgate.store.rows import storable


def fingerprints_of(stores: Iterable[Settings], name: str) -> Iterator[str | None]:
    """With each store's key that is here. Then raises ConfigError if one isn't."""
    missing = None
    for settings in stores:
        try:
            yield fingerprinter(settings, _existing_key_beside)(name)
        except ConfigError as error:
            missing = error
    if missing:
        raise missing


def fingerprinter(
    settings: Settings, key_beside: Callable[[Path], bytes] = fingerprint_key_beside
) -> Callable[[str], str | None]:
    """By default a key that is missing is made, as the gateway would."""
    only_the_key = Settings(fingerprint_key_env=settings.fingerprint_key_env)
    key = load_secrets(only_the_key, os.environ).fingerprint_key
    names = Pseudonyms(key or key_beside(local_store(settings.records)))
    return lambda name: names.of(storable(name[:LONGEST_LABEL]))


def _existing_key_beside(store: Path) -> bytes:
    path = store.with_name(store.name + ".key")
    try:
        key, problem = path.read_bytes().strip(), "is empty"
    except OSError as error:
        key, problem = b"", f"cannot be read ({error.strerror})"
    if not key:
        raise ConfigError(
            f"users and sessions are stored as fingerprints, and their key {path} {problem}; copy "
            "it from the gateway, set fingerprint_key_env as the gateway does, or give the "
            "fingerprint"
        )
    return key
