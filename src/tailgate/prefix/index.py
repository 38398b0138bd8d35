"""What each replica's cache probably holds, in bounded memory.

`WarmIndex` remembers which replica was sent which prefix. How long a prefix then lasts depends on
the cache: `Engines` knows that of our own, and `Providers` of the others. Both use what they are
told, and learn the rest from the usage that answers report.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, repeat
from typing import Protocol

from cachetools import LRUCache

from tailgate.prefix.fingerprints import DIGEST_SIZE, Fingerprints

_BUCKETS_PER_DOUBLING = 8
_BUCKET_MEMORY = 8.0  # observations: a flood of hits at one value must not drown the others
_FADE = 1 - 1 / _BUCKET_MEMORY
_MIN_EXCESS = 2.5  # losses past the threshold, over and above survivals there
_MIN_KEPT = 3
_SURVIVAL_WEIGHT = 2  # A loss has other causes too, so it proves less than a survival.
_SMALLEST_VALUE = 1e-3
_NEAR_THRESHOLD = 0.8  # a share of one, from which a loss is put down to it

USUAL_TTL_S = 300.0
_MINUTE_S = 60.0
_HOT_CALLS_A_MINUTE = 12  # OpenAI says that a machine takes about 15
_OVER_ANY_MINIMUM = 5000  # tokens; no model asks for more than 4,096 before it caches
_MAX_MODELS = 64
_MAX_STARTS = 4096

# The memory that each takes, as measured when a dict has the most room to spare.
_USE_BYTES = 720
_ENTRY_BYTES = 150

_SMALLEST_USUAL_BLOCK = 16
_COUNTS_TO_KNOW_BLOCK = 5
_REPEATS_TO_GIVE_UP = 3
_MAX_VOTES = 16
_FULL_KV_USAGE = 0.9
_USUAL_BYTES_PER_TOKEN = 4.0
# Beyond these, the tokens aren't the text's: images, a stored Response, or made-up usage.
_LEAST_BYTES_PER_TOKEN, _MOST_BYTES_PER_TOKEN = 0.5, 16.0
_KEPT_PER_ANSWER = 0.99  # of the fading sums of bytes and tokens
_LEAST_USABLE_SHARE = 0.25  # of a KV cache, beside the requests that are running


@dataclass(slots=True, eq=False)
class Cache:
    """One replica's cache, from one start of its engine to the next."""

    replica: str
    written: float = 0  # bytes it has had to compute and store
    capacity: float = math.inf  # a prefix is probably gone once this much was written after it
    last_answer_at: float = -math.inf
    gone: bool = False


@dataclass(slots=True, eq=False)
class Use:
    """One request on one replica. It holds the checkpoints that no later one there has reached."""

    cache: Cache
    digests: bytes
    size: int
    at: float
    written: float  # `cache.written` at the time
    answer_bytes: float = 0
    held: int = 0  # checkpoints
    withdrawn: bool = False
    displaced: "list[Run] | None" = field(default_factory=list)  # None once it has finished
    provider_call: "ProviderCall | None" = None

    @property
    def in_flight(self) -> bool:
        return self.displaced is not None

    @property
    def overwritten(self) -> bool:
        return self.cache.written - self.written > self.cache.capacity

    def is_warm(self, since: float) -> bool:
        cache = self.cache
        return (
            cache.written - self.written <= cache.capacity and self.at >= since and not cache.gone
        )

    def split_digests(self) -> list[bytes]:
        return [self.digests[i : i + DIGEST_SIZE] for i in range(0, len(self.digests), DIGEST_SIZE)]


Run = tuple[int, int, Use]  # a use's first checkpoint and one past its last
Holders = dict[str, Use]
_NOBODY: Holders = {}


class WarmIndex:
    """Maps each checkpoint to the latest use of it on each replica.

    Consecutive checkpoints with the same holders share one dict, like an edge of a radix tree. So
    a system prompt that is warm on 100 replicas costs 100 steps, not 100 for each checkpoint.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._holders: dict[bytes, Holders] = {}
        self._uses: OrderedDict[Use, None] = OrderedDict()
        self.bytes_used = 0

    def matches(
        self, prints: Fingerprints, since: float = -math.inf, among: Sequence[str] | None = None
    ) -> dict[str, int]:
        """Bytes that are probably cached, by replica. Uses before `since` have expired."""
        found: dict[str, int] = {}
        for depth, holders in self._edges(prints):
            offset, following = _interval(prints, depth)
            for replica in holders if among is None else filter(holders.__contains__, among):
                if replica not in found and (use := holders[replica]).is_warm(since):
                    # One that ended before the next checkpoint is most likely an earlier turn.
                    found[replica] = use.size if use.size < following else offset
        return found

    def holders_by_depth(self, prints: Fingerprints) -> list[Holders]:
        """Who was ever sent each stretch of the prompt, the furthest stretch first."""
        return [holders for _, holders in self._edges(prints)]

    def uses_on(self, prints: Fingerprints, replica: str) -> list[tuple[int, Use]]:
        """Each stretch of the prompt that the replica was ever sent: its end and latest use."""
        stretches: list[tuple[int, Use]] = []
        deeper = None
        for depth, holders in self._edges(prints):
            use = holders.get(replica)
            if use and use is not deeper:
                deeper = use
                offset, following = _interval(prints, depth)
                end = use.size if use.size < following else (offset + following) // 2
                stretches.append((end, use))
        return stretches[::-1]

    def holders_of(self, prints: Fingerprints, length: int) -> Holders:
        """The latest use on each replica that shared about `length` bytes, however long ago."""
        depth = bisect_left(prints.offsets, length)
        if depth == len(prints.offsets):
            return _NOBODY
        certain = self._holders.get(prints.digests[depth], _NOBODY)
        nearly = self._holders.get(prints.digests[depth - 1], _NOBODY) if depth else _NOBODY
        if len(nearly) == len(certain):
            return certain
        offset, following = _interval(prints, depth - 1)
        close = length - offset < following - length
        return {
            replica: use
            for replica, use in nearly.items()
            if use.size >= length and (close or use.size < following)
        } | certain

    def note(self, prints: Fingerprints, cache: Cache, now: float) -> Use:
        use = Use(cache, b"".join(prints.digests), prints.size, now, cache.written)
        if prints.digests:
            use.displaced = self._assign(prints.digests, use)
        while self.bytes_used > self._max_bytes:
            self._remove(next(iter(self._uses)))
        return use

    def confirm(self, use: Use, now: float) -> None:
        """An engine's blocks start to age when the request ends."""
        use.at, use.written, use.displaced = now, use.cache.written, None
        use.cache.last_answer_at = now

    def withdraw(self, use: Use) -> None:
        """Undoes `note`, for an attempt that computed nothing."""
        use.withdrawn = True
        use.displaced = _standing(use.displaced or [])
        if not use.held:
            return
        self._remove(use)
        digests, replica = use.split_digests(), use.cache.replica
        for first, last, earlier in use.displaced:
            vacant = [d for d in digests[first:last] if replica not in self._holders.get(d, ())]
            if vacant:
                self._assign(vacant, earlier)

    def _edges(self, prints: Fingerprints) -> list[tuple[int, Holders]]:
        """Each run of checkpoints with the same holders, by its last one. The furthest is first."""
        edges = []
        depth = -1
        for holders, run in groupby(map(self._holders.get, prints.digests)):
            if holders is None:
                break
            depth += len(list(run))
            edges.append((depth, holders))
        return edges[::-1]

    def _assign(self, digests: Sequence[bytes], use: Use) -> list[Run]:
        replica, table = use.cache.replica, self._holders
        runs: list[tuple[int, Use | None]] = []
        assigned: list[Holders] = []
        for holders, run in groupby(map(table.get, digests, repeat(_NOBODY))):
            runs.append((len(assigned), holders.get(replica)))
            assigned += [{**holders, replica: use}] * len(list(run))
        table.update(zip(digests, assigned, strict=True))
        self._hold(use, len(digests))
        displaced = []
        last = len(digests)
        for first, earlier in reversed(runs):
            if earlier:
                self._hold(earlier, first - last)
                displaced.append((first, last, earlier))
            last = first
        return displaced

    def _remove(self, use: Use) -> None:
        replica, table = use.cache.replica, self._holders
        for digest in use.split_digests():
            holders = table.get(digest)
            if holders is None:
                continue
            if holders.get(replica) is use:
                del holders[replica]  # in place: right for every checkpoint that shares the dict
            if not holders:
                del table[digest]
        self._hold(use, -use.held)

    def _hold(self, use: Use, entries: int) -> None:
        if not use.held:
            self._uses[use] = None
            self.bytes_used += _USE_BYTES + len(use.digests)
        use.held += entries
        self.bytes_used += _ENTRY_BYTES * entries
        if not use.held:
            del self._uses[use]
            self.bytes_used -= _USE_BYTES + len(use.digests)


def _interval(prints: Fingerprints, depth: int) -> tuple[int, int]:
    return prints.offsets[depth], prints.offsets[min(depth + 1, len(prints.offsets) - 1)]


def _standing(runs: list[Run]) -> list[Run]:
    """Replaces each withdrawn use by those that it had displaced."""
    standing = []
    while runs:
        first, last, use = run = runs.pop()
        if use.withdrawn:
            clipped = ((max(a, first), min(b, last), u) for a, b, u in use.displaced or ())
            runs += [run for run in clipped if run[0] < run[1]]
        else:
            standing.append(run)
    return standing


class EvictionThreshold:
    """Learns from hits and misses the point past which a cache no longer has a prefix.

    `at` is the value that best parts kept from lost, or infinity while none does.
    """

    def __init__(self) -> None:
        self.at = math.inf
        self._buckets: dict[int, list[float]] = {}  # [kept, lost]

    def observe(self, value: float, lost: bool) -> None:
        bucket = math.floor(math.log2(max(value, _SMALLEST_VALUE)) * _BUCKETS_PER_DOUBLING)
        counts = self._buckets.setdefault(bucket, [0.0, 0.0])
        if counts[0] + counts[1] >= _BUCKET_MEMORY:
            counts[:] = counts[0] * _FADE, counts[1] * _FADE
        counts[lost] += 1
        if lost != (value >= self.at):
            self._fit()

    def _fit(self) -> None:
        self.at = math.inf
        kept_below = sum(kept for kept, _ in self._buckets.values())
        excess, best = 0.0, _MIN_EXCESS
        for bucket, (kept, lost) in sorted(self._buckets.items(), reverse=True):
            excess += lost - _SURVIVAL_WEIGHT * kept
            kept_below -= kept
            if excess > best and kept_below >= _MIN_KEPT:
                best, self.at = excess, 2 ** (bucket / _BUCKETS_PER_DOUBLING)


@dataclass(slots=True)
class EngineState:
    """What is known of one replica's engine since it started."""

    cache: Cache
    eviction: EvictionThreshold  # in bytes written; shared by replicas of one capacity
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
    """The caches of a pool's own engines: their block size, capacity and time to live."""

    def __init__(self, ttl: float | None, min_tokens: int | None) -> None:
        self._told_ttl = ttl or None
        self._told_min_tokens = min_tokens
        self._replicas: dict[str, EngineState] = {}
        self._evictions: dict[int | None, EvictionThreshold] = {}
        self._expiry = EvictionThreshold()
        self._votes_for_expiry = 0
        self._bytes, self._tokens = _USUAL_BYTES_PER_TOKEN, 1.0
        self.bytes_per_token = _USUAL_BYTES_PER_TOKEN
        self._block = 0
        self._cached_counts: set[int] = set()

    def replica(self, name: str) -> EngineState:
        if name not in self._replicas:
            self._replicas[name] = EngineState(Cache(name), self._eviction_threshold(None))
        return self._replicas[name]

    def serving(self, cache: Cache) -> EngineState | None:
        return None if cache.gone else self._replicas[cache.replica]

    def set_capacity(self, name: str, tokens: int | None) -> None:
        replica = self.replica(name)
        replica.capacity_tokens, replica.eviction = tokens, self._eviction_threshold(tokens)
        self.update_capacity(replica)

    def forget(self, name: str) -> EngineState | None:
        replica = self._replicas.pop(name, None)
        if replica:
            replica.cache.gone = True
        return replica

    def _eviction_threshold(self, capacity_tokens: int | None) -> EvictionThreshold:
        if capacity_tokens not in self._evictions:
            in_use = {replica.capacity_tokens for replica in self._replicas.values()} | {None}
            self._evictions = {
                k: threshold for k, threshold in self._evictions.items() if k in in_use
            }
            self._evictions[capacity_tokens] = EvictionThreshold()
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
        """A learnt TTL counts only if idle time predicts losses better than bytes written do."""
        if self._told_ttl is not None:
            return self._told_ttl
        return self._expiry.at if self._votes_for_expiry > 0 else math.inf

    def saw_usage(self, prompt_bytes: int, input_tokens: int, cached_tokens: int | None) -> None:
        self._bytes = self._bytes * _KEPT_PER_ANSWER + prompt_bytes
        self._tokens = self._tokens * _KEPT_PER_ANSWER + input_tokens
        ratio = self._bytes / self._tokens
        self.bytes_per_token = min(max(ratio, _LEAST_BYTES_PER_TOKEN), _MOST_BYTES_PER_TOKEN)
        if cached_tokens:
            self._block = math.gcd(self._block, cached_tokens)
            if len(self._cached_counts) < _COUNTS_TO_KNOW_BLOCK:
                self._cached_counts.add(cached_tokens)

    def saw_reuse(self, replica: EngineState, idle: float, written: float, lost: bool) -> None:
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

    def update_capacity(self, replica: EngineState) -> None:
        learnt = replica.eviction.at
        if replica.capacity_tokens:
            # A threshold far below the stated capacity has some other cause.
            told = replica.capacity_tokens * self.bytes_per_token
            is_plausible = told * _LEAST_USABLE_SHARE <= learnt < math.inf
            replica.cache.capacity = learnt if is_plausible else told
        else:
            replica.cache.capacity = learnt if self._votes_for_expiry <= 0 else math.inf

    def explains_eviction(
        self, replica: EngineState, written: float, kv_usage: float | None
    ) -> bool:
        if kv_usage is not None and kv_usage >= _FULL_KV_USAGE:
            return True
        if replica.capacity_tokens:
            return self.was_overwritten(replica, written, share=(1 - (kv_usage or 0)) / 2)
        return written >= replica.eviction.at / 2

    def may_have_expired(self, idle: float) -> bool:
        """Whether idle time explains a loss that memory pressure doesn't."""
        return self._told_ttl is None and idle >= self._expiry.at * _NEAR_THRESHOLD

    def was_overwritten(self, replica: EngineState, written: float, share: float = 1) -> bool:
        """Whether that much fills a share of the capacity we were told."""
        tokens = replica.capacity_tokens
        return tokens is not None and written >= tokens * self.bytes_per_token * share


class CacheRequest(Protocol):
    """What a request asks of a provider's cache. `wire.request.CacheRequest` has the details."""

    @property
    def needs_breakpoints(self) -> bool: ...
    @property
    def min_tokens(self) -> int: ...
    @property
    def head_ttl_s(self) -> float | None: ...
    @property
    def body_ttl_s(self) -> float | None: ...
    @property
    def marks_system(self) -> bool: ...
    @property
    def marks_end(self) -> bool: ...
    @property
    def most_blocks(self) -> int: ...
    @property
    def key(self) -> int: ...


@dataclass(slots=True)
class ProviderCall:
    """One request whose answer has begun, which is when a provider's TTL starts."""

    asked: CacheRequest
    at: float
    hot: bool
    head: bytes  # the fingerprint at the last breakpoint of tools and system prompt
    head_bytes: int
    whole_head: bytes
    messages: int
    messages_hash: int
    stored_bytes: float | None = None  # up to its last breakpoint, once usage has said
    stored_to_end: bool = True


@dataclass(slots=True)
class ModelRules:
    """How a provider's cache treats one model, as far as its answers have shown."""

    least_cached: float = math.inf  # the shortest prefix that was ever read or written
    most_refused: int = 0  # the longest that was marked for caching, and not written
    needs_no_breakpoints: bool = False  # as at some providers that copy Anthropic's API
    expiry: dict[float, EvictionThreshold] = field(default_factory=dict)  # by the TTL asked for

    def min_tokens(self, usual: int) -> float:
        return min(max(usual, self.most_refused + 1), self.least_cached)

    @property
    def never_caches(self) -> bool:
        return self.most_refused >= _OVER_ANY_MINIMUM and self.least_cached == math.inf

    def threshold(self, ttl_s: float) -> EvictionThreshold:
        return self.expiry.setdefault(ttl_s, EvictionThreshold())

    def has_expired(self, idle: float, ttl_s: float) -> bool:
        return idle >= min(ttl_s, self.threshold(ttl_s).at * _NEAR_THRESHOLD)


class Providers:
    """The caches of providers, which follow rules where an engine has memory."""

    def __init__(self) -> None:
        self._models: LRUCache[str, ModelRules] = LRUCache(_MAX_MODELS)
        self._calls: LRUCache[tuple[bytes, int], tuple[float, ...]] = LRUCache(_MAX_STARTS)

    def rules(self, model: str) -> ModelRules:
        if (rules := self._models.get(model)) is None:
            rules = self._models[model] = ModelRules()
        return rules

    def count_call(self, start: tuple[bytes, int], now: float) -> bool:
        """Whether calls with this start of a prompt and cache key are too many for one machine."""
        calls = (*(self._calls.get(start) or ()), now)[-_HOT_CALLS_A_MINUTE:]
        self._calls[start] = calls
        return len(calls) == _HOT_CALLS_A_MINUTE and now - calls[0] <= _MINUTE_S
