"""When the slow requests came: at random, in clusters, or with the traffic's peaks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailgate.diagnosis.sections.measures import round_step, value
from tailgate.frame import SECONDS
from tailgate.record import FleetEvent

_MOST_BUCKETS, _LEAST_PER_BUCKET = 60, 20
_MOST_EVENTS = 200
_LEAST_SLOW = 10
_LEAST_Z = 3.7
_LEAST_SWING = 0.45  # of the slow share between blocks, beyond chance, relative to its mean
_LEAST_PEAK = 1.3  # the busy third's traffic over the quiet third's

Pattern = Literal["random", "clusters", "peak_hours", "unknown"]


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


def bucket_seconds(table: pl.DataFrame, most: int = _MOST_BUCKETS) -> int:
    span = value(table, SECONDS.max() - SECONDS.min())
    return round_step(span / max(4, min(most, table.height // _LEAST_PER_BUCKET)))


def timeline(table: pl.DataFrame, events: Sequence[FleetEvent], floor: int) -> Timeline:
    step = bucket_seconds(table)
    rows = (
        table.group_by(at=SECONDS // step * step)
        .agg(pl.len(), pl.sum("slow", "system_slow"))
        .filter(pl.col("len") >= floor)
        .sort("at")
    )
    buckets = [Bucket(datetime.fromtimestamp(at, UTC), *rest) for at, *rest in rows.iter_rows()]
    # Long answers come at random, and would blur the pattern of a fault.
    of = "system_slow" if table["system_slow"].sum() >= _LEAST_SLOW else "slow"
    marks = table[of].to_numpy()
    whole = rows[1:-1]  # the first and last are cut short by the period
    requests, slow = whole["len"].to_numpy().astype(float), whole[of].to_numpy().astype(float)
    quiet, busy = _quiet_and_busy(requests, slow)
    pattern: Pattern = "unknown"
    if marks.sum() >= _LEAST_SLOW and len(marks) >= 5 * _LEAST_PER_BUCKET:
        pattern = "clusters" if _is_clustered(marks) else "random"
        if pattern == "clusters" and _follows_traffic(requests, slow):
            pattern = "peak_hours"
    share = float(marks.mean())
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
    share = marks.mean()
    if share == 1:
        return False
    size = max(_LEAST_PER_BUCKET, math.ceil(2 / share))
    size = min(size, len(marks) // 5)
    while (blocks := len(marks) // size) >= 5:
        shares = marks[: blocks * size].reshape(blocks, size).mean(axis=1)
        by_chance = share * (1 - share) / size
        spread = 2 / (9 * (blocks - 1))
        z = ((shares.var(ddof=1) / by_chance) ** (1 / 3) - 1 + spread) / math.sqrt(spread)
        if z >= _LEAST_Z and shares.var(ddof=1) - by_chance >= (_LEAST_SWING * share) ** 2:
            return True
        size *= 3
    return False


def _thirds(requests: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    order, third = np.argsort(requests, kind="stable"), len(requests) // 3
    return order[:third], order[-third:]


def _quiet_and_busy(
    requests: NDArray[np.float64], slow: NDArray[np.float64]
) -> tuple[float | None, float | None]:
    if len(requests) < 6:
        return None, None
    quiet, busy = (float(slow[part].sum() / requests[part].sum()) for part in _thirds(requests))
    return quiet, busy


def _follows_traffic(requests: NDArray[np.float64], slow: NDArray[np.float64]) -> bool:
    """Whether the slow share rises with the traffic, and the traffic has real peaks."""
    if len(requests) < 6 or (slow / requests).std() == 0:
        return False
    quiet, busy = _thirds(requests)
    beyond_poisson = requests.var() > 2 * requests.mean()
    if not beyond_poisson or requests[busy].sum() < _LEAST_PEAK * requests[quiet].sum():
        return False
    r = min(np.corrcoef(requests, slow / requests)[0, 1], 0.999)
    return bool(r >= 0.5 and math.atanh(r) * math.sqrt(len(requests) - 3) >= 2.6)
