"""All that `explain` says about an ID, for the terminal, JSON and the browser alike."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec

from tailgate.config import ConfigError
from tailgate.config.units import parse_duration
from tailgate.diagnosis.made_up_times import NO_TIMESTAMPS, is_made_up, timeless
from tailgate.diagnosis.results import Explanation
from tailgate.diagnosis.tail import explain
from tailgate.record import FleetEvent, Record, format_time
from tailgate.store.records import RecordStore
from tailgate.views.request_neighbours import Neighbours, events_near, neighbours_of
from tailgate.views.request_peers import Peers, peers_of
from tailgate.views.request_surroundings import events_around, frame_around
from tailgate.views.request_tries import Try, calls_among, costliest, waited_ms

_MOST_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    records: Sequence[Record]  # that have the ID
    record: Record  # the one explained
    tries: list[Try]  # of its call, itself included
    explanation: Explanation
    peers: Peers | None
    neighbours: Neighbours | None
    events: list[FleetEvent]
    client_ms: float | None
    outside_ms: float | None  # negative if the client's time is below the gateway's

    @property
    def waited_ms(self) -> float:
        return waited_ms(self.tries)

    @property
    def shown(self) -> list[Record]:
        """All the records, or of very many the call explained and the slowest others."""
        own = {each.record.record_id for each in self.tries}
        ranked = sorted(self.records, key=lambda r: (r.record_id not in own, -(r.total_ms or 0)))
        chosen = {record.record_id for record in ranked[:_MOST_SHOWN]}
        return [record for record in self.records if record.record_id in chosen]

    def to_json(self) -> dict[str, Any]:
        said = self.explanation
        tries = [
            {"record_id": t.record.record_id, "start_ms": t.start_ms, "pause_ms": t.pause_ms}
            for t in self.tries
        ]
        return {
            "records": [record.to_json() for record in self.records],
            "record_id": self.record.record_id,
            "verdict": said.verdict,
            "headline": said.headline,
            "findings": [finding.to_json() for finding in said.findings],
            "blind_spots": [asdict(spot) for spot in said.blind_spots],
            "expected_ms": said.expected_ms,
            "expected_ttft_ms": said.expected_ttft_ms,
            "expected_tpot_ms": said.expected_tpot_ms,
            "healthy_ms": said.healthy_ms,
            "claims_ms": said.claims_ms,
            "peers": self.peers and self.peers.to_json(),
            "neighbours": self.neighbours and asdict(self.neighbours),
            "events": [msgspec.structs.asdict(e) | {"at": format_time(e.at)} for e in self.events],
            "tries": tries,
            "waited_ms": None if self.record.total_ms is None else self.waited_ms,
            "client_ms": self.client_ms,
            "outside_ms": self.outside_ms,
        }


def parse_client_ms(text: str) -> float:
    """Milliseconds, unless it has a unit. Raises ConfigError."""
    with suppress(ValueError):
        text = text.strip()
        return 1000 * parse_duration(text) if text[-1:].isalpha() else parse_duration(text)
    raise ConfigError(f"{text[:60]!r} is no time; write milliseconds, as in 8500, or 8.5s")


def no_such_id(store: RecordStore, any_id: str) -> str:
    return (
        f"no record in {store.name} has the ID {any_id[:200]!r}. A record appears within 2 s of "
        "its request's end, and is kept for records.retention"
    )


def inquire(store: RecordStore, records: Sequence[Record], client_ms: float | None) -> Inquiry:
    """`records` are those that have the ID, oldest first."""
    record = costliest(calls_among(records))
    tries = _tries_of(store, record)
    outside_ms = None if client_ms is None else _outside(client_ms, record, tries)
    frame = frame_around(store, record)
    events = events_around(store, frame)
    seen_ms = None
    if outside_ms is not None and outside_ms >= 0:
        seen_ms = (record.total_ms or 0) + outside_ms
    explanation = _without_nan(explain(record.record_id, frame, events, seen_ms))
    if is_made_up(record.started_at):
        explanation = replace(
            explanation,
            findings=[timeless(finding) for finding in explanation.findings],
            blind_spots=[NO_TIMESTAMPS, *explanation.blind_spots],
        )
    return Inquiry(
        records=records,
        record=record,
        tries=tries,
        explanation=explanation,
        peers=peers_of(record, explanation.table),
        neighbours=neighbours_of(record, explanation.table),
        events=events_near(record, events),
        client_ms=client_ms,
        outside_ms=outside_ms,
    )


def _without_nan(said: Explanation) -> Explanation:
    """A record with no token counts has no expected time, and JSON has no NaN."""
    unknown = (k for k, v in vars(said).items() if isinstance(v, float) and not math.isfinite(v))
    nones: dict[str, Any] = dict.fromkeys(unknown)
    return replace(said, **nones)


def _tries_of(store: RecordStore, record: Record) -> list[Try]:
    """Also when the ID asked for was that of one try alone."""
    repeats = store.by_id(record.request_id) if record.request_id else []
    for tries in calls_among([r for r in repeats if r.request_id == record.request_id]):
        if any(each.record.record_id == record.record_id for each in tries):
            return tries
    return [Try(record, 0.0, None)]


def _outside(client_ms: float, record: Record, tries: list[Try]) -> float | None:
    """A client's time covers all of its tries, unless it is too short for that."""
    if record.total_ms is None:
        return None
    return client_ms - (waited_ms(tries) if client_ms >= waited_ms(tries) else record.total_ms)
