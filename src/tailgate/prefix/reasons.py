"""Names why a request missed the cache."""

from typing import Literal

import msgspec

from tailgate.prefix.engines import Engines, Replica
from tailgate.prefix.index import Holders, Use
from tailgate.record import CacheResult

MissReason = Literal[
    "first_seen",
    "too_short",
    "never_caches",
    "prefix_changed",
    "expired",
    "evicted",
    "replica_restarted",
    "other_replica",
    "unknown",
]

_TOKEN_SLACK = 0.05  # bytes map to tokens only roughly


class Verdict(msgspec.Struct, frozen=True):
    """The Record's fields of the same names."""

    cache: CacheResult
    miss_reason: MissReason | None = None
    changed_part: str | None = None
    changed_offset: int | None = None


class Reuse(msgspec.Struct, frozen=True, gc=False):
    """The replica had been sent at least half of this prompt before."""

    use: Use
    share: float
    idle: float
    written: float  # bytes stored on the replica since

    @classmethod
    def of(cls, earlier: Use, share: float, now: float) -> "Reuse":
        if earlier.in_flight:
            return cls(earlier, share, 0, 0)
        return cls(earlier, share, now - earlier.at, earlier.cache.written - earlier.written)

    def was_lost(self, input_tokens: int, cached_tokens: int, block_tokens: int) -> bool:
        """Near one half, a miss may have found all that there was to find."""
        return cached_tokens + block_tokens <= (self.share - _TOKEN_SLACK) * input_tokens


class History(msgspec.Struct, frozen=True, gc=False):
    """What was known at dispatch about the half of the prompt that decides hit or miss."""

    here: Reuse | None
    elsewhere: MissReason | None  # what to call a miss that only other replicas explain


def loss_reason(
    reuse: Reuse, engines: Engines, replica: Replica | None, kv_usage: float | None
) -> MissReason:
    """Why a replica no longer has what it was sent."""
    if reuse.use.cache.gone or replica is None:
        return "evicted" if reuse.written > reuse.use.cache.capacity else "replica_restarted"
    if reuse.idle >= engines.ttl:
        return "expired"
    if engines.explains_eviction(replica, reuse.written, kv_usage):
        return "evicted"
    return "expired" if engines.may_have_expired(reuse.idle) else "unknown"


def fate_elsewhere(holders: Holders, replica: str, since: float) -> MissReason | None:
    """Routing is to blame only if another replica still has the prefix."""
    latest = None
    for name, use in holders.items():
        if name != replica:
            if use.is_warm(since):
                return "other_replica"
            if latest is None or use.at > latest.at:
                latest = use
    if latest is None:
        return None
    if latest.cache.gone:
        return "evicted" if latest.overwritten else "replica_restarted"
    return "expired" if latest.at < since else "evicted"
