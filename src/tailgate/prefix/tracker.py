"""One pool's view of its prompts: the only part of this package that others call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tailgate.prefix.changes import Precedents
from tailgate.prefix.engines import Engines
from tailgate.prefix.fingerprints import HEAD, Fingerprinter, Fingerprints, Part
from tailgate.prefix.index import Use, WarmIndex
from tailgate.prefix.prompt import Prompt
from tailgate.prefix.provided import USUAL_TTL_S, CacheRequest, Providers
from tailgate.prefix.provider_reasons import Case, judge_at_provider, note_answer, note_usage
from tailgate.prefix.reasons import (
    TOKEN_SLACK,
    History,
    Stretch,
    Usage,
    Verdict,
    fate_elsewhere,
    judge,
    judge_by_fingerprints,
    learn,
)
from tailgate.prefix.templates import Templates

DEFAULT_MAX_BYTES = 32 << 20


@dataclass(slots=True)
class Visit:
    """One attempt on one replica. Ends in `finished` or `abandoned`; a second end does nothing."""

    prompt: Prompt
    warm_bytes: int
    use: Use
    history: History
    leader: "Visit | None"  # in flight on the replica with the same prefix, which it found cold
    verdict: Verdict | None = None
    at: float = 0.0


class PrefixTracker:
    """Times are seconds on any one monotonic clock."""

    def __init__(
        self,
        key: bytes,
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
        ttl: float | None = None,
        min_tokens: int | None = None,
    ) -> None:
        self._fingerprinter = Fingerprinter(key)
        self._templates = Templates(self._fingerprinter.digest)
        self._index = WarmIndex(max_bytes * 3 // 4)
        self._precedents = Precedents(max_bytes // 4)
        self._engines = Engines(ttl, min_tokens)
        self._providers = Providers()
        self._cold_visits: dict[Use, Visit] = {}

    @property
    def bytes_per_token(self) -> float:
        """Of recent prompts, to turn warm bytes into tokens."""
        return self._engines.bytes_per_token

    def read(
        self,
        model: str,
        parts: Sequence[Part],
        template: str | None = None,
        prints: Fingerprints | None = None,
    ) -> Prompt:
        """`prints` are those of this model and these parts, if they have been taken already."""
        prints = prints or self._fingerprinter.read(model, parts)
        if not template:
            items = dict(parts)
            system = b"".join(items.get("system", ()))
            template = self._templates.identify(system, items.get("tools", ()))
        precedent = self._precedents.find(model, template, prints)
        return Prompt(model, template, prints.size, prints.routing_key, prints, precedent)

    def warm(
        self, prompt: Prompt, now: float, among: Sequence[str] | None = None
    ) -> dict[str, int]:
        """Bytes of the prompt that are probably still cached, for the replicas that have any."""
        return self._index.matches(prompt.prints, now - self._engines.ttl, among)

    def recipients(self, prompt: Prompt) -> Iterable[Iterable[str]]:
        """The replicas that were sent some of the prompt, in groups: those sent the most first."""
        return self._index.holders_by_depth(prompt.prints)

    def dispatched(
        self, prompt: Prompt, replica: str, now: float, *, at_provider: bool = False
    ) -> Visit:
        cache = self._engines.replica(replica).cache
        ttl = min(self._engines.ttl, USUAL_TTL_S) if at_provider else self._engines.ttl
        uses = self._index.uses_on(prompt.prints, replica)
        needed, warm, deciding = self._bytes_to_hit(prompt), 0, None
        for end, use in uses:
            if end > warm and use.is_warm(now - ttl):
                warm = end
            if deciding is None and end >= needed:
                deciding = use
        # Requests that arrive together with one cold prefix all miss for the first one's reason.
        ahead = self._cold_visits.get(deciding) if deciding else None
        leader = ahead and (ahead.leader or ahead)
        if leader and leader.verdict is None and leader.use.provided is None:
            history = History([], 1, None)
        else:
            # Other replicas explain a miss only by having clearly more than this one.
            more = (uses[-1][0] if uses else 0) + round(TOKEN_SLACK * prompt.size)
            holders = self._index.holders_of(prompt.prints, max(needed, more))
            stretches = [Stretch.of(end / prompt.size, use, now) for end, use in uses]
            elsewhere = fate_elsewhere(holders, replica, now, ttl)
            history, leader = History(stretches, needed / (prompt.size or 1), elsewhere), None

        cache.written += prompt.size - warm
        use = self._index.note(prompt.prints, cache, now)
        self._precedents.remember(prompt.model, prompt.template, prompt.prints)
        visit = Visit(prompt, warm, use, history, leader, at=now)
        if leader or warm < needed:
            self._cold_visits[use] = visit
        return visit

    def provider_answers(self, visit: Visit, asked: CacheRequest, now: float) -> None:
        """A provider's answer has begun, so the visit is judged by a provider's rules."""
        visit.use.provided = note_answer(visit.prompt, asked, self._providers, now)

    def finished(
        self,
        visit: Visit,
        input_tokens: int | None,
        cached_tokens: int | None,
        now: float,
        *,
        output_tokens: int | None = None,
        kv_usage: float | None = None,
        cache_write_tokens: int | None = None,
    ) -> Verdict:
        """For any attempt that the engine computed, even if it ended early or gave no usage."""
        if visit.verdict is None:
            self._cold_visits.pop(visit.use, None)
            if input_tokens and input_tokens > 0:
                self._count_usage(visit, input_tokens, cached_tokens, output_tokens)
            self._index.confirm(visit.use, now)
            if not input_tokens or input_tokens < 0:
                visit.verdict = Verdict("unknown")
            elif cached_tokens is None:
                visit.verdict = self._judge_without_count(visit, input_tokens)
            else:
                usage = Usage(input_tokens, cached_tokens, kv_usage, cache_write_tokens)
                visit.verdict = self._judge(visit, usage)
            visit.verdict.warm_bytes = visit.warm_bytes
            if replica := self._engines.serving(visit.use.cache):
                self._engines.update_capacity(replica)
        return visit.verdict

    def abandoned(self, visit: Visit) -> None:
        """For an attempt that failed, or was cancelled, before the engine computed the prompt."""
        if visit.verdict is None:
            visit.verdict = Verdict("unknown")
            self._cold_visits.pop(visit.use, None)
            self._index.withdraw(visit.use)
            visit.use.cache.written -= visit.prompt.size - visit.warm_bytes

    def set_capacity(self, replica: str, tokens: int | None) -> None:
        """The size of the replica's KV cache. Without it, the size is learnt from misses."""
        self._engines.set_capacity(replica, tokens if tokens and tokens > 0 else None)

    def restarted(self, replica: str) -> None:
        if before := self._engines.forget(replica):
            self._engines.set_capacity(replica, before.capacity_tokens)

    def forget(self, replica: str) -> None:
        self._engines.forget(replica)

    def _bytes_to_hit(self, prompt: Prompt) -> int:
        share = self._engines.share_to_hit(prompt.size / self.bytes_per_token)
        length = round(share * prompt.size)
        # Chat templates differ on whether system prompt or tools come first, so neither is sure
        # to be cached without the other.
        has_both = sum([section.kind in HEAD for section in prompt.prints.sections]) == len(HEAD)
        return max(length, prompt.prints.head_size) if has_both else length

    def _count_usage(
        self, visit: Visit, input_tokens: int, cached_tokens: int | None, output_tokens: int | None
    ) -> None:
        """Replaces the guess made at dispatch of how much the replica had to store."""
        size, cache = visit.prompt.size, visit.use.cache
        if size:
            self._engines.saw_usage(size, input_tokens, cached_tokens)
        visit.use.answer_bytes = (output_tokens or 0) * self.bytes_per_token
        cache.written += visit.use.answer_bytes
        if cached_tokens is not None:
            cache.written += visit.warm_bytes - size * min(cached_tokens / input_tokens, 1)

    def _judge_without_count(self, visit: Visit, input_tokens: int) -> Verdict:
        # A leader may have computed the prefix in time, and a provider may have no cache at all.
        if visit.leader or visit.use.provided:
            return Verdict("unknown")
        return judge_by_fingerprints(visit.prompt, visit.history, input_tokens, self._engines)

    def _judge(self, visit: Visit, usage: Usage) -> Verdict:
        engines, first = self._engines, visit.leader or visit
        replica = engines.serving(visit.use.cache)
        if provided := visit.use.provided:
            note_usage(provided, visit.prompt, usage)
            rules = self._providers.rules(visit.prompt.model)
            case = Case(first.prompt, first.history, first.at, provided, usage, rules)
            return judge_at_provider(case, engines, replica)
        if replica:
            learn(visit.prompt.model, visit.history, usage, engines, replica)
        return judge(first.prompt, first.history, usage, engines, replica)
