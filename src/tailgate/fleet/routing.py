"""Choosing among the replicas that have room. Costs are in prompt tokens to compute."""

import hashlib
import random
from collections.abc import Sequence

from tailgate.fleet.lease import Demand, Lease, Result
from tailgate.fleet.replica import Replica
from tailgate.prefix import PrefixTracker

_REQUEST_TOKENS = 500.0
_MASK = 2**64 - 1


class Router:
    def __init__(self, tracker: PrefixTracker) -> None:
        self._tracker = tracker
        self._random = random.Random()
        self._seeds: dict[str, int] = {}

    def set_members(self, replicas: Sequence[Replica]) -> None:
        """The replicas that take requests."""
        self._seeds = {replica.name: _seed(replica.name) for replica in replicas}

    def pick(self, policy: str, free: Sequence[Replica], demand: Demand, now: float) -> Replica:
        if len(free) == 1:
            return free[0]
        if policy == "random":
            return self._random.choice(free)
        if policy == "round_robin":
            return min(free, key=lambda replica: replica.dispatches)
        prompt, saved = demand.prompt, dict[str, float]()
        if policy == "prefix" and prompt is not None:
            per_token = self._tracker.bytes_per_token
            warm = self._tracker.warm(prompt, now)
            saved = {name: size / per_token for name, size in warm.items()}
            home = self._home(prompt.routing_key, free)
            saved[home] = saved.get(home, 0) + _REQUEST_TOKENS / 2
        elif policy == "sticky" and demand.session:
            saved[self._home(int(demand.session[:16], 16), free)] = 4 * _REQUEST_TOKENS
        return min(free, key=lambda r: (_load(r, now) - saved.get(r.name, 0), r.dispatches))

    def learn(self, lease: Lease, result: Result, now: float) -> None:
        """Called as each lease ends."""

    def _home(self, key: int, replicas: Sequence[Replica]) -> str:
        return max(
            replicas, key=lambda r: (self._seeds.get(r.name, 0) ^ key) * 0x9E3779B97F4A7C15 & _MASK
        ).name


def _seed(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def _load(replica: Replica, now: float) -> float:
    requests = replica.inflight
    if signals := replica.fresh_signals(now):
        at_engine = (signals.running or 0) + (signals.waiting or 0)
        requests += max(0, at_engine - replica.inflight_at_scrape)
    return replica.prefill_tokens + requests * _REQUEST_TOKENS
