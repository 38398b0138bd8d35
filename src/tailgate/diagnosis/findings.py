"""A cause and its requests as a Finding."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tailgate.diagnosis.arrays import Floats, Rows, typical
from tailgate.diagnosis.causes import (
    decode,
    failures,
    gateway,
    interference,
    memory,
    overload,
    prefill,
    queueing,
    workload,
)
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.places import named_group, shared_labels, standing_out, stretch
from tailgate.diagnosis.results import Finding, Where
from tailgate.diagnosis.scene import Scene

_ACCOUNTS: dict[Cause, Callable[[Case], Account]] = {
    Cause.LONG_OUTPUT: workload.long_output,
    Cause.REASONING: workload.reasoning,
    Cause.LONG_PROMPT: workload.long_prompt,
    Cause.GATEWAY_QUEUE: queueing.gateway_queue,
    Cause.GATEWAY_OVERLOAD: gateway.overload,
    Cause.RETRY: failures.retry,
    Cause.RATE_LIMITED: failures.rate_limited,
    Cause.SLOW_CLIENT: gateway.slow_client,
    Cause.BUFFERING: gateway.buffering,
    Cause.REPLICA_OVERLOAD: overload.replica_overload,
    Cause.FLEET_OVERLOAD: overload.fleet_overload,
    Cause.PROVIDER_SLOW: overload.provider_slow,
    Cause.KV_PRESSURE: memory.kv_pressure,
    Cause.SLOT_LIMIT: queueing.slot_limit,
    Cause.CACHE_MISS: prefill.cache_miss,
    Cause.COLD_START: prefill.cold_start,
    Cause.PREEMPTION: memory.preemption,
    Cause.PREFILL_INTERFERENCE: interference.prefill_interference,
    Cause.LOCKSTEP: interference.lockstep,
    Cause.SLOW_REPLICA: decode.slow_replica,
    Cause.STALL: decode.stall,
    Cause.UNEXPLAINED: overload.unexplained,
}
# Where these requests ended up says nothing about their cause.
_OF_NO_REPLICA = (
    *(Cause.GATEWAY_QUEUE, Cause.GATEWAY_OVERLOAD, Cause.RETRY, Cause.RATE_LIMITED),
    *(Cause.FLEET_OVERLOAD, Cause.LOCKSTEP),
)
# Who happened to be on the replica says nothing about these.
_OF_NO_CALLER = (
    *(Cause.SLOW_REPLICA, Cause.COLD_START, Cause.PREFILL_INTERFERENCE, Cause.LOCKSTEP),
    *(Cause.KV_PRESSURE, Cause.PREEMPTION, Cause.GATEWAY_OVERLOAD, Cause.PROVIDER_SLOW),
)
_OF_ONE_REPLICA = (Cause.SLOW_REPLICA, Cause.COLD_START, Cause.REPLICA_OVERLOAD)
# A request that has met these stays delayed after they are over.
_MET_ON_ARRIVAL = (
    *(Cause.PROVIDER_SLOW, Cause.UNEXPLAINED, Cause.CACHE_MISS),
    *(Cause.RETRY, Cause.RATE_LIMITED),
)
_MOST_APART = 4


def by_place(scene: Scene, cause: Cause, rows: Rows, own: Rows) -> list[tuple[Rows, Where]]:
    """One place, or each of a few replicas with nothing in common. `own` show the sign itself."""
    requests = scene.requests
    names = requests.groups("replica")[1]
    counts = np.bincount(requests.replica[own])
    says_nothing = requests.replicas == 1 and cause in (Cause.SLOW_CLIENT, Cause.CACHE_MISS)
    if cause in _OF_NO_REPLICA or says_nothing:
        replicas = []
    elif cause in _OF_ONE_REPLICA or requests.replicas == 1:
        replicas = [int(n) for n in np.flatnonzero(counts >= max(1, 0.3 * counts.max()))]
    else:
        replicas = standing_out(requests.replica, own)
    replicas = [number for number in replicas if names[number] is not None]
    if len(replicas) == 1:
        labels = shared_labels(requests, replicas) if cause == Cause.SLOW_REPLICA else None
        return [(rows, Where(replica=names[replicas[0]], labels=labels or None))]
    if replicas and (labels := shared_labels(requests, replicas)):
        return [(rows, Where(labels=labels))]
    if cause in _OF_ONE_REPLICA and 1 < len(replicas) <= min(_MOST_APART, requests.replicas - 1):
        return [(rows[requests.replica[rows] == n], Where(replica=names[n])) for n in replicas]
    return [(rows, Where())]


def narrowed(scene: Scene, cause: Cause, rows: Rows, where: Where) -> Where:
    """With the callers and the time that set these requests apart."""
    requests = scene.requests
    if cause not in _OF_NO_CALLER:
        callers = {key: named_group(requests, key, rows) for key in ("app", "template", "user")}
        where = replace(where, **callers)  # type: ignore[arg-type]
    scope = np.ones(requests.count, bool)
    if where.replica or where.labels:
        scope = np.isin(requests.replica, requests.replica[rows])
    is_hit = requests.chosen(rows)
    # A replica that was only there for a while has its trouble in a part of everyone's time.
    for among in (np.flatnonzero(scope), np.arange(requests.count)):
        if run := stretch(is_hit[among]):
            break
    else:
        return where
    inside = among[run][is_hit[among[run]]]
    since, until = _struck(scene, cause)
    start, end = typical(since[inside], 0.02), typical(until[inside], 0.98)
    return replace(where, since=requests.moment(start), until=requests.moment(end))


def _struck(scene: Scene, cause: Cause) -> tuple[Floats, Floats]:
    """For each request, a time during which its cause must have been at work."""
    delays, began = scene.delays, scene.requests.began
    # A long answer reaches far past both ends of what slowed it.
    spare = np.maximum(0, delays.until - delays.since - delays.size) / 2
    since, until = began.copy(), began.copy()
    since[delays.rows], until[delays.rows] = delays.since + spare, delays.until - spare
    if cause in _MET_ON_ARRIVAL:
        at_once = delays.rows[delays.shows(Symptom.LATE, Symptom.CACHE, Symptom.RETRY)]
        until[at_once] = since[at_once]
    return since, until


def finding(case: Case, cause: Cause) -> Finding:
    """Its `share` is for the caller to set."""
    account = _ACCOUNTS[cause](case)
    blame = account.culprits[0] if account.culprits else None
    return Finding(
        cause=cause.public,
        kind="workload" if cause.stage == "workload" else "system",
        stage=cause.stage,
        where=replace(case.where, **account.where),  # type: ignore[arg-type]
        share=1,
        requests=len(case.rows),
        summary=account.summary,
        evidence=" ".join(filter(None, (*account.evidence, blame))),
        fix=account.fix,
        estimated=case.inferred,
        culprits=account.culprits,
    )
