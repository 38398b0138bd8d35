"""What the sections have in common: kinds of requests, percentiles and samples."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from tailgate.frame import CACHE_KNOWN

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
