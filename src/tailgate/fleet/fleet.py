"""All the pools: which one serves a model, and what happens when their settings change.

A prompt that is meant for one of our own models never goes to a provider by accident. Until it is
known whose model a request names, the request is refused.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any

from cachetools import LRUCache

from tailgate.config import ConfigError, Settings
from tailgate.fleet.monitor import Fetch
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import ENGINES, Replica, is_external_pool, is_provider
from tailgate.fleet.supervisor import PoolSupervisor, Send
from tailgate.net.transport import Origin

_FROM_SIZE = re.compile(r"[-_:]\d+(\.\d+)?b\b.*")
_SEPARATORS = ("", "-", "_", ":", ".", "@")
_NAMES_CACHED = 65_536

_FIRST_LOOK_S = 3.0
_REMEMBERED_RESPONSES = 100_000

# Takes a fleet event's kind, pool, replica and reason.
Report = Callable[[str, str | None, str | None, str | None], None]


class ModelsUnknown(Exception):
    """The request may be meant for the named pool, whose models aren't known yet."""


class Fleet:
    def __init__(
        self, fetch: Fetch, key: bytes, report: Report, on_gone: Callable[[Replica], None]
    ) -> None:
        self._fetch = fetch
        self._key = key
        self._report = report
        self._on_gone = on_gone
        self.send_warmup: Send | None = None  # set before `start` by whoever can make a Record
        self.supervisors: dict[str, PoolSupervisor] = {}
        self._was_ready = False
        self._retired: dict[str, PoolSupervisor] = {}
        # The pool, server and replica that made each stored Response, by the hash of its ID.
        self._makers: LRUCache[int, tuple[str, str, str]] = LRUCache(_REMEMBERED_RESPONSES)

    @property
    def pools(self) -> list[Pool]:
        return [supervisor.pool for supervisor in self.supervisors.values()]

    async def start(self, settings: Settings) -> None:
        self.configure(settings)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_S):
                for supervisor in list(self.supervisors.values()):
                    await supervisor.first_look()
                for supervisor in list(self.supervisors.values()):
                    await supervisor.first_warmups()

    def configure(self, settings: Settings) -> None:
        """Apply new settings. A replica that stays keeps what is known of it."""
        before, self.supervisors = self.supervisors, {}
        for wanted in settings.pools:
            timeouts = settings.timeouts_of(wanted)
            if supervisor := before.pop(wanted.name, None) or self._retired.pop(wanted.name, None):
                supervisor.pool.configure(wanted, timeouts)
            else:
                pool = Pool(wanted, timeouts, self._key, partial(self._notify, wanted.name))
                supervisor = PoolSupervisor(pool, self._fetch, self._on_gone, self.send_warmup)
            supervisor.apply_settings()
            self.supervisors[wanted.name] = supervisor
        for supervisor in before.values():
            supervisor.retire()
        self._retired = {n: s for n, s in self._retired.items() if s.pool.replicas} | before

    async def stop(self) -> None:
        for supervisor in (*self.supervisors.values(), *self._retired.values()):
            await supervisor.stop()

    def pool_named(self, name: str) -> Pool | None:
        return self.supervisors[name].pool if name in self.supervisors else None

    def pool_for(self, model: str) -> Pool | None:
        """The first pool that serves the model, or else our one pool that has listed no models."""
        unlisted: list[Pool] = []
        for supervisor in self.supervisors.values():
            if self._serves(supervisor, model) and not self._must_stay_inside(model, supervisor):
                if unlisted and is_external_pool(supervisor.pool.settings):
                    raise ModelsUnknown(unlisted[0].name)
                return supervisor.pool
            if _is_unlisted(supervisor):
                unlisted.append(supervisor.pool)
        if len(unlisted) > 1 or any(map(_has_unknown_server, unlisted)):
            raise ModelsUnknown(unlisted[0].name)
        return unlisted[0] if unlisted else None

    def _must_stay_inside(self, model: str, taker: PoolSupervisor) -> bool:
        """The wildcard of a pool that isn't ours never takes a name that is meant for our own."""
        settings = taker.pool.settings
        if len(self.supervisors) == 1 or settings.models is None or model in settings.named_models:
            return False
        is_outside = is_external_pool(settings)
        if not is_outside and (model in taker.listed_models or is_ours(taker.pool)):
            return False
        patterns = [glob for glob in settings.models if fnmatchcase(model, glob)]
        for other in self.supervisors.values():
            if other is taker or not _may_be_ours(other.pool, beside=taker.pool):
                continue
            if is_outside and _is_unlisted(other):  # any name may be its own
                raise ModelsUnknown(other.pool.name)
            own = (*other.models_ever_listed, *(other.pool.settings.models or ()))
            if all(is_meant_for(own, model, pattern) for pattern in patterns):
                return True
        return False

    def _serves(self, supervisor: PoolSupervisor, model: str) -> bool:
        if (globs := supervisor.pool.settings.models) is not None:
            return any(fnmatchcase(model, glob) for glob in globs)
        return model in supervisor.listed_models or len(self.supervisors) == 1

    def models(self) -> dict[str, dict[str, Any]]:
        """Every model that a client can ask for by name, with its replica's own description."""
        found: dict[str, dict[str, Any]] = {}
        for supervisor in self.supervisors.values():
            pool = supervisor.pool
            for name in (*supervisor.listed_models, *pool.settings.named_models):
                if name not in found and self._serves(supervisor, name):
                    plain = {"id": name, "object": "model", "created": 0, "owned_by": pool.name}
                    found[name] = plain | supervisor.listed_models.get(name, {})
        return found

    def is_ready(self) -> bool:
        """True once every discovery source has answered, whatever happens later."""
        self._was_ready |= all(
            supervisor.knows_replicas for supervisor in self.supervisors.values()
        )
        return self._was_ready

    def remember_response(self, response_id: str, replica: Replica) -> None:
        server = replica.server
        self._makers[hash(response_id)] = (server.pool.name, server.name, replica.name)

    def maker_of(self, response_id: str) -> tuple[Pool, Replica] | None:
        """Where a Response is stored, even if its server's ranks were split or joined since."""
        pool_name, server, name = self._makers.get(hash(response_id)) or ("", "", "")
        if (pool := self.pool_named(pool_name)) is None:
            return None
        ranks = [r for r in pool.replicas if r.server.name == server and not r.is_leaving]
        return (pool, next((r for r in ranks if r.name == name), ranks[0])) if ranks else None

    def _notify(
        self, pool: str, kind: str, replica: str | None = None, reason: str | None = None
    ) -> None:
        self._report(kind, pool, replica, reason)


def check_pools(settings: Settings) -> None:
    """Refuse settings that would send prompts outside unasked, or leave a provider unreachable."""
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


def is_ours(pool: Pool) -> bool:
    """Whether every replica that the pool could pick now is an engine of our own."""
    if pool.serving:
        return all(replica.server.is_ours for replica in pool.serving)
    return not is_external_pool(pool.settings)


def _may_be_ours(pool: Pool, beside: Pool) -> bool:
    """An engine at an https:// URL counts as outside, but may be ours when `beside` has none."""
    return not is_external_pool(pool.settings) or (_has_engine(pool) and not _has_engine(beside))


def _has_engine(pool: Pool) -> bool:
    return any(replica.server.engine in ENGINES for replica in pool.replicas)


def _has_unknown_server(pool: Pool) -> bool:
    """Whether a server answers there that hasn't shown itself to be ours."""
    return any(not (replica.server.down or replica.server.is_ours) for replica in pool.serving)


def _is_unlisted(supervisor: PoolSupervisor) -> bool:
    settings = supervisor.pool.settings
    return settings.models is None and not (supervisor.listed_models or is_external_pool(settings))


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
