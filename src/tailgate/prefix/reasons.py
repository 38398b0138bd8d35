"""Names why a request missed the cache."""

from typing import Literal

import msgspec

from tailgate.prefix.changes import Change
from tailgate.prefix.engines import Engines, Replica
from tailgate.prefix.index import Use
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

_TOKEN_SLACK = 0.08  # bytes map to tokens only roughly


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

    def was_lost(self, input_tokens: int, cached_tokens: int, block_tokens: int) -> bool:
        """Near one half, a miss may have found all that there was to find."""
        return cached_tokens + block_tokens <= (self.share - _TOKEN_SLACK) * input_tokens or (
            cached_tokens == 0 and self.share * input_tokens > block_tokens
        )


class History(msgspec.Struct, frozen=True, gc=False):
    """What was known at dispatch about the half of the prompt that decides hit or miss."""

    here: Reuse | None
    elsewhere: MissReason | None  # what to call a miss that only other replicas explain


def loss_reason(
    reuse: Reuse, engines: Engines, replica: Replica | None, kv_usage: float | None
) -> MissReason:
    """Why a replica no longer has what it was sent."""
    if reuse.use.cache.gone or replica is None:
        return "replica_restarted"
    if reuse.idle >= engines.ttl:
        return "expired"
    if engines.explains_eviction(replica, reuse.written, kv_usage):
        return "evicted"
    return "expired" if engines.may_have_expired(reuse.idle) else "unknown"


def miss(loss: MissReason | None, elsewhere: MissReason | None, change: Change | None) -> Verdict:
    """Weighs a loss on this replica against other replicas and a change in the prompt."""
    reason = "other_replica" if elsewhere == "other_replica" and not loss else loss or elsewhere
    if change and (reason is None or (change.may_void_all and reason == "unknown")):
        return Verdict("miss", "prefix_changed", change.part, change.offset)
    return Verdict("miss", reason or "first_seen")
