"""Why a request missed the cache.

We hold what the replica had been sent before, its `History`, against what it says was cached. A
prefix that it had and lost was evicted, expired or gone with a restart. One that it never had went
to another replica, changed, or is new. A provider is judged by its published rules instead.
"""

from dataclasses import dataclass, field

import msgspec

from tailgate.prefix.fingerprints import BODY, Prompt
from tailgate.prefix.index import (
    USUAL_TTL_S,
    CacheRequest,
    Engines,
    EngineState,
    Holders,
    ModelRules,
    ProviderCall,
    Providers,
    Use,
)
from tailgate.record import CacheResult, MissReason, cache_result

TOKEN_SLACK = 0.04  # of a prompt: bytes map to tokens only roughly
_MAX_ADDED_TOKENS = 512  # by a chat template

_PROVIDER_ROUTING_BYTES = 1024  # OpenAI routes by about the first 256 tokens
_LOOK_BACK_BLOCKS = 20  # Anthropic looks this far back from a breakpoint for an earlier one
_HIT_SHARE = 0.5  # of a prompt
_BREAKPOINT_SLACK = 3 * TOKEN_SLACK  # its place in bytes is itself worked out from tokens
_CLOSING_TOKENS = 8  # a chat template adds these even after a breakpoint on the last block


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
    prompt: Prompt, history: History, usage: Usage, engines: Engines, replica: EngineState | None
) -> Verdict:
    """The verdict for an engine that says what it found cached.

    `replica` is None if it has restarted or left since it was sent the prompt.
    """
    if cache_result(usage.input_tokens, usage.cached_tokens) == "hit":
        return Verdict("hit")
    if replica and replica.never_caches(prompt.model):
        return Verdict("miss", "never_caches")
    if usage.input_tokens < engines.min_tokens:
        return Verdict("miss", "too_short")
    if _is_out_of_sight(prompt, usage):
        return Verdict("miss", "unknown")
    _, lost = _edge_of_hit(history, usage, engines)
    if lost:
        return Verdict("miss", _loss_reason(lost, usage, engines, replica))
    return _never_had_it(prompt, history, usage, engines)


def judge_by_fingerprints(
    prompt: Prompt, history: History, input_tokens: int, engines: Engines
) -> Verdict:
    """For an engine that doesn't say what it found cached, such as vLLM on its stock flags.

    A replica can't have what it wasn't sent since it started, so such a miss gets its reason.
    Whether it kept what it was sent is unknown, so nothing is called a hit.
    """
    usage = Usage(input_tokens, 0, None)
    if _is_out_of_sight(prompt, usage):
        return Verdict("unknown")
    if input_tokens < engines.min_tokens:
        return Verdict("unknown", "too_short")
    enough = [s.use for s in history.stretches if s.reach(prompt) >= history.needed]
    if not enough:
        verdict = _never_had_it(prompt, history, usage, engines)
        verdict.cache = "unknown"
        return verdict
    if all(use.cache.gone for use in enough):
        return Verdict("unknown", _fate_before_restart(enough[0], engines.ttl))
    return Verdict("unknown")


def _is_out_of_sight(prompt: Prompt, usage: Usage) -> bool:
    """Whether most of the prompt isn't in the request, as with a stored Response."""
    return usage.input_tokens > prompt.size + _MAX_ADDED_TOKENS


def _never_had_it(prompt: Prompt, history: History, usage: Usage, engines: Engines) -> Verdict:
    """A miss on a replica that never had enough of the prompt."""
    if history.elsewhere:
        return Verdict("miss", history.elsewhere)
    if change := prompt.change(engines.share_to_hit(usage.input_tokens)):
        return Verdict("miss", "prefix_changed", change.part, change.offset)
    return Verdict("miss", "first_seen")


def learn(
    model: str, history: History, usage: Usage, engines: Engines, replica: EngineState
) -> None:
    """Tells `engines` what was kept and what was lost."""
    if usage.cached_tokens:
        replica.saw_cached(model)
    if usage.input_tokens < engines.min_tokens or replica.never_caches(model):
        return
    kept, lost = _edge_of_hit(history, usage, engines)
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


def _edge_of_hit(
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
    lost: Stretch, usage: Usage, engines: Engines, replica: EngineState | None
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


def note_answer(
    prompt: Prompt, asked: CacheRequest, providers: Providers, now: float
) -> ProviderCall:
    """What to remember of a request whose answer has begun at a provider."""
    hot = providers.count_call((prompt.digest_at(_PROVIDER_ROUTING_BYTES), asked.key), now)
    marked = "system" if asked.marks_system else "tools"
    ends = (s.end for s in prompt.prints.sections if s.kind == marked and asked.head_ttl_s)
    head_bytes = next(ends, 0)
    messages = _message_hashes(prompt)
    return ProviderCall(
        asked=asked,
        at=now,
        hot=hot,
        head=prompt.digest_at(head_bytes),
        head_bytes=head_bytes,
        whole_head=prompt.digest_at(prompt.prints.head_size),
        messages=len(messages),
        messages_hash=hash(messages),
    )


@dataclass(frozen=True, slots=True)
class ProviderCase:
    """All that a verdict at a provider rests on.

    If the request arrived together with another, `prompt` and `history` are that one's.
    """

    prompt: Prompt
    history: History
    dispatched_at: float
    provider_call: ProviderCall
    usage: Usage
    rules: ModelRules

    @property
    def min_tokens(self) -> float:
        return self.rules.min_tokens(self.provider_call.asked.min_tokens)

    def idle(self, stretch: Stretch) -> float:
        earlier = stretch.use.provider_call
        return max(self.dispatched_at - earlier.at, 0) if earlier else stretch.idle


def judge_at_provider(case: ProviderCase, engines: Engines, replica: EngineState | None) -> Verdict:
    prompt, usage, asked = case.prompt, case.usage, case.provider_call.asked
    _learn_of_provider(case, engines, replica)
    if cache_result(usage.input_tokens, usage.cached_tokens) == "hit":
        return Verdict("hit")
    if case.rules.never_caches:
        return Verdict("miss", "never_caches")
    if usage.input_tokens < case.min_tokens:
        return Verdict("miss", "too_short")
    if _is_out_of_sight(prompt, usage):
        return Verdict("miss", "unknown")
    by_breakpoints = asked.needs_breakpoints and not case.rules.needs_no_breakpoints
    reason = _by_breakpoints(case) if by_breakpoints else _automatic(case, engines)
    if replica and reason in ("unknown", "other_replica") and not usage.cached_tokens:
        replica.saw_cold_repeat(prompt.model)
    if replica and replica.never_caches(prompt.model) and not usage.written_tokens:
        return Verdict("miss", "never_caches")
    return (
        Verdict("miss", reason) if reason else _never_had_it(prompt, case.history, usage, engines)
    )


def _learn_of_provider(case: ProviderCase, engines: Engines, replica: EngineState | None) -> None:
    usage, provider_call, rules = case.usage, case.provider_call, case.rules
    for tokens in (usage.cached_tokens, usage.cached_tokens + (usage.written_tokens or 0)):
        rules.least_cached = min(rules.least_cached, tokens or rules.least_cached)
    if not usage.cached_tokens:
        if provider_call.asked.needs_breakpoints and usage.written_tokens == 0:
            rules.most_refused = max(rules.most_refused, _least_marked_tokens(case))
        return
    if replica:
        replica.saw_cached(case.prompt.model)
    asked = provider_call.asked
    ttl_s = asked.body_ttl_s or asked.head_ttl_s
    rules.needs_no_breakpoints |= ttl_s is None
    kept, _ = _edge_of_hit(case.history, usage, engines)
    if kept and asked.head_ttl_s in (None, ttl_s):
        rules.threshold(ttl_s or USUAL_TTL_S).observe(case.idle(kept), lost=False)


def _least_marked_tokens(case: ProviderCase) -> int:
    """A lower bound, since a breakpoint in the messages may stand on the first of them."""
    prompt, provider_call = case.prompt, case.provider_call
    marked = provider_call.head_bytes
    if provider_call.asked.body_ttl_s:
        marked = prompt.size if provider_call.asked.marks_end else prompt.prints.head_size
    return int(case.usage.input_tokens * marked / (prompt.size or 1) * (1 - TOKEN_SLACK))


def _automatic(case: ProviderCase, engines: Engines) -> MissReason | None:
    """The reason at a provider that caches by itself, as OpenAI and Gemini do."""
    _, lost = _edge_of_hit(case.history, case.usage, engines)
    if lost is None:
        return None
    tokens = case.usage.input_tokens
    shared = [s for s in case.history.stretches if s.end >= lost.end]
    # A shared start under the minimum was never stored by itself.
    lost = next((s for s in shared if s.end * tokens >= case.min_tokens), None)
    if lost is None:
        return "too_short"
    ours, earlier = case.provider_call, lost.use.provider_call or case.provider_call
    ttl_s = earlier.asked.body_ttl_s or USUAL_TTL_S
    if ours.hot or earlier.hot or ours.asked.key != earlier.asked.key:
        return "expired" if case.rules.has_expired(case.idle(lost), ttl_s) else "other_replica"
    return _expired_or_unknown(case, case.idle(lost), ttl_s)


def _by_breakpoints(case: ProviderCase) -> MissReason | None:
    """The reason at a provider that caches only up to the request's marks, as Anthropic does."""
    prompt, usage, ours = case.prompt, case.usage, case.provider_call
    if not (ours.asked.head_ttl_s or ours.asked.body_ttl_s):
        return "no_breakpoint"
    stored = usage.cached_tokens + (usage.written_tokens or 0)
    if usage.written_tokens is not None and not stored:
        return "too_short"
    repeated = [s for s in case.history.stretches if s.end >= case.history.needed]
    if not repeated:
        return None
    if usage.written_tokens is not None and stored < _HIT_SHARE * usage.input_tokens:
        return "no_breakpoint"  # even read in full, the marked part would make no hit
    entries = [entry for stretch in repeated for entry in _entries(case, stretch)]
    if reachable := [(idle, ttl_s) for idle, ttl_s, is_near in entries if is_near]:
        return _expired_or_unknown(case, *min(reachable, key=lambda e: e[0] / e[1]))
    if entries:
        return "no_breakpoint"
    if prompt.change(_HIT_SHARE):
        return None  # A change anywhere in a block voids the whole entry.
    return (
        "too_short" if repeated[-1].end * usage.input_tokens < case.min_tokens else "no_breakpoint"
    )


def _entries(case: ProviderCase, stretch: Stretch) -> list[tuple[float, float, bool]]:
    """What an earlier request stored that would make a hit: idle time, TTL, if within reach."""
    prompt, ours, earlier = case.prompt, case.provider_call, stretch.use.provider_call
    if earlier is None:
        return []
    enough = prompt.size * max(_HIT_SHARE, case.min_tokens / case.usage.input_tokens)
    found = prompt.size * (case.usage.cached_tokens / case.usage.input_tokens + TOKEN_SLACK)
    idle, entries = case.idle(stretch), []
    same_head = earlier.head == prompt.digest_at(earlier.head_bytes)
    if earlier.asked.head_ttl_s and same_head and earlier.head_bytes >= max(enough, found):
        entries.append((idle, earlier.asked.head_ttl_s, True))
    stored = stretch.use.size if earlier.stored_bytes is None else earlier.stored_bytes
    if earlier.asked.body_ttl_s and stored >= enough and _repeats(prompt, stretch, earlier, stored):
        added = (
            ours.messages - earlier.messages + ours.asked.most_blocks - earlier.asked.most_blocks
        )
        is_near = added < _LOOK_BACK_BLOCKS or not (earlier.stored_to_end and ours.stored_to_end)
        entries.append((idle, earlier.asked.body_ttl_s, is_near))
    return entries


def _repeats(prompt: Prompt, stretch: Stretch, earlier: ProviderCall, stored: float) -> bool:
    """Whether the prompt has all that the earlier one had up to its last breakpoint."""
    if earlier.whole_head != prompt.digest_at(prompt.prints.head_size):
        return False
    if hash(_message_hashes(prompt)[: earlier.messages]) == earlier.messages_hash:
        return True
    return not earlier.stored_to_end and stored <= (stretch.end + _BREAKPOINT_SLACK) * prompt.size


def note_usage(provider_call: ProviderCall, prompt: Prompt, usage: Usage) -> None:
    if usage.written_tokens is not None:
        stored = usage.cached_tokens + usage.written_tokens
        provider_call.stored_bytes = prompt.size * stored / usage.input_tokens
        provider_call.stored_to_end = usage.input_tokens - stored <= _CLOSING_TOKENS


def _expired_or_unknown(case: ProviderCase, idle: float, ttl_s: float) -> MissReason:
    case.rules.threshold(ttl_s).observe(idle, lost=True)
    return "expired" if case.rules.has_expired(idle, ttl_s) else "unknown"


def _message_hashes(prompt: Prompt) -> tuple[int, ...]:
    return next((tuple(s.item_hashes) for s in prompt.prints.sections if s.kind in BODY), ())
