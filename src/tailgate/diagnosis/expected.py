"""How long each request should have taken for its tokens, fitted on the least loaded ones."""

from dataclasses import dataclass

import numpy as np

from tailgate.diagnosis.arrays import Flags, Floats, Rows, evenly, known, typical
from tailgate.diagnosis.caching import CacheUse
from tailgate.diagnosis.fitting import fit
from tailgate.diagnosis.requests import Requests

FEWEST_TO_FIT = 12
_MOST_TO_FIT = 3000
_EXTREMES = 40


@dataclass(frozen=True)
class Expected:
    """The replica's part. Without a line, `fitted_on` is 0 and each request expects what it got."""

    fitted_on: int
    fixed: float
    prefill: Floats  # of its uncached tokens
    lost_prefill: Floats  # the part of that which the cache should have saved
    cached_prefill: Floats  # what its cached tokens would have cost
    decode: Floats
    pace: Floats  # for a token

    @property
    def start(self) -> Floats:
        return self.fixed + self.prefill

    @property
    def engine(self) -> Floats:
        return self.start + self.decode


def expect(requests: Requests, cache: CacheUse, others_open: Floats) -> Expected:
    usable = requests.ok & ~np.isnan(requests.output)
    usable &= ~(requests.number("client_blocked_ms") > 0)
    if usable.sum() < FEWEST_TO_FIT:
        return _as_observed(requests)
    uncached = requests.input - cache.cached
    lines = _Lines(requests, uncached, cache.cached, others_open)
    streamed = usable & ~np.isnan(requests.start) & ~requests.bunched
    plain = streamed & (requests.unseen_tokens <= 0.2 * requests.output + 2)
    enough = max(FEWEST_TO_FIT, 0.1 * usable.sum())
    if plain.sum() >= enough and (plain & (requests.output > 1)).sum() >= FEWEST_TO_FIT:
        lines.fit_stages(plain, usable & np.isnan(requests.start))
    elif streamed.sum() >= enough:
        lines.fit_around_unseen(streamed)
    else:
        lines.fit_whole(usable)

    prefill, decode = lines.prefill(uncached, cache.cached), lines.decode(slice(None))
    if cache.guessed.any():
        prefill = _allow_for_misses(requests, cache.guessed & plain, lines, prefill)
    # With its length unknown, a request is late only when even a long answer would have ended.
    longest = typical(decode[usable], 0.99)
    decode = known(decode, np.clip(requests.engine - lines.fixed - prefill, 0, longest))
    return Expected(
        fitted_on=lines.fitted_on,
        fixed=lines.fixed,
        prefill=prefill,
        lost_prefill=prefill.clip(0, lines.prefill(cache.lost, cache.cached)),
        cached_prefill=lines.prefill(cache.cached, np.zeros(requests.count)),
        decode=decode,
        pace=lines.pace(),
    )


def _as_observed(requests: Requests) -> Expected:
    nothing = np.zeros(requests.count)
    queue = known(requests.number("queue_ms"))
    start = np.maximum(0, known(requests.start, queue) - queue)
    stalled = np.where(requests.number("stalls") > 0, known(requests.number("max_gap_ms")), 0)
    decode = np.maximum(0, requests.engine - start - queue - stalled)
    return Expected(0, 0, start, nothing, nothing, decode, known(decode / requests.output.clip(1)))


def _allow_for_misses(requests: Requests, rows: Flags, lines: "_Lines", prefill: Floats) -> Floats:
    """Where nothing tells hits from misses, a long prompt may take what the slower ones do."""
    long = rows & (lines.uncached > 2 * typical(lines.uncached[rows]))
    if long.sum() < FEWEST_TO_FIT:
        return prefill
    quiet = lines.least_loaded(long)
    per_token = typical((requests.start[quiet] - lines.fixed) / lines.uncached[quiet], 0.9)
    return np.where(long, np.maximum(prefill, per_token * lines.uncached), prefill)


class _Lines:
    """start = fixed + tokens + tokens x their position; decode = end + steps + steps x context."""

    def __init__(self, requests: Requests, uncached: Floats, cached: Floats, load: Floats) -> None:
        self._requests, self.uncached, self._cached, self._load = requests, uncached, cached, load
        self.fixed, self.fitted_on = 0.0, 0
        self._of_prefill, self._of_decode = np.zeros(2), np.zeros(3)

    def least_loaded(self, among: Flags, *sizes: Floats) -> Rows:
        """The quieter half. The few that are far larger than those stay in, to set the slope."""
        rows = np.flatnonzero(among)
        quiet = rows[self._load[rows] <= typical(self._load[rows])]
        chosen = evenly(quiet if len(quiet) >= FEWEST_TO_FIT else rows, _MOST_TO_FIT)
        for size in sizes:
            larger = rows[size[rows] > 2 * typical(size[chosen], 0.97)]
            chosen = np.union1d(chosen, larger[np.argsort(self._load[larger])[:_EXTREMES]])
        return chosen

    def fit_stages(self, plain: Flags, unstreamed: Flags) -> None:
        requests = self._requests
        rows = self.least_loaded(plain & (requests.output > 1))
        self._of_decode = fit(self._decode_features(rows), requests.decode[rows])
        # Long prompts are often not streamed. With a short answer they still show their prefill.
        start = known(requests.start, requests.engine - self.decode(slice(None)))
        longer = self.uncached > 2 * typical(self.uncached[plain], 0.97)
        rows = self.least_loaded(
            plain | (unstreamed & longer & (start > requests.engine / 2)), self.uncached
        )
        self._fit_start(rows, self._unqueued(start, rows))

    def fit_around_unseen(self, streamed: Flags) -> None:
        """Events hold several tokens, or every answer begins with hidden reasoning."""
        requests = self._requests
        rows = self.least_loaded(streamed, self.uncached)
        self._fit_start(rows, self._unqueued(requests.start, rows), requests.unseen_tokens[rows])
        prompt = self.fixed + self.prefill(self.uncached[rows], self._cached[rows])
        rest = np.maximum(requests.decode[rows], self._unqueued(requests.engine, rows) - prompt)
        self._of_decode = fit(self._decode_features(rows), rest)

    def fit_whole(self, usable: Flags) -> None:
        rows = self.least_loaded(usable, self.uncached, self._requests.output)
        whole = self._unqueued(self._requests.engine, rows)
        self._of_decode[1:] = self._fit_start(rows, whole, *self._decode_features(rows).T[1:])

    def prefill(self, uncached: Floats, cached: Floats) -> Floats:
        per_token = self._of_prefill[0] + self._of_prefill[1] * (cached + uncached / 2)
        return np.asarray(uncached * per_token)

    def decode(self, rows: Rows | slice) -> Floats:
        steps = np.maximum(0, self._requests.output[rows] - 1)
        return np.asarray(self._of_decode[0] + steps * self.pace()[rows])

    def pace(self) -> Floats:
        context = self._requests.input + known(self._requests.output) / 2
        return np.asarray(self._of_decode[1] + self._of_decode[2] * context)

    def _unqueued(self, times: Floats, rows: Rows) -> Floats:
        """Less any more of the engine's queue than a quiet replica has."""
        queue = known(self._requests.number("queue_ms")[rows])
        return times[rows] - np.maximum(0, queue - 2 * typical(queue, 0.25))

    def _fit_start(self, rows: Rows, times: Floats, *more: Floats) -> Floats:
        """Returns the coefficients of `more`."""
        uncached = self.uncached[rows]
        attended = uncached * (self._cached[rows] + uncached / 2)
        found = fit(np.column_stack((np.ones(len(rows)), uncached, attended, *more)), times)
        self.fixed, self._of_prefill, self.fitted_on = float(found[0]), found[1:3], len(rows)
        return found[3:]

    def _decode_features(self, rows: Rows) -> Floats:
        output = self._requests.output[rows]
        steps, context = np.maximum(0, output - 1), self._requests.input[rows] + output / 2
        return np.column_stack((np.ones(len(rows)), steps, steps * context))
