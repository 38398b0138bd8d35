"""One address that serves models: a pod or a provider. It holds one replica, or one per rank."""

from collections import Counter
from typing import Any

from tailgate.config import PoolSettings
from tailgate.fleet.discovery.endpoint import Endpoint
from tailgate.fleet.origin import Origin

ENGINES = ("vllm", "llamacpp", "sglang")


def is_provider(pool: PoolSettings, origin: Origin) -> bool:
    return pool.engine == "provider" or (pool.engine == "auto" and origin.provider is not None)


def is_external_pool(pool: PoolSettings) -> bool:
    return pool.engine == "provider" or any(
        _is_external(pool, Origin.parse(replica.url)) for replica in pool.replicas
    )


def _is_external(pool: PoolSettings, origin: Origin) -> bool:
    """By the settings alone: a provider may well run vLLM, and say so."""
    public = origin.scheme == "https" and not (pool.tls and pool.tls.ca)
    return is_provider(pool, origin) or (pool.engine == "auto" and public)


class Server:
    def __init__(self, pool: PoolSettings, endpoint: Endpoint, discovered: bool = False) -> None:
        self.pool = pool
        self.endpoint = endpoint
        self.discovered = discovered
        self.name = endpoint.name
        self.origin = Origin.parse(endpoint.url)
        self.is_external = pool.engine == "provider" or (
            not discovered and _is_external(pool, self.origin)
        )
        self.engine: str | None = None if pool.engine == "auto" else pool.engine  # until detected
        if is_provider(pool, self.origin):
            self.engine = "provider"
        self.models: dict[str, dict[str, Any]] = {}  # its /v1/models, by ID
        self.lists_promptly = False  # `models` is read every second
        self.ignores_model_names = False  # it has served a model that it doesn't have
        self.unlisted_model: str | None = None  # one that it has just served, and should now list
        self.last_model: str | None = None  # of a request that it served
        self.version: str | None = None
        self.stated_slots: int | None = None
        self.down: str | None = None  # why its /health fails, or "starting"
        self.tls_error: str | None = None  # while its handshakes fail
        self.departed = False
        self.takes_usage_option: bool | None = None
        self.answers: Counter[str] = Counter()  # by dialect
        self._reports_cached: set[str] = set()  # by dialect

    @property
    def is_provider(self) -> bool:
        return self.engine == "provider"

    @property
    def is_ours(self) -> bool:
        """An engine, by the settings' word or its own, that the settings don't place outside.

        Whatever must stay inside goes only to such a server. One of unknown kind is not ours.
        """
        return self.engine in ENGINES and not self.is_external

    @property
    def why_unreachable(self) -> str:
        return "tls_failed" if self.tls_error else "unreachable"

    @property
    def is_opaque(self) -> bool:
        """Outside, and no engine that we know: its health is not ours to judge."""
        return self.is_external and self.engine not in ENGINES

    @property
    def wants_usage_injected(self) -> bool:
        return self.pool.inject_usage != "off" and self.takes_usage_option is not False

    @property
    def may_load_adapters(self) -> bool:
        """With a LoRA resolver vLLM loads an adapter when asked, and without one it says 404.

        Other engines answer with their base model, whatever the name.
        """
        return self.engine == "vllm" and not self.ignores_model_names

    def caches_like_a_provider(self, dialect: str) -> bool:
        """An unknown server that speaks Anthropic's API is most likely a proxy for it."""
        return self.is_opaque or (self.engine is None and dialect == "anthropic")

    def cached_count(self, dialect: str, input_tokens: int | None, given: int | None) -> int | None:
        """Of each whole answer. Older vLLM omits a zero: after one count, an absent one is 0."""
        self.answers[dialect] += 1
        if given is not None:
            self._reports_cached.add(dialect)
            return given
        return 0 if input_tokens is not None and dialect in self._reports_cached else None

    def forget_habits(self) -> None:
        """After a restart, which may have changed its flags."""
        self.takes_usage_option = None
        self.ignores_model_names = False
        self.answers.clear()
        self._reports_cached.clear()
