"""The replicas that serve the same models: who gets a slot, where, and who waits.

`Pool` grants and takes back leases, by the rules in `admission` and the choice of `routing`.
`Membership` keeps its replicas in step with the settings and with discovery. Neither does I/O or
reads a clock.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from tailgate.config import PoolSettings, Timeouts
from tailgate.fleet.admission import (
    ConcurrencyLimit,
    Placement,
    Queue,
    RetryBudget,
    Waiter,
    warm_enough,
)
from tailgate.fleet.handicaps import Handicaps
from tailgate.fleet.replica import Endpoint, Lease, Replica, Result, RoutingRequest, Server
from tailgate.fleet.routing import WEIGH_ALL_UP_TO, Router
from tailgate.fleet.signals import Signals
from tailgate.prefix import PrefixTracker

_NEVER_S = 1e9
_UNSEEN_PREFILL_S = 2.0  # how long a call that isn't streamed is taken to be in prefill


class Notify(Protocol):
    def __call__(self, kind: str, replica: str | None = None, reason: str | None = None) -> None:
        """Report a fleet event of this pool."""


class NoReplica(Exception):
    """No replica could take the request, however long it waited."""


class QueueFull(Exception):
    """The request would have to wait, and `routing.queue_size` others already do."""


class Pool:
    def __init__(
        self, settings: PoolSettings, timeouts: Timeouts, key: bytes, notify: Notify
    ) -> None:
        self.name = settings.name
        self.notify = notify
        self.tracker = PrefixTracker(key)
        self.budget = RetryBudget()
        self.queue = Queue()
        self.replicas: list[Replica] = []
        self.serving: Sequence[Replica] = ()  # the healthy, warm ones; failing that, the next best
        self._handicaps = Handicaps(self._note_pace)
        self._router = Router(self.tracker, self._handicaps)
        self._limit = ConcurrencyLimit(settings.routing)
        self._placement = Placement()
        self._dispatches = 0
        self.configure(settings, timeouts)

    @property
    def retries(self) -> int:
        if self.settings.observe:
            return 0
        if self.settings.retries is not None:
            return self.settings.retries
        return 0 if any(replica.server.is_provider for replica in self.serving) else 1

    @property
    def models_differ(self) -> bool:
        return self._placement.models_differ

    @property
    def effective_limit(self) -> int | None:
        """The highest of the serving replicas' concurrency limits."""
        return max((replica.limit for replica in self.serving if replica.limit), default=None)

    def configure(self, settings: PoolSettings, timeouts: Timeouts) -> None:
        self.settings, self.timeouts = settings, timeouts
        self._limit.routing = settings.routing
        uncut = dict.fromkeys(("first_token", "idle", "response"), _NEVER_S)
        self.deadlines = timeouts.model_copy(update=uncut) if settings.observe else timeouts

    def replicas_of(self, server: Server) -> list[Replica]:
        return [r for r in self.replicas if r.server is server and not r.superseded]

    def refresh(self, now: float) -> None:
        """Work out who serves, after any change to the replicas, their health or the settings."""
        excluded = set(self.settings.routing.exclude)
        for replica in self.replicas:
            labels = (f"{name}={value}" for name, value in replica.labels.items())
            replica.excluded = not excluded.isdisjoint((replica.name, replica.server.name, *labels))
        allowed = [r for r in self.replicas if not r.is_leaving and not r.excluded]
        well = [
            r for r in allowed if not r.server.down and (not r.health.ejected or r.health.on_trial)
        ]
        self.serving = allowed if self.settings.observe else warm_enough(well) or allowed
        self._placement.set_members(self.replicas)
        self._handicaps.set_members(self.serving)
        self._router.set_members(self.serving)
        self._set_limits(now)
        particular = (w for w in self.queue if not self.serving or w.demand.is_particular)
        for waiter in [w for w in particular if not self._eligible(w.demand, now)]:
            self.queue.remove(waiter)
            waiter.wake(None)
        self._serve_queue(now)

    def request(
        self, demand: RoutingRequest, now: float, wake: Callable[[Lease | None], None]
    ) -> Waiter | None:
        """Calls `wake` with a lease, at once or later. Returns the place in the queue, if any."""
        lease = self._try_shortlist(demand, now) if len(self.serving) > WEIGH_ALL_UP_TO else None
        if lease is None:
            if not (eligible := self._eligible(demand, now)):
                raise NoReplica
            lease = self._try_grant(eligible, demand, now)
        if lease is not None:
            wake(lease)
            return None
        waiter = Waiter(demand, now, wake)
        self.queue.add(waiter)
        self._raise_hybrid_limit(now)
        if waiter not in self.queue:
            return None
        if len(self.queue) > self.settings.routing.queue_size and not demand.tried:
            self.queue.remove(waiter)
            raise QueueFull
        return waiter

    def can_retry(self, demand: RoutingRequest, now: float, even_if_asked_to_wait: bool) -> bool:
        eligible = self._eligible(demand, now)
        return any(even_if_asked_to_wait or r.retry_after <= now for r in eligible)

    def has_one_starting_requests(self, demand: RoutingRequest, now: float) -> bool:
        """Whether any replica that could take the request is not stalled."""
        return any(r.health.stalled_since is None for r in self._eligible(demand, now))

    def release(self, lease: Lease, result: Result, now: float) -> None:
        """Free a slot, and learn from how its attempt ended. A second release does nothing."""
        replica = lease.replica
        if lease not in replica.leases:
            return
        del replica.leases[lease]
        lease.leave_prefill()
        if lease.visit is not None and result.kind == "served":
            lease.verdict = self.tracker.finished(
                lease.visit,
                result.input_tokens,
                result.cached_tokens,
                now,
                output_tokens=result.output_tokens,
                kv_usage=lease.kv_usage_max,
                cache_write_tokens=result.cache_write_tokens,
            )
        elif lease.visit is not None:
            self.tracker.abandoned(lease.visit)
        if result.kind == "served":
            self._handicaps.served(lease, result)
        lease.cut = lease.visit = lease.stream = None
        if result.kind == "not_here":
            self._placement.note_not_found(lease.demand, replica.server, now)
        replica.note_result(lease, result, now)
        if result.kind == "unreachable" and not replica.server.is_opaque:
            self.set_down(replica.server, replica.server.why_unreachable, now)
        self._serve_queue(now)

    def take_signals(self, replica: Replica, signals: Signals, now: float) -> None:
        before, slots = replica.signals, replica.slot_detector.slots
        elapsed_s = now - replica.signals_at
        sibling_slots = {r.slot_detector.slots for r in self.serving} if signals.waiting else ()
        replica.take_signals(signals, now, sibling_slots)
        self._router.take_signals(replica, signals)
        if before is not None:
            self._handicaps.scraped(replica, before, signals, elapsed_s)
        if before is None or before.kv_capacity_tokens != signals.kv_capacity_tokens:
            self.tracker.set_capacity(replica.name, signals.kv_capacity_tokens)
        if (found := replica.slot_detector.slots) and not slots and not replica.server.stated_slots:
            self.notify("slots_detected", replica.name, str(found))
        if advice := replica.deferrals.observe(signals, now):
            self.notify("requests_deferred", replica.name, advice)

    def set_down(self, server: Server, reason: str | None, now: float) -> None:
        """Say why a server is down, or with None that it is up."""
        was, server.down = server.down, reason
        if was == "starting":
            kind = "failing" if reason else None
        elif bool(was) != bool(reason):
            kind = ("failing" if self.settings.observe else "ejected") if reason else "readmitted"
        else:
            return
        for replica in self.replicas_of(server):
            if kind and not replica.is_leaving:
                self.notify(kind, replica.name, reason)
        self.refresh(now)

    def tick(self, now: float) -> None:
        """Let time pass. It is called a few times a second."""
        for replica in self.replicas:
            if replica.others and not replica.fresh_signals(now):
                replica.others = replica.pace.others_load = 0
            for lease in replica.leases if replica.prefill_tokens else ():
                if not lease.demand.stream and now - lease.granted_at > _UNSEEN_PREFILL_S:
                    lease.leave_prefill()
        self._handicaps.tick(now)
        if not self.queue:
            self._limit.ease(now, max((replica.inflight for replica in self.replicas), default=0))
        self._set_limits(now)
        self._serve_queue(now)
        self._raise_hybrid_limit(now)

    def _note_pace(self, replica: Replica) -> None:
        if (slowness := replica.pace.slowness) > 1:
            self.notify("slowed", replica.name, f"{slowness:.1f} times as long for a token")
        else:
            self.notify("caught_up", replica.name)

    def _eligible(self, demand: RoutingRequest, now: float) -> Sequence[Replica]:
        observing = self.settings.observe
        return self._placement.candidates(demand, self.serving, self.replicas, now, observing)

    def _try_shortlist(self, demand: RoutingRequest, now: float) -> Lease | None:
        """In a large pool, most requests are placed by weighing only a few replicas."""
        policy = self.settings.routing.policy
        particular = (
            demand.is_particular or demand.rank is not None or self._placement.matters_to(demand)
        )
        if particular or self.settings.observe or policy == "round_robin":
            return None
        few = [r for r in self._router.shortlist(policy, demand) if r.is_willing(now)]
        return self._try_grant(few, demand, now)

    def _try_grant(
        self, eligible: Sequence[Replica], demand: RoutingRequest, now: float
    ) -> Lease | None:
        if demand.generates:
            eligible = [r for r in eligible if r.limit is None or len(r.leases) < r.limit]
        if not eligible:
            return None
        policy = "random" if self.settings.observe else self.settings.routing.policy
        alone = len(self.replicas) == 1
        replica = eligible[0] if alone else self._router.pick(policy, eligible, demand, now)
        visit, tokens, uncached = None, 0.0, 0.0
        if demand.prompt is not None:
            visit = self.tracker.dispatched(
                demand.prompt, replica.name, now, at_provider=replica.server.is_opaque
            )
            size, per_token = demand.prompt.size, self.tracker.bytes_per_token
            tokens, uncached = size / per_token, (size - visit.warm_bytes) / per_token
        lease = Lease(replica, demand, visit, tokens, uncached, now)
        self._handicaps.granted(lease)
        if demand.generates:
            replica.health.work_began(now, was_idle=not replica.leases)
            self._dispatches += 1
            replica.dispatches = self._dispatches
        replica.leases[lease] = None
        replica.prefill_tokens += uncached
        return lease

    def _serve_queue(self, now: float) -> None:
        while self.queue and (served := self._serve_one(now)):
            waiter, lease = served
            self.queue.serve(waiter)
            waiter.wake(lease)

    def _serve_one(self, now: float) -> tuple[Waiter, Lease] | None:
        """Serve the first waiter that has room. One that needs a full replica holds nobody up."""
        any_room = any(r.limit is None or len(r.leases) < r.limit for r in self.serving)
        blocked = set()
        for waiter in self.queue if any_room else self.queue.pinned:
            demand = waiter.demand
            place = (demand.rank, demand.only, demand.stored, demand.likely)
            needs = (demand.model, place, frozenset(demand.tried), demand.was_not_found)
            if needs not in blocked:
                if lease := self._try_grant(self._eligible(demand, now), demand, now):
                    return waiter, lease
                blocked.add(needs)
        return None

    def _set_limits(self, now: float) -> None:
        for replica in self.replicas:
            if self.settings.observe:
                replica.limit = None
            else:
                on_trial = replica.health.on_trial and len(self.serving) > 1
                replica.limit = 1 if on_trial else self._limit.given(replica.slots(now))

    def _raise_hybrid_limit(self, now: float) -> None:
        queue, limit = self.queue, self._limit
        while (
            queue
            and limit.wants_raising(len(queue), len(self.serving), queue.longest_wait_s(now))
            and any(
                limit.holds_back(r.limit) and r.inflight >= (r.limit or 0) for r in self.serving
            )
        ):
            limit.raise_limit(now)
            self._set_limits(now)
            self._serve_queue(now)


class Membership:
    """Adds and removes a pool's servers, and the replicas in them."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.servers: dict[str, Server] = {}

    def update(self, discovered: Sequence[Endpoint], now: float) -> list[Server]:
        """Returns the servers that are new. One that is gone stays until its streams end."""
        pool, settings = self._pool, self._pool.settings
        listed = {r.known_as: Endpoint(r.known_as, r.url, r.labels) for r in settings.replicas}
        wanted = {endpoint.name: endpoint for endpoint in discovered} | listed
        for name, server in list(self.servers.items()):
            if name in wanted and self._is_same(server, wanted[name]):
                self._update(server, wanted[name])
            else:
                self.servers.pop(name).departed = True
        joined = [
            Server(settings, endpoint, discovered=name not in listed)
            for name, endpoint in wanted.items()
            if name not in self.servers
        ]
        for server in joined:
            self.servers[server.name] = server
            server.down = None if server.is_opaque else "starting"
            self._add(Replica(server, now))
        pool.refresh(now)
        return joined

    def clear(self, now: float) -> None:
        for server in self.servers.values():
            server.departed = True
        self.servers.clear()
        self._pool.refresh(now)

    def set_ranks(self, server: Server, ranks: Collection[str | None], now: float) -> None:
        """Keep one replica for each rank. The lone rank `None` stands for the whole server."""
        current = self._pool.replicas_of(server)
        for replica in current:
            replica.superseded = replica.rank not in ranks
        for rank in ranks:
            if all(replica.rank != rank for replica in current):
                self._add(Replica(server, current[0].born_at, rank))
        self._pool.refresh(now)

    def sweep(self) -> list[Replica]:
        """Drop and return the replicas that are gone and have no request left."""
        pool = self._pool
        gone = [r for r in pool.replicas if (r.superseded or r.server.departed) and not r.leases]
        for replica in gone:
            pool.replicas.remove(replica)
            if all(other.name != replica.name for other in pool.replicas):
                pool.tracker.forget(replica.name)
                pool.notify("left", replica.name)
        return gone

    def _add(self, replica: Replica) -> None:
        pool = self._pool
        if any(other.name == replica.name for other in pool.replicas):  # a StatefulSet's new pod
            pool.tracker.restarted(replica.name)
            pool.notify("left", replica.name, "replaced")
        pool.replicas.append(replica)
        pool.notify("joined", replica.name)

    def _is_same(self, server: Server, endpoint: Endpoint) -> bool:
        was, now = server.pool, self._pool.settings
        same_address = (server.endpoint.url, server.endpoint.uid) == (endpoint.url, endpoint.uid)
        return same_address and (was.engine, was.tls) == (now.engine, now.tls)

    def _update(self, server: Server, endpoint: Endpoint) -> None:
        began_to_drain = endpoint.terminating and not server.endpoint.terminating
        server.endpoint, server.pool = endpoint, self._pool.settings
        for replica in self._pool.replicas_of(server):
            replica.relabel()
            if began_to_drain:
                self._pool.notify("terminating", replica.name)
