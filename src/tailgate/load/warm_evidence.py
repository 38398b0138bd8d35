"""Whether a replica is warm, from the best evidence that it gave. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from tailgate.record import cache_result

COUNTER_LAG_S = 0.2  # from an answer until the engine's counters include it
_LEAST_GAIN_MS = 20.0  # below this, a new connection explains as much


@dataclass(frozen=True)
class Answered:
    line: int
    ms: float
    input_tokens: int | None
    cached_tokens: int | None


@dataclass(frozen=True)
class Counters:
    """An engine's prefix cache counters, in tokens, over all of its clients."""

    hits: int
    queries: int

    def since(self, before: Self) -> Self:
        return type(self)(self.hits - before.hits, self.queries - before.queries)


@dataclass(frozen=True)
class Verdict:
    result: Literal["warm", "unverified", "cold", "failed", "skipped"]
    detail: str
    evidence: Literal["cached_tokens", "engine_counters", "timing"] | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    first_ms: float | None = None
    repeat_ms: float | None = None


def judge(
    first: Sequence[Answered], repeat: Sequence[Answered], counted: Counters | None
) -> Verdict:
    tokens = sum(answer.input_tokens or 0 for answer in repeat)
    first_ms, repeat_ms = (round(sum(answer.ms for answer in each), 1) for each in (first, repeat))
    verdict = (
        _by_usage(repeat, tokens) or _by_counters(counted, tokens) or _by_time(first_ms, repeat_ms)
    )
    return replace(verdict, input_tokens=tokens or None, first_ms=first_ms, repeat_ms=repeat_ms)


def _by_usage(repeat: Sequence[Answered], tokens: int) -> Verdict | None:
    if not tokens or all(answer.cached_tokens is None for answer in repeat):
        return None
    cached = sum(answer.cached_tokens or 0 for answer in repeat)
    missed = [a for a in repeat if cache_result(a.input_tokens, a.cached_tokens or 0) == "miss"]
    detail = f"{cached:,} of {tokens:,} tokens were cached"
    if missed:
        which = f"line {missed[0].line}" + (f" and {len(missed) - 1} more" if missed[1:] else "")
        detail = f"{which} missed again; {detail}"
    return Verdict("cold" if missed else "warm", detail, "cached_tokens", cached_tokens=cached)


def _by_counters(counted: Counters | None, tokens: int) -> Verdict | None:
    """Other clients only add to hits and to misses, so a low count of either is proof."""
    if counted is None or not tokens or counted.hits < 0:
        return None
    saw_ours = counted.queries >= tokens * 0.9
    seen = f"no cached count; the engine's own counter shows {counted.hits:,} tokens hit"
    if saw_ours and 2 * (counted.queries - counted.hits) <= tokens:
        return Verdict("warm", f"{seen} of {counted.queries:,}", "engine_counters")
    if (saw_ours or not counted.queries) and 2 * counted.hits < tokens:
        return Verdict("cold", f"{seen}, for {tokens:,} sent", "engine_counters")
    return None


def _by_time(first_ms: float, repeat_ms: float) -> Verdict:
    if first_ms >= max(2 * repeat_ms, repeat_ms + _LEAST_GAIN_MS):
        return Verdict("warm", "no cached count; the repeat took under half the time", "timing")
    why = "no cached count, and the repeat was little faster: it was warm before, or caches nothing"
    return Verdict("unverified", why)
