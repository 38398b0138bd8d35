"""From the findings of one look after another to incidents. No I/O and no clock.

An incident opens when two looks in a row agree on a fault, and closes once it has been quiet for a
while. All that must outlive a restart is in the incidents themselves.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, cast

import polars as pl
from msgspec.structs import replace

from tailgate.diagnosis.results import Finding, Gain
from tailgate.record import Incident
from tailgate.text import duration

QUIET = timedelta(seconds=70)  # without harm, after which an incident closes
SHORTEST_OPEN = timedelta(seconds=60)  # so that Prometheus scrapes it, and its alert fires
COMES_BACK = timedelta(minutes=30)  # a fault that returns sooner opens the same incident again
MOST_OPEN = 100
# A report is one chance to be wrong, and a week of looks is a thousand. So an incident takes more
# harm than a finding does. A request that lost as much time again as it should take has 1.
LEAST_HARM = 25.0

_STEADY = timedelta(seconds=15)  # by which two looks may differ on an onset
_SAME_ONSET = timedelta(seconds=60)
_FAR_WORSE = 2  # times the harm
_FOR_LACK_OF_A_CULPRIT = ("slow_replica", "fleet_slowdown", "stall", "unexplained")
_WORST_KEPT = 200  # requests
_WORTH_A_FIX = 0.9  # of a percentile

ENDED_AT = pl.col("started_at") + pl.duration(microseconds=1000 * pl.col("total_ms"))


@dataclass(frozen=True)
class Sighting:
    """A system finding of one look."""

    finding: Finding
    model: str | None
    victims: pl.DataFrame  # as in Diagnosis
    ongoing: bool
    gain: dict[str, Gain] | None  # over its own time, not the whole look

    @cached_property
    def began(self) -> datetime:
        return cast(datetime, self.finding.began)

    @cached_property
    def last_harm(self) -> datetime:
        return cast(datetime, self.victims.select(ENDED_AT.max()).item())

    @property
    def replica(self) -> str | None:
        return self.finding.where.replica

    @property
    def key(self) -> tuple[str | None, ...]:
        return self.model, self.finding.cause, self.replica


@dataclass(frozen=True)
class Look:
    since: datetime  # it read every request that began from here to `until`
    until: datetime
    sightings: Sequence[Sighting]


class Tracker:
    def __init__(self) -> None:
        self._last_seen: Sequence[Sighting] = ()

    def update(self, known: Iterable[Incident], look: Look) -> list[Incident]:
        """The incidents that this look opens or changes."""
        live = [each for each in known if look.until - (each.closed_at or look.until) < COMES_BACK]
        seen_before, self._last_seen = self._last_seen, look.sightings

        changed: list[Incident] = []
        told, news = [], []
        for seen in look.sightings:
            incident = next((each for each in live if _is_same(each, seen)), None)
            if incident and incident.closed_at is None:
                live.remove(incident)
                changed.append(_followed(incident, seen, look))
                told.append(seen)
            elif _agrees(seen, seen_before) and _proven_harm(seen, incident, look) >= LEAST_HARM:
                news.append((seen, incident))

        room = MOST_OPEN - sum(each.closed_at is None for each in (*live, *changed))
        for seen, closed in news:
            if any(_is_symptom(seen, root) for root in told):
                continue
            # The first looks know least, so a later one may give the same fault a better name.
            if misnamed := next((each for each in live if _is_renamed(each, seen)), None):
                live.remove(misnamed)
                incident = replace(misnamed, alert={}, announced=None, nameless="")
            elif closed in live:
                live.remove(incident := closed)
            elif (room := room - 1) >= 0:
                incident = _new(seen, look)
            else:
                continue
            changed.append(_followed(incident, seen, look))
            told.append(seen)

        unseen = (each for each in live if each.closed_at is None)
        changed += (replace(each, ended=each.ended or each.counted_until) for each in unseen)
        return [_closed_if_quiet(each, look.until) for each in changed]


def _is_same(incident: Incident, seen: Sighting) -> bool:
    return incident.cause == seen.finding.cause and _same_place(incident, seen)


def _agrees(seen: Sighting, before: Iterable[Sighting]) -> bool:
    """A real fault keeps its onset. An error at the edge of the records moves on with that edge."""
    return any(each.key == seen.key and abs(each.began - seen.began) <= _STEADY for each in before)


def _same_place(one: Incident | Sighting, other: Sighting) -> bool:
    """One look may name a replica where another can't tell."""
    return one.model == other.model and len({one.replica, other.replica} - {None}) <= 1


def _same_trouble(one: Incident | Sighting, other: Sighting) -> bool:
    return abs(one.began - other.began) <= _SAME_ONSET and _same_place(one, other)


def _is_renamed(incident: Incident, seen: Sighting) -> bool:
    return incident.closed_at is None and _same_trouble(incident, seen)


def _is_symptom(seen: Sighting, root: Sighting) -> bool:
    """A fault that fills the fleet brings queues and pauses with it. That is one page, not five."""
    harm, roots_harm = (each.victims["harm"].sum() for each in (seen, root))
    return _same_trouble(root, seen) and bool(harm < _FAR_WORSE * roots_harm)


def _proven_harm(seen: Sighting, closed: Incident | None, look: Look) -> float:
    """Of what is new since that incident closed."""
    victims = seen.victims.filter(ENDED_AT.gt(closed.closed_at)) if closed else seen.victims
    if seen.finding.cause in _FOR_LACK_OF_A_CULPRIT:
        # A request gets its record when it ends, so the culprit may be a neighbour still running.
        life = pl.duration(microseconds=1000 * pl.col("total_ms").median())
        victims = victims.filter(ENDED_AT + life <= look.until)
    return float(victims["harm"].sum())


def _new(seen: Sighting, look: Look) -> Incident:
    return Incident(
        incident_id=secrets.token_hex(6),
        cause=seen.finding.cause,
        model=seen.model,
        began=seen.began,
        opened_at=look.until,
        summary="",
        fix="",
    )


def _followed(incident: Incident, seen: Sighting, look: Look) -> Incident:
    found, victims = seen.finding, seen.victims
    worst = victims.sort("lost_ms", descending=True)["record_id"].head(_WORST_KEPT).to_list()
    if incident.began >= look.since and incident.closed_at is None:
        # All of it is in view, and this look knows more than the ones before.
        incident = replace(incident, began=seen.began, requests=0, lost_s=0.0, worst_records=[])
    elif incident.counted_until:
        victims = victims.filter(ENDED_AT.gt(incident.counted_until))
    earlier = incident.worst_records[: _WORST_KEPT // 2]
    incident = replace(
        incident,
        cause=found.cause,
        replica=found.where.replica or incident.replica,
        app=found.where.app,
        place=_place(found),
        ended=None if seen.ongoing else found.ended or seen.last_harm,
        closed_at=None,
        summary=found.summary,
        evidence=[found.evidence],
        fix=found.fix,
        requests=incident.requests + victims.height,
        lost_s=round(incident.lost_s + float(victims["lost_ms"].sum()) / 1000, 3),
        gain={name: asdict(gain) for name, gain in (seen.gain or {}).items()} or None,
        worst_records=list(dict.fromkeys(earlier + worst))[:_WORST_KEPT],
        counted_until=max(seen.last_harm, incident.counted_until or seen.last_harm),
    )
    return incident if incident.alert else replace(incident, alert=_first_words(incident, seen))


def _place(found: Finding) -> dict[str, Any]:
    where = found.where.to_json()
    return {key: name for key, name in where.items() if key not in ("from", "to", "model")}


def _first_words(incident: Incident, seen: Sighting) -> dict[str, str]:
    return {
        "replica": incident.replica or "",
        "app": incident.app or "",
        "summary": incident.summary,
        "fix": incident.fix,
        "gain": gain_in_words(seen.gain),
        "since": minute_in_words(incident.began),
    }


def _closed_if_quiet(incident: Incident, now: datetime) -> Incident:
    is_quiet = incident.ended is not None and now - incident.ended >= QUIET
    was_seen = now - incident.opened_at >= SHORTEST_OPEN
    return replace(incident, closed_at=now) if is_quiet and was_seen else incident


def gain_in_words(gain: dict[str, Gain] | None) -> str:
    """A sentence on the highest percentile that a fix would bring down, if there is one."""
    for name, each in sorted((gain or {}).items(), reverse=True):
        if each.without_ms <= _WORTH_A_FIX * each.now_ms:
            now, without = duration(each.now_ms), duration(each.without_ms)
            return f"Without the fault, {name.upper()} falls from {now} to about {without}."
    return ""


def minute_in_words(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
