"""Telling that a name is meant for one of our own models, though no pool of ours serves it.

All pools: which one serves a model, and changes to their settings.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any

from tailgate.config import Settings
from tailgate.fleet.monitor import Fetch
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import ENGINES, Replica, is_external_pool
from tailgate.fleet.supervisor import PoolSupervisor, Send
from tailgate.prefix import Lru

_FROM_SIZE = re.compile(r"[-_:]\d+(\.\d+)?b\b.*")
_SEPARATORS = ("", "-", "_", ":", ".", "@")
_NAMES_CACHED = 65_536


def is_meant_for(own: Iterable[str], model: str, pattern: str) -> bool:
    """Whether a model that a provider's `pattern` matches is one of the `own` names or globs.

    Letter case and a publisher's prefix don't count. Where the pattern is so wide that it covers
    one of ours, that model's family is ours too: other sizes, and adapters named after it.
    """
    asked = _plain(model)
    for given in own:
        name, family = _name_and_family(given)
        in_family = asked.startswith(family) and asked[len(family) :][:1] in _SEPARATORS
        is_related = in_family or ("*" in name and fnmatchcase(asked, name))
        if asked == name or (is_related and fnmatchcase(name, _plain(pattern))):
            return True
    return False


def _plain(name: str) -> str:
    return name.strip().casefold().rpartition("/")[2]


@lru_cache(_NAMES_CACHED)
def _name_and_family(given: str) -> tuple[str, str]:
    name = _plain(given)
    return name, _FROM_SIZE.sub("", name)


_FIRST_LOOK_S = 3.0
_REMEMBERED_RESPONSES = 100_000

# kind, pool, replica, reason
Report = Callable[[str, str | None, str | None, str | None], None]


class ModelsUnknown(Exception):
    """Of the pool that it names."""


def is_ours(pool: Pool) -> bool:
    """Every replica that it could pick now is an engine of our own."""
    if pool.serving:
        return all(replica.server.is_ours for replica in pool.serving)
    return not is_external_pool(pool.settings)


def _may_be_ours(pool: Pool, beside: Pool) -> bool:
    """An engine counts as outside for its https:// URL, yet is likelier ours than a provider is."""
    return not is_external_pool(pool.settings) or (_has_engine(pool) and not _has_engine(beside))


def _has_engine(pool: Pool) -> bool:
    return any(replica.server.engine in ENGINES for replica in pool.replicas)


def _has_stranger(pool: Pool) -> bool:
    """A server that answers, and hasn't shown itself to be ours."""
    return any(not (replica.server.down or replica.server.is_ours) for replica in pool.serving)


def _is_unlisted(keeper: PoolSupervisor) -> bool:
    settings = keeper.pool.settings
    return settings.models is None and not (keeper.listed_models or is_external_pool(settings))


class Fleet:
    def __init__(
        self, fetch: Fetch, key: bytes, report: Report, on_gone: Callable[[Replica], None]
    ) -> None:
        self._fetch = fetch
        self._key = key
        self._report = report
        self._on_gone = on_gone
        self.send_warmup: Send | None = None  # set before `start` by whoever can make a Record
        self.keepers: dict[str, PoolSupervisor] = {}
        self._was_ready = False
        self._retired: dict[str, PoolSupervisor] = {}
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
                keeper = PoolSupervisor(pool, self._fetch, self._on_gone, self.send_warmup)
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
        """The first that serves it, or else the one of ours whose models aren't known."""
        unlisted: list[Pool] = []
        for keeper in self.keepers.values():
            if self._serves(keeper, model) and not self._must_stay_inside(model, keeper):
                if unlisted and is_external_pool(keeper.pool.settings):
                    raise ModelsUnknown(unlisted[0].name)
                return keeper.pool
            if _is_unlisted(keeper):
                unlisted.append(keeper.pool)
        if len(unlisted) > 1 or any(map(_has_stranger, unlisted)):
            raise ModelsUnknown(unlisted[0].name)
        return unlisted[0] if unlisted else None

    def _must_stay_inside(self, model: str, taker: PoolSupervisor) -> bool:
        """The wildcard of a pool that isn't ours never takes a name that is meant for our own."""
        settings = taker.pool.settings
        if len(self.keepers) == 1 or settings.models is None or model in settings.named_models:
            return False
        is_outside = is_external_pool(settings)
        if not is_outside and (model in taker.listed_models or is_ours(taker.pool)):
            return False
        patterns = [glob for glob in settings.models if fnmatchcase(model, glob)]
        for other in self.keepers.values():
            if other is taker or not _may_be_ours(other.pool, beside=taker.pool):
                continue
            if is_outside and _is_unlisted(other):  # any name may be its own
                raise ModelsUnknown(other.pool.name)
            own = (*other.models_ever_listed, *(other.pool.settings.models or ()))
            if all(is_meant_for(own, model, pattern) for pattern in patterns):
                return True
        return False

    def _serves(self, keeper: PoolSupervisor, model: str) -> bool:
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
