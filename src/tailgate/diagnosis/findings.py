"""The causes whose harm amounts to a fault, each with its place, its time and a fix's gain."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tailgate.diagnosis import policy
from tailgate.diagnosis.attribution import CAUSES, SIGNLESS, Attribution
from tailgate.diagnosis.causes.case import Case, Cause, Felt
from tailgate.diagnosis.causes.slowness import SLOWDOWNS, cause_of
from tailgate.diagnosis.features import Features
from tailgate.diagnosis.places import Period, labels_of, period_of, place_of, spell_of
from tailgate.diagnosis.results import Finding, Gain, Where
from tailgate.diagnosis.slowdowns import Slowdown
from tailgate.diagnosis.statistics import Flags, Floats, Rows, best_run, median, sample, split_by

_MOST_COMPARED = 20_000
_MOST_INCIDENTS = 10
_PARTS = 5  # of the period, whose median tells the harm that is always there
_SCOPES = ("replica", "app", "template")
_GONE = 20  # times the usual time between its requests
_TOUCHED = 0.25  # the least harm by which a request belongs to a fault
_MANY = 0.1  # of all requests, which is no hiccup however soon it was over
_NORMAL_90 = 1.645


@dataclass(frozen=True)
class Fault:
    """As found among all the model's requests, whichever of them are shown."""

    cause: Cause
    rows: Rows  # that it harmed
    where: Where
    period: Period | None = None


def faults_of(attribution: Attribution, shown: Flags) -> list[Fault]:
    features, faults = attribution.features, list(_slowdowns(attribution))
    proven = {fault.cause.name for fault in faults}
    for name, everyones in attribution.harm.items():
        # What only adds a little to another cause's harm is no fault of its own.
        harm = everyones * attribution.main_cause[name]
        if name in proven or not len(rows := _harmful(attribution, CAUSES[name], harm, shown)):
            continue
        cause, scope = CAUSES[name], np.ones(features.count, bool)
        where = place_of(features, cause, everyones * features.chosen(rows))
        if where.replica or where.labels:
            scope = np.isin(features.replica, features.replica[rows])
        # Stray harm far from the rest doesn't date the fault, unless it is a fault by itself.
        spell = spell_of(everyones, scope)
        inside, dated = spell[rows], rows
        stray, whole = everyones[rows[~inside]].sum(), everyones[rows].sum()
        if stray < whole * (1 - policy.MOST_OF_IT) or (stray < min(whole / 3, policy.FAULT_HARM)):
            rows = rows[inside]
            dated = np.union1d(
                rows, np.flatnonzero(spell & scope & (everyones >= policy.NEARLY_HARMED))
            )
        period = period_of(attribution.ledger, cause, dated, scope)
        # One hiccup harms a whole batch at once, and is over before anyone could act.
        brief = period.until - period.since < policy.LONG_SILENCE_MS
        if not brief or len(rows) >= _MANY * features.count or features.failed[rows].any():
            faults.append(Fault(cause, rows, where, period))
    return faults


def _harmful(attribution: Attribution, cause: Cause, harm: Floats, shown: Flags) -> Rows:
    """Those that it harmed, in the whole period or in its incidents, if that is enough."""
    features, found = attribution.features, np.zeros(attribution.features.count, bool)
    # Scattered harm of an everyday kind counts only where a request lost a second more.
    spare = np.minimum(1, policy.LONG_SILENCE_MS / attribution.ledger.expected_ms)
    scattered = harm * (harm >= 1 + spare) if cause.everyday else harm
    for among in (np.ones(features.count, bool), shown):
        enough = max(policy.FAULT_HARM, policy.FAULT_HARM_PER_REQUEST * among.sum())
        if scattered[among].sum() >= enough and _several(harm[among]):
            found |= among
    background = median(
        np.array([part.mean() for part in np.array_split(harm, _PARTS) if len(part)])
    )
    if cause.name not in SIGNLESS:
        # A stretch in which nearly all requests almost double is an incident too.
        nearly = attribution.harm[cause.name] * ~attribution.harmed
        harm = harm + (nearly - policy.NEARLY_HARMED).clip(0)
    _add_incidents(features, cause, harm, background, found)
    return np.flatnonzero(found & (harm >= _TOUCHED))


def _several(harm: Floats) -> bool:
    return bool(np.count_nonzero(harm >= 2 * _TOUCHED) >= 2)


def _add_incidents(
    features: Features, cause: Cause, harm: Floats, background: float, found: Flags
) -> None:
    """Stretches of time, on the fleet or in one place, whose harm lies far above the usual."""
    # No healthy engine stands still for seconds, so one such silence is an incident.
    least = policy.FAULT_HARM / 2 if cause.felt is Felt.AS_A_SILENCE else policy.INCIDENT_HARM
    scores = harm - max(policy.INCIDENT_HARM_PER_REQUEST, policy.TIMES_THE_REST * background)
    for scope in _scopes(features, harm, least) if harm[~found].sum() >= least else ():
        for _ in range(_MOST_INCIDENTS):
            run = scope[best_run(np.where(found[scope], -harm.mean(), scores[scope]))]
            if scores[run].sum() < least or not _several(harm[run]):
                break
            found[run] = True


def _scopes(features: Features, harm: Floats, least: float) -> Iterator[Rows]:
    yield np.arange(features.count)
    for key in _SCOPES:
        codes = features.groups(key)[0]
        yield from split_by(codes, np.flatnonzero(np.bincount(codes, harm)[codes] >= least))


def _slowdowns(attribution: Attribution) -> Iterator[Fault]:
    """One for each place. Replicas that have nothing in common are places of their own."""
    features = attribution.features
    placed = [
        ((name, where), part)
        for slowdown in attribution.ledger.baseline.slowdowns
        if (name := cause_of(features, slowdown)) in SLOWDOWNS
        for where, part in _places_of(features, name, slowdown)
    ]
    places = [place for place, _ in placed]
    for name, where in (place for n, place in enumerate(places) if place not in places[:n]):
        parts = [part for place, part in placed if place == (name, where)]
        inside = np.any([_inside(features, part) for part in parts], axis=0)
        harm = attribution.harm.get(name, 0) * attribution.harmed
        if all(place == (name, where) for place in places if place[0] == name):
            inside |= harm >= 2 * _TOUCHED  # the queues that it pushed to other replicas
        rows = np.flatnonzero(inside & (harm > 0))
        if len(rows) >= max(policy.FEWEST_SLOWED, inside.sum() / 2):
            yield Fault(CAUSES[name], rows, where, _period_of_slowdown(features, parts, len(rows)))


def _period_of_slowdown(features: Features, parts: list[Slowdown], slowed: int) -> Period:
    since, until = min(part.since for part in parts), max(part.until for part in parts)
    served = np.isin(features.replica, np.concatenate([part.replicas for part in parts]))
    healed = (served & features.ok & (features.began > until)).sum() >= policy.FEWEST_SLOWED / 2
    taken_out = features.began[-1] - until > _GONE * (until - since) / slowed
    before = ((features.began < since) & (features.began >= features.ended[0])).sum()
    is_over = bool(healed or taken_out)
    began_inside = bool(before >= policy.FEWEST_SLOWED * features.replicas)
    return Period(since, until, ongoing=not is_over, is_part=is_over or began_inside)


def _inside(features: Features, slowdown: Slowdown) -> Flags:
    return slowdown.stretch(features.replica, features.sent, features.ended) > 1


def _places_of(features: Features, name: str, slowdown: Slowdown) -> list[tuple[Where, Slowdown]]:
    inside = _inside(features, slowdown)
    replicas, labels = np.unique(features.replica[inside]), labels_of(features, inside)
    if name != "slow_replica" or (labels and len(replicas) > 1):
        return [(Where(labels=labels), slowdown)]
    return [
        (
            Where(replica=features.replica_names[n], labels=labels),
            replace(slowdown, replicas=np.array([n])),
        )
        for n in replicas
    ]


def workloads_of(attribution: Attribution, shown: Flags) -> Iterator[Fault]:
    slow = sum(int((which & shown).sum()) for which in attribution.main_cause.values())
    for name, which in attribution.main_cause.items():
        rows = np.flatnonzero(which & shown)
        if CAUSES[name].stage == "workload" and len(rows) >= max(2, slow / 10):
            yield Fault(
                CAUSES[name], rows, place_of(attribution.features, CAUSES[name], 1.0 * which)
            )


def finding(attribution: Attribution, fault: Fault, rows: Rows, shown: Flags) -> Finding:
    """In the numbers of `rows`, some of the fault's. Its `share` is left to the caller."""
    features, cause, period = attribution.features, fault.cause, fault.period
    unharmed = sample(np.flatnonzero(~attribution.harmed & ~features.chosen(rows)), _MOST_COMPARED)
    case = Case(attribution.ledger, cause, rows, unharmed, fault.where)
    account = cause.describe(case)
    blame = account.culprits[0] if account.culprits else None
    timed_out = int((features.failed & ~attribution.ledger.broken)[rows].sum())
    timeouts = f"{timed_out:,} timed out." if timed_out else None
    found = Finding(
        cause=cause.name,
        kind="workload" if cause.stage == "workload" else "system",
        stage=cause.stage,
        where=replace(fault.where, **account.where),  # type: ignore[arg-type]
        share=1,
        requests=len(rows),
        summary=account.summary,
        evidence=" ".join(filter(None, (*account.evidence, timeouts, blame))),
        fix=account.fix,
        estimated=case.inferred,
        culprits=account.culprits,
    )
    if period is None:
        return found
    period = replace(period, since=min(account.since or period.since, period.until))
    since, until = features.moment(period.since), features.moment(period.until)
    touched = features.chosen(fault.rows)
    if cause.name != "unexplained":  # of which every request has a little
        touched |= (
            (features.ended > period.since)
            & (features.began < period.until)
            & _at(features, fault.where)
        )
    lost_ms = case.lost_ms * touched
    return replace(
        found,
        where=replace(found.where, since=since, until=until) if period.is_part else found.where,
        began=since,
        ended=None if period.ongoing else until,
        ongoing=period.ongoing,
        lost_s=round(float(lost_ms[shown].sum()) / 1000, 3),
        gain=_gains(attribution, lost_ms, shown & ~attribution.ledger.broken),
    )


def _at(features: Features, where: Where) -> Flags:
    if where.replica not in features.replica_names[:-1]:
        return np.ones(features.count, bool)
    return np.asarray(features.replica == features.replica_names.index(where.replica))


def _gains(attribution: Attribution, lost_ms: Floats, among: Flags) -> dict[str, Gain] | None:
    features, ledger = attribution.features, attribution.ledger
    if among.sum() < policy.FEWEST_REQUESTS:
        return None
    # A first token that was only held back doesn't make the whole answer come sooner.
    fastest = np.minimum(features.total, ledger.expected_ms)
    now, without = features.total[among], np.maximum(features.total - lost_ms, fastest)[among]
    independent = len(now) / np.sqrt(1 + median(ledger.baseline.load.others))

    def gain(share: float) -> Gain:
        error = _NORMAL_90 * np.sqrt(share * (1 - share) / independent)
        low, middle, high = np.quantile(
            without, np.clip([share - error, share, share + error], 0, 1)
        ).round(1)
        return Gain(
            now_ms=round(float(np.quantile(now, share)), 1),
            without_ms=float(middle),
            low_ms=float(low),
            high_ms=float(high),
        )

    return {"p95": gain(0.95), "p99": gain(0.99)}
