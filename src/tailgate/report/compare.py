"""Whether B is slower than A, beyond chance.

Each metric gets a test and an interval, and the tests share one risk of a false claim. Where the
sides were not asked for the same work, the comparison says so. `compare --json` prints it as it is.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from statistics import fmean
from typing import Literal

import msgspec
import numpy as np
import polars as pl

from tailgate.diagnosis.results import is_made_up
from tailgate.errors import ConfigError
from tailgate.frame import CACHE_KNOWN, OK, SECONDS
from tailgate.report.measures import copied
from tailgate.report.significance import (
    BLOCK_COUNTS,
    SLICES,
    Array,
    Blocks,
    Pair,
    Percentiles,
    cut,
    normal,
    shared_part,
    student,
    sums_by_slice,
)
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import plain
from tailgate.times import parse_period

TOKENS = ("input_tokens", "output_tokens")
MIX = ("model", "app", "operation", "stream", "thinking", "request_class")
COMPARED_COLUMNS = (
    *("record_id", "request_id", "started_at", "outcome", "replica"),
    *("total_ms", "ttft_ms", "tpot_ms", "cached_tokens", *TOKENS, *MIX),
)
RISK = 0.05  # of claiming any difference where there is none

# Each test's part of that risk. Most goes to P95, which is where users feel a change first.
_PARTS = {
    "total": {50: 0.10, 95: 0.30, 99: 0.04},
    "ttft": {50: 0.08, 95: 0.18, 99: 0.04},
    "tpot": {50: 0.06, 95: 0.08, 99: 0.02},
}
_SAME_REQUEST_PARTS = {"total": 0.10, "ttft": 0.08, "tpot": 0.06}
_ERRORS_PART = 0.10
_FEWEST = {50: 10, 95: 200, 99: 1000}  # 10 requests must lie beyond a tail's percentile
_MOSTLY_KNOWN = 0.9  # of the requests must have a token count, for the counts to be used
_P99_WITHIN = 1.1  # a factor

# One outage is a single event, which no test can tell from chance, but nobody wants it to pass.
_OUTAGE_SHARE, _OUTAGE_FACTOR, _OUTAGE_REQUESTS = 0.05, 10, 10
_THROUGHPUT_BLOCKS = 8
_STEADY_PART = (0.05, 0.95)  # of a run, without its ramp and its last stragglers

# Warnings.
_WORKLOAD_RISK = 0.002  # of each check, as there are many
_NOTABLE = 0.1  # a difference between the workloads
_NOTABLE_OVERLAP = 0.05
_NOTABLE_ERRORS, _NOTABLE_ERROR_FACTOR = 0.01, 3
_FEWEST_FOR_A_WARNING = 50

# Replays. Their prompts are written anew, so their tokens differ a little.
_FEWEST_PAIRS = 10
_AGREEING = 0.8  # of the requests must be found on both sides, and must agree
_TOKEN_SLACK, _TOKEN_SHARE = 8, 0.03
_ARRIVAL_SLACK_S = 0.05
_SHORTEST_MS = 1e-3
# `tailgate load` ends each ID in the request's number. Other senders have only their order.
_NUMBER = pl.coalesce("request_id", "record_id").str.extract(r"-(\d{1,9})$").cast(pl.Int64)
_ORDER = pl.int_range(pl.len())

# The filters that name a side. The store applies the first few itself.
_SELECTED = ("run", "replica", "model", "app", "template", "pool")
_LABELS = (*_SELECTED, "source", "gateway", "mode", "request_class", "cache")
_KEYS = (*_LABELS, "since", "until")
_TERM = re.compile(r"\s*(\w+)\s*(!?=)\s*(.*?)\s*", re.S)
SIDE_COLUMNS = list(dict.fromkeys((*COMPARED_COLUMNS, *_LABELS)))

MOST_ON_A_SIDE = 300_000  # requests from a store. Of more, a random sample is compared.
_WEIGHT = "stands_for"  # so many requests, for each one of a sample

Result = Literal["worse", "better", "no_difference_shown", "too_few_requests", "not_judged"]
Verdict = Literal["worse", "better", "no_difference_shown", "insufficient_data"]


class Metric(msgspec.Struct, kw_only=True):
    name: str  # total_p95_ms, error_rate, requests_per_s...
    a: float | None
    b: float | None
    # B over A less one; for the error rate, B less A. A bound that the data don't give is None.
    change: float | None = None
    low: float | None = None
    high: float | None = None
    result: Result = "too_few_requests"  # of B
    at_equal_tokens: bool = False
    blocks: int | None = None
    # Of the metrics that end in `_same_request_ms`: the pairs, and those in which B was the slower.
    pairs: int | None = None
    slower: int | None = None


class Side(msgspec.Struct, kw_only=True):
    requests: int
    failed: dict[str, int]  # by outcome
    first: datetime | None  # None where an imported log had no times
    last: datetime | None


class Comparison(msgspec.Struct, kw_only=True):
    verdict: Verdict
    a: Side
    b: Side
    paired: bool  # both cover the same minutes, and were compared block by block
    same_traffic: bool  # B replays A's requests, so each was compared with itself
    min_change: float
    metrics: list[Metric]
    requests_for_p99: int
    workloads_differ: bool
    warnings: list[str]

    def metric(self, name: str) -> Metric:
        return next(metric for metric in self.metrics if metric.name == name)


@dataclass(frozen=True)
class Sides:
    """Both frames are in order of time, and have the columns `at_s` and `slice`."""

    a: pl.DataFrame
    b: pl.DataFrame
    paired: bool

    @classmethod
    def of(cls, a: pl.DataFrame, b: pl.DataFrame) -> "Sides":
        a, b = (
            f.sort("started_at", maintain_order=True).with_columns(at_s=SECONDS) for f in (a, b)
        )
        times = a["at_s"].to_numpy(), b["at_s"].to_numpy()
        slices, paired = cut(times, _has_real_times(a) and _has_real_times(b))
        return cls(a.with_columns(slice=slices[0]), b.with_columns(slice=slices[1]), paired)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return iter((self.a, self.b))

    @property
    def fewest(self) -> int:
        return min(self.a.height, self.b.height)

    def where(self, *tests: pl.Expr) -> "Sides":
        return Sides(self.a.filter(*tests), self.b.filter(*tests), self.paired)

    def arrays(self, column: str | pl.Expr) -> Pair:
        a, b = (frame.select(column).to_series().to_numpy() for frame in self)
        return a, b

    def percentiles(self, column: str, at_equal_tokens: bool = False) -> Percentiles:
        known = [
            name for name in TOKENS if all(f[name].count() > _MOSTLY_KNOWN * f.height for f in self)
        ]
        work = None
        if at_equal_tokens and known:
            a, b = (
                f.select(known).cast(pl.Float64).fill_null(strategy="mean").to_numpy() for f in self
            )
            work = a, b
        return Percentiles(self.arrays(column), self.arrays("slice"), self.paired, work)


def _has_real_times(frame: pl.DataFrame) -> bool:
    return not is_made_up(frame["started_at"][0])


def select_side(
    store: RecordStore, text: str, shared: Selection, zone: tzinfo, now: datetime
) -> pl.DataFrame:
    """The requests that filters such as `run=a,replica!=x` name. Raises ConfigError."""
    equal: dict[str, str] = {}
    tests = []
    for term in re.split(r",(?=\s*\w+\s*!?=)", text.rstrip(", ")):  # a value may hold a comma
        found = _TERM.fullmatch(term)
        if not found or (key := found[1].lower()) not in _KEYS or plain(found[3]) != found[3]:
            raise ConfigError(f"{term!r}: write KEY=VALUE or KEY!=VALUE, with {', '.join(_KEYS)}")
        if not found[3] or key in equal or (found[2] == "!=" and key not in _LABELS):
            raise ConfigError(f"{text!r}: give {key} one value, as {key}=VALUE")
        if found[2] == "!=":
            # A request that reached no replica is not one of the other replicas'.
            differs = pl.col(key).ne if key == "replica" else pl.col(key).ne_missing
            tests.append(differs(pl.lit(found[3])))
        else:
            equal[key] = found[3]
    period = equal.pop("since", None), equal.pop("until", None)
    since, until = parse_period(*period, zone, now, ("since", "until"))
    selection = replace(
        shared,
        since=max(filter(None, (since, shared.since)), default=None),
        until=min(filter(None, (until, shared.until)), default=None),
        **{key: value for key, value in equal.items() if key in _SELECTED} | shared.equal,
    )
    tests += (pl.col(key) == value for key, value in equal.items())
    if store.frame(selection, ["started_at"], MOST_ON_A_SIDE + 1).height > MOST_ON_A_SIDE:
        return _sampled(store, selection, tests)
    return store.frame(selection, SIDE_COLUMNS).filter(True, *tests)


def _sampled(store: RecordStore, selection: Selection, tests: list[pl.Expr]) -> pl.DataFrame:
    """Reads an hour at a time, and halves the sample whenever it has grown too large."""
    parts, weight, draw = [], 1, pl.col("record_id").hash()
    for hour in store.count_by_hour(selection.since, selection.until):
        end = hour + timedelta(hours=1)
        since, until = max(hour, selection.since or hour), min(end, selection.until or end)
        read = store.frame(replace(selection, since=since, until=until), SIDE_COLUMNS)
        parts.append(copied(read.filter(draw % weight == 0, *tests)))
        while sum(map(len, parts)) > MOST_ON_A_SIDE:
            weight *= 2
            parts = [copied(part.filter(draw % weight == 0)) for part in parts]
    return pl.concat(parts, rechunk=True).with_columns(pl.lit(weight).alias(_WEIGHT))


def _weight(side: pl.DataFrame) -> int:
    return side[_WEIGHT][0] if _WEIGHT in side else 1


def parse_change(text: str) -> float:
    """A percentage as a share. Raises ConfigError."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(%?)", text.strip())
    if not found or (not found[2] and 0 < float(found[1]) <= 1):  # 0.1 may mean 10% or 0.1%
        raise ConfigError(f"--min-change {text!r}: write a percentage, such as 10%")
    return float(found[1]) / 100


def compare(
    a: pl.DataFrame, b: pl.DataFrame, min_change: float = 0.05, intervals: bool = True
) -> Comparison:
    """Neither frame may be empty. A change counts from `min_change` of A on.

    The verdict is the same without the percentiles' `intervals`, which take most of the time.
    """
    sides = Sides.of(*(side.select(*COMPARED_COLUMNS, f"^{_WEIGHT}$") for side in (a, b)))
    timed = {time: sides.where(OK, pl.col(f"{time}_ms").is_not_null()) for time in _PARTS}
    parts = (part for t in _PARTS for p, part in _PARTS[t].items() if timed[t].fewest >= _FEWEST[p])
    pairs = _pair_requests(sides)
    same_request_parts = {} if pairs is None else _SAME_REQUEST_PARTS
    risk = RISK / (sum(parts) + sum(same_request_parts.values()) + _ERRORS_PART)
    in_tokens = list(_token_differences(sides))
    differences = [*in_tokens, *_other_differences(sides)]
    errors = _error_rate(sides, risk * _ERRORS_PART, min_change)

    # Longer answers may be the change itself, so only a chance difference is taken out.
    tests = _tests(timed, at_equal_tokens=not in_tokens)
    metrics, flattered = [], set()
    for time, known in timed.items():
        values, test = known.arrays(f"{time}_ms"), tests.get(time)
        for percent, part in _PARTS[time].items():
            a_ms, b_ms = (float(np.percentile(v, percent)) if len(v) else None for v in values)
            metrics.append(metric := Metric(name=f"{time}_p{percent}_ms", a=a_ms, b=b_ms))
            if test and known.fewest >= _FEWEST[percent]:
                _judge(metric, test, percent / 100, risk * part, min_change)
                if intervals:
                    metric.low, metric.high = test.interval(percent / 100, risk * part)
                if side := _flattered_side(metric, values, percent / 100, errors):
                    metric.result = "no_difference_shown"
                    flattered.add(side)
        if pairs is not None:
            metric = _same_request(pairs, time, risk * same_request_parts[time], min_change)
            if side := _flattered_side(metric, values, 0.5, errors):
                metric.result = "no_difference_shown"
                flattered.add(side)
            metrics.append(metric)
    metrics += [
        errors,
        _throughput(sides, "requests_per_s", pl.lit(1), RISK),
        _throughput(sides, "output_tokens_per_s", pl.col("output_tokens"), RISK),
    ]
    warnings = [f"The workloads differ: {difference}." for difference in differences]
    warnings += [
        f"{side} looks faster, but its failed requests could account for that, so it isn't counted."
        for side in sorted(flattered)
    ]
    return Comparison(
        verdict=_verdict(metrics),
        a=_side(sides.a),
        b=_side(sides.b),
        paired=sides.paired,
        same_traffic=pairs is not None,
        min_change=min_change,
        metrics=metrics,
        requests_for_p99=_requests_for_p99(timed["total"].arrays("total_ms")),
        workloads_differ=bool(differences),
        warnings=[*warnings, *_cautions(sides, metrics, errors)],
    )


def _tests(timed: dict[str, Sides], at_equal_tokens: bool) -> dict[str, Percentiles]:
    """The times drift together, and noise may hide in one of them what the others show."""
    tests = {
        time: known.percentiles(f"{time}_ms", at_equal_tokens)
        for time, known in timed.items()
        if known.fewest >= _FEWEST[50]
    }
    reaches = [test.blocks.reach for test in tests.values()]
    for test in tests.values():
        test.blocks = replace(test.blocks, reach=max(test.blocks.reach, fmean(reaches)))
    return tests


def _judge(metric: Metric, test: Percentiles, level: float, risk: float, least: float) -> None:
    metric.change = test.change(level)
    metric.at_equal_tokens, metric.blocks = test.is_adjusted, test.blocks.number
    metric.result = "no_difference_shown"
    if test.differ(level, risk) and abs(metric.change) >= max(least, 1e-9):
        metric.result = "worse" if metric.change > 0 else "better"


def _flattered_side(metric: Metric, values: Pair, level: float, errors: Metric) -> str | None:
    """The faster side, if it is no longer so once its extra failures count as its slowest."""
    if metric.result not in ("better", "worse"):
        return None
    faster = int(metric.result == "better")
    failed = errors.a or 0.0, errors.b or 0.0
    kept = (1 - failed[faster]) / (1 - failed[1 - faster])
    if kept >= 1:
        return None
    holds = level < kept and (
        np.quantile(values[faster], level / kept) < np.quantile(values[1 - faster], level)
    )
    return None if holds else "AB"[faster]


def _verdict(metrics: list[Metric]) -> Verdict:
    results = {metric.result for metric in metrics}
    if "worse" in results:
        return "worse"
    if "better" in results:
        return "better"
    timed = any(m.result == "no_difference_shown" for m in metrics if m.name.endswith("_ms"))
    return "no_difference_shown" if timed else "insufficient_data"


def _side(frame: pl.DataFrame) -> Side:
    failed = frame.filter(~OK)["outcome"].value_counts().sort("outcome")
    first, last = frame["started_at"].gather([0, -1]) if _has_real_times(frame) else (None, None)
    counts = {outcome: count * _weight(frame) for outcome, count in failed.rows()}
    return Side(requests=frame.height * _weight(frame), failed=counts, first=first, last=last)


def _requests_for_p99(totals: Pair) -> int:
    """To know it within 10%. The steeper the tail, the more it takes."""
    needed = float(_FEWEST[99])
    for side in totals:
        if len(side) >= _FEWEST[95]:
            beyond = max(0.005, 5 / len(side))
            near, far = np.maximum(np.quantile(side, [1 - 4 * beyond, 1 - beyond]), 1e-6)
            steepness = np.log(far / near) / np.log(4)
            needed = max(needed, 99 * (normal(RISK) * steepness / np.log(_P99_WITHIN)) ** 2)
    return int(float(f"{needed:.2g}"))


def _cautions(sides: Sides, metrics: list[Metric], errors: Metric) -> Iterator[str]:
    for name, side in zip("AB", sides, strict=True):
        if (weight := _weight(side)) > 1:
            yield (
                f"{name} is large, so a random 1 in {weight:,} of its requests was compared, and "
                "its counts are estimates. A shorter period is exact."
            )
    if shared := sides.b["record_id"].is_in(sides.a["record_id"].implode()).sum():
        yield f"{shared:,} requests are on both sides, which hides any difference."
    are_many = sides.fewest > _FEWEST_FOR_A_WARNING
    overlap = all(map(_has_real_times, sides)) and shared_part(sides.arrays("at_s"))
    if are_many and overlap > _NOTABLE_OVERLAP and not sides.paired:
        yield "The periods overlap only in part. --since and --until can make them the same."
    deciding = [m for m in metrics if m.pairs] or [m for m in metrics if m.name.endswith("_ms")]
    if are_many and any(metric.blocks == BLOCK_COUNTS[-1] for metric in deciding):
        yield (
            "Latency drifts over much of the period, so only a large change can be shown. "
            "Run for longer, or run both sides at the same time."
        )
    fewer, more = sorted((errors.a or 0.0, errors.b or 0.0))
    if errors.result == "no_difference_shown" and more >= max(
        _NOTABLE_ERRORS, _NOTABLE_ERROR_FACTOR * fewer
    ):
        worse = "B" if more == errors.b else "A"
        yield f"{worse} failed more often, but in too few separate moments to rule out chance."


def _mean_difference(sides: Sides, value: pl.Expr, risk: float) -> tuple[float, float, int]:
    """B's mean less A's, its margin, and the number of blocks."""
    slices, values = sides.arrays("slice"), sides.arrays(value.cast(pl.Float64))
    blocks, sums = Blocks.fitting(slices, values, sides.paired), sums_by_slice(slices, values)
    margin = blocks.margin(sums, float(np.concatenate(values).var()), risk)
    return blocks.difference(sums), margin, blocks.number


def _error_rate(sides: Sides, risk: float, min_change: float) -> Metric:
    a, b = (float(failed.mean()) for failed in sides.arrays(~OK))
    change, margin, blocks = _mean_difference(sides, ~OK, risk)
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


def _throughput(sides: Sides, name: str, amount: pl.Expr, risk: float) -> Metric:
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
    """With its relative standard error."""
    ended = pl.col("at_s") + pl.col("total_ms").fill_null(0) / 1000
    done = frame.select(ended, amount=pl.when(OK).then(amount * _weight(frame)).otherwise(0))
    ends, amounts = done.fill_null(0).to_numpy().T
    period = (frame["at_s"][0], ends.max())
    if frame.height >= SLICES:
        period = tuple(np.quantile(ends, _STEADY_PART))
    seconds, unknown = period[1] - period[0], done["amount"].count() < _MOSTLY_KNOWN * frame.height
    if unknown or seconds < 1e-3 or not _has_real_times(frame):
        return None, 0.0
    by_block, _ = np.histogram(ends - period[0], _THROUGHPUT_BLOCKS, (0, seconds), weights=amounts)
    error = by_block.std(ddof=1) / np.sqrt(_THROUGHPUT_BLOCKS) / (by_block.mean() or 1)
    return float(by_block.sum() / seconds), float(error)


def _token_differences(sides: Sides) -> Iterator[str]:
    for column in TOKENS:
        known = sides.where(OK, pl.col(column).is_not_null())
        levels = [percent / 100 for percent in (50, 95) if known.fewest >= _FEWEST[percent]]
        if not levels:
            continue
        percentiles = known.percentiles(column)
        for level in levels:
            if (
                percentiles.differ(level, _WORKLOAD_RISK)
                and abs(percentiles.change(level)) >= _NOTABLE
            ):
                a, b = (np.quantile(side, level) for side in known.arrays(column))
                name = f"P{level * 100:.0f} of {column.replace('_', ' ')}"
                yield f"{name} is {a:,.0f} in A and {b:,.0f} in B"
                break


def _other_differences(sides: Sides) -> Iterator[str]:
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
    rate = _throughput(offered, "offered", pl.col("share"), _WORKLOAD_RISK)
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
    if sides.fewest < _FEWEST[50]:
        return None
    difference, margin, _ = _mean_difference(sides, value, _WORKLOAD_RISK)
    a, b = (float(side.mean()) for side in sides.arrays(value))
    return (a, b) if abs(difference) > max(margin, _NOTABLE) else None


def _pair_requests(sides: Sides) -> pl.DataFrame | None:
    """A row for each request, with B's columns ending in `_b`. None if the traffic differs."""
    for key in (_NUMBER, _ORDER):
        a, b = (side.with_columns(key=key).unique("key", keep="none") for side in sides)
        pairs = a.join(b, "key", suffix="_b").sort("at_s", "key")
        if pairs.height >= max(_FEWEST_PAIRS, _AGREEING * sides.fewest) and _is_same_traffic(pairs):
            return pairs
    return None


def _is_same_traffic(pairs: pl.DataFrame) -> bool:
    """By the prompts' lengths, or by when the requests came where those don't tell."""
    a, b = pairs.select("input_tokens", "input_tokens_b").drop_nulls().to_numpy().T
    if len(a) >= _FEWEST_PAIRS:
        slack = _TOKEN_SLACK + _TOKEN_SHARE * a
        if np.mean(abs(a - b) <= slack) < _AGREEING:
            return False
        if (
            np.mean(abs(a - np.roll(b, len(b) // 2)) <= slack) < _AGREEING
        ):  # or any pairs would agree
            return True
    later_s = (pairs["at_s_b"] - pairs["at_s"]).to_numpy()
    in_step = np.mean(abs(later_s - np.median(later_s)) <= _ARRIVAL_SLACK_S) >= _AGREEING
    return bool(in_step) and _has_real_times(pairs)


def _same_request(pairs: pl.DataFrame, time: str, risk: float, min_change: float) -> Metric:
    """The median of B over A, where B replays A and each request can be compared with itself.

    That takes out who drew the long answers, so a few dozen requests are enough. The test counts
    only which side was the slower, as the amounts swing widely with the queue.

    No two runs have quite the same speed, and a backlog multiplies that: an engine that is 2%
    slower makes each request later by 2% of the backlog's age. So most requests must also differ
    by more than an engine within the smallest change could make them.
    """
    known = pairs.select(
        f"{time}_ms",
        f"{time}_ms_b",
        backlog_ms=0 if time == "tpot" else pl.min_horizontal(map(_backlog_ms, ("", "_b"))),
        ok=OK & (pl.col("outcome_b") == "ok"),
    )
    known = known.filter("ok").drop("ok").drop_nulls()
    metric = Metric(name=f"{time}_same_request_ms", a=None, b=None)
    if known.height < _FEWEST_PAIRS:
        return metric
    a, b, backlog_ms = np.maximum(known.to_numpy().T, _SHORTEST_MS)
    changes = b / a - 1
    metric.a, metric.b, metric.change = (float(np.median(each)) for each in (a, b, changes))
    metric.pairs, metric.slower = len(changes), int((changes > 0).sum())

    lead, margin, metric.blocks = _lead(np.sign(changes), risk)
    is_beyond = np.sign(lead) * (b - a) > min_change * (a + backlog_ms)
    by_chance = normal(risk) / (2 * np.sqrt(len(a)))
    differs = abs(lead) > margin and is_beyond.mean() > 0.5 + by_chance
    metric.result = ("worse" if lead > 0 else "better") if differs else "no_difference_shown"
    # The median lies among the changes whose ranks are within the margin of the middle.
    if margin < 1:
        levels = (1 - margin) / 2, (1 + margin) / 2
        metric.low, metric.high = map(float, np.quantile(changes, levels))
    return metric


def _backlog_ms(suffix: str) -> pl.Expr:
    """For how long before each arrival some request had been waiting for its first token."""
    at_ms = 1000 * pl.col(f"at_s{suffix}")
    served_ms = at_ms + pl.col(f"ttft_ms{suffix}").fill_null(0)
    finds_none = (at_ms >= served_ms.cum_max().shift()).fill_null(True)
    return at_ms - pl.when(finds_none).then(at_ms).forward_fill()


def _lead(signs: Array, risk: float) -> tuple[float, float, int]:
    """The share in which B was slower less that in which A was, its margin, and the blocks."""
    slices = np.arange(len(signs)) * SLICES // len(signs)
    # Each side gets half of a pair's sign, so that the difference of their means is the lead.
    halves = -signs / 2, signs / 2
    blocks = Blocks.fitting((slices, slices), halves, paired=True)
    sums = np.array([np.bincount(slices, half, SLICES) for half in halves])
    return blocks.difference(sums), blocks.margin(sums, 0.5, risk), blocks.number
