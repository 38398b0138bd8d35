"""Records under one request ID as a client's tries, and which of them the complaint is about.

What else went on while one request was open: other requests, and fleet events.

One request's stages, beside those of its peers.

All that `explain` says about an ID, for the terminal, JSON and the browser alike.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import msgspec
import polars as pl

from tailgate.config import ConfigError
from tailgate.config.units import parse_duration
from tailgate.diagnosis.results import NO_TIMESTAMPS, Explanation, is_made_up, timeless
from tailgate.diagnosis.tail import explain
from tailgate.frame import UNCACHED
from tailgate.record import FleetEvent, Record, format_time
from tailgate.report.find import LOOKED_BACK, Peers, events_around, frame_around, peers_of
from tailgate.store.records import RecordStore

_LONGEST_BACKOFF = timedelta(minutes=10)  # after that, the ID was merely used again
_MOST_TRIES = 20  # more than that, and the client sends one ID with everything
_NOT_THE_SYSTEMS_FAULT = ("ok", "client_error", "cancelled")


@dataclass(frozen=True)
class Try:
    record: Record
    start_ms: float  # from the start of the first try
    pause_ms: float | None  # since the try before ended; negative if that was still open


def ended_at(record: Record) -> datetime:
    return record.started_at + timedelta(milliseconds=record.total_ms or 0)


def ms_between(start: datetime, end: datetime) -> float:
    return (end - start) / timedelta(milliseconds=1)


def waited_ms(tries: Sequence[Try]) -> float:
    return max(each.start_ms + (each.record.total_ms or 0) for each in tries)


def calls_among(records: Sequence[Record]) -> list[list[Try]]:
    """Each call's tries, from records that are oldest first."""
    calls: list[list[Try]] = []
    latest: dict[str, list[Try]] = {}
    for record in records:
        # Without real times, nothing shows that one record followed another.
        shared_id = None if is_made_up(record.started_at) else record.request_id
        key = shared_id or record.record_id
        tries = latest.get(key)
        if tries and record.started_at - ended_at(tries[-1].record) <= _LONGEST_BACKOFF:
            start_ms = ms_between(tries[0].record.started_at, record.started_at)
            pause_ms = ms_between(ended_at(tries[-1].record), record.started_at)
            tries.append(Try(record, start_ms, pause_ms))
        else:
            latest[key] = [Try(record, 0.0, None)]
            calls.append(latest[key])
    apart = [[Try(each.record, 0.0, None)] for call in calls if call[_MOST_TRIES:] for each in call]
    return [call for call in calls if not call[_MOST_TRIES:]] + apart


def costliest(calls: Sequence[list[Try]]) -> Record:
    """Of the call that the system failed, or else took longest, the try that cost the most.

    A failed try also cost the pause after it.
    """
    tries = max(
        calls,
        key=lambda call: (call[-1].record.outcome not in _NOT_THE_SYSTEMS_FAULT, waited_ms(call)),
    )
    pauses = [max(0.0, each.pause_ms or 0) for each in tries[1:]] + [0.0]
    costs = [
        (each.record.total_ms or 0) + (pause if each.record.outcome != "ok" else 0)
        for each, pause in zip(tries, pauses, strict=True)
    ]
    return tries[costs.index(max(costs))].record


_LONG_PROMPT = 4  # times the usual uncached tokens
_FEWEST_LONG_TOKENS = 1000
_MOST_PROMPTS, _MOST_EVENTS = 3, 5

_ENDED = pl.col("started_at") + pl.duration(milliseconds=pl.col("total_ms").fill_null(0))


@dataclass(frozen=True)
class LongPrompt:
    record_id: str
    app: str | None
    uncached_tokens: int
    at_ms: float  # from the start of the request explained; negative if it came first


@dataclass(frozen=True, kw_only=True)
class Neighbours:
    """What else the request's replica did meanwhile."""

    requests: int
    most_at_once: int
    slow: int
    elsewhere: int  # on other replicas of the model
    slow_elsewhere: int
    long_prompts: list[LongPrompt]  # the longest
    long_prompt_count: int


def neighbours_of(record: Record, table: pl.DataFrame) -> Neighbours | None:
    """`table` is a diagnosis's."""
    if record.replica is None or is_made_up(record.started_at):
        return None
    start, end = record.started_at, ended_at(record)
    others = table.with_columns(ended=_ENDED, uncached=UNCACHED).filter(
        pl.col("record_id") != record.record_id, pl.col("started_at") <= end, start <= _ENDED
    )
    here = others.filter(pl.col("replica") == record.replica)
    elsewhere = others.filter(
        pl.col("replica") != record.replica, pl.col("model").eq_missing(record.model)
    )
    usual = table.select(UNCACHED.median()).item() or 0
    first_token = pl.col("started_at") + pl.duration(milliseconds=pl.col("ttft_ms"))
    long = here.filter(
        pl.col("uncached") >= max(_LONG_PROMPT * usual, _FEWEST_LONG_TOKENS),
        first_token.fill_null(pl.col("ended")) >= start,  # its prefill wasn't over yet
    )
    listed = long.top_k(_MOST_PROMPTS, by="uncached").sort("started_at")
    at_ms = (pl.col("started_at") - start).dt.total_milliseconds()
    return Neighbours(
        requests=here.height,
        most_at_once=_most_at_once(here),
        slow=int((here["harm"] > 0).sum()),
        elsewhere=elsewhere.height,
        slow_elsewhere=int((elsewhere["harm"] > 0).sum()),
        long_prompts=[
            LongPrompt(*row) for row in listed.select("record_id", "app", "uncached", at_ms).rows()
        ],
        long_prompt_count=long.height,
    )


def events_near(record: Record, events: list[FleetEvent]) -> list[FleetEvent]:
    """Those of its pool, and of the gateway as a whole."""
    start, end = record.started_at - LOOKED_BACK, ended_at(record) + LOOKED_BACK / 5
    near = [e for e in events if start <= e.at <= end and e.pool in (None, record.pool)]
    near = [e for e in near if e.kind != "joined" or e.replica == record.replica]
    near.sort(
        key=lambda e: (e.replica not in (None, record.replica), abs(e.at - record.started_at))
    )
    return sorted(near[:_MOST_EVENTS], key=lambda event: event.at)


def _most_at_once(requests: pl.DataFrame) -> int:
    sent = pl.col("started_at") + pl.duration(milliseconds=pl.col("wait_ms").fill_null(0))
    changes = pl.concat(
        [requests.select(at=sent, step=1), requests.select(at="ended", step=-1)],
    ).sort("at", "step")
    return changes.select(pl.col("step").cum_sum().max()).item() or 0


_OUTSIDE = "outside the gateway"
_GREW = 1.3  # times the peers' time
_FELT_SHARE = 0.1  # of the request's time


@dataclass(frozen=True)
class Stage:
    name: str
    start_ms: float
    ms: float
    is_part: bool = False  # lies within the stage before


def stages_of(record: Record) -> list[Stage]:
    lengths = {
        "upload": record.upload_ms,
        "gateway": record.gateway_ms,
        "wait for a slot": record.wait_ms,
        "failed attempts": record.retry_ms or None,
        "connect": record.connect_ms,
        "wait for first token": record.upstream_ttft_ms,
        "decode": record.decode_ms,
        "finish": record.finish_ms,
    }
    if record.ttft_ms is None and record.total_ms is not None:
        rest = record.total_ms - sum(length or 0 for length in lengths.values())
        was_sent = record.attempts or record.source == "import"
        lengths["upstream" if was_sent else "until the end"] = max(0.0, rest)
    elif record.ttft_ms is not None:  # another's log lacks some stages
        if record.upstream_ttft_ms is None:
            first = record.ttft_ms - sum(length or 0 for length in list(lengths.values())[:5])
            lengths["wait for first token"] = max(0.0, first)
        if record.decode_ms is None and record.total_ms is not None:
            lengths["decode"] = max(0.0, record.total_ms - record.ttft_ms - (record.finish_ms or 0))
    stages, at = [], 0.0
    for name, length in lengths.items():
        if length is None:
            continue
        stages.append(Stage(name, at, length))
        if name in ("wait for first token", "upstream"):
            if record.queue_ms is not None:
                stages.append(Stage("engine queue", at, record.queue_ms, is_part=True))
            if record.prefill_ms is not None:
                start = max(at, at + length - record.prefill_ms)
                start = start if record.ttft_ms is not None else at + (record.queue_ms or 0)
                stages.append(Stage("prefill", start, record.prefill_ms, is_part=True))
        at += length
    return stages


@dataclass(frozen=True)
class Step:
    stage: Stage
    peer: Stage | None
    grew: bool  # much of what the request took longer than its peers


@dataclass(frozen=True)
class Waterfall:
    steps: list[Step]
    total_ms: float
    scale_ms: float  # what a full bar stands for


def waterfall_of(
    record: Record, peer: Record | None = None, outside_ms: float | None = None
) -> Waterfall:
    own, total_ms = stages_of(record), record.total_ms or 0
    if outside_ms and outside_ms > 0:
        own.append(Stage(_OUTSIDE, total_ms, outside_ms))
        total_ms += outside_ms
    peers = {stage.name: stage for stage in stages_of(peer)} if peer else {}
    if record.ttft_ms is None and peer and peer.ttft_ms is not None:  # it never gave a token
        peers["upstream"] = peers.get("wait for first token") or Stage("", 0, peer.ttft_ms)
    steps = []
    for stage in own:
        usual = peers.get(stage.name)
        usual_ms = usual.ms if usual else 0
        comparable = stage.name == _OUTSIDE or usual or (peer and stage.name == "failed attempts")
        grew = stage.ms > max(_GREW * usual_ms, usual_ms + _FELT_SHARE * total_ms)
        steps.append(Step(stage, usual, bool(comparable and grew)))
    ends = [
        stage.start_ms + stage.ms for step in steps for stage in (step.stage, step.peer) if stage
    ]
    return Waterfall(steps, total_ms or 1, max(total_ms, *ends, 1e-3) if ends else 1)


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
