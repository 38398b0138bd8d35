"""Choosing among the replicas that have room: the least load, less what a cache hit saves.

Load and savings are both counted in prompt tokens to compute, so one subtraction weighs them.
A replica that is slow, or keeps standing still, carries a handicap in the same unit.
Gateways share no state. Where one can't know what another did, they meet by rendezvous hashing.
"""

import hashlib
import math
import random
from collections.abc import Iterable, Sequence
from itertools import islice, repeat
from operator import attrgetter
from random import Random

from cachetools import LRUCache

from tailgate.fleet.handicaps import Handicaps
from tailgate.fleet.replica import FRESH_S, Replica, RoutingRequest
from tailgate.fleet.signals import Signals
from tailgate.prefix import PrefixTracker, Prompt

_MASK = 2**64 - 1
_REMEMBERED_HOMES = 4096

# A token computed again delays its own request, holds up those behind it, and evicts another.
_HIT_WEIGHT = 4.0

# To spare others, a long prompt waits behind so many of its size, and one more to gather.
_HARM_WEIGHT = 2.0
_GATHERING = 0x9E3779B97F4A7C15  # any key will do, if all gateways use it

_MAX_COMPARED = 32  # requests in flight
_CROWD_EXPONENT = -1.5
_DECAY = 0.998  # of a fading sum, at each request or scrape
_PROMPTS_IN_MEAN = 64
_TIE_TOKENS = 1  # costs this close count as equal, since sums of floats are inexact
_REUSE_WORTH_KEEPING = 0.02  # of bytes

# A request that is only writing its answer delays nobody's first token by much. This is enough
# to even out the batches, and too little to outweigh a long prompt that is waiting.
_REQUEST_TOKENS = 300.0
# A system prompt is stored once, but each request reads all of it for every token it writes.
_READ_SHARE = 0.25

# Weighing a hundred replicas would double a request's cost. The best of a dozen is nearly as good.
WEIGH_ALL_UP_TO = 16
_SHORTLIST_WARM, _SHORTLIST_OTHERS = 4, 6

# What staying put is worth to a conversation, however short: its last answer is cached there too.
_STAY_REQUESTS = 8
_MAX_CONVERSATIONS = 20_000
_name, _last_dispatch = attrgetter("name"), attrgetter("dispatches")


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class RendezvousHash:
    """Every gateway gives a key the same home, and few keys move when the replicas change."""

    def __init__(self, members: Sequence[Replica]) -> None:
        self._members = members
        self._multipliers = {replica: stable_hash(replica.name) | 1 for replica in members}
        self._known: LRUCache[int, Replica] = LRUCache(_REMEMBERED_HOMES)

    def home(self, key: int) -> Replica:
        """The key's home among all members."""
        if (replica := self._known.get(key)) is None:
            scores = [multiplier * key & _MASK for multiplier in self._multipliers.values()]
            replica = self._members[scores.index(max(scores))]
            self._known[key] = replica
        return replica

    def position(self, key: int, among: Sequence[Replica]) -> int:
        """The index of the key's home among some of the members."""
        if len(among) == 1:
            return 0
        if self._members and (home := self.home(key)) in among:
            return among.index(home)
        multipliers = self._multipliers
        scores = [multipliers.get(replica, 0) * key & _MASK for replica in among]
        return scores.index(max(scores))


def crowd_discount(sharers: int) -> float:
    """A second copy of a prefix in demand is paid for once, and relieves all who share it."""
    return math.pow(1 + sharers, _CROWD_EXPONENT)


def shared_in_flight(prompt: Prompt, replica: Replica) -> list[int]:
    """How many leading bytes each of the replica's requests has in common with the prompt."""
    others = (lease.demand.prompt for lease in islice(replica.leases, _MAX_COMPARED))
    return sorted(prompt.shared_bytes(other) for other in others if other)


def discounted_bytes(warm: int, shared: list[int]) -> float:
    """The first `warm` bytes, each discounted by the number of requests that share it."""
    total, start = 0.0, 0
    for passed, end in enumerate((*shared, warm)):
        end = min(end, warm)
        total += (end - start) * crowd_discount(len(shared) - passed)
        start = end
    return total


class ReuseRate:
    """How much of recent prompts came back, besides system prompts and what is warm everywhere."""

    def __init__(self) -> None:
        self._bytes = self._reused = 0.0

    @property
    def confidence(self) -> float:
        """From 0 to 1. The bar is low because each gateway sees only its share of the returns."""
        return min(1.0, self._reused / (self._bytes * _REUSE_WORTH_KEEPING or 1))

    def observe(self, prompt: Prompt, most_warm: int, least_warm: int) -> None:
        common = max(prompt.prints.head_size, least_warm)
        self._bytes = self._bytes * _DECAY + max(0, prompt.size - common)
        self._reused = self._reused * _DECAY + max(0, most_warm - common)


def request_cost(system_tokens: float) -> float:
    """What each request in flight costs a new one with so long a system prompt and tools."""
    return _REQUEST_TOKENS + _READ_SHARE * system_tokens


class LoadCost:
    """What a replica's load would cost one more request.

    Our own requests are known exactly. Other gateways' show only in the engines' signals.
    """

    def __init__(self) -> None:
        # By replica, at its last scrape: others' requests, their prefill, and free KV tokens.
        self._scraped: dict[Replica, tuple[int, float, float]] = {}
        self._mean_prompt_tokens = 0.0
        # Fading sums over scrapes.
        self._own_requests = self._own_prefill_tokens = self._other_requests = 0.0

    @property
    def sharing(self) -> float:
        """From 0 to 1: how sure it is that other gateways use these replicas. 1 without signals."""
        if not self._scraped:
            return 1.0
        return min(1.0, self._other_requests / max(1.0, self._own_requests))

    def keep_only(self, replicas: Sequence[Replica]) -> None:
        self._scraped = {r: self._scraped[r] for r in replicas if r in self._scraped}

    def take_signals(self, replica: Replica, signals: Signals) -> None:
        if signals.running is None:
            return
        waiting = (signals.waiting or 0) + (signals.deferred or 0)
        at_engine = signals.running + waiting
        others = replica.others
        self._own_requests = self._own_requests * _DECAY + replica.inflight
        self._own_prefill_tokens = self._own_prefill_tokens * _DECAY + replica.prefill_tokens
        self._other_requests = self._other_requests * _DECAY + others

        prefill = 0.0
        if others:  # We assume that they are as long as ours, and as often in prefill.
            prefill_each = self._own_prefill_tokens / max(1.0, self._own_requests)
            queued_each = self._mean_prompt_tokens * waiting / at_engine
            prefill = others * (prefill_each + queued_each)
        kv_free = math.inf
        if signals.kv_usage is not None and signals.kv_capacity_tokens:
            kv_free = (1 - signals.kv_usage) * signals.kv_capacity_tokens
        self._scraped[replica] = others, prefill, kv_free

    def weigh(
        self, replicas: Sequence[Replica], tokens: float, per_request: float, now: float
    ) -> list[float]:
        """Each replica's cost for a prompt of that many tokens, which also joins the mean."""
        self._mean_prompt_tokens += (tokens - self._mean_prompt_tokens) / _PROMPTS_IN_MEAN
        costs = []
        stale_at, scraped = now - FRESH_S, self._scraped
        for replica in replicas:
            cost = replica.prefill_tokens + len(replica.leases) * per_request
            if replica.signals_at > stale_at and replica in scraped:
                others, prefill, kv_free = scraped[replica]
                cost += prefill + others * per_request
                if tokens > kv_free:  # it would wait for that much memory
                    cost += tokens - kv_free
            costs.append(cost)
        return costs


class Shortlist:
    """The few replicas of a large pool that are worth weighing for one request."""

    def __init__(self, members: Sequence[Replica]) -> None:
        self._by_name = {replica.name: replica for replica in members}
        self._random = Random(len(members))
        self._deck = [*members]
        self._dealt = len(members)

    def draw(
        self, favourites: Iterable[str | None], warm: Iterable[Iterable[str]]
    ) -> list[Replica]:
        """`warm` has groups of names, the warmest first."""
        names = [*favourites]
        room = _SHORTLIST_WARM
        for group in map(list, warm):
            if len(group) > room:
                start = self._random.randrange(len(group))
                group = (group[start:] + group)[:room]
            names += group
            if (room := room - len(group)) <= 0:
                break
        known = filter(None, map(self._by_name.get, filter(None, names)))
        return list(dict.fromkeys((*known, *self._deal())))

    def _deal(self) -> list[Replica]:
        """The next few of a shuffled deck, so that every replica gets its turn."""
        if self._dealt >= len(self._deck):
            self._dealt = 0
            self._random.shuffle(self._deck)
        self._dealt += _SHORTLIST_OTHERS
        return self._deck[min(self._dealt, len(self._deck)) - _SHORTLIST_OTHERS : self._dealt]


class Router:
    """Picks a replica by one of the routing policies."""

    def __init__(self, tracker: PrefixTracker, handicaps: Handicaps) -> None:
        self._tracker, self._handicaps = tracker, handicaps
        self._load = LoadCost()
        self._reuse = ReuseRate()
        # Where each conversation last went, by its routing key or its session's hash.
        self._last_replica: LRUCache[int, str] = LRUCache(_MAX_CONVERSATIONS)
        self.set_members(())

    def set_members(self, replicas: Sequence[Replica]) -> None:
        """The replicas that take requests."""
        self._homes, self._shortlist = RendezvousHash(replicas), Shortlist(replicas)
        self._load.keep_only(replicas)

    def take_signals(self, replica: Replica, signals: Signals) -> None:
        self._load.take_signals(replica, signals)

    def shortlist(self, policy: str, demand: RoutingRequest) -> list[Replica]:
        """Where the request's conversation was, its homes, some that are warm, and some others."""
        prompt, home, handicaps = demand.prompt, self._homes.home, self._handicaps
        favourites: list[str | None] = []
        if demand.batch or (
            prompt and prompt.size > handicaps.long_tokens * self._tracker.bytes_per_token
        ):
            favourites += map(_name, handicaps.shunned[:_SHORTLIST_WARM])
        if policy == "prefix" and prompt and prompt.size:
            key = prompt.routing_key
            favourites += self._last_replica.get(key), home(key).name
            if prompt.prints.head_size:
                favourites.append(home(prompt.head_key).name)
            return self._shortlist.draw(favourites, self._tracker.recipients(prompt))
        if policy == "sticky" and demand.session:
            key = stable_hash(demand.session)
            favourites += self._last_replica.get(key), home(key).name
        return self._shortlist.draw(favourites, ())

    def pick(
        self, policy: str, free: Sequence[Replica], demand: RoutingRequest, now: float
    ) -> Replica:
        if policy == "random":
            return random.choice(free)
        if policy == "round_robin":
            return min(free, key=_last_dispatch)
        prompt, per_token = demand.prompt, self._tracker.bytes_per_token
        size, head = (prompt.size, prompt.prints.head_size) if prompt else (0, 0)
        per_request = request_cost(head / per_token)
        loads = self._load.weigh(free, size / per_token, per_request, now)
        handicaps, is_long = self._handicaps, False
        if handicaps.shunned or demand.batch or size / per_token > handicaps.long_tokens:
            warm = self._tracker.warm(prompt, now, [*map(_name, free)]) if prompt else {}
            uncached = [(size - warm.get(replica.name, 0)) / per_token for replica in free]
            is_long = min(uncached) > handicaps.long_tokens
            if (is_long or demand.batch) and not free[0].server.is_opaque:
                loads = self._plus_harm(free, loads, min(uncached), per_request * demand.batch)
            elif handicaps.shunned:
                lost = handicaps.of(free, uncached, now)  # weighed as a lost cache hit is
                loads = [load + _HIT_WEIGHT * each for load, each in zip(loads, lost, strict=True)]
        slack = _STAY_REQUESTS * per_request
        if policy == "prefix" and prompt and size:
            return self._by_prefix(prompt, free, loads, slack, now, has_home=not is_long)
        if policy == "sticky" and demand.session:
            return self._by_session(demand.session, free, loads, slack, (size - head) / per_token)
        return min(_cheapest(free, loads), key=_last_dispatch)

    def _plus_harm(
        self, free: Sequence[Replica], loads: list[float], tokens: float, per_victim: float
    ) -> list[float]:
        """A long prompt or a batch request avoids the replicas where it would hold others up."""
        victims = [*map(_interactive, free)]
        each = _HARM_WEIGHT * (tokens / max(1, *victims) + per_victim)
        costs = [
            (load + tokens) * replica.pace.slowness + each * count
            for replica, load, count in zip(free, loads, victims, strict=True)
        ]
        # Gateways gather them on the same replica: one that ordinary requests already avoid.
        avoided = [replica for replica in free if replica.pace.standstill_s] or free
        costs[free.index(avoided[self._homes.position(_GATHERING, avoided)])] -= tokens
        return costs

    def _by_prefix(
        self,
        prompt: Prompt,
        free: Sequence[Replica],
        loads: list[float],
        slack: float,
        now: float,
        has_home: bool,
    ) -> Replica:
        key, per_byte = prompt.routing_key, _HIT_WEIGHT / self._tracker.bytes_per_token
        names, last = [*map(_name, free)], self._last_replica.get(key)
        by_name = self._tracker.warm(prompt, now, [*names, last] if last else names)
        warm = [*map(by_name.get, names, repeat(0))]
        most, least = max(warm), min(warm)
        self._reuse.observe(prompt, most, least)

        # Another gateway may have sent this prefix already. If so, it went to the prefix's home.
        sharing, head = self._load.sharing, prompt.prints.head_size
        if least < (presumed := int(head * sharing)):
            home = self._homes.position(prompt.head_key, free)
            warm[home] = max(warm[home], presumed)
        # A long prompt has no home of its own, because gateways meet where those gather.
        if trust := has_home * sharing * self._reuse.confidence:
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
        worth = _HIT_WEIGHT * history
        stay = _position(self._last_replica.get(key), free)
        if stay is None:
            stay = self._homes.position(key, free)
            worth *= self._load.sharing
        sharers = sum(lease.demand.session == session for lease in free[stay].leases)
        loads[stay] -= (slack + worth) * crowd_discount(sharers)
        return self._settle(key, free, loads)

    def _settle(self, key: int, free: Sequence[Replica], costs: list[float]) -> Replica:
        """Take the cheapest, break a tie by the hash, and remember the choice."""
        cheapest = _cheapest(free, costs)
        chosen = cheapest[self._homes.position(key, cheapest)]
        self._last_replica[key] = chosen.name
        return chosen


def _less_hits(
    prompt: Prompt, free: Sequence[Replica], loads: list[float], warm: list[int], per_byte: float
) -> list[float]:
    """Each replica's load, less what its cached prefix saves."""
    costs = [load - size * per_byte for load, size in zip(loads, warm, strict=True)]
    best = costs.index(min(costs))
    if loads[best] == min(loads):
        return costs
    # The best one wins by its cache, which is worth less when many requests share the prefix.
    shared = shared_in_flight(prompt, free[best])
    worth = {size: discounted_bytes(size, shared) * per_byte for size in set(warm)}
    return [load - worth[size] for load, size in zip(loads, warm, strict=True)]


def _interactive(replica: Replica) -> float:
    """Other gateways' requests are taken to be interactive as often as ours are there."""
    batch = sum(lease.demand.batch for lease in replica.leases)
    return (replica.inflight + replica.others) * (1 - batch / (replica.inflight or 1))


def _cheapest(replicas: Sequence[Replica], costs: list[float]) -> list[Replica]:
    limit = min(costs) + _TIE_TOKENS
    return [replica for replica, cost in zip(replicas, costs, strict=True) if cost < limit]


def _position(name: str | None, replicas: Sequence[Replica]) -> int | None:
    names = [*map(_name, replicas)]
    return names.index(name) if name in names else None
