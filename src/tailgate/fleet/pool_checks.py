"""Rules for pools that depend on knowing a provider's URL when one sees it."""

from tailgate.config import ConfigError, Settings
from tailgate.fleet.origin import Origin
from tailgate.fleet.server import is_external_pool, is_provider


def check_pools(settings: Settings) -> None:
    external = {pool.name for pool in settings.pools if is_external_pool(pool)}
    fallbacks = {pool.fallback.pool for pool in settings.pools if pool.fallback}
    for index, pool in enumerate(settings.pools):
        if pool.fallback and pool.fallback.pool in external and not pool.fallback.allow_external:
            raise ConfigError(
                f"pools[{index}].fallback.allow_external: {pool.fallback.pool} counts as a "
                "provider; set this to true if prompts may leave your network, or set that "
                "pool's `engine` if it is your own"
            )
        unreachable = len(settings.pools) > 1 and pool.models is None and pool.name not in fallbacks
        never_asked = pool.engine == "provider" or any(
            is_provider(pool, Origin.parse(replica.url)) for replica in pool.replicas
        )
        if unreachable and never_asked:
            raise ConfigError(
                f"pools[{index}].models: a provider is never asked for its models; list them"
            )
