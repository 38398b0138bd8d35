"""The rules of admission: how many requests a replica takes, who goes next, and where one may go.

Each rule is a small class with no I/O and no clock. `Pool` applies them together.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from cachetools import LRUCache

from tailgate.config import Routing
from tailgate.fleet.replica import Lease, Replica, RoutingRequest, Server

_LOW_LIMIT = 4  # requests per replica in latency mode, and where hybrid mode starts
_HYBRID_MAX_WAIT_S = 1.0
_HYBRID_EASE_EVERY_S = 1.0

_INTERACTIVE_PER_BATCH = 4

_BUDGET_WINDOW_S = 10
_RETRIES_PER_REQUEST = 0.2
_MIN_RETRIES_PER_S = 3

_ASK_AGAIN_AFTER_S = 60.0
_REMEMBERED_MODELS = 1000


class ConcurrencyLimit:
    """How many requests a replica may have at once, in the pool's routing mode."""

    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self._hybrid_limit = _LOW_LIMIT
        self._changed_at = float("-inf")

    def given(self, slots: int | None) -> int | None:
        of_mode = {"latency": _LOW_LIMIT, "hybrid": self._hybrid_limit}.get(self.routing.mode)
        return min(filter(None, (of_mode, self.routing.max_concurrency, slots)), default=None)

    def holds_back(self, limit: int | None) -> bool:
        """Whether raising the hybrid limit would raise this one."""
        return self.routing.mode == "hybrid" and limit == self._hybrid_limit

    def wants_raising(self, queued: int, replicas: int, longest_wait_s: float) -> bool:
        """The low limit serves while each replica has at most one request briefly waiting."""
        crowded = queued > min(replicas, self.routing.queue_size)
        return crowded or longest_wait_s > _HYBRID_MAX_WAIT_S

    def raise_limit(self, now: float) -> None:
        self._hybrid_limit += 1
        self._changed_at = now

    def ease(self, now: float, busiest: int) -> None:
        """With nobody waiting, the limit sinks back: halfway to the load, and at least by one."""
        if now - self._changed_at >= _HYBRID_EASE_EVERY_S:
            halfway = (self._hybrid_limit + busiest) // 2
            self._hybrid_limit = max(_LOW_LIMIT, min(self._hybrid_limit - 1, halfway))
            self._changed_at = now


@dataclass(eq=False, slots=True)
class Waiter:
    demand: RoutingRequest
    since: float
    wake: Callable[[Lease | None], None]  # None: no replica is left that could take it


class Queue:
    """First come, first served. Interactive requests go ahead of batch ones, but starve none."""

    def __init__(self) -> None:
        # Dicts keep order and let a client that leaves be removed at once.
        self._retries: dict[Waiter, None] = {}
        self._interactive: dict[Waiter, None] = {}
        self._batch: dict[Waiter, None] = {}
        self.pinned: dict[Waiter, None] = {}  # these are in one of the lines above as well
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._retries) + len(self._interactive) + len(self._batch)

    def __contains__(self, waiter: Waiter) -> bool:
        return waiter in self._interactive or waiter in self._batch or waiter in self._retries

    def __iter__(self) -> Iterator[Waiter]:
        """In the order of service. A retry has waited its turn already."""
        if self._overtakes >= _INTERACTIVE_PER_BATCH:
            return chain(self._retries, self._batch, self._interactive)
        return chain(self._retries, self._interactive, self._batch)

    def add(self, waiter: Waiter) -> None:
        demand = waiter.demand
        line = self._retries if demand.tried else self._batch if demand.batch else self._interactive
        line[waiter] = None
        if demand.only is not None or demand.stored:
            self.pinned[waiter] = None

    def remove(self, waiter: Waiter) -> None:
        for line in (self._retries, self._interactive, self._batch, self.pinned):
            line.pop(waiter, None)

    def serve(self, waiter: Waiter) -> None:
        self.remove(waiter)
        overtook = self._batch and not waiter.demand.batch
        self._overtakes = self._overtakes + 1 if overtook else 0

    def longest_wait_s(self, now: float) -> float:
        lines = (self._retries, self._interactive, self._batch)
        return max((now - next(iter(line)).since for line in lines if line), default=0.0)


@dataclass(slots=True)
class _Second:
    at: int
    requests: int = 0
    retries: int = 0


class RetryBudget:
    """Keeps retries from multiplying the load on a pool that is already failing."""

    def __init__(self) -> None:
        self._seconds: deque[_Second] = deque(maxlen=_BUDGET_WINDOW_S)

    def count_request(self, now: float) -> None:
        self._current(now).requests += 1

    def spend(self, now: float) -> bool:
        current = self._current(now)
        recent = [second for second in self._seconds if current.at - second.at < _BUDGET_WINDOW_S]
        earned = _RETRIES_PER_REQUEST * sum(second.requests for second in recent)
        allowed = max(earned, _MIN_RETRIES_PER_S * _BUDGET_WINDOW_S)
        if sum(second.retries for second in recent) >= allowed:
            return False
        current.retries += 1
        return True

    def _current(self, now: float) -> _Second:
        if not self._seconds or self._seconds[-1].at != int(now):
            self._seconds.append(_Second(int(now)))
        return self._seconds[-1]


class Placement:
    """Which replicas may have what a request names: its model, or something stored.

    What this process remembers only saves time. A replica that lacks the thing says so without
    doing any work, and the request goes on to the next. So every gateway finds it, also after a
    restart.
    """

    def __init__(self) -> None:
        self.models_differ = False
        # When each server last said that it lacks a model, by the model's hash.
        self._missed_at: LRUCache[int, dict[str, float]] = LRUCache(_REMEMBERED_MODELS)

    def set_members(self, replicas: Sequence[Replica]) -> None:
        self.models_differ = len({frozenset(r.server.models) for r in replicas}) > 1

    def matters_to(self, demand: RoutingRequest) -> bool:
        return self.models_differ or bool(self._missed_at.get(hash(demand.model)))

    def note_not_found(self, demand: RoutingRequest, server: Server, now: float) -> None:
        demand.was_not_found = True
        if not demand.stored:
            missed = self._recent_misses(demand, now) | {server.name: now}
            self._missed_at[hash(demand.model)] = missed

    def candidates(
        self,
        demand: RoutingRequest,
        serving: Sequence[Replica],
        everyone: Sequence[Replica],
        now: float,
        observing: bool,
    ) -> Sequence[Replica]:
        """The replicas that the request may go to, with or without room.

        A preference that no replica meets is dropped.
        """
        if demand.only is not None:
            return () if demand.only.is_leaving or demand.tried else (demand.only,)
        if demand.stored:
            return _replicas_to_search(demand, serving, everyone)
        found = self._may_have_model(demand, serving, now)
        if demand.rank is not None:
            found = [r for r in found if r.rank in (demand.rank, None)] or found
        if demand.tried:
            found = [r for r in found if r not in demand.tried]
            # The ranks of one server tend to fail together.
            tried = {replica.server for replica in demand.tried}
            found = [r for r in found if r.server not in tried and not r.health.verdict] or found
            found = [r for r in found if r.health.stalled_since is None] or found
        if observing:
            return found
        willing = [r for r in found if r.is_willing(now)]
        return willing or [r for r in found if r.retry_after <= now] or found

    def _may_have_model(
        self, demand: RoutingRequest, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        if not self.matters_to(demand):
            return replicas
        listing = [r for r in replicas if demand.model in r.server.models]
        if demand.was_not_found:
            # A list that is a second old is believed, or each typo would visit every replica.
            unsure = [r for r in replicas if not r.server.lists_promptly]
            return _untried(demand, listing) or _untried(demand, unsure)
        missed = self._recent_misses(demand, now)
        if not listing:
            return [r for r in replicas if r.server.name not in missed] or replicas
        beside = listing[0].server.models.keys()  # An adapter is listed beside its base model.
        return [
            r
            for r in replicas
            if demand.model in r.server.models
            or (
                r.server.may_load_adapters
                and r.server.name not in missed
                and not beside.isdisjoint(r.server.models.keys())
            )
        ]

    def _recent_misses(self, demand: RoutingRequest, now: float) -> dict[str, float]:
        missed = self._missed_at.get(hash(demand.model)) or {}
        for name in [name for name, at in missed.items() if now - at > _ASK_AGAIN_AFTER_S]:
            del missed[name]
        return missed


def may_say_not_here(lease: Lease, status: int) -> bool:
    """Whether an answer with this status could mean that the replica lacks what was named."""
    demand = lease.demand
    if demand.stored:
        return status in (400, 404)
    can_move = demand.only is None and not lease.replica.server.is_opaque
    return status == 404 and demand.model is not None and can_move


def says_not_here(lease: Lease, status: int, body: bytes) -> bool:
    if not may_say_not_here(lease, status):
        return False
    if status == 400:
        return b"previous_response_not_found" in body  # as OpenAI and Azure put it
    return lease.demand.stored or b"model" in body.lower()  # A missing route is a 404 too.


def _replicas_to_search(
    demand: RoutingRequest, serving: Sequence[Replica], everyone: Sequence[Replica]
) -> list[Replica]:
    """Where to look for something stored. Its server is asked even if it takes no other work."""
    present = _untried(demand, [r for r in everyone if not (r.superseded or r.server.departed)])
    if demand.likely in present:
        return [demand.likely]
    up = [r for r in present if not r.server.down]
    found = _untried(demand, serving) or [r for r in up if not r.health.ejected] or up
    return [r for r in found if demand.model in r.server.models] or found


def _untried(demand: RoutingRequest, replicas: Sequence[Replica]) -> list[Replica]:
    """A server's ranks share its adapters and its store, so one of them speaks for all."""
    asked = {replica.server for replica in demand.tried}
    return [replica for replica in replicas if replica.server not in asked]


def warm_enough(well: list[Replica]) -> list[Replica]:
    """The warm ones, and those that are warming if their model would otherwise go unserved."""
    warm = [r for r in well if not r.is_warming]
    if not warm:
        return well
    if len(warm) == len(well) or not all(r.server.models for r in warm):
        return warm
    served = {model for r in warm for model in r.server.models}
    return [r for r in well if not r.is_warming or not served.issuperset(r.server.models)]
