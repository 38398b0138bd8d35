"""Where and when a cause's harm lies, beside all the other requests."""

import json
from dataclasses import dataclass

import numpy as np
import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.case import TRAITS, Cause
from tailgate.diagnosis.features import FAILED_ON, Features
from tailgate.diagnosis.intervals import merged
from tailgate.diagnosis.ledger import Ledger
from tailgate.diagnosis.results import Where
from tailgate.diagnosis.statistics import (
    Flags,
    Floats,
    Rows,
    best_run,
    known,
    median,
)

_ON_FAILED_ATTEMPTS = ("retry", "rate_limited", "stall")
_REFINEMENTS = 3
_FEWEST_SPELLS = 3  # to show a rhythm
_NO_PLACE = ("rank", "kv_capacity")  # every server has the same ranks
_LABELS_FIRST = ("revision", "engine_version")


@dataclass(frozen=True)
class Period:
    since: float
    until: float
    ongoing: bool
    is_part: bool  # clearly less than the time that the records cover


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
    features: Features, members: Flags, least: float = 0.9, harm: Floats | None = None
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
        run = best_run(levels - background - (during - background) / 3)
        if run.stop - run.start in (0, len(among)):
            return scope
        background, during = np.delete(levels, run).mean(), levels[run].mean()
    inside = np.zeros(len(scope), bool)
    inside[among[run.start] : among[run.stop - 1] + 1] = True
    return inside


def period_of(ledger: Ledger, cause: Cause, rows: Rows, scope: Flags) -> Period:
    """`rows` were harmed, among the requests in `scope`."""
    features, among = ledger.features, np.flatnonzero(scope)
    since, until = _struck(ledger, cause, rows)
    _, starts, ends = merged(np.zeros(len(since), np.intp), since, until)
    quiet_ms = float(np.max(starts[1:] - ends[:-1], initial=0))
    first, last = features.began[0], features.began[-1]
    began, ended = float(starts[0]), float(ends[-1])
    # It is over once it has been quiet for longer than it ever was in between.
    if len(starts) < _FEWEST_SPELLS:
        quiet_ms = min(quiet_ms, median(ledger.expected_ms))
    ongoing = bool(last - ends[-1] <= 1.5 * quiet_ms) and bool(ends[-1] > first)
    part = np.mean((features.ended[among] >= began) & (features.began[among] <= ended))
    is_part = part <= 0.8 and part ** max(len(starts), len(rows) / 3) < 0.05
    return Period(began, ended, ongoing, bool(is_part))


def _struck(ledger: Ledger, cause: Cause, rows: Rows) -> tuple[Floats, Floats]:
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
