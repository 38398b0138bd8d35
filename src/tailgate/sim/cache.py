"""Three prompt caches: vLLM's, OpenAI's and Anthropic's.

Each also remembers what it has lost, so that it can say truly why a prompt missed.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from zlib import crc32

from cachetools import FIFOCache

from tailgate.sim.config import ProviderConfig
from tailgate.sim.request import KeyedPrompt, MarkedPrompt, MissReason, Prompt

# The fate of between one and two times this many lost blocks is remembered.
_HISTORY_BLOCKS = 500_000
_MOST_ENTRIES = 500_000  # In a provider's cache, live or expired.
_ROUTING_TOKENS = 256  # OpenAI picks a machine by this much of a prompt's start.
_LOOK_BACK_BLOCKS = 20  # Anthropic searches this many blocks that end at a breakpoint.
_MINUTE_S = 60.0


class KvCache:
    """One rank's KV memory: a fixed number of blocks, which doubles as vLLM's prefix cache.

    Each block is empty, private to a request, shared under its hash, or idle but still cached.
    Idle blocks count as free, and the one idle for longest is overwritten first.
    """

    def __init__(self, blocks: int, ttl_s: float | None = None) -> None:
        self.capacity = blocks
        self._ttl_s = ttl_s
        self._empty = blocks
        self._users: dict[int, int] = {}
        self._idle_since: OrderedDict[int, float] = OrderedDict()
        self._lost: dict[int, MissReason] = {}
        self._lost_earlier: dict[int, MissReason] = {}

    @property
    def free(self) -> int:
        return self._empty + len(self._idle_since)

    def holds(self, block: int, now: float) -> bool:
        self._expire(now)
        return block in self._users or block in self._idle_since

    def reserve(self, prefix: Sequence[int], blocks: int, now: float) -> int | None:
        """Take `blocks` blocks, reusing the cached start of `prefix`.

        Returns how many were reused, or None, with nothing taken, if there is no room.
        """
        self._expire(now)
        users, idle = self._users, self._idle_since
        hits = in_use = 0
        for block in prefix:
            if block in users:
                in_use += 1
            elif block not in idle:
                break
            hits += 1
        if blocks - in_use > self.free:
            return None
        for block in prefix[:hits]:
            if idle.pop(block, None) is None:
                users[block] += 1
            else:
                users[block] = 1
        self.allocate(blocks - hits, now)
        return hits

    def allocate(self, blocks: int, now: float) -> None:
        """Take private blocks. The caller has checked `free`."""
        if blocks > self._empty:
            self._expire(now)
            pop = self._idle_since.popitem
            self._lose([pop(last=False)[0] for _ in range(blocks - self._empty)], "evicted")
        self._empty -= blocks

    def share(self, hashes: Iterable[int]) -> None:
        """Offer private blocks, now computed, to other requests."""
        users = self._users
        for block in hashes:
            if block in users:
                users[block] += 1
                self._empty += 1
            else:
                users[block] = 1
                if self._idle_since.pop(block, None) is not None:
                    self._empty += 1

    def release(self, shared: Sequence[int], private: int, now: float) -> None:
        self._empty += private
        users, idle = self._users, self._idle_since
        # Tail first, so that a prompt's start, which more prompts share, outlives its end.
        for block in reversed(shared):
            others = users.pop(block) - 1
            if others:
                users[block] = others
            else:
                idle[block] = now

    def explain_miss(self, missing: Iterable[int]) -> tuple[MissReason, int]:
        """Why the first of these blocks is absent, and how many in a row were once held."""
        first: MissReason | None = None
        once_held = 0
        for block in missing:
            reason = self._lost.get(block) or self._lost_earlier.get(block)
            if reason is None:
                break
            first = first or reason
            once_held += 1
        return first or "never_held", once_held

    def wipe(self, now: float) -> None:
        """Lose the cache with the process. Every request has released its blocks."""
        self._expire(now)
        self._lose(list(self._idle_since), "restarted")
        self._idle_since.clear()

    def _expire(self, now: float) -> None:
        if self._ttl_s is None:
            return
        expired = []
        for block, since in self._idle_since.items():
            if now - since < self._ttl_s:
                break
            expired.append(block)
        for block in expired:
            del self._idle_since[block]
        self._lose(expired, "expired")

    def _lose(self, blocks: list[int], reason: MissReason) -> None:
        self._empty += len(blocks)
        if len(self._lost) >= _HISTORY_BLOCKS:
            self._lost_earlier, self._lost = self._lost, {}
        self._lost.update(dict.fromkeys(blocks, reason))


@dataclass(frozen=True, slots=True)
class Lookup:
    """What a provider's cache says of one prompt."""

    cached_tokens: int = 0
    write_tokens: int = 0
    long_write_tokens: int = 0  # The part of those with the long TTL.
    miss_reason: MissReason | None = None
    lost_tokens: int = 0
    store: Callable[[float], None] | None = None  # Given the time at which the answer begins.


class _Entries:
    """Keys with a TTL. An expired one is kept, to tell it from one that was never sent."""

    def __init__(self) -> None:
        # For each key, when it was last used and its TTL.
        self._entries: FIFOCache[Hashable, tuple[float, float]] = FIFOCache(_MOST_ENTRIES)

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


class AutomaticCache:
    """OpenAI's: any prefix that is long enough, on the machine that the prompt's start picks."""

    def __init__(self, config: ProviderConfig, random: Random) -> None:
        self._config = config
        self._random = random
        self._on_machine = _Entries()
        self._anywhere = _Entries()
        self._recent_calls: OrderedDict[int, deque[float]] = OrderedDict()

    def look_up(self, prompt: Prompt, now: float) -> Lookup:
        config = self._config
        if prompt.tokens < config.min_cache_tokens or not prompt.blocks:
            return Lookup(miss_reason="too_short")
        machine = self._machine_for(prompt, now)
        # The last token is always computed.
        blocks = prompt.blocks[: (prompt.tokens - 1) // config.block_size]
        cached = self._matched(
            blocks, lambda block: self._on_machine.is_live((machine, block), now)
        )
        elsewhere = self._matched(blocks, lambda block: self._anywhere.is_live(block, now))
        sent = self._matched(blocks, self._anywhere.__contains__)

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

    def _matched(self, blocks: Sequence[int], holds: Callable[[int], bool]) -> int:
        """The tokens in the leading blocks that are held, or 0 if they are too few to cache."""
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


class BreakpointCache:
    """Anthropic's: written only at breakpoints, and searched only a little way behind them."""

    def __init__(self, config: ProviderConfig) -> None:
        self._config = config
        self._entries = _Entries()
        self._sent = _Entries()

    def look_up(self, prompt: MarkedPrompt, now: float) -> Lookup:
        config, prefixes, ends = self._config, prompt.prefixes, prompt.ends
        marks = [
            (at, long) for at, long in prompt.breakpoints if ends[at] >= config.min_cache_tokens
        ]
        searched = {i for at, _ in marks for i in range(at, max(at - _LOOK_BACK_BLOCKS, -1), -1)}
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
