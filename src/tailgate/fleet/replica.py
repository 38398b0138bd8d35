"""One copy of a model."""

from tailgate.config import PoolSettings
from tailgate.fleet.origin import Origin

ENGINES = ("vllm", "llamacpp", "sglang")


class Replica:
    def __init__(self, pool: PoolSettings, name: str, url: str, labels: dict[str, str]) -> None:
        self.pool = pool
        self.name = name
        self.origin = Origin.parse(url)
        self.labels = labels
        self.engine: str | None = None  # None until detected
        if pool.engine != "auto":
            self.engine = pool.engine
        elif self.origin.provider:
            self.engine = "provider"
        self.models: frozenset[str] = frozenset()
        self.inflight = 0
        self.last_dispatch_at = 0.0
        self.last_token_at = 0.0
        self.avoid_until = 0.0
        self.takes_usage_option: bool | None = None
        self.reports_cached: set[str] = set()  # dialects in which it has given a cached count

    @property
    def is_provider(self) -> bool:
        return self.engine == "provider"

    @property
    def is_external(self) -> bool:
        """A provider, or something behind TLS that hasn't shown itself to be an engine."""
        return self.is_provider or (self.engine is None and self.origin.scheme == "https")

    @property
    def wants_usage_injected(self) -> bool:
        if self.takes_usage_option is False or self.pool.inject_usage == "off":
            return False
        return self.pool.inject_usage == "on" or self.engine in ENGINES

    def cached_count(self, dialect: str, input_tokens: int | None, given: int | None) -> int | None:
        """Older vLLM omits a zero: once a replica has reported a count, an absent one is 0."""
        if given is not None:
            self.reports_cached.add(dialect)
            return given
        return 0 if input_tokens is not None and dialect in self.reports_cached else None
