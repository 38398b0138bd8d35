"""What is known of a pool's engines: told where possible, else learnt from reported usage."""

import math
from dataclasses import dataclass, field

from tailgate.prefix.cliff import Cliff
from tailgate.prefix.index import Cache

_SMALLEST_USUAL_BLOCK = 16
_COUNTS_TO_KNOW_BLOCK = 5
_REPEATS_TO_GIVE_UP = 3
_MAX_MODELS = 64
_MAX_VOTES = 16
_FULL_KV_USAGE = 0.9


@dataclass(slots=True)
class Replica:
    cache: Cache
    eviction: Cliff  # in bytes written; shared by replicas of one capacity
    capacity_tokens: int | None = None
    # By model: repeats in a row that found nothing cached, or -1 once anything was.
    cold_repeats: dict[str, int] = field(default_factory=dict)

    def never_caches(self, model: str) -> bool:
        return self.cold_repeats.get(model, 0) >= _REPEATS_TO_GIVE_UP

    def saw_cached(self, model: str) -> None:
        self._count(model, -1)

    def saw_cold_repeat(self, model: str) -> None:
        if (count := self.cold_repeats.get(model, 0)) >= 0:
            self._count(model, count + 1)

    def _count(self, model: str, count: int) -> None:
        if model in self.cold_repeats or len(self.cold_repeats) < _MAX_MODELS:
            self.cold_repeats[model] = count


class Engines:
    def __init__(self, ttl: float | None, min_tokens: int | None) -> None:
        self._told_ttl = ttl or None
        self._told_min_tokens = min_tokens
        self._replicas: dict[str, Replica] = {}
        self._evictions: dict[int | None, Cliff] = {}
        self._expiry = Cliff()
        self._votes_for_expiry = 0
        self._bytes, self._tokens = 4.0, 1.0
        self.bytes_per_token = 4.0
        self._block = 0
        self._cached_counts: set[int] = set()

    def replica(self, name: str) -> Replica:
        if name not in self._replicas:
            self._replicas[name] = Replica(Cache(name), self._eviction_cliff(None))
        return self._replicas[name]

    def serving(self, cache: Cache) -> Replica | None:
        return None if cache.gone else self._replicas[cache.replica]

    def set_capacity(self, name: str, tokens: int | None) -> None:
        replica = self.replica(name)
        replica.capacity_tokens, replica.eviction = tokens, self._eviction_cliff(tokens)
        self.update_capacity(replica)

    def forget(self, name: str) -> Replica | None:
        replica = self._replicas.pop(name, None)
        if replica:
            replica.cache.gone = True
        return replica

    def _eviction_cliff(self, capacity_tokens: int | None) -> Cliff:
        if capacity_tokens not in self._evictions:
            in_use = {replica.capacity_tokens for replica in self._replicas.values()} | {None}
            self._evictions = {k: cliff for k, cliff in self._evictions.items() if k in in_use}
            self._evictions[capacity_tokens] = Cliff()
        return self._evictions[capacity_tokens]

    @property
    def block_tokens(self) -> int:
        """Engines cache whole blocks, so every cached count is a multiple of the block size."""
        known = len(self._cached_counts) >= _COUNTS_TO_KNOW_BLOCK
        return self._block if known else _SMALLEST_USUAL_BLOCK

    @property
    def min_tokens(self) -> int:
        """The shortest prompt that can hit: one block, and a last token that is always computed."""
        return self._told_min_tokens or max(self.block_tokens, _SMALLEST_USUAL_BLOCK) + 1

    def share_to_hit(self, tokens: float) -> float:
        """Half of a prompt, rounded up to whole blocks."""
        block = self.block_tokens
        return min(math.ceil(tokens / 2 / block) * block / tokens, 1) if tokens else 1

    @property
    def ttl(self) -> float:
        """A learnt one counts only if idle time predicts losses better than bytes written do."""
        if self._told_ttl is not None:
            return self._told_ttl
        return self._expiry.at if self._votes_for_expiry > 0 else math.inf

    def saw_usage(self, prompt_bytes: int, input_tokens: int, cached_tokens: int | None) -> None:
        self._bytes = self._bytes * 0.99 + prompt_bytes
        self._tokens = self._tokens * 0.99 + input_tokens
        # Beyond these, the tokens aren't the text's: images, a stored Response, or made-up usage.
        self.bytes_per_token = min(max(self._bytes / self._tokens, 0.5), 16.0)
        if cached_tokens:
            self._block = math.gcd(self._block, cached_tokens)
            if len(self._cached_counts) < _COUNTS_TO_KNOW_BLOCK:
                self._cached_counts.add(cached_tokens)

    def saw_reuse(self, replica: Replica, idle: float, written: float, lost: bool) -> None:
        """A prefix came back after `idle` seconds, in which `written` other bytes were stored."""
        by_age, by_bytes = idle >= self._expiry.at, written >= replica.eviction.at
        if by_age != by_bytes:
            vote = 1 if by_age == lost else -1
            votes = self._votes_for_expiry + vote
            self._votes_for_expiry = max(-_MAX_VOTES, min(votes, _MAX_VOTES))
        if not (lost and self.was_overwritten(replica, written)):
            self._expiry.observe(idle, lost)
        if not (lost and self._told_ttl is not None and idle >= self._told_ttl):
            replica.eviction.observe(written, lost)

    def update_capacity(self, replica: Replica) -> None:
        learnt = replica.eviction.at
        if replica.capacity_tokens:
            # Running requests leave less than all of it, but a far lower cliff is something else.
            told = replica.capacity_tokens * self.bytes_per_token
            replica.cache.capacity = learnt if told / 4 <= learnt < math.inf else told
        else:
            replica.cache.capacity = learnt if self._votes_for_expiry <= 0 else math.inf

    def explains_eviction(self, replica: Replica, written: float, kv_usage: float | None) -> bool:
        if kv_usage is not None and kv_usage >= _FULL_KV_USAGE:
            return True
        if replica.capacity_tokens:
            return self.was_overwritten(replica, written, share=(1 - (kv_usage or 0)) / 2)
        return written >= replica.eviction.at / 2

    def may_have_expired(self, idle: float) -> bool:
        """For a loss that memory pressure doesn't explain: the cliff needs no votes then."""
        return self._told_ttl is None and idle >= self._expiry.at * 0.8

    def was_overwritten(self, replica: Replica, written: float, share: float = 1) -> bool:
        """Whether that much fills a share of the capacity we were told."""
        tokens = replica.capacity_tokens
        return tokens is not None and written >= tokens * self.bytes_per_token * share
