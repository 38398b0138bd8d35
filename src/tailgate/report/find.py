"""Times in the zone that the reader chose. One that was made up is not shown.

What came before a period, so that a fault which fills the period doesn't pass for healthy.

When a diagnosis needs `prefix`, which is the largest part of a record.

The requests that one is fairly compared with: the same model, and about as much work.

The part of a store that explains some requests: a bounded one, however large the store.

What sets a request apart from its model's usual ones. These are symptoms, not causes.

The requests that were open around a time. Those that were harmed most come first.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from itertools import product
from typing import Any

import msgspec
import polars as pl

from tailgate.config import ConfigError
from tailgate.diagnosis.features import MOST_PREFIXES
from tailgate.diagnosis.results import FIRST_REAL, HAS_REAL_TIME, is_made_up
from tailgate.diagnosis.tail import NEEDED_COLUMNS, attribute
from tailgate.frame import OK, SCHEMA, to_frame
from tailgate.record import FleetEvent, Record, format_time
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import counted, duration
from tailgate.times import Span, zone_name

_NO_TIME = "no time"


def time_of_day(moment: datetime, zone: tzinfo) -> str:
    return _NO_TIME if is_made_up(moment) else f"{moment.astimezone(zone):%H:%M:%S}"


def day_and_time(moment: datetime, zone: tzinfo) -> str:
    return _NO_TIME if is_made_up(moment) else f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def period(start: datetime, end: datetime, zone: tzinfo) -> str:
    first, last = start.astimezone(zone), end.astimezone(zone)
    day = "" if first.date() == last.date() else f"{last:%Y-%m-%d} "
    return f"{first:%Y-%m-%d %H:%M:%S} to {day}{last:%H:%M:%S} {zone_name(zone)}"


# The latest requests may all lie inside a long incident, so samples are read from further back.
_FURTHER_BACK = (timedelta(hours=1), timedelta(hours=6), timedelta(hours=18))
_SAMPLE_SHARE = 0.1  # of the latest requests
_FEWEST_OF_A_MODEL = 1000
_OLDEST = timedelta(days=7)
_MOST_MODELS = 20


def history_before(
    store: RecordStore,
    moment: datetime,
    models: Iterable[str | None],
    columns: Sequence[str],
    requests: int,
) -> pl.DataFrame:
    """About the latest `requests` of these models, and a few samples. Give the busiest first."""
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
    """Without the engine's counts, fingerprints tell what was probably cached."""
    rows = len(cached_tokens)
    return rows <= MOST_PREFIXES and cached_tokens.null_count() >= 0.8 * rows


_MOST, _FEWEST = 30, 3
_SIMILAR = math.log(1.5)
_SIZES = {"input_tokens": "in", "output_tokens": "out"}
COMPARED_TIMES = (
    *("upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms", "upstream_ttft_ms"),
    *("queue_ms", "prefill_ms", "ttft_ms", "decode_ms", "tpot_ms", "finish_ms", "total_ms"),
)


@dataclass(frozen=True)
class Peers:
    count: int
    median: Record  # of each time by itself, so its stages add up only roughly
    description: str

    def to_json(self) -> dict[str, float | None]:
        return {"requests": self.count} | {
            name: getattr(self.median, name) for name in COMPARED_TIMES
        }


def peers_of(record: Record, table: pl.DataFrame) -> Peers | None:
    """`table` is a diagnosis's. Those that were harmed are left out."""
    alike = table.filter(
        pl.col("record_id") != record.record_id,
        OK,
        pl.col("total_ms").is_not_null(),
        *(pl.col(name).eq_missing(getattr(record, name)) for name in ("model", "stream")),
    )
    healthy = alike.filter(pl.col("harm") == 0)
    alike = healthy if healthy.height >= _FEWEST else alike
    if alike.is_empty():
        return None
    # Output sets most of the time, so it counts for more.
    apart = [
        (pl.col(name).log1p() - math.log1p(size)).abs().fill_null(math.inf) * weight
        for name, weight in zip(_SIZES, (0.5, 2), strict=True)
        if (size := getattr(record, name)) and size > 0
    ]
    nearest = alike.with_columns(apart=pl.max_horizontal(apart) if apart else pl.lit(0.0)).sort(
        "apart", (pl.col("started_at") - record.started_at).abs()
    )
    similar = nearest.filter(pl.col("apart") <= _SIMILAR).head(_MOST)
    peers = similar if similar.height >= _FEWEST else nearest.head(_FEWEST)
    times = peers.select(pl.col(COMPARED_TIMES).median()).row(0, named=True)
    median = msgspec.structs.replace(record, **times)
    sizes = ", ".join(
        f"{size:,.0f} tokens {way}"
        for name, way in _SIZES.items()
        if (size := peers.select(pl.col(name).median()).item()) is not None
    )
    kind = "similar request" if peers is similar else "nearest request"
    words = f"the median of {counted(peers.height, kind)} of this model"
    return Peers(peers.height, median, words + (f" ({sizes})" if sizes else ""))


COLUMNS = list(dict.fromkeys((*NEEDED_COLUMNS, *COMPARED_TIMES)))
LOOKED_BACK = timedelta(minutes=5)
_DURING, _BEFORE, _AFTER = 3000, 2000, 700  # requests
_MOST_DURING = 20_000
_ENDED = pl.col("started_at") + pl.duration(milliseconds=pl.col("total_ms").fill_null(0))


def frame_around(store: RecordStore, record: Record) -> pl.DataFrame:
    return frame_around_all(store, to_frame([record]))


def frame_around_all(store: RecordStore, requests: pl.DataFrame) -> pl.DataFrame:
    """With what ran beside them, and their models' requests before and after."""
    start, end = requests.select(pl.min("started_at"), end=_ENDED.max()).row(0)
    models = requests["model"].value_counts().sort("count", "model", descending=True)["model"]
    same_model = Selection(model=models[0] if len(models) == 1 else None)
    up_to_them = replace(same_model, until=end + timedelta(microseconds=1))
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


def events_around(store: RecordStore, frame: pl.DataFrame) -> list[FleetEvent]:
    start, end = frame.select(pl.min("started_at"), end=_ENDED.max()).row(0)
    return store.events(start - LOOKED_BACK, end + LOOKED_BACK)


_COMPARED = ("total_ms", "ttft_ms", "tpot_ms", "input_tokens", "output_tokens")
_FELT_SHARE = 0.15  # of the request's time
_FEWEST_FOR_MARKS = 5  # requests, for a median to be called usual

Usual = Mapping[str, Any]


def usual_by_model(frame: pl.DataFrame) -> dict[str | None, Usual]:
    medians = frame.filter(OK).group_by("model")
    rows = medians.agg(pl.col(_COMPARED).median(), count=pl.len()).iter_rows(named=True)
    return {row["model"]: row for row in rows if row["count"] >= _FEWEST_FOR_MARKS}


def marks_of(r: Record, usual: Usual) -> Iterator[str]:
    def felt(ms: float | None) -> bool:
        return bool(ms and ms >= _FELT_SHARE * (r.total_ms or 0))

    def times(name: str) -> float:
        value = getattr(r, name)
        return float(value / usual[name]) if value and usual.get(name) else 1.0

    if r.outcome != "ok":
        yield r.outcome + (f" {r.status}" if r.status and r.status >= 400 else "")
    if r.client_retry:
        yield f"client retry {r.client_retry}"
    if r.failed_attempts:
        yield counted(len(r.failed_attempts), "failed attempt")
    for ms, words in (
        (r.wait_ms, "{} waiting for a slot"),
        (r.queue_ms, "{} in the engine's queue"),
        (r.client_blocked_ms, "{} held up by the client"),
    ):
        if ms and felt(ms):
            yield words.format(duration(ms))
    if times("ttft_ms") >= 2 and felt(r.ttft_ms):
        is_miss = r.cache == "miss" or r.miss_reason is not None
        missed = " (cache miss)" if is_miss and r.miss_reason != "first_seen" else ""
        yield f"first token {times('ttft_ms'):.1f}x usual{missed}"
    if r.max_gap_ms and (r.stalls or (felt(r.max_gap_ms) and r.max_gap_ms > 10 * _gap(r))):
        yield f"silent for {duration(r.max_gap_ms)}"
    elif times("tpot_ms") >= 1.5 and felt(r.decode_ms or r.total_ms):
        yield f"each token {times('tpot_ms'):.1f}x usual"
    if times("input_tokens") >= 3:
        yield f"prompt {times('input_tokens'):.1f}x usual"
    if times("output_tokens") >= 2:
        thought = f" ({r.reasoning_tokens:,} reasoning)" if r.reasoning_tokens else ""
        yield f"answer {times('output_tokens'):.1f}x usual{thought}"
    if r.ttft_ms is None and times("total_ms") >= 2 * max(1, times("output_tokens")):
        yield f"took {times('total_ms'):.1f}x usual"


def _gap(record: Record) -> float:
    return record.median_gap_ms or record.tpot_ms or 0


# A user's or session's name as each store has it. Raises ConfigError if a key is missing.
Fingerprinter = Callable[[str], Iterable[str | None]]

WINDOW = "30s"
_IS_HARMED = pl.col("harm") > 0
_UNTIMED = (
    "{} holds requests that have no time, as their log had no timestamps. Find those by --user or "
    "--session, or with `tailgate report`."
)


@dataclass(frozen=True)
class Match:
    record: Record
    marks: list[str]
    cause: str | None  # the main one, if it was harmed
    lost_ms: float | None  # beyond its healthy time, likewise

    def to_json(self) -> dict[str, Any]:
        added = {"marks": self.marks, "cause": self.cause, "lost_ms": self.lost_ms}
        return self.record.to_json() | added


@dataclass(frozen=True, kw_only=True)
class Found:
    searched: Span | None  # None: by the filters alone
    zone: tzinfo
    count: int
    harmed: int = 0
    matches: list[Match]
    summary: str
    times_made_up: bool = False  # some of them are from a log without timestamps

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


def find_requests(
    store: RecordStore,
    around: Span | None,
    selection: Selection,
    zone: tzinfo,
    fingerprint: Fingerprinter,
    window_s: float,
    limit: int,
) -> Found:
    """The user and session of `selection` are as typed: plain names or stored fingerprints."""
    window = timedelta(seconds=window_s)
    searched = around and Span(around.start - window, around.end + window)
    selections, no_key = _as_stored(selection, fingerprint)
    found = pl.concat(
        _open_during(store, searched, each) if searched else store.frame(each, COLUMNS)
        for each in selections
    )
    if found.is_empty():
        summary = _why_nothing(store, searched, selection, zone)
        if no_key:
            raise no_key
        return Found(searched=searched, zone=zone, count=0, matches=[], summary=summary)

    frame = frame_around_all(store, found)
    table = attribute(frame, events_around(store, frame))
    ranked = _by_harm(table.join(found.select("record_id"), "record_id", "semi"))
    usual = usual_by_model(table.filter(~_IS_HARMED))
    shown = ranked.head(limit).select(
        "record_id", pl.when(_IS_HARMED).then(pl.col("cause", "lost_ms"))
    )
    matches = [
        Match(record, list(marks_of(record, usual.get(record.model, {}))), cause, lost_ms)
        for record_id, cause, lost_ms in shown.iter_rows()
        for record in store.by_id(record_id)
        if record.record_id == record_id
    ]
    starts, harmed = found["started_at"].sort(), ranked.filter(_IS_HARMED).height
    when = f"open from {period(*searched, zone)}" if searched else _when(starts, zone)
    summary = f"{counted(found.height, 'request')} {when}. {_order(found.height, harmed, limit)}"
    if no_key:
        summary += f" Some may be missing, as {no_key}."
    return Found(
        searched=searched,
        zone=zone,
        count=ranked.height,
        harmed=harmed,
        matches=matches,
        summary=summary,
        times_made_up=is_made_up(starts[0]),
    )


def _by_harm(table: pl.DataFrame) -> pl.DataFrame:
    """Harm is against a request's own healthy time, so a long job that ran well has none."""
    order = ("harm", pl.when(_IS_HARMED).then("lost_ms"), "total_ms")
    return table.sort(order, descending=True, nulls_last=True)


def _order(count: int, harmed: int, limit: int) -> str:
    order = "No delay shows in them; the longest come first."
    if harmed:
        order = f"{harmed:,} of them lost time or failed; the worst come first."
    return order + (f" The list stops at {limit:,}." if count > limit else "")


def _open_during(store: RecordStore, span: Span, selection: Selection) -> pl.DataFrame:
    found = store.overlapping(*span, selection, COLUMNS)
    return found.filter(HAS_REAL_TIME)


def _when(starts: pl.Series, zone: tzinfo) -> str:
    real = starts.filter(starts >= FIRST_REAL)
    if real.is_empty():
        return "with no time, from a log without timestamps"
    untimed = len(starts) - len(real)
    but = f", but for {untimed:,} with no time" if untimed else ""
    return f"from {period(real[0], real[-1], zone)}{but}"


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
            no_key = no_key if re.fullmatch(r"[0-9a-f]{24}", name or "") else error
    return [replace(selection, user=u, session=s) for u, s in product(*spellings)], no_key


def _why_nothing(
    store: RecordStore, searched: Span | None, selection: Selection, zone: tzinfo
) -> str:
    covered = store.period(Selection(since=FIRST_REAL))
    has_untimed = store.period(Selection(until=FIRST_REAL)) is not None
    if not (covered or has_untimed):
        return f"{store.name} holds no requests yet."
    when = f" was open from {period(*searched, zone)}" if searched else " is stored"
    covers = f"{store.name} covers {period(*covered, zone)}." if covered else ""
    if has_untimed:
        covers = f"{covers} {_UNTIMED.format(store.name)}".lstrip()
    if selection == Selection():
        return f"No request{when}. {covers}"
    others = searched and _open_during(store, searched, Selection()).height
    unfiltered = f" Without the filters there would be {others:,}." if others else ""
    return f"No request that matches the filters{when}.{unfiltered} {covers}"
