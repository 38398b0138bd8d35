"""The requests that were open around a time. Those that were harmed most come first."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta, tzinfo
from itertools import product
from typing import Any

import polars as pl

from tailgate.config import ConfigError
from tailgate.diagnosis.made_up_times import FIRST_REAL, HAS_REAL_TIME, is_made_up
from tailgate.diagnosis.tail import attribute
from tailgate.record import Record, format_time
from tailgate.spelling import is_fingerprint
from tailgate.store.moments import Span, zone_name
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.clock import period
from tailgate.views.find_marks import marks_of, usual_by_model
from tailgate.views.request_surroundings import COLUMNS, events_around, frame_around_all
from tailgate.views.text import counted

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
