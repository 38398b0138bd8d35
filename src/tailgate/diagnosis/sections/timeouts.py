"""Timeouts that fit the data: tight enough to be of use, and above what healthy requests did."""

from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.sections.measures import ENGINE_TTFT, value
from tailgate.frame import OK

LEAST_REQUESTS = 100  # for a P99 to mean something
_LEAST_UNCACHED = 20
_HEADROOM = 1.5  # over the longest that was seen
# Coarse on purpose: a setting that is easy to read, and that gives away no request's own time.
_LADDER_S = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 900, 1800)
# Under these, a lost packet or a pause of the host would end healthy requests.
_LEAST_S = {"first_token": 1, "stall": 0.2, "idle": 5, "response": 10}


@dataclass(frozen=True, kw_only=True)
class SuggestedTimeouts:
    seconds: dict[str, float]  # by key of the `timeouts` setting
    yaml: str
    uncached_p99_ms: float | None  # of the slowest model
    requests: int
    would_cut: int  # requests that the system slowed and that ended well


def suggest_timeouts(table: pl.DataFrame, floor: int) -> SuggestedTimeouts | None:
    """One set for all the models, so the slowest decides."""
    done = table.select(
        "model",
        "cache",
        "system_slow",
        "total_ms",
        "max_gap_ms",
        "held_ms",
        ok=OK,
        ttft=ENGINE_TTFT,
    ).filter("ok", pl.col("total_ms").is_not_null())
    if done.height < LEAST_REQUESTS:
        return None
    healthy, ttft = ~pl.col("system_slow"), pl.col("ttft")
    seconds, p99 = {}, None
    if done["ttft"].count() >= _LEAST_UNCACHED:
        uncached = ttft.filter(pl.col("cache").ne_missing("hit"))
        by_model = done.group_by("model").agg(
            p99=pl.when(uncached.count() >= _LEAST_UNCACHED)
            .then(uncached.quantile(0.99, "linear"))
            .otherwise(ttft.quantile(0.99, "linear"))
        )
        p99 = value(by_model, pl.max("p99"))
        longest = value(done, ttft.filter(healthy).max()) or 0
        seconds["first_token"] = _setting("first_token", 2 * p99, _HEADROOM * longest)
    if done["max_gap_ms"].count() >= _LEAST_UNCACHED:
        gaps = done.filter(healthy).group_by("model").agg(pl.quantile("max_gap_ms", 0.99))
        seconds["stall"] = _setting("stall", 2 * (value(gaps, pl.max("max_gap_ms")) or 0))
        silence = value(done, pl.max_horizontal("max_gap_ms", "held_ms").max())
        # A preempted request goes through queue and prefill again, in the middle of its stream.
        seconds["idle"] = _setting("idle", 2 * silence, 1000 * max(seconds.values()))
    before = 1000 * (seconds.get("first_token", 0) + seconds.get("idle", 0))
    seconds["response"] = _setting("response", 2 * value(done, pl.max("total_ms")), before)
    lines = (f"  {name}: {_spelled(length)}\n" for name, length in seconds.items())
    return SuggestedTimeouts(
        seconds=seconds,
        yaml="timeouts:\n" + "".join(lines),
        uncached_p99_ms=p99 if floor == 1 else None,
        requests=done.height,
        would_cut=value(done, (ttft > 1000 * seconds.get("first_token", float("inf"))).sum()),
    )


def _setting(name: str, *at_least_ms: float) -> float:
    needed = max(_LEAST_S[name], max(at_least_ms) / 1000)
    return next((step for step in _LADDER_S if step >= needed), -(-needed // 3600) * 3600)


def _spelled(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "m"), (1, "s")):
        if seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds * 1000:.0f}ms"
