"""One pool's view of its prompts.

`PrefixTracker` follows each attempt from dispatch to its verdict. `Templates` gives one ID to all
requests whose system prompt and tools are nearly the same, so that a date in them doesn't make
every request an application of its own.
"""

import zlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
from cachetools import LRUCache

from tailgate.prefix.fingerprints import (
    HEAD,
    Fingerprinter,
    Fingerprints,
    Part,
    Precedents,
    Prompt,
)
from tailgate.prefix.index import USUAL_TTL_S, CacheRequest, Engines, Providers, Use, WarmIndex
from tailgate.prefix.miss_reasons import (
    TOKEN_SLACK,
    History,
    ProviderCase,
    Stretch,
    Usage,
    Verdict,
    fate_elsewhere,
    judge,
    judge_at_provider,
    judge_by_fingerprints,
    learn,
    note_answer,
    note_usage,
)

NO_TEMPLATE = "none"

# A long text is compared by its clauses. A short or unpunctuated one has too few, and is compared
# by its word pairs. In between both are kept, so that one more comma can't split a template.
_MIN_CLAUSES = 16
_ENOUGH_CLAUSES = 40
_MIN_CLAUSE_BYTES = 12
# Only a text's two ends are read: they stay put when something between them grows.
_CLAUSE_WINDOW = 4096
_WORD_WINDOW = 768
# The high bytes cut scripts that have no spaces, at places that depend only on the text.
_CLAUSE_ENDS = bytes.maketrans(b".,\x82", b"\n\n\n")
_WORD_ENDS = bytes.maketrans(b'",' + bytes(range(0x80, 0x88)), b" " * 10)

_CHANGED_SHARE = 0.2
_CHANGED_FEATURES = 6  # a date and a name, in a text too short for a share to mean much
_CHANGED_CLAUSES = 3
_CHANGED_BYTES = 128

_MAX_TEMPLATES = 512
_VARIANTS_PER_TEMPLATE = 4  # exact texts that are remembered
_REMEMBERED_TOOL_SETS = 32
_LOOKUP_KEYS = 6
_MAX_CANDIDATES = 6
_MAX_TEMPLATES_PER_KEY = 24  # a feature that so many have tells none apart
_NAMING_FEATURES = (3, 12)  # the second number is tried if the first gives a name in use
_NAMING_CANDIDATES = 64
_NAME_DIGITS = 10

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
    """Where a pool's prompts are cached, and why each missed. Times are monotonic seconds."""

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
        if leader and leader.verdict is None and leader.use.provider_call is None:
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
        visit.use.provider_call = note_answer(visit.prompt, asked, self._providers, now)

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
        if visit.leader or visit.use.provider_call:
            return Verdict("unknown")
        return judge_by_fingerprints(visit.prompt, visit.history, input_tokens, self._engines)

    def _judge(self, visit: Visit, usage: Usage) -> Verdict:
        engines, first = self._engines, visit.leader or visit
        replica = engines.serving(visit.use.cache)
        if provider_call := visit.use.provider_call:
            note_usage(provider_call, visit.prompt, usage)
            rules = self._providers.rules(visit.prompt.model)
            case = ProviderCase(first.prompt, first.history, first.at, provider_call, usage, rules)
            return judge_at_provider(case, engines, replica)
        if replica:
            learn(visit.prompt.model, visit.history, usage, engines, replica)
        return judge(first.prompt, first.history, usage, engines, replica)


class _Sketch(msgspec.Struct, frozen=True, gc=False):
    """Hashes of a text's features. They are keyed by the process and never leave memory."""

    size: int
    clauses: Sequence[int]
    word_pairs: Sequence[int]

    def resembles(self, other: "_Sketch") -> bool:
        if (
            abs(self.size - other.size)
            > max(self.size, other.size) * _CHANGED_SHARE + _CHANGED_BYTES
        ):
            return False
        if self.word_pairs and other.word_pairs:
            if _mostly_same(self.word_pairs, other.word_pairs, _CHANGED_FEATURES):
                return self.size <= 2 * _WORD_WINDOW or not self._clauses_differ(other)
        elif not self.size or not other.size:
            return self.size == other.size
        return bool(self.clauses and other.clauses) and not self._clauses_differ(other)

    def _clauses_differ(self, other: "_Sketch") -> bool:
        both = self.clauses and other.clauses
        return bool(both) and not _mostly_same(self.clauses, other.clauses, _CHANGED_CLAUSES)


class _Template(msgspec.Struct, frozen=True, gc=False):
    system: _Sketch
    tools: _Sketch
    lookup_keys: list[int]

    def resembles(self, other: "_Template") -> bool:
        # The system prompt must match by itself, however long the tools that two apps share.
        return self.system.resembles(other.system) and (
            (self.has_minor_tools() and other.has_minor_tools())
            or self.tools.resembles(other.tools)
        )

    def has_minor_tools(self) -> bool:
        return self.tools.size <= self.system.size * _CHANGED_SHARE


class Templates:
    """Finds the known template that a system prompt and tools resemble, or adds a new one."""

    def __init__(
        self, digest: Callable[[bytes], bytes], max_templates: int = _MAX_TEMPLATES
    ) -> None:
        self._digest = digest
        self._max_templates = max_templates
        self._known: OrderedDict[str, _Template] = OrderedDict()
        self._by_lookup_key: dict[int, list[str]] = {}
        self._exact: LRUCache[int, str] = LRUCache(_VARIANTS_PER_TEMPLATE * max_templates)
        self._tool_sketches: LRUCache[int, _Sketch] = LRUCache(_REMEMBERED_TOOL_SETS)

    def identify(self, system: bytes, tools: Sequence[bytes]) -> str:
        if not system and not tools:
            return NO_TEMPLATE
        tools_hash = hash(frozenset(tools))
        exact_key = hash((system, tools_hash))
        name = self._exact.get(exact_key)
        if name is None:
            name = self._exact[exact_key] = self._match_or_add(system, tools, tools_hash)
        if name in self._known:
            self._known.move_to_end(name)
        return name

    def _match_or_add(self, system: bytes, tools: Sequence[bytes], tools_hash: int) -> str:
        tools_text = b"\n".join(sorted(tools))
        tools_sketch = self._tool_sketches.get(tools_hash) or _sketch(tools_text)
        self._tool_sketches[tools_hash] = tools_sketch
        system_sketch = _sketch(system)
        keys = _lookup_keys(system_sketch) + _lookup_keys(tools_sketch)
        template = _Template(system_sketch, tools_sketch, keys)

        votes = Counter(name for key in keys for name in self._by_lookup_key.get(key, ()))
        for name, _ in votes.most_common(_MAX_CANDIDATES):
            if template.resembles(self._known[name]):
                return name
        name = self._new_name(system, b"" if template.has_minor_tools() else tools_text)
        self._add(name, template)
        return name

    def _new_name(self, system: bytes, tools: bytes) -> str:
        """Named after a few of its features, so that other processes mostly pick the same name."""
        from_system, from_tools = _naming_features(system), _naming_features(tools)
        for count in _NAMING_FEATURES:
            name = self._name(b"\xff".join(from_system[:count] + from_tools[:count]))
            if name not in self._known:
                return name
        return self._name(system + b"\xfe" + tools)

    def _name(self, features: bytes) -> str:
        return "t-" + self._digest(b"\xfftemplate" + features).hex()[:_NAME_DIGITS]

    def _add(self, name: str, template: _Template) -> None:
        if name in self._known:
            self._remove(name)
        elif len(self._known) >= self._max_templates:
            self._remove(next(iter(self._known)))
        self._known[name] = template
        for key in template.lookup_keys:
            names = self._by_lookup_key.setdefault(key, [])
            if len(names) < _MAX_TEMPLATES_PER_KEY:
                names.append(name)

    def _remove(self, name: str) -> None:
        for key in self._known.pop(name).lookup_keys:
            names = self._by_lookup_key.get(key, [])
            if name in names:
                names.remove(name)
                if not names:
                    del self._by_lookup_key[key]


def _ends(text: bytes, window: int) -> bytes:
    return text if len(text) <= 2 * window else text[:window] + b"\n" + text[-window:]


def _clauses(text: bytes) -> list[bytes]:
    pieces = _ends(text, _CLAUSE_WINDOW).translate(_CLAUSE_ENDS).split(b"\n")
    return [piece for piece in pieces if len(piece) >= _MIN_CLAUSE_BYTES]


def _word_pairs(text: bytes) -> list[tuple[bytes, bytes]]:
    words = _ends(text, _WORD_WINDOW).translate(_WORD_ENDS).split()
    return list(pairwise(words)) or [(text[:_WORD_WINDOW], b"")]


def _sketch(text: bytes) -> _Sketch:
    clauses = set(map(hash, _clauses(text)))
    pairs = set(map(hash, _word_pairs(text))) if text and len(clauses) < _ENOUGH_CLAUSES else ()
    kept_clauses = list(clauses) if len(clauses) >= _MIN_CLAUSES else []
    return _Sketch(len(text), array("q", kept_clauses), array("q", list(pairs)))


def _lookup_keys(sketch: _Sketch) -> list[int]:
    """The smallest hashes: texts that share most features share some of these."""
    return sorted(sketch.clauses)[:_LOOKUP_KEYS] + sorted(sketch.word_pairs)[:_LOOKUP_KEYS]


def _mostly_same(ours: Sequence[int], theirs: Sequence[int], always_allowed: int) -> bool:
    total = max(len(ours), len(theirs))
    changed = total - len(set(ours).intersection(theirs))
    return changed <= max(total * _CHANGED_SHARE, min(always_allowed, (total - 1) // 2))


def _naming_features(text: bytes) -> list[bytes]:
    """In an order that every process agrees on, without those that look like a date or an ID."""
    features = set(_clauses(text))
    if len(features) < _ENOUGH_CLAUSES:
        features = set(map(b" ".join, _word_pairs(text)))
    ordered = sorted(features, key=zlib.crc32)
    steady = [f for f in ordered[:_NAMING_CANDIDATES] if f.translate(None, b"0123456789") == f]
    return steady or ordered
