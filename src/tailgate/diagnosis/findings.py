"""The causes whose harm amounts to a fault, each with its place, its time and the gain of a fix.

A fault is found among all of a model's requests. A finding words it in the numbers of those that
are shown.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.attribution import CAUSES, SIGNLESS, Attribution
from tailgate.diagnosis.baseline import Slowdown
from tailgate.diagnosis.causes.slowness import SLOWDOWNS, cause_of
from tailgate.diagnosis.causes.workload import kept_apart
from tailgate.diagnosis.features import FAILED_ON, Features
from tailgate.diagnosis.ledger import TRAITS, Case, Cause, Ledger, Symptom
from tailgate.diagnosis.results import Finding, Gain, Where
from tailgate.diagnosis.statistics import (
    Flags,
    Floats,
    Rows,
    best_run,
    known,
    median,
    merged,
    sample,
    split_by,
)

_ON_FAILED_ATTEMPTS = ("retry", "rate_limited", "stall")
_REFINEMENTS = 3
_FEWEST_SPELLS = 3  # to show a rhythm
_NO_PLACE = ("rank", "kv_capacity")  # every server has the same ranks
_LABELS_FIRST = ("revision", "engine_version")
_MOST_COMPARED = 20_000
_MOST_INCIDENTS = 10
_PARTS = 5  # of the period, whose median tells the harm that is always there
_SCOPES = ("replica", "app", "template")
_BETWEEN_PROBES = 300  # requests: more than ever pass while a shunned replica gets none
_GONE = 20  # times the usual time between its requests, after which a replica was taken out
_TOUCHED = 0.25  # the least harm by which a request belongs to a fault
_MANY = 0.1  # of all requests, which is no hiccup however soon it was over
_NORMAL_90 = 1.645
_NEARLY_ALL = 0.9
_ONSET_LEVEL = 1 / 3  # of the way from the background to the fault's level
_MOST_STRAY = 1 / 3  # of a fault's harm
_QUIET_FOR_GOOD = 1.5  # times its longest pause
_CLEARLY_A_PART = 0.8  # of the requests
_SHARE_THEIR_LUCK = 3  # requests in a row
_SELDOM = 0.05
_WORTH_NAMING = 0.1  # of the slow requests, for a kind of workload


@dataclass(frozen=True)
class Fault:
    """As found among all the model's requests, whichever of them are shown."""

    cause: Cause
    rows: Rows  # that it harmed
    where: Where
    period: Period | None = None
    is_hidden: bool = False  # It would harm many, but routing spares them.


@dataclass(frozen=True)
class Period:
    since: float
    until: float
    ongoing: bool
    is_part: bool  # clearly less than the time that the records cover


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
        if stray < whole * (1 - policy.MOST_OF_IT) or (
            stray < min(whole * _MOST_STRAY, policy.FAULT_HARM)
        ):
            rows = rows[inside]
            # Those that it nearly harmed show its edges, if the spell has any.
            nearly = spell & scope & (everyones >= policy.NEARLY_HARMED) & (scope & ~spell).any()
            dated = np.union1d(rows, np.flatnonzero(nearly))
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
    background = median(
        np.array([part.mean() for part in np.array_split(harm, _PARTS) if len(part)])
    )
    if cause.name not in SIGNLESS:
        # A stretch in which nearly all requests almost double is an incident too.
        nearly = attribution.harm[cause.name] * ~attribution.harmed
        harm = harm + (nearly - policy.NEARLY_HARMED).clip(0)
    _add_incidents(features, cause, harm, background, found)
    # An incident doesn't make a fault of the ordinary harm around it.
    for among in (np.ones(features.count, bool), shown):
        enough = max(policy.FAULT_HARM, policy.FAULT_HARM_PER_REQUEST * among.sum())
        if scattered[among & ~found].sum() >= enough and _several(harm[among]):
            found |= among
    return np.flatnonzero(found & (harm >= _TOUCHED))


def _several(harm: Floats) -> bool:
    return bool(np.count_nonzero(harm >= 2 * _TOUCHED) >= 2)


def _add_incidents(
    features: Features, cause: Cause, harm: Floats, background: float, found: Flags
) -> None:
    """Stretches of time, on the fleet or in one place, whose harm lies far above the usual."""
    # No healthy engine stands still for seconds, so one such silence is an incident.
    least = policy.FAULT_HARM / 2 if cause.symptom is Symptom.SILENCE else policy.INCIDENT_HARM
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
        for slowdown in attribution.ledger.slowdowns
        if (name := cause_of(features, slowdown)) in SLOWDOWNS
        for where, part in _places_of(features, name, slowdown)
    ]
    places = [place for place, _ in placed]
    for name, where in (place for n, place in enumerate(places) if place not in places[:n]):
        parts = [part for place, part in placed if place == (name, where)]
        inside = np.any([part.struck(features) for part in parts], axis=0)
        harm = attribution.harm.get(name, 0) * attribution.harmed
        if all(place == (name, where) for place in places if place[0] == name):
            inside |= harm >= 2 * _TOUCHED  # the queues that it pushed to other replicas
        rows = np.flatnonzero(inside & (harm > 0))
        shunned = any(part.was_shunned(features) for part in parts)
        fewest = policy.FEWEST_SHUNNED if shunned else policy.FEWEST_SLOWED
        if len(rows) >= max(fewest, inside.sum() / 2):
            period = _period_of_slowdown(features, parts, len(rows), shunned)
            yield Fault(CAUSES[name], rows, where, period)


def _period_of_slowdown(
    features: Features, parts: list[Slowdown], slowed: int, shunned: bool
) -> Period:
    since, until = min(part.since for part in parts), max(part.until for part in parts)
    served = np.isin(features.replica, np.concatenate([part.replicas for part in parts]))
    healed = (served & features.ok & (features.began > until)).sum() >= policy.FEWEST_SLOWED / 2
    taken_out = features.began[-1] - until > _GONE * (until - since) / slowed
    taken_out &= not shunned or (features.began > until).sum() > _BETWEEN_PROBES
    before = ((features.began < since) & (features.began >= features.ended[0])).sum()
    is_over = bool(healed or taken_out)
    began_inside = bool(before >= policy.FEWEST_SLOWED * features.replicas)
    return Period(since, until, ongoing=not is_over, is_part=is_over or began_inside)


def _places_of(features: Features, name: str, slowdown: Slowdown) -> list[tuple[Where, Slowdown]]:
    inside = slowdown.struck(features)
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
    apart = kept_apart(attribution.ledger)
    for name, mainly in attribution.main_cause.items():
        cause, is_hidden = CAUSES[name], name == "long_prompt" and bool((apart & shown).any())
        which = mainly | apart if is_hidden else mainly
        rows = np.flatnonzero(which & shown)
        if is_hidden or (cause.stage == "workload" and len(rows) >= max(2, slow * _WORTH_NAMING)):
            where = place_of(attribution.features, cause, 1.0 * which)
            yield Fault(cause, rows, where, is_hidden=is_hidden)


def finding(attribution: Attribution, fault: Fault, rows: Rows, shown: Flags) -> Finding:
    """In the numbers of `rows`, which are some of the fault's. The caller sets its `share`."""
    features, cause, period = attribution.features, fault.cause, fault.period
    unharmed = sample(np.flatnonzero(~attribution.harmed & ~features.chosen(rows)), _MOST_COMPARED)
    case = Case(attribution.ledger, cause, rows, unharmed, fault.where)
    wording = cause.describe(case)
    blame = wording.culprits[0] if wording.culprits else None
    timed_out = int((features.failed & ~attribution.ledger.broken)[rows].sum())
    timeouts = f"{timed_out:,} timed out." if timed_out else None
    found = Finding(
        cause=cause.name,
        kind="workload" if cause.stage == "workload" else "system",
        stage=cause.stage,
        where=replace(fault.where, **wording.where),  # type: ignore[arg-type]
        share=1,
        requests=len(rows),
        summary=wording.summary,
        evidence=" ".join(filter(None, (*wording.evidence, timeouts, blame))),
        fix=wording.fix,
        estimated=case.inferred,
        culprits=wording.culprits,
    )
    if period is None:
        return found
    period = replace(period, since=min(wording.since or period.since, period.until))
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
    # A first token that was only held back doesn't make the whole answer come sooner.
    fastest = np.minimum(features.total, ledger.expected_ms)
    now, without = features.total[among], np.maximum(features.total - lost_ms, fastest)[among]
    return gains(now, without, batch=1 + median(ledger.baseline.load.others))


def gains(now: Floats, without: Floats, batch: float = 1) -> dict[str, Gain] | None:
    """From each request's time with and without a cause. A `batch` of them share their luck."""
    if len(now) < policy.FEWEST_REQUESTS:
        return None
    independent = len(now) / np.sqrt(batch)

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


def place_of(features: Features, cause: Cause, harm: Floats) -> Where:
    """The shortest description that holds most of the harm."""
    place: dict[str, object] = {}
    for key in cause.locate_by:
        if key == "replica":
            place |= _replicas_with(features, cause, harm)
        elif key in TRAITS:
            if _stands_out(features.ms(key) > 0, harm):
                place.setdefault("trait", key)
        else:
            codes, names = features.groups(key)
            top = int(np.bincount(codes, harm).argmax())
            if names[top] != "none" and _stands_out(codes == top, harm):
                place[key] = names[top]
    return Where(**place)  # type: ignore[arg-type]


def _stands_out(members: Flags, harm: Floats) -> bool:
    """They hold most of the harm, far beyond their part of the requests of that time."""
    hit = np.flatnonzero(harm)
    members, harm = members[hit[0] : hit[-1] + 1], harm[hit[0] : hit[-1] + 1]
    part, share = members.mean(), harm[members].sum() / harm.sum()
    if len(hit) == 1 or part == 1 or share < policy.MOST_OF_IT:
        return False
    surprise = (members[harm > 0].mean() - part) * np.sqrt(len(hit) / (part * (1 - part)))
    return bool(
        surprise >= policy.SURE_SIGMAS
        and share * (1 - part) >= policy.TIMES_THE_REST * part * (1 - share)
    )


def _replicas_with(features: Features, cause: Cause, harm: Floats) -> dict[str, object]:
    rows = np.flatnonzero(harm)
    at_fault = pl.coalesce(FAILED_ON, "replica") if cause.name in _ON_FAILED_ATTEMPTS else "replica"
    by_replica = (
        features.frame[rows]
        .select(replica=at_fault, harm=harm[rows])
        .group_by("replica", maintain_order=True)
        .sum()
    )
    name, most = by_replica.row(int(by_replica["harm"].arg_max() or 0))
    if name is not None and most >= policy.MOST_OF_IT * harm.sum():
        return {"replica": name}
    return {"labels": labels_of(features, harm > 0, least=policy.MOST_OF_IT, harm=harm)}


def labels_of(
    features: Features, members: Flags, least: float = _NEARLY_ALL, harm: Floats | None = None
) -> dict[str, str] | None:
    """The labels that these requests have, and that set them apart from the others."""
    codes, texts = features.groups("replica_labels")
    having: dict[tuple[str, str], list[int]] = {}
    for code, text in enumerate(texts):
        for label in json.loads(text or "{}").items():
            having.setdefault(label, []).append(code)
    inside, outside = (
        np.bincount(codes[each], minlength=len(texts)) for each in (members, ~members)
    )
    found = {}
    for (key, value), own in having.items():
        if key in _NO_PLACE or inside[own].sum() < least * inside.sum():
            continue
        if harm is None:
            apart = outside[own].sum() <= (1 - least) * max(outside.sum(), inside.sum())
            apart &= outside[own].sum() < outside.sum() / 2
        else:
            apart = _stands_out(np.isin(codes, own), harm)
        if apart:
            found[key] = value
    return dict(sorted(found.items(), key=lambda label: label[0] not in _LABELS_FIRST)) or None


def spell_of(harm: Floats, scope: Flags) -> Flags:
    """The stretch of these requests in which the harm lies well above its level elsewhere."""
    among = np.flatnonzero(scope)
    levels, run = np.log1p(harm[among]), slice(0, len(among))
    background, during = 0.0, levels.mean()
    for _ in range(_REFINEMENTS):
        # A queue builds up slowly, so it begins well below its later level.
        run = best_run(levels - background - (during - background) * _ONSET_LEVEL)
        if run.stop - run.start in (0, len(among)):
            return scope
        background, during = np.delete(levels, run).mean(), levels[run].mean()
    inside = np.zeros(len(scope), bool)
    inside[among[run.start] : among[run.stop - 1] + 1] = True
    return inside


def period_of(ledger: Ledger, cause: Cause, rows: Rows, scope: Flags) -> Period:
    """`rows` were harmed, among the requests in `scope`."""
    features, among = ledger.features, np.flatnonzero(scope)
    since, until = _times_of_harm(ledger, cause, rows)
    _, starts, ends = merged(np.zeros(len(since), np.intp), since, until)
    quiet_ms = float(np.max(starts[1:] - ends[:-1], initial=0))
    first, last = features.began[0], features.began[-1]
    began, ended = float(starts[0]), float(ends[-1])
    # It is over once it has been quiet for longer than it ever was in between.
    if len(starts) < _FEWEST_SPELLS:
        quiet_ms = min(quiet_ms, median(ledger.expected_ms))
    ongoing = bool(last - ends[-1] <= _QUIET_FOR_GOOD * quiet_ms) and bool(ends[-1] > first)
    part = np.mean((features.ended[among] >= began) & (features.began[among] <= ended))
    # Harm that is spread evenly would seldom fall into so small a part of the period.
    by_chance = part ** max(len(starts), len(rows) / _SHARE_THEIR_LUCK)
    is_part = part <= _CLEARLY_A_PART and by_chance < _SELDOM
    return Period(began, ended, ongoing, bool(is_part))


def _times_of_harm(ledger: Ledger, cause: Cause, rows: Rows) -> tuple[Floats, Floats]:
    """For each request, a time during which its cause must have been at work."""
    features, gaps = ledger.features, ledger.features.gaps
    lost, early = ledger.claimed(cause.name), ledger.before_first_token[cause.name]
    first = known(features.began + features.ttft, features.began)
    # A long answer reaches far past both ends of what slowed it.
    since = np.where(2 * early >= lost, features.began, (first + features.ended - lost) / 2)
    until = since + lost
    decisive = np.flatnonzero(
        (2 * gaps.length >= lost[gaps.row]) & (2 * early < lost)[gaps.row] & ~np.isnan(gaps.start)
    )
    since[gaps.row[decisive]] = gaps.start[decisive]
    until[gaps.row[decisive]] = (gaps.start + gaps.length)[decisive]
    since[ledger.broken] = until[ledger.broken] = features.ended[ledger.broken]
    return np.maximum(since, features.began)[rows], np.minimum(until, features.ended)[rows]
