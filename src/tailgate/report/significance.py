"""How sure a difference between two sides is, when requests near in time are slow together.

Each side is cut into slices of time. Slices are merged into blocks long enough to be nearly
independent, and the scatter between blocks gives the margin.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

Array = NDArray[Any]
Pair = tuple[Array, Array]

SLICES = 48
BLOCK_COUNTS = (24, 16, 12, 8, 6, 4)  # each divides SLICES
_MISSED_VARIANCE = 0.16  # the part that may be lost to correlation across the edges of blocks
_NO_CORRELATION = 0.03
_FEWEST_PER_BLOCK = 5
_SHARED_PERIOD = 0.8  # from which the two sides are compared slice by slice

# The percentiles of expected time at which strata meet. They are narrow where P95 and P99 lie.
_STRATA = np.array(
    [*range(10, 41, 10), 45, 50, 55, 60, 70, 80, 85, 88, 90, *range(92, 99), 98.5, 99, 99.5]
)
_FEWEST_PER_STRATUM = 20
_ENOUGH_FOR_A_THRESHOLD = 20_000
_SMALLEST_STEP, _FARTHEST = 0.01, 30.0  # in logarithms, as are all shifts
_HALVINGS = 7
_OUTLIERS_FROM = 0.99
_LEAST_EXPLAINED = 0.05  # of the variance, or strata would only cost precision
_ROUNDING = 1e-12


def student(risk: float, freedom: int) -> float:
    """What Student's t exceeds, up or down, with this probability."""
    return float(stdtrit(freedom, 1 - risk / 2))


def normal(risk: float) -> float:
    """The same for a normal distribution."""
    return float(ndtri(1 - risk / 2))


def shared_part(times: Pair) -> float:
    """Of the whole period, the part that both sides cover."""
    firsts, lasts = [t[0] for t in times], [t[-1] for t in times]
    return max(0.0, float((min(lasts) - max(firsts)) / max(max(lasts) - min(firsts), 1e-9)))


def cut(times: Pair, are_real: bool) -> tuple[Pair, bool]:
    """Each request's slice, from its sorted time, and whether the sides share their slices."""
    if are_real and shared_part(times) >= _SHARED_PERIOD:
        edges = np.quantile(min(times, key=len), np.arange(1, SLICES) / SLICES)
        if len(np.unique(edges)) > SLICES // 2:
            return (np.searchsorted(edges, times[0]), np.searchsorted(edges, times[1])), True
    a, b = (np.arange(len(t)) * SLICES // len(t) for t in times)
    return (a, b), False


def sums_by_slice(slices: Pair, values: Pair) -> Array:
    return np.array([np.bincount(s, v, SLICES) for s, v in zip(slices, values, strict=True)])


@dataclass(frozen=True)
class Blocks:
    """Sums and counts are arrays of side by slice."""

    counts: Array
    paired: bool
    reach: float  # of the drift, as `_reach` gives it

    @classmethod
    def fitting(cls, slices: Pair, values: Pair, paired: bool) -> "Blocks":
        counts = np.array([np.bincount(s, minlength=SLICES) for s in slices])
        drift = _deviations(sums_by_slice(slices, values), counts, paired)
        return cls(counts, paired, _reach(drift))

    @cached_property
    def number(self) -> int:
        """As many as the drift allows."""
        most = min(self.counts.sum(axis=1).min() // _FEWEST_PER_BLOCK, self._allowed)
        return next((number for number in BLOCK_COUNTS if number <= most), BLOCK_COUNTS[-1])

    @property
    def widening(self) -> float:
        """A drift that outlasts the longest blocks shows only in part, so it is scaled up."""
        return max(1.0, BLOCK_COUNTS[-2] / self._allowed)

    @property
    def _allowed(self) -> float:
        return SLICES * _MISSED_VARIANCE / self.reach

    def difference(self, sums: Array) -> float:
        a, b = sums.sum(axis=1) / self.counts.sum(axis=1)
        return float(b - a)

    def margin(self, sums: Array, variance: float, risk: float) -> float:
        """Never less than for independent requests with this variance each."""
        rows = _deviations(sums, self.counts, self.paired)
        by_block = rows.reshape(len(rows), self.number, -1).sum(axis=2)
        scatter = (by_block**2).sum(axis=1) * self.widening * self.number / (self.number - 1)
        independent = variance * (1 / self.counts.sum(axis=1)).sum()
        least = normal(risk) * np.sqrt(max(independent, 0))
        if not scatter.any():
            return float(least)
        freedom = round((self.number - 1) * scatter.sum() ** 2 / (scatter**2).sum())  # Welch's
        return float(max(least, student(risk, freedom) * np.sqrt(scatter.sum())))


def _reach(rows: Array) -> float:
    """How far correlation reaches: blocks of n slices miss `reach / n` of the variance."""
    weighted, total = 1e-9, 1.0
    for lag in range(1, SLICES // 4):
        correlation = np.mean([row[lag:] @ row[:-lag] / (row @ row or 1) for row in rows])
        if correlation < _NO_CORRELATION:
            break
        weighted, total = weighted + 2 * lag * correlation, total + 2 * correlation
    return float(weighted / total)


def _deviations(sums: Array, counts: Array, paired: bool) -> Array:
    """What each slice adds to the error of a side's mean, or to that of their difference."""
    sizes = counts.sum(axis=1, keepdims=True)
    each: Array = (sums - counts * sums.sum(axis=1, keepdims=True) / sizes) / sizes
    return each[1:] - each[:1] if paired else each


class Percentiles:
    """By what factor a percentile differs between the sides.

    If B were A times some factor, then B divided by it would exceed their common percentile as
    often as A does. The interval holds the factors for which the two counts agree within the
    blocks' margin. Counting among requests of like length takes out who drew the long answers.
    """

    def __init__(self, values: Pair, slices: Pair, paired: bool, work: Pair | None = None) -> None:
        """`work` has a row of token counts for each request."""
        logs = [np.log(np.maximum(side, 1e-6)) for side in values]
        strata = _strata(values, work)
        self.is_adjusted = bool(strata[0].any() or strata[1].any())
        self._width = 1 + max(int(side.max()) for side in strata)
        self.blocks = Blocks.fitting(slices, _ranks_within(logs, strata), paired)
        orders = [np.argsort(side) for side in logs]
        self._sorted = [side[order] for side, order in zip(logs, orders, strict=True)]
        self._cells = [(slices[i] * self._width + strata[i])[orders[i]] for i in (0, 1)]
        self._all = self._count_from([0, 0])
        step = 1 + sum(map(len, logs)) // _ENOUGH_FOR_A_THRESHOLD
        self._thinned = [side[::-step] for side in self._sorted]

    def differ(self, level: float, risk: float, shift: float = 0) -> bool:
        sums, variance = self._surplus(level, shift)
        return (
            abs(self.blocks.difference(sums)) > self.blocks.margin(sums, variance, risk) + _ROUNDING
        )

    def change(self, level: float) -> float:
        """B over A less one."""

        def excess(shift: float) -> float:
            return self.blocks.difference(self._surplus(level, shift)[0])

        a, b = (np.quantile(side, level) for side in self._sorted)
        best = float(b - a)
        if self.is_adjusted and abs(first := excess(best)) > _ROUNDING:
            way = 1 if first > 0 else -1
            best = _edge(best, way, lambda shift: way * excess(shift) <= _ROUNDING) or best
        return float(np.expm1(best))

    def interval(self, level: float, risk: float) -> list[float | None]:
        """None for a bound that the data don't give."""
        is_refuted, differ = partial(self.differ, level, risk), self.differ(level, risk)
        best = float(np.log1p(self.change(level)))
        bounds: list[float | None] = []
        for way in (-1, 1):
            bound = _edge(best, way, is_refuted)
            if bound is not None and way * bound < 0 and not differ:
                bound = 0.0  # few blocks can refute a small factor and not a larger one
            bounds.append(None if bound is None else float(np.expm1(bound)))
        return bounds

    def _surplus(self, level: float, shift: float) -> tuple[Array, float]:
        """Requests above the common percentile beyond their strata's share, and its variance."""
        pooled = np.concatenate([self._thinned[0], self._thinned[1] - shift])
        rank = int(level * (len(pooled) - 1))
        threshold = np.partition(pooled, rank)[rank] + _ROUNDING
        limits = zip(self._sorted, (threshold, threshold + shift), strict=True)
        above = self._count_from([int(np.searchsorted(side, limit)) for side, limit in limits])
        sizes = self._all.sum(axis=(0, 1))
        share = above.sum(axis=(0, 1)) / np.maximum(sizes, 1)
        variance = float(sizes @ (share * (1 - share)) / (sizes.sum() - self._width))
        return above.sum(axis=2) - self._all @ share, variance

    def _count_from(self, ranks: list[int]) -> Array:
        """By side, slice and stratum."""
        tails = (cells[rank:] for cells, rank in zip(self._cells, ranks, strict=True))
        counts = [np.bincount(tail, minlength=SLICES * self._width) for tail in tails]
        return np.reshape(counts, (2, SLICES, self._width))


def _edge(start: float, way: int, is_beyond: Callable[[float], bool]) -> float | None:
    """The nearest shift from `start` that is beyond, by doubling and then halving the step."""
    near, far = 0.0, _SMALLEST_STEP
    while not is_beyond(start + way * far):
        near, far = far, 2 * far
        if far > _FARTHEST:
            return None
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        near, far = (near, middle) if is_beyond(start + way * middle) else (middle, far)
    return start + way * far


def _strata(values: Pair, work: Pair | None) -> Pair:
    """Groups of requests whose tokens predict about the same time."""
    a, b = (np.zeros(len(side), int) for side in values)
    if work is None:
        return a, b
    tokens = np.concatenate(work)
    tokens = tokens - tokens.mean(axis=0)
    scaled = np.concatenate([side / (np.median(side) or 1) for side in values])
    capped = np.minimum(scaled, np.quantile(scaled, _OUTLIERS_FROM))
    expected = tokens @ np.linalg.lstsq(tokens, capped - capped.mean())[0]
    if expected.var() <= _LEAST_EXPLAINED * capped.var() or not capped.var() > 1e-18:
        return a, b
    ranks = np.unique(_STRATA / 100 * len(expected) // _FEWEST_PER_STRATUM) * _FEWEST_PER_STRATUM
    ranks = ranks[(ranks > 0) & (ranks <= len(expected) - _FEWEST_PER_STRATUM)].astype(int)
    strata = np.searchsorted(np.unique(np.sort(expected)[ranks]), expected)
    return strata[: len(a)], strata[len(a) :]


def _ranks_within(logs: list[Array], strata: Pair) -> Pair:
    """How slow each request was for its stratum, on a scale that outliers cannot stretch."""

    def ranks(side: Array, stratum: Array) -> Array:
        means = np.bincount(stratum, side) / np.maximum(np.bincount(stratum), 1)
        rest = (side - means[stratum]).round(9)
        return np.searchsorted(np.sort(rest), rest) / len(rest)

    return ranks(logs[0], strata[0]), ranks(logs[1], strata[1])
