"""The replicas that serve the same models, and the choice among them."""

from collections.abc import Collection

from tailgate.config import PoolSettings, Timeouts
from tailgate.fleet.replica import Replica
from tailgate.fleet.retry_budget import RetryBudget


class Lease:
    """A request's slot on a replica."""

    def __init__(self, replica: Replica, now: float) -> None:
        self.replica = replica
        self.inflight = replica.inflight  # the others, at dispatch
        self._held = True
        replica.inflight += 1
        replica.last_dispatch_at = now

    def release(self) -> None:
        if self._held:
            self._held = False
            self.replica.inflight -= 1


class Pool:
    def __init__(self, settings: PoolSettings, timeouts: Timeouts) -> None:
        self.settings = settings
        self.name = settings.name
        self.timeouts = timeouts
        self.budget = RetryBudget()
        self.replicas = [
            Replica(settings, replica.known_as, replica.url, replica.labels)
            for replica in settings.replicas
        ]

    @property
    def retries(self) -> int:
        if self.settings.retries is not None:
            return self.settings.retries
        return 0 if any(replica.is_provider for replica in self.replicas) else 1

    def choose(self, now: float, tried: Collection[Replica] = ()) -> Replica | None:
        untried = (replica for replica in self.replicas if replica not in tried)
        return min(
            untried,
            key=lambda r: (r.avoid_until > now, r.inflight, r.last_dispatch_at),
            default=None,
        )
