"""The source that a pool's settings name.

GPU use from DCGM exporters, matched to a pool's replicas.

Giving each new or restarted replica its pool's warm-up, within a deadline.

The background work of one pool: discovery, monitors, probes of suspects, and the clock.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from tailgate import config
from tailgate.config import Dcgm, PoolSettings
from tailgate.config.files import FiledRequest
from tailgate.fleet import monitor as ejection
from tailgate.fleet.discovery import Discovery, DnsDiscovery, Endpoint
from tailgate.fleet.kubernetes import KubernetesDiscovery
from tailgate.fleet.monitor import Fetch, Monitor, RankWatch, Tasks, Unreachable, one_token
from tailgate.fleet.pool import Membership, Pool
from tailgate.fleet.replica import Replica, Server
from tailgate.fleet.signals import GpuUsage, parse_gpu_usage


def discovery_source(settings: config.Discovery) -> Discovery:
    if settings.kubernetes is not None:
        return KubernetesDiscovery(**settings.kubernetes.model_dump())
    assert settings.dns is not None
    return DnsDiscovery(**settings.dns.model_dump())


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


# Gives None, or why the request failed.
Send = Callable[[Pool, Replica, FiledRequest], Awaitable[str | None]]


class Warmups:
    def __init__(self, pool: Pool, send: Send, tasks: Tasks) -> None:
        self._pool = pool
        self._send = send
        self._tasks = tasks

    @property
    def under_way(self) -> bool:
        return any(replica.warmup == "running" for replica in self._pool.replicas)

    def start_due(self) -> None:
        pool = self._pool
        for replica in pool.replicas:
            if replica.warmup == "running" and replica.is_leaving:
                self._tasks.cancel(replica)
                replica.warmup = None
            elif replica.warmup != "due":
                continue
            elif pool.settings.warmup is None:
                replica.warmup = None
                pool.refresh(monotonic())
            elif not (replica.server.down or replica.is_leaving or replica.excluded):
                self._tasks.cancel(replica)  # the one from before a restart
                replica.warmup = "running"
                pool.notify("warming", replica.name)
                self._tasks.start(
                    replica, partial(self._run, replica, pool.settings.warmup.requests)
                )

    async def _run(self, replica: Replica, requests: tuple[FiledRequest, ...]) -> None:
        pool, began = self._pool, monotonic()
        wanted = [request for request in requests if self._is_for(replica, request)]
        problem, served = None, 0
        try:
            async with asyncio.timeout(pool.timeouts.warmup):
                for request in wanted:
                    if why := await self._send(pool, replica, request):
                        problem = problem or f"line {request.line}: {why}"
                    else:
                        served += 1
        except TimeoutError:
            problem = "not done within timeouts.warmup"
        except Exception as error:  # or it would start again, and keep the replica out for good
            problem = f"internal error ({type(error).__name__})"
        if replica.warmup != "running":
            return
        replica.warmup = "failed" if problem else "done"
        summary = f"{served} of {len(wanted)} requests in {monotonic() - began:.1f} s"
        if problem:
            pool.notify("warmup_failed", replica.name, f"{problem}; {summary}")
        else:
            pool.notify("warmed", replica.name, summary)
        pool.refresh(monotonic())

    def _is_for(self, replica: Replica, request: FiledRequest) -> bool:
        """Not if only other replicas list its model."""
        model = request.body.get("model")
        listing = [other for other in self._pool.replicas if model in other.server.models]
        return not listing or not replica.server.models or replica in listing


_TICK_S = 0.25
_PROBE_WITHIN_S = (2.0, 10.0)  # `timeouts.frozen`, kept between these


class PoolSupervisor:
    def __init__(
        self,
        pool: Pool,
        fetch: Fetch,
        on_gone: Callable[[Replica], None],
        send_warmup: Send | None = None,
    ) -> None:
        self.pool = pool
        self.trouble: str | None = None  # with discovery
        # Kept while no replica lists any, so that an outage doesn't look like an unknown model.
        self.listed_models: dict[str, dict[str, Any]] = {}
        self.models_ever_listed: set[str] = set()  # an adapter that is unloaded is still ours
        self._fetch = fetch
        self._on_gone = on_gone
        self._members = Membership(pool)
        self._tasks = Tasks()
        self._warmups = Warmups(pool, send_warmup, self._tasks) if send_warmup else None
        self._monitors: dict[Server, Monitor] = {}
        self._probing: set[Replica] = set()
        self._discovery: config.Discovery | None = None
        self._dcgm: config.Dcgm | None = None
        self._discovered: Sequence[Endpoint] = ()
        self._has_published = False
        self._has_discovered = asyncio.Event()  # or failed to
        self._key_source = pool.settings.key_source
        self._is_retired = self._clock_runs = False

    @property
    def knows_replicas(self) -> bool:
        return self._discovery is None or self._has_published

    async def first_look(self) -> None:
        """Until it is known which replicas there are, and what they are."""
        if self._discovery is not None:
            await self._has_discovered.wait()
        for monitor in list(self._monitors.values()):
            await monitor.first_look.wait()

    async def first_warmups(self) -> None:
        if self._warmups is not None:
            self._warmups.start_due()
            while self._warmups.under_way:
                await asyncio.sleep(_TICK_S / 10)

    def apply_settings(self) -> None:
        settings, self._is_retired = self.pool.settings, False
        if not self._clock_runs:
            self._clock_runs = True
            self._tasks.start("clock", self._keep_time)
        if settings.discovery != self._discovery:
            self._discovery, self.trouble = settings.discovery, None
            self._tasks.cancel("discovery")
            # The old replicas serve until the new source has answered, but not with a new key.
            if settings.discovery is None or settings.key_source != self._key_source:
                self._discovered = ()
            if settings.discovery is not None:
                source = discovery_source(settings.discovery)
                self._tasks.start("discovery", partial(source.run, self._publish, self._complain))
        self._key_source = settings.key_source
        if settings.dcgm != self._dcgm:
            self._dcgm = settings.dcgm
            self._watch_gpus()
        self._update_members()

    def retire(self) -> None:
        """The pool is no longer in the settings. Its streams may finish."""
        self._tasks.cancel("discovery")
        self._tasks.cancel("gpus")
        self._discovery = self._dcgm = None
        self._is_retired = True
        self._discovered, self.listed_models = (), {}
        self._members.clear(monotonic())

    async def stop(self) -> None:
        await self._tasks.stop()

    def _publish(self, endpoints: Sequence[Endpoint]) -> None:
        self._discovered, self._has_published = endpoints, True
        self._update_members()
        self._has_discovered.set()

    def _complain(self, trouble: str | None) -> None:
        self.trouble = trouble
        self.pool.notify("discovery_failed" if trouble else "discovery_recovered", None, trouble)
        self._has_discovered.set()

    def _update_members(self) -> None:
        for server in self._members.update(self._discovered, monotonic()):
            if not server.is_provider:
                ranks = RankWatch(server, self._members, self._fetch)
                monitor = Monitor(server, self.pool, ranks, self._fetch, self._list_models)
                self._monitors[server] = monitor
                for watch in (monitor.watch_health, monitor.watch_signals, ranks.run):
                    self._tasks.start(server, watch)
        self._list_models()

    def _list_models(self) -> None:
        servers = self._members.servers.values()
        listed = {name: entry for server in servers for name, entry in server.models.items()}
        self.listed_models = listed or self.listed_models
        self.models_ever_listed.update(listed)

    def _watch_gpus(self) -> None:
        self._tasks.cancel("gpus")
        for replica in self.pool.replicas:
            replica.gpu_usage = None
        if self._dcgm is not None:
            watch = GpuWatch(self.pool, self._dcgm, self._fetch)
            self._tasks.start("gpus", watch.run)
            if self._dcgm.discovery is not None:
                source = discovery_source(self._dcgm.discovery)
                complain = partial(self.pool.notify, "dcgm_discovery", None)
                self._tasks.start("gpus", partial(source.run, watch.set_discovered, complain))

    async def _keep_time(self) -> None:
        pool = self.pool
        while pool.replicas or not self._is_retired:
            await asyncio.sleep(_TICK_S)
            now = monotonic()
            pool.tick(now)
            if self._warmups is not None:
                self._warmups.start_due()
            for replica in self._members.sweep():
                if replica.server.departed and (
                    monitor := self._monitors.pop(replica.server, None)
                ):
                    monitor.first_look.set()
                    self._tasks.cancel(replica.server)
                self._on_gone(replica)
            for replica in pool.replicas:
                ejection.readmit_if_recovered(pool, replica, now)
                if replica not in self._probing and (why := ejection.suspicion(pool, replica, now)):
                    self._probing.add(replica)
                    self._tasks.start(replica.server, partial(self._probe, replica, why))
        self._clock_runs = False

    async def _probe(self, replica: Replica, reason: str) -> None:
        shortest, longest = _PROBE_WITHIN_S
        timeout_s = min(max(ejection.frozen_after_s(self.pool), shortest), longest)
        began_at = monotonic()
        try:
            probe = await one_token(replica.server, replica.rank, self._fetch, timeout_s)
            ejection.conclude(self.pool, replica, reason, probe, began_at, monotonic())
        finally:
            self._probing.discard(replica)
