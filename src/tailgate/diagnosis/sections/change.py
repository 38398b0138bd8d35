"""What changed since the previous period: the workload, the speed, or nothing beyond noise."""

import math
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailgate.diagnosis.results import HealthyLine
from tailgate.diagnosis.sections.measures import FAILED, thinned
from tailgate.frame import MOSTLY_CACHED, OK, SECONDS, UNCACHED

COLUMNS = (
    *("started_at", "model", "outcome", "input_tokens", "cached_tokens", "output_tokens"),
    *("ttft_ms", "tpot_ms", "total_ms"),
)
LEAST_REQUESTS = 40  # in each period
WORKLOAD = {"requests_per_s", "input_tokens", "output_tokens"}  # the other measures are of speed
_MOST_REQUESTS = 40_000
_BLOCKS, _RESAMPLES = 16, 200
_LEAST_Z = 3.6
_LEAST_FACTOR = 1.15
# Each with the least difference that counts.
_SHARES = {
    "miss_share": (~MOSTLY_CACHED, 0.1),
    "failed_share": (FAILED, 0.01),
}

# `slowdown` is total time over the healthy line's for the same tokens.
_QUANTILES = (
    *(("input_tokens", 50), ("input_tokens", 95), ("output_tokens", 50), ("output_tokens", 95)),
    *(("total_ms", 50), ("total_ms", 95), ("ttft_ms", 50), ("ttft_ms", 95)),
    *(("tpot_ms", 50), ("tpot_ms", 95), ("slowdown", 50), ("slowdown", 95)),
)


# `time`: it changed, and without token counts nothing says why.
What = Literal["nothing", "workload", "speed", "both", "time"]


@dataclass(frozen=True)
class Shift:
    measure: str
    percentile: int | None
    before: float
    after: float
    changed: bool  # by more than noise, and by enough to feel


@dataclass(frozen=True)
class Span:
    since: datetime
    until: datetime
    requests: int


@dataclass(frozen=True, kw_only=True)
class Change:
    against: Literal["previous_period", "earlier_half"]
    what: What
    before: Span
    after: Span
    shifts: list[Shift]


@dataclass(frozen=True)
class _Estimate:
    """Errors are of the value's logarithm."""

    value: float
    error: float  # if requests were independent
    block_error: float  # from whole stretches of time


def change(
    table: pl.DataFrame, previous: pl.DataFrame | None, line: HealthyLine | None, floor: int
) -> Change | None:
    after = table.select(COLUMNS)
    halves = previous is None or previous.height < LEAST_REQUESTS
    if previous is None or halves:
        early = (SECONDS.min() + SECONDS.max()) / 2 > SECONDS
        before, after = after.filter(early), after.filter(~early)
    else:
        before = previous.select(COLUMNS)
    if min(before.height, after.height) < LEAST_REQUESTS:
        return None
    shifts = [_compare("requests_per_s", None, _rate(before), _rate(after))]
    earlier, later = _measured(before, line), _measured(after, line)
    for name, level in _QUANTILES:
        sides = (_quantile(side[name], level / 100, floor) for side in (earlier, later))
        shifts.append(_compare(name, level, *sides))
    shifts += [_share(name, before, after) for name in _SHARES]
    found = [shift for shift in shifts if shift]
    return Change(
        against="earlier_half" if halves else "previous_period",
        what=_what(found),
        before=_span(before, floor),
        after=_span(after, floor),
        shifts=found,
    )


def _what(shifts: list[Shift]) -> What:
    changed = {shift.measure for shift in shifts if shift.changed}
    steady = {shift.measure for shift in shifts} - changed
    workload = bool(changed & WORKLOAD)
    speed = (
        bool(changed & {"slowdown", "tpot_ms", *_SHARES})
        or ("ttft_ms" in changed and "input_tokens" not in changed)
        or ("total_ms" in changed and "output_tokens" in steady and not workload)
    )
    if speed:
        return "both" if workload else "speed"
    if "total_ms" in changed and "output_tokens" not in changed | steady:
        return "time"
    return "workload" if workload else "nothing"


def _span(frame: pl.DataFrame, floor: int) -> Span:
    times = frame["started_at"].gather([0, -1]).dt.truncate("1us" if floor == 1 else "1m")
    return Span(times[0], times[1], frame.height)


def _measured(frame: pl.DataFrame, line: HealthyLine | None) -> pl.DataFrame:
    expected = pl.lit(None, pl.Float64)
    if line:
        expected = line.fixed_ms + line.input_token_ms * UNCACHED.fill_null(0)
        expected += line.output_token_ms * pl.col("output_tokens")
    slowdown = pl.when(expected > 0).then(pl.col("total_ms") / expected)
    return thinned(frame.filter(OK), _MOST_REQUESTS).with_columns(slowdown=slowdown)


def _compare(
    name: str, level: int | None, before: _Estimate | None, after: _Estimate | None
) -> Shift | None:
    if not before or not after:
        return None
    # Batch-mates aren't independent, hence the blocks. The calmer period sets that noise: a fault
    # in part of the other one is a change, and must not hide itself.
    calm = min(before.block_error, after.block_error)
    noise = math.hypot(max(before.error, calm), max(after.error, calm))
    distance = abs(math.log(after.value / before.value))
    changed = distance >= max(_LEAST_Z * noise, math.log(_LEAST_FACTOR))
    return Shift(name, level, before.value, after.value, changed)


@cache
def _block_weights() -> NDArray[np.float64]:
    """Of each block in each resample."""
    drawn = np.random.default_rng(0).multinomial(_BLOCKS, [1 / _BLOCKS] * _BLOCKS, _RESAMPLES)
    return drawn / _BLOCKS


def _quantile(column: pl.Series, level: float, floor: int) -> _Estimate | None:
    logs: NDArray[np.float64] = np.log(column.filter(column > 0).to_numpy().astype(float))
    if len(logs) < max(LEAST_REQUESTS / 2, round(max(5, floor / 2) / (1 - level))):
        return None
    reach = 2 * math.sqrt(level * (1 - level) / len(logs))
    levels = np.concatenate(([level - reach, level, level + reach], np.linspace(0, 1, 401)))
    values = np.interp(levels, np.linspace(0, 1, len(logs)), np.sort(logs))
    (low, middle, high), grid = values[:3], values[3:]
    blocks = np.array_split(logs, _BLOCKS)
    under = np.array([np.searchsorted(np.sort(b), grid, side="right") / len(b) for b in blocks])
    shares = np.einsum("rb,bg->rg", _block_weights(), under)  # `@` would wake BLAS's threads
    own, median = (grid[np.argmax(shares >= at, axis=1)].std() for at in (level, 0.5))
    # Resampling never goes beyond the worst block, so it underrates how far a tail drifts.
    drift = max(own, median * (1.3 if level == 0.5 else 2.2))
    return _Estimate(math.exp(middle), (high - low) / 4, float(drift))


def _rate(frame: pl.DataFrame) -> _Estimate | None:
    seconds = frame.select(SECONDS).to_series().to_numpy()
    if seconds[-1] - seconds[0] <= 0:
        return None
    counts = np.histogram(seconds, _BLOCKS)[0]
    swing = float(counts.std(ddof=1) / counts.mean()) / math.sqrt(_BLOCKS)
    return _Estimate((len(seconds) - 1) / (seconds[-1] - seconds[0]), len(seconds) ** -0.5, swing)


def _share(name: str, before: pl.DataFrame, after: pl.DataFrame) -> Shift | None:
    marked, least = _SHARES[name]
    sides = [side.select(marked).to_series().drop_nulls().to_numpy() for side in (before, after)]
    if min(map(len, sides)) < LEAST_REQUESTS or not (both := np.concatenate(sides).mean()):
        return None
    calm = min(np.std([block.mean() for block in np.array_split(s, _BLOCKS)]) for s in sides)
    noise = math.sqrt(sum(max(both * (1 - both) / len(s), calm**2 / _BLOCKS) for s in sides))
    earlier, later = (float(side.mean()) for side in sides)
    return Shift(name, None, earlier, later, abs(later - earlier) >= max(_LEAST_Z * noise, least))
