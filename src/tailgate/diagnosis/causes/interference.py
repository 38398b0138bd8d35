"""Requests that stood still while another one's prompt was computed."""

import numpy as np

from tailgate.diagnosis.arrays import Flags, Floats, Rows, evenly, known, mostly, typical
from tailgate.diagnosis.causes.case import Account, Case
from tailgate.diagnosis.causes.names import Cause, Marks
from tailgate.diagnosis.delays import Symptom
from tailgate.diagnosis.scene import Scene
from tailgate.diagnosis.timeline import Coverage
from tailgate.diagnosis.words import counted, duration

_IN_ENGINE = (Symptom.LATE, Symptom.GAP, Symptom.PACE, Symptom.WHOLE)
_MOST_TESTED = 50_000


def explains(scene: Scene, work: Coverage, group: Rows, own_ms: Floats) -> Flags:
    """For each delayed request: whether others' work covers half the time that it lost."""
    delays, requests, rows = scene.delays, scene.requests, scene.delays.rows
    group, is_late = group[rows], delays.shows(Symptom.LATE)
    end = np.where(is_late, scene.crowding.first_token[rows], requests.ended[rows])
    covered = work.during(group, requests.sent[rows], end) - own_ms[rows]
    timed = np.flatnonzero(delays.shows(Symptom.GAP) & ~np.isnan(delays.gap_starts[:, 0]))
    covered[timed] = 0
    for starts, ms in zip(known(delays.gap_starts[timed]).T, delays.gap_ms[timed].T, strict=True):
        covered[timed] += work.during(group[timed], starts, starts + ms)
    return delays.shows(*_IN_ENGINE) & (covered >= 0.5 * delays.size)


def _exposure(scene: Scene, work: Coverage, group: Rows, rows: Rows) -> Floats:
    requests = scene.requests
    return work.during(group[rows], requests.sent[rows], requests.ended[rows])


def _suffer(scene: Scene, rows: Rows, exposure: Floats) -> Flags:
    """Of those that such work overlapped for long: who was slower for it. Chance overlaps too."""
    exposed = exposure >= 0.4 * scene.delays.expected_total[rows]
    return (scene.delays.excess[rows] >= 0.3 * exposure)[exposed]


def mark(scene: Scene, marks: Marks) -> None:
    requests, crowding, delays = scene.requests, scene.crowding, scene.delays
    if not crowding.long_prompt.any():
        return
    long_ms = crowding.long_prefill_ms
    others = evenly(np.flatnonzero(~crowding.long_prompt & requests.ok), _MOST_TESTED)
    local = crowding.prefills(long_ms)
    near = _exposure(scene, local, requests.replica, others)
    by_local = explains(scene, local, requests.replica, long_ms)

    if requests.replicas > 1:
        fleet = np.zeros(requests.count, np.intp)
        anywhere = crowding.prefills(long_ms, fleet)
        by_any = explains(scene, anywhere, fleet, long_ms)
        afar = others[near == 0]
        hurt = _suffer(scene, afar, _exposure(scene, anywhere, fleet, afar))
        gaps = marks.open & delays.shows(Symptom.GAP) & ~by_local
        if (gaps & by_any).sum() >= 3 and mostly(by_any[gaps], 0.3) and mostly(hurt, 0.6):
            marks.mark(by_any, Cause.LOCKSTEP)

    hurt = _suffer(scene, others, near)
    if len(hurt) < 3 or mostly(hurt):
        lost_ms = np.where(scene.cache.first_use, 0, scene.expected.lost_prefill)
        if lost_ms.any():
            by_misses = explains(scene, crowding.prefills(lost_ms), requests.replica, lost_ms)
            marks.mark(by_misses, Cause.CACHE_MISS)
        marks.mark(by_local, Cause.PREFILL_INTERFERENCE)


def _account(case: Case, summary: str, fix: str, everywhere: bool) -> Account:
    requests, crowding = case.scene.requests, case.scene.crowding
    group = np.zeros(requests.count, np.intp) if everywhere else requests.replica
    victims = Coverage(group[case.rows], requests.sent[case.rows], requests.ended[case.rows])
    long = np.flatnonzero(crowding.long_prompt)
    end = crowding.first_token[long]
    harm = victims.during(group[long], end - crowding.prefill_ms[long], end)
    harm -= np.where(np.isin(long, case.rows), crowding.prefill_ms[long], 0)
    order = np.argsort(-harm)
    worst = long[order[: 1 + np.searchsorted(np.cumsum(harm[order].clip(0)), 0.85 * harm.sum())]]
    callers = ("app", "template", "user") if len(worst) >= 3 else ("app", "template")
    where = requests.shared_by(worst, *callers)
    origin, share = requests.commonest("replica", worst)
    source = f" from app {where['app']}" if "app" in where else ""
    blame = (
        f"That time went to {counted(len(worst), 'prompt')}{source} of about "
        f"{typical(requests.input[worst]):,.0f} tokens, at "
        f"{duration(typical(crowding.prefill_ms[worst]))} each"
        + (f", mostly on replica {origin}." if everywhere and share >= 0.7 else ".")
    )
    return Account(
        summary.format(source=source, place=case.on_replica),
        [case.took(), case.compared("The longest gap between tokens was", "max_gap_ms")],
        fix,
        where,
        (blame, len(worst)),
    )


def prefill_interference(case: Case) -> Account:
    return _account(
        case,
        "long prompts{source} held up the other requests{place}",
        "Lower --max-num-batched-tokens (try 2048) and set --long-prefill-token-threshold, so "
        "that a long prompt shares each step. Or give long prompts a pool of their own.",
        everywhere=False,
    )


def lockstep(case: Case) -> Account:
    return _account(
        case,
        "a long prompt{source} on one replica paused all the others, which step together",
        "Data-parallel ranks of a mixture-of-experts model wait for each other at every step. "
        "Lower --max-num-batched-tokens, give long prompts a pool of their own, or run "
        "independent replicas in place of --data-parallel-size.",
        everywhere=True,
    )
