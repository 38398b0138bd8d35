"""What overlaps what, in time and on which replica."""

import numpy as np

from tailgate.diagnosis.statistics import Floats, Rows

Spans = tuple[Rows, Floats, Floats]  # the group, start and end of each interval

_APART_MS = 2.0**36  # over two years; puts each group on its own stretch of one time axis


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
