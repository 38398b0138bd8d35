"""Arrays with a value for each request, in which NaN is unknown."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]

_ENOUGH_FOR_A_QUANTILE = 100_000


def known(values: Floats, otherwise: Floats | float = 0.0) -> Floats:
    return np.where(np.isnan(values), otherwise, values)


def typical(values: Floats, quantile: float = 0.5, otherwise: float = np.nan) -> float:
    values = values[~np.isnan(values)]
    if len(values) > _ENOUGH_FOR_A_QUANTILE:
        values = values[np.random.default_rng(0).integers(len(values), size=_ENOUGH_FOR_A_QUANTILE)]
    return float(np.quantile(values, quantile)) if len(values) else otherwise


def mostly(flags: Flags, share: float = 0.5) -> bool:
    return bool(len(flags) and flags.mean() >= share)


def mostly_around(flags: Flags, window: int) -> Flags:
    """For each position, whether half of the `window` nearest flags are set."""
    window = min(window, len(flags))
    so_far = np.concatenate(([0], np.cumsum(flags)))
    first = np.clip(np.arange(len(flags)) - window // 2, 0, len(flags) - window)
    return np.asarray(2 * (so_far[first + window] - so_far[first]) >= window)


def evenly(rows: Rows, most: int) -> Rows:
    """A sample that keeps the order."""
    if len(rows) <= most:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]
