"""What both kinds of cache share: entries that expire, and the answer to a look-up.

OpenAI's cache: any prefix that is long enough, on the machine that the prompt's start picks.

Anthropic's cache: written only at breakpoints, and searched only a little way behind them.

An engine that decodes, behind a provider's cache. No I/O.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from random import Random
from typing import Literal, NamedTuple, Self
from zlib import crc32

from tailgate.sim.config import ProviderConfig
from tailgate.sim.engine import Engine
from tailgate.sim.request import BYTES_PER_TOKEN, Job, MissReason, Outcome, Prompt, Request
from tailgate.sim.scheduler import VirtualClock

_MOST_ENTRIES = 500_000


@dataclass(frozen=True, slots=True)
class Lookup:
    cached_tokens: int = 0
    write_tokens: int = 0
    long_write_tokens: int = 0  # The part of those with the long TTL.
    miss_reason: MissReason | None = None
    lost_tokens: int = 0
    store: Callable[[float], None] | None = None  # Given the time at which the answer begins.


class Entries:
    """An expired entry is remembered, to tell it from one that never was."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()  # Used at, TTL.

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def is_live(self, key: Hashable, now: float) -> bool:
        entry = self._entries.get(key)
        return entry is not None and now - entry[0] < entry[1]

    def use(self, key: Hashable, now: float, ttl_s: float = 0.0) -> None:
        """Starts its TTL anew. One that is live keeps the longer of the two TTLs."""
        if self.is_live(key, now):
            ttl_s = max(ttl_s, self._entries[key][1])
        self._entries[key] = now, ttl_s
        self._entries.move_to_end(key)
        if len(self._entries) > _MOST_ENTRIES:
            self._entries.popitem(last=False)


_ROUTING_TOKENS = 256
_MINUTE_S = 60.0


@dataclass(frozen=True, slots=True)
class KeyedPrompt(Prompt):
    cache_key: str = ""  # The request's `prompt_cache_key`.


class AutomaticCache:
    def __init__(self, config: ProviderConfig, random: Random) -> None:
        self._config = config
        self._random = random
        self._on_machine = Entries()
        self._anywhere = Entries()
        self._recent_calls: OrderedDict[int, deque[float]] = OrderedDict()

    def look_up(self, prompt: Prompt, now: float) -> Lookup:
        config = self._config
        if prompt.tokens < config.min_cache_tokens or not prompt.blocks:
            return Lookup(miss_reason="too_short")
        machine = self._machine_for(prompt, now)
        # The last token is always computed.
        blocks = prompt.blocks[: (prompt.tokens - 1) // config.block_size]
        cached = self._run(blocks, lambda block: self._on_machine.is_live((machine, block), now))
        elsewhere = self._run(blocks, lambda block: self._anywhere.is_live(block, now))
        sent = self._run(blocks, self._anywhere.__contains__)

        def store(at: float) -> None:
            ttl_s = config.cache_ttl_s or math.inf
            for block in prompt.blocks:
                self._on_machine.use((machine, block), at, ttl_s)
                self._anywhere.use(block, at, ttl_s)

        reason: MissReason | None = None
        if sent > cached:
            reason = "other_machine" if elsewhere == sent else "expired"
        elif cached < len(blocks) * config.block_size:
            reason = "never_held"
        return Lookup(cached, miss_reason=reason, lost_tokens=sent - cached, store=store)

    def _run(self, blocks: Sequence[int], holds: Callable[[int], bool]) -> int:
        """Tokens in the leading blocks that it holds for, if they are enough to count."""
        count = next((i for i, block in enumerate(blocks) if not holds(block)), len(blocks))
        tokens = count * self._config.block_size
        return tokens if tokens >= self._config.min_cache_tokens else 0

    def _machine_for(self, prompt: Prompt, now: float) -> int:
        config = self._config
        start = prompt.blocks[: max(1, _ROUTING_TOKENS // config.block_size)][-1]
        key = prompt.cache_key if isinstance(prompt, KeyedPrompt) else ""
        home = crc32(f"{start}/{key}".encode())
        spread = 1
        if config.spill_rpm:
            spread = math.ceil(self._calls_in_last_minute(home, now) / config.spill_rpm)
        return (home + self._random.randrange(min(spread, config.machines))) % config.machines

    def _calls_in_last_minute(self, home: int, now: float) -> int:
        recent = self._recent_calls
        calls = recent[home] = recent.pop(home, deque())
        calls.append(now)
        while calls[0] <= now - _MINUTE_S:
            calls.popleft()
        while next(iter(recent.values()))[-1] <= now - _MINUTE_S:
            recent.popitem(last=False)
        return len(calls)


MOST_BREAKPOINTS = 4
LOOK_BACK_BLOCKS = 20


class Block(NamedTuple):
    """A tool, or a content block of the system prompt or a message."""

    text: bytes
    ttl: Literal["5m", "1h"] | None = None  # Set on a breakpoint.
    settings: bytes = b""  # Parameters that void the cache from here on, and take no tokens.


@dataclass(frozen=True, slots=True)
class MarkedPrompt(Prompt):
    prefixes: tuple[bytes, ...] = ()  # A hash for each block and all before it.
    ends: tuple[int, ...] = ()  # And their length in tokens.
    breakpoints: tuple[tuple[int, bool], ...] = ()  # A block's index; whether its TTL is long.

    @classmethod
    def from_blocks(cls, blocks: Iterable[Block]) -> Self:
        chain, size = blake2b(digest_size=8), 0
        prefixes, ends, breakpoints = [], [], []
        for index, block in enumerate(blocks):
            chain.update(b"%b\xff%b\xff" % (block.settings, block.text))
            size += len(block.text)
            prefixes.append(chain.digest())
            ends.append(math.ceil(size / BYTES_PER_TOKEN))
            if block.ttl:
                breakpoints.append((index, block.ttl == "1h"))
        if len(breakpoints) > MOST_BREAKPOINTS:
            raise ValueError(f"At most {MOST_BREAKPOINTS} blocks may have cache_control.")
        longs = [long for _, long in breakpoints]
        if longs != sorted(longs, reverse=True):
            raise ValueError("A cache_control with ttl 1h must not come after one with ttl 5m.")
        return cls(max([1, *ends]), (), 0, tuple(prefixes), tuple(ends), tuple(breakpoints))


class BreakpointCache:
    def __init__(self, config: ProviderConfig) -> None:
        self._config = config
        self._entries = Entries()
        self._sent = Entries()

    def look_up(self, prompt: MarkedPrompt, now: float) -> Lookup:
        config, prefixes, ends = self._config, prompt.prefixes, prompt.ends
        marks = [
            (at, long) for at, long in prompt.breakpoints if ends[at] >= config.min_cache_tokens
        ]
        searched = {i for at, _ in marks for i in range(at, max(at - LOOK_BACK_BLOCKS, -1), -1)}
        hit = max((i for i in searched if self._entries.is_live(prefixes[i], now)), default=None)
        cached = 0
        if hit is not None:
            cached = ends[hit]
            self._entries.use(prefixes[hit], now)

        def store(at: float) -> None:
            for index, long in marks:
                ttl_s = config.long_cache_ttl_s if long else config.cache_ttl_s or math.inf
                self._entries.use(prefixes[index], at, ttl_s)
            for prefix in prefixes:
                self._sent.use(prefix, at)

        sent = max(
            (end for p, end in zip(prefixes, ends, strict=True) if p in self._sent), default=0
        )
        expired = max((ends[i] for i in searched if prefixes[i] in self._entries), default=0)
        written = max([cached, *(ends[at] for at, _ in marks)]) - cached
        written_long = max([cached, *(ends[at] for at, long in marks if long)]) - cached
        reason = self._why_not_more(prompt, cached, expired, sent)
        return Lookup(cached, written, written_long, reason, max(sent - cached, 0), store)

    def _why_not_more(
        self, prompt: MarkedPrompt, cached: int, expired: int, sent: int
    ) -> MissReason | None:
        least = self._config.min_cache_tokens
        if cached == prompt.tokens:
            return None
        if prompt.tokens < least:
            return "too_short"
        if not prompt.breakpoints:
            return "no_breakpoint"
        if prompt.ends[prompt.breakpoints[-1][0]] < least:
            return "too_short"
        if expired > cached:
            return "expired"
        if sent <= cached:
            return "never_held"
        return "too_short" if sent < least else "no_breakpoint"


class Provider(Engine):
    """A `MarkedPrompt` is cached by Anthropic's rules, any other by OpenAI's."""

    def __init__(
        self, clock: VirtualClock, config: ProviderConfig | None = None, seed: int | str = 0
    ) -> None:
        self.provider_config = config = config or ProviderConfig()
        decoder = replace(config, prefill_ms=0.0, attention_ms=0.0, prefix_caching=False)
        super().__init__(clock, decoder, seed)
        self._marked = BreakpointCache(config)
        self._automatic = AutomaticCache(config, Random(f"{seed}/machines"))
        self._unanswered: dict[Request, Lookup] = {}

    def _time_before_queue_s(self, request: Request) -> float:
        config, prompt = self.provider_config, request.prompt
        if not config.prefix_caching:
            lookup = Lookup(miss_reason="disabled")
        elif isinstance(prompt, MarkedPrompt):
            lookup = self._marked.look_up(prompt, self.clock.now)
        else:
            lookup = self._automatic.look_up(prompt, self.clock.now)
        self._unanswered[request] = lookup
        computed, middle = (
            prompt.tokens - lookup.cached_tokens,
            (prompt.tokens + lookup.cached_tokens) / 2,
        )
        prefill_ms = computed / 1e3 * (config.prefill_ms + config.attention_ms * middle / 1e3)
        return self._intake_s + prefill_ms / 1e3 * self.ranks[0].slowdown

    def _announce(self, news: list[Job]) -> None:
        for job in news:
            if lookup := self._unanswered.pop(job.request, None):
                truth = job.request.truth
                truth.cached_tokens, truth.miss_reason = lookup.cached_tokens, lookup.miss_reason
                truth.cache_write_tokens = lookup.write_tokens
                truth.long_cache_write_tokens = lookup.long_write_tokens
                truth.lost_tokens = lookup.lost_tokens
                if lookup.store:
                    lookup.store(truth.first_token_at or self.clock.now)
        super()._announce(news)

    def _withdraw(self, job: Job, outcome: Outcome) -> None:
        self._unanswered.pop(job.request, None)
        super()._withdraw(job, outcome)
