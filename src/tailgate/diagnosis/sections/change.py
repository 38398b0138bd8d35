"""What changed, and when: the workload, the speed, or nothing beyond noise."""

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
_MOST_EDGES = 200  # moments that are tried at first
_LEAST_Z = 3.6
_LEAST_Z_IF_CHOSEN = 5  # the most different of all stretches differs more by chance
_LEAST_FACTOR = 1.15
# A tail of a few requests moves no median. These took twice as long as their neighbours' work did.
_SLOWDOWN = pl.when(OK).then("slowdown")
_LATE = _SLOWDOWN / _SLOWDOWN.rolling_median(LEAST_REQUESTS, min_samples=1, center=True) >= 2
# Each with the least difference that counts.
_SHARES = {
    "miss_share": (~MOSTLY_CACHED, 0.1),
    "failed_share": (FAILED, 0.01),
    "late_share": (pl.col("late"), 0.02),
}

# `slowdown` is total time over the healthy line's for the same tokens.
_QUANTILES = (
    *(("input_tokens", 50), ("input_tokens", 95), ("output_tokens", 50), ("output_tokens", 95)),
    *(("total_ms", 50), ("total_ms", 95), ("ttft_ms", 50), ("ttft_ms", 95)),
    *(("tpot_ms", 50), ("tpot_ms", 95), ("slowdown", 50), ("slowdown", 95)),
)
_LOCATING = tuple(dict(_QUANTILES))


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
    against: Literal["previous_period", "earlier_half"]  # whether earlier requests were read
    what: What
    at: datetime | None  # None if nothing changed, or if no one moment stands out
    ended: datetime | None  # None if the change lasts
    before: Span
    after: Span
    shifts: list[Shift]


@dataclass(frozen=True)
class _Estimate:
    """Errors are of the value's logarithm."""

    value: float
    requests: int
    error: float  # if requests were independent
    block_error: float  # from whole stretches of time


def change(
    table: pl.DataFrame, previous: pl.DataFrame | None, line: HealthyLine | None, floor: int
) -> Change | None:
    """The stretch that differs most from the rest, against the requests before it."""
    if previous is None or previous.height < LEAST_REQUESTS:
        previous = table.clear()
    requests = pl.concat(part.select(COLUMNS) for part in (previous, table))
    if requests.height < 2 * LEAST_REQUESTS or table.height < LEAST_REQUESTS:
        return None
    requests = requests.with_columns(slowdown=_slowdown(line)).with_columns(late=_LATE)
    start, end = _most_different(requests, earliest_end=previous.height + LEAST_REQUESTS)
    if end < requests.height and not _ended(requests, start, end, floor):
        end = requests.height
    shifts = _shifts(requests[:start], requests[start:end], floor, chosen=True)
    is_located = _what(shifts) != "nothing"
    if not is_located:  # an even split still shows a slow drift
        start, end = previous.height or requests.height // 2, requests.height
        shifts = _shifts(requests[:start], requests[start:], floor, chosen=False)
    after = _span(requests[start:end], floor)
    return Change(
        against="previous_period" if previous.height else "earlier_half",
        what=_what(shifts),
        at=after.since if is_located else None,
        ended=None if end == requests.height else _span(requests[end:], floor).since,
        before=_span(requests[:start], floor),
        after=after,
        shifts=shifts,
    )


def _most_different(requests: pl.DataFrame, earliest_end: int) -> tuple[int, int]:
    """Where that stretch starts and ends. Ranks put all measures on one scale, free of outliers."""
    measures = requests.select(
        *(pl.when(OK).then(name) for name in _LOCATING),
        *(marked.cast(pl.Int8).alias(name) for name, (marked, _) in _SHARES.items()),
        pause=SECONDS.diff(),
    )
    ranks = measures.select(pl.all().rank())
    scores = ranks.select(((pl.all() - pl.all().mean()) / pl.all().std()).fill_nan(0).fill_null(0))
    count = requests.height
    sums = np.vstack([np.zeros(scores.width), scores.to_numpy().cumsum(axis=0)])

    def best(starts: NDArray[np.int_], ends: NDArray[np.int_]) -> tuple[int, int]:
        start, end = starts[:, None], ends[None, :]
        inside = end - start
        difference = ((sums[end] - sums[start]) ** 2).sum(axis=2)
        allowed = (start >= LEAST_REQUESTS) & (inside >= LEAST_REQUESTS) & (end >= earliest_end)
        # A few last requests can't show that the change is over.
        allowed &= (end == count) | (end <= count - LEAST_REQUESTS)
        score = np.where(allowed, difference / np.maximum(inside * (count - inside), 1), -1)
        row, column = np.unravel_index(score.argmax(), score.shape)
        return int(starts[row]), int(ends[column])

    places = np.arange(count + 1)
    edges = np.append(places[LEAST_REQUESTS :: 1 + count // _MOST_EDGES], count)
    _, end = best(edges, edges)
    start, _ = best(places, np.array([end]))
    return best(np.array([start]), places)


def _ended(requests: pl.DataFrame, start: int, end: int, floor: int) -> bool:
    """Whether something that moved at the start of the stretch moved again at its end."""
    before, during, after = requests[:start], requests[start:end], requests[end:]
    at_start, at_end = (
        {shift.measure for shift in _shifts(*sides, floor, chosen=True) if shift.changed}
        for sides in ((before, during), (during, after))
    )
    return bool(at_start & at_end)


def _shifts(before: pl.DataFrame, after: pl.DataFrame, floor: int, chosen: bool) -> list[Shift]:
    """`chosen` says that the two were picked for how much they differ."""
    shifts = [_compare("requests_per_s", None, _rate(before), _rate(after), chosen)]
    done = [thinned(side.filter(OK), _MOST_REQUESTS) for side in (before, after)]
    for name, level in _QUANTILES:
        earlier, later = (_quantile(side[name], level / 100, floor) for side in done)
        shifts.append(_compare(name, level, earlier, later, chosen))
    shifts += [_share(name, before, after, chosen) for name in _SHARES]
    return [shift for shift in shifts if shift]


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


def _slowdown(line: HealthyLine | None) -> pl.Expr:
    expected = pl.lit(None, pl.Float64)
    if line:
        expected = line.fixed_ms + line.input_token_ms * UNCACHED.fill_null(0)
        expected += line.output_token_ms * pl.col("output_tokens")
    return pl.when(expected > 0).then(pl.col("total_ms") / expected)


def _compare(
    name: str, level: int | None, before: _Estimate | None, after: _Estimate | None, chosen: bool
) -> Shift | None:
    if not before or not after:
        return None
    # Batch-mates aren't independent, hence the errors from blocks.
    if chosen:
        # A short stretch can't show how far the measure wanders, so the longer one tells.
        short, long = sorted((before, after), key=lambda side: side.requests)
        wander = long.block_error * math.sqrt(long.requests / short.requests)
        noise = math.hypot(max(short.error, wander), max(long.error, long.block_error))
    else:
        # The calmer half tells: a fault in part of the other one must not hide itself.
        calm = min(before.block_error, after.block_error)
        noise = math.hypot(max(before.error, calm), max(after.error, calm))
    by_chance = (_LEAST_Z_IF_CHOSEN if chosen else _LEAST_Z) * noise
    distance = abs(math.log(after.value / before.value))
    changed = distance >= max(by_chance, math.log(_LEAST_FACTOR))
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
    return _Estimate(math.exp(middle), len(logs), (high - low) / 4, float(drift))


def _rate(frame: pl.DataFrame) -> _Estimate | None:
    seconds = frame.select(SECONDS).to_series().to_numpy()
    if seconds[-1] - seconds[0] <= 0:
        return None
    counts = np.histogram(seconds, _BLOCKS)[0]
    swing = float(counts.std(ddof=1) / counts.mean()) / math.sqrt(_BLOCKS)
    rate = (len(seconds) - 1) / (seconds[-1] - seconds[0])
    return _Estimate(rate, len(seconds), len(seconds) ** -0.5, swing)


def _share(name: str, before: pl.DataFrame, after: pl.DataFrame, chosen: bool) -> Shift | None:
    marked, least = _SHARES[name]
    sides = [side.select(marked).to_series().drop_nulls().to_numpy() for side in (before, after)]
    if min(map(len, sides)) < LEAST_REQUESTS or not (both := np.concatenate(sides).mean()):
        return None
    swings = [np.std([block.mean() for block in np.array_split(s, _BLOCKS)]) for s in sides]
    if chosen:  # as in `_compare`
        long = int(len(sides[1]) > len(sides[0]))
        wanders = [swings[long] ** 2 * len(sides[long]) / len(side) for side in sides]
    else:
        wanders = [min(swings) ** 2] * 2
    by_side = zip(sides, wanders, strict=True)
    noise = math.sqrt(sum(max(both * (1 - both) / len(s), w / _BLOCKS) for s, w in by_side))
    earlier, later = (float(side.mean()) for side in sides)
    by_chance = (_LEAST_Z_IF_CHOSEN if chosen else _LEAST_Z) * noise
    return Shift(name, None, earlier, later, abs(later - earlier) >= max(by_chance, least))
