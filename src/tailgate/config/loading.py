"""Merging the sources of settings: flags over `TAILGATE_*` variables over the file.

Settings hold no secret. They name the variables and files that do, and `load_secrets` reads those.
"""

import copy
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from tailgate.config.files import Watched, parse_settings, read_settings_file
from tailgate.config.schema import PoolSettings, Section, Settings
from tailgate.errors import ConfigError

log = logging.getLogger(__name__)

Key = tuple[str, ...]
# Only a restart changes these.
_FIXED = ("listen", "admin_listen", "tls", "fingerprint_key_env")
_FIXED_OF_RECORDS = ("url", "spool")
_UPSTREAMS: Key = ("pools",)
_MAPS = (("prices",), ("templates",))  # their variables hold YAML or JSON
# Our words for some of pydantic's errors, by their type.
_PLAINER = {
    "missing": "is required",
    "model_type": "must be a section of `key: value` lines",
    "dict_type": "must be a section of `key: value` lines",
    "tuple_type": "must be a list",
    "path_not_file": "names no file",
}

_KEY = r"[!-~]+"
_LIST_OF_KEYS = r"[\s,]*[!-+\--~][\s!-~]*"  # at least one, with commas or spaces between them
_LIST_ITEM = re.compile(r"[^\s,]+")
_LARGEST_KEY_FILE = 64 * 1024
_NAMED_KEY = re.compile(r"([\w.-]+)[:=]([^=].*)")


@dataclass(frozen=True)
class Sources:
    """What the user gave. A flag left out is None."""

    config: Path | None = None
    upstreams: tuple[str, ...] = ()
    listen: str | None = None
    admin_listen: str | None = None
    records: str | None = None
    access_log: bool | None = None
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    values: Mapping[str, Any] | None = None  # in place of a file's contents

    @property
    def file(self) -> Path | None:
        if self.values is not None:
            return None
        named = self.environ.get("TAILGATE_CONFIG")
        return self.config or (Path(named) if named else None)


def load_settings(
    sources: Sources, need_pools: bool = True, running: Settings | None = None
) -> Settings:
    """With `running`, the settings that only a restart can change keep its values."""
    file = sources.file
    if running is not None and file and file.exists() and not file.is_file():
        raise ConfigError(f"{file}: is a pipe or the like, and cannot be read again")
    given = read_settings_file(file) if file else copy.deepcopy(dict(sources.values or {}))
    if running is not None and file and not given:  # Applying it would turn every guard off.
        raise ConfigError(f"{file}: is empty")
    origins: dict[Key, str] = {}
    for origin, key, value in (*_variables(sources.environ), *_flags(sources)):
        if key == _UPSTREAMS:
            _replace_replicas(given, origin, value)
            origins["pools", "0", "replicas"] = origin
        else:
            _put(given, key, value)
            origins[key] = origin
    try:
        settings = Settings.model_validate(given)
        if running is not None:
            settings = _keeping_fixed(settings, running)
    except ValidationError as error:
        raise ConfigError(_describe(error, origins, sources.file)) from None
    if need_pools and not settings.pools:
        where = f"{sources.file}: pools: is empty" if sources.file else "no upstream"
        raise ConfigError(f"{where}; pass --upstream URL, or list pools in a --config file")
    return settings


def _keeping_fixed(wanted: Settings, running: Settings) -> Settings:
    fixed = {key: getattr(running, key) for key in _FIXED}
    stores = {key: getattr(running.records, key) for key in _FIXED_OF_RECORDS}
    fixed["records"] = wanted.records.model_copy(update=stores)
    for name in (*_FIXED, *(f"records.{key}" for key in stores)):
        if attrgetter(name)(wanted) != attrgetter(name)(running):
            log.warning("%s: the change takes effect at the next start", name)
    # Checked again: a key that is safe on the file's address may not be on the one in use.
    return Settings.model_validate(dict(wanted) | fixed)


def keys_of(section: type[Section]) -> Iterator[Key]:
    """The path of each setting that a variable can give."""
    for name, definition in section.model_fields.items():
        kinds = (definition.annotation, *get_args(definition.annotation))
        inner = next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)
        if inner is None or get_origin(definition.annotation) is dict:
            yield (name,)
        elif name != "pools":
            yield from ((name, *key) for key in keys_of(inner))


def _variables(environ: Mapping[str, str]) -> Iterator[tuple[str, Key, Any]]:
    # Other TAILGATE_* names are no error: Kubernetes sets some for a Service of that name.
    names = {"TAILGATE_RECORDS": ("records", "url")} | {
        f"TAILGATE_{joint.join(key).upper()}": key
        for key in keys_of(Settings)
        for joint in ("_", "__")
    }
    for name, key in names.items():
        if value := environ.get(name):
            if key in _MAPS:
                value = parse_settings(name, f"{key[0]}: {value}")[key[0]]
            yield name, key, value
    if urls := environ.get("TAILGATE_UPSTREAM"):
        yield "TAILGATE_UPSTREAM", _UPSTREAMS, _LIST_ITEM.findall(urls)


def _flags(sources: Sources) -> Iterator[tuple[str, Key, Any]]:
    for flag, key, value in (
        ("--upstream", _UPSTREAMS, list(sources.upstreams) or None),
        ("--listen", ("listen",), sources.listen),
        ("--admin-listen", ("admin_listen",), sources.admin_listen),
        ("--records", ("records", "url"), sources.records),
        ("--access-log", ("access_log",), sources.access_log),
    ):
        if value is not None:
            yield flag, key, value


def _put(given: dict[str, Any], key: Key, value: Any) -> None:
    for name in key[:-1]:
        if not isinstance(given.get(name), dict):
            given[name] = {}
        given = given[name]
    given[key[-1]] = value


def _replace_replicas(given: dict[str, Any], origin: str, urls: list[str]) -> None:
    pools = given.get("pools") or [{}]
    if not (isinstance(pools, list) and len(pools) == 1 and isinstance(pools[0], dict)):
        raise ConfigError(
            f"{origin}: replaces the replicas of a lone pool, but the file's pools are not a list "
            "of one; put the URL in the file instead"
        )
    given["pools"] = [pools[0] | {"replicas": urls, "discovery": None}]


def _describe(error: ValidationError, origins: dict[Key, str], file: Path | None) -> str:
    """The first error, under the name of the flag, variable or key that caused it."""
    first = error.errors()[0]
    location = list(first["loc"])
    if first["type"] == "bad_key":
        location.append(first["ctx"]["key"])
    problem = _PLAINER.get(first["type"]) or first["msg"].removeprefix("Value error, ")
    parts = tuple(str(part) for part in location)
    for key, origin in origins.items():
        if parts[: len(key)] == key:
            return f"{origin}: {problem}"
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")
    return f"{file or 'settings'}: {path}: {problem}"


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
        listed = read("client_keys_env", settings.client_keys_env, _LIST_OF_KEYS)
        client_keys = dict(map(_client_key, _LIST_ITEM.findall(listed)))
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
