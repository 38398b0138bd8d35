"""Replicas that are slow, and streams that stop."""

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Flags, known, typical
from tailgate.diagnosis.causes import interference
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.paces import SLOWER_FROM
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.timeline import Coverage, episodes
from tailgate.diagnosis.words import counted, duration, times


def mark_slow_replicas(scene: Scene, marks: Marks) -> None:
    delays = scene.delays
    for replica, factor in scene.paces.slow_replicas.items():
        # A replica that is a little slow doesn't account for a request that is very slow.
        ratio = scene.requests.total[delays.rows] / delays.expected_total[delays.rows]
        accounts = (factor >= 1.6) | (ratio <= 1.5 * factor)
        theirs = delays.shows(Symptom.PACE, Symptom.WHOLE) & (scene.replica == replica)
        marks.mark(theirs & accounts, Cause.SLOW_REPLICA)


def mark_stalls(scene: Scene, marks: Marks) -> None:
    delays, requests, crowding = scene.delays, scene.requests, scene.crowding
    timed_out = requests.flags(pl.col("outcome") == "idle_timeout")[delays.rows]
    stalled = marks.open & delays.shows(Symptom.GAP)
    if stalled.any():
        # Many ordinary prompts at once make a long step too. That is load.
        crowded = interference.explains(
            scene, crowding.any_prefill, requests.replica, crowding.prefill_ms
        )
        stalled &= ~crowded | (delays.gap_ms[:, 0] > 30 * typical(crowding.prefill_ms, 0.5, 0))
    marks.mark(stalled | timed_out, Cause.STALL)

    late = marks.open & delays.shows(Symptom.LATE)
    silent = _waited_on_a_silent_replica(scene, late) if late.any() else late
    marks.mark(silent, Cause.STALL)
    if (still := stalled | silent).any():
        frozen = Coverage(scene.replica[still], delays.since[still], delays.until[still])
        during = scene.replica, delays.since, delays.until
        paused, running = frozen.mean(*during), crowding.running.mean(*during)
        met = (frozen.during(*during) >= 0.5 * delays.size) & (paused >= 0.3 * running)
        marks.mark(met & delays.shows(Symptom.LATE, Symptom.WHOLE), Cause.STALL)


def _waited_on_a_silent_replica(scene: Scene, late: Flags) -> Flags:
    """Nothing ran, and requests that had come at different times were then served together."""
    delays, requests, rows = scene.delays, scene.requests, scene.delays.rows
    streamed = ~np.isnan(requests.start)
    alive = Coverage(
        requests.replica, np.where(streamed, scene.crowding.admitted, np.inf), requests.ended
    )
    idle = late & streamed[rows]
    idle &= alive.mean(scene.replica, delays.since, delays.until) < 0.2
    idle &= (scene.of_delayed("engine_running") <= 0) | (scene.crowding.unrecorded[rows] < 1)
    since, until = delays.since[idle], delays.until[idle]
    waits = pl.DataFrame(
        {"episode": episodes(scene.replica[idle], since, until), "since": since, "until": until}
    )
    came, served = (pl.col(name).max() - pl.col(name).min() for name in ("since", "until"))
    together = waits.select(((served < 0.3 * came) & (pl.len() >= 2)).over("episode"))
    never_served = requests.flags(pl.col("outcome") == "first_token_timeout")[rows]
    if idle.any():
        idle[idle] = together.to_series().to_numpy() | never_served[idle]
    # Among many that wait alone, a few end together by chance.
    return idle if idle.sum() >= 0.3 * late.sum() else np.zeros(len(rows), bool)


def slow_replica(case: Case) -> Account:
    scene, requests, paces = case.scene, case.scene.requests, case.scene.paces
    peers = paces.rows[~np.isin(requests.replica[paces.rows], requests.replica[case.rows])]
    others = peers if len(peers) else np.intersect1d(paces.rows, scene.on_time)
    pace = paces.ratio * scene.expected.pace
    theirs, usual = case.median(pace), typical(pace[others])
    factor = typical(paces.at_equal_load(case.rows)) / typical(paces.at_equal_load(others))
    if not factor >= SLOWER_FROM - 0.05:
        return Account(f"{case.replica or 'a replica'} was slow", [case.took()], _fix(case))
    beside = "on the other replicas" if len(peers) else "at other times"
    return Account(
        f"{case.replica or 'some replicas'} took {times(factor)} as long for each token",
        [
            f"A token took {duration(theirs)}, against {duration(usual)} {beside}: "
            f"{times(factor)} as long at equal load.",
            case.took(),
            case.compared("GPU use was", "gpu_usage", ".0%"),
        ],
        _fix(case),
    )


def _fix(case: Case) -> str:
    labels = [f"{name}={value}" for name, value in (case.where.labels or {}).items()]
    target = case.where.replica or next(iter(labels), "NAME")
    suspects = (
        "Its GPU is mostly idle, so look at the host: the pod's CPU limit, and its neighbours."
        if case.median("gpu_usage") <= 0.4
        else "Then check its GPU (clocks, temperature, a shared or weaker card), its CPU limit, "
        "and that its engine flags match the others'."
    )
    return f"Take it out with routing.exclude: [{target}], or move the pod. {suspects}"


def stall(case: Case) -> Account:
    delays, requests = case.scene.delays, case.scene.requests
    paused = case.delayed[delays.shows(Symptom.GAP)[case.delayed]]
    spells = episodes(case.scene.replica[paused], delays.since[paused], delays.until[paused])
    longest = known(requests.number("max_gap_ms"))[delays.rows[paused]]
    failed = int(requests.failed[case.rows].sum())
    return Account(
        f"streams stood still{case.on_replica}",
        [
            case.took(),
            f"Tokens stopped for {duration(typical(longest))}, in "
            f"{counted(spells.max() + 1, 'spell')}, where a gap is usually "
            f"{duration(typical(case.scene.expected.pace))}."
            if len(paused)
            else "The replica gave no token to anyone meanwhile.",
            f"{failed:,} timed out." if failed else None,
            "No long prompt was being computed then"
            + (", and nothing was preempted." if requests.has("replica_preemptions") else "."),
        ],
        "Read the engine's log and the node's events at those times: CPU throttling, a GPU error "
        "(Xid), a grammar being compiled, or a pause for garbage collection. Lower timeouts.idle "
        "and timeouts.frozen to end such streams and eject the replica sooner.",
    )
