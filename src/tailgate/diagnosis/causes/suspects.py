"""What a set of delayed requests says about load.

Slowness itself fills a replica, so its being full proves nothing. These tests ask whether more work
arrived.
"""

import numpy as np

from tailgate.diagnosis.arrays import Floats, Rows, evenly, known, mostly, typical
from tailgate.diagnosis.causes import queueing
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.scene import Scene

_MOST_JUDGED = 20_000


class Suspects:
    """A set of delayed requests, by their positions in `Delays.rows`."""

    def __init__(self, scene: Scene, delayed: Rows) -> None:
        self.scene, self.delayed = scene, evenly(delayed, _MOST_JUDGED)
        self.rows = scene.delays.rows[self.delayed]
        self.size = scene.delays.size[self.delayed]
        self.here, self.elsewhere = self._offered(self.rows)

    def _offered(self, rows: Rows) -> tuple[Floats, Floats]:
        """Around its arrival: the others on its replica, and on each other replica on average."""
        scene, requests = self.scene, self.scene.requests
        # A backlog outlasts the burst that made it, so look back as far as the delays are long.
        reach = max(typical(self.size, 0.5, 0), typical(scene.expected.engine))
        began, own = requests.began[rows], np.minimum(scene.expected.engine[rows], reach / 2)
        span = began - 1.5 * reach, began + reach / 2
        span = np.maximum(span[0], 0), np.minimum(span[1], requests.began[-1])
        here = scene.crowding.offered.mean(requests.replica[rows], *span)
        everywhere = scene.crowding.offered_to_all.mean(np.zeros(len(rows), np.intp), *span)
        elsewhere = (everywhere - here) / max(1, requests.replicas - 1)
        return np.maximum(0, here - own / np.maximum(span[1] - span[0], 1)), elsewhere

    @property
    def unrecorded(self) -> float:
        crowding = self.scene.crowding
        usual = typical(crowding.unrecorded[self.scene.on_time], 0.5, 0)
        return max(0, typical(crowding.unrecorded[self.rows]) - usual)

    @property
    def surge(self) -> float:
        """How many times the usual work arrived at the fleet."""
        others = self.scene.requests.replicas - 1
        here, elsewhere = self._offered(self.scene.on_time)
        usual = typical(here + others * elsewhere, 0.5, 0)
        now = typical(self.here + others * self.elsewhere) + (others + 1) * self.unrecorded
        return (now + 0.5) / (usual + 0.5)

    @property
    def imbalance(self) -> float:
        return (typical(self.here) + self.unrecorded + 0.5) / (typical(self.elsewhere) + 0.5)

    @property
    def slower_pace(self) -> bool:
        """Every token took longer, as opposed to a wait that is the same for any length."""
        scene, rows = self.scene, self.rows
        whole = scene.delays.shows(Symptom.WHOLE)[self.delayed]
        if (~whole).sum() >= min(8, 0.5 * len(rows)):
            return typical(scene.paces.ratio[rows[~whole]]) >= 1.5
        lost = np.log1p(self.size[whole])
        tokens = np.log1p(known(scene.requests.output[rows[whole]]))
        return bool(np.std(lost - tokens) < np.std(lost))

    @property
    def pace_follows_load(self) -> bool:
        paces = self.scene.paces
        ratio, by_load = typical(paces.ratio[self.rows]), typical(paces.by_load(self.rows))
        return bool(ratio >= 1.3 and by_load >= ratio**0.65)

    @property
    def late(self) -> Rows:
        return self.delayed[self.scene.delays.shows(Symptom.LATE, Symptom.WHOLE)[self.delayed]]

    @property
    def queued(self) -> bool | None:
        """By the engine's own word. None if it gives none."""
        scene, late = self.scene, self.late
        if len(late) < 0.3 * len(self.delayed):
            return False
        if scene.requests.has("queue_ms"):
            return mostly(scene.of_delayed("queue_ms")[late] >= 0.4 * scene.delays.size[late])
        if not (scene.requests.has("engine_waiting") or scene.requests.has("engine_waiting_max")):
            return None
        return queueing.gauges_show_waiting(scene, late)
