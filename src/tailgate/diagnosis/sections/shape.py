"""The histogram of log time: one smooth tail, or two groups with a valley between them."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailgate.diagnosis.sections.measures import thinned
from tailgate.diagnosis.sections.switches import Switch, behind_misses, best_switch, switch_columns
from tailgate.frame import OK

_MOST_TESTED = 30_000
_STEP = 0.025  # of log time
_WINDOWS = (5, 9, 17, 25, 37, 55)  # in steps
_DEEPEST_VALLEY = 0.65  # of the lower peak
_LEAST_Z, _LEAST_Z_NARROW = 3.5, 4.8  # narrow windows give chance many more tries
_LEAST_SHARE, _LEAST_REQUESTS = 0.03, 8  # of a group
_LEAST_FACTOR = 1.5  # between the groups' medians
_LOOSE_MATCH, _CLEAN_MATCH = 0.5, 0.75


@dataclass(frozen=True)
class Bin:
    from_ms: float
    to_ms: float
    requests: int


@dataclass(frozen=True)
class Group:
    requests: int
    share: float
    p50_ms: float


@dataclass(frozen=True, kw_only=True)
class Histogram:
    shape: Literal["smooth", "two_groups"]
    split_ms: float | None
    groups: list[Group]  # the faster first
    switch: Switch | None
    bins: list[Bin]


def histogram(table: pl.DataFrame, column: str, floor: int) -> Histogram | None:
    known = table.filter(OK, pl.col(column) > 0)
    if known.height < 2 * max(floor, _LEAST_REQUESTS):
        return None
    sample = thinned(known, _MOST_TESTED)
    logs = np.log(_unrounded(sample[column].to_numpy()))
    least = max(floor, _LEAST_REQUESTS, _LEAST_SHARE * len(logs))
    switches = switch_columns(sample)
    split, switch = _valley(logs, least), None
    if split is None:
        split, switch = _shoulder(logs, least, switches, floor)
    else:
        switch = best_switch(switches, logs >= split, _LOOSE_MATCH, floor, lengths=sample)
    if switch and split is not None:
        switch = behind_misses(switch, sample["input_tokens"], logs >= split)
    times = known[column].to_numpy()
    split_ms = None if split is None else float(f"{math.exp(split):.3g}")
    groups = [times] if split_ms is None else [times[times < split_ms], times[times >= split_ms]]
    if min(map(len, groups)) < floor:
        split_ms, switch, groups = None, None, [times]
    return Histogram(
        shape="smooth" if split_ms is None else "two_groups",
        split_ms=split_ms,
        groups=[Group(len(g), len(g) / len(times), float(np.median(g))) for g in groups],
        switch=switch,
        bins=_bins(times, floor),
    )


def _unrounded(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """A log kept in whole seconds would otherwise have a valley between one and two."""
    for unit in (1000, 100, 10, 1):
        if not (times % unit).any():
            return times + unit * np.random.default_rng(0).uniform(-0.5, 0.5, len(times))
    return times


def _valley(logs: NDArray[np.float64], least: float) -> float | None:
    """The clearest dip between two peaks that chance would not leave, at any of several widths."""
    low, middle_half = logs.min(), np.ptp(np.quantile(logs, [0.25, 0.75]))
    counts = np.bincount(((logs - low) / _STEP).astype(int))
    above = len(logs) - np.cumsum(counts)
    best: tuple[tuple[bool, float], float] | None = None
    for width in _WINDOWS:
        near = np.convolve(counts, np.ones(width))[width // 2 :][: len(counts)]
        peak = np.minimum(np.maximum.accumulate(near), np.maximum.accumulate(near[::-1])[::-1])
        z = math.sqrt(2) * (np.sqrt(peak + 0.375) - np.sqrt(near + 0.375))  # of Poisson counts
        least_z = _LEAST_Z if width * _STEP >= middle_half / 2 else _LEAST_Z_NARROW
        dips = (near <= _DEEPEST_VALLEY * peak) & (z >= least_z)
        dips &= (above >= least) & (above <= len(logs) - least)
        # A group at the slow end matters more than one at the fast end.
        for in_tail in (True, False):
            depth = np.where(dips & ((above <= len(logs) / 2) == in_tail), z, 0)
            if not depth.any():
                continue
            floor_of_dip = np.flatnonzero(depth == depth.max())
            split = low + (floor_of_dip[len(floor_of_dip) // 2] + 1) * _STEP
            if _far_apart(logs, split) and (best is None or (in_tail, depth.max()) > best[0]):
                best = (in_tail, depth.max()), split
    return None if best is None else float(best[1])


def _shoulder(
    logs: NDArray[np.float64], least: float, switches: pl.DataFrame, floor: int
) -> tuple[float | None, Switch | None]:
    """Groups that overlap leave no valley, yet one switch may still sort them cleanly."""
    # Running into max_tokens marks the top of any tail, so it shows no group.
    switches = switches.drop("finish_reason", strict=False)
    found = []
    for share in (0.04, 0.06, 0.08, 0.1, 0.13, 0.16, 0.2, 0.25, 0.33, 0.5):
        split = float(np.quantile(logs, 1 - share))
        if least <= (logs >= split).sum() <= len(logs) - least:
            switch = best_switch(switches, logs >= split, _CLEAN_MATCH, floor)
            if switch and _far_apart(logs, split):
                found.append((split, switch))
    return max(found, key=lambda pair: pair[1].match) if found else (None, None)


def _far_apart(logs: NDArray[np.float64], split: float) -> bool:
    distance = np.median(logs[logs >= split]) - np.median(logs[logs < split])
    return bool(distance >= math.log(_LEAST_FACTOR))


def _bins(times: NDArray[np.float64], floor: int) -> list[Bin]:
    """On a fixed grid, so that no edge is a request's own time."""
    decades = np.log10(times)
    low, high = np.quantile(decades, [0.001, 0.999])
    wanted = min(48, max(8, 2 * math.sqrt(len(times) / floor)))
    steps = next((s for s in (100, 50, 30, 20, 15, 10, 8, 5, 3) if (high - low) * s <= wanted), 2)
    places, counts = np.unique(np.floor(decades * steps), return_counts=True)
    return [
        Bin(10 ** (place / steps), 10 ** ((place + 1) / steps), count)
        for place, count in zip(places.tolist(), counts.tolist(), strict=True)
        if count >= floor
    ]
