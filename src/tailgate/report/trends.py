"""What a period shows over time: when the slow requests came, what changed, and safe timeouts.

Requests that share a batch or a minute are not independent. So every test here also measures its
noise between whole blocks of time, and believes the larger of the two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from itertools import product
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailgate.diagnosis.results import HealthyLine
from tailgate.frame import MOSTLY_CACHED, OK, SECONDS, SYNTHETIC, UNCACHED
from tailgate.record import FleetEvent
from tailgate.report.measures import (
    ENGINE_TTFT,
    FAILED,
    FEWEST_PER_BUCKET,
    Count,
    bucket_seconds,
    thinned,
    value,
)

# The timeline.
_MOST_BUCKETS = 60
_MOST_EVENTS = 200
_FEWEST_SLOW = 10
_FEWEST_RUNS = 5
_CLUSTER_P = 1e-4
_LEAST_SWING = 0.45  # of the slow share between runs, beyond chance, relative to its mean
_FEWEST_BUCKETS = 6  # to tell the busy third from the quiet one
_LEAST_PEAK = 1.3  # the busy third's traffic over the quiet third's
_LEAST_CORRELATION, _CORRELATION_Z = 0.5, 2.6  # of the slow share with the traffic

# What changed.
WORKLOAD = {"requests_per_s", "input_tokens", "output_tokens"}  # The other measures are of speed.
_FEWEST_REQUESTS, _MOST_REQUESTS = 40, 40_000  # on each side
_FEWEST_BEYOND = 5  # requests above a percentile, for it to be compared
_BLOCKS, _RESAMPLES, _GRID_POINTS = 16, 200, 401
_MOST_EDGES = 200  # moments that are tried at first
_CHANGE_Z = 3.6
_CHOSEN_CHANGE_Z = 5  # The most different of all stretches differs more by chance.
_LEAST_FACTOR = 1.15
# Resampling never goes beyond the worst block, so it underrates how far a percentile drifts. These
# factors on the median's drift make up for that.
_DRIFT = {0.5: 1.3, 0.95: 2.2}
_COLUMNS = (
    *("started_at", "model", "outcome", "input_tokens", "cached_tokens", "output_tokens"),
    *("ttft_ms", "tpot_ms", "total_ms"),
)
# `slowdown` is total time over the healthy line's for the same tokens.
_MEASURES = ("input_tokens", "output_tokens", "total_ms", "ttft_ms", "tpot_ms", "slowdown")
# A tail of a few requests moves no median, so those twice as slow as their neighbours are counted.
_SLOWDOWN = pl.when(OK).then("slowdown")
_LATE = _SLOWDOWN / _SLOWDOWN.rolling_median(_FEWEST_REQUESTS, min_samples=1, center=True) >= 2
# Each share comes with the least difference that counts.
_SHARES = {
    "miss_share": (~MOSTLY_CACHED, 0.1),
    "failed_share": (FAILED, 0.01),
    "late_share": (pl.col("late"), 0.02),
}

# Timeouts.
TIMEOUT_REQUESTS = 3000  # so that fewer than one later request in 1,000 is slower than all of them
LEAST_MINUTES = 60  # in each of which one of them began
_HEADROOM = 3  # over the longest that was seen
_P99_HEADROOM = 2
_FEWEST_UNCACHED = 20
# The steps are coarse, so that a setting is easy to read and gives away no request's own time.
_LADDER_S = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 900, 1800)
# Under these, a lost packet or a pause of the host would end healthy requests.
_LEAST_S = {"first_token": 1, "stall": 0.2, "idle": 5, "response": 10}
_COMPLETED = OK & ~SYNTHETIC & pl.col("total_ms").is_not_null()
_SILENCE = pl.when(pl.col("max_gap_ms").is_not_null()).then(
    pl.max_horizontal("max_gap_ms", "held_ms")
)

Pattern = Literal["random", "clusters", "peak_hours", "unknown"]
# `time` means that it changed, and that without token counts nothing says why.
What = Literal["nothing", "workload", "speed", "both", "time"]


@dataclass(frozen=True)
class Bucket:
    at: datetime
    requests: int
    slow: int
    system_slow: int


@dataclass(frozen=True)
class Event:
    at: datetime
    kind: str
    pool: str | None
    replica: str | None
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class Timeline:
    pattern: Pattern
    of: str  # whose pattern it is: `slow`, or `system_slow` where there are enough of those
    share: float
    busy_share: float | None  # in the third of the buckets with most requests
    quiet_share: float | None
    worst: Bucket | None
    bucket_s: int
    buckets: list[Bucket]
    event_count: int
    events: list[Event]  # the latest


def timeline(
    table: pl.DataFrame,
    events: Sequence[FleetEvent],
    floor: int,
    minutes: pl.DataFrame | None = None,
) -> Timeline:
    """If the table is a sample, `minutes` has the exact counts."""
    step = max(bucket_seconds(table, _MOST_BUCKETS), 0 if minutes is None else 60)
    counts = (
        table.select("slow", "system_slow", at=SECONDS, requests=1) if minutes is None else minutes
    )
    rows = (
        counts.group_by(pl.col("at") // step * step)
        .agg(pl.sum("requests", "slow", "system_slow"))
        .filter(pl.col("requests") >= floor)
        .sort("at")
    )
    buckets = [Bucket(datetime.fromtimestamp(at, UTC), *rest) for at, *rest in rows.iter_rows()]
    # Long answers come at random, and would blur the pattern of a fault.
    of = "system_slow" if table["system_slow"].sum() >= _FEWEST_SLOW else "slow"
    marks = table[of].to_numpy()
    whole = rows[1:-1]  # The period cuts the first and the last short.
    requests, slow = whole["requests"].to_numpy().astype(float), whole[of].to_numpy().astype(float)
    quiet, busy = _quiet_and_busy(requests, slow)
    pattern: Pattern = "unknown"
    if marks.sum() >= _FEWEST_SLOW and len(marks) >= _FEWEST_RUNS * FEWEST_PER_BUCKET:
        pattern = "clusters" if _is_clustered(marks) else "random"
        if pattern == "clusters" and _follows_traffic(requests, slow):
            pattern = "peak_hours"
    share = value(counts, pl.sum(of) / pl.sum("requests"))
    return Timeline(
        pattern=pattern,
        of=of,
        share=share,
        busy_share=busy,
        quiet_share=quiet,
        worst=max(buckets, key=lambda b: getattr(b, of) - share * b.requests, default=None),
        bucket_s=step,
        buckets=buckets,
        event_count=len(events),
        events=[Event(e.at, e.kind, e.pool, e.replica, e.reason) for e in events[-_MOST_EVENTS:]],
    )


def _is_clustered(marks: NDArray[np.bool_]) -> bool:
    """A chi-squared test on runs of consecutive requests, from short runs to long ones."""
    from scipy.special import chdtrc  # `explain` imports this module, and must start quickly.

    share = marks.mean()
    if share == 1:
        return False
    size = min(max(FEWEST_PER_BUCKET, math.ceil(2 / share)), len(marks) // _FEWEST_RUNS)
    while (runs := len(marks) // size) >= _FEWEST_RUNS:
        variance = marks[: runs * size].reshape(runs, size).mean(axis=1).var(ddof=1)
        by_chance = share * (1 - share) / size
        is_sure = chdtrc(runs - 1, (runs - 1) * variance / by_chance) <= _CLUSTER_P
        if is_sure and variance - by_chance >= (_LEAST_SWING * share) ** 2:
            return True
        size *= 3
    return False


def _thirds(requests: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    order, third = np.argsort(requests, kind="stable"), len(requests) // 3
    return order[:third], order[-third:]


def _quiet_and_busy(
    requests: NDArray[np.float64], slow: NDArray[np.float64]
) -> tuple[float | None, float | None]:
    if len(requests) < _FEWEST_BUCKETS:
        return None, None
    quiet, busy = (float(slow[part].sum() / requests[part].sum()) for part in _thirds(requests))
    return quiet, busy


def _follows_traffic(requests: NDArray[np.float64], slow: NDArray[np.float64]) -> bool:
    """Whether the slow share rises with the traffic, and the traffic has real peaks."""
    if len(requests) < _FEWEST_BUCKETS or (slow / requests).std() == 0:
        return False
    quiet, busy = _thirds(requests)
    beyond_poisson = requests.var() > 2 * requests.mean()
    if not beyond_poisson or requests[busy].sum() < _LEAST_PEAK * requests[quiet].sum():
        return False
    r = min(np.corrcoef(requests, slow / requests)[0, 1], 0.999)
    fishers_z = math.atanh(max(r, 0)) * math.sqrt(len(requests) - 3)
    return bool(r >= _LEAST_CORRELATION and fishers_z >= _CORRELATION_Z)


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
    requests: Count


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
    if previous is None or previous.height < _FEWEST_REQUESTS:
        previous = table.clear()
    requests = pl.concat(part.select(_COLUMNS) for part in (previous, table))
    if requests.height < 2 * _FEWEST_REQUESTS or table.height < _FEWEST_REQUESTS:
        return None
    requests = requests.with_columns(slowdown=_slowdown(line)).with_columns(late=_LATE)
    start, end = _most_different(requests, earliest_end=previous.height + _FEWEST_REQUESTS)
    if end < requests.height and not _ended(requests, start, end, floor):
        end = requests.height
    shifts = _shifts(requests[:start], requests[start:end], floor, chosen=True)
    is_located = _what(shifts) != "nothing"
    if not is_located:  # An even split may still show a slow drift.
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
        *(pl.when(OK).then(name) for name in _MEASURES),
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
        allowed = (start >= _FEWEST_REQUESTS) & (inside >= _FEWEST_REQUESTS) & (end >= earliest_end)
        # A few last requests can't show that the change is over.
        allowed &= (end == count) | (end <= count - _FEWEST_REQUESTS)
        score = np.where(allowed, difference / np.maximum(inside * (count - inside), 1), -1)
        row, column = np.unravel_index(score.argmax(), score.shape)
        return int(starts[row]), int(ends[column])

    places = np.arange(count + 1)
    edges = np.append(places[_FEWEST_REQUESTS :: 1 + count // _MOST_EDGES], count)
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
    for name, level in product(_MEASURES, (50, 95)):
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
    if chosen:
        # A short stretch can't show how far the measure wanders, so the longer one is asked.
        short, long = sorted((before, after), key=lambda side: side.requests)
        wander = long.block_error * math.sqrt(long.requests / short.requests)
        noise = math.hypot(max(short.error, wander), max(long.error, long.block_error))
    else:
        # The noise is the calmer side's, or a fault in part of the other would hide itself.
        calm = min(before.block_error, after.block_error)
        noise = math.hypot(max(before.error, calm), max(after.error, calm))
    by_chance = (_CHOSEN_CHANGE_Z if chosen else _CHANGE_Z) * noise
    distance = abs(math.log(after.value / before.value))
    changed = distance >= max(by_chance, math.log(_LEAST_FACTOR))
    return Shift(name, level, before.value, after.value, changed)


@cache
def _block_weights() -> NDArray[np.float64]:
    """The weight of each block in each resample of a block bootstrap."""
    drawn = np.random.default_rng(0).multinomial(_BLOCKS, [1 / _BLOCKS] * _BLOCKS, _RESAMPLES)
    return drawn / _BLOCKS


def _quantile(column: pl.Series, level: float, floor: int) -> _Estimate | None:
    logs: NDArray[np.float64] = np.log(column.filter(column > 0).to_numpy().astype(float))
    if len(logs) < max(_FEWEST_REQUESTS / 2, round(max(_FEWEST_BEYOND, floor / 2) / (1 - level))):
        return None
    reach = 2 * math.sqrt(level * (1 - level) / len(logs))
    levels = np.concatenate(
        ([level - reach, level, level + reach], np.linspace(0, 1, _GRID_POINTS))
    )
    values = np.interp(levels, np.linspace(0, 1, len(logs)), np.sort(logs))
    (low, middle, high), grid = values[:3], values[3:]
    blocks = np.array_split(logs, _BLOCKS)
    under = np.array([np.searchsorted(np.sort(b), grid, side="right") / len(b) for b in blocks])
    shares = np.einsum("rb,bg->rg", _block_weights(), under)  # `@` would wake BLAS's threads
    own, median = (grid[np.argmax(shares >= at, axis=1)].std() for at in (level, 0.5))
    drift = max(own, median * _DRIFT[level])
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
    if min(map(len, sides)) < _FEWEST_REQUESTS or not (both := np.concatenate(sides).mean()):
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
    by_chance = (_CHOSEN_CHANGE_Z if chosen else _CHANGE_Z) * noise
    return Shift(name, None, earlier, later, abs(later - earlier) >= max(by_chance, least))


@dataclass(frozen=True, kw_only=True)
class SuggestedTimeouts:
    seconds: dict[str, float]  # by key of the `timeouts` setting
    yaml: str
    uncached_p99_ms: float | None  # of the slowest model
    requests: Count  # healthy ones, from which they were taken
    would_cut: Count  # requests that the system slowed and that ended well


def suggest_timeouts(
    table: pl.DataFrame, floor: int, extremes: pl.DataFrame | None = None
) -> SuggestedTimeouts | None:
    """Limits that later healthy requests won't meet. All models share them, so the slowest decides.

    If n healthy requests all took less than some time, then with 95% confidence fewer than 3 in n
    later ones take more, whatever their distribution. That holds only for traffic like the sample,
    which a load test or a few busy seconds are not. So the sample must be real, large and long, and
    each limit stands well above its longest time.

    If the table leaves requests out, `extremes` has the longest of them all.
    """
    done = _completed(table)
    healthy = done.filter(~pl.col("system_slow"))
    if not _is_enough(healthy):
        return None
    longest = healthy if extremes is None else _completed(extremes).filter(~pl.col("system_slow"))
    seconds, p99 = {}, None
    if _is_enough(timed := healthy.drop_nulls("ttft")):
        p99 = _uncached_p99(timed)
        seconds["first_token"] = _setting("first_token", _HEADROOM * value(longest, pl.max("ttft")))
    if _is_enough(streams := healthy.drop_nulls("max_gap_ms")):
        # `stall` only marks a request, so it may lie nearer to the usual gaps.
        gaps = streams.group_by("model").agg(pl.quantile("max_gap_ms", 0.99))
        seconds["stall"] = _setting("stall", _P99_HEADROOM * value(gaps, pl.max("max_gap_ms")))
        silence = value(longest, _SILENCE.max())
        # A preempted request goes through queue and prefill again, in the middle of its stream.
        seconds["idle"] = _setting("idle", _HEADROOM * silence, 1000 * max(seconds.values()))
    first_token_ms = 1000 * seconds.get("first_token", 0)
    seconds["response"] = _setting(
        "response",
        _HEADROOM * value(longest, pl.max("total_ms")),
        first_token_ms + 1000 * seconds.get("idle", 0),
        first_token_ms + _longest_allowed_answer_ms(healthy, longest),
    )
    lines = (f"  {name}: {_spelled(length)}\n" for name, length in seconds.items())
    is_cut = pl.col("total_ms") > 1000 * seconds["response"]
    if first_token_ms:
        is_cut |= pl.col("ttft") > first_token_ms
    return SuggestedTimeouts(
        seconds=seconds,
        yaml="timeouts:\n" + "".join(lines),
        uncached_p99_ms=p99 if floor == 1 else None,
        requests=healthy.height,
        would_cut=value(done, is_cut.sum()),
    )


def sets_a_timeout(*groups: str) -> pl.Expr:
    """Picks the requests that `suggest_timeouts` needs as the extremes of each group."""
    measures = (ENGINE_TTFT, _SILENCE, pl.col("total_ms"), pl.col("max_tokens"))
    places = (pl.when(_COMPLETED).then(measure).arg_max() for measure in measures)
    return pl.any_horizontal((pl.int_range(pl.len()) == place).over(groups) for place in places)


def _completed(table: pl.DataFrame) -> pl.DataFrame:
    times = ("total_ms", "max_gap_ms", "held_ms", "tpot_ms")
    columns = ("started_at", "model", "cache", "system_slow", "max_tokens", *times)
    return table.lazy().filter(_COMPLETED).select(*columns, ttft=ENGINE_TTFT).collect()


def _is_enough(healthy: pl.DataFrame) -> bool:
    minutes = healthy["started_at"].dt.truncate("1m").n_unique()
    return healthy.height >= TIMEOUT_REQUESTS and minutes >= LEAST_MINUTES


def _uncached_p99(timed: pl.DataFrame) -> float:
    ttft = pl.col("ttft")
    uncached = ttft.filter(pl.col("cache").ne_missing("hit"))
    by_model = timed.group_by("model").agg(
        p99=pl.when(uncached.count() >= _FEWEST_UNCACHED)
        .then(uncached.quantile(0.99, "linear"))
        .otherwise(ttft.quantile(0.99, "linear"))
    )
    return float(value(by_model, pl.max("p99")))


def _longest_allowed_answer_ms(healthy: pl.DataFrame, longest: pl.DataFrame) -> float:
    """An answer may run to its `max_tokens`, even if none has so far."""
    paces = healthy.group_by("model").agg(pl.quantile("tpot_ms", 0.99))
    lengths = longest.group_by("model").agg(pl.max("max_tokens"))
    by_model = paces.join(lengths, "model", nulls_equal=True)
    return value(by_model, (pl.col("max_tokens") * pl.col("tpot_ms")).max()) or 0


def _setting(name: str, *at_least_ms: float) -> float:
    needed = max(_LEAST_S[name], max(at_least_ms) / 1000)
    return next((step for step in _LADDER_S if step >= needed), -(-needed // 3600) * 3600)


def _spelled(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "m"), (1, "s")):
        if seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds * 1000:.0f}ms"
