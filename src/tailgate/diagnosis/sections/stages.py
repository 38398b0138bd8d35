"""Slow requests against normal ones from the same minutes, stage by stage."""

from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.sections.measures import value
from tailgate.frame import OK, SECONDS, UNCACHED

_LEAST_REQUESTS = 5
_LONGEST_BLOCK_S = 60

_QUEUE = pl.min_horizontal(pl.col("queue_ms").fill_null(0), "upstream_ttft_ms")
_DECODE = pl.coalesce("decode_ms", pl.col("total_ms") - pl.col("ttft_ms")).fill_null(0)
_BLOCKED = pl.min_horizontal(pl.col("client_blocked_ms").fill_null(0), _DECODE)
_IN_GATEWAY = {
    "gateway": pl.sum_horizontal("upload_ms", "gateway_ms", "connect_ms"),
    "admission": pl.col("wait_ms"),
    "retries": pl.col("retry_ms"),
}
_STAGES = {
    **_IN_GATEWAY,
    "queue": _QUEUE,
    "first_token": pl.coalesce(
        "upstream_ttft_ms", pl.col("ttft_ms") - pl.sum_horizontal(_IN_GATEWAY.values())
    )
    - _QUEUE,
    "decode": _DECODE - _BLOCKED,
    "client": _BLOCKED,
    "finish": pl.when(pl.col("decode_ms").is_not_null()).then("finish_ms"),
}
_WORK = {
    "output_tokens": pl.col("output_tokens"),
    "uncached_tokens": UNCACHED,
    "tpot_ms": pl.col("tpot_ms"),
    "inflight": pl.col("inflight"),
}
_NAMES = ("total_ms", *_STAGES, "unsplit", *_WORK)


@dataclass(frozen=True)
class Pair:
    """Means, so that the stages add up to the total."""

    name: str
    normal: float
    slow: float


@dataclass(frozen=True, kw_only=True)
class StageComparison:
    of: str  # `slow`, or `system_slow` and `other_slow`
    slow_requests: int
    normal_requests: int
    total_ms: Pair
    stages_ms: list[Pair]  # `unsplit` is upstream time that no first token divides
    work: list[Pair]
    grew_most: str | None


def compare_stages(table: pl.DataFrame, floor: int) -> list[StageComparison]:
    """A fault's requests go apart from the long answers, whose decode would drown its stage."""
    if table["system_slow"].sum() < max(floor, _LEAST_REQUESTS):
        groups = {"slow": pl.col("slow")}
    else:
        system = pl.col("system_slow")
        groups = {"system_slow": system, "other_slow": pl.col("slow") & ~system}
    span = value(table, SECONDS.max() - SECONDS.min())
    block = SECONDS // min(_LONGEST_BLOCK_S, max(span / 10, 0.001))
    stages = {name: length.fill_null(0).clip(0) for name, length in _STAGES.items()}
    rows = (
        table.lazy()
        .select("total_ms", "slow", "system_slow", ok=OK, block=block, **stages, **_WORK)
        .filter(pl.col("total_ms").is_not_null())
        .with_columns(unsplit=(pl.col("total_ms") - pl.sum_horizontal(*stages)).clip(0))
    )
    normal, slow = pl.collect_all(
        [
            rows.filter("ok", ~pl.col("slow")).group_by("block").agg(pl.mean(*_NAMES), pl.len()),
            rows.filter("slow").sort("block"),
        ]
    )
    found = (_compare(of, slow.filter(chosen), normal, floor) for of, chosen in groups.items())
    return [comparison for comparison in found if comparison]


def _compare(
    of: str, slow: pl.DataFrame, normal: pl.DataFrame, floor: int
) -> StageComparison | None:
    """`normal` has the means of each block of time."""
    if slow.height < max(floor, _LEAST_REQUESTS) or normal.is_empty():
        return None
    # Each slow request stands beside the normal ones of its own block, or else of the nearest.
    peers = slow.select("block").join_asof(
        normal.sort("block"), on="block", strategy="nearest", coalesce=False
    )
    compared = value(peers.unique("block_right"), pl.col("len").sum())
    if compared < max(floor, _LEAST_REQUESTS):
        return None
    usual, theirs = (side.select(pl.mean(*_NAMES)).row(0, named=True) for side in (peers, slow))
    pairs = {
        name: Pair(name, usual[name], theirs[name])
        for name in _NAMES
        if slow[name].count() >= floor and peers[name].count() >= floor
    }
    lengths = [pairs[name] for name in (*_STAGES, "unsplit")]
    lengths = [p for p in lengths if p.slow + p.normal > 1e-4 * pairs["total_ms"].normal]
    grown = [pair for pair in lengths if pair.slow > pair.normal]
    return StageComparison(
        of=of,
        slow_requests=slow.height,
        normal_requests=compared,
        total_ms=pairs["total_ms"],
        stages_ms=lengths,
        work=[pairs[name] for name in _WORK if name in pairs],
        grew_most=max(grown, key=lambda pair: pair.slow - pair.normal).name if grown else None,
    )
