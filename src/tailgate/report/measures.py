"""What the sections have in common: kinds of requests, percentiles and samples.

The table that the sections read.

How many of the requests came from load tests and warm-ups, and not from users.

Which engines served the requests. It is the first thing that a vendor asks.

What the requests cost, and what the cache saved, in the currency of the prices.

How each class of requests kept its objective. The rules are `Slo.met_by`'s, for a frame.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from tailgate.config.schema import Price, Slo, Slos
from tailgate.diagnosis.results import Diagnosis
from tailgate.frame import CACHE_KNOWN, OK, SYNTHETIC

FAILED = ~pl.col("outcome").is_in(["ok", "cancelled", "client_error"])
# Neither a warm-up nor another route's answer, such as the list of models.
MODEL_CALL = pl.col("source").ne_missing("warmup") & pl.col("operation").ne_missing("other")
ENGINE_TTFT = pl.coalesce("upstream_ttft_ms", "ttft_ms")
HIT_RATE = (
    pl.col("cached_tokens").filter(CACHE_KNOWN).sum()
    / pl.col("input_tokens").filter(CACHE_KNOWN).sum()
).fill_nan(None)


@dataclass(frozen=True)
class Spread:
    requests: int
    p50: float | None
    p95: float | None
    p99: float | None


def quantile(values: pl.Expr, level: float, floor: int) -> pl.Expr:
    """Null where it would be the value of one of the few largest."""
    needed = 1 if floor == 1 else round(floor / 2 / (1 - level))
    return pl.when(values.count() >= needed).then(values.quantile(level, "linear"))


def spread(values: pl.Series, floor: int) -> Spread | None:
    known = values.drop_nulls().to_frame("value")
    if known.height < floor:
        return None
    levels = (quantile(pl.col("value"), p / 100, floor).alias(str(p)) for p in (50, 95, 99))
    return Spread(known.height, *known.select(levels).row(0))


def value(frame: pl.DataFrame, expression: pl.Expr) -> Any:
    return frame.select(expression).item()


def thinned(frame: pl.DataFrame, most: int) -> pl.DataFrame:
    """In order. At random, as every nth could fall in step with a round robin."""
    if frame.height <= most:
        return frame
    return frame[pl.int_range(frame.height, eager=True).sample(most, seed=0).sort()]


def fingerprints(frame: pl.DataFrame) -> list[list[tuple[int, str]]]:
    """Each request's `prefix`; empty where it wasn't read."""
    decode = msgspec.json.Decoder(list[tuple[int, str]]).decode
    return [decode(text) if text else [] for text in frame["prefix"]]


def round_step(seconds: float) -> int:
    """The next length of time that a clock's face divides into."""
    minutes = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)
    steps = (1, 2, 5, 10, 15, 30, *(60 * count for count in minutes))
    return next((step for step in steps if step >= seconds), math.ceil(seconds / 86400) * 86400)


COLUMNS = (
    *("record_id", "request_id", "started_at", "gateway", "source", "pool", "replica", "dialect"),
    *("replica_labels", "model", "operation", "stream", "app", "session", "run", "request_class"),
    *("template", "thinking", "max_tokens", "has_tools", "structured_output", "images", "status"),
    *("finish_reason", "attempts", "client_retry", "outcome", "input_tokens", "cached_tokens"),
    *("cache_write_tokens", "output_tokens", "reasoning_tokens", "cache", "miss_reason"),
    *("changed_part", "changed_offset", "cost", "upload_ms", "gateway_ms", "wait_ms", "retry_ms"),
    *("connect_ms", "upstream_ttft_ms", "queue_ms", "ttft_ms", "decode_ms", "tpot_ms"),
    *("max_gap_ms", "stalls", "held_ms", "client_blocked_ms", "finish_ms", "total_ms"),
    *("inflight", "kv_usage", "engine", "is_provider", "engine_hit_rate"),
)


def marked_table(diagnosis: Diagnosis) -> pl.DataFrame:
    """With no null among the marks, and `system_slow`: slow by a cause that is the system's."""
    causes = [finding.cause for finding in diagnosis.findings if finding.kind == "system"]
    cause = pl.col("cause").cast(pl.String)
    system = cause.is_in(pl.Series(causes, dtype=pl.String).implode())
    return diagnosis.table.select(
        *COLUMNS,
        "prefix",  # null but for the latest requests
        "estimated_cached_tokens",
        "expected_ms",
        cause,
        pl.col("slow", "above_line").fill_null(False),
        system_slow=(pl.col("slow") & system).fill_null(False),
    )


_MOST_RUNS = 3


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    load_requests: int
    warmup_requests: int
    runs: list[str]  # the largest load tests
    left_out: bool


def synthetic(requests: pl.LazyFrame, left_out: bool, floor: int) -> Synthetic | None:
    found = requests.select("source", "run").filter(SYNTHETIC).collect()
    if found.is_empty():
        return None
    load = found.filter(source="load")
    runs = load["run"].drop_nulls().value_counts().filter(pl.col("count") >= floor)
    return Synthetic(
        load_requests=load.height,
        warmup_requests=found.height - load.height,
        runs=runs.sort("count", "run", descending=[True, False])["run"].to_list()[:_MOST_RUNS],
        left_out=left_out,
    )


_MOST_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class EngineRow:
    engine: str | None
    version: str | None
    replicas: int


def engines(table: pl.DataFrame) -> list[EngineRow]:
    """The most common first."""
    rows = (
        table.select("replica", "engine", "replica_labels")
        .unique()
        .with_columns(version=pl.col("replica_labels").str.json_path_match("$.engine_version"))
        .filter(pl.coalesce("engine", "version").is_not_null())
        .group_by("engine", "version")
        .agg(replicas=pl.n_unique("replica"))
        .sort("replicas", "engine", "version", descending=True)
    )
    return [EngineRow(**row) for row in rows.head(_MOST_LISTED).iter_rows(named=True)]


Prices = Mapping[str | None, Price]  # by the model's name in the table

_COUNTS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")


@dataclass(frozen=True, kw_only=True)
class ModelCost:
    model: str | None
    requests: int  # those whose cost is known
    cost: float
    per_request: float
    saved_by_cache: float | None  # against no cache; negative if writes cost more than reads saved


@dataclass(frozen=True, kw_only=True)
class Cost:
    total: float
    saved_by_cache: float | None
    unpriced_requests: int  # ended well, but without a price or the token counts
    models: list[ModelCost]


def cost(table: pl.DataFrame, prices: Prices, floor: int) -> Cost | None:
    """A cost stored with the record stands. The others are worked out at today's prices."""
    if not prices and not table["cost"].count():
        return None
    # Prices are linear, so requests that know the same counts can be priced as one.
    knows = [pl.col(name).is_null().alias(f"no_{name}") for name in (*_COUNTS, "cost")]
    groups = table.group_by("model", *knows).agg(pl.len(), pl.sum(*_COUNTS, "cost"), ok=OK.sum())
    priced, unpriced = [], 0
    for group in groups.iter_rows(named=True):
        sent, cached, written, output, amount = (
            None if group[f"no_{name}"] else group[name] for name in (*_COUNTS, "cost")
        )
        price = prices.get(group["model"])
        if amount is None and price:
            amount = price.cost(sent, cached, written, output)
        if amount is None:
            unpriced += group["ok"]
            continue
        saved = price.saving(cached, written) if price and cached is not None else None
        priced.append((group["model"], group["len"], amount, saved))
    schema = {"model": pl.String, "requests": pl.Int64, "cost": pl.Float64, "saved": pl.Float64}
    rows = (
        pl.DataFrame(priced, schema, orient="row")
        .group_by("model")
        .agg(
            pl.sum("requests", "cost"),
            per_request=pl.sum("cost") / pl.sum("requests"),
            saved_by_cache=pl.when(pl.count("saved") > 0).then(pl.sum("saved")),
        )
        .filter(pl.col("requests") >= floor)
        .sort("cost", "model", descending=True)
    )
    models = [ModelCost(**row) for row in rows.iter_rows(named=True)]
    savings = [model.saved_by_cache for model in models if model.saved_by_cache is not None]
    return Cost(
        total=sum(model.cost for model in models),
        saved_by_cache=sum(savings) if savings else None,
        unpriced_requests=unpriced,
        models=models,
    )


_OUTCOME = pl.col("outcome")
_UPLOAD = pl.col("upload_ms").fill_null(0)
_LEFT_WAITING = pl.col("stream") & (_OUTCOME == "cancelled")
_TOOK = {
    "ttft": pl.coalesce("ttft_ms", pl.when(_LEFT_WAITING).then("total_ms")) - _UPLOAD,
    "tpot": pl.col("tpot_ms"),
    "total": pl.col("total_ms") - (_UPLOAD + pl.col("client_blocked_ms").fill_null(0)),
}


@dataclass(frozen=True, kw_only=True)
class Attainment:
    request_class: str
    limits_ms: dict[str, float]
    target: float
    requests: int  # that count
    missed: int
    attainment: float
    budget_used: float  # 1 is all the misses that the target allows in this period
    missed_by: dict[str, int]  # `failed`, or a limit; a request may pass several


def attainments(table: pl.DataFrame, slos: Slos, floor: int) -> list[Attainment]:
    found = []
    is_batch = pl.col("request_class").eq_missing("batch")
    for name, slo in slos.by_class().items():
        limits = _limits_ms(slo)
        timed = _OUTCOME.is_in(["ok", "cancelled"])
        reasons = {key: timed & (_TOOK[key] > limit) for key, limit in limits.items()}
        counts = (
            table.lazy()
            .filter(is_batch if name == "batch" else ~is_batch)
            .select(met=met(slo), failed=~timed, **reasons)
            .drop_nulls("met")
            .select(pl.len(), pl.all().sum())
            .collect()
            .row(0, named=True)
        )
        requests, kept = counts.pop("len"), counts.pop("met")
        if requests >= floor:
            found.append(
                Attainment(
                    request_class=name,
                    limits_ms=limits,
                    target=slo.target,
                    requests=requests,
                    missed=requests - kept,
                    attainment=kept / requests,
                    budget_used=(1 - kept / requests) / (1 - slo.target),
                    missed_by={reason: count for reason, count in counts.items() if count},
                )
            )
    return found


def met(slo: Slo) -> pl.Expr:
    """Null for a request that says nothing about the service."""
    over = [(_TOOK[key] > limit).fill_null(False) for key, limit in _limits_ms(slo).items()]
    exceeded = pl.any_horizontal(pl.lit(False), *over)
    return (
        pl.when(_OUTCOME == "client_error")
        .then(None)
        .when(_OUTCOME == "rejected")
        .then(pl.when(pl.col("status") >= 500).then(False))
        .when(_OUTCOME == "cancelled")
        .then(pl.when(pl.col("upload_ms").is_not_null() & exceeded).then(False))
        .otherwise((_OUTCOME == "ok") & ~exceeded)
    )


def _limits_ms(slo: Slo) -> dict[str, float]:
    return {key: limit * 1000 for key in _TOOK if (limit := getattr(slo, key)) is not None}
