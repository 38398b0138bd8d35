"""Choosing among the replicas that have room: the least load, less what a cache hit saves."""

import random
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter

from tailgate.fleet.hit_worth import (
    HIT_WEIGHT,
    Reuse,
    crowd_discount,
    discounted_bytes,
    shared_in_flight,
)
from tailgate.fleet.homes import Homes, stable_hash
from tailgate.fleet.lease import Demand
from tailgate.fleet.load_cost import LoadCost, request_cost
from tailgate.fleet.replica import Replica
from tailgate.fleet.shortlist import Shortlist
from tailgate.fleet.signals import Signals
from tailgate.prefix import Lru, PrefixTracker, Prompt

# What staying put is worth to a conversation, however short: its last answer is cached there too.
_STAY_REQUESTS = 8
_MAX_CONVERSATIONS = 20_000
_name, _last_dispatch = attrgetter("name"), attrgetter("dispatches")


class Router:
    def __init__(self, tracker: PrefixTracker) -> None:
        self._tracker = tracker
        self._load = LoadCost()
        self._reuse = Reuse()
        self._last_replica: Lru[str] = Lru(_MAX_CONVERSATIONS)  # by routing key or session
        self.set_members(())

    def set_members(self, replicas: Sequence[Replica]) -> None:
        """The replicas that take requests."""
        self._homes, self._shortlist = Homes(replicas), Shortlist(replicas)
        self._load.keep_only(replicas)

    def take_signals(self, replica: Replica, signals: Signals) -> None:
        self._load.take_signals(replica, signals)

    def shortlist(self, policy: str, demand: Demand) -> list[Replica]:
        """Where the request's conversation was, its homes, some that are warm, and some others."""
        prompt, home = demand.prompt, self._homes.home
        if policy == "prefix" and prompt and prompt.size:
            key = prompt.routing_key
            favourites = [self._last_replica.get(key), home(key).name]
            if prompt.prints.head_size:
                favourites.append(home(prompt.head_key).name)
            return self._shortlist.draw(favourites, self._tracker.recipients(prompt))
        if policy == "sticky" and demand.session:
            key = stable_hash(demand.session)
            return self._shortlist.draw((self._last_replica.get(key), home(key).name), ())
        return self._shortlist.draw((), ())

    def pick(self, policy: str, free: Sequence[Replica], demand: Demand, now: float) -> Replica:
        if policy == "random":
            return random.choice(free)
        if policy == "round_robin":
            return min(free, key=_last_dispatch)
        prompt, per_token = demand.prompt, self._tracker.bytes_per_token
        size, head = (prompt.size, prompt.prints.head_size) if prompt else (0, 0)
        per_request = request_cost(head / per_token)
        loads = self._load.weigh(free, size / per_token, per_request, now)
        slack = _STAY_REQUESTS * per_request
        if policy == "prefix" and prompt and size:
            return self._by_prefix(prompt, free, loads, slack, now)
        if policy == "sticky" and demand.session:
            return self._by_session(demand.session, free, loads, slack, (size - head) / per_token)
        return min(_cheapest(free, loads), key=_last_dispatch)

    def _by_prefix(
        self, prompt: Prompt, free: Sequence[Replica], loads: list[float], slack: float, now: float
    ) -> Replica:
        key, per_byte = prompt.routing_key, HIT_WEIGHT / self._tracker.bytes_per_token
        names, last = [*map(_name, free)], self._last_replica.get(key)
        by_name = self._tracker.warm(prompt, now, [*names, last] if last else names)
        warm = [*map(by_name.get, names, repeat(0))]
        most, least = max(warm), min(warm)
        self._reuse.observe(prompt, most, least)

        # What we haven't seen, another gateway may have, or will: the hash is where we all meet.
        company, head = self._load.company, prompt.prints.head_size
        if least < (presumed := int(head * company)):
            home = self._homes.position(prompt.head_key, free)
            warm[home] = max(warm[home], presumed)
        if trust := company * self._reuse.confidence:
            unseen = prompt.size - max(most, head)
            home = self._homes.position(key, free)
            loads[home] -= trust * (slack / 2 + unseen * per_byte)

        if last:
            # Conversations that open alike share a key, and then the longest match tells.
            on_last = max(head, by_name.get(last, 0))
            overtaken = prompt.checkpoints(most) > prompt.checkpoints(on_last)
            stay = warm.index(max(warm)) if overtaken else _position(last, free)
            if stay is not None:
                others = (lease.demand.prompt for lease in free[stay].leases)
                sharers = sum(other.routing_key == key for other in others if other)
                loads[stay] -= slack * crowd_discount(sharers)

        costs = loads if max(warm) == least else _less_hits(prompt, free, loads, warm, per_byte)
        return self._settle(key, free, costs)

    def _by_session(
        self,
        session: str,
        free: Sequence[Replica],
        loads: list[float],
        slack: float,
        history: float,
    ) -> Replica:
        key = stable_hash(session)
        worth = HIT_WEIGHT * history
        stay = _position(self._last_replica.get(key), free)
        if stay is None:
            stay = self._homes.position(key, free)
            worth *= self._load.company
        sharers = sum(lease.demand.session == session for lease in free[stay].leases)
        loads[stay] -= (slack + worth) * crowd_discount(sharers)
        return self._settle(key, free, loads)

    def _settle(self, key: int, free: Sequence[Replica], costs: list[float]) -> Replica:
        cheapest = _cheapest(free, costs)
        chosen = cheapest[self._homes.position(key, cheapest)]
        self._last_replica.put(key, chosen.name)
        return chosen


def _less_hits(
    prompt: Prompt, free: Sequence[Replica], loads: list[float], warm: list[int], per_byte: float
) -> list[float]:
    costs = [load - size * per_byte for load, size in zip(loads, warm, strict=True)]
    best = costs.index(min(costs))
    if loads[best] == min(loads):
        return costs
    # It wins by its cache, which counts for less in a crowd.
    shared = shared_in_flight(prompt, free[best])
    worth = {size: discounted_bytes(size, shared) * per_byte for size in set(warm)}
    return [load - worth[size] for load, size in zip(loads, warm, strict=True)]


def _cheapest(replicas: Sequence[Replica], costs: list[float]) -> list[Replica]:
    limit = min(costs) + 1  # sums of floats leave crumbs
    return [replica for replica, cost in zip(replicas, costs, strict=True) if cost < limit]


def _position(name: str | None, replicas: Sequence[Replica]) -> int | None:
    names = [*map(_name, replicas)]
    return names.index(name) if name in names else None
