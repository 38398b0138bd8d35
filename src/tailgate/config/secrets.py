"""Keys and tokens, read from the variables that the settings name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tailgate.config.errors import ConfigError
from tailgate.config.schema import Settings

_NAMED_KEY = re.compile(r"([\w.-]+)[:=]([^=].*)")


@dataclass(frozen=True, repr=False)
class Secrets:
    client_keys: dict[bytes, str | None] | None  # key -> app
    admin_token: bytes | None
    fingerprint_key: bytes | None
    api_keys: dict[str, bytes]  # by variable


def load_secrets(settings: Settings, environ: Mapping[str, str]) -> Secrets:
    def read(key: str, variable: str, pattern: str = r"[!-~]+") -> str:
        value = environ.get(variable, "").strip()
        # A name that doesn't look like a variable's may be the secret itself.
        shown = f"the variable {variable}" if variable.isupper() else "the variable it names"
        if not value:
            raise ConfigError(f"{key}: {shown} is unset or empty; export it before starting")
        if not re.fullmatch(pattern, value):
            raise ConfigError(f"{key}: {shown} holds characters that cannot be part of a key")
        return value

    client_keys = admin_token = fingerprint_key = None
    if settings.client_keys_env:
        listed = read("client_keys_env", settings.client_keys_env, r"[\s,]*[!-+\--~][\s!-~]*")
        client_keys = dict(map(_client_key, re.findall(r"[^\s,]+", listed)))
    if settings.admin_token_env:
        admin_token = read("admin_token_env", settings.admin_token_env).encode()
    if settings.fingerprint_key_env:
        key = read("fingerprint_key_env", settings.fingerprint_key_env, r"(?s).+")
        fingerprint_key = key.encode(errors="surrogateescape")
    api_keys = {
        pool.api_key_env: read(f"pools[{index}].api_key_env", pool.api_key_env).encode()
        for index, pool in enumerate(settings.pools)
        if pool.api_key_env
    }
    return Secrets(client_keys, admin_token, fingerprint_key, api_keys)


def _client_key(entry: str) -> tuple[bytes, str | None]:
    named = _NAMED_KEY.fullmatch(entry)
    return (named[2].encode(), named[1]) if named else (entry.encode(), None)
