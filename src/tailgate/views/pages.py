"""The UI's pages: from an address to HTML.

A page runs no script, so every control is a form or a link, and all of its state is in its address.
"""

import difflib
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property
from itertools import accumulate
from typing import Any
from urllib.parse import quote, urlencode

import polars as pl

from tailgate.config import Settings
from tailgate.config.units import parse_duration
from tailgate.diagnosis.results import is_made_up
from tailgate.errors import ConfigError
from tailgate.record import Incident, Record
from tailgate.report import find
from tailgate.report.build import load_report
from tailgate.report.find import Fingerprinter, Found, Search, find_requests
from tailgate.report.plan import Plan, Question
from tailgate.report.request import ended_at, inquire, look_up, no_such_id, parse_client_ms
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.times import Span, is_range, parse_period, parse_search, parse_zone, zone_name
from tailgate.views import plan as plan_words
from tailgate.views import request as request_words
from tailgate.views.html import Verbatim, render, report_html
from tailgate.views.timeline import LONGEST, Timeline, timeline_of
from tailgate.views.wording import lasted

NAMES = ("model", "app", "template", "replica", "run")
FILTERS = ("since", "until", *NAMES, "tz")  # they follow the reader from page to page
OF_THE_REPORT = (*FILTERS, "tests", "refresh")
_PEOPLE = ("user", "session")
_QUESTION = ("replicas", "traffic", "without", "set", "slo", "had-replicas")
OF_THE_PLAN = ("since", "until", "model", "run", "tz", *_QUESTION, "ask")
_CONTROLS = (
    *(*OF_THE_REPORT, *_PEOPLE, *_QUESTION),
    *("ask", "q", "window", "sort", "page", "id", "client_ms", "days"),
)
_TESTS = {"": None, "with": True, "without": False}
_SORTS = ("", *(sign + name for name in find.ORDERS for sign in ("", "-")))
_LONGEST_VALUE = 512
_MOST_DIGITS = 4  # of a page's number, or of days

_QUICK_REPORT = 200_000  # records
_PAGE_ROWS = 50
_WORST_SHOWN = 15
_RECENT_DAYS = 7
_WATCHED_WITHIN = timedelta(minutes=1)
# An incident's timeline begins with the healthy time before it. Of a long one it shows the onset.
_SHORTEST_VIEW, _LONGEST_VIEW = timedelta(seconds=20), timedelta(seconds=90)
_AROUND_A_REQUEST = timedelta(seconds=5)  # at least


class NotFound(Exception):
    pass


@dataclass(frozen=True)
class Query:
    """A page's address, read as the command line's flags are. It makes the page's links."""

    path: str
    given: Mapping[str, str]
    defaults: Mapping[str, str]  # the command's own flags; an empty field overrides one
    can_sign_out: bool = False
    now: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))

    def __getitem__(self, name: str) -> str:
        return self.given.get(name, self.defaults.get(name, "")).strip()

    def check(self) -> None:
        for name in _CONTROLS:
            if len(self[name]) > _LONGEST_VALUE or "\0" in self[name]:
                raise ConfigError(f"{name}: must be text of at most {_LONGEST_VALUE} characters")
        if self["tests"] not in _TESTS:
            raise ConfigError("tests: must be empty, `with` or `without`")
        if self["sort"] not in _SORTS:
            raise ConfigError(f"sort: must be empty, or one of {', '.join(find.ORDERS)}")

    @property
    def ignored(self) -> list[str]:
        """Chat and mail programs add parameters of their own to a link."""
        return [name[:40] for name in self.given if name not in _CONTROLS]

    @cached_property
    def zone(self) -> tzinfo:
        return parse_zone(self["tz"])

    @property
    def selection(self) -> Selection:
        times = (self["since"] or None, self["until"] or None)
        since, until = parse_period(*times, self.zone, self.now, ("since", "until"))
        kinds = (*NAMES, *_PEOPLE) if self.path == "/find" else NAMES
        return Selection(since=since, until=until, **{name: self[name] or None for name in kinds})

    def number(self, name: str, default: int) -> int:
        text = self[name] or str(default)
        if not (text.isdecimal() and len(text) <= _MOST_DIGITS and int(text)):
            raise ConfigError(f"{name}: must be a whole number from 1 to {10**_MOST_DIGITS - 1}")
        return int(text)

    @property
    def filters(self) -> dict[str, str]:
        return {name: self[name] for name in FILTERS if self[name] != self.defaults.get(name, "")}

    def link(self, path: str, **more: str) -> Verbatim:
        """To another page, with the same filters."""
        values = (self.filters | more).items()
        return _address(path, {k: v for k, v in values if v != self.defaults.get(k, "")})

    def unfiltered(self, path: str, **more: str) -> Verbatim:
        return self.link(path, **dict.fromkeys(("since", "until", *NAMES), "") | more)

    def link_to(self, any_id: str) -> Verbatim:
        return self.link("/explain", id=any_id)

    def link_to_incident(self, incident_id: str) -> Verbatim:
        return self.link(f"/incidents/{quote(incident_id, safe='')}")

    def link_to_span(self, span: Span, **names: str) -> Verbatim:
        return self.unfiltered("/find", q=self._spelled(span), **names)

    def changed(self, **changes: str) -> Verbatim:
        """This page with some controls changed, from its first row."""
        return self.link(self.path, **{k: self[k] for k in _CONTROLS} | {"page": ""} | changes)

    def fixed(self, **changes: str) -> Verbatim:
        """This page as anyone will see it later: with exact times, and the command's flags."""
        values = {name: self[name] for name in _CONTROLS}
        since, until = self.selection.since, self.selection.until
        if self["q"]:
            values["q"] = self._spelled(parse_search(self["q"], self.zone, self.now))
            values["window"] = self["window"] or (
                "" if is_range(self["q"]) else f"{find.WINDOW_S}s"
            )
        elif self.path != "/explain":
            until = until or self.now + timedelta(seconds=1)
        values |= {"since": self.exact(since), "until": self.exact(until)} | changes
        return _address(self.path, {k: v for k, v in values.items() if v or k in self.defaults})

    def exact(self, moment: datetime | None) -> str:
        return moment.astimezone(self.zone).isoformat() if moment else ""

    def _spelled(self, span: Span) -> str:
        if span.start == span.end:
            return span.start.astimezone(self.zone).isoformat(timespec="microseconds")
        return " to ".join(map(self.exact, span))


def _address(path: str, values: Mapping[str, str]) -> Verbatim:
    return Verbatim(f"{path}?{urlencode(values, safe=':/')}" if values else path)


@dataclass(frozen=True)
class DeadEnd:
    """Why the filters found nothing, and the ways back as words and their addresses."""

    reason: str
    ways_back: list[tuple[str, str]]


@dataclass(frozen=True)
class Pages:
    """Each page blocks, and raises ConfigError, StoreError or NotFound."""

    store: RecordStore
    fingerprint: Fingerprinter
    settings: Settings
    make_plan: Callable[[RecordStore, Selection, Question, Settings], Plan]

    def incidents(self, query: Query) -> str:
        """The first page, so it reads nothing that grows with the number of records."""
        days, page = query.number("days", _RECENT_DAYS), query.number("page", 1)
        recent = self.store.incidents(since=query.now - timedelta(days))
        closed = [incident for incident in recent if incident.closed_at]
        still_open = [incident for incident in recent if not incident.closed_at]
        recorded = self.store.period(Selection())
        latest = self.store.frame(Selection(), ["source"], latest=1)
        return _render(
            "ui/incidents.html",
            query,
            still_open=sorted(still_open, key=lambda each: (bool(each.ended), -each.lost_s)),
            closed=closed[_PAGE_ROWS * (page - 1) : _PAGE_ROWS * page],
            pager=(page, _PAGE_ROWS, len(closed)),
            days=days,
            last_record=recorded[1] if recorded and not is_made_up(recorded[1]) else None,
            has_records=recorded is not None,
            from_spans="span" in latest["source"],
            **self._watching(query),
        )

    def incident(self, incident_id: str, query: Query, reading: str | None = None) -> str:
        incident = self.store.incident(incident_id)
        if incident is None:
            raise NotFound(f"{self.store.name} has no incident {incident_id[:60]!r}.")
        whole, view = _spans_of(incident, query.now)
        latest = Span(whole.end - _LONGEST_VIEW, whole.end + _AROUND_A_REQUEST)
        search = Search(span=view, selection=Selection(model=incident.model), limit=0)
        found = find_requests(self.store, search, query.zone, self.fingerprint)
        return _render(
            "ui/incident.html",
            query,
            reading=reading,
            incident=incident,
            whole=whole,
            latest=latest if whole.end > view.end else None,
            worst=find.judged(self.store, incident.worst_records[:_WORST_SHOWN], found.table),
            timeline=_timeline(found, incident.model, incident.replica),
            **self._watching(query),
        )

    def _watching(self, query: Query) -> dict[str, Any]:
        watched = self.store.watched()
        looked_at = watched[1] if watched else None
        is_watched = looked_at is not None and query.now - looked_at <= _WATCHED_WITHIN
        return {"looked_at": looked_at, "is_watched": is_watched}

    def report(self, query: Query) -> str:
        query, whole_store = self._with_a_period(query)
        selection, tests = query.selection, _TESTS[query["tests"]]
        found = load_report(
            self.store, selection, query.zone, settings=self.settings, with_tests=tests
        )
        names = find.recent_names(self.store, NAMES, selection.until)
        dead_end = None if found.requests else self._dead_end(query, None, names)
        context = {"query": query, "names": names, "dead_end": dead_end, "whole_store": whole_store}
        return report_html(found, query.link_to, "ui/report.html", **context)

    def _with_a_period(self, query: Query) -> tuple[Query, str | None]:
        """A large store's report is of its latest hours unless asked, with a link to the whole."""
        if query["since"] or query["run"]:
            return query, None
        counts = self.store.count_by_hour(None, query.selection.until)
        hours = sorted(counts, reverse=True)
        quick = max(bisect(list(accumulate(counts[hour] for hour in hours)), _QUICK_REPORT), 1)
        if quick >= len(hours):
            return query, None
        latest = replace(query, given={**query.given, "since": query.exact(hours[quick - 1])})
        return latest, query.changed(since=query.exact(hours[-1]))

    def plan(self, query: Query) -> str:
        """It takes a while, so it waits to be asked. A mistake is shown beside the form."""
        # A plan needs all of the replicas' load, so the filters that pick a part of it don't count.
        selection = replace(query.selection, app=None, template=None, replica=None)
        found = problem = None
        if asks_for_a_plan(query):
            given = {name: [query[name]] for name in _QUESTION if query[name]}
            given["without"] = [*filter(None, map(str.strip, query["without"].split(",")))]
            try:
                found = self.make_plan(self.store, selection, Question.parse(given), self.settings)
            except ConfigError as error:
                problem = str(error)
        names = find.recent_names(self.store, NAMES, selection.until)
        context = {"plan": found, "problem": problem, "about": plan_words, "zone": query.zone}
        return _render("ui/plan.html", query, names=names, **context)

    def find(self, query: Query) -> str:
        """The search box takes an ID or a time, and the page says which it read."""
        typed, selection, page = query["q"], query.selection, query.number("page", 1)
        if typed and (records := look_up(self.store, typed))[1]:
            asked = replace(query, path="/explain", given={**query.filters, "id": records[0]})
            return self._explain(asked, records[1], _read_as_id(*records))
        if typed and self.store.incident(typed):
            asked = replace(query, path="/incidents", given=query.filters)
            return self.incident(typed, asked, f"Read as the incident ID {typed}.")
        span, reading = _read_as_time(query) if typed else (None, None)
        names = find.recent_names(self.store, NAMES, span.end if span else selection.until)
        found = None
        if span or selection.since or selection.user or selection.session:
            search = Search(
                span=span,
                selection=selection,
                limit=_PAGE_ROWS,
                offset=_PAGE_ROWS * (page - 1),
                order=query["sort"],
            )
            found = find_requests(self.store, search, query.zone, self.fingerprint)
        timeline = _timeline(found, selection.model, selection.replica) if found else None
        around_first = None
        if found and found.matches and not (timeline or found.times_made_up):
            around_first = _span_around(found.matches[0].record)
        return _render(
            "ui/find.html",
            query,
            reading=reading,
            names=names,
            found=found,
            pager=(page, _PAGE_ROWS, found.count if found else 0),
            timeline=timeline,
            around_first=around_first,
            dead_end=found and not found.count and self._dead_end(query, span, names),
        )

    def _dead_end(
        self, query: Query, span: Span | None, names: Mapping[str, list[str]]
    ) -> DeadEnd | None:
        selection = query.selection
        given = [name for name in ("since", "until", *selection.equal) if query[name]]
        culprits = find.unmatched_filters(self.store, span, selection)
        if culprits is None or not given:
            return None
        told = " or ".join(f"{name} “{query[name]}”" for name in culprits)
        reason = f"No request {'of this time ' * bool(span or selection.since)}has {told}."
        if not culprits or culprits[0] in ("since", "until"):
            told = " and ".join(f"{name} “{query[name]}”" for name in culprits or given)
            reason = f"No request is left by {told}{' together' * (len(culprits or given) > 1)}."
        return DeadEnd(reason, list(_ways_back(query, culprits or given, given, names)))

    def explain(self, query: Query) -> str:
        _, records = look_up(self.store, query["id"])
        if not records:
            raise NotFound(no_such_id(self.store, query["id"]))
        return self._explain(query, records, None)

    def _explain(self, query: Query, records: list[Record], reading: str | None) -> str:
        client_ms = parse_client_ms(query["client_ms"]) if query["client_ms"] else None
        inquiry = inquire(self.store, records, client_ms)
        record = inquiry.record
        span = _span_around(record)
        table = inquiry.explanation.table.filter(pl.col("model").eq_missing(record.model))
        return _render(
            "ui/request.html",
            query,
            reading=reading,
            inquiry=inquiry,
            about=request_words,
            is_timed=not is_made_up(record.started_at),
            timeline=timeline_of(
                table, inquiry.events, span, query.zone, record.replica, [record.record_id]
            ),
            incidents=[
                each
                for each in self.store.incidents(record.started_at, ended_at(record))
                if each.model in (None, record.model) and each.began <= ended_at(record)
                if record.started_at <= (each.ended or each.closed_at or query.now)
            ],
        )


def asks_for_a_plan(query: Query) -> bool:
    return any(query[name] for name in (*_QUESTION, "ask"))


def _render(template: str, query: Query, **context: Any) -> str:
    return render(template, query=query, clock=find, zone_name=zone_name(query.zone), **context)


def _span_around(record: Record) -> Span:
    """Of a very long request, its beginning."""
    length = min(ended_at(record) - record.started_at, LONGEST / 2)
    margin = max(length / 2, _AROUND_A_REQUEST)
    return Span(record.started_at - margin, record.started_at + length + margin)


def _spans_of(incident: Incident, now: datetime) -> tuple[Span, Span]:
    """The whole incident, and the part of it that its page draws."""
    end = incident.ended or incident.closed_at or now
    began, second = incident.began.replace(microsecond=0), timedelta(seconds=1)
    length = min(max(end - began, _SHORTEST_VIEW), _LONGEST_VIEW) // second
    view = Span(began - length // 2 * second, began + length * 3 // 2 * second)
    return Span(began, max(end, began).replace(microsecond=0) + second), view


def _timeline(found: Found, model: str | None, replica: str | None) -> Timeline | None:
    """With their neighbours, whatever the filters, as the cause often lies among those."""
    if found.table is None or found.extent is None:
        return None
    searched = found.searched or found.extent
    span = Span(max(searched.start, found.extent.start), min(searched.end, found.extent.end))
    table = found.table.filter(pl.col("model") == model) if model else found.table
    listed = [match.record.record_id for match in found.matches]
    return timeline_of(table, found.events, span, found.zone, replica, listed)


def _read_as_id(any_id: str, records: list[Record]) -> str:
    first = records[0]
    ids = {"request": first.request_id, "trace": first.trace_id, "record": first.record_id}
    kind = next((kind for kind, own in ids.items() if own == any_id), "upstream")
    return f"Read as the {kind} ID {any_id}."


def _read_as_time(query: Query) -> tuple[Span, str]:
    typed, zone = query["q"], query.zone
    try:
        window_s = parse_duration(query["window"]) if query["window"] else None
    except ValueError as error:
        raise ConfigError(f"window: {error}") from None
    try:
        meant = parse_search(typed, zone, query.now)
    except ConfigError as error:
        raise NotFound(f"No record has this ID. As a time: {error}") from None
    span = find.span_around(typed, window_s, zone, query.now)
    when = find.period(*meant, zone)
    if meant.start == meant.end:
        when = f"{find.day_and_time(meant.start, zone)} {zone_name(zone)}"
    window = meant.start - span.start
    widened = f", and searched {lasted(window)} before and after it too" * bool(window)
    return span, f"Read “{typed}” as the time {when}{widened}."


def _ways_back(
    query: Query, culprits: list[str], given: list[str], names: Mapping[str, list[str]]
) -> Iterator[tuple[str, str]]:
    for name in culprits:
        for near in difflib.get_close_matches(query[name], names.get(name, []), n=1):
            if near != query[name]:
                yield f"Try {name} “{near}”", query.changed(**{name: near})
        yield f"Remove {name}", query.changed(**{name: ""})
    if len(given) > 1:
        yield "Remove all filters", query.changed(**dict.fromkeys(given, ""))
