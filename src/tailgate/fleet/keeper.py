"""The background work of one pool: discovery, monitors, probes of suspects, and the clock."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from tailgate import config
from tailgate.fleet import ejection
from tailgate.fleet.discovery import Endpoint
from tailgate.fleet.discovery.source import discovery_source
from tailgate.fleet.gpu_watch import GpuWatch
from tailgate.fleet.membership import Membership
from tailgate.fleet.monitor import Monitor
from tailgate.fleet.pool import Pool
from tailgate.fleet.probe import Fetch, one_token
from tailgate.fleet.ranks import RankWatch
from tailgate.fleet.replica import Replica
from tailgate.fleet.server import Server
from tailgate.fleet.tasks import Tasks
from tailgate.fleet.warmup import Send, Warmups

_TICK_S = 0.25
_PROBE_WITHIN_S = (2.0, 10.0)  # `timeouts.frozen`, kept between these


class Keeper:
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
