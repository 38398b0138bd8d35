"""Replaces every name in the records, before anything is said about them.

Text survives only if it is one of tailgate's own words, so a new column is hidden by default.
The diagnosis only asks whether two names are equal, and no two names get one alias. So it finds the
same causes, and no real name can reach its sentences.

Reads from the store all that a report needs, and no more.

A filter chooses which requests are shown, never what counts as healthy. So the period's other
requests are read too, and some of those before it. The column SHOWN tells them apart.

From a store to a Report.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import get_args

import msgspec
import polars as pl

from tailgate.config import Settings
from tailgate.diagnosis.features import MOST_PREFIXES
from tailgate.diagnosis.policy import FEWEST_REQUESTS
from tailgate.diagnosis.results import Finding, Where, is_made_up, timeless
from tailgate.diagnosis.tail import NEEDED_COLUMNS, diagnose
from tailgate.frame import SCHEMA, SYNTHETIC
from tailgate.record import FleetEvent, MissReason, Outcome, Reason, format_time
from tailgate.report import cache as cache_estimates
from tailgate.report import cache as cache_writes
from tailgate.report import measures as table
from tailgate.report.cache import Cache, cache
from tailgate.report.contents import Report, model_sections, without_times
from tailgate.report.find import history_before, stand_in_for_counts
from tailgate.report.latency import slowest
from tailgate.report.measures import (
    FAILED,
    MODEL_CALL,
    Prices,
    attainments,
    cost,
    engines,
    marked_table,
    synthetic,
    value,
)
from tailgate.report.trends import suggest_timeouts, timeline
from tailgate.store.frames import is_selected
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import counted

_OWN_WORDS = {
    "source": "gateway import load warmup",
    "operation": "chat text_completion embeddings generate_content other",
    "dialect": "chat completions responses embeddings anthropic gemini",
    "request_class": "interactive batch",
    "template": "none",
    "thinking": "off on none minimal low medium high xhigh max adaptive",
    "finish_reason": "stop length tool_calls function_call content_filter abort error end_turn "
    "max_tokens stop_sequence tool_use pause_turn refusal completed incomplete max_output_tokens "
    "safety",
    "outcome": " ".join(get_args(Outcome)),
    "cache": "hit miss unknown",
    "miss_reason": " ".join(get_args(MissReason)),
    "changed_part": "system tools cache_salt chat_template chat_template_kwargs reasoning_effort "
    "reasoning thinking tool_choice",
    "engine": "vllm llamacpp sglang provider",
    "mode": "throughput latency hybrid",
    "error_reason": " ".join(Reason),
    "label": "node zone gpu revision rank engine_version kv_capacity",
    "event": "joined left terminating restarted ejected readmitted failing slots_detected "
    "discovery_failed discovery_recovered settings_reloaded settings_rejected warming warmed "
    "warmup_failed requests_deferred",
}
_OWN_FORMS = {
    "changed_part": r"tools reordered|message \d{1,6}",
    "error_reason": r"status_\d{3}",
    "kv_capacity": r"\d{1,9}",
}
# A release of vLLM, SGLang or llama.cpp, and then what a private build added, which may be a name.
_VERSION = re.compile(
    r"(v?\d{1,3}\.\d{1,3}\.\d{1,3}(?:(?:rc|\.post|\.dev)\d{1,4})*|b\d{1,6})([+-].*)?"
)
_INITIALS = {"replica": "R", "app": "A", "template": "T", "model": "M", "user": "U", "pool": "P"}
_DROPPED = ("request_id", "upstream_request_id", "trace_id")
_NUMBERS_ONLY = ("gaps", "prefix")  # and fingerprints, which no report shows


class Pseudonyms:
    def __init__(self) -> None:
        self._given: dict[str, dict[str, str]] = {}  # by kind, then by real name

    @property
    def key(self) -> dict[str, str]:
        given = (pair for names in self._given.values() for pair in names.items())
        return {alias: name for name, alias in given}

    def of(self, kind: str, name: str) -> str:
        if _is_own_word(kind, name):
            return name
        names = self._given.setdefault(kind, {})
        return names.setdefault(name, f"{_INITIALS.get(kind, kind)}#{len(names) + 1}")

    def frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        texts = frame.select(pl.col(pl.String, pl.Categorical, pl.Enum)).cast(pl.String)
        return frame.with_columns(self._column(column) for column in texts)

    def events(self, events: Iterable[FleetEvent]) -> list[FleetEvent]:
        return [
            FleetEvent(
                event_id=str(number),
                at=event.at,
                gateway=self.of("gateway", event.gateway),
                kind=self.of("event", event.kind),
                pool=event.pool and self.of("pool", event.pool),
                replica=event.replica and self.of("replica", event.replica),
                reason=event.reason
                if event.kind == "slots_detected" and (event.reason or "").isdigit()
                else None,
            )
            for number, event in enumerate(events)
        ]

    def _column(self, column: pl.Series) -> pl.Series:
        kind = column.name
        if kind in _NUMBERS_ONLY or not column.count():
            return column
        if kind in _DROPPED:
            return column.clear(len(column))
        if kind == "record_id":
            return pl.int_range(len(column), eager=True).cast(pl.String).alias(kind)
        if kind == "session":  # too many for a key
            return column.rank("dense").cast(pl.String)
        # The busiest gets number 1: the order of the alphabet would say something of the names.
        counts = column.to_frame("name").drop_nulls().group_by("name", maintain_order=True).len()
        names = counts.sort("len", descending=True, maintain_order=True)["name"]
        in_json = {"replica_labels": self._labels, "failed_attempts": self._attempts}
        aliases = pl.Series(map(in_json.get(kind, partial(self.of, kind)), names))
        return column if aliases.equals(names) else column.replace_strict(names, aliases)

    def _labels(self, text: str) -> str:
        labels = {}
        for name, given in (json.loads(text) or {}).items():
            label = self.of("label", name)
            kind = name if label == name else "value"
            version = _VERSION.fullmatch(str(given)) if kind == "engine_version" else None
            if version:
                labels[label] = version[1] + (f"+{self.of('build', given)}" if version[2] else "")
            else:
                labels[label] = self.of(kind, str(given))
        return json.dumps(labels, separators=(",", ":"))

    def _attempts(self, text: str) -> str:
        attempts = [
            {
                "replica": self.of("replica", attempt["replica"]),
                "reason": self.of("error_reason", attempt["reason"]),
                "ms": attempt["ms"],
                "status": attempt.get("status"),
            }
            for attempt in msgspec.json.decode(text) or ()
        ]
        return msgspec.json.encode(attempts).decode()


def _is_own_word(kind: str, name: str) -> bool:
    form = _OWN_FORMS.get(kind)
    return name.lower() in _OWN_WORDS.get(kind, "").split() or bool(
        form and re.fullmatch(form, name)
    )


SHOWN = "shown"
_MATCHES = "matches"  # every filter but the period
_COLUMNS = [name for name in SCHEMA if name in (*NEEDED_COLUMNS, *table.COLUMNS)]
_HISTORY_REQUESTS = 20_000
_LONG_PAUSE = timedelta(hours=1)  # as between the samples of the history
_EVENTS_BEFORE = timedelta(minutes=10)  # a replica that joined just before is still cold
_AFTER_A_RUN = timedelta(minutes=1)  # its last requests share their replicas with later ones


@dataclass(frozen=True, kw_only=True)
class ReportData:
    frame: pl.DataFrame
    events: list[FleetEvent]
    prices: Prices

    @property
    def has_real_traffic(self) -> bool:
        """Enough for a verdict, so that one stray call doesn't hide a whole load test."""
        real = pl.col(SHOWN) & MODEL_CALL & ~SYNTHETIC
        return bool(self.frame.select(real.sum()).item() >= FEWEST_REQUESTS)

    def previous(self) -> pl.DataFrame | None:
        """The requests that the filters match before the period, back to the last long pause."""
        if not (self.frame[_MATCHES] & ~self.frame[SHOWN]).any():
            return None
        pauses = (pl.col("started_at").diff() >= _LONG_PAUSE).fill_null(False).cum_sum()
        is_unbroken = pauses == pauses.filter(SHOWN).first()
        return self.frame.filter(is_unbroken, _MATCHES, ~pl.col(SHOWN))

    def without_tests(self) -> "ReportData":
        """They stay in the frame, since they were load on the replicas like any other."""
        return replace(self, frame=self.frame.with_columns(pl.col(SHOWN, _MATCHES) & ~SYNTHETIC))

    def renamed(self, names: Pseudonyms) -> "ReportData":
        return ReportData(
            frame=names.frame(self.frame),
            events=names.events(self.events),
            prices={model and names.of("model", model): p for model, p in self.prices.items()},
        )


def read_material(store: RecordStore, selection: Selection, settings: Settings) -> ReportData:
    period = _period(store, selection)
    frame = store.frame(period, _COLUMNS)
    if period.since and frame.height:
        models = frame["model"].value_counts().sort("count", "model", descending=True)["model"]
        history = history_before(store, period.since, models, _COLUMNS, _HISTORY_REQUESTS)
        frame = pl.concat([history, frame], rechunk=True)
    if settings.templates:  # records are read under their templates' names
        frame = frame.with_columns(pl.col("template").replace(settings.templates))
        template = selection.template
        selection = replace(selection, template=settings.templates.get(template or "", template))
    frame = frame.with_columns(
        is_selected(replace(selection, since=period.since)).alias(SHOWN),
        is_selected(replace(selection, since=None)).alias(_MATCHES),
    )
    if not frame[SHOWN].any():
        return ReportData(frame=frame.clear(), events=[], prices={})
    first, last = frame["started_at"].gather([0, -1])
    prices = {model: settings.price_of(model) for model in frame["model"].unique()}
    frame = frame.with_columns(_prefixes(store, frame, selection.model))
    return ReportData(
        frame=frame.with_columns(cache_estimates.estimated_cached_tokens(frame)),
        events=store.events(first - _EVENTS_BEFORE, last + timedelta(seconds=1)),
        prices={model: price for model, price in prices.items() if price},
    )


def events_during(
    events: Sequence[FleetEvent], first: datetime, last: datetime, replica: str | None
) -> list[FleetEvent]:
    since, until = first - _EVENTS_BEFORE, last + timedelta(seconds=1)
    return [
        event
        for event in events
        if since <= event.at < until and (replica is None or event.replica in (None, replica))
    ]


def _period(store: RecordStore, selection: Selection) -> Selection:
    """The requests to read whole. For a run, those of its own minutes."""
    period = Selection(since=selection.since, until=selection.until, model=selection.model)
    if selection.run is not None and (ran := store.period(replace(period, run=selection.run))):
        after = ran[1] + _AFTER_A_RUN
        return replace(period, since=ran[0], until=min(after, selection.until or after))
    return period


def _prefixes(store: RecordStore, frame: pl.DataFrame, model: str | None) -> pl.Series:
    """Of the latest requests only, and only where needed. They are the largest part of a record."""
    latest = min(_fingerprints_needed(frame), frame.height)
    if not latest:
        return pl.Series("prefix", dtype=pl.String).clear(frame.height)
    as_read = Selection(until=frame["started_at"][-1] + timedelta(microseconds=1), model=model)
    found = store.frame(as_read, ("record_id", "prefix"), latest)
    ids = frame.select("record_id")
    return ids.join(found, "record_id", "left", maintain_order="left")["prefix"]


def _fingerprints_needed(frame: pl.DataFrame) -> int:
    if stand_in_for_counts(frame["cached_tokens"]):
        return MOST_PREFIXES
    changed = (frame["miss_reason"] == "prefix_changed").any()
    if changed or frame["cache_write_tokens"].sum():
        return cache_writes.MOST_REQUESTS
    lack_counts = frame.select(cache_estimates.LACKS_COUNT.any()).item()
    return cache_estimates.MOST_COMPARED if lack_counts else 0


SMALLEST_GROUP = 10  # that an aggregate-only report describes

_FEWEST_FOR = {"p95": 100, "p99": 500}  # requests, or the percentile is one request's own time
_MINUTE = timedelta(minutes=1)
_TURN_ON_COUNTS = (
    "Start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report. "
    "Streams need usage too: inject_usage, or stream_options.include_usage. "
    "An imported log needs input_tokens and cached_tokens."
)


def load_report(
    store: RecordStore,
    selection: Selection,
    zone: tzinfo,
    aggregate_only: bool = False,
    settings: Settings | None = None,
    with_tests: bool | None = None,
) -> Report:
    """`settings` gives prices, SLOs and template names. Raises StoreError.

    Unless `with_tests` says otherwise, load tests are shown only in place of real traffic.
    """
    settings = settings or Settings()
    material = read_material(store, selection, settings)
    filters, names = selection.equal, Pseudonyms()
    if aggregate_only:
        material = material.renamed(names)
        filters = {kind: names.of(kind, name) for kind, name in filters.items()}
    floor = SMALLEST_GROUP if aggregate_only else 1
    if with_tests is None:
        with_tests = selection.run is not None or not material.has_real_traffic
    tests = None
    if not with_tests or selection.run is None:  # a run that was asked for needs no remark
        tests = synthetic(material.frame.lazy().filter(SHOWN), not with_tests, floor)
    if not with_tests:
        material = material.without_tests()
    limits = {"since": selection.since, "until": selection.until}
    report = Report(
        requests=int(material.frame[SHOWN].sum()),
        verdict="insufficient_data",
        headline="",
        store=None if aggregate_only else store.name,
        filters={name: format_time(at) for name, at in limits.items() if at} | filters,
        aggregate_only=aggregate_only,
        synthetic=tests,
        zone=zone,
        names=names.key,
    )
    if report.requests == 0:
        return replace(report, headline=_nothing_found(store, report))
    if report.requests < floor:
        few = counted(report.requests, "request")
        return replace(report, headline=f"Only {few}: too few to describe without showing them.")
    report = _described(report, material, settings, floor)
    return without_times(report) if report.since and is_made_up(report.since) else report


def _described(report: Report, material: ReportData, settings: Settings, floor: int) -> Report:
    only = pl.col(SHOWN) if report.requests < material.frame.height else None
    diagnosis = diagnose(material.frame, material.events, only)
    table = marked_table(diagnosis)
    first, last = table["started_at"].gather([0, -1])
    events = events_during(material.events, first, last, report.filters.get("replica"))
    if report.aggregate_only:
        first, last = _whole_minute(first), _whole_minute(last) + _MINUTE
    calls = table.filter(MODEL_CALL)
    if (previous := material.previous()) is not None:
        previous = previous.filter(MODEL_CALL)
    models = model_sections(calls, diagnosis.lines, previous, floor)
    sizes = {model.model: model.requests for model in models}
    sizes.setdefault(None, max(sizes.values(), default=0))
    histograms = [m.details.histogram for m in models if m.details and m.details.histogram]
    report = replace(
        report,
        verdict=diagnosis.verdict,
        shape="two_groups" if any(h.shape == "two_groups" for h in histograms) else "smooth",
        findings=[_disclosed(f, sizes.get(f.where.model, 0), floor) for f in diagnosis.findings],
        headline=diagnosis.headline,
        since=first,
        until=last,
        slow=value(table, pl.sum("slow")),
        slowed_by_system=value(table, pl.sum("system_slow")),
        failed=value(table, FAILED.sum()),
        engines=engines(calls),
        models=models,
    )
    prompt_cache = cache(calls, previous, diagnosis.lines, material.prices, floor)
    report = replace(
        report,
        cache=prompt_cache,
        cost=cost(table, material.prices, floor),
        slos=attainments(calls, settings.slos, floor),
    )
    if not report.is_detailed:
        return report
    return replace(
        report,
        blind_spots=diagnosis.blind_spots,
        timeline=timeline(calls, events, floor),
        slowest=[] if report.aggregate_only else slowest(calls),
        timeouts=None if report.is_narrowed else suggest_timeouts(calls, floor),
        cache_note=_cache_note(calls.height, prompt_cache),
    )


def _cache_note(requests: int, section: Cache | None) -> str | None:
    if section is None:
        return f"No record says how many tokens were cached. {_TURN_ON_COUNTS}"
    if (unknown := section.unknown_requests) > requests / 10:
        return f"{counted(unknown, 'request')} gave no cached count. {_TURN_ON_COUNTS}"
    if section.estimated_requests > requests / 10:
        return (
            "The engine gave no cached counts, so these are estimates, from the prompts' "
            "fingerprints and its own hit counters. For exact ones, start vLLM with "
            "--enable-prompt-tokens-details."
        )
    return None


def _disclosed(finding: Finding, requests: int, floor: int) -> Finding:
    """`requests` are those of its model."""
    if floor == 1:
        return finding
    if finding.requests < floor:
        evidence = f"Withheld, as it is about fewer than {floor} requests."
        return replace(timeless(finding), where=Where(), evidence=evidence, lost_s=None, gain=None)
    if finding.culprits and finding.culprits[1] < floor:
        evidence = finding.evidence.removesuffix(finding.culprits[0]).strip()
        finding = replace(finding, evidence=evidence, culprits=None)
    since, until = finding.where.since, finding.where.until
    where = replace(
        finding.where,
        since=since and _whole_minute(since),
        until=until and _whole_minute(until) + _MINUTE,
    )
    gains = (finding.gain or {}).items()
    return replace(
        finding,
        where=where,
        began=finding.began and _whole_minute(finding.began),
        ended=finding.ended and _whole_minute(finding.ended) + _MINUTE,
        gain={name: gain for name, gain in gains if requests >= _FEWEST_FOR[name]} or None,
    )


def _whole_minute(moment: datetime) -> datetime:
    """An exact time would point to one request."""
    return moment.replace(second=0, microsecond=0)


def _nothing_found(store: RecordStore, report: Report) -> str:
    if report.synthetic:
        return "No request is left without the load tests and warm-ups."
    period = store.period(Selection()) if report.filters else None
    if period is None:
        return (
            "There are no records yet. Send requests through tailgate serve, "
            "or read a log with tailgate import."
        )
    if is_made_up(period[0]):
        return "No request matches these filters. An imported log's times are made up, from 1970."
    first, last = (f"{at.astimezone(report.zone):%Y-%m-%d %H:%M %Z}" for at in period)
    return f"No request matches these filters. The records run from {first} to {last}."
