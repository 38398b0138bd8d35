"""Axes with few, round ticks. Call these after drawing, as they read the axis's limits."""

import math
from collections.abc import Sequence
from datetime import datetime, tzinfo

from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator, NullLocator

_MOST_TICKS = 6
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600)
_DAY_S = 86400


def duration_axis(axis: Axis) -> None:
    """Of milliseconds, linear or logarithmic."""
    ticks = _ticks(axis)
    _label(axis, ticks, [_short_duration(ms) for ms in ticks])


def count_axis(axis: Axis) -> None:
    """Linear or logarithmic."""
    ticks = _ticks(axis, integer=max(axis.get_view_interval()) >= 2)
    _label(axis, ticks, [_short_count(count) for count in ticks])


def share_axis(axis: Axis) -> None:
    """Of fractions, shown as percentages."""
    ticks = _ticks(axis)
    _label(axis, ticks, [f"{share * 100:g}%" for share in ticks])


def clock_axis(axis: Axis, zone: tzinfo) -> None:
    """Of Unix seconds."""
    low, high = axis.get_view_interval()
    days = (_DAY_S * 2**power for power in range(-1, 22))
    step = next(s for s in (*_ROUND_SECONDS, *days) if (high - low) / s < _MOST_TICKS - 1)
    offset = datetime.fromtimestamp(low, zone).utcoffset()
    shift = offset.total_seconds() if offset else 0
    steps = range(math.ceil((low + shift) / step), math.floor((high + shift) / step) + 1)
    ticks = [index * step - shift for index in steps]
    labels = []
    for tick in ticks:
        moment = datetime.fromtimestamp(tick, zone)
        if step >= _DAY_S or (step >= 3600 and moment.hour == 0):
            labels.append(f"{moment.day} {moment:%b}")
        else:
            labels.append(f"{moment:%H:%M:%S}" if step < 60 else f"{moment:%H:%M}")
    _label(axis, ticks, labels)


def _ticks(axis: Axis, integer: bool = False) -> list[float]:
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log" and high > 4 * low:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for leads in ((1, 2, 5), (1, 3), (1,)):
            ticks = [lead * 10.0**power for power in powers for lead in leads]
            ticks = [tick for tick in ticks if low <= tick <= high]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
    locator = MaxNLocator(_MOST_TICKS - 1, steps=[1, 2, 5, 10], integer=integer)
    return [float(tick) for tick in locator.tick_values(low, high) if low <= tick <= high]


def _label(axis: Axis, ticks: Sequence[float], labels: Sequence[str]) -> None:
    axis.set_ticks(ticks, labels)
    axis.set_minor_locator(NullLocator())


def _short_duration(ms: float) -> str:
    if ms == 0:
        return "0"
    return f"{ms / 1000:g} s" if abs(ms) >= 1000 else f"{ms:g} ms"


def _short_count(count: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(count) >= size:
            return f"{count / size:g}{letter}"
    return f"{count:g}"
