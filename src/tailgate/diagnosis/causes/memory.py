"""KV memory that is full: requests wait for it, or are thrown out of it."""

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Flags, Floats, known, mostly, typical
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.timeline import Coverage
from tailgate.diagnosis.words import counted, duration

_FULL = 0.88
_MORE_MEMORY = "raise --gpu-memory-utilization, use --kv-cache-dtype fp8, or add replicas"


def mark_preemptions(scene: Scene, marks: Marks) -> None:
    delays, preemptions = scene.delays, scene.of_delayed("replica_preemptions")
    gaps = marks.open & delays.shows(Symptom.GAP)
    if scene.requests.has("replica_preemptions") or (preemptions > 0).any():
        # The counter is read once a second, so a short request can miss its own eviction.
        full = np.isnan(preemptions) | (scene.of_delayed("kv_usage_max") >= _FULL)
        evicted = preemptions > 0
        marks.mark(gaps & (evicted | (full & mostly(evicted[gaps], 0.3))), Cause.PREEMPTION)
        marks.mark(delays.shows(Symptom.WHOLE) & evicted, Cause.PREEMPTION)
    elif gaps.sum() >= 3 and _happen_only_when_fullest(scene, gaps):
        marks.mark(gaps, Cause.PREEMPTION, inferred=True)


def _happen_only_when_fullest(scene: Scene, gaps: Flags) -> bool:
    """And to single requests, while their batch-mates go on."""
    delays, crowding, replica = scene.delays, scene.crowding, scene.replica[gaps]
    since, until = delays.since[gaps], delays.until[gaps]
    paused = Coverage(replica, since, until).mean(replica, since, until)
    alone = paused < 0.6 * crowding.running.mean(replica, since, until)
    held, usual = crowding.held_tokens.at(replica, since), _held_usually(scene)
    fullest = (held >= 1.05 * typical(usual)) & (held >= typical(usual, 0.6))
    # A full memory also keeps new requests out, so late starts go with these gaps.
    late = delays.shows(Symptom.LATE).sum()
    return mostly(alone & fullest, 0.75) and bool(late >= 0.3 * gaps.sum())


def _held_usually(scene: Scene) -> Floats:
    rows = scene.on_time
    middle = (scene.crowding.first_token[rows] + scene.requests.ended[rows]) / 2
    return scene.crowding.held_tokens.at(scene.requests.replica[rows], middle)


def mark_pressure(scene: Scene, marks: Marks) -> None:
    delays, requests = scene.delays, scene.requests
    waited = marks.open & delays.shows(Symptom.LATE, Symptom.WHOLE, Symptom.WAIT)
    waited &= ~(delays.shows(Symptom.LATE) & (scene.of_delayed("queue_ms") < 0.3 * delays.size))
    if not waited.any():
        return
    if requests.has("kv_usage_max") or requests.has("kv_usage"):
        usage = np.fmax(scene.of_delayed("kv_usage_max"), scene.of_delayed("kv_usage"))
        # Memory is also full when the prompt at the head of the queue doesn't fit in the rest.
        capacity = pl.col("replica_labels").str.extract(r'"kv_capacity": ?"(\d+)"')
        largest = typical(requests.input[delays.rows[waited]], 0.95)
        room = np.clip(known(largest / requests.numbers(capacity)[delays.rows]), 1 - _FULL, 0.5)
        marks.mark(waited & (usage >= 1 - room), Cause.KV_PRESSURE)
    elif scene.requests.has("replica") and _wait_behind_large_ones(scene, waited):
        marks.mark(waited & ~delays.shows(Symptom.WAIT), Cause.KV_PRESSURE, inferred=True)


def _wait_behind_large_ones(scene: Scene, waited: Flags) -> bool:
    delays, crowding = scene.delays, scene.crowding
    during = scene.replica[waited], delays.since[waited], delays.until[waited]
    held, running = crowding.held_tokens.mean(*during), crowding.running.mean(*during)
    usual = typical(scene.requests.input + known(scene.requests.output) / 2)
    large = (held >= 2 * usual * running) & (held >= 2 * typical(_held_usually(scene)))
    return waited.sum() >= 5 and mostly(large & (running >= 1), 0.7)


def _holders(case: Case) -> tuple[dict[str, str], tuple[str, int] | None]:
    """The requests that held the most memory while these waited."""
    scene, requests = case.scene, case.scene.requests
    delays = scene.delays
    waiting = Coverage(
        scene.replica[case.delayed], delays.since[case.delayed], delays.until[case.delayed]
    )
    overlap = waiting.during(requests.replica, scene.crowding.admitted, requests.ended)
    tokens = requests.input + known(requests.output)
    weight = overlap * tokens
    if not weight.any():
        return {}, None
    where, share = {}, 0.0
    for key in ("user", "template", "app"):
        codes, names = requests.groups(key)
        shares = np.bincount(codes, weight, len(names)) / weight.sum()
        top = int(shares.argmax())
        if (name := names[top]) and name != "none" and shares[top] >= 0.5:
            where[key], share = name, float(shares[top])
    order = np.argsort(-weight)
    half = order[: 1 + np.searchsorted(np.cumsum(weight[order]), weight.sum() / 2)]
    of_app = f" App {where['app']} held {share:.0%} of it." if "app" in where else ""
    blame = (
        f"Half of the memory in use was held by {counted(len(half), 'request')} of about "
        f"{typical(tokens[half]):,.0f} tokens, against {typical(tokens):,.0f} for a median one."
    )
    return where, (blame + of_app, len(half))


def _unmeasured(case: Case) -> str | None:
    return "KV use is inferred from the token counts." if case.inferred else None


def kv_pressure(case: Case) -> Account:
    where, holders = _holders(case)
    of_app = f" of app {where['app']}" if "app" in where else ""
    return Account(
        f"requests waited for KV memory{case.on_replica}",
        [
            f"{case.many} waited {duration(case.part(Symptom.LATE, Symptom.WHOLE))} to begin.",
            case.compared("KV use peaked at", "kv_usage_max", ".0%"),
            _unmeasured(case),
        ],
        f"Shorten the largest requests{of_app} (keep the last turns only) or give them a pool of "
        f"their own. Otherwise {_MORE_MEMORY}.",
        where,
        holders,
    )


def preemption(case: Case) -> Account:
    where, holders = _holders(case)
    running = case.usual("engine_running")
    cap = "" if np.isnan(running) else f" (about {max(1, round(running))} ran without trouble)"
    return Account(
        f"the engine ran out of KV memory and paused running requests{case.on_replica}",
        [
            case.took(),
            f"Those that were paused stood still for {duration(case.part(Symptom.GAP))}."
            if case.part(Symptom.GAP)
            else None,
            case.compared("Preemptions on the replica meanwhile:", "replica_preemptions", ".0f"),
            case.compared("KV use peaked at", "kv_usage_max", ".0%"),
            _unmeasured(case),
        ],
        f"Let fewer in with {case.slots_flag} or routing.max_concurrency{cap}, and set a "
        f"realistic max_tokens. For more memory, {_MORE_MEMORY}.",
        where,
        holders,
    )
