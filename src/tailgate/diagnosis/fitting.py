"""A line through the healthy requests that the slow ones can't pull up."""

import numpy as np

from tailgate.diagnosis.arrays import Floats

_LOW_QUANTILE = 0.15
_OUTLIER_ABOVE = 1.7
_TRIMMINGS = 3
_STEPS = 12


def fit(features: Floats, times: Floats) -> Floats:
    """Coefficients, none negative, with errors taken relative to the size.

    It starts from the fast edge of the points and widens to the median of those near the line, so
    it holds even where more than half are slow.
    """
    times = np.maximum(times, max(1e-3, 0.01 * float(np.median(times))))
    scale = np.maximum(np.abs(features).max(axis=0), 1e-12)
    features = features / scale
    coefficients = _quantile_fit(features, times, _LOW_QUANTILE)
    for _ in range(_TRIMMINGS):
        near = times <= _OUTLIER_ABOVE * (features @ coefficients)
        if near.sum() > features.shape[1]:
            coefficients = _quantile_fit(features[near], times[near], 0.5)
    return np.asarray(coefficients / scale)


def _quantile_fit(features: Floats, times: Floats, quantile: float) -> Floats:
    """By reweighted least squares."""
    weights = 1 / times**2
    for _ in range(_STEPS):
        coefficients = _least_squares(features, times, weights)
        line = np.maximum(features @ coefficients, 0.2 * times.min())
        errors = (times - line) / line
        pull = np.where(errors > 0, quantile, 1 - quantile)
        weights = pull / np.maximum(np.abs(errors), 0.02) / line**2
    return coefficients


def _least_squares(features: Floats, times: Floats, weights: Floats) -> Floats:
    weighted = features * weights[:, None]
    gram, target = weighted.T @ features, weighted.T @ times
    coefficients = np.zeros(len(target))
    used = _distinct_columns(gram)
    while used:
        solution = np.linalg.lstsq(gram[np.ix_(used, used)], target[used], rcond=None)[0]
        if solution.min() >= 0:
            coefficients[used] = solution
            break
        used.pop(int(solution.argmin()))
    return coefficients


def _distinct_columns(gram: Floats) -> list[int]:
    """Of two columns that hardly differ, as with prompts of one size, the earlier one stays."""
    used: list[int] = []
    for column in range(len(gram)):
        size = gram[column, column]
        if size > 0 and all(gram[column, n] ** 2 < 0.999 * size * gram[n, n] for n in used):
            used.append(column)
    return used


def spread(ratios: Floats) -> float:
    """The sigma of log ratios, from their fast half alone, which no fault reaches."""
    logs = np.log(ratios[ratios > 0])
    if len(logs) < 10:
        return 0.0
    low, middle = np.quantile(logs, (0.1, 0.4))
    return float(middle - low) / 1.03
