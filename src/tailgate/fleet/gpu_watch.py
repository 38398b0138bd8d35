"""GPU use from DCGM exporters, matched to a pool's replicas."""

import asyncio
import contextlib
from collections.abc import Sequence

from tailgate.config import Dcgm, PoolSettings
from tailgate.fleet.discovery.endpoint import Endpoint
from tailgate.fleet.gpu import GpuUsage, parse_gpu_usage
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import Fetch, Unreachable
from tailgate.fleet.replica import Replica
from tailgate.fleet.server import Server

_ANSWER_WITHIN_S = 5.0


class GpuWatch:
    def __init__(self, pool: Pool, settings: Dcgm, fetch: Fetch) -> None:
        self._pool = pool
        self._settings = settings
        self._fetch = fetch
        # Exporters are no part of the pool, and must not be sent its key.
        self._outside = PoolSettings.model_construct(name="")
        self._listed = [
            Server(self._outside, Endpoint(url, url.removesuffix("/metrics")))
            for url in settings.urls
        ]
        self._discovered: list[Server] = []

    def set_discovered(self, endpoints: Sequence[Endpoint]) -> None:
        self._discovered = [Server(self._outside, e, discovered=True) for e in endpoints]

    async def run(self) -> None:
        while True:
            nodes = {replica.labels.get("node") for replica in self._pool.replicas}
            nearby = (
                s for s in self._discovered if s.endpoint.labels.get("node") in {*nodes, None}
            )
            pages = await asyncio.gather(*map(self._read, (*self._listed, *nearby)))
            for replica in self._pool.replicas:
                found = (self._usage_of(replica, *page) for page in pages if page)
                replica.gpu_usage = next((usage for usage in found if usage is not None), None)
            await asyncio.sleep(self._settings.interval)

    async def _read(self, exporter: Server) -> tuple[Server, GpuUsage] | None:
        with contextlib.suppress(Unreachable):
            reply = await self._fetch(exporter, "/metrics", _ANSWER_WITHIN_S)
            return exporter, parse_gpu_usage(reply.body)
        return None

    def _usage_of(self, replica: Replica, exporter: Server, usage: GpuUsage) -> float | None:
        server, discovery = replica.server, self._pool.settings.discovery
        namespace = discovery.kubernetes.namespace if discovery and discovery.kubernetes else None
        for (its_namespace, pod), share in usage.pods.items():
            if pod == server.name and namespace in (None, its_namespace):
                return share
        if usage.pods and server.discovered:  # the node's mean would be that of other pods' GPUs
            return None
        for host in (replica.labels.get("node"), server.origin.host):
            if host in usage.hosts:
                return usage.hosts[host]
        if exporter.origin.host == server.origin.host and len(usage.hosts) == 1 and not usage.pods:
            return next(iter(usage.hosts.values()))
        return None
