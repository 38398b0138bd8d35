"""A stretch of time on each replica, laid out so that a fault's cause can be seen.

Each request is a bar. Long prompts, freezes and fleet events are marked where they happened. All
positions are shares of the width, which the template turns into SVG without matplotlib.
"""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise
from typing import Any

import polars as pl

from tailgate.diagnosis.results import is_made_up
from tailgate.frame import SECONDS
from tailgate.record import FleetEvent
from tailgate.report.find import IS_HARMED
from tailgate.report.measures import ENDED_AT
from tailgate.report.request import COMPUTED, is_long_prompt
from tailgate.text import counted, duration
from tailgate.times import Span

LONGEST = timedelta(minutes=30)  # beyond that, a request is thinner than a pixel
_MOST_LANES = 8
_MOST_BARS = 1500
_MOST_PROMPTS = 40  # marked in a lane
_LABEL_ROOM = 0.45  # of the width, which a label takes on a phone
_NO_REPLICA = ""  # the lane of requests that reached none

# A freeze is a silence of this length in most of a replica's streams at once.
_FREEZE_MS, _FREEZE_GAPS = 1000, 10  # the second is in a stream's usual gaps between tokens
_MOST_STREAMS = 0.75

_MOST_TICKS = 5
_DAY_S = 86_400
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600)
_ROUND_STEPS = (*_ROUND_SECONDS, *(_DAY_S * 2**power for power in range(-1, 22)))

_GAPS = pl.col("gaps").str.json_decode(pl.List(pl.List(pl.Float64)))
_IS_HELD_UP = IS_HARMED.fill_null(False) & pl.col("cause").eq_missing("prefill_interference")


@dataclass(frozen=True)
class Bar:
    record_id: str
    row: int
    start: float
    first_token: float
    end: float
    is_harmed: bool
    is_long_prompt: bool
    title: str


@dataclass(frozen=True)
class Mark:
    start: float
    end: float
    text: str

    @property
    def is_labelled_before(self) -> bool:
        """Its words begin at the mark, or end there if the edge leaves them no room."""
        return self.start > 1 - _LABEL_ROOM

    def would_cover(self, other: "Mark") -> bool:
        own, theirs = (m.start - _LABEL_ROOM * m.is_labelled_before for m in (self, other))
        return abs(own - theirs) < _LABEL_ROOM


@dataclass(frozen=True)
class Lane:
    replica: str
    requests: int
    harmed: int
    bars: list[Bar]
    freezes: list[Mark]
    events: list[Mark]
    prompts: list[Mark]  # long ones that may have harmed others, the longest first

    @property
    def rows(self) -> int:
        return 1 + max((bar.row for bar in self.bars), default=0)

    @property
    def labels(self) -> list[Mark]:
        """The marks that have room for their words, the longest freezes first."""
        chosen: list[Mark] = []
        freezes = sorted(self.freezes, key=lambda each: each.start - each.end)
        for mark in (*freezes, *self.events, *self.prompts):
            if not any(mark.would_cover(other) for other in chosen):
                chosen.append(mark)
        return chosen


@dataclass(frozen=True)
class Timeline:
    span: Span
    model: str | None  # if all of its requests are of one
    lanes: list[Lane]
    other_replicas: int  # that have no lane
    ticks: dict[float, str]

    def place(self, moment: datetime) -> float:
        return (moment - self.span.start) / (self.span.end - self.span.start)

    @property
    def moves(self) -> dict[str, Span]:
        """The stretches to go on to, in whole seconds."""
        start, end = (moment.replace(microsecond=0) for moment in self.span)
        half = timedelta(seconds=max((end - start).seconds // 2, 1))
        quarter = timedelta(seconds=half.seconds // 2)
        moves = {"Earlier": Span(start - half, start + half), "Later": Span(end - half, end + half)}
        if quarter:
            moves["Zoom in"] = Span(start + quarter, end - quarter)
        if 4 * half <= LONGEST:
            moves["Zoom out"] = Span(start - half, end + half)
        return moves

    @property
    def has_long_prompts(self) -> bool:
        return any(bar.is_long_prompt for lane in self.lanes for bar in lane.bars)

    @property
    def undrawn(self) -> int:
        return sum(lane.requests - len(lane.bars) for lane in self.lanes)


def timeline_of(
    table: pl.DataFrame,
    events: Sequence[FleetEvent],
    span: Span,
    zone: tzinfo,
    replica: str | None = None,
    record_ids: Collection[str] = (),
) -> Timeline | None:
    """From a diagnosis's table. `replica` comes first, and `record_ids` are always drawn."""
    if not timedelta() < span.end - span.start <= LONGEST or is_made_up(span.start):
        return None
    left_s, length_s = span.start.timestamp(), (span.end - span.start).total_seconds()

    def place(ms: pl.Expr) -> pl.Expr:
        return (SECONDS - left_s + ms / 1000) / length_s

    total_ms = pl.col("total_ms").fill_null(0)
    unstreamed_ms = pl.when(pl.col("outcome") == "ok").then(0).otherwise(total_ms)
    requests = table.with_columns(
        pl.col("replica").fill_null(_NO_REPLICA),
        start=place(pl.lit(0)),
        first_token=place(pl.coalesce("ttft_ms", unstreamed_ms)),
        end=place(total_ms),
        uncached=COMPUTED,
        is_harmed=IS_HARMED,
        is_long=is_long_prompt(table),
        is_wanted=pl.col("record_id").is_in(list(record_ids)),
    ).filter(pl.col("started_at") <= span.end, span.start <= ENDED_AT)
    if requests.is_empty():
        return None

    events = [event for event in events if span.start <= event.at <= span.end]
    names = _lanes_to_show(requests, events, replica)
    shown = requests.filter(pl.col("replica").is_in(names))
    share = min(1, _MOST_BARS / max(shown.height, 1))
    lanes = []
    for name in names:
        own = shown.filter(pl.col("replica") == name).sort("start")
        marks = [
            Mark(at := (event.at.timestamp() - left_s) / length_s, at, _event_in_words(event))
            for event in events
            if event.replica == name
        ]
        bars, harmed = list(_bars(own, share, zone)), int(own["is_harmed"].sum())
        freezes = [*_freezes(own, 1000 * length_s)] or [*_standstills(own, 1000 * length_s)]
        lanes.append(Lane(name, own.height, harmed, bars, freezes, marks, _prompts(own)))
    ticks = clock_ticks(left_s, left_s + length_s, zone)
    return Timeline(
        span=span,
        model=requests["model"][0] if requests["model"].n_unique() == 1 else None,
        lanes=lanes,
        other_replicas=len(set(requests["replica"]) - set(names)),
        ticks={(at_s - left_s) / length_s: text for at_s, text in ticks.items()},
    )


def _lanes_to_show(
    requests: pl.DataFrame, events: Sequence[FleetEvent], first: str | None
) -> list[str]:
    """Of a large fleet, the most harmed replicas and one to compare them with."""
    harm = dict(requests.group_by("replica").agg(pl.sum("is_harmed")).iter_rows())
    # A replica that is down has no requests, and is the very one to show.
    pools, changed = set(requests["pool"]), {e.replica for e in events if e.replica}
    silent = {e.replica: 0 for e in events if e.replica and e.pool in pools}
    harm = silent | ({first: 0} if first else {}) | harm
    ranked = sorted(harm, key=lambda name: (name != first, -harm[name], name not in changed, name))
    chosen = ranked if len(ranked) <= _MOST_LANES else [*ranked[: _MOST_LANES - 1], ranked[-1]]
    return sorted(chosen, key=lambda name: (name != first, name))


def _event_in_words(event: FleetEvent) -> str:
    return event.kind.replace("_", " ") + (f": {event.reason}" if event.reason else "")


def _bars(requests: pl.DataFrame, share: float, zone: tzinfo) -> Iterator[Bar]:
    """A random `share` of them, each in the first row that is free."""
    longest = pl.col("uncached").rank("ordinal", descending=True) <= _MOST_PROMPTS
    is_drawn = pl.int_range(pl.len()).shuffle(seed=0) < share * pl.len()
    drawn = requests.with_columns(pl.col("is_long") & longest).filter(
        is_drawn | pl.col("is_long") | pl.col("is_wanted")
    )
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for each in drawn.iter_rows(named=True):
        while busy and busy[0][0] < each["start"]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        row = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (each["end"], row))
        start, first_token, end = (_inside(each[key]) for key in ("start", "first_token", "end"))
        marks = each["is_harmed"], each["is_long"]
        yield Bar(each["record_id"], row, start, first_token, end, *marks, _title(each, zone))


def _title(request: dict[str, Any], zone: tzinfo) -> str:
    facts = (
        f"{request['started_at'].astimezone(zone):%H:%M:%S}",
        request["total_ms"] and duration(request["total_ms"]),
        request["outcome"] != "ok" and request["outcome"],
        request["is_long"] and f"a long prompt of {counted(request['uncached'], 'uncached token')}",
        request["app"] and f"app {request['app']}",
        request["cause"],
    )
    return ", ".join(fact for fact in facts if fact)


def _freezes(requests: pl.DataFrame, length_ms: float) -> Iterator[Mark]:
    streams = requests.filter(pl.col("ttft_ms").is_not_null())
    shortest_ms = (_FREEZE_GAPS * pl.col("median_gap_ms").fill_null(0)).clip(_FREEZE_MS)
    began_ms, ms = pl.col("gap").list.get(0), pl.col("gap").list.get(1)
    began = pl.col("start") + began_ms / length_ms
    # A silence that a long prompt explains is marked as that prompt.
    silences = (
        streams.filter(pl.col("max_gap_ms") >= shortest_ms, ~_IS_HELD_UP)
        .with_columns(gap=_GAPS)
        .explode("gap")
        .filter(ms >= shortest_ms)
        .select(start=began, end=began + ms / length_ms)
        .sort("start")
    )
    is_apart = (pl.col("start") > pl.col("end").cum_max().shift()).fill_null(True)
    together = silences.group_by(is_apart.cum_sum().alias("number"), maintain_order=True)
    for _, start, end, silent in together.agg(pl.median("start", "end"), pl.len()).iter_rows():
        streaming = streams.filter(pl.col("first_token") < (start + end) / 2, pl.col("end") >= end)
        if silent >= _MOST_STREAMS * streaming.height and start < 1 and end > 0:
            text = f"no tokens for {duration((end - start) * length_ms)}"
            yield Mark(_inside(start), _inside(end), text)


def _standstills(requests: pl.DataFrame, length_ms: float) -> Iterator[Mark]:
    """Without streams, a freeze shows as a time in which its victims waited and nothing ended."""
    stalled = requests.filter(pl.col("cause") == "stall", pl.col("ttft_ms").is_null())
    if stalled.is_empty():
        return
    shortest = max(stalled.select(pl.median("lost_ms")).item() / 2, _FREEZE_MS) / length_ms
    for start, end in pairwise(requests["end"].sort()):
        if end - start >= shortest and start < 1 and end > 0:
            was_open = (pl.col("start") < end - shortest) & (pl.col("end") >= end)
            waiting = requests.filter(was_open)
            if stalled.filter(was_open).height >= max(_MOST_STREAMS * waiting.height, 1):
                since = max(start, waiting["start"][0])
                text = f"no answers for {duration((end - since) * length_ms)}"
                yield Mark(_inside(since), _inside(end), text)


def _prompts(requests: pl.DataFrame) -> list[Mark]:
    """The longest of those that came while prompts held up others."""
    long = requests.filter(pl.col("is_long"), pl.col("start") >= 0)
    longest = long.sort("uncached", descending=True).head(_MOST_PROMPTS)
    harmed = requests.filter(_IS_HELD_UP)
    return [
        Mark(start, start, f"{tokens:,}-token prompt")
        for start, tokens in longest.select("start", "uncached").iter_rows()
        if ((harmed["start"] <= start) & (harmed["end"] > start)).any()
    ]


def _inside(place: float) -> float:
    return min(max(place, 0), 1)


def clock_ticks(low_s: float, high_s: float, zone: tzinfo) -> dict[float, str]:
    """A few round times between two Unix times, with their labels."""
    step = next(step for step in _ROUND_STEPS if (high_s - low_s) / step < _MOST_TICKS)
    shift = (datetime.fromtimestamp(low_s, zone).utcoffset() or timedelta()).total_seconds()
    ticks = {}
    for index in range(math.ceil((low_s + shift) / step), math.floor((high_s + shift) / step) + 1):
        moment = datetime.fromtimestamp(at_s := index * step - shift, zone)
        if step >= _DAY_S or (step >= 3600 and moment.hour == 0):
            ticks[at_s] = f"{moment.day} {moment:%b}"
        else:
            ticks[at_s] = f"{moment:%H:%M:%S}" if step < 60 else f"{moment:%H:%M}"
    return ticks
