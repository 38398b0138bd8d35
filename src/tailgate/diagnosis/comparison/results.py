"""What a comparison says. `tailgate compare --json` prints these as they are."""

from datetime import datetime
from typing import Literal

import msgspec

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
