"""The background work of one pool, and what it does about a replica that is new or suspect.

`PoolSupervisor` follows discovery, gives each server a monitor, and keeps the pool's clock. On
each tick it starts the warm-ups that are due and probes the suspected replicas for one token.
`conclude` decides from such a probe whether to eject a replica.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from tailgate import config
from tailgate.config.files import FiledRequest
from tailgate.fleet.discovery import Discovery, DnsDiscovery
from tailgate.fleet.kubernetes import KubernetesDiscovery
from tailgate.fleet.monitor import (
    Fetch,
    GpuWatch,
    Monitor,
    Probe,
    RankWatch,
    Tasks,
    one_token,
)
from tailgate.fleet.pool import Membership, Pool
from tailgate.fleet.replica import Endpoint, Lease, Replica, Server

# Sends one warm-up request. It gives None, or why the request failed.
Send = Callable[[Pool, Replica, FiledRequest], Awaitable[str | None]]

_TICK_S = 0.25
_WARMUP_POLL_S = 0.025
_PROBE_WITHIN_S = (2.0, 10.0)  # `timeouts.frozen`, kept between these

_TRIAL_AFTER_S = 10.0
_RECENT_S = 3.0  # longer than the time between scrapes
_AVOID_UNPROBED_FOR_S = 5.0
_SLOWEST_PREFILL_TOKENS_PER_S = 200


def discovery_source(settings: config.Discovery) -> Discovery:
    """The source that the settings name."""
    if settings.kubernetes is not None:
        return KubernetesDiscovery(**settings.kubernetes.model_dump())
    assert settings.dns is not None
    return DnsDiscovery(**settings.dns.model_dump())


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
        self._has_discovered = asyncio.Event()  # a failure sets it too
        self._key_source = pool.settings.key_source
        self._is_retired = self._clock_runs = False

    @property
    def knows_replicas(self) -> bool:
        return self._discovery is None or self._has_published

    async def first_look(self) -> None:
        """Wait until it is known which replicas there are, and what they are."""
        if self._discovery is not None:
            await self._has_discovered.wait()
        for monitor in list(self._monitors.values()):
            await monitor.first_look.wait()

    async def first_warmups(self) -> None:
        if self._warmups is not None:
            self._warmups.start_due()
            while self._warmups.under_way:
                await asyncio.sleep(_WARMUP_POLL_S)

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
                self._tasks.start(
                    "discovery", partial(source.run, self._publish, self._report_trouble)
                )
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

    def _report_trouble(self, trouble: str | None) -> None:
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
                readmit_if_recovered(pool, replica, now)
                if replica not in self._probing and (why := suspicion(pool, replica, now)):
                    self._probing.add(replica)
                    self._tasks.start(replica.server, partial(self._probe, replica, why))
        self._clock_runs = False

    async def _probe(self, replica: Replica, reason: str) -> None:
        shortest, longest = _PROBE_WITHIN_S
        timeout_s = min(max(frozen_after_s(self.pool), shortest), longest)
        began_at = monotonic()
        try:
            probe = await one_token(replica.server, replica.rank, self._fetch, timeout_s)
            conclude(self.pool, replica, reason, probe, began_at, monotonic())
        finally:
            self._probing.discard(replica)


class Warmups:
    """Gives each new or restarted replica its pool's warm-up, within a deadline."""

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
        except Exception as error:  # If it escaped, the warm-up would start again for ever.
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
        """A request is left out if only other replicas list its model."""
        model = request.body.get("model")
        listing = [other for other in self._pool.replicas if model in other.server.models]
        return not listing or not replica.server.models or replica in listing


def frozen_after_s(pool: Pool) -> float:
    return min(pool.timeouts.frozen, pool.timeouts.first_token)


def suspicion(pool: Pool, replica: Replica, now: float) -> str | None:
    """The reason to probe a replica now, if there is one."""
    if pool.settings.observe or replica.server.is_opaque:
        return None
    if (replica.server.down or replica.is_leaving) and not replica.leases:
        return None
    silence_s = max(frozen_after_s(pool), _unseen_prefill_s(replica, now))
    return replica.health.suspicion(now, _is_busy(replica), silence_s)


def readmit_if_recovered(pool: Pool, replica: Replica, now: float) -> None:
    health = replica.health
    if health.last_token_at > health.ejected_at and (health.ejected or health.verdict):
        was, health.ejected, health.verdict, health.on_trial = health.ejected, None, None, False
        if was:
            pool.notify("readmitted", replica.name)
            pool.refresh(now)


def conclude(
    pool: Pool, replica: Replica, reason: str, probe: Probe, began_at: float, now: float
) -> None:
    """Act on the probe of a suspected replica: readmit it, eject it, or report it as failing."""
    health = replica.health
    if probe is Probe.TOKEN:
        health.last_token_at = now
        health.request_started(began_at)
        readmit_if_recovered(pool, replica, now)
    if reason == "stalled":  # It may only be full, which is no reason to eject it.
        health.stall_checked(now, takes_probes=probe is not Probe.IMPOSSIBLE)
        return
    if not _is_confirmed(pool, replica, reason, probe, began_at):
        if reason == "errors" and probe is Probe.IMPOSSIBLE:
            replica.avoid_until = max(replica.avoid_until, now + _AVOID_UNPROBED_FOR_S)
        health.checked(now, health.ejected, _is_busy(replica))
        return
    is_news = health.verdict is None
    health.checked(now, reason, _is_busy(replica))
    if health.ejected is None or health.on_trial:
        health.ejected_at, health.on_trial = now, False
    elif probe is Probe.IMPOSSIBLE and now - health.ejected_at > _TRIAL_AFTER_S:
        health.on_trial = True
    others_well = any(other.state == "healthy" for other in pool.replicas)
    if health.ejected is None and others_well and _may_eject(pool, replica):
        health.ejected = reason
        pool.notify("ejected", replica.name, reason)
    elif is_news:
        pool.notify("failing", replica.name, reason)
    pool.refresh(now)
    if reason == "frozen" and (others_well or pool.settings.fallback):
        for lease in list(replica.leases):
            if lease.cut is not None and _is_lost(lease, probe, now):
                lease.cut()


def _is_confirmed(pool: Pool, replica: Replica, reason: str, probe: Probe, began_at: float) -> bool:
    health = replica.health
    if probe is Probe.TOKEN or probe is Probe.REFUSED:
        return False
    if health.ejected:
        return health.last_token_at <= began_at
    # One that works for others is only busy or full, whatever became of the probe.
    if health.last_progress_at > began_at - (_RECENT_S if reason == "errors" else 0):
        return False
    if probe is Probe.IMPOSSIBLE:  # Only a long wait then shows that the fault is its own.
        long_ago = began_at - frozen_after_s(pool) / 2
        return reason == "frozen" and any(lease.granted_at < long_ago for lease in replica.leases)
    return True


def _unseen_prefill_s(replica: Replica, now: float) -> float:
    """How long a healthy engine may be silent over its longest prompt, if no metric shows that."""
    signals = replica.fresh_signals(now)
    if signals and (signals.kv_usage is not None or signals.steps is not None):
        return 0.0
    longest = max((lease.prompt_tokens for lease in replica.leases), default=0.0)
    return longest / _SLOWEST_PREFILL_TOKENS_PER_S


def _is_busy(replica: Replica) -> bool:
    return bool(replica.leases) and any(lease.demand.generates for lease in replica.leases)


def _may_eject(pool: Pool, replica: Replica) -> bool:
    """At most half of a pool is ejected, since a wider fault probably lies elsewhere."""
    members = [other for other in pool.replicas if not other.is_leaving]
    ejected = sum(other.health.ejected is not None for other in members)
    return replica.is_leaving or 2 * (ejected + 1) <= len(members)


def _is_lost(lease: Lease, probe: Probe, now: float) -> bool:
    """Whether to cut a request on a frozen replica.

    Without a token counter, an engine that only writes unstreamed answers looks frozen too.
    """
    signals = lease.replica.fresh_signals(now)
    if signals and signals.generated_tokens is not None:
        return True
    if probe is Probe.SILENT and (lease.replica.server.down or lease.demand.stream):
        return True
    return lease.demand.stream and not lease.has_token
