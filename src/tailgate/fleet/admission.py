"""How many requests a replica may have at once.

The admission queue: first come first served, interactive ahead of batch, nobody starved.

Keeping retries from multiplying the load on a pool that is already failing.

Which replicas may have what a request names: its model, or something stored.

What this process remembers only saves time. A replica that lacks the thing says so without doing
any work, and the request goes on to the next. So all gateways find it, also after a restart.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tailgate.config import Routing
from tailgate.fleet.replica import Lease, Replica, RoutingRequest, Server
from tailgate.prefix import Lru

LOW_LIMIT = 4
_HYBRID_PATIENCE_S = 1.0
_HYBRID_EASE_EVERY_S = 1.0


class Mode:
    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self._hybrid_limit = LOW_LIMIT
        self._changed_at = float("-inf")

    def limit(self, slots: int | None) -> int | None:
        of_mode = {"latency": LOW_LIMIT, "hybrid": self._hybrid_limit}.get(self.routing.mode)
        return min(filter(None, (of_mode, self.routing.max_concurrency, slots)), default=None)

    def holds_back(self, limit: int | None) -> bool:
        """Whether raising the hybrid limit would raise this one."""
        return self.routing.mode == "hybrid" and limit == self._hybrid_limit

    def wants_raising(self, queued: int, replicas: int, longest_wait_s: float) -> bool:
        """The low limit serves while each replica has at most one request briefly waiting."""
        crowded = queued > min(replicas, self.routing.queue_size)
        return crowded or longest_wait_s > _HYBRID_PATIENCE_S

    def raise_limit(self, now: float) -> None:
        self._hybrid_limit += 1
        self._changed_at = now

    def ease(self, now: float, busiest: int) -> None:
        """With nobody waiting, the limit sinks back: halfway to the load, and at least by one."""
        if now - self._changed_at >= _HYBRID_EASE_EVERY_S:
            halfway = (self._hybrid_limit + busiest) // 2
            self._hybrid_limit = max(LOW_LIMIT, min(self._hybrid_limit - 1, halfway))
            self._changed_at = now


_INTERACTIVE_PER_BATCH = 4


@dataclass(eq=False, slots=True)
class Waiter:
    demand: RoutingRequest
    since: float
    wake: Callable[[Lease | None], None]  # None: no replica is left that could take it


class Queue:
    def __init__(self) -> None:
        # Dicts keep order and let a client that leaves be removed at once.
        self._retries: dict[Waiter, None] = {}
        self._interactive: dict[Waiter, None] = {}
        self._batch: dict[Waiter, None] = {}
        self.pinned: dict[Waiter, None] = {}  # also in one of those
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


WINDOW_S = 10
SHARE_OF_REQUESTS = 0.2
FLOOR_PER_SECOND = 3


class RetryBudget:
    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque(maxlen=WINDOW_S)  # [second, requests, retries]

    def count_request(self, now: float) -> None:
        self._current(now)[1] += 1

    def spend(self, now: float) -> bool:
        current = self._current(now)
        recent = [second for second in self._seconds if current[0] - second[0] < WINDOW_S]
        allowed = SHARE_OF_REQUESTS * sum(second[1] for second in recent)
        if sum(second[2] for second in recent) >= max(allowed, FLOOR_PER_SECOND * WINDOW_S):
            return False
        current[2] += 1
        return True

    def _current(self, now: float) -> list[int]:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0, 0])
        return self._seconds[-1]


_ASK_AGAIN_AFTER_S = 60.0
_REMEMBERED_MODELS = 1000


class Placement:
    def __init__(self) -> None:
        self.models_differ = False
        self._missed_at: Lru[dict[str, float]] = Lru(_REMEMBERED_MODELS)  # by model and server

    def set_members(self, replicas: Sequence[Replica]) -> None:
        self.models_differ = len({frozenset(r.server.models) for r in replicas}) > 1

    def matters_to(self, demand: RoutingRequest) -> bool:
        return self.models_differ or bool(self._missed_at.get(hash(demand.model)))

    def note_not_found(self, demand: RoutingRequest, server: Server, now: float) -> None:
        demand.was_not_found = True
        if not demand.stored:
            missed = self._recent_misses(demand, now) | {server.name: now}
            self._missed_at.put(hash(demand.model), missed)

    def may_serve(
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
    """By an answer's status alone."""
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


def replicas_to_search(
    demand: RoutingRequest, serving: Sequence[Replica], everyone: Sequence[Replica]
) -> list[Replica]:
    """For something stored. Its server is asked even if it takes no other requests."""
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
