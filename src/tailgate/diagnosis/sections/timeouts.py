"""Timeouts that are tight enough to be of use, and that later healthy requests won't meet.

A timeout has to hold for requests that haven't come yet. If n healthy requests all took less than
some time, then with 95% confidence fewer than 3 in n later ones take more, whatever their
distribution. That holds only for traffic like the sample, and a few busy seconds are like no other
time. So the sample must be both large and long, and each limit stands well above its longest time.
"""

from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.sections.measures import ENGINE_TTFT, value
from tailgate.frame import OK, SYNTHETIC

LEAST_REQUESTS = 3000  # so fewer than one later request in 1,000 is slower than all of them
LEAST_MINUTES = 60  # in each of which one of them began
_HEADROOM = 3  # over the longest that was seen
_P99_HEADROOM = 2
_LEAST_UNCACHED = 20
# Coarse on purpose: a setting that is easy to read, and that gives away no request's own time.
_LADDER_S = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 900, 1800)
# Under these, a lost packet or a pause of the host would end healthy requests.
_LEAST_S = {"first_token": 1, "stall": 0.2, "idle": 5, "response": 10}


@dataclass(frozen=True, kw_only=True)
class SuggestedTimeouts:
    seconds: dict[str, float]  # by key of the `timeouts` setting
    yaml: str
    uncached_p99_ms: float | None  # of the slowest model
    requests: int  # healthy ones, from which they were taken
    would_cut: int  # requests that the system slowed and that ended well


def suggest_timeouts(table: pl.DataFrame, floor: int) -> SuggestedTimeouts | None:
    """One set for all the models, so the slowest decides. A load test shows nothing of users."""
    done = (
        table.lazy()
        .filter(OK, ~SYNTHETIC, pl.col("total_ms").is_not_null())
        .select(
            *("started_at", "model", "cache", "system_slow", "total_ms", "max_gap_ms", "held_ms"),
            *("max_tokens", "tpot_ms"),
            ttft=ENGINE_TTFT,
        )
        .collect()
    )
    healthy = done.filter(~pl.col("system_slow"))
    if not _is_enough(healthy):
        return None
    seconds, p99 = {}, None
    if _is_enough(timed := healthy.drop_nulls("ttft")):
        p99 = _uncached_p99(timed)
        seconds["first_token"] = _setting("first_token", _HEADROOM * value(timed, pl.max("ttft")))
    if _is_enough(streams := healthy.drop_nulls("max_gap_ms")):
        # `stall` only marks a request, so it may lie nearer to the usual gaps.
        gaps = streams.group_by("model").agg(pl.quantile("max_gap_ms", 0.99))
        seconds["stall"] = _setting("stall", _P99_HEADROOM * value(gaps, pl.max("max_gap_ms")))
        silence = value(streams, pl.max_horizontal("max_gap_ms", "held_ms").max())
        # A preempted request goes through queue and prefill again, in the middle of its stream.
        seconds["idle"] = _setting("idle", _HEADROOM * silence, 1000 * max(seconds.values()))
    first_token_ms = 1000 * seconds.get("first_token", 0)
    seconds["response"] = _setting(
        "response",
        _HEADROOM * value(healthy, pl.max("total_ms")),
        first_token_ms + 1000 * seconds.get("idle", 0),
        first_token_ms + _longest_allowed_answer_ms(healthy),
    )
    lines = (f"  {name}: {_spelled(length)}\n" for name, length in seconds.items())
    is_cut = pl.col("total_ms") > 1000 * seconds["response"]
    if first_token_ms:
        is_cut |= pl.col("ttft") > first_token_ms
    return SuggestedTimeouts(
        seconds=seconds,
        yaml="timeouts:\n" + "".join(lines),
        uncached_p99_ms=p99 if floor == 1 else None,
        requests=healthy.height,
        would_cut=value(done, is_cut.sum()),
    )


def _is_enough(healthy: pl.DataFrame) -> bool:
    minutes = healthy["started_at"].dt.truncate("1m").n_unique()
    return healthy.height >= LEAST_REQUESTS and minutes >= LEAST_MINUTES


def _uncached_p99(timed: pl.DataFrame) -> float:
    ttft = pl.col("ttft")
    uncached = ttft.filter(pl.col("cache").ne_missing("hit"))
    by_model = timed.group_by("model").agg(
        p99=pl.when(uncached.count() >= _LEAST_UNCACHED)
        .then(uncached.quantile(0.99, "linear"))
        .otherwise(ttft.quantile(0.99, "linear"))
    )
    return float(value(by_model, pl.max("p99")))


def _longest_allowed_answer_ms(healthy: pl.DataFrame) -> float:
    """An answer may run to its `max_tokens`, even if none has so far."""
    by_model = healthy.group_by("model").agg(ms=pl.max("max_tokens") * pl.quantile("tpot_ms", 0.99))
    return value(by_model, pl.max("ms")) or 0


def _setting(name: str, *at_least_ms: float) -> float:
    needed = max(_LEAST_S[name], max(at_least_ms) / 1000)
    return next((step for step in _LADDER_S if step >= needed), -(-needed // 3600) * 3600)


def _spelled(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "m"), (1, "s")):
        if seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds * 1000:.0f}ms"
