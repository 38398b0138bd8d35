"""One model's slow requests, the cause of each, and the causes that amount to a finding."""

from collections.abc import Iterator

import numpy as np

from tailgate.diagnosis import significance
from tailgate.diagnosis.arrays import Flags, Rows, known, typical
from tailgate.diagnosis.causes import workload
from tailgate.diagnosis.causes.case import Case
from tailgate.diagnosis.causes.names import Cause
from tailgate.diagnosis.delays import LONG_SILENCE_MS
from tailgate.diagnosis.findings import by_place, narrowed
from tailgate.diagnosis.results import Where
from tailgate.diagnosis.roots import name_causes
from tailgate.diagnosis.scene import Scene

_WELL_ABOVE_MEDIAN = 1.5
_WORKLOAD = (Cause.LONG_OUTPUT, Cause.REASONING, Cause.LONG_PROMPT)


class Judgement:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        requests, delays = scene.requests, scene.delays
        self._marks = marks = name_causes(scene)
        self.felt: Flags = np.zeros(requests.count, bool)
        self.felt[delays.rows] = significance.felt(scene, marks)
        self.cause = np.zeros(requests.count, np.int8)
        self.cause[delays.rows] = marks.cause
        self._top_tenth = requests.total >= typical(requests.total, 0.9)
        self.slow: Flags = self.felt | self._in_the_tail()
        self._signs = self.cause.copy()  # also of those that are delayed but not slow
        self._blame_slow_replicas()
        self._blame_workload()
        self.cause[~self.slow] = Cause.NONE

    def _in_the_tail(self) -> Flags:
        """The top tenth, as far as it stands out: where all are alike, none is slow."""
        requests = self.scene.requests
        total, ttft = typical(requests.total), typical(requests.ttft)
        long = self._top_tenth & (requests.total >= _WELL_ABOVE_MEDIAN * total)
        late = requests.ttft >= max(typical(requests.ttft, 0.9), 2 * ttft)
        return long | (late & (requests.ttft - ttft >= min(0.2 * total, LONG_SILENCE_MS)))

    def _blame_slow_replicas(self) -> None:
        """One that is a little slow doubles no request, yet fills the top tenth."""
        scene = self.scene
        for replica, factor in scene.paces.slow_replicas.items():
            theirs = (scene.requests.replica == replica) & (self.cause == Cause.NONE)
            theirs &= ~(scene.paces.ratio < factor**0.4) & scene.requests.ok
            self._signs[theirs] = Cause.SLOW_REPLICA
            longest = scene.requests.total >= typical(scene.requests.total[theirs], 0.9)
            self.slow |= theirs & (self._top_tenth | longest)
            self.cause[theirs] = Cause.SLOW_REPLICA

    def _blame_workload(self) -> None:
        """For a slow request that its own size sets apart more than any delay does."""
        scene = self.scene
        expected, excess = scene.delays.expected_total, scene.delays.excess
        by_size = expected - typical(expected) > excess
        on_slow_replica = np.isin(scene.requests.replica, list(scene.paces.slow_replicas))
        unmarked = self.cause == Cause.NONE
        rows = np.flatnonzero(self.slow & ~self.felt & (unmarked | (by_size & ~on_slow_replica)))
        self.cause[rows] = workload.causes(scene, rows)
        # Neither large nor clearly delayed: the ordinary scatter.
        prefill = scene.expected.prefill[rows]
        large = expected[rows] >= 1.2 * typical(expected)
        large |= scene.delays.expected_ttft[rows] >= 0.6 * known(scene.requests.ttft[rows], np.inf)
        large |= prefill >= 0.6 * known(scene.requests.start[rows], np.inf)
        self.slow[rows[~large]] = False

    def cases(self, picked: Flags) -> Iterator[tuple[Cause, Case]]:
        """Faults are found and placed among all requests, and told for the picked ones."""
        scene = self.scene
        absorbed = scene.delays.rows[self._marks.by_sign != self._marks.cause]
        for cause, rows in self._faults():
            own = np.setdiff1d(rows, absorbed, assume_unique=True)
            for placed, where in by_place(scene, cause, rows, own if len(own) else rows):
                where = narrowed(scene, cause, self._showing(cause, placed), where)
                theirs = placed[picked[placed]]
                enough = min(len(placed) / 2, significance.enough_of(picked.sum()))
                if len(theirs) >= max(1, enough):
                    yield cause, Case(scene, theirs, where, self.is_inferred(cause))
        for cause in _WORKLOAD if scene.expected.fitted_on else ():
            rows = np.flatnonzero((self.cause == cause) & picked)
            if len(rows) >= max(2, 0.1 * (self.slow & picked).sum()):
                yield cause, Case(scene, rows, narrowed(scene, cause, rows, Where()))

    def _showing(self, cause: Cause, rows: Rows) -> Rows:
        """A slow replica's short answers aren't slow requests, but they show when it was slow."""
        if cause != Cause.SLOW_REPLICA:
            return rows
        replica = self.scene.requests.replica
        return np.flatnonzero((self._signs == cause) & np.isin(replica, np.unique(replica[rows])))

    def cause_of(self, row: int) -> int:
        """Also for one that is clearly delayed without being in the tail."""
        return int(self.cause[row] or (self._signs[row] if self.scene.delays.delayed[row] else 0))

    def is_inferred(self, cause: Cause) -> bool:
        return cause in self._marks.inferred

    def _faults(self) -> list[tuple[Cause, Rows]]:
        scene, faults = self.scene, []
        counts = np.bincount(self.cause[self.felt], minlength=len(Cause))
        for cause in Cause:
            rows = np.flatnonzero(self.cause == cause)
            if cause.stage == "workload" or not len(rows):
                continue
            felt = np.flatnonzero(self.felt & (self.cause == cause))
            proven = cause == Cause.SLOW_REPLICA and scene.paces.slow_replicas
            if proven or significance.is_widespread(scene, cause, felt):
                faults.append((cause, rows))
            elif len(found := significance.incident(scene, felt)):
                faults.append((cause, found))
        # The excess is shown even where it is split over several signs.
        if not faults and counts.sum() >= 1.8 * significance.enough_of(scene.requests.count):
            cause = Cause(int(counts.argmax()))
            if counts[cause] < 0.4 * counts.sum():
                cause = Cause.UNEXPLAINED
                self.cause[self.felt] = cause
            faults.append((cause, np.flatnonzero(self.cause == cause)))
        return faults
