"""Where and when the same work, at the same load, took longer.

Slowness fills a replica, and a full replica is slower, so neither shows which came first. A scan
proposes the replicas and the time. The fit is then made again with and without a factor for them,
and the slowdown stands only if load alone explains the times clearly worse.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tailgate.diagnosis import policy
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.statistics import (
    Flags,
    Floats,
    Rows,
    best_run,
    fit,
    median,
    quantile,
    quantile_fit,
    sample,
    split_by,
)

_MOST_SLOWDOWNS = 8
_MOST_FITTED = 3000
_EXTREMES = 100  # far larger than the others, which stay in a sample to set the slopes
_SIZES = np.log((policy.SLOWDOWN, 1.6, 2.5, 5))  # that the scan looks for
_BLOCK = 10  # requests in a row on one replica
_NEAR_AN_EDGE = 30  # requests
_FACTORS_TRIED = 8
_WITHOUT_A_PAST = 1.5  # the least factor, where only a short end of the period was faster
_ALIKE = np.log(1.6)
_LEAST_ERROR = 0.01
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Slowdown:
    replicas: Rows
    since: float
    until: float
    factor: float

    def stretch(self, replica: Rows, starts: Floats, ends: Floats) -> Floats:
        """How many times longer it made each of these intervals."""
        inside = np.minimum(ends, self.until) - np.maximum(starts, self.since)
        share = np.isin(replica, self.replicas) * inside.clip(0) / (ends - starts).clip(1e-9)
        return np.asarray(1 / (1 - share * (1 - 1 / self.factor)))

    def with_powers(self, least: float, most: float) -> list["Slowdown"]:
        powers = np.linspace(least, most, _FACTORS_TRIED)
        return [replace(self, factor=self.factor**power) for power in powers]


@dataclass(frozen=True, kw_only=True)
class Observations:
    """Stretches of time, each with the work that was done in it."""

    row: Rows
    since: Floats
    until: Floats
    columns: Floats
    ms: Floats
    weights: Floats
    is_start: Flags
    shows_pace: Flags
    of_load: Flags  # for each column
    most: Floats  # that each column can cost
    batch: float  # so many requests share their luck

    def sample(self, among: Flags, most: int) -> Rows:
        rows = np.flatnonzero(among)
        if len(rows) <= most:
            return rows
        chosen = sample(rows, most)
        beyond = (self.columns > 2 * np.quantile(self.columns[chosen], 0.99, axis=0)).any(axis=1)
        return np.union1d(chosen, sample(np.flatnonzero(beyond & among), _EXTREMES))

    def fit(self) -> Floats:
        chosen = self.sample(np.ones(len(self.ms), bool), _MOST_FITTED)
        return fit(self.columns[chosen], self.ms[chosen], self.weights[chosen], self.most)


def find_slowdowns(features: Features, seen: Observations) -> tuple[Floats, list[Slowdown]]:
    """The costs of a healthy replica, and the slowdowns that were taken out to learn them."""
    found: list[Slowdown] = []
    while True:
        costs = seen.fit()
        scan = _Scan(features, seen, costs)
        tested = (scan.tested(proposal) for proposal in scan.proposals())
        evidence, best = max(tested, key=lambda each: each[0], default=(0, None))
        if best is None or evidence <= 0 or len(found) == _MOST_SLOWDOWNS:
            return costs, found
        found.append(best)
        stretch = best.stretch(features.replica[seen.row], seen.since, seen.until)
        # A slowdown may spare prompts or hit them harder, so those starts tell no healthy cost.
        weights = np.where(seen.is_start & (stretch > 1), _NEGLIGIBLE, seen.weights)
        seen = replace(seen, ms=seen.ms / stretch, weights=weights)


class _Scan:
    def __init__(self, features: Features, seen: Observations, costs: Floats) -> None:
        self._seen, self._costs, self._replica_of = seen, costs, features.replica[seen.row]
        paced = np.flatnonzero(seen.shows_pace)
        self._paced = paced = paced[np.argsort((seen.since + seen.until)[paced], kind="stable")]
        self._replica = self._replica_of[paced]
        self._since, self._until = seen.since[paced], seen.until[paced]
        self._by_replica = split_by(self._replica, np.arange(len(paced)))

    def proposals(self) -> Iterator[Slowdown]:
        """By the time for the work at its load; and for the work alone, lest load hid the fault."""
        seen = self._seen
        if len(self._paced) < 2 * policy.FEWEST_SLOWED:
            return
        for costs in (self._costs, self._costs * ~seen.of_load):
            line = (seen.columns[self._paced] @ costs).clip(1e-9)
            if proposal := self._most_distinct(np.log(seen.ms[self._paced] / line)):
                yield proposal

    def _most_distinct(self, excess: Floats) -> Slowdown | None:
        """`excess` is the log of each time over its line."""
        everyone = np.arange(len(excess))
        blocks = excess[np.concatenate(self._by_replica)][: len(excess) // _BLOCK * _BLOCK]
        fastest = quantile(np.median(blocks.reshape(-1, _BLOCK), axis=1), 0.05)
        best: tuple[float, Rows, Floats] | None = None
        for healthy in (median(excess), fastest):
            tamed = np.clip(excess - healthy, -_SIZES[0], _SIZES[-1])
            total = tamed.sum()
            for size in _SIZES:
                scores = np.clip(excess - healthy - size / 2, -size, size)
                for scope in (everyone, *self._by_replica):
                    run = scope[best_run(scores[scope])]
                    inside, outside = len(run), len(excess) - len(run)
                    if min(inside, outside) < policy.FEWEST_SLOWED:
                        continue
                    own = tamed[run].sum()
                    step = min(own / inside - (total - own) / outside, 2 * size)
                    contrast = step * np.sqrt(inside * outside)
                    if best is None or contrast > best[0]:
                        best = contrast, run, scores
        return best and self._widened(excess, *best[1:])

    def _widened(self, excess: Floats, run: Rows, scores: Floats) -> Slowdown | None:
        """With all the replicas that were as slow at that time, and no other."""
        meanwhile, level = np.arange(run[0], run[-1] + 1), median(excess[run])
        slow = [
            rows
            for rows in split_by(self._replica, meanwhile)
            if scores[rows].mean() > 0 and abs(median(excess[rows]) - level) < _ALIKE
        ]
        everywhere = sum(map(len, slow)) >= 0.85 * len(meanwhile)
        # A replica that only saw its edges, as an old pod in a rollout does, is not among them.
        core = meanwhile[len(meanwhile) // 8 : -len(meanwhile) // 8]
        replicas = np.unique(self._replica[core if everywhere else [rows[0] for rows in slow]])
        scope = np.flatnonzero(np.isin(self._replica, replicas))
        run = scope[best_run(scores[scope])]
        rest = np.delete(excess, run)
        if min(len(run), len(rest)) < policy.FEWEST_SLOWED:
            return None
        healthy = quantile(rest, 0.4)
        factor = float(np.exp(median(excess[run]) - healthy))
        if factor <= 1:
            return None
        middle = (self._since + self._until) / 2
        slowdown = Slowdown(replicas, middle[run[0]], middle[run[-1]], factor)
        for _ in range(2):
            slowdown = self._refined(slowdown, scope, excess - healthy)
        return slowdown

    def _refined(self, slowdown: Slowdown, scope: Rows, excess: Floats) -> Slowdown:
        """A request that straddles an edge is slowed in part, which tells where the edge lies."""
        middles = (self._since + self._until)[scope] / 2

        def best(tried: Iterable[Slowdown], rows: Rows) -> Slowdown:
            spans = self._replica[rows], self._since[rows], self._until[rows]
            return min(tried, key=lambda s: np.abs(excess[rows] - np.log(s.stretch(*spans))).sum())

        def near(moment: float) -> tuple[Floats, Rows]:
            at = int(np.searchsorted(middles, moment))
            rows = scope[max(0, at - _NEAR_AN_EDGE) : at + _NEAR_AN_EDGE]
            return np.concatenate(([moment], self._since[rows], self._until[rows])), rows

        moments, rows = near(slowdown.since)
        slowdown = best((replace(slowdown, since=moment) for moment in moments), rows)
        moments, rows = near(slowdown.until)
        slowdown = best((replace(slowdown, until=moment) for moment in moments), rows)
        struck = scope[
            (self._until[scope] > slowdown.since) & (self._since[scope] < slowdown.until)
        ]
        return best(slowdown.with_powers(1, 1.5), sample(struck, _MOST_FITTED))

    def tested(self, proposal: Slowdown) -> tuple[float, Slowdown]:
        """With the factor that fits best, and how far the evidence for it passes the bar."""
        seen = self._seen
        struck = proposal.stretch(self._replica_of, seen.since, seen.until) > 1
        rows = np.concatenate([seen.sample(part, _MOST_FITTED // 2) for part in (struck, ~struck)])
        spans = self._replica_of[rows], seen.since[rows], seen.until[rows]
        columns, paced = seen.columns[rows], seen.shows_pace[rows]

        def error(slowdown: Slowdown) -> float:
            ms = seen.ms[rows] / slowdown.stretch(*spans)
            line = (columns @ quantile_fit(columns, ms, seen.weights[rows], seen.most, 0.5)).clip(
                1e-9
            )
            return _LEAST_ERROR + float(np.abs(np.log(ms / line))[paced].clip(0, _SIZES[-1]).mean())

        tried = proposal.with_powers(0.25, 1.125)
        errors = [error(each) for each in tried]
        best = tried[int(np.argmin(errors))]
        independent = paced.sum() / np.sqrt(seen.batch)
        evidence = independent * np.log(error(replace(proposal, factor=1)) / min(errors))
        # A load test's last requests run in an emptying engine, which is no healthy past.
        calm = self._since[~struck[self._paced]]
        unfounded = len(calm) < len(self._paced) / 4 and not np.any(calm < proposal.until)
        if best.factor < (_WITHOUT_A_PAST if unfounded else policy.SLOWDOWN):
            return 0, best
        return evidence - policy.SLOWDOWN_EVIDENCE - np.log(len(self._paced)), best
