"""All pools: which one serves a model, and changes to their settings."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from tailgate.config import ConfigError, PoolSettings, Settings
from tailgate.fleet.keeper import Keeper
from tailgate.fleet.origin import Origin
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import Fetch
from tailgate.fleet.replica import Replica

_FIRST_LOOK_S = 3.0
_REMEMBERED_RESPONSES = 100_000

# kind, pool, replica, reason
Report = Callable[[str, str | None, str | None, str | None], None]


def check_pools(settings: Settings) -> None:
    """The rules that depend on knowing a provider's URL when one sees it."""
    providers = {pool.name for pool in settings.pools if _is_provider(pool)}
    fallbacks = {pool.fallback.pool for pool in settings.pools if pool.fallback}
    for index, pool in enumerate(settings.pools):
        if pool.fallback and pool.fallback.pool in providers and not pool.fallback.allow_external:
            raise ConfigError(
                f"pools[{index}].fallback.allow_external: {pool.fallback.pool} is a provider; "
                "set this to true if prompts may leave your network"
            )
        unreachable = len(settings.pools) > 1 and pool.models is None and pool.name not in fallbacks
        if pool.name in providers and unreachable:
            raise ConfigError(
                f"pools[{index}].models: a provider is never asked for its models; list them"
            )


def _is_provider(pool: PoolSettings) -> bool:
    known_host = any(Origin.parse(replica.url).provider for replica in pool.replicas)
    return pool.engine == "provider" or (pool.engine == "auto" and known_host)


class Fleet:
    def __init__(
        self, fetch: Fetch, key: bytes, report: Report, on_gone: Callable[[Replica], None]
    ) -> None:
        self._fetch = fetch
        self._key = key
        self._report = report
        self._on_gone = on_gone
        self.keepers: dict[str, Keeper] = {}
        self._retired: dict[str, Keeper] = {}
        self._makers: OrderedDict[int, tuple[str, str]] = OrderedDict()

    @property
    def pools(self) -> list[Pool]:
        return [keeper.pool for keeper in self.keepers.values()]

    async def start(self, settings: Settings) -> None:
        self.configure(settings)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_S):
                for keeper in list(self.keepers.values()):
                    await keeper.first_look()

    def configure(self, settings: Settings) -> None:
        """A pool keeps what it knows of the replicas that it keeps."""
        before, self.keepers = self.keepers, {}
        for wanted in settings.pools:
            timeouts = settings.timeouts_of(wanted)
            if keeper := before.pop(wanted.name, None) or self._retired.pop(wanted.name, None):
                keeper.pool.configure(wanted, timeouts)
                keeper.apply_settings()
            else:
                pool = Pool(wanted, timeouts, self._key, partial(self._notify, wanted.name))
                keeper = Keeper(pool, self._fetch, self._on_gone)
                keeper.start()
            self.keepers[wanted.name] = keeper
        for keeper in before.values():
            keeper.retire()
        self._retired |= before

    async def stop(self) -> None:
        for keeper in (*self.keepers.values(), *self._retired.values()):
            await keeper.stop()

    def pool_named(self, name: str) -> Pool | None:
        return self.keepers[name].pool if name in self.keepers else None

    def pool_for(self, model: str) -> Pool | None:
        """The first that serves it."""
        for keeper in self.keepers.values():
            if (globs := keeper.pool.settings.models) is not None:
                if any(fnmatchcase(model, glob) for glob in globs):
                    return keeper.pool
            elif model in keeper.listed_models or len(self.keepers) == 1:
                return keeper.pool
        return None

    def models(self) -> dict[str, dict[str, Any]]:
        """Every model that a client can ask for by name, with its replica's own description."""
        found: dict[str, dict[str, Any]] = {}
        for keeper in self.keepers.values():
            pool = keeper.pool
            named = [glob for glob in pool.settings.models or () if not set(glob) & set("*?[")]
            for name in (*keeper.listed_models, *named):
                if self.pool_for(name) is pool:
                    plain = {"id": name, "object": "model", "created": 0, "owned_by": pool.name}
                    found[name] = plain | keeper.listed_models.get(name, {})
        return found

    def pools_yet_to_list(self) -> list[str]:
        """Those whose models can't be known, as none of their replicas has answered yet."""
        return [
            name
            for name, keeper in self.keepers.items()
            if keeper.pool.settings.models is None
            and not keeper.listed_models
            and all(replica.server.down for replica in keeper.pool.replicas)
        ]

    def remember_response(self, response_id: str, replica: Replica) -> None:
        self._makers[hash(response_id)] = (replica.server.pool.name, replica.name)
        if len(self._makers) > _REMEMBERED_RESPONSES:
            self._makers.popitem(last=False)

    def maker_of(self, response_id: str) -> tuple[Pool, Replica] | None:
        pool_name, name = self._makers.get(hash(response_id), ("", ""))
        pool = self.pool_named(pool_name)
        for replica in pool.replicas if pool else ():
            if pool and replica.name == name and not replica.is_leaving:
                return pool, replica
        return None

    def _notify(
        self, pool: str, kind: str, replica: str | None = None, reason: str | None = None
    ) -> None:
        self._report(kind, pool, replica, reason)
