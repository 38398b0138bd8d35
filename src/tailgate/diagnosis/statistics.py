"""Robust statistics, and what overlaps what in time, on arrays with a value for each request.

NaN is unknown. Intervals come in groups, usually one for each replica, and only those of one group
can overlap.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]

_ENOUGH_FOR_A_QUANTILE = 100_000
_FAST_EDGE = 0.15  # the quantile at which a fit starts
_OUTLIER_ABOVE = 1.7  # times the line
_ON_THE_LINE = 0.2  # the largest relative error
_FAR_MORE = 3  # times as many points
_SHORT_QUANTILE = 0.05
_SMALLEST_ERROR = 0.02  # keeps a point that lies on the line from getting an endless weight
_TRIMMINGS = 2
_REWEIGHTINGS = 10
_COLLINEAR = 0.999
_SIGMAS_FROM_P10_TO_P40 = 1.03


Spans = tuple[Rows, Floats, Floats]  # the group, start and end of each interval

_APART_MS = 2.0**36  # over two years; puts each group on its own stretch of one time axis


def known(values: Floats, otherwise: Floats | float = 0.0) -> Floats:
    """With `otherwise` in place of what is unknown."""
    return np.where(np.isnan(values), otherwise, values)


def quantile(values: Floats, share: float, otherwise: float = np.nan) -> float:
    values = values[~np.isnan(values)]
    if len(values) > _ENOUGH_FOR_A_QUANTILE:
        values = values[np.random.default_rng(0).integers(len(values), size=_ENOUGH_FOR_A_QUANTILE)]
    return float(np.quantile(values, share)) if len(values) else otherwise


def median(values: Floats, otherwise: float = np.nan) -> float:
    return quantile(values, 0.5, otherwise)


def weighted_quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)
    so_far = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(so_far, share * so_far[-1])]])


def mostly(flags: Flags, share: float = 0.5) -> bool:
    return bool(len(flags) and flags.mean() >= share)


def ratio(above: Floats, below: Floats | float) -> Floats:
    """0 where there is nothing to divide by."""
    return np.asarray(np.where(below > 0, above / np.where(below > 0, below, 1), 0))


def moving_mean(values: Floats, window: int) -> Floats:
    window = min(window, len(values))
    so_far = np.concatenate(([0], np.cumsum(values)))
    first = np.clip(np.arange(len(values)) - window // 2, 0, len(values) - window)
    return np.asarray((so_far[first + window] - so_far[first]) / max(window, 1))


def sample(rows: Rows, most: int) -> Rows:
    """A sample that keeps their order, and is the same each time."""
    if len(rows) <= most:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]


def split_by(codes: Rows, rows: Rows) -> list[Rows]:
    """These rows, for each value that they have. Each part keeps their order."""
    ordered = rows[np.argsort(codes[rows], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(codes[ordered])) + 1) if len(rows) else []


def best_run(scores: Floats) -> slice:
    """The stretch with the highest sum."""
    sums = np.concatenate(([0], np.cumsum(scores)))
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    return slice(int(np.argmin(sums[: end + 1])), end)


def scatter(ratios: Floats) -> float:
    """The sigma of log ratios, from their fast half alone, which no fault reaches."""
    logs = np.log(ratios[ratios > 0])
    return (quantile(logs, 0.4, 0) - quantile(logs, 0.1, 0)) / _SIGMAS_FROM_P10_TO_P40


def fit(columns: Floats, times: Floats, importance: Floats, most: Floats) -> Floats:
    """Coefficients from 0 to their `most`, with errors taken relative to the size.

    It starts from the fast edge of the points and widens to the median of those near the line, so
    it holds even where more than half are slow. A few points far below the others would sink that
    edge, so the line from the middle wins if far more points lie on it.
    """

    def from_start(share: float) -> tuple[Flags, Floats]:
        line = quantile_fit(columns, times, importance, most, share)
        for _ in range(_TRIMMINGS):
            near = times <= _OUTLIER_ABOVE * (columns @ line)
            if near.sum() > columns.shape[1]:
                line = quantile_fit(columns[near], times[near], importance[near], most, 0.5)
        return np.abs(times - columns @ line) <= _ON_THE_LINE * times, line

    (on_fast, fast), (on_middle, middle) = from_start(_FAST_EDGE), from_start(0.5)
    far_more = (on_middle & ~on_fast).sum() > _FAR_MORE * (on_fast & ~on_middle).sum()
    return middle if far_more else fast


def quantile_fit(
    columns: Floats, times: Floats, importance: Floats, most: Floats, share: float
) -> Floats:
    """By reweighted least squares. The times must be above 0."""
    short = np.quantile(times, _SHORT_QUANTILE)  # a few times near 0 must not outweigh the rest
    weights = importance / np.maximum(times, short) ** 2
    free: Floats = np.ones(columns.shape[1])
    for _ in range(_REWEIGHTINGS):
        coefficients = free = _non_negative_least_squares(columns, times, weights, free > 0)
        if (over := coefficients > most).any():
            capped = np.where(over, most, 0)
            left = columns * ~over, times - columns @ capped
            rest = _non_negative_least_squares(*left, weights, free > 0)
            coefficients = capped + rest
        line = np.maximum(columns @ coefficients, short / 2)
        errors = (times - line) / line
        pull = np.where(errors > 0, share, 1 - share)
        weights = importance * pull / np.maximum(np.abs(errors), _SMALLEST_ERROR) / line**2
    return coefficients


def _non_negative_least_squares(
    columns: Floats, times: Floats, weights: Floats, likely: Flags
) -> Floats:
    """From the `likely` columns, drops what comes out negative and takes in what would help.

    SciPy has this too, but importing it would take longer than the rest of `explain`.
    """
    weighted = columns * weights[:, None]
    gram, target = weighted.T @ columns, weighted.T @ times
    sizes = np.sqrt(np.diag(gram)).clip(1e-150)
    gram, target = gram / np.outer(sizes, sizes), target / sizes
    # Of two columns that hardly differ, as with prompts of one size, the earlier one stays.
    distinct = (np.diag(gram) > 0) & ~np.tril(gram**2 >= _COLLINEAR, -1).any(axis=1)
    used, solution = distinct & likely, np.zeros(len(target))
    equations, worth_it = gram + 1e-9 * np.eye(len(target)), 1e-6 * np.abs(target).max()
    for _ in range(3 * len(target)):
        solution[:] = 0
        solution[used] = np.linalg.solve(equations[used][:, used], target[used])
        helps = (target - gram @ solution) * (distinct & ~used)
        if solution.min() < 0:
            used[solution.argmin()] = False
        elif helps.max() > worth_it:
            used[helps.argmax()] = True
        else:
            break
    return np.asarray(solution.clip(0) / sizes)


class Coverage:
    """The summed weight of the intervals that are open, for each group of intervals."""

    def __init__(
        self, group: Rows, starts: Floats, ends: Floats, weights: Floats | None = None
    ) -> None:
        weights = np.ones(len(starts)) if weights is None else weights
        real = (ends > starts) & (weights > 0)
        offset, weights = group[real] * _APART_MS, weights[real]
        times = np.concatenate(([-_APART_MS], starts[real] + offset, ends[real] + offset))
        order = np.argsort(times, kind="stable")
        self._times = times[order]
        changes = np.concatenate(([0], weights, -weights))[order]
        # Exactly 0 where nothing is open, or rounding would add up over the stretches between.
        self._levels = np.where(np.cumsum(np.sign(changes)) > 0, np.cumsum(changes), 0)
        self._areas = np.concatenate(([0], np.cumsum(self._levels[:-1] * np.diff(self._times))))

    def at(self, group: Rows, moments: Floats) -> Floats:
        """Just before each moment."""
        return np.asarray(self._levels[self._position(moments + group * _APART_MS)])

    def during(self, group: Rows, starts: Floats, ends: Floats) -> Floats:
        """Weight times milliseconds."""
        if len(self._times) == 1:
            return np.zeros(len(starts))
        offset = group * _APART_MS
        return np.maximum(0, self._area(ends + offset) - self._area(starts + offset))

    def mean(self, group: Rows, starts: Floats, ends: Floats) -> Floats:
        ends = np.maximum(ends, starts + 1)
        return self.during(group, starts, ends) / (ends - starts)

    def _position(self, moments: Floats) -> Rows:
        return np.maximum(0, np.searchsorted(self._times, moments) - 1)

    def _area(self, moments: Floats) -> Floats:
        position = self._position(moments)
        since = moments - self._times[position]
        return np.asarray(self._areas[position] + self._levels[position] * since)


class Moments:
    """Points in time, for each group of them."""

    def __init__(self, group: Rows, times: Floats) -> None:
        self._times = np.sort(times + group * _APART_MS)

    def between(self, group: Rows, starts: Floats, ends: Floats) -> Rows:
        """How many lie strictly inside."""
        offset = group * _APART_MS
        after = np.searchsorted(self._times, starts + offset, "right")
        return np.asarray(np.searchsorted(self._times, ends + offset) - after).clip(0)

    def around(self, group: Rows, moments: Floats) -> tuple[Floats, Floats]:
        """The last one before each moment, and the next. Years away if there is none."""
        offset = group * _APART_MS
        times = np.concatenate(([-_APART_MS], self._times, [np.inf]))
        following = np.searchsorted(times, moments + offset)
        return times[following - 1] - offset, times[following] - offset


def episodes(group: Rows, starts: Floats, ends: Floats) -> Rows:
    """A number for each interval, shared by those that overlap, directly or through others."""
    offset = group * _APART_MS
    order = np.argsort(starts + offset)
    reach = np.maximum.accumulate((ends + offset)[order])
    numbers = np.zeros(len(starts), np.intp)
    numbers[order[1:]] = np.cumsum((starts + offset)[order[1:]] > reach[:-1])
    return numbers


def merged(group: Rows, starts: Floats, ends: Floats) -> Spans:
    """The group, start and end of each of the `episodes`."""
    number = episodes(group, starts, ends)
    count = number.max(initial=-1) + 1
    groups, first, last = np.zeros(count, np.intp), np.full(count, np.inf), np.full(count, -np.inf)
    groups[number] = group
    np.minimum.at(first, number, starts)
    np.maximum.at(last, number, ends)
    return groups, first, last
