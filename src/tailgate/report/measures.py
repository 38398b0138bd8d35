"""What the sections have in common, and the figures that are plain sums.

A tally counts requests by model and by a few other keys, with the column `of` naming which. Tallies
add up, so what is read from one is exact for any period: counts, cost, SLOs and engines.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import polars as pl

from tailgate.config.schema import Price, Slos
from tailgate.frame import CACHE_KNOWN, OK, SECONDS, SYNTHETIC

# The fields of a section that grow with the number of requests. A sample's are scaled up.
Count = Annotated[int, "grows with the requests"]
Amount = Annotated[float | None, "grows with the requests"]

Prices = Mapping[str | None, Price]  # by the model's name in the table
Limits = dict[str, dict[str, float]]  # in ms, by class of request and then by measure

FAILED = ~pl.col("outcome").is_in(["ok", "cancelled", "client_error"])
# A warm-up is no call to a model, and neither is another route's answer, such as the model list.
MODEL_CALL = pl.col("source").ne_missing("warmup") & pl.col("operation").ne_missing("other")
ENGINE_TTFT = pl.coalesce("upstream_ttft_ms", "ttft_ms")
HIT_RATE = (
    pl.col("cached_tokens").filter(CACHE_KNOWN).sum()
    / pl.col("input_tokens").filter(CACHE_KNOWN).sum()
).fill_nan(None)
ENDED_AT = pl.col("started_at") + pl.duration(milliseconds=pl.col("total_ms").fill_null(0))
HOUR = pl.col("started_at").dt.truncate("1h")

TIMES = ("total_ms", "ttft_ms", "tpot_ms")
MIX = ("app", "template", "thinking")
FEWEST_PER_BUCKET = 20
PERCENTILE_ERROR = 0.005  # of a percentile that is read from a tally

_PERCENTILES = (0.5, 0.95, 0.99)
_BIN_FACTOR = (1 + PERCENTILE_ERROR) ** 2
_SHORTEST_MS = 0.001
_FEWEST_BUCKETS = 4
_ROUND_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, *(60 * minutes for minutes in _ROUND_MINUTES))
_DAY_S = 86400
_MOST_RUNS, _MOST_ENGINES = 3, 8

_PRICED = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "cost")
_SUMS = ("requests", "failed", *_PRICED)  # A tally's other columns are its keys.
_OUTCOME = pl.col("outcome")
_UPLOAD = pl.col("upload_ms").fill_null(0)
_LEFT_WAITING = pl.col("stream") & (_OUTCOME == "cancelled")
_TOOK = {
    "ttft": pl.coalesce("ttft_ms", pl.when(_LEFT_WAITING).then("total_ms")) - _UPLOAD,
    "tpot": pl.col("tpot_ms"),
    "total": pl.col("total_ms") - (_UPLOAD + pl.col("client_blocked_ms").fill_null(0)),
}


@dataclass(frozen=True)
class Spread:
    requests: Count
    p50: float | None
    p95: float | None
    p99: float | None


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    load_requests: int
    warmup_requests: int
    runs: list[str]  # the largest load tests
    left_out: bool


@dataclass(frozen=True, kw_only=True)
class EngineRow:
    engine: str | None
    version: str | None
    replicas: int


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


def value(frame: pl.DataFrame, expression: pl.Expr) -> Any:
    return frame.select(expression).item()


def copied(rows: pl.DataFrame) -> pl.DataFrame:
    """A few rows' texts would otherwise keep those of their whole frame in memory."""
    return rows.with_columns(pl.col(pl.String) + "").rechunk()


def thinned(frame: pl.DataFrame, most: int) -> pl.DataFrame:
    """A random sample, in order. Every nth request could fall in step with a round robin."""
    if frame.height <= most:
        return frame
    return frame[pl.int_range(frame.height, eager=True).sample(most, seed=0).sort()]


def bucket_seconds(table: pl.DataFrame, most: int) -> int:
    """A round length of time that cuts the table into no more buckets than that."""
    buckets = max(_FEWEST_BUCKETS, min(most, table.height // FEWEST_PER_BUCKET))
    least: float = value(table, SECONDS.max() - SECONDS.min()) / buckets
    return next((s for s in _ROUND_SECONDS if s >= least), math.ceil(least / _DAY_S) * _DAY_S)


def quantile(values: pl.Expr, level: float, floor: int) -> pl.Expr:
    return pl.when(values.count() >= _needed(level, floor)).then(values.quantile(level, "linear"))


def spread(values: pl.Series, floor: int) -> Spread | None:
    known = values.drop_nulls().to_frame("value")
    if known.height < floor:
        return None
    levels = (quantile(pl.col("value"), level, floor).alias(str(level)) for level in _PERCENTILES)
    return Spread(known.height, *known.select(levels).row(0))


def _needed(level: float, floor: int) -> int:
    """With fewer requests, the percentile would give away the time of one of the few slowest."""
    return 1 if floor == 1 else round(floor / 2 / (1 - level))


def tally(table: pl.DataFrame, limits: Limits) -> pl.DataFrame:
    """Of a diagnosis's table, for each hour. A request is slow if it has a `cause`."""
    rows = table.lazy()
    calls = rows.filter(MODEL_CALL)
    minute = pl.col("started_at").dt.epoch("s") // 60 * 60
    version = pl.col("labels").str.json_path_match("$.engine_version")
    # Prices are linear, so requests that know the same counts can be priced as one.
    lacks = {f"no_{name}": pl.col(name).is_null() for name in _PRICED}
    parts = [
        _counted(rows, "time", at=minute, cause="cause", is_call=MODEL_CALL),
        _counted(rows, "price", *_PRICED, ok=OK, **lacks),
        _counted(calls, "replica", pool="pool", name="replica", cause="cause"),
        _counted(calls, "engine", name="replica", engine="engine", labels="replica_labels")
        .with_columns(version=version)
        .drop("labels"),
        *(_counted(calls, kind, name=kind, cause="cause") for kind in MIX),
    ]
    for name in TIMES:
        place = (
            pl.col(name).clip(_SHORTEST_MS).log(_BIN_FACTOR).round().cast(pl.Int32, strict=False)
        )
        parts.append(_counted(calls.filter(OK), name, bin=place).drop_nulls("bin"))
    return pl.concat([*pl.collect_all(parts), slo_tally(table, limits)], how="diagonal_relaxed")


def slo_tally(table: pl.DataFrame, limits: Limits) -> pl.DataFrame:
    is_batch, timed = (
        pl.col("request_class").eq_missing("batch"),
        _OUTCOME.is_in(["ok", "cancelled"]),
    )
    parts = [pl.DataFrame(schema={"of": pl.String})]
    for name, limits_ms in limits.items():
        own = table.lazy().filter(MODEL_CALL, is_batch if name == "batch" else ~is_batch)
        by = {f"by_{key}": timed & (_TOOK[key] > limit) for key, limit in limits_ms.items()}
        counts = _counted(own, "slo", name=pl.lit(name), met=met(limits_ms), by_failed=~timed, **by)
        parts.append(counts.drop_nulls("met").collect())
    return pl.concat(parts, how="diagonal")


def tests_tally(requests: pl.LazyFrame) -> pl.DataFrame:
    """Of the load tests and warm-ups, which are counted even where a report leaves them out."""
    return _counted(requests.filter(SYNTHETIC), "test", source="source", name="run").collect()


def added(tallies: Iterable[pl.DataFrame]) -> pl.DataFrame:
    together = pl.concat(tallies, how="diagonal_relaxed")
    return together.group_by(pl.exclude(_SUMS), maintain_order=True).sum()


def _counted(rows: pl.LazyFrame, of: str, *summed: str, **keys: pl.Expr | str) -> pl.LazyFrame:
    sums = (pl.col(name).cast(pl.Float64).sum() for name in summed)
    return (
        rows.group_by("model", hour=HOUR, **keys)  # type: ignore[arg-type]
        .agg(*sums, requests=pl.len().cast(pl.Int64), failed=FAILED.sum().cast(pl.Int64))
        .with_columns(of=pl.lit(of))
    )


def tallied_spread(counts: pl.DataFrame, measure: str, floor: int) -> Spread | None:
    bins = counts.filter(of=measure).group_by("bin").agg(pl.sum("requests")).sort("bin")
    requests = int(bins["requests"].sum())
    if requests < floor:
        return None
    times, so_far = _BIN_FACTOR ** bins["bin"].to_numpy(), bins["requests"].cum_sum().to_numpy()

    def percentile(level: float) -> float | None:
        rank, beyond = divmod(level * (requests - 1), 1)
        low, high = times[np.searchsorted(so_far, [rank, min(rank + 1, requests - 1)], "right")]
        return float(low + beyond * (high - low)) if requests >= _needed(level, floor) else None

    return Spread(requests, *map(percentile, _PERCENTILES))


def synthetic(counts: pl.DataFrame, left_out: bool, floor: int) -> Synthetic | None:
    """How many of the requests came from load tests and warm-ups, and not from users."""
    tests = counts.filter(of="test")
    if tests.is_empty():
        return None
    load = tests.filter(source="load")
    runs = load.drop_nulls("name").group_by("name").agg(pl.sum("requests"))
    runs = runs.filter(pl.col("requests") >= floor).sort(-pl.col("requests"), "name")
    return Synthetic(
        load_requests=int(load["requests"].sum()),
        warmup_requests=int(tests.filter(source="warmup")["requests"].sum()),
        runs=runs["name"].to_list()[:_MOST_RUNS],
        left_out=left_out,
    )


def engines(counts: pl.DataFrame) -> list[EngineRow]:
    """Which engines served the requests, the most common first. A vendor asks this first."""
    rows = (
        counts.filter(pl.coalesce("engine", "version").is_not_null(), of="engine")
        .group_by("engine", "version")
        .agg(replicas=pl.n_unique("name"))
        .sort("replicas", "engine", "version", descending=True)
    )
    return [EngineRow(**row) for row in rows.head(_MOST_ENGINES).iter_rows(named=True)]


def cost(counts: pl.DataFrame, prices: Prices, floor: int) -> Cost | None:
    """A cost stored with the record stands. The others are worked out at today's prices."""
    groups = added([counts.filter(of="price").drop("hour", strict=False)])
    if not prices and groups["no_cost"].all():
        return None
    priced, unpriced = [], 0
    for group in groups.iter_rows(named=True):
        sent, cached, written, output, amount = (
            None if group[f"no_{name}"] else group[name] for name in _PRICED
        )
        price = prices.get(group["model"])
        if amount is None and price:
            amount = price.cost(sent, cached, written, output)
        if amount is None:
            unpriced += group["requests"] if group["ok"] else 0
            continue
        saved = price.saving(cached, written) if price and cached is not None else None
        priced.append((group["model"], group["requests"], amount, saved))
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


def attainments(counts: pl.DataFrame, slos: Slos, floor: int) -> list[Attainment]:
    """How each class of requests kept its objective."""
    found = []
    for name, slo in slos.by_class().items():
        own, limits = counts.filter(of="slo", name=name), limits_of(slos)[name]
        if (requests := int(own["requests"].sum())) < floor:
            continue
        kept, *missed_by = (
            int(own.filter(flag)["requests"].sum())
            for flag in ("met", *(f"by_{reason}" for reason in ("failed", *limits)))
        )
        by_reason = zip(("failed", *limits), missed_by, strict=True)
        found.append(
            Attainment(
                request_class=name,
                limits_ms=limits,
                target=slo.target,
                requests=requests,
                missed=requests - kept,
                attainment=kept / requests,
                budget_used=(1 - kept / requests) / (1 - slo.target),
                missed_by={reason: count for reason, count in by_reason if count},
            )
        )
    return found


def limits_of(slos: Slos) -> Limits:
    return {
        name: {key: limit * 1000 for key in _TOOK if (limit := getattr(slo, key)) is not None}
        for name, slo in slos.by_class().items()
    }


def met(limits_ms: Mapping[str, float]) -> pl.Expr:
    """The rules of `Slo.met_by`, for a frame. It is null for a request that says nothing."""
    over = [(_TOOK[key] > limit).fill_null(False) for key, limit in limits_ms.items()]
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
