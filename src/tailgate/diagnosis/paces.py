"""Each replica's time per token, with the effect of its load taken out."""

import warnings

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Flags, Floats, Rows, evenly, known, typical
from tailgate.diagnosis.crowding import Crowding
from tailgate.diagnosis.delays import Delays, Symptom
from tailgate.diagnosis.expected import FEWEST_TO_FIT, Expected
from tailgate.diagnosis.fitting import fit
from tailgate.diagnosis.requests import Requests

SLOWER_FROM = 1.2
_FEWEST_TOKENS = 4
_FEWEST_ON_A_REPLICA = 8
_MOST_ROWS = 40_000
_MOST_TO_FIT = 3000
_MOST_BLOCKS = 24


class Paces:
    def __init__(
        self, requests: Requests, expected: Expected, delays: Delays, crowding: Crowding
    ) -> None:
        self._requests, self._crowding = requests, crowding
        unstreamed = requests.engine - known(requests.number("queue_ms")) - expected.start
        decode = known(requests.decode, unstreamed)
        decode[delays.rows] -= delays.parts[:, Symptom.GAP]
        decode = np.where(requests.bunched, unstreamed, decode)
        usable = (requests.output >= _FEWEST_TOKENS) & (expected.decode > 0) & (decode > 0)
        usable &= ~(requests.number("client_blocked_ms") > 0)
        # Tokens made out of sight would flatter a stream's pace, so those are taken whole.
        hidden = requests.unseen_tokens > 0.2 * requests.output + 2
        decode = np.where(hidden, np.maximum(decode, unstreamed), decode)
        clear = usable & ~np.isnan(requests.start) & ~hidden
        usable = clear if clear.sum() >= 0.4 * usable.sum() else usable
        self.ratio: Floats = np.where(usable, decode / np.maximum(expected.decode, 1e-9), np.nan)
        self.rows = evenly(np.flatnonzero(usable), _MOST_ROWS)
        self._coefficients: Floats | None = None
        self.slow_replicas: dict[int, float] = {}  # how many times slower, over the whole period
        if len(self.rows) >= FEWEST_TO_FIT and expected.fitted_on:
            self._fit_load(self.rows[~delays.doubled[self.rows]])
            if requests.replicas > 1:
                self._compare_replicas()

    def load(self, rows: Rows) -> Floats:
        """The requests that ran on its replica while it decoded, itself included."""
        return np.asarray(self._features(rows)[:, 1] + self._crowding.unrecorded[rows] + 1)

    def by_load(self, rows: Rows) -> Floats:
        """The ratio to the expected pace that load alone would bring."""
        if self._coefficients is None:
            return np.ones(len(rows))
        return np.maximum(self._features(rows) @ self._coefficients, 0.1)

    def at_equal_load(self, rows: Rows) -> Floats:
        return self.ratio[rows] / self.by_load(rows)

    def _features(self, rows: Rows) -> Floats:
        requests, crowding = self._requests, self._crowding
        life = requests.replica[rows], crowding.first_token[rows], requests.ended[rows]
        own_tokens = requests.input[rows] + known(requests.output[rows]) / 2
        return np.column_stack(
            (
                np.ones(len(rows)),
                np.maximum(0, crowding.running.mean(*life) - 1),
                np.maximum(0, crowding.held_tokens.mean(*life) - own_tokens),
                crowding.any_prefill.mean(*life),
            )
        )

    def _fit_load(self, rows: Rows) -> None:
        """Within replicas: a slow one is also fuller, and must not pass that off as load."""
        rows = evenly(rows if len(rows) >= FEWEST_TO_FIT else self.rows, _MOST_TO_FIT)
        features, ratio = self._features(rows), self.ratio[rows]
        replica, own = self._requests.replica[rows], np.ones(len(rows))
        for _ in range(3 if self._requests.replicas > 1 else 1):
            self._coefficients = fit(features, ratio / own)
            left = ratio / np.maximum(features @ self._coefficients, 0.1)
            table = pl.DataFrame({"left": left, "replica": replica})
            own = table.select(pl.col("left").median().over("replica")).to_series().to_numpy()
            own = own / typical(own, 0.3)

    def _compare_replicas(self) -> None:
        """In the same blocks of time, each of which counts once, as batch-mates go together."""
        requests, rows = self._requests, self.rows
        replica, names = requests.replica[rows], requests.groups("replica")[1]
        blocks = int(np.clip(len(rows) // (4 * requests.replicas), 3, _MOST_BLOCKS))
        cells = (
            pl.DataFrame(
                {
                    "replica": replica,
                    "block": np.arange(len(rows)) * blocks // len(rows),
                    "log": np.log(self.at_equal_load(rows)),
                }
            )
            .group_by("replica", "block")
            .median()
        )
        table = np.full((len(names), blocks), np.nan)
        table[cells["replica"].to_numpy(), cells["block"].to_numpy()] = cells["log"].to_numpy()
        table[np.bincount(replica, minlength=len(names)) < _FEWEST_ON_A_REPLICA] = np.nan
        table[:, (~np.isnan(table)).sum(axis=0) < 2] = np.nan
        counts = (~np.isnan(table)).sum(axis=1)
        if (counts >= 2).sum() < 2:
            return
        own, scatter = _median_polish(table)
        above = own - typical(own[counts >= 2], 0.3 if requests.replicas > 3 else 0)
        # The bar rises with the number of replicas that get a chance to pass it.
        bar = 2.5 + 0.5 * np.log(requests.replicas)
        sure = above >= bar * scatter * np.sqrt(2 / np.maximum(counts, 1))
        for number in np.flatnonzero(sure & (counts >= 2) & (above >= np.log(SLOWER_FROM))):
            if self._is_slow_when_as_busy(replica == number, float(np.exp(above[number]))):
                self.slow_replicas[int(number)] = float(np.exp(above[number]))

    def _is_slow_when_as_busy(self, is_own: Flags, factor: float) -> bool:
        """One that is given more than its peers may only be past a knee that they never reach."""
        requests, crowding = self._requests, self._crowding
        own, others = self.rows[is_own], self.rows[~is_own]

        def given(rows: Rows) -> float:
            offered = crowding.offered.at(requests.replica[rows], requests.began[rows])
            return 1 + typical(offered + crowding.unrecorded[rows])

        if given(own) <= 1.3 * given(others):
            return True
        alike = own[self.load(own) <= typical(self.load(others), 0.9)]
        usual = typical(self.at_equal_load(others))
        slower = typical(self.at_equal_load(alike)) / usual >= max(SLOWER_FROM, factor**0.6)
        return len(alike) >= 3 and slower


def _median_polish(table: Floats) -> tuple[Floats, float]:
    """Each row's level once the columns' levels are taken out, and the scatter that is left."""
    own = np.zeros(len(table))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # rows and columns may be empty
        for _ in range(3):
            block = np.nanmedian(table - own[:, None], axis=0)
            own = np.nanmedian(table - block, axis=1)
    return own, 1.25 * typical(np.abs(table - block - own[:, None]).ravel(), 0.75) / 1.15
