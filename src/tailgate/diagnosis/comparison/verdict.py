"""Every metric of two sides, and one verdict."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np
import polars as pl

from tailgate.diagnosis.comparison.blocks import Pair, shared_part
from tailgate.diagnosis.comparison.percentiles import Percentiles
from tailgate.diagnosis.comparison.rates import error_rate, throughput
from tailgate.diagnosis.comparison.replays import pair_requests, same_request
from tailgate.diagnosis.comparison.results import Comparison, Metric, Side, Verdict
from tailgate.diagnosis.comparison.sides import TOKENS, Sides, has_real_times
from tailgate.diagnosis.comparison.workloads import MIX, other_differences, token_differences
from tailgate.frame import OK

COMPARED_COLUMNS = (
    *(
        "record_id",
        "request_id",
        "started_at",
        "outcome",
        "replica",
        "total_ms",
        "ttft_ms",
        "tpot_ms",
    ),
    *("cached_tokens", *TOKENS, *MIX),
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


def compare(
    a: pl.DataFrame, b: pl.DataFrame, min_change: float = 0.05, intervals: bool = True
) -> Comparison:
    """Neither frame may be empty. A change counts from `min_change` of A on.

    The verdict is the same without the percentiles' `intervals`, which take most of the time.
    """
    sides = Sides.of(a.select(COMPARED_COLUMNS), b.select(COMPARED_COLUMNS))
    timed = {time: sides.where(OK, pl.col(f"{time}_ms").is_not_null()) for time in _PARTS}
    parts = (part for t in _PARTS for p, part in _PARTS[t].items() if timed[t].fewest >= _FEWEST[p])
    pairs = pair_requests(sides)
    same_request_parts = {} if pairs is None else _SAME_REQUEST_PARTS
    risk = RISK / (sum(parts) + sum(same_request_parts.values()) + _ERRORS_PART)
    in_tokens = list(token_differences(sides))
    differences = [*in_tokens, *other_differences(sides)]
    errors = error_rate(sides, risk * _ERRORS_PART, min_change)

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
            metric = same_request(pairs, time, risk * same_request_parts[time], min_change)
            if side := _flattered_side(metric, values, 0.5, errors):
                metric.result = "no_difference_shown"
                flattered.add(side)
            metrics.append(metric)
    metrics += [
        errors,
        throughput(sides, "requests_per_s", pl.lit(1), RISK),
        throughput(sides, "output_tokens_per_s", pl.col("output_tokens"), RISK),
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
    first, last = frame["started_at"].gather([0, -1]) if has_real_times(frame) else (None, None)
    return Side(requests=frame.height, failed=dict(failed.rows()), first=first, last=last)


def _requests_for_p99(totals: Pair) -> int:
    """To know it within 10%. The steeper the tail, the more it takes."""
    needed = float(_FEWEST[99])
    for side in totals:
        if len(side) >= _FEWEST[95]:
            beyond = max(0.005, 5 / len(side))
            near, far = np.maximum(np.quantile(side, [1 - 4 * beyond, 1 - beyond]), 1e-6)
            steepness = np.log(far / near) / np.log(4)
            needed = max(needed, 99 * (1.96 * steepness / np.log(1.1)) ** 2)
    return int(float(f"{needed:.2g}"))


def _cautions(sides: Sides, metrics: list[Metric], errors: Metric) -> Iterator[str]:
    if shared := sides.b["record_id"].is_in(sides.a["record_id"].implode()).sum():
        yield f"{shared:,} requests are on both sides, which hides any difference."
    real = all(map(has_real_times, sides))
    if real and not sides.paired and shared_part(sides.arrays("at_s")) > 0.05 and sides.fewest > 50:
        yield "The periods overlap only in part. --since and --until can make them the same."
    deciding = [m for m in metrics if m.pairs] or [m for m in metrics if m.name.endswith("_ms")]
    if sides.fewest > 50 and any(metric.blocks == 4 for metric in deciding):
        yield (
            "Latency drifts over much of the period, so only a large change can be shown. "
            "Run for longer, or run both sides at the same time."
        )
    fewer, more = sorted((errors.a or 0.0, errors.b or 0.0))
    if errors.result == "no_difference_shown" and more >= max(0.01, 3 * fewer):
        side = "B" if more == errors.b else "A"
        yield f"{side} failed more often, but in too few separate moments to rule out chance."
