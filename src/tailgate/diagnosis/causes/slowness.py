"""Replicas that took longer for the same work: one, all of them, or one that was still cold."""

from collections.abc import Iterator

import numpy as np

from tailgate.diagnosis import policy
from tailgate.diagnosis.baseline import Slowdown
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.ledger import TRAITS, Case, Cause, Ledger, Stage, Symptom, Wording
from tailgate.diagnosis.statistics import (
    Coverage,
    Rows,
    known,
    median,
    merged,
    mostly,
    quantile,
    ratio,
    split_by,
)
from tailgate.text import duration, times

SLOWDOWNS = ("slow_replica", "fleet_slowdown", "provider_slow")
UNPROVEN = "unproven_slowdown"  # it fills a replica like any other, and ends up unexplained
_IN_ENGINE = (*SLOWDOWNS, UNPROVEN, "cache_miss", "stall", "load", "unexplained")
_BACK = ("restarted", "readmitted")
_IDLE_GPU = 0.4
_BYPASSING = 0.25  # of a replica's requests, beyond the share that has no record elsewhere
_OPENING = 12  # requests for each replica, by which each has had one
_MOSTLY_SLOW = 0.45  # of a cold replica's first requests
_FEWEST_WARM = 5  # requests that show that it got over it
_MEASURABLY = 1.05
_MANY_UNRECORDED = 0.25  # of the slowed requests, that had neighbours with no record
_NOT_ALONE = 1.5  # requests at once, itself included
_VERY_FIRST = 3  # requests
_AS_OLD = 0.8  # of the fleet's age
_START_UP_S = 5  # by which replicas that were started together may differ
_BUSY_TIMES, _FULLY_SLOWED = 0.85, 0.9  # quantiles


def cause_of(features: Features, slowdown: Slowdown) -> str:
    if _had_more_work(features, slowdown):
        return "load"
    struck = slowdown.struck(features)
    # Unrecorded prompts would lengthen an answer just so, but not its median gap.
    unpaused_ms = features.decode_ms - features.gaps.summed(features.gaps.length)
    gap_ms = known(features.number("median_gap_ms"), unpaused_ms / (features.output - 1).clip(1))
    steps_longer = median(gap_ms[struck]) >= slowdown.factor**0.5 * median(gap_ms[~struck])
    if mostly(features.incomplete[struck], _MANY_UNRECORDED) and not steps_longer:
        return UNPROVEN
    if mostly(features.at_provider[struck]):
        return "provider_slow"
    # By its end, a rollout has reached every replica.
    latest = np.flatnonzero(features.sent < slowdown.until)[-_OPENING * len(slowdown.replicas) :]
    latest = latest[features.ok[latest]]
    everywhere = np.isin(features.replica[latest], slowdown.replicas).all()
    alone = len(np.unique(features.replica[struck])) == 1 and features.has("replica")
    return "fleet_slowdown" if everywhere and not alone else "slow_replica"


def _had_more_work(features: Features, slowdown: Slowdown) -> bool:
    """More than at other times. The fit has never seen such a load, and takes it for slowness."""
    middle = (features.sent + features.ended) / 2
    struck = slowdown.struck(features) & (middle > slowdown.since) & (middle < slowdown.until)
    lives = features.replica[struck], features.sent[struck], features.ended[struck]
    if median(features.open.mean(*lives) + features.unrecorded.mean(*lives)) < _NOT_ALONE:
        return False  # they had the replica to themselves
    # The gauges are read when a request is sent, which may be long before it is slowed.
    read_then = struck & (features.sent > slowdown.since)
    if features.unrecorded_share(read_then) - features.unrecorded_share(~struck) >= _BYPASSING:
        return True
    # Slowness fills a replica, but it brings no arrivals.
    reach = max(median(features.total), 1)
    for work in (np.ones(features.count), features.input):
        nearby = Coverage(features.replica, features.sent - reach, features.sent + reach, work)
        came = nearby.at(features.replica, middle) + median(work)
        if median(came[struck]) > policy.SLOWDOWN * quantile(came[~struck], _BUSY_TIMES):
            return True
    return False


def claim_slowdowns(ledger: Ledger) -> None:
    features, baseline = ledger.features, ledger.baseline
    first = np.where(features.streamed, baseline.load.first_token, features.ended)
    start_ms = np.minimum(known(features.start_ms, np.inf), baseline.start_ms)
    for slowdown in ledger.slowdowns:
        cause = cause_of(features, slowdown)
        starting = slowdown.stretch(features.replica, features.sent, first)
        ledger.claim(Stage.START, **{cause: features.streamed * start_ms * (starting - 1)})
        since = np.where(features.streamed, first, features.sent)
        decoding = slowdown.stretch(features.replica, since, features.ended)
        ledger.claim(Stage.DECODE, **{cause: (features.ended - since) * (1 - 1 / decoding)})


def claim_cold_starts(ledger: Ledger) -> None:
    """What a replica that joined lost on its first requests, if it then got over it."""
    features, baseline = ledger.features, ledger.baseline
    unwarmed = baseline.cache.first_use & (baseline.cache.lost > 0)
    slow = ledger.claimed(*_IN_ENGINE) >= ledger.expected_ms / 2
    age = features.number("replica_age_s")
    cold, young = np.zeros(features.count, bool), age <= policy.WARM_AFTER_S
    for life in _lives_of_newcomers(features):
        sums = np.cumsum((slow | unwarmed)[life] - _MOSTLY_SLOW)
        length = int(sums.argmax()) + 1
        # One that is still slow may be too young to tell, unless a rollout slowed the whole fleet.
        recovered = len(life) - length >= _FEWEST_WARM
        recovered |= young[life[-1]] and not ledger.claimed("fleet_slowdown")[life].any()
        cold[life[:length]] = (
            sums.max() >= 1 and (slow | unwarmed)[life[:_VERY_FIRST]].any() and recovered
        )
    if median(age) > policy.LOADS_MODEL_S and mostly(slow[young]):
        cold |= young
    for cause in _IN_ENGINE:
        ledger.transfer(cause, cold_start=cold)


def _lives_of_newcomers(features: Features) -> Iterator[Rows]:
    """The requests of each replica since it joined older ones, or came back."""
    age = features.number("replica_age_s")
    opening = min(_OPENING * features.replicas, features.count // 4)
    oldest_born = np.nanmin(features.sent / 1000 - age, initial=np.inf)
    for rows in split_by(features.replica, np.argsort(features.sent, kind="stable")):
        name = features.replica_names[features.replica[rows[0]]]
        returns = features.times_of(_BACK, features.replica[rows[0]])
        reborn = np.flatnonzero(age[rows][1:] < age[rows][:-1] / 2) + 1
        breaks = np.union1d(reborn, np.searchsorted(features.sent[rows], returns)).astype(np.intp)
        for number, life in enumerate(np.split(rows, breaks) if name else ()):
            if not len(life) or age[life[0]] > policy.LOADS_MODEL_S:
                continue
            fleet_age = features.sent[life[0]] / 1000 - oldest_born
            came_late = life[0] > opening and not age[life[0]] >= _AS_OLD * fleet_age
            if number or came_late or age[life[0]] + _START_UP_S < (1 - _AS_OLD) * fleet_age:
                yield life


def _slowness(case: Case) -> tuple[float, list[str | None]]:
    """How many times as long the work took, and the sentences that show it."""
    features, baseline = case.features, case.baseline
    decoding = features.replica, baseline.load.first_token, features.ended
    stretches = [(each, each.stretch(*decoding)) for each in case.ledger.slowdowns]
    met = [(each, stretch) for each, stretch in stretches if (stretch[case.rows] > 1).any()]
    factors = np.prod([np.ones(features.count), *(stretch for _, stretch in met)], axis=0)
    # Many only straddled its edges, or queued behind it.
    factor = max(
        float(np.quantile(factors[case.rows], _FULLY_SLOWED)),
        min((s.factor for s, _ in met), default=1),
    )
    token_ms = ratio(features.decode_ms, baseline.steps)
    token_ms[(token_ms == 0) | (features.chosen(case.rows) & (factors < factor**0.5))] = np.nan
    since, until = (
        np.array([getattr(each, edge) for each, _ in met]) for edge in ("since", "until")
    )
    spells = len(merged(np.zeros(len(met), np.intp), since, until)[0])
    return factor, [
        f"The same work took {times(factor)} as long, allowing for the load."
        if factor >= _MEASURABLY
        else None,
        case.compared("A token took", token_ms),
        f"It came and went {spells} times." if spells > 1 else None,
        case.took(),
        "Routing moved most traffic away from it, so few requests felt it."
        if any(each.was_shunned(features) for each, _ in met)
        else None,
        case.compared("GPU use was", "gpu_usage", ".0%"),
    ]


def _slow_replica(case: Case) -> Wording:
    factor, evidence = _slowness(case)
    labels = [f"{name}={value}" for name, value in (case.where.labels or {}).items()]
    target = case.where.replica or next(iter(labels), "NAME")
    suspects = (
        "Its GPU is mostly idle, so look at the host: the pod's CPU limit, and its neighbours."
        if case.median("gpu_usage") <= _IDLE_GPU
        else "Check its GPU (clocks, temperature, a shared or weaker card), its CPU limit, and "
        "its engine's version and flags."
    )
    has_gateway = not case.features.from_spans
    way_out = f"with routing.exclude: [{target}]" if has_gateway else "of your router's pool"
    shield = f"Take it out {way_out}, or move the pod. "
    slow = f"took {times(factor)} as long for each token" if factor >= _MEASURABLY else "was slow"
    return Wording(
        f"{case.replica or 'a replica'} {slow}",
        evidence,
        shield * (case.features.replicas > 1) + suspects,
    )


def _fleet_slowdown(case: Case) -> Wording:
    factor, evidence = _slowness(case)
    slow = (
        f"took {times(factor)} as long for the same work" if factor >= _MEASURABLY else "were slow"
    )
    everyone = "all replicas" if case.features.has("replica") else "the servers"
    return Wording(
        f"{case.replica or everyone} {slow}",
        evidence,
        "Roll back the change that those labels mark, and compare the engine's version and flags."
        if case.where.labels
        else "Look for what changed on all replicas at that time: the engine's version or flags, "
        "the GPU driver, a power or CPU limit, or a sidecar. More replicas would only hide it.",
    )


def _provider_slow(case: Case) -> Wording:
    return Wording(
        "the provider was slow",
        [*case.stages(), case.compared("Our other calls to it numbered", "inflight", ".0f")],
        "Check the provider's status page, and send it the upstream_request_id of a slow request. "
        "Add a fallback pool with a tight timeouts.first_token, or buy reserved capacity.",
    )


def _cold_start(case: Case) -> Wording:
    age_s = case.median("replica_age_s")
    missed = np.mean(case.baseline.cache.lost[case.rows] > 0)
    return Wording(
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


CAUSES = (
    Cause("slow_replica", "decode", _slow_replica, symptom=Symptom.TOTAL),
    Cause("fleet_slowdown", "decode", _fleet_slowdown, symptom=Symptom.TOTAL),
    Cause("provider_slow", "queue", _provider_slow, locate_by=TRAITS),
    Cause("cold_start", "prefill", _cold_start),
)
