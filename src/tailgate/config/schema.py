"""Every setting, with its type and its default. docs/settings.md explains them.

Prices and SLOs also hold their own arithmetic, so that the gateway and the reports agree on it.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    PlainValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tailgate.config.files import WarmupFile
from tailgate.config.units import (
    Address,
    Duration,
    Listen,
    Name,
    ReplicaUrl,
    Size,
    Timeout,
    Url,
    VariableName,
    check_url,
    host_port,
    parse_amount,
    parse_target,
)
from tailgate.errors import ConfigError
from tailgate.record import SYNTHETIC_SOURCES, Record

Amount = Annotated[float, BeforeValidator(parse_amount)]

_PER_TOKENS = 1_000_000
_DAY_S = 86400
_LONGEST_KEY_SHOWN = 60
_GLOBS_CACHED = 256

MIB = 1024 * 1024
PROXY_OF_ENVIRONMENT = "env"


def _bad_key(key: str, problem: str) -> PydanticCustomError:
    """An error about one key of a section, raised by a check on the whole section."""
    return PydanticCustomError("bad_key", "{problem}", {"key": key, "problem": problem})


def _keyword(value: Any) -> Any:
    """A keyword in any letter case. YAML's `true` and `false` stand for `on` and `off`."""
    word = value.strip().lower() if isinstance(value, str) else value
    return {"true": "on", "false": "off"}.get(word, word) if isinstance(word, str) else word


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _route(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} must start with /")
    return path


def check_proxy(value: str) -> str:
    if _keyword(value) == PROXY_OF_ENVIRONMENT:
        return PROXY_OF_ENVIRONMENT
    if "@" in value:
        raise ValueError("must hold no password; put the URL in HTTPS_PROXY, and write env here")
    return check_url(value)


def _warmup(value: Any) -> WarmupFile | None:
    if not value or isinstance(value, WarmupFile):
        return value or None
    if not isinstance(value, str | Path):
        raise ValueError("must be the path of a file of requests")
    try:
        return WarmupFile.read(Path(value))
    except ConfigError as error:
        raise ValueError(str(error)) from None


def _empty_as_section(value: Any) -> Any:
    return value or {}


def _template_name(name: str) -> str:
    if not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,128}", name):
        raise ValueError("must be a name of 1 to 128 characters, on one line")
    return name


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, times in Counter(names).items() if times > 1), None)


Keyword = BeforeValidator(_keyword)
Listed = BeforeValidator(_listed)
MayBeEmpty = BeforeValidator(_empty_as_section)
TemplateName = Annotated[str, AfterValidator(_template_name)]
Scheme = Annotated[Literal["http", "https"], Keyword]


class Section(BaseModel):
    """A part of the settings. An unknown key is an error, and an empty value is the default."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                known = ", ".join(cls.model_fields)
                hint = f"did you mean {close[0]}?" if close else f"the keys here are {known}"
                raise _bad_key(str(key)[:_LONGEST_KEY_SHOWN], f"unknown key; {hint}")
        return {key: value for key, value in given.items() if value is not None}


class Timeouts(Section):
    connect: Timeout = 2
    first_token: Timeout = 600
    stall: Timeout = 2
    idle: Timeout = 600
    frozen: Timeout = 60
    client: Timeout = 60
    response: Timeout = 3600
    warmup: Timeout = 60


class Shutdown(Section):
    delay: Duration = 0
    drain: Duration = 300


class Limits(Section):
    body: Size = 64 * MIB
    buffered: Size = 512 * MIB
    connections: int = Field(8192, ge=1)


class RecordSettings(Section):
    url: str = Field("tailgate.db", min_length=1)
    retention: Timeout = 7 * _DAY_S
    spool: str = Field("tailgate.db", min_length=1)


class ServerTls(Section):
    cert: FilePath
    key: FilePath


class UpstreamTls(Section):
    ca: FilePath | None = None
    cert: FilePath | None = None
    key: FilePath | None = None

    @model_validator(mode="after")
    def _key_has_cert(self) -> Self:
        if self.key and not self.cert:
            raise _bad_key("cert", "is needed with key")
        return self


class ReplicaSettings(Section):
    url: ReplicaUrl
    name: Name | None = None
    labels: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @property
    def known_as(self) -> str:
        url = urlsplit(self.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        return self.name or host_port(url.hostname or "", port)


class KubernetesDiscovery(Section):
    service: Name
    namespace: Name | None = None
    port: int | str | None = None
    scheme: Scheme = "http"
    api_url: Url | None = None
    token_file: FilePath | None = None
    ca_file: FilePath | None = None


class DnsDiscovery(Section):
    name: Name
    port: int = Field(ge=1, le=65535)
    scheme: Scheme = "http"
    interval: Timeout = 5


class Discovery(Section):
    kubernetes: KubernetesDiscovery | None = None
    dns: DnsDiscovery | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.kubernetes is None) == (self.dns is None):
            raise ValueError("needs exactly one of kubernetes and dns")
        return self


class Dcgm(Section):
    urls: Annotated[tuple[Url, ...], Listed] = ()
    discovery: Discovery | None = None
    interval: Timeout = 5

    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if not self.urls and not self.discovery:
            raise _bad_key("urls", "is empty; list the exporters, or set discovery")
        return self


class Routing(Section):
    policy: Annotated[Literal["prefix", "least_load", "sticky", "round_robin"], Keyword] = "prefix"
    mode: Annotated[Literal["throughput", "latency", "hybrid"], Keyword] = "throughput"
    max_concurrency: int | None = Field(None, ge=1)
    queue_timeout: Timeout = 600
    queue_size: int = Field(1000, ge=0)
    exclude: Annotated[tuple[str, ...], Listed] = ()
    allow_pinning: bool = True


class Fallback(Section):
    pool: Name
    model: str | None = None
    allow_external: bool = False


class PoolSettings(Section):
    name: Name = "default"
    models: Annotated[tuple[str, ...] | None, Listed] = None
    engine: Annotated[Literal["auto", "vllm", "llamacpp", "sglang", "provider"], Keyword] = "auto"
    replicas: Annotated[tuple[ReplicaSettings, ...], Listed] = ()
    discovery: Discovery | None = None
    dcgm: Dcgm | None = None
    observe: bool = False
    routing: Routing = Routing()
    retries: int | None = Field(None, ge=0, le=10)
    inject_usage: Annotated[Literal["auto", "on", "off"], Keyword] = "auto"
    routes: Annotated[tuple[Annotated[str, AfterValidator(_route)], ...], Listed] = ()
    fallback: Fallback | None = None
    api_key_env: VariableName | None = None
    api_key_file: Path | None = None
    api_key_header: Annotated[
        Literal["auto", "authorization", "x-api-key", "api-key", "x-goog-api-key"], Keyword
    ] = "auto"
    tls: UpstreamTls | None = None
    proxy: Annotated[str, AfterValidator(check_proxy)] | None = None
    timeouts: Timeouts = Timeouts()
    warmup: Annotated[WarmupFile | None, PlainValidator(_warmup)] = None

    @property
    def named_models(self) -> list[str]:
        """Those of `models` that are no pattern."""
        return [glob for glob in self.models or () if not set(glob) & set("*?[")]

    @property
    def key_source(self) -> str | Path | None:
        """The variable or the file that holds the pool's own key."""
        return self.api_key_env or self.api_key_file

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.api_key_env and self.api_key_file:
            raise _bad_key("api_key_file", "is set beside api_key_env; keep one of them")
        if not self.replicas and not self.discovery:
            raise _bad_key("replicas", "is empty; list at least one url, or set discovery")
        if name := _repeated(replica.known_as for replica in self.replicas):
            raise _bad_key("replicas", f"two are called {name}; drop one or give each a name")
        return self


class Price(Section):
    """Per million tokens. Token counts are the Record's: input includes cached and written."""

    input: Amount
    cached: Amount | None = None
    cache_write: Amount | None = None
    output: Amount | None = None

    @property
    def read_discount(self) -> float:
        """What a million tokens cost less when they are cached."""
        return 0.0 if self.cached is None else self.input - self.cached

    @property
    def write_premium(self) -> float:
        """What a million tokens cost more when they are written to the cache."""
        return 0.0 if self.cache_write is None else self.cache_write - self.input

    def cost(
        self,
        input_tokens: int | None,
        cached_tokens: int | None,
        cache_write_tokens: int | None,
        output_tokens: int | None,
    ) -> float | None:
        """None if a count that would change the sum is unknown, or output has no price."""
        saving = self.saving(cached_tokens, cache_write_tokens)
        if input_tokens is None or saving is None:
            return None
        if output_tokens != 0 and self.output != 0 and None in (output_tokens, self.output):
            return None
        uncached = input_tokens * self.input + (output_tokens or 0) * (self.output or 0)
        return max(uncached / _PER_TOKENS - saving, 0.0)

    def saving(self, cached_tokens: int | None, cache_write_tokens: int | None) -> float | None:
        """What the cache saved. It is negative when writes cost more than reads saved."""
        if cached_tokens is None and self.read_discount:
            return None
        # An upstream that bills for writes reports them.
        written = (cache_write_tokens or 0) * self.write_premium
        return ((cached_tokens or 0) * self.read_discount - written) / _PER_TOKENS


def price_for(prices: Mapping[str, Price], model: str | None) -> Price | None:
    """The most specific glob wins, whatever the order: tools such as Helm sort keys."""
    if model is None:
        return None
    if model in prices:
        return prices[model]
    glob = _best_glob(tuple(prices), model)
    return None if glob is None else prices[glob]


@lru_cache(_GLOBS_CACHED)
def _best_glob(globs: tuple[str, ...], model: str) -> str | None:
    matching = [glob for glob in globs if fnmatchcase(model, glob)]
    return max(matching, key=_literal_length, default=None)


def _literal_length(glob: str) -> int:
    return len(glob) - glob.count("*") - glob.count("?")


class Slo(Section):
    """Limits in seconds. Without any, only failures miss."""

    ttft: Timeout | None = None
    tpot: Timeout | None = None
    total: Timeout | None = None
    target: Annotated[float, BeforeValidator(parse_target)] = 0.99

    def met_by(self, record: Record) -> bool | None:
        """None for a request that says nothing about the service."""
        if record.source in SYNTHETIC_SOURCES or record.outcome == "client_error":
            return None
        if record.outcome == "rejected":
            return False if (record.status or 0) >= 500 else None
        if record.outcome == "cancelled":
            # One that left before its body had arrived was waiting for nobody.
            waited = record.upload_ms is not None
            return False if waited and self._exceeded_by(record) else None
        return record.outcome == "ok" and not self._exceeded_by(record)

    def _exceeded_by(self, record: Record) -> bool:
        upload_ms = record.upload_ms or 0
        ttft_ms = record.ttft_ms
        if ttft_ms is None and record.stream and record.outcome == "cancelled":
            ttft_ms = record.total_ms  # it would have been at least that
        return (
            _over(self.ttft, ttft_ms, upload_ms)
            or _over(self.tpot, record.tpot_ms, 0)
            or _over(self.total, record.total_ms, upload_ms + (record.client_blocked_ms or 0))
        )


class Slos(Section):
    interactive: Slo | None = None
    batch: Slo | None = None

    def by_class(self) -> dict[str, Slo]:
        return {name: slo for name, slo in self if slo is not None}

    def of(self, request_class: str | None) -> Slo | None:
        return self.batch if request_class == "batch" else self.interactive


def _over(limit_s: float | None, took_ms: float | None, callers_ms: float) -> bool:
    """Whether a time exceeds its limit, without the part that the caller itself caused."""
    return limit_s is not None and took_ms is not None and took_ms - callers_ms > limit_s * 1000


class Settings(Section):
    listen: Listen = Address("127.0.0.1", 8080)
    admin_listen: Listen = Address("127.0.0.1", 9464)
    tls: ServerTls | None = None
    records: RecordSettings = RecordSettings()
    access_log: bool = True
    timeouts: Timeouts = Timeouts()
    shutdown: Shutdown = Shutdown()
    limits: Limits = Limits()
    client_keys_env: VariableName | None = None
    allow_unauthenticated: bool = False
    admin_token_env: VariableName | None = None
    fingerprint_key_env: VariableName | None = None
    pools: tuple[PoolSettings, ...] = ()
    prices: Annotated[dict[str, Price], MayBeEmpty] = Field(default_factory=dict)
    slos: Annotated[Slos, MayBeEmpty] = Slos()
    templates: Annotated[dict[str, TemplateName], MayBeEmpty] = Field(default_factory=dict)

    def price_of(self, model: str | None) -> Price | None:
        return price_for(self.prices, model)

    def template_name(self, template: str) -> str:
        """The name given to a template ID, else the ID."""
        return self.templates.get(template, template)

    def timeouts_of(self, pool: PoolSettings) -> Timeouts:
        return self.timeouts.model_copy(update=pool.timeouts.model_dump(exclude_unset=True))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if name := _repeated(pool.name for pool in self.pools):
            raise _bad_key("pools", f"two are called {name}; give each its own name")
        if self.listen == self.admin_listen and self.listen.port:
            raise _bad_key("admin_listen", "is the same as listen; give it another port")
        guarded = self.listen.is_loopback or self.client_keys_env or self.allow_unauthenticated
        for index, pool in enumerate(self.pools):
            others = [other.name for other in self.pools if other is not pool]
            if pool.fallback and pool.fallback.pool not in others:
                known = ", ".join(others) or "there is none"
                raise _bad_key(f"pools[{index}].fallback.pool", f"must name another pool: {known}")
            if pool.key_source and not guarded:
                raise _bad_key(
                    f"pools[{index}].api_key_{'env' if pool.api_key_env else 'file'}",
                    f"would let anyone who reaches {self.listen} use this key; "
                    "set client_keys_env, or allow_unauthenticated: true",
                )
        return self
