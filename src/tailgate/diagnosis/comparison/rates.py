"""Errors and throughput."""

import numpy as np
import polars as pl

from tailgate.diagnosis.comparison.blocks import SLICES, Blocks, student, sums_by_slice
from tailgate.diagnosis.comparison.results import Metric
from tailgate.diagnosis.comparison.sides import Sides, has_real_times
from tailgate.frame import OK

# One outage is a single event, which no test can tell from chance, but nobody wants it to pass.
_OUTAGE_SHARE, _OUTAGE_FACTOR, _OUTAGE_REQUESTS = 0.05, 10, 10
_THROUGHPUT_BLOCKS = 8


def mean_difference(sides: Sides, value: pl.Expr, risk: float) -> tuple[float, float, int]:
    """B's mean less A's, its margin, and the number of blocks."""
    slices, values = sides.arrays("slice"), sides.arrays(value.cast(pl.Float64))
    blocks, sums = Blocks.fitting(slices, values, sides.paired), sums_by_slice(slices, values)
    margin = blocks.margin(sums, float(np.concatenate(values).var()), risk)
    return blocks.difference(sums), margin, blocks.number


def error_rate(sides: Sides, risk: float, min_change: float) -> Metric:
    a, b = (float(failed.mean()) for failed in sides.arrays(~OK))
    change, margin, blocks = mean_difference(sides, ~OK, risk)
    # Where one side is small, a single failure is a large step. With none seen, some may hide.
    margin = margin + 0.5 / sides.fewest if a or b else -np.log(risk / 2) / sides.fewest
    fewer, more = sorted((a, b))
    is_outage = (
        more - fewer >= _OUTAGE_SHARE
        and more >= _OUTAGE_FACTOR * fewer
        and more * sides.fewest >= _OUTAGE_REQUESTS
    )
    differs = is_outage or (abs(change) > margin and more >= fewer * (1 + min_change))
    return Metric(
        name="error_rate",
        a=a,
        b=b,
        change=change,
        low=max(0.0 - a, float(change - margin)),
        high=min(1 - a, float(change + margin)),
        result=("worse" if b > a else "better") if differs else "no_difference_shown",
        blocks=blocks,
    )


def throughput(sides: Sides, name: str, amount: pl.Expr, risk: float) -> Metric:
    """It follows the load that was offered, so it is shown but decides nothing."""
    (a, a_error), (b, b_error) = (_per_second(frame, amount) for frame in sides)
    metric = Metric(name=name, a=a, b=b, result="not_judged")
    if a and b:
        metric.change = b / a - 1
    if a and b and sides.fewest >= SLICES:
        margin = student(risk, 2 * _THROUGHPUT_BLOCKS - 2) * np.hypot(a_error, b_error)
        metric.low, metric.high = (float(b / a * np.exp(way * margin) - 1) for way in (-1, 1))
        metric.blocks = _THROUGHPUT_BLOCKS
    return metric


def _per_second(frame: pl.DataFrame, amount: pl.Expr) -> tuple[float | None, float]:
    """With its relative standard error. A run's ramp and its last stragglers are left out."""
    ended = pl.col("at_s") + pl.col("total_ms").fill_null(0) / 1000
    done = frame.select(ended, amount=pl.when(OK).then(amount).otherwise(0))
    ends, amounts = done.fill_null(0).to_numpy().T
    period = (frame["at_s"][0], ends.max())
    if frame.height >= SLICES:
        period = tuple(np.quantile(ends, [0.05, 0.95]))
    seconds, unknown = period[1] - period[0], done["amount"].null_count() > 0.1 * frame.height
    if unknown or seconds < 1e-3 or not has_real_times(frame):
        return None, 0.0
    by_block, _ = np.histogram(ends - period[0], _THROUGHPUT_BLOCKS, (0, seconds), weights=amounts)
    error = by_block.std(ddof=1) / np.sqrt(_THROUGHPUT_BLOCKS) / (by_block.mean() or 1)
    return float(by_block.sum() / seconds), float(error)
