"""All that `explain` says about an ID, for the terminal, JSON and the browser alike.

A record is one try. The tries of a client make a call, and the calls of one trace make an agent's
run. The verdict is about one try, which is set beside its peers and its neighbours on the replica.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any, Literal

import msgspec
import polars as pl

from tailgate.config.units import parse_duration
from tailgate.diagnosis.results import NO_TIMESTAMPS, Explanation, is_made_up, timeless
from tailgate.diagnosis.tail import attribute, explain
from tailgate.errors import ConfigError
from tailgate.frame import OK, UNCACHED, to_frame
from tailgate.record import FleetEvent, Record, format_time
from tailgate.report.find import (
    IS_HARMED,
    LOOKED_BACK,
    LOST_MS,
    STAGE_TIMES,
    events_around,
    frame_around,
    frame_around_all,
)
from tailgate.report.measures import ENDED_AT
from tailgate.store.records import RecordStore
from tailgate.text import counted

_TRACE_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")
_AROUND_AN_ID = " \"'`<>()[],;."  # as a chat or a log line leaves it
_LONGEST_BACKOFF = timedelta(minutes=10)  # after that, the ID was merely used again
_LEAVING_SHOWS_WITHIN = timedelta(seconds=1)  # a retry may arrive before its client is seen to go
_MOST_TRIES = 20  # more than that, and the client sends one ID with everything
_MOST_SHOWN = 20  # records
_MOST_STEPS = 100
_NEARLY = 0.95  # the client's clock and the gateway's don't start together
_NOT_THE_SYSTEMS_FAULT = ("ok", "client_error", "cancelled")

_MOST_PEERS, _FEWEST_PEERS = 30, 3
_SIMILAR = math.log(1.5)
_SIZE_WEIGHTS = {"input_tokens": 0.5, "output_tokens": 2}  # output sets most of the time

# On its stock flags vLLM counts no cached tokens, so the diagnosis works them out.
COMPUTED = pl.coalesce(pl.col("computed_tokens").round().cast(pl.Int64, strict=False), UNCACHED)
_LONG_PROMPT = 4  # times the usual uncached tokens
_FEWEST_LONG_TOKENS = 3000  # where most prompts are cached, the usual is next to none
_MOST_PROMPTS, _MOST_EVENTS = 3, 5
_LOOKED_AHEAD = timedelta(minutes=1)  # a fault is noticed some time after its first victim

_OUTSIDE = "outside the gateway"
_GREW = 1.3  # times the peers' time
_NOTICED_SHARE = 0.1  # of the request's time


@dataclass(frozen=True)
class Try:
    record: Record
    start_ms: float  # from the start of the first try
    pause_ms: float | None  # since the try before ended; negative if that was still open


@dataclass(frozen=True)
class Step:
    """One request of a run."""

    number: int
    record: Record
    start_ms: float  # from the start of the run
    gap_ms: float  # just before it, in which no request of the run was open
    cause: str | None  # if it was slow
    lost_ms: float | None  # if it was harmed


@dataclass(frozen=True)
class Run:
    steps: list[Step]

    @property
    def total_ms(self) -> float:
        return waited_ms(self.steps)

    @property
    def between_ms(self) -> float:
        return sum(step.gap_ms for step in self.steps)

    @property
    def shown(self) -> list[Step]:
        """All the steps, or of very many those that lost most, and then took longest."""
        ranked = sorted(
            self.steps, key=lambda s: (-(s.lost_ms or 0), -s.gap_ms - (s.record.total_ms or 0))
        )
        return sorted(ranked[:_MOST_STEPS], key=lambda step: step.number)

    def to_json(self) -> dict[str, Any]:
        steps = [
            {"record_id": s.record.record_id, "start_ms": s.start_ms, "gap_ms": s.gap_ms}
            | {"total_ms": s.record.total_ms, "cause": s.cause, "lost_ms": s.lost_ms}
            for s in self.steps
        ]
        return {"total_ms": self.total_ms, "between_ms": self.between_ms, "steps": steps}


@dataclass(frozen=True)
class Peers:
    count: int
    median: Record  # of each time by itself, so its stages add up only roughly
    description: str

    def to_json(self) -> dict[str, float | None]:
        return {"requests": self.count} | {name: getattr(self.median, name) for name in STAGE_TIMES}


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


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    records: Sequence[Record]  # that have the ID
    record: Record  # the one explained
    tries: list[Try]  # of its call, itself included
    run: Run | None  # if its call is one of several
    explanation: Explanation
    peers: Peers | None
    neighbours: Neighbours | None
    events: list[FleetEvent]
    client_ms: float | None
    client_timed: Literal["try", "call", "run"] | None  # what `client_ms` is taken to cover
    outside_ms: float | None  # negative if the client's time is below the gateway's

    @property
    def waited_ms(self) -> float:
        return waited_ms(self.tries)

    @property
    def shown(self) -> list[Record]:
        """The call explained, and the slowest records with the ID that its run doesn't show."""
        own = {each.record.record_id for each in self.tries}
        in_run = {step.record.record_id for step in self.run.steps} - own if self.run else set()
        rest = [record for record in self.records if record.record_id not in in_run]
        ranked = sorted(rest, key=lambda r: (r.record_id not in own, -(r.total_ms or 0)))
        chosen = {record.record_id for record in ranked[:_MOST_SHOWN]}
        return [record for record in rest if record.record_id in chosen]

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
            "client_timed": self.client_timed,
            "run": self.run and self.run.to_json(),
        }


def look_up(store: RecordStore, typed: str) -> tuple[str, list[Record]]:
    """The ID as it is stored, and its records. Tracing tools wrap a trace's in several ways."""
    any_id = typed.strip()
    spellings = (any_id, any_id.strip(_AROUND_AN_ID), *_TRACE_ID.findall(any_id.lower())[:1])
    for spelling in dict.fromkeys(spellings):
        if records := store.by_id(spelling):
            return spelling, records
    return any_id, []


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
    calls = _calls_among(records)
    record = _costliest(calls)
    run = _run_of(store, record)
    lost_ms = {step.record.record_id: step.lost_ms or 0 for step in run.steps} if run else {}
    asked = [call for call in calls if call[0].record.record_id in lost_ms]
    if asked and record.outcome == "ok":  # the longest step may be a long answer that ran well
        losses = [sum(lost_ms.get(each.record.record_id, 0) for each in call) for call in asked]
        record = _costliest([asked[losses.index(max(losses))]]) if any(losses) else record
    tries = _tries_of(store, record)

    timed, outside_ms, seen_ms = None, None, None
    if client_ms is not None and record.total_ms is not None:
        timed, inside_ms = _what_was_timed(client_ms, record, tries, run, len(asked) > 1)
        outside_ms = client_ms - inside_ms
        # Beyond a run's calls lies the agent's own work, so nothing is blamed for that time.
        if timed != "run" and outside_ms >= 0:
            seen_ms = record.total_ms + outside_ms

    frame = frame_around(store, record)
    events = events_around(store, frame)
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
        run=run,
        explanation=explanation,
        peers=_peers(record, explanation.table),
        neighbours=_neighbours(record, explanation.table),
        events=_events_near(record, events),
        client_ms=client_ms,
        client_timed=timed,
        outside_ms=outside_ms,
    )


def _what_was_timed(
    client_ms: float, record: Record, tries: list[Try], run: Run | None, asked_for_run: bool
) -> tuple[Literal["try", "call", "run"], float]:
    """What the client's time covers, and how long that took as the gateway saw it.

    An agent that has sent its next call has had its answer. So a time that reaches into a later
    call, or is as long as the run, is not this call's alone.
    """
    call_ms = waited_ms(tries)
    if run:
        starts = (ms_between(tries[0].record.started_at, s.record.started_at) for s in run.steps)
        goes_on = any(call_ms < start_ms < _NEARLY * client_ms for start_ms in starts)
        is_whole = client_ms >= max(_NEARLY * run.total_ms, (call_ms + run.total_ms) / 2)
        if asked_for_run or goes_on or is_whole:
            return "run", run.total_ms
    return ("call", call_ms) if client_ms >= call_ms else ("try", record.total_ms or 0)


def _without_nan(said: Explanation) -> Explanation:
    """A record with no token counts has no expected time, and JSON has no NaN."""
    unknown = (k for k, v in vars(said).items() if isinstance(v, float) and not math.isfinite(v))
    nones: dict[str, Any] = dict.fromkeys(unknown)
    return replace(said, **nones)


def _calls_among(records: Sequence[Record]) -> list[list[Try]]:
    """Each call's tries, from records that are oldest first."""
    calls: list[list[Try]] = []
    by_id: dict[str | None, list[list[Try]]] = {}
    for record in records:
        same_id = by_id.setdefault(record.request_id, [])
        recent = [call for call in same_id[-_MOST_TRIES:] if _repeats(record, call[-1].record)]
        if recent:
            tries = max(reversed(recent), key=lambda call: call[-1].record.outcome != "ok")
            start_ms = ms_between(tries[0].record.started_at, record.started_at)
            pause_ms = ms_between(ended_at(tries[-1].record), record.started_at)
            tries.append(Try(record, start_ms, pause_ms))
        else:
            calls.append([Try(record, 0.0, None)])
            same_id.append(calls[-1])
    apart = [[Try(each.record, 0.0, None)] for call in calls if call[_MOST_TRIES:] for each in call]
    return [call for call in calls if not call[_MOST_TRIES:]] + apart


def _repeats(record: Record, earlier: Record) -> bool:
    """A shared ID is not enough: the client must say so, or the earlier try must have failed."""
    pause = record.started_at - ended_at(earlier)
    if not record.request_id or is_made_up(record.started_at) or pause > _LONGEST_BACKOFF:
        return False
    if (record.client_retry or 0) > (earlier.client_retry or 0):
        return True
    overlap = _LEAVING_SHOWS_WITHIN if earlier.outcome == "cancelled" else timedelta()
    return earlier.outcome != "ok" and pause >= -overlap


def _costliest(calls: Sequence[list[Try]]) -> Record:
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


def _with_its_id(store: RecordStore, record: Record) -> list[Record]:
    found = store.by_id(record.request_id) if record.request_id else []
    return [other for other in found if other.request_id == record.request_id]


def _tries_of(store: RecordStore, record: Record) -> list[Try]:
    """Also when the ID asked for was that of one try alone."""
    for tries in _calls_among(_with_its_id(store, record)):
        if any(each.record.record_id == record.record_id for each in tries):
            return tries
    return [Try(record, 0.0, None)]


def _run_of(store: RecordStore, record: Record) -> Run | None:
    """The calls of its trace, or else a few that came together under its request ID."""
    traced = store.by_id(record.trace_id) if record.trace_id else []
    records = [other for other in traced if other.trace_id == record.trace_id]
    if len(_calls_among(records)) < 2:
        first, last = record.started_at - _LONGEST_BACKOFF, ended_at(record) + _LONGEST_BACKOFF
        records = [r for r in _with_its_id(store, record) if first <= r.started_at <= last]
        records = [] if records[_MOST_TRIES:] else records
    is_among = any(other.record_id == record.record_id for other in records)
    if not is_among or len(_calls_among(records)) < 2 or is_made_up(records[0].started_at):
        return None

    frame = frame_around_all(store, to_frame(records))
    table = attribute(frame, events_around(store, frame)).select("record_id", "cause", LOST_MS)
    verdicts = {record_id: verdict for record_id, *verdict in table.iter_rows()}
    steps, busy_until_ms = [], 0.0
    for number, each in enumerate(records, start=1):
        start_ms = ms_between(records[0].started_at, each.started_at)
        gap_ms = max(0.0, start_ms - busy_until_ms)
        steps.append(Step(number, each, start_ms, gap_ms, *verdicts[each.record_id]))
        busy_until_ms = max(busy_until_ms, start_ms + (each.total_ms or 0))
    return Run(steps)


def _peers(record: Record, table: pl.DataFrame) -> Peers | None:
    """The healthy requests of its model that did about as much work."""
    alike = table.filter(
        pl.col("record_id") != record.record_id,
        OK,
        pl.col("total_ms").is_not_null(),
        *(pl.col(name).eq_missing(getattr(record, name)) for name in ("model", "stream")),
    )
    healthy = alike.filter(~IS_HARMED)
    alike = healthy if healthy.height >= _FEWEST_PEERS else alike
    if alike.is_empty():
        return None
    apart = [
        (pl.col(name).log1p() - math.log1p(size)).abs().fill_null(math.inf) * weight
        for name, weight in _SIZE_WEIGHTS.items()
        if (size := getattr(record, name)) and size > 0
    ]
    nearest = alike.with_columns(apart=pl.max_horizontal(apart) if apart else pl.lit(0.0)).sort(
        "apart", (pl.col("started_at") - record.started_at).abs()
    )
    similar = nearest.filter(pl.col("apart") <= _SIMILAR).head(_MOST_PEERS)
    peers = similar if similar.height >= _FEWEST_PEERS else nearest.head(_FEWEST_PEERS)
    times = peers.select(pl.col(STAGE_TIMES).median()).row(0, named=True)
    median = msgspec.structs.replace(record, **times)
    sizes = ", ".join(
        f"{size:,.0f} tokens {way}"
        for name, way in zip(_SIZE_WEIGHTS, ("in", "out"), strict=True)
        if (size := peers.select(pl.col(name).median()).item()) is not None
    )
    kind = "similar request" if peers is similar else "nearest request"
    words = f"the median of {counted(peers.height, kind)} of this model"
    return Peers(peers.height, median, words + (f" ({sizes})" if sizes else ""))


def is_long_prompt(table: pl.DataFrame) -> pl.Expr:
    usual = table.select(COMPUTED.median()).item() or 0
    return COMPUTED.ge(max(_LONG_PROMPT * usual, _FEWEST_LONG_TOKENS)).fill_null(False)


def _neighbours(record: Record, table: pl.DataFrame) -> Neighbours | None:
    if record.replica is None or is_made_up(record.started_at):
        return None
    start, end = record.started_at, ended_at(record)
    others = table.with_columns(ended=ENDED_AT, uncached=COMPUTED).filter(
        pl.col("record_id") != record.record_id, pl.col("started_at") <= end, start <= ENDED_AT
    )
    here = others.filter(pl.col("replica") == record.replica)
    elsewhere = others.filter(
        pl.col("replica") != record.replica, pl.col("model").eq_missing(record.model)
    )
    first_token = pl.col("started_at") + pl.duration(milliseconds=pl.col("ttft_ms"))
    long = here.filter(
        is_long_prompt(table),
        first_token.fill_null(pl.col("ended")) >= start,  # its prefill wasn't over yet
    )
    listed = long.top_k(_MOST_PROMPTS, by="uncached").sort("started_at")
    at_ms = (pl.col("started_at") - start).dt.total_milliseconds()
    return Neighbours(
        requests=here.height,
        most_at_once=_most_at_once(here),
        slow=here.filter(IS_HARMED).height,
        elsewhere=elsewhere.height,
        slow_elsewhere=elsewhere.filter(IS_HARMED).height,
        long_prompts=[
            LongPrompt(*row) for row in listed.select("record_id", "app", "uncached", at_ms).rows()
        ],
        long_prompt_count=long.height,
    )


def _events_near(record: Record, events: list[FleetEvent]) -> list[FleetEvent]:
    """Those of its pool, and of the gateway as a whole."""
    start, end = record.started_at - LOOKED_BACK, ended_at(record) + _LOOKED_AHEAD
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


@dataclass(frozen=True)
class Stage:
    name: str
    start_ms: float
    ms: float
    is_part: bool = False  # lies within the stage before


@dataclass(frozen=True)
class StageRow:
    stage: Stage
    peer: Stage | None
    grew: bool  # it holds much of the time by which the request took longer than its peers


@dataclass(frozen=True)
class Waterfall:
    rows: list[StageRow]
    total_ms: float
    scale_ms: float  # what a full bar stands for


def waterfall_of(
    record: Record, peer: Record | None = None, outside_ms: float | None = None
) -> Waterfall:
    own, total_ms = _stages(record), record.total_ms or 0
    if outside_ms and outside_ms > 0:
        own.append(Stage(_OUTSIDE, total_ms, outside_ms))
        total_ms += outside_ms
    peers = {stage.name: stage for stage in _stages(peer)} if peer else {}
    if record.ttft_ms is None and peer and peer.ttft_ms is not None:  # it never gave a token
        peers["upstream"] = peers.get("wait for first token") or Stage("", 0, peer.ttft_ms)
    rows = []
    for stage in own:
        usual = peers.get(stage.name)
        usual_ms = usual.ms if usual else 0
        comparable = stage.name == _OUTSIDE or usual or (peer and stage.name == "failed attempts")
        grew = stage.ms > max(_GREW * usual_ms, usual_ms + _NOTICED_SHARE * total_ms)
        rows.append(StageRow(stage, usual, bool(comparable and grew)))
    ends = [stage.start_ms + stage.ms for row in rows for stage in (row.stage, row.peer) if stage]
    return Waterfall(rows, total_ms or 1, max(total_ms, *ends, 1e-3) if ends else 1)


def _stages(record: Record) -> list[Stage]:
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
    elif record.ttft_ms is not None:  # an imported log lacks some stages
        if record.upstream_ttft_ms is None:
            earlier = takewhile(lambda name: name != "wait for first token", lengths)
            first = record.ttft_ms - sum(lengths[name] or 0 for name in earlier)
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


def ended_at(record: Record) -> datetime:
    return record.started_at + timedelta(milliseconds=record.total_ms or 0)


def ms_between(start: datetime, end: datetime) -> float:
    return (end - start) / timedelta(milliseconds=1)


def waited_ms(parts: Sequence[Try] | Sequence[Step]) -> float:
    return max(each.start_ms + (each.record.total_ms or 0) for each in parts)
