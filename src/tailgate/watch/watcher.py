"""One look: read the latest minutes, diagnose them beside a healthy past, and save the incidents.

Each look reads its minutes anew, so records that come late are still seen, and a restart loses
nothing. Every call blocks, and may raise StoreError.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import cast

import msgspec
import polars as pl
from cachetools import LRUCache

from tailgate.diagnosis import policy
from tailgate.diagnosis.findings import gains
from tailgate.diagnosis.results import Finding, Gain
from tailgate.diagnosis.tail import NEEDED_COLUMNS, diagnose
from tailgate.frame import OK, SYNTHETIC
from tailgate.record import FleetEvent, Incident
from tailgate.report.contents import SMALLEST_GROUP, Pseudonyms
from tailgate.report.find import history_before, stand_in_for_counts
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.watch.incidents import ENDED_AT, Look, Sighting, Tracker, gain_in_words

WINDOW = timedelta(minutes=10)
MOST_IN_WINDOW = 20_000  # requests; a busier fleet gets a shorter window
LONGEST_CATCH_UP = timedelta(hours=6)
NEW_NORMAL = timedelta(hours=24)  # an older incident no longer keeps its healthy past
LEASE_S = 45

_WINDOW_STEP_S = 300  # its start moves in steps, so that the past is seldom read again
_OF_EACH_MODEL = 2000  # requests that a quiet model keeps beside a busy one
_OF_THE_PAST = 3000  # requests of each model
_LONGEST_STEP = timedelta(minutes=2)  # while catching up
_REMEMBERED = timedelta(days=7)  # as far back as the past reaches
_AFTERMATH = timedelta(seconds=30)
_EVENTS_BEFORE = timedelta(minutes=10)  # a replica that joined just before is still cold
_NO_TRAFFIC = timedelta(minutes=5)  # after which nothing is said to go on
_FEWEST_FOR = {"p95": 100, "p99": 500}  # requests, or a percentile is one request's own time
_SHOWN = "shown"


class Watcher:
    def __init__(self, store: RecordStore) -> None:
        self.incidents: list[Incident] = []  # of the last days, as the store has them
        self.models: list[str | None] = []  # that have had requests lately
        self.sightings: list[Sighting] = []  # of the last look
        self.has_lease = self.is_behind = False
        self._store, self._name, self._tracker = store, secrets.token_hex(8), Tracker()
        self._step = _LONGEST_STEP
        self._columns = [*NEEDED_COLUMNS, "prefix"]
        self._pasts = LRUCache[tuple[str | None, datetime], pl.DataFrame](policy.MOST_MODELS)

    def look(self, now: datetime) -> list[tuple[Incident | None, Incident]]:
        """Each incident that changed, before and after.

        It only reads them while another `watch` has the lease, as during a rolling update.
        """
        self.has_lease = self._store.take_lease(self._name, LEASE_S)
        self.incidents = self._store.incidents(since=now - _REMEMBERED)
        self.is_behind = False
        if not self.has_lease:
            return []
        until, newest = self._next_step(now)
        since, recent = self._recent(until)
        self.models = [model for model, _ in _models(recent)]
        frame = self._with_past(recent, since, until)
        events = self._store.events(since - _EVENTS_BEFORE, until)
        self.sightings = list(_sightings(frame, events, until))
        if recent.height >= MOST_IN_WINDOW:
            since = recent["started_at"][-MOST_IN_WINDOW]
        self._step = min(_LONGEST_STEP, (until - since) / 2)

        told = (each.ended + _AFTERMATH for each in self.incidents if each.closed_at and each.ended)
        look = Look(max((since, *told)), until, self.sightings)
        changed = self._tracker.update(self.incidents, look)
        if not all(each.nameless for each in changed):
            changed = _with_nameless(changed, frame, events, until)
        before = {each.incident_id: each for each in self.incidents}
        self.save(changed, newest)
        self.is_behind = until < now
        return [(before.get(each.incident_id), each) for each in changed]

    def save(self, changed: Sequence[Incident], watched_until: datetime | None = None) -> None:
        self._store.save_incidents(changed, watched_until, self._name)
        by_id = {each.incident_id: each for each in (*self.incidents, *changed)}
        self.incidents = list(by_id.values())

    def stop(self) -> None:
        self._store.take_lease(self._name, 0)

    def _next_step(self, now: datetime) -> tuple[datetime, datetime]:
        """The end of this look, and how far the records have then been seen.

        That mark never passes the newest record. After an outage the gateways send what they have
        kept, and the looks follow at that pace.
        """
        watched = self._store.watched()
        mark = min(now, max(watched[0], now - LONGEST_CATCH_UP)) if watched else now - self._step
        after = mark + timedelta(microseconds=1)
        unseen = self._store.period(Selection(since=after, until=now))
        if unseen is None:
            return now, mark
        until = min(now, unseen[0] + self._step)
        return until, min(until, unseen[1])

    def _recent(self, until: datetime) -> tuple[datetime, pl.DataFrame]:
        steps = (until - WINDOW).timestamp() // _WINDOW_STEP_S
        window = Selection(since=datetime.fromtimestamp(steps * _WINDOW_STEP_S, UTC), until=until)
        parts = [self._store.frame(window, self._columns, MOST_IN_WINDOW)]
        if parts[0].height == MOST_IN_WINDOW:
            earlier = replace(window, until=parts[0]["started_at"][0])
            for model, count in _models(parts[0]):
                if model is not None and count < _OF_EACH_MODEL:
                    own = replace(earlier, model=model)
                    parts.append(self._store.frame(own, self._columns, _OF_EACH_MODEL - count))
        return cast(datetime, window.since), pl.concat(parts).sort("started_at")

    def _with_past(self, recent: pl.DataFrame, since: datetime, until: datetime) -> pl.DataFrame:
        # As in a report, a load test is judged only where there is no real traffic.
        real = (~SYNTHETIC).sum().over("model") >= policy.FEWEST_REQUESTS
        parts = [recent.with_columns((~SYNTHETIC | ~real).alias(_SHOWN))]
        for model in self.models:
            past = self._past(model, since, until)
            parts.append(past.with_columns(pl.lit(False).alias(_SHOWN)))
        frame = pl.concat(parts).filter(~self._in_closed_incident(parts))
        if not stand_in_for_counts(frame["cached_tokens"]):
            frame = frame.drop("prefix")
        return frame.sort("started_at", maintain_order=True).rechunk()

    def _past(self, model: str | None, since: datetime, until: datetime) -> pl.DataFrame:
        """From before any fault that goes on, or a long one would come to look healthy."""
        onsets = (
            each.began
            for each in self.incidents
            if each.model == model and each.closed_at is None and until - each.began < NEW_NORMAL
        )
        key = model, min((since, *onsets))
        if key not in self._pasts:
            for stale in [other for other in self._pasts if other[0] == model]:
                del self._pasts[stale]
            past = history_before(self._store, key[1], [model], self._columns, _OF_THE_PAST)
            self._pasts[key] = past.filter(pl.col("model").eq_missing(model))
        return self._pasts[key]

    def _in_closed_incident(self, parts: Sequence[pl.DataFrame]) -> pl.Expr:
        """What has been told is left out. It is no healthy past, and no news either."""
        first = min((part["started_at"][0] for part in parts if part.height), default=None)
        inside = (
            pl.col("model").eq_missing(each.model)
            & ENDED_AT.ge(each.began)
            & (pl.col("started_at") <= each.ended + _AFTERMATH)
            for each in self.incidents
            if first and each.closed_at and each.ended and each.closed_at >= first
        )
        return pl.any_horizontal(pl.lit(False), *inside).fill_null(False)


def _models(frame: pl.DataFrame) -> list[tuple[str | None, int]]:
    """The busiest, with their counts. A name that a client made up has no pool, and no past."""
    served = frame.filter(pl.col("outcome").ne_missing("rejected") | pl.col("pool").is_not_null())
    counts = served["model"].value_counts(sort=True).head(policy.MOST_MODELS)
    return cast(list[tuple[str | None, int]], counts.rows())


def _sightings(
    frame: pl.DataFrame, events: Sequence[FleetEvent], until: datetime
) -> Iterator[Sighting]:
    if not frame[_SHOWN].any():
        return
    diagnosis = diagnose(frame, events, pl.col(_SHOWN))
    for found, victims in zip(diagnosis.findings, diagnosis.victims, strict=True):
        if found.kind == "system":
            model = victims["model"].value_counts(sort=True)["model"][0]
            theirs = diagnosis.table.filter(pl.col("model").eq_missing(model))
            has_traffic = until - theirs.select(ENDED_AT.max()).item() < _NO_TRAFFIC
            gain = _gain(found, victims, theirs)
            yield Sighting(found, model, victims, found.ongoing and has_traffic, gain)


def _gain(found: Finding, victims: pl.DataFrame, table: pl.DataFrame) -> dict[str, Gain] | None:
    """A fault of the last seconds hardly moves the percentiles of ten minutes, so take its own."""
    during = table.filter(OK, ENDED_AT.ge(found.began), pl.col("total_ms").is_not_null())
    if found.ended:
        during = during.filter(pl.col("started_at") <= found.ended)
    lost = victims.select("record_id", its_ms="lost_ms")
    total = pl.col("total_ms")
    without = pl.max_horizontal(
        total - pl.col("its_ms").fill_null(0), pl.min_horizontal(total, "expected_ms")
    )
    times = during.join(lost, "record_id", "left").select(total, without=without)
    return gains(times["total_ms"].to_numpy(), times["without"].to_numpy())


def _with_nameless(
    incidents: Sequence[Incident],
    frame: pl.DataFrame,
    events: Sequence[FleetEvent],
    until: datetime,
) -> list[Incident]:
    """As in an aggregate-only report, the names are replaced before the diagnosis is made."""
    names = Pseudonyms()
    hidden = names.frame(frame)
    sightings = list(_sightings(hidden, names.events(events), until))

    def nameless(incident: Incident) -> str:
        model = incident.model and names.of("model", incident.model)
        replica = incident.replica and names.of("replica", incident.replica)
        for seen in sightings:
            if seen.key == (model, incident.cause, replica):
                return _disclosed(seen, hidden)
        return "The link has the place and the fix."

    return [
        each if each.nameless else msgspec.structs.replace(each, nameless=nameless(each))
        for each in incidents
    ]


def _disclosed(seen: Sighting, frame: pl.DataFrame) -> str:
    found = seen.finding
    requests = frame.filter(pl.col("model").eq_missing(seen.model), ENDED_AT.ge(seen.began)).height
    gain = {
        name: each
        for name, each in (seen.gain or {}).items()
        if requests >= _FEWEST_FOR[name] and found.requests >= SMALLEST_GROUP
    }
    summary = f"{found.summary[:1].upper()}{found.summary[1:]}."
    return " ".join(filter(None, (summary, found.fix, gain_in_words(gain))))
