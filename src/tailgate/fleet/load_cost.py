"""What a replica's load would cost one more request, in prompt tokens to compute."""

import math
from collections.abc import Sequence

from tailgate.fleet.replica import FRESH_S, Replica
from tailgate.fleet.signals import Signals

# A request that is only writing its answer delays nobody's first token by much. This is enough
# to even out the batches, and too little to outweigh a long prompt that is waiting.
_REQUEST_TOKENS = 300.0
# A system prompt is stored once, but each request reads all of it for every token it writes.
_READ_SHARE = 0.25

_KEPT_PER_SAMPLE = 0.998


def request_cost(system_tokens: float) -> float:
    """Of each request in flight, to one whose system prompt and tools are that long."""
    return _REQUEST_TOKENS + _READ_SHARE * system_tokens


class LoadCost:
    """Our own requests are known exactly. Other gateways' show only in the engines' signals."""

    def __init__(self) -> None:
        # By replica, at its last scrape: others' requests, their prefill, and free KV tokens.
        self._scraped: dict[Replica, tuple[int, float, float]] = {}
        self._mean_prompt_tokens = 0.0
        # Fading sums over scrapes.
        self._own_requests = self._own_prefill_tokens = self._other_requests = 0.0

    @property
    def company(self) -> float:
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
        others = max(0, at_engine - replica.inflight)
        kept = _KEPT_PER_SAMPLE
        self._own_requests = self._own_requests * kept + replica.inflight
        self._own_prefill_tokens = self._own_prefill_tokens * kept + replica.prefill_tokens
        self._other_requests = self._other_requests * kept + others

        prefill = 0.0
        if others:  # taken to be like ours: as often in prefill, and as long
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
        self._mean_prompt_tokens += (tokens - self._mean_prompt_tokens) / 64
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
