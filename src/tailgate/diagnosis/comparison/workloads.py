"""Ways in which two sides were not asked for the same work."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from tailgate.diagnosis.comparison.rates import mean_difference, throughput
from tailgate.diagnosis.comparison.sides import TOKENS, Sides
from tailgate.frame import CACHE_KNOWN, OK

MIX = ("model", "app", "operation", "stream", "thinking", "request_class")

_RISK = 0.002  # of each check, as there are many
_NOTABLE = 0.1
_FEWEST = {0.5: 10, 0.95: 200}


def token_differences(sides: Sides) -> Iterator[str]:
    for column in TOKENS:
        known = sides.where(OK, pl.col(column).is_not_null())
        levels = [level for level, fewest in _FEWEST.items() if known.fewest >= fewest]
        if not levels:
            continue
        percentiles = known.percentiles(column)
        for level in levels:
            if percentiles.differ(level, _RISK) and abs(percentiles.change(level)) >= _NOTABLE:
                a, b = (np.quantile(side, level) for side in known.arrays(column))
                name = f"P{level * 100:.0f} of {column.replace('_', ' ')}"
                yield f"{name} is {a:,.0f} in A and {b:,.0f} in B"
                break


def other_differences(sides: Sides) -> Iterator[str]:
    yield from _rate(sides)
    for column in MIX:
        yield from _mix(sides, column)
    known = sides.where(OK, CACHE_KNOWN)
    cached = pl.col("cached_tokens") / pl.col("input_tokens")
    if shares := _differing_means(known, cached):
        yield "on average {:.0%} of a prompt was cached in A and {:.0%} in B".format(*shares)


def _rate(sides: Sides) -> Iterator[str]:
    # A canary gets less traffic than the rest of the fleet, but each replica should get the same.
    replicas = [max(frame["replica"].drop_nulls().n_unique(), 1) for frame in sides]
    a_share, b_share = (1 / count if sides.paired else 1 for count in replicas)
    offered = Sides(
        sides.a.with_columns(outcome=pl.lit("ok"), total_ms=0, share=a_share),
        sides.b.with_columns(outcome=pl.lit("ok"), total_ms=0, share=b_share),
        sides.paired,
    )
    rate = throughput(offered, "offered", pl.col("share"), _RISK)
    if ((rate.low or 0) > 0 or (rate.high or 0) < 0) and abs(rate.change or 0) >= _NOTABLE:
        each = " per replica" if a_share != b_share else ""
        yield f"A got {rate.a:,.2f} requests a second{each} and B {rate.b:,.2f}"


def _mix(sides: Sides, column: str) -> Iterator[str]:
    if not all(frame[column].count() for frame in sides):
        return  # one side doesn't say
    weighted = [
        frame.select(column, weight=pl.lit(way / frame.height))
        for way, frame in zip((-1, 1), sides, strict=True)
    ]
    gaps = pl.concat(weighted).group_by(column).agg(pl.col("weight").sum().abs().round(9))
    value = gaps.sort("weight", column, descending=True, nulls_last=True)[column][0]
    if shares := _differing_means(sides, pl.col(column).eq_missing(value)):
        yield f"{column} is {value!r} for {shares[0]:.0%} of A and {shares[1]:.0%} of B"


def _differing_means(sides: Sides, value: pl.Expr) -> tuple[float, float] | None:
    if sides.fewest < _FEWEST[0.5]:
        return None
    difference, margin, _ = mean_difference(sides, value, _RISK)
    a, b = (float(side.mean()) for side in sides.arrays(value))
    return (a, b) if abs(difference) > max(margin, _NOTABLE) else None
