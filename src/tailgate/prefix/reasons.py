"""Names why a request missed the cache."""

from dataclasses import dataclass, field

import msgspec

from tailgate.prefix.engines import Engines, Replica
from tailgate.prefix.index import Holders, Use
from tailgate.prefix.prompt import Prompt
from tailgate.record import CacheResult, MissReason, cache_result

TOKEN_SLACK = 0.04  # of a prompt: bytes map to tokens only roughly
_MAX_ADDED_TOKENS = 512  # by a chat template


@dataclass(slots=True)
class Verdict:
    """The Record's fields of the same names."""

    cache: CacheResult
    miss_reason: MissReason | None = None
    changed_part: str | None = None
    changed_offset: int | None = None
    warm_bytes: int | None = field(default=None, compare=False)  # as expected at dispatch


class Stretch(msgspec.Struct, frozen=True, gc=False):
    """A run of the prompt that the replica had been sent before, as things stood at dispatch."""

    end: float  # as a share of the prompt
    use: Use
    idle: float
    written: float  # bytes stored on the replica since

    @classmethod
    def of(cls, end: float, use: Use, now: float) -> "Stretch":
        if use.in_flight:
            return cls(end, use, 0, 0)
        return cls(end, use, now - use.at, use.cache.written - use.written)

    def reach(self, prompt: Prompt) -> float:
        """Like `end`, with the answer to an earlier turn, which the engine has cached as well."""
        is_whole_turn = round(self.end * prompt.size) == self.use.size
        return self.end + (self.use.answer_bytes / prompt.size if is_whole_turn else 0)


class History(msgspec.Struct, frozen=True, gc=False):
    """What was known at dispatch."""

    stretches: list[Stretch]
    needed: float  # the share of the prompt that a hit takes
    elsewhere: MissReason | None  # what to call a miss that only other replicas explain


class Usage(msgspec.Struct, frozen=True, gc=False):
    input_tokens: int
    cached_tokens: int
    kv_usage: float | None
    written_tokens: int | None = None


def judge(
    prompt: Prompt, history: History, usage: Usage, engines: Engines, replica: Replica | None
) -> Verdict:
    """`replica` is None if it has restarted or left since it was sent the prompt."""
    if cache_result(usage.input_tokens, usage.cached_tokens) == "hit":
        return Verdict("hit")
    if replica and replica.never_caches(prompt.model):
        return Verdict("miss", "never_caches")
    if usage.input_tokens < engines.min_tokens:
        return Verdict("miss", "too_short")
    if is_out_of_sight(prompt, usage):
        return Verdict("miss", "unknown")
    _, lost = edge_of_hit(history, usage, engines)
    if lost:
        return Verdict("miss", _loss_reason(lost, usage, engines, replica))
    return without_a_loss(prompt, history, usage, engines)


def judge_by_fingerprints(
    prompt: Prompt, history: History, input_tokens: int, engines: Engines
) -> Verdict:
    """For an engine that doesn't say what it found cached, such as vLLM on its stock flags.

    A replica can't have what it wasn't sent since it started, so such a miss gets its reason.
    Whether it kept what it was sent is unknown, so nothing is called a hit.
    """
    usage = Usage(input_tokens, 0, None)
    if is_out_of_sight(prompt, usage):
        return Verdict("unknown")
    if input_tokens < engines.min_tokens:
        return Verdict("unknown", "too_short")
    enough = [s.use for s in history.stretches if s.reach(prompt) >= history.needed]
    if not enough:
        verdict = without_a_loss(prompt, history, usage, engines)
        verdict.cache = "unknown"
        return verdict
    if all(use.cache.gone for use in enough):
        return Verdict("unknown", _fate_before_restart(enough[0], engines.ttl))
    return Verdict("unknown")


def is_out_of_sight(prompt: Prompt, usage: Usage) -> bool:
    """Most of it isn't in the request, as with a stored Response."""
    return usage.input_tokens > prompt.size + _MAX_ADDED_TOKENS


def without_a_loss(prompt: Prompt, history: History, usage: Usage, engines: Engines) -> Verdict:
    """A miss on a replica that never had enough of the prompt."""
    if history.elsewhere:
        return Verdict("miss", history.elsewhere)
    if change := prompt.change(engines.share_to_hit(usage.input_tokens)):
        return Verdict("miss", "prefix_changed", change.part, change.offset)
    return Verdict("miss", "first_seen")


def learn(model: str, history: History, usage: Usage, engines: Engines, replica: Replica) -> None:
    """Tells `engines` what was kept and what was lost."""
    if usage.cached_tokens:
        replica.saw_cached(model)
    if usage.input_tokens < engines.min_tokens or replica.never_caches(model):
        return
    kept, lost = edge_of_hit(history, usage, engines)
    if kept and not kept.use.cache.gone:
        engines.saw_reuse(replica, kept.idle, kept.written, lost=False)
    if lost and not lost.use.cache.gone:
        engines.saw_reuse(replica, lost.idle, lost.written, lost=True)
        if not usage.cached_tokens and _loss_reason(lost, usage, engines, replica) == "unknown":
            replica.saw_cold_repeat(model)


def fate_elsewhere(holders: Holders, replica: str, now: float, ttl: float) -> MissReason | None:
    """Routing is to blame only if another replica still has the prefix."""
    latest = None
    for name, use in holders.items():
        if name != replica:
            if use.is_warm(now - ttl):
                return "other_replica"
            if latest is None or use.at > latest.at:
                latest = use
    if latest is None:
        return None
    if latest.cache.gone:
        return _fate_before_restart(latest, ttl)
    return "expired" if now - latest.at >= ttl else "evicted"


def edge_of_hit(
    history: History, usage: Usage, engines: Engines
) -> tuple[Stretch | None, Stretch | None]:
    """The last stretch that the engine clearly had, and the one whose loss decides the miss."""
    found = usage.cached_tokens / usage.input_tokens
    doubt = engines.block_tokens / usage.input_tokens + TOKEN_SLACK
    kept, start = None, 0.0
    for stretch in history.stretches:
        if stretch.end >= max(found + doubt, history.needed):
            return kept, stretch
        if found >= start + doubt:
            kept = stretch
        start = stretch.end
    return kept, None


def _loss_reason(
    lost: Stretch, usage: Usage, engines: Engines, replica: Replica | None
) -> MissReason:
    if lost.use.cache.gone or replica is None:
        return _fate_before_restart(lost.use, engines.ttl)
    if lost.idle >= engines.ttl:
        written_before_expiry = lost.written * engines.ttl / lost.idle
        return "evicted" if engines.was_overwritten(replica, written_before_expiry) else "expired"
    if engines.explains_eviction(replica, lost.written, usage.kv_usage):
        return "evicted"
    return "expired" if engines.may_have_expired(lost.idle) else "unknown"


def _fate_before_restart(use: Use, ttl: float) -> MissReason:
    """A restart is not to blame for what was already gone."""
    if use.cache.last_answer_at - use.at >= ttl:
        return "expired"
    return "evicted" if use.overwritten else "replica_restarted"
