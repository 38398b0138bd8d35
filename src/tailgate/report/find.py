"""Finding requests by time, user or session, with those that were harmed most first.

Harm shows only against a request's neighbours and its model's healthy past. So a search reads the
requests that match, then a bounded part of the store around them, and diagnoses both together.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, tzinfo
from itertools import product
from typing import Any

import polars as pl

from tailgate.diagnosis.features import MOST_PREFIXES
from tailgate.diagnosis.results import FIRST_REAL, HAS_REAL_TIME, is_made_up
from tailgate.diagnosis.tail import NEEDED_COLUMNS, attribute
from tailgate.errors import ConfigError
from tailgate.frame import OK, SCHEMA, to_frame
from tailgate.record import FleetEvent, Record, format_time
from tailgate.report.measures import ENDED_AT
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import counted, duration
from tailgate.times import Span, is_range, parse_search, zone_name

STAGE_TIMES = (
    *("upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms", "upstream_ttft_ms"),
    *("queue_ms", "prefill_ms", "ttft_ms", "decode_ms", "tpot_ms", "finish_ms", "total_ms"),
)
COLUMNS = list(dict.fromkeys((*NEEDED_COLUMNS, *STAGE_TIMES)))
IS_HARMED = pl.col("harm") > 0
LOST_MS = pl.when(IS_HARMED).then("lost_ms")
ORDERS = {
    "started": pl.col("started_at"),
    "total": pl.col("total_ms"),
    "lost": LOST_MS,
    "ttft": pl.col("ttft_ms"),
    "tokens": pl.col("output_tokens"),
    "replica": pl.col("replica"),
    "app": pl.col("app"),
}
WINDOW_S = 30  # before and after a time that is searched for
LOOKED_BACK = timedelta(minutes=5)  # for fleet events

# What is read, in requests: of those that match, and of the others around them.
_MOST_SEARCHED = 100_000  # Two searches and a report at once must fit the UI's 2 GiB.
_DURING, _BEFORE, _AFTER = 3000, 2000, 700
_MOST_DURING = 20_000  # beside several requests
_FEWEST_OF_A_MODEL = 1000
_MOST_MODELS = 20
_NAMES_FROM, _MOST_NAMES = 10_000, 200
# The latest requests may all lie inside a long incident, so samples are read from further back.
_FURTHER_BACK = (timedelta(hours=1), timedelta(hours=6), timedelta(hours=18))
_SAMPLE_SHARE = 0.1  # of the latest requests
_OLDEST = timedelta(days=7)
_MOSTLY_UNCOUNTED = 0.8
_INSTANT = timedelta(microseconds=1)

# What sets a request apart: a share of its own time, or so many times its model's median.
_NOTICED_SHARE = 0.15
_UNUSUAL = {"ttft_ms": 2, "tpot_ms": 1.5, "input_tokens": 3, "output_tokens": 2, "total_ms": 2}
_SILENCE = 10  # times its own usual gap between tokens
_FEWEST_FOR_A_MEDIAN = 5

_NO_TIME = "no time"  # in place of one that was made up, as a log had none
_FINGERPRINT = re.compile(r"[0-9a-f]{24}")

# Gives a user's or session's name as each store has it. Raises ConfigError if a key is missing.
Fingerprinter = Callable[[str], Iterable[str | None]]
Medians = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Search:
    span: Span | None  # they were open at some time in it; None to go by the selection alone
    selection: Selection  # with the user and the session as typed: names or fingerprints
    limit: int
    offset: int = 0
    order: str = ""  # a key of ORDERS, after a minus if it descends; by harm if empty


@dataclass(frozen=True)
class Match:
    record: Record
    marks: list[str]
    cause: str | None = None  # the main one, if it was harmed
    lost_ms: float | None = None  # beyond its healthy time, if it was harmed

    def to_json(self) -> dict[str, Any]:
        added = {"marks": self.marks, "cause": self.cause, "lost_ms": self.lost_ms}
        return self.record.to_json() | added


@dataclass(frozen=True, kw_only=True)
class Found:
    searched: Span | None
    zone: tzinfo
    summary: str
    count: int = 0
    harmed: int = 0
    matches: list[Match] = field(default_factory=list)
    times_made_up: bool = False  # some of them are from a log without timestamps
    extent: Span | None = None  # from the first start to the last end
    table: pl.DataFrame | None = None  # the diagnosis's, which also holds their neighbours
    events: list[FleetEvent] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        start, end = map(format_time, self.searched) if self.searched else (None, None)
        return {
            "from": start,
            "to": end,
            "zone": zone_name(self.zone),
            "requests": self.count,
            "harmed": self.harmed,
            "summary": self.summary,
            "times_made_up": self.times_made_up,
            "records": [match.to_json() for match in self.matches],
        }


def span_around(text: str, window_s: float | None, zone: tzinfo, now: datetime) -> Span:
    """A range is widened only if a window is given. Raises ConfigError."""
    start, end = parse_search(text, zone, now)
    usual_s = 0 if is_range(text) else WINDOW_S
    window = timedelta(seconds=usual_s if window_s is None else window_s)
    return Span(start - window, end + window)


def find_requests(
    store: RecordStore, search: Search, zone: tzinfo, fingerprint: Fingerprinter
) -> Found:
    selections, no_key = _as_stored(search.selection, fingerprint)
    found = pl.concat(_matching(store, search.span, each, _MOST_SEARCHED) for each in selections)
    if found.is_empty():
        summary = _why_nothing(store, search, zone)
        if no_key:
            raise no_key
        return Found(searched=search.span, zone=zone, summary=summary)

    frame = frame_around_all(store, found)
    events = events_around(store, frame)
    table = attribute(frame, events)
    ranked = _ordered(table.join(found.select("record_id"), "record_id", "semi"), search.order)
    matches = judged(store, ranked["record_id"].slice(search.offset, search.limit), table)
    extent, harmed = extent_of(found), ranked.filter(IS_HARMED).height
    summary = _summary(found["started_at"].sort(), harmed, search, zone)
    return Found(
        searched=search.span,
        zone=zone,
        summary=summary + (f" Some may be missing, as {no_key}." if no_key else ""),
        count=ranked.height,
        harmed=harmed,
        matches=matches,
        times_made_up=is_made_up(extent.start),
        extent=extent,
        table=table,
        events=events,
    )


def _as_stored(
    selection: Selection, fingerprint: Fingerprinter
) -> tuple[list[Selection], ConfigError | None]:
    """A name is also tried as it is, which is how an export may have held it."""
    spellings, no_key = [], None
    for name in (selection.user, selection.session):
        spellings.append({name})
        try:
            spellings[-1].update(fingerprint(name) if name else ())
        except ConfigError as error:
            no_key = no_key if _FINGERPRINT.fullmatch(name or "") else error
    return [replace(selection, user=u, session=s) for u, s in product(*spellings)], no_key


def _matching(
    store: RecordStore, span: Span | None, selection: Selection, most: int
) -> pl.DataFrame:
    if span is None:
        return store.frame(selection, COLUMNS, most)
    since, until = span.start + _INSTANT, span.end + _INSTANT
    since, until = max(since, selection.since or since), min(until, selection.until or until)
    began = store.frame(replace(selection, since=since, until=until), COLUMNS, most)
    if began.height < most:
        began = pl.concat([store.overlapping(span.start, span.start, selection, COLUMNS), began])
    return began.filter(HAS_REAL_TIME)


def _ordered(table: pl.DataFrame, order: str) -> pl.DataFrame:
    """Harm is against a request's own healthy time, so a long job that ran well has none."""
    table = table.sort("harm", LOST_MS, "total_ms", "record_id", descending=True, nulls_last=True)
    if not order:
        return table
    key, descends = ORDERS[order.removeprefix("-")], order.startswith("-")
    return table.sort(key, descending=descends, nulls_last=True, maintain_order=True)


def _summary(starts: pl.Series, harmed: int, search: Search, zone: tzinfo) -> str:
    count, real = len(starts), starts.filter(starts >= FIRST_REAL)
    if real.is_empty():
        when = "with no time, from a log without timestamps"
    elif search.span and count < _MOST_SEARCHED:
        when = f"open from {period(*search.span, zone)}"
    else:
        when = f"from {period(real[0], real[-1], zone)}"
        when += f", but for {count - len(real):,} with no time" * (len(real) < count)
    harm, first = "No delay shows in them", "longest"
    if harmed:
        harm, first = f"{harmed:,} of them lost time or failed", "worst"
    text = f"{counted(count, 'request')} {when}. {harm}"
    text += "." if search.order else f"; the {first} come first."
    if count >= _MOST_SEARCHED:
        text += " A search reads no more, so narrow it to see earlier ones."
    return text


def _why_nothing(store: RecordStore, search: Search, zone: tzinfo) -> str:
    covered = store.period(Selection(since=FIRST_REAL))
    has_untimed = store.period(Selection(until=FIRST_REAL)) is not None
    if not (covered or has_untimed):
        return f"{store.name} holds no requests yet."
    when = f" was open from {period(*search.span, zone)}" if search.span else " is stored"
    covers = f" {store.name} covers {period(*covered, zone)}." if covered else ""
    if has_untimed:
        covers += (
            f" {store.name} holds requests that have no time, as their log had no timestamps. "
            "Find those by --user or --session, or with `tailgate report`."
        )
    if search.selection == Selection():
        return f"No request{when}.{covers}"
    others = search.span and _matching(store, search.span, Selection(), _MOST_SEARCHED).height
    more = " or more" * (others == _MOST_SEARCHED)
    unfiltered = f" Without the filters there would be {others:,}{more}." if others else ""
    return f"No request that matches the filters{when}.{unfiltered}{covers}"


def unmatched_filters(
    store: RecordStore, span: Span | None, selection: Selection
) -> list[str] | None:
    """The filters that find nothing even by themselves. None if there is nothing to filter."""

    def finds(part: Selection) -> bool:
        return not _matching(store, span, part, most=1).is_empty()

    if not finds(Selection()):
        return None
    times = Selection(since=selection.since, until=selection.until)
    if not finds(times):
        return [name for name in ("since", "until") if getattr(times, name)]
    # A user and a session are stored as fingerprints, so they are blamed if nothing else is.
    if finds(others := replace(selection, user=None, session=None)):
        return [name for name in selection.equal if name not in others.equal]
    alone = {name: replace(times, **{name: value}) for name, value in others.equal.items()}  # type: ignore[arg-type]
    return [name for name, part in alone.items() if not finds(part)]


def recent_names(
    store: RecordStore, kinds: Sequence[str], until: datetime | None
) -> dict[str, list[str]]:
    """The most common names among the latest requests, which costs the same in any store."""
    latest = store.frame(Selection(until=until), kinds, _NAMES_FROM)
    counts = {kind: latest[kind].drop_nulls().value_counts(sort=True) for kind in kinds}
    return {kind: sorted(counts[kind][kind].head(_MOST_NAMES)) for kind in kinds}


def frame_around(store: RecordStore, record: Record) -> pl.DataFrame:
    return frame_around_all(store, to_frame([record]))


def frame_around_all(store: RecordStore, requests: pl.DataFrame) -> pl.DataFrame:
    """The requests with what ran beside them, and their models' requests before and after."""
    start, end = extent_of(requests)
    models = requests["model"].value_counts().sort("count", "model", descending=True)["model"]
    same_model = Selection(model=models[0] if len(models) == 1 else None)
    up_to_them = replace(same_model, until=end + _INSTANT)
    counts = store.frame(up_to_them, ["cached_tokens"], latest=_BEFORE)["cached_tokens"]
    columns = [*COLUMNS, "prefix"] if stand_in_for_counts(counts) else COLUMNS

    def latest(count: int, selection: Selection) -> pl.DataFrame:
        return store.frame(selection, columns, latest=count)

    meanwhile = Selection(since=start, until=up_to_them.until)
    most = _DURING if requests.height == 1 else _MOST_DURING
    during = latest(most, meanwhile)
    before = history_before(store, start, models, columns, _BEFORE)
    parts = [during, before, store.overlapping(start, start, Selection(), columns)]
    if during.height == most and requests["replica"].n_unique() == 1:
        parts.append(latest(most, replace(meanwhile, replica=requests["replica"][0])))
    if before.height >= _BEFORE:
        horizon = (start - before["started_at"][-_BEFORE]) * (_AFTER / _BEFORE)
        parts.append(latest(_AFTER, replace(same_model, since=end, until=end + horizon)))
    else:  # the store begins here, so the baseline lies ahead
        parts.append(latest(_BEFORE, replace(same_model, since=end, until=end + LOOKED_BACK)))
        parts.append(latest(_AFTER, replace(same_model, since=end + LOOKED_BACK)))
    parts.append(requests.select(name for name in columns if name in requests))
    frame = pl.concat(parts, how="diagonal").unique("record_id", keep="first")
    return frame.sort("started_at", "record_id")


def history_before(
    store: RecordStore,
    moment: datetime,
    models: Iterable[str | None],
    columns: Sequence[str],
    requests: int,
) -> pl.DataFrame:
    """About the latest `requests` of these models, and a few samples from further back.

    They keep a fault that fills a period from passing for healthy. Give the busiest model first.
    """
    models = list(models)[:_MOST_MODELS]
    each = max(requests // max(len(models), 1), min(requests, _FEWEST_OF_A_MODEL))
    since = max(moment, FIRST_REAL + _OLDEST) - _OLDEST
    parts = [pl.DataFrame(schema={name: SCHEMA[name] for name in columns})]
    for model in models:
        latest = store.frame(Selection(since=since, until=moment, model=model), columns, each)
        parts.append(latest)
        if latest.height == each:
            for back in _FURTHER_BACK:
                earlier = Selection(since=since, until=latest["started_at"][0] - back, model=model)
                parts.append(store.frame(earlier, columns, math.ceil(each * _SAMPLE_SHARE)))
    return pl.concat(parts).unique("record_id").sort("started_at", "record_id")


def stand_in_for_counts(cached_tokens: pl.Series) -> bool:
    """Whether to read `prefix`, the largest part of a record, to tell what was cached."""
    rows = len(cached_tokens)
    return rows <= MOST_PREFIXES and cached_tokens.null_count() >= _MOSTLY_UNCOUNTED * rows


def events_around(store: RecordStore, frame: pl.DataFrame) -> list[FleetEvent]:
    start, end = extent_of(frame)
    return store.events(start - LOOKED_BACK, end + LOOKED_BACK)


def extent_of(frame: pl.DataFrame) -> Span:
    return Span(*frame.select(pl.min("started_at"), end=ENDED_AT.max()).row(0))


def judged(store: RecordStore, ids: Iterable[str], table: pl.DataFrame | None) -> list[Match]:
    """Those of the records that are still stored, each with its harm and what sets it apart.

    `table` is a diagnosis's. If it lacks one of them, they are diagnosed anew.
    """
    records = [each for own in ids for each in store.by_id(own) if each.record_id == own]
    if not records:
        return []
    is_asked = pl.col("record_id").is_in([record.record_id for record in records])
    if table is None or table.filter(is_asked).height < len(records):
        frame = frame_around_all(store, to_frame(records))
        table = attribute(frame, events_around(store, frame))
    harm = table.filter(is_asked, IS_HARMED).select("record_id", "cause", "lost_ms")
    verdicts = {record_id: verdict for record_id, *verdict in harm.iter_rows()}
    models = table.filter(OK, ~IS_HARMED).group_by("model")
    rows = models.agg(pl.col(*_UNUSUAL).median(), count=pl.len()).iter_rows(named=True)
    medians = {row["model"]: row for row in rows if row["count"] >= _FEWEST_FOR_A_MEDIAN}
    return [
        Match(r, list(_marks(r, medians.get(r.model, {}))), *verdicts.get(r.record_id, ()))
        for r in records
    ]


def _marks(r: Record, medians: Medians) -> Iterator[str]:
    """These are symptoms, and not causes."""

    def is_noticed(ms: float | None) -> bool:
        return bool(ms and ms >= _NOTICED_SHARE * (r.total_ms or 0))

    times = {
        name: value / medians[name] if (value := getattr(r, name)) and medians.get(name) else 1
        for name in _UNUSUAL
    }
    unusual = {
        name: f"{ratio:.{int(ratio < 10)}f}x usual"
        for name, ratio in times.items()
        if ratio >= _UNUSUAL[name]
    }
    if r.outcome != "ok":
        yield r.outcome + (f" {r.status}" if r.status and r.status >= 400 else "")
    if r.client_retry:
        yield f"client retry {r.client_retry}"
    if r.failed_attempts:
        yield counted(len(r.failed_attempts), "failed attempt")
    for ms, words in (
        (r.wait_ms, "waiting for a slot"),
        (r.queue_ms, "in the engine's queue"),
        (r.client_blocked_ms, "held up by the client"),
    ):
        if ms and is_noticed(ms):
            yield f"{duration(ms)} {words}"
    if "ttft_ms" in unusual and is_noticed(r.ttft_ms):
        is_miss = r.cache == "miss" or r.miss_reason is not None
        missed = " (cache miss)" if is_miss and r.miss_reason != "first_seen" else ""
        yield f"first token {unusual['ttft_ms']}{missed}"
    silence_ms = _SILENCE * (r.median_gap_ms or r.tpot_ms or 0)
    if r.max_gap_ms and (r.stalls or (is_noticed(r.max_gap_ms) and r.max_gap_ms > silence_ms)):
        yield f"silent for {duration(r.max_gap_ms)}"
    elif "tpot_ms" in unusual and is_noticed(r.decode_ms or r.total_ms):
        yield f"each token {unusual['tpot_ms']}"
    if "input_tokens" in unusual:
        yield f"prompt {unusual['input_tokens']}"
    if "output_tokens" in unusual:
        thought = f" ({r.reasoning_tokens:,} reasoning)" if r.reasoning_tokens else ""
        yield f"answer {unusual['output_tokens']}{thought}"
    for_its_length = times["total_ms"] / max(1, times["output_tokens"])
    if r.ttft_ms is None and for_its_length >= _UNUSUAL["total_ms"]:
        yield f"took {unusual['total_ms']}"


def time_of_day(moment: datetime, zone: tzinfo) -> str:
    return _NO_TIME if is_made_up(moment) else f"{moment.astimezone(zone):%H:%M:%S}"


def day_and_time(moment: datetime, zone: tzinfo) -> str:
    return _NO_TIME if is_made_up(moment) else f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def period(start: datetime, end: datetime, zone: tzinfo) -> str:
    first, last = start.astimezone(zone), end.astimezone(zone)
    day = "" if first.date() == last.date() else f"{last:%Y-%m-%d} "
    return f"{first:%Y-%m-%d %H:%M:%S} to {day}{last:%H:%M:%S} {zone_name(zone)}"
