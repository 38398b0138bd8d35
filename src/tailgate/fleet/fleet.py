"""All pools: which one serves a model, and changes to their settings."""

import asyncio
import contextlib
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from tailgate.config import Settings
from tailgate.fleet.keeper import Keeper
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import Fetch
from tailgate.fleet.replica import Replica
from tailgate.fleet.server import is_external_pool
from tailgate.fleet.warmup import Send
from tailgate.prefix import Lru

_FIRST_LOOK_S = 3.0
_REMEMBERED_RESPONSES = 100_000

# kind, pool, replica, reason
Report = Callable[[str, str | None, str | None, str | None], None]


class ModelsUnknown(Exception):
    """Of the pool that it names."""


class Fleet:
    def __init__(
        self, fetch: Fetch, key: bytes, report: Report, on_gone: Callable[[Replica], None]
    ) -> None:
        self._fetch = fetch
        self._key = key
        self._report = report
        self._on_gone = on_gone
        self.send_warmup: Send | None = None  # set before `start` by whoever can make a Record
        self.keepers: dict[str, Keeper] = {}
        self._was_ready = False
        self._retired: dict[str, Keeper] = {}
        self._makers: Lru[tuple[str, str, str]] = Lru(_REMEMBERED_RESPONSES)

    @property
    def pools(self) -> list[Pool]:
        return [keeper.pool for keeper in self.keepers.values()]

    async def start(self, settings: Settings) -> None:
        self.configure(settings)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_S):
                for keeper in list(self.keepers.values()):
                    await keeper.first_look()
                for keeper in list(self.keepers.values()):
                    await keeper.first_warmups()

    def configure(self, settings: Settings) -> None:
        """A pool keeps what it knows of the replicas that it keeps."""
        before, self.keepers = self.keepers, {}
        for wanted in settings.pools:
            timeouts = settings.timeouts_of(wanted)
            if keeper := before.pop(wanted.name, None) or self._retired.pop(wanted.name, None):
                keeper.pool.configure(wanted, timeouts)
            else:
                pool = Pool(wanted, timeouts, self._key, partial(self._notify, wanted.name))
                keeper = Keeper(pool, self._fetch, self._on_gone, self.send_warmup)
            keeper.apply_settings()
            self.keepers[wanted.name] = keeper
        for keeper in before.values():
            keeper.retire()
        self._retired = {n: k for n, k in self._retired.items() if k.pool.replicas} | before

    async def stop(self) -> None:
        for keeper in (*self.keepers.values(), *self._retired.values()):
            await keeper.stop()

    def pool_named(self, name: str) -> Pool | None:
        return self.keepers[name].pool if name in self.keepers else None

    def pool_for(self, model: str) -> Pool | None:
        """The first that serves it, or else the one whose models aren't known."""
        unlisted: list[Pool] = []
        for keeper in self.keepers.values():
            settings = keeper.pool.settings
            if self._serves(keeper, model):
                if unlisted and is_external_pool(settings):  # it may be meant to stay inside
                    raise ModelsUnknown(unlisted[0].name)
                return keeper.pool
            if settings.models is None and not (keeper.listed_models or is_external_pool(settings)):
                unlisted.append(keeper.pool)
        if len(unlisted) > 1:
            raise ModelsUnknown(unlisted[0].name)
        return unlisted[0] if unlisted else None

    def _serves(self, keeper: Keeper, model: str) -> bool:
        if (globs := keeper.pool.settings.models) is not None:
            return any(fnmatchcase(model, glob) for glob in globs)
        return model in keeper.listed_models or len(self.keepers) == 1

    def models(self) -> dict[str, dict[str, Any]]:
        """Every model that a client can ask for by name, with its replica's own description."""
        found: dict[str, dict[str, Any]] = {}
        for keeper in self.keepers.values():
            pool = keeper.pool
            for name in (*keeper.listed_models, *pool.settings.named_models):
                if name not in found and self._serves(keeper, name):
                    plain = {"id": name, "object": "model", "created": 0, "owned_by": pool.name}
                    found[name] = plain | keeper.listed_models.get(name, {})
        return found

    def is_ready(self) -> bool:
        """Once every discovery source has answered. A later outage or reload doesn't undo it."""
        self._was_ready |= all(keeper.knows_replicas for keeper in self.keepers.values())
        return self._was_ready

    def remember_response(self, response_id: str, replica: Replica) -> None:
        server = replica.server
        self._makers.put(hash(response_id), (server.pool.name, server.name, replica.name))

    def maker_of(self, response_id: str) -> tuple[Pool, Replica] | None:
        """Its server keeps a Response, also when that server's ranks are split or joined."""
        pool_name, server, name = self._makers.get(hash(response_id)) or ("", "", "")
        if (pool := self.pool_named(pool_name)) is None:
            return None
        ranks = [r for r in pool.replicas if r.server.name == server and not r.is_leaving]
        return (pool, next((r for r in ranks if r.name == name), ranks[0])) if ranks else None

    def _notify(
        self, pool: str, kind: str, replica: str | None = None, reason: str | None = None
    ) -> None:
        self._report(kind, pool, replica, reason)
