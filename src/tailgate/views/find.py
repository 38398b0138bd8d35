"""The requests that were open around a time, slowest first."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta, tzinfo
from itertools import product
from typing import Any

import polars as pl

from tailgate.config import ConfigError
from tailgate.diagnosis.made_up_times import FIRST_REAL, HAS_REAL_TIME, is_made_up
from tailgate.record import Record, format_time
from tailgate.spelling import is_fingerprint
from tailgate.store.moments import Span, zone_name
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.clock import period
from tailgate.views.find_marks import USUAL_COLUMNS, marks_of, usual_by_model
from tailgate.views.text import counted

# A user's or session's name as each store has it. Raises ConfigError if a key is missing.
Fingerprinter = Callable[[str], Iterable[str | None]]

WINDOW = "30s"
_USUAL_FROM = 3000  # requests
_RANKED_COLUMNS = ("record_id", "started_at", "total_ms")
_UNTIMED = (
    "{} holds requests that have no time, as their log had no timestamps. Find those by --user or "
    "--session, or with `tailgate report`."
)


@dataclass(frozen=True)
class Match:
    record: Record
    marks: list[str]


@dataclass(frozen=True, kw_only=True)
class Found:
    searched: Span | None  # None: by the filters alone
    zone: tzinfo
    count: int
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
            "summary": self.summary,
            "times_made_up": self.times_made_up,
            "records": [m.record.to_json() | {"marks": m.marks} for m in self.matches],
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
    ranked = pl.concat(
        _open_during(store, searched, each) if searched else store.frame(each, _RANKED_COLUMNS)
        for each in selections
    )
    if ranked.is_empty():
        summary = _why_nothing(store, searched, selection, zone)
        if no_key:
            raise no_key
        return Found(searched=searched, zone=zone, count=0, matches=[], summary=summary)

    slowest = ranked.sort("total_ms", descending=True, nulls_last=True).head(limit)
    records = [r for id in slowest["record_id"] for r in store.by_id(id) if r.record_id == id]
    starts = ranked["started_at"].sort()
    recent = Selection(until=starts[-1] + window, model=selection.model)
    usual = usual_by_model(store.frame(recent, USUAL_COLUMNS, latest=_USUAL_FROM))
    matches = [Match(r, list(marks_of(r, usual.get(r.model, {})))) for r in records]
    when = f"open from {period(*searched, zone)}" if searched else _when(starts, zone)
    shown = f"the {limit} slowest" if ranked.height > limit > 1 else "slowest first"
    summary = f"{counted(ranked.height, 'request')} {when}; {shown}."
    return Found(
        searched=searched,
        zone=zone,
        count=ranked.height,
        matches=matches,
        summary=summary,
        times_made_up=is_made_up(starts[0]),
    )


def _open_during(store: RecordStore, span: Span, selection: Selection) -> pl.DataFrame:
    found = store.overlapping(*span, selection, _RANKED_COLUMNS)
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
            no_key = no_key if is_fingerprint(name) else error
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
