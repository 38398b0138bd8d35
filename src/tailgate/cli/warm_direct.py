"""Reaching the replicas in the settings without a gateway, with their pools' keys and TLS."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tailgate.config import PoolSettings
from tailgate.fleet.discovery import DiscoveryError, Endpoint
from tailgate.fleet.discovery.source import discovery_source
from tailgate.fleet.probe import Fetch, Unreachable, identify, pinning_works
from tailgate.fleet.server import ENGINES, Server
from tailgate.fleet.signals import Signals, parse_signals
from tailgate.load.warm import Target, WarmError
from tailgate.load.warm_evidence import COUNTER_LAG_S, Counters

_PROBE_WITHIN_S = 10.0


@dataclass(frozen=True)
class _Direct:
    fetch: Fetch
    server: Server
    timeout_s: float
    rank: str | None = None

    async def post(self, route: str, body: bytes) -> tuple[int, bytes]:
        try:
            reply = await self.fetch(self.server, route, self.timeout_s, body, self.rank)
        except Unreachable as error:
            raise WarmError(str(error)) from None
        return reply.status, reply.body

    async def counters(self) -> Counters | None:
        await asyncio.sleep(COUNTER_LAG_S)
        ranks = await self.signals()
        signals = ranks.get(self.rank or next(iter(ranks), ""))
        if signals is None or signals.prefix_hits is None or signals.prefix_queries is None:
            return None
        return Counters(signals.prefix_hits, signals.prefix_queries)

    async def signals(self) -> dict[str, Signals]:
        """By rank."""
        if self.server.engine in ENGINES:
            with contextlib.suppress(Unreachable):
                page = await self.fetch(self.server, "/metrics", _PROBE_WITHIN_S)
                return dict(parse_signals(page.body).ranks)
        return {}


async def direct_targets(
    pools: Sequence[PoolSettings], takes_any_model: bool, fetch: Fetch, timeout_s: float
) -> list[Target]:
    servers = [server for pool in pools for server in await _servers_of(pool)]
    links = await asyncio.gather(*(_links(_Direct(fetch, server, timeout_s)) for server in servers))
    targets = []
    for server, its_links in zip(servers, links, strict=True):
        pool = server.pool
        listed = [model for other in servers if other.pool is pool for model in other.models]
        served = () if takes_any_model else pool.models or listed
        models = list(server.models) or pool.named_models
        for link in its_links:
            name = server.name if link.rank is None else f"{server.name}/{link.rank}"
            targets.append(Target(pool.name, name, link, served, models, server.is_external))
    return targets


async def _servers_of(pool: PoolSettings) -> list[Server]:
    servers = [Server(pool, Endpoint(r.known_as, r.url)) for r in pool.replicas]
    try:
        found = await discovery_source(pool.discovery).list_once() if pool.discovery else []
    except DiscoveryError as error:
        raise WarmError(f"discovery of pool {pool.name} failed: {error}") from None
    return servers + [Server(pool, e, discovered=True) for e in found if not e.terminating]


async def _links(whole: _Direct) -> list[_Direct]:
    """One for each data-parallel rank, since each has its own cache."""
    if not whole.server.is_provider:
        with contextlib.suppress(Unreachable):  # the first request will say so
            await identify(whole.server, whole.fetch, _PROBE_WITHIN_S)
            ranks = sorted(await whole.signals())
            if ranks[1:] and await pinning_works(whole.server, ranks, whole.fetch, whole.timeout_s):
                return [replace(whole, rank=rank) for rank in ranks]
    return [whole]
