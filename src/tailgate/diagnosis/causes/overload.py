"""What is left once the direct signs are taken: too much work, a slow upstream, or no sign."""

import numpy as np

from tailgate.diagnosis.arrays import Flags, mostly, typical
from tailgate.diagnosis.causes import queueing
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.causes.suspects import Suspects
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.places import standing_out
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.significance import incident
from tailgate.diagnosis.words import duration, times

_MORE_WORK = 1.5


def mark(scene: Scene, marks: Marks) -> None:
    # In a long period, the scattered delays of all the other hours would outvote a bad one.
    rows = scene.delays.rows
    bad_spell = scene.requests.chosen(incident(scene, rows[marks.open]))[rows]
    if 0 < bad_spell.sum() < 0.5 * marks.open.sum():
        _mark_among(scene, marks, bad_spell)
    _mark_among(scene, marks, marks.open)


def _mark_among(scene: Scene, marks: Marks, among: Flags) -> None:
    waited = queueing.waited_here(scene)
    for number in standing_out(scene.requests.replica, scene.delays.rows[among]):
        theirs = among & (scene.replica == number)
        # Requests pinned to a full replica wait in our queue, while the others have room.
        waits = mostly(waited[theirs])
        if waits and Suspects(scene, np.flatnonzero(theirs)).imbalance < _MORE_WORK:
            theirs &= ~waited
        _mark_as(scene, marks, theirs, on_one=True)
    _mark_as(scene, marks, among & marks.open & ~waited, on_one=False)


def _mark_as(scene: Scene, marks: Marks, which: Flags, on_one: bool) -> None:
    if which.any():
        suspects = Suspects(scene, np.flatnonzero(which))
        cause = _judge_one(suspects) if on_one else _judge_fleet(suspects)
        unproven = cause != Cause.UNEXPLAINED and suspects.queued is None
        marks.mark(which, cause, inferred=unproven and not suspects.slower_pace)


def _judge_one(suspects: Suspects) -> Cause:
    if suspects.imbalance >= _MORE_WORK and typical(suspects.here) + suspects.unrecorded >= 1:
        return Cause.REPLICA_OVERLOAD
    if suspects.slower_pace and not (suspects.pace_follows_load and suspects.imbalance > 1.2):
        return Cause.SLOW_REPLICA
    if suspects.surge >= _MORE_WORK:
        return Cause.FLEET_OVERLOAD
    slots = suspects.queued is None and queueing.slots_seen(suspects.scene, suspects.late)
    if suspects.queued or slots or suspects.pace_follows_load:
        return Cause.REPLICA_OVERLOAD
    return Cause.UNEXPLAINED


def _judge_fleet(suspects: Suspects) -> Cause:
    scene, queued, surge = suspects.scene, suspects.queued, suspects.surge >= _MORE_WORK
    mostly_late = len(suspects.late) >= 0.5 * len(suspects.delayed)
    if queued and (queueing.engine_slots(scene) or queueing.slots_seen(scene, suspects.late)):
        return Cause.SLOT_LIMIT
    if queued is None and mostly_late and not surge and queueing.slots_seen(scene, suspects.late):
        return Cause.SLOT_LIMIT
    if surge and scene.requests.replicas > 1 and suspects.imbalance >= 2 * _MORE_WORK:
        return Cause.REPLICA_OVERLOAD
    if surge or (suspects.pace_follows_load and suspects.surge >= 1.1):
        return Cause.FLEET_OVERLOAD
    if scene.is_provider:
        return Cause.PROVIDER_SLOW
    if suspects.slower_pace and not suspects.pace_follows_load:
        alone = scene.requests.has("replica") and scene.requests.replicas == 1
        return Cause.SLOW_REPLICA if alone else Cause.UNEXPLAINED
    busier = suspects.surge >= 1.1 or scene.requests.has("engine_waiting")
    overloaded = (queued and busier) or suspects.pace_follows_load
    return Cause.FLEET_OVERLOAD if overloaded else Cause.UNEXPLAINED


def _stages(case: Case) -> list[str | None]:
    return [
        case.took(),
        case.compared("The first token came after", case.scene.requests.ttft),
        case.compared("The engine's queue took", "queue_ms"),
        case.compared("A token took", "tpot_ms"),
    ]


def replica_overload(case: Case) -> Account:
    scene, suspects = case.scene, Suspects(case.scene, case.delayed)
    here, elsewhere = typical(suspects.here) + 1, typical(suspects.elsewhere)
    weight = case.median(scene.expected.engine) / typical(scene.expected.engine)
    fix = (
        "Set routing.policy: prefix or least_load, and observe: false, so that requests avoid a "
        "busy replica. Check for clients that pin it with x-tailgate-replica or one session ID."
    )
    if suspects.unrecorded >= max(1, here - elsewhere):
        why = f"It had {suspects.unrecorded:.0f} more requests that bypassed this gateway."
        fix = "Find who calls that pod directly, and send them through tailgate or shut them out "
        fix += "with a NetworkPolicy. routing.policy: least_load steers round them meanwhile."
    elif suspects.imbalance >= 1.2:
        what = f"requests {times(weight)} as heavy" if weight >= _MORE_WORK else "more requests"
        why = f"It got {what}: work for {here:.1f} at once, against {elsewhere:.1f} on each other."
    else:
        why = f"It got no more work than the others ({here:.1f} at once), so it has less room."
        fix = f"Compare its {case.slots_flag} and KV memory with the others'. {fix}"
    return Account(
        f"{case.replica or 'one replica at a time'} was overloaded while the others had room",
        [why, *_stages(case)],
        fix,
    )


def fleet_overload(case: Case) -> Account:
    surge = Suspects(case.scene, case.delayed).surge
    return Account(
        "the whole fleet had more work than it could keep up with",
        [
            f"{times(surge).capitalize()} the usual work was arriving." if surge >= 1.1 else None,
            case.compared("Other requests on the replica:", "inflight", ".0f"),
            *_stages(case),
        ],
        case.capacity_fix(),
    )


def provider_slow(case: Case) -> Account:
    surge = Suspects(case.scene, case.delayed).surge
    return Account(
        "the provider was slow, with no change on our side",
        [*_stages(case), f"The load we sent was {times(surge)} the usual."],
        "Check the provider's status page, and send it the upstream_request_id of a slow request. "
        "Add a fallback pool with a tight timeouts.first_token, or buy reserved capacity.",
    )


def unexplained(case: Case) -> Account:
    scene, requests = case.scene, case.scene.requests
    late, paced = case.part(Symptom.LATE), case.part(Symptom.PACE, Symptom.GAP)
    if not (requests.has("ttft_ms") and requests.has("replica")):
        where = None
        fix = (
            "Measure the time to the first token and the replica of each request: stream the "
            "calls, and put tailgate in front of the engines."
        )
    elif mostly(scene.delays.shows(Symptom.LATE)[case.delayed]):
        where = f"About {duration(late)} was lost before the first token."
        if Suspects(scene, case.delayed).queued:
            fix = (
                "They stood in the engine's queue, though no more work arrived. Let tailgate read "
                "the engines' /metrics, which tell full memory from full slots."
            )
        elif requests.has("queue_ms"):
            fix = (
                "The engine's queue doesn't account for it, so look between tailgate and the "
                "scheduler: the network, a sidecar, and the API server's CPU (tokenising, images)."
            )
        else:
            fix = (
                "Measure the engine's queue: run `tailgate check` for the flags, or import "
                "vLLM's spans. Then look at the network and any sidecar."
            )
    else:
        where = f"About {duration(paced)} was lost after the first token." if paced else None
        fix = (
            "Look for what changed on all replicas at once: a new engine version or flag, an "
            "adapter, structured output, or a limit on the nodes' power or CPU."
        )
    return Account(
        f"requests{case.of_app}{case.on_replica} were slower than their tokens explain, and no "
        "measured sign says why",
        [*_stages(case), where],
        fix,
    )
