"""One cause for each delayed request: the root, and not the queueing that follows from it."""

import numpy as np

from tailgate.diagnosis.arrays import Flags, Floats, Rows
from tailgate.diagnosis.causes import (
    decode,
    failures,
    gateway,
    interference,
    memory,
    overload,
    prefill,
    queueing,
)
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.timeline import Coverage, episodes

_CROWDED = (Cause.REPLICA_OVERLOAD, Cause.SLOT_LIMIT, Cause.FLEET_OVERLOAD, Cause.GATEWAY_QUEUE)
_QUEUEING = (Cause.KV_PRESSURE, *_CROWDED)
_SIGNLESS = (Cause.UNEXPLAINED, Cause.PROVIDER_SLOW)
_STRIKE_SINGLE_REQUESTS = (Cause.STALL, Cause.CACHE_MISS, Cause.PREFILL_INTERFERENCE)
# Each takes over these causes' requests in an episode, if it has this part of the time lost there.
_BEATS: tuple[tuple[Cause, tuple[Cause, ...], float], ...] = (
    (Cause.GATEWAY_OVERLOAD, (Cause.STALL, Cause.BUFFERING, *_CROWDED, *_SIGNLESS), 0.2),
    (Cause.COLD_START, (Cause.CACHE_MISS, Cause.SLOW_REPLICA, *_QUEUEING, *_SIGNLESS), 0.2),
    (Cause.LOCKSTEP, (Cause.PREFILL_INTERFERENCE, Cause.STALL, *_CROWDED, *_SIGNLESS), 0.2),
    (Cause.SLOW_REPLICA, (*_QUEUEING, *_SIGNLESS), 0.05),
    (Cause.CACHE_MISS, (Cause.PREFILL_INTERFERENCE, *_CROWDED, *_SIGNLESS), 0.25),
    (Cause.PREEMPTION, (*_QUEUEING, Cause.STALL, *_SIGNLESS), 0.08),
    (Cause.PREFILL_INTERFERENCE, (Cause.STALL,), 0.6),
    (Cause.STALL, (*_QUEUEING, *_SIGNLESS), 0.2),
    (Cause.PREFILL_INTERFERENCE, (*_CROWDED, *_SIGNLESS), 0.35),
    (Cause.KV_PRESSURE, (*_CROWDED, *_SIGNLESS), 0.3),
    (Cause.REPLICA_OVERLOAD, (*_CROWDED[1:], *_SIGNLESS), 0.3),
    (Cause.SLOT_LIMIT, (*_CROWDED[2:], *_SIGNLESS), 0.3),
)


def name_causes(scene: Scene) -> Marks:
    marks = Marks(len(scene.delays.rows))
    if not len(marks.cause):
        return marks
    for mark in (
        gateway.mark_overload,
        failures.mark,
        gateway.mark_client_side,
        prefill.mark_cold_starts,
        prefill.mark_cache_misses,
        decode.mark_slow_replicas,
        interference.mark,
        memory.mark_preemptions,
        prefill.mark_presumed_misses,
        decode.mark_stalls,
        memory.mark_pressure,
        overload.mark,
        queueing.mark_admission,
    ):
        mark(scene, marks)
    marks.by_sign = marks.cause.copy()
    _let_roots_win(scene, marks)
    return marks


def _let_roots_win(scene: Scene, marks: Marks) -> None:
    delays, requests, rows = scene.delays, scene.requests, scene.delays.rows
    lost = np.maximum(delays.excess[rows], delays.size)
    began, ended = requests.began[rows], requests.ended[rows]
    # On one replica first. Then over the fleet, as its trouble pushes work to the others.
    for group, least in ((requests.replica, 0.0), (np.zeros(requests.count, np.intp), 0.25)):
        for root, symptoms, part in _BEATS:
            is_root, follows = marks.are(root), marks.are(*symptoms)
            if not (is_root.any() and follows.any()):
                continue
            # A root that never stops can't be seen to go with anything. Only some reach that far.
            reaches = group is requests.replica or root not in _STRIKE_SINGLE_REQUESTS
            if _go_together(scene, group, is_root, follows, if_constant=reaches):
                both = is_root | follows
                episode = episodes(group[rows[both]], began[both], ended[both])
                wins = _has_part(episode, lost[both], is_root[both], max(part, least))
                marks.cause[np.flatnonzero(both)[wins]] = root


def _go_together(
    scene: Scene, group: Rows, is_root: Flags, follows: Flags, if_constant: bool
) -> bool:
    """Two faults that are both frequent overlap by chance, and are still two."""
    requests, rows = scene.requests, scene.delays.rows
    roots = rows[is_root]
    active = Coverage(group[roots], requests.began[roots], requests.ended[roots])

    def odds_of_meeting(others: Rows) -> float:
        met = int((active.at(group[others], requests.sent[others]) > 0).sum())
        return (met + 0.5) / (len(others) - met + 0.5)

    by_chance = odds_of_meeting(scene.on_time)
    return if_constant if by_chance > 20 else odds_of_meeting(rows[follows]) >= 2 * by_chance


def _has_part(episode: Rows, lost: Floats, is_root: Flags, part: float) -> Flags:
    own = np.bincount(episode, lost * is_root)
    return np.asarray(((own > 0) & (own >= part * np.bincount(episode, lost)))[episode])
