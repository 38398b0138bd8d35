"""Whether the requests of a cause are many and late enough to be a fault."""

import numpy as np

from tailgate.diagnosis.arrays import Flags, Rows, mostly, typical
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import LONG_SILENCE_MS
from tailgate.diagnosis.places import stretch
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.timeline import best_run, episodes

_FEWEST = 5
_LEAST_SHARE = 0.025
_IN_AN_INCIDENT = 30

# Every batching engine does these to some degree, so only a doubled time counts.
_ALWAYS_SOME = (Cause.PREFILL_INTERFERENCE, Cause.LOCKSTEP, Cause.FLEET_OVERLOAD)
# These are what a noisy host looks like too, so a late start counts only if it is long.
_LIKE_NOISE = (Cause.UNEXPLAINED, Cause.STALL, Cause.GATEWAY_OVERLOAD, Cause.SLOW_REPLICA)


def felt(scene: Scene, marks: Marks) -> Flags:
    """For each delayed request: whether its user would have felt it."""
    delays, rows = scene.delays, scene.delays.rows
    silent = delays.silent[rows] & ~marks.are(*_ALWAYS_SOME)
    late = delays.late[rows] & ~marks.are(*_ALWAYS_SOME, *_LIKE_NOISE)
    found = delays.doubled[rows] | silent | late
    for cause in (Cause.FLEET_OVERLOAD, Cause.PROVIDER_SLOW, Cause.REPLICA_OVERLOAD):
        if _is_a_slow_spell(scene, rows[marks.are(cause)]):
            found |= marks.are(cause)
    return found & ~marks.are(Cause.LONG_PROMPT)


def _is_a_slow_spell(scene: Scene, rows: Rows) -> bool:
    """For a while, a great many take nearly twice their time."""
    ratios = scene.requests.total[rows] / scene.delays.expected_total[rows]
    if len(rows) < 4 * enough_of(scene.requests.count) or typical(ratios) < 1.75:
        return False
    return stretch(scene.requests.chosen(rows)) is not None


def enough_of(requests: float) -> float:
    return max(_FEWEST, _LEAST_SHARE * requests)


def is_widespread(scene: Scene, cause: Cause, rows: Rows) -> bool:
    """Batch-mates go together, so one short hiccup that catches a few is not enough."""
    requests = scene.requests
    enough = enough_of(requests.count)
    if len(rows) < enough:
        return False
    if cause == Cause.LOCKSTEP:  # its sign is just that: all replicas at the same instants
        return True
    apart = episodes(np.zeros(len(rows), np.intp), requests.began[rows], requests.ended[rows])
    return apart.max() >= 2 or len(rows) >= 1.6 * enough or _is_grave(scene, rows)


def incident(scene: Scene, rows: Rows) -> Rows:
    """In a long period, a bad hour or one small app is a tiny share. Those rows, if there are."""
    requests, best = scene.requests, rows[:0]
    if len(rows) < _IN_AN_INCIDENT:
        return best
    is_hit = requests.chosen(rows)
    scopes = [np.arange(requests.count)]
    for key in ("replica", "app", "template"):
        codes = requests.groups(key)[0]
        scopes.append(np.flatnonzero(codes == np.bincount(codes[rows]).argmax()))
    for scope in scopes:
        run = scope[best_run(is_hit[scope].astype(float) - 0.2)]
        found = run[is_hit[run]]
        if len(found) >= max(_IN_AN_INCIDENT, len(best)):
            span = requests.began[found[-1]] - requests.began[found[0]]
            lasted = span >= 10 * typical(requests.total[found])
            best = found if lasted or _is_grave(scene, found, 10) else best
    return best


def _is_grave(scene: Scene, rows: Rows, seconds: float = 1) -> bool:
    failed = mostly(scene.requests.failed[rows])
    return failed or typical(scene.delays.excess[rows]) >= seconds * LONG_SILENCE_MS
