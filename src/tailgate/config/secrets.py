"""Keys and tokens, read from the variables and files that the settings name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tailgate.config.errors import ConfigError
from tailgate.config.schema import PoolSettings, Settings
from tailgate.config.watched import Watched

_KEY = r"[!-~]+"
_LARGEST_KEY_FILE = 64 * 1024
_NAMED_KEY = re.compile(r"([\w.-]+)[:=]([^=].*)")


@dataclass(frozen=True, repr=False)
class Secrets:
    client_keys: dict[bytes, str | None] | None  # key -> app
    admin_token: bytes | None
    fingerprint_key: bytes | None
    api_keys: dict[str | Path | None, Watched[bytes]]  # by `key_source`


def load_secrets(settings: Settings, environ: Mapping[str, str]) -> Secrets:
    def read(key: str, variable: str, pattern: str = _KEY) -> str:
        value = environ.get(variable, "").strip()
        # A name that doesn't look like a variable's may be the secret itself.
        shown = f"the variable {variable}" if variable.isupper() else "the variable it names"
        if not value:
            raise ConfigError(f"{key}: {shown} is unset or empty; export it before starting")
        if not re.fullmatch(pattern, value):
            raise ConfigError(f"{key}: {shown} holds characters that cannot be part of a key")
        return value

    def pool_key(index: int, pool: PoolSettings) -> Watched[bytes]:
        if variable := pool.api_key_env:
            return Watched(read(f"pools[{index}].api_key_env", variable).encode)
        assert pool.api_key_file is not None
        read_file = partial(_key_in, pool.api_key_file, f"pools[{index}].api_key_file")
        return Watched(read_file, [pool.api_key_file])

    client_keys = admin_token = fingerprint_key = None
    if settings.client_keys_env:
        listed = read("client_keys_env", settings.client_keys_env, r"[\s,]*[!-+\--~][\s!-~]*")
        client_keys = dict(map(_client_key, re.findall(r"[^\s,]+", listed)))
    if settings.admin_token_env:
        admin_token = read("admin_token_env", settings.admin_token_env).encode()
    if settings.fingerprint_key_env:
        key = read("fingerprint_key_env", settings.fingerprint_key_env, r"(?s).+")
        fingerprint_key = key.encode(errors="surrogateescape")
    api_keys: dict[str | Path | None, Watched[bytes]] = {
        pool.key_source: pool_key(index, pool)
        for index, pool in enumerate(settings.pools)
        if pool.key_source
    }
    return Secrets(client_keys, admin_token, fingerprint_key, api_keys)


def _key_in(file: Path, setting: str) -> bytes:
    # The path is never quoted: it may be the key itself, put in the wrong place.
    try:
        if not file.is_file():
            raise ConfigError(f"{setting}: names no file")
        with file.open(encoding="utf-8-sig", errors="replace") as opened:
            key = opened.read(_LARGEST_KEY_FILE).strip()
    except OSError as error:
        raise ConfigError(f"{setting}: cannot be read ({error.strerror})") from None
    if not re.fullmatch(_KEY, key) or len(key) == _LARGEST_KEY_FILE:
        raise ConfigError(f"{setting}: must hold the key alone, on one line, in ASCII or UTF-8")
    return key.encode()


def _client_key(entry: str) -> tuple[bytes, str | None]:
    named = _NAMED_KEY.fullmatch(entry)
    return (named[2].encode(), named[1]) if named else (entry.encode(), None)
