"""Each page's HTML. They block, and raise ConfigError, StoreError or UnknownId."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tailgate.config import ConfigError, Settings
from tailgate.config.units import parse_duration
from tailgate.diagnosis.made_up_times import is_made_up
from tailgate.store.moments import parse_span
from tailgate.store.records import RecordStore
from tailgate.views import clock, request_words
from tailgate.views.find import WINDOW, Fingerprinter, find_requests
from tailgate.views.html import render
from tailgate.views.report import load_report, report_html
from tailgate.views.report.words import sentence
from tailgate.views.request_facts import facts_of, outcome_of
from tailgate.views.request_inquiry import inquire, no_such_id, parse_client_ms
from tailgate.views.ui.query import TESTS, Query

_MOST_FOUND = 50


class UnknownId(Exception):
    pass


@dataclass(frozen=True)
class Pages:
    store: RecordStore
    fingerprint: Fingerprinter
    settings: Settings

    def report(self, query: Query) -> str:
        found = load_report(
            self.store,
            query.selection(),
            query.zone,
            settings=self.settings,
            with_tests=TESTS[query["tests"]],
        )
        return report_html(found, query.link_to, "ui/report.html", query=query)

    def find(self, query: Query) -> str:
        """The search box takes an ID or a time."""
        typed, zone = query["q"], query.zone
        if typed and self.store.by_id(typed):
            return self.explain(Query({**query.filters, "id": typed}, query.defaults))
        try:
            around = parse_span(typed, zone, datetime.now(UTC)) if typed else None
        except ConfigError as error:
            raise UnknownId(f"No record has this ID. As a time: {error}") from None
        try:
            window_s = parse_duration(query["window"] or WINDOW)
        except ValueError as error:
            raise ConfigError(f"window: {error}") from None
        selection, found = query.selection("user", "session"), None
        if around or selection.since or selection.user or selection.session:
            found = find_requests(
                self.store, around, selection, zone, self.fingerprint, window_s, _MOST_FOUND
            )
        return render("ui/find.html", query=query, found=found, clock=clock, window=WINDOW)

    def explain(self, query: Query) -> str:
        zone = query.zone
        client_ms = parse_client_ms(query["client_ms"]) if query["client_ms"] else None
        records = self.store.by_id(query["id"])
        if not records:
            raise UnknownId(no_such_id(self.store, query["id"]))
        inquiry = inquire(self.store, records, client_ms)
        return render(
            "ui/request.html",
            query=query,
            zone=zone,
            is_timed=not is_made_up(inquiry.record.started_at),
            inquiry=inquiry,
            waterfall=request_words.waterfall_beside_peers(inquiry),
            facts=facts_of(inquiry.record, zone),
            outcome_of=outcome_of,
            words=request_words,
            sentence=sentence,
            clock=clock,
        )
