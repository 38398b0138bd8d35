"""Prompts that were computed again, and replicas that had only just started."""

from collections.abc import Iterator

import numpy as np

from tailgate.diagnosis.arrays import Flags, Rows, mostly, typical
from tailgate.diagnosis.causes import interference
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.words import counted, describe_change, duration

_NEW_FOR_S = 1800  # a pod may spend that long loading its model
_WARM_AFTER_S = 120
_BACK = ("restarted", "readmitted")
_FIXES = {
    "prefix_changed": "Keep the start of the prompt the same byte for byte: move the changing "
    "value (a time, an ID, the order of tools) to the end of the last message.",
    "other_replica": "Set routing.policy: prefix, or sticky with x-session-id, so that a request "
    "goes where its prefix is warm.",
    "evicted": "Give the cache more room (--gpu-memory-utilization, --kv-cache-dtype fp8, more "
    "replicas), and set routing.policy: prefix so that each replica holds fewer prefixes.",
    "expired": "Reuse the prefix within the cache's lifetime, ask for a longer one, or keep it "
    "warm with `tailgate warm`.",
    "replica_restarted": "Set the pool's warmup, so that a new replica gets the prefix first.",
    "never_caches": "Turn prefix caching on there (vLLM: drop --no-enable-prefix-caching).",
    "no_breakpoint": "Put a cache_control breakpoint at the end of the part that stays the same.",
}
_ANY_FIX = (
    "Pin the prefix: keep the system prompt and tools the same byte for byte, with whatever "
    "changes at the end. Check the chat template for a date, and use routing.policy: prefix."
)


def mark_cold_starts(scene: Scene, marks: Marks) -> None:
    delays = scene.delays
    in_engine = np.zeros(scene.requests.count, bool)
    in_engine[delays.rows] = marks.open & (delays.symptom >= Symptom.CACHE)
    cold = np.zeros(scene.requests.count, bool)
    with_the_fleet: list[Rows] = []
    for life, is_newcomer in _new_lives(scene):
        # Every fleet computes each prefix once. That is a fault only on a replica that joins it.
        slow = in_engine[life] & (is_newcomer | ~_met_empty_cache(scene, life))
        first = life[: _length_of_slow_start(scene, life, slow, is_newcomer)]
        if is_newcomer:
            cold[first] = True
            cold[life[_met_empty_cache(scene, life)]] = True
        elif len(first):
            with_the_fleet.append(first)
    # Among replicas that are all new, one alone that is slow has another reason.
    if len(with_the_fleet) > scene.requests.replicas / 2:
        cold[np.concatenate(with_the_fleet)] = True
    age = scene.requests.number("replica_age_s")
    young = age <= min(_WARM_AFTER_S, 0.1 * typical(age[scene.on_time], 0.5, 0))
    if typical(age, 0.5, 0) > _NEW_FOR_S and mostly(in_engine[young]):
        cold |= young
    marks.mark((cold & in_engine)[delays.rows], Cause.COLD_START)


def _met_empty_cache(scene: Scene, rows: Rows) -> Flags:
    return scene.cache.first_use[rows] & (scene.cache.lost[rows] > 0)


def _length_of_slow_start(scene: Scene, life: Rows, slow: Flags, is_newcomer: bool) -> int:
    sums = np.cumsum(slow - 0.45)
    length = int(sums.argmax()) + 1
    if sums[length - 1] < 1 or not slow[:3].any():
        return 0
    rest = slow[length:]
    if len(rest) >= 5 and rest.mean() <= 0.4 * slow[:length].mean():
        return length
    lasted_s = (scene.requests.sent[life[length - 1]] - scene.requests.sent[life[0]]) / 1000
    return length if is_newcomer and lasted_s < _WARM_AFTER_S else 0


def _new_lives(scene: Scene) -> Iterator[tuple[Rows, bool]]:
    """The requests of each replica since it started, and whether the others were older."""
    requests = scene.requests
    age = requests.number("replica_age_s")
    order = np.lexsort((requests.sent, requests.replica))
    breaks = (np.diff(requests.replica[order]) != 0) | (age[order][1:] < age[order][:-1] / 2)
    names = requests.groups("replica")[1]
    for event in scene.events:
        if event.kind in _BACK and event.replica in names:
            at = (event.at - requests.epoch).total_seconds() * 1000
            after = (requests.replica[order] == names.index(event.replica)) & (
                requests.sent[order] >= at
            )
            breaks |= after[1:] & ~after[:-1]
    opening = min(12 * requests.replicas, requests.count // 4)  # by then each has had a request
    oldest = typical(age[:opening], 0.9)
    seen = set()
    for life in np.split(order, np.flatnonzero(breaks) + 1):
        replica, first_age = requests.replica[life[0]], age[life[0]]
        again = replica in seen
        seen.add(replica)
        if names[replica] is None or first_age > _NEW_FOR_S:
            continue
        as_old = first_age >= 0.8 * (oldest + requests.sent[life[0]] / 1000)
        joined = life[0] > opening and not as_old
        is_newcomer = bool(again or joined or first_age + 5 < 0.2 * oldest)
        if is_newcomer or not np.isnan(first_age):
            yield life, is_newcomer


def mark_cache_misses(scene: Scene, marks: Marks) -> None:
    delays, cache, rows = scene.delays, scene.cache, scene.delays.rows
    missed = delays.shows(Symptom.CACHE)
    marks.mark(missed & cache.first_use[rows], Cause.LONG_PROMPT)
    marks.mark(missed, Cause.CACHE_MISS, inferred=mostly(cache.presumed[rows][missed]))


def mark_presumed_misses(scene: Scene, marks: Marks) -> None:
    """Without cached counts: late by just what the shared prefix takes to compute."""
    delays, rows = scene.delays, scene.delays.rows
    late = marks.open & delays.shows(Symptom.LATE) & scene.cache.presumed[rows]
    late &= ~(scene.of_delayed("queue_ms") > 0.5 * delays.size)
    late &= ~(scene.of_delayed("kv_usage_max") > 0.7)
    if not late.any():
        return
    ratio = delays.size / np.maximum(scene.expected.cached_prefill[rows], 1e-9)
    fits = late & (ratio > 0.6) & (ratio < 1.7)
    # Those that wait behind them are late by other amounts, and those that decode get gaps.
    work_ms = np.where(scene.requests.chosen(rows[fits]), scene.expected.cached_prefill, 0)
    work = scene.crowding.prefills(work_ms)
    behind = interference.explains(scene, work, scene.requests.replica, work_ms)
    if fits.sum() >= 5 and mostly((fits | behind)[late], 0.7) and mostly(fits[late], 0.35):
        marks.mark(fits & scene.cache.first_use[rows], Cause.LONG_PROMPT)
        marks.mark(fits | behind, Cause.CACHE_MISS, inferred=True)


def cache_miss(case: Case) -> Account:
    scene, requests = case.scene, case.scene.requests
    missed = case.rows[scene.delays.shows(Symptom.CACHE)[case.delayed]]
    own = Case(scene, missed if len(missed) else case.rows, case.where)
    reason, share = requests.commonest("miss_reason", own.rows)
    why = f"The reason was {reason} for {share:.0%}" if reason else None
    if reason == "prefix_changed" and (part := requests.commonest("changed_part", own.rows)[0]):
        offset = own.median("changed_offset")
        why = f"{why}: {describe_change(part, None if np.isnan(offset) else int(offset))}"
    lost = np.where(scene.cache.lost > 0, scene.cache.lost, scene.cache.cached)
    where = requests.shared_by(own.rows, "template", "app")
    of_template = f" of template {where['template']}" if "template" in where else ""
    behind = len(case.rows) - len(own.rows)
    return Account(
        f"requests{of_template} missed the prompt cache",
        [
            f"{own.many} computed about {own.median(lost):,.0f} tokens that are usually cached, "
            f"which cost {duration(own.part(Symptom.CACHE, Symptom.LATE))} each.",
            why and f"{why}.",
            own.compared("The first token came after", requests.ttft),
            f"They held up {counted(behind, 'other request')}." if behind else None,
            "The engine gives no cached count, so this is inferred." if case.inferred else None,
        ],
        _FIXES.get(reason or "", _ANY_FIX),
        where,
    )


def cold_start(case: Case) -> Account:
    age_s = case.median("replica_age_s")
    missed = np.mean(case.scene.cache.lost[case.rows] > 0)
    return Account(
        f"{case.replica or 'new replicas'} got traffic while still cold",
        [
            case.took(),
            "They were the replica's first."
            if np.isnan(age_s)
            else f"The replica was about {duration(1000 * age_s)} old.",
            f"{missed:.0%} found its cache empty." if missed else None,
        ],
        "Set the pool's warmup, or run `tailgate warm`, so that a new replica computes the common "
        "prefixes and compiles its kernels before it gets traffic. Replace one replica at a time.",
    )
