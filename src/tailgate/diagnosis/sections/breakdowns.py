"""Requests side by side: by replica, and by app, template and thinking."""

from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.sections.measures import ENGINE_TTFT, FAILED, HIT_RATE, quantile
from tailgate.frame import OK, SECONDS

_MOST_REPLICAS = 500
_MOST_VALUES = 8


@dataclass(frozen=True, kw_only=True)
class ReplicaRow:
    pool: str | None
    replica: str
    requests: int
    slow_share: float
    failed_share: float
    ttft_p50_ms: float | None  # of the final attempt, so without the gateway's queue
    ttft_p95_ms: float | None
    tpot_p50_ms: float | None
    stream_tokens_per_s: float | None  # what one stream gets
    output_tokens_per_s: float | None  # all streams together, while it had traffic
    hit_rate: float | None
    kv_usage: float | None


@dataclass(frozen=True, kw_only=True)
class MixRow:
    value: str | None
    requests: int
    share: float
    slow_share: float
    total_p50_ms: float | None
    total_p95_ms: float | None
    output_tokens_p50: float | None


def replicas(table: pl.DataFrame, floor: int) -> list[ReplicaRow]:
    """Those with the largest share of slow requests first."""
    busy_s = (SECONDS + pl.col("total_ms").fill_null(0) / 1000).max() - SECONDS.min()
    tokens, tpot = pl.col("output_tokens"), pl.col("tpot_p50_ms")
    rows = (
        table.lazy()
        .filter(pl.col("replica").is_not_null())
        .group_by("pool", "replica")
        .agg(
            requests=pl.len(),
            slow_share=pl.mean("slow"),
            failed_share=FAILED.mean(),
            ttft_p50_ms=quantile(ENGINE_TTFT, 0.5, floor),
            ttft_p95_ms=quantile(ENGINE_TTFT, 0.95, floor),
            tpot_p50_ms=quantile(pl.col("tpot_ms"), 0.5, floor),
            output_tokens_per_s=pl.when(tokens.count() >= floor, busy_s > 0).then(
                tokens.sum() / busy_s
            ),
            hit_rate=HIT_RATE,
            kv_usage=quantile(pl.col("kv_usage"), 0.5, floor),
        )
        .filter(pl.col("requests") >= floor)
        .with_columns(stream_tokens_per_s=pl.when(tpot > 0).then(1000 / tpot))
        # One slow request of one is no reason to head the list.
        .sort(-pl.col("slow_share") * pl.col("requests") / (pl.col("requests") + 10), "replica")
        .head(_MOST_REPLICAS)
        .collect()
    )
    return [ReplicaRow(**row) for row in rows.iter_rows(named=True)]


def mix(table: pl.DataFrame, floor: int) -> dict[str, list[MixRow]]:
    """The most common values of each of the three that has any."""
    found = {}
    for name in ("app", "template", "thinking"):
        total = pl.when(OK).then("total_ms")
        rows = (
            table.lazy()
            .group_by(value=name)
            .agg(
                requests=pl.len(),
                slow_share=pl.mean("slow"),
                total_p50_ms=quantile(total, 0.5, floor),
                total_p95_ms=quantile(total, 0.95, floor),
                output_tokens_p50=quantile(pl.col("output_tokens"), 0.5, floor),
            )
            .with_columns(share=pl.col("requests") / pl.sum("requests"))
            .filter(pl.col("requests") >= floor)
            .sort("requests", "value", descending=[True, False])
            .head(_MOST_VALUES)
            .collect()
        )
        if rows["value"].count():
            found[name] = [MixRow(**row) for row in rows.iter_rows(named=True)]
    return found
