"""From a store to a Report."""

from dataclasses import replace
from datetime import datetime, timedelta, tzinfo

import polars as pl

from tailgate.config import Settings
from tailgate.diagnosis.made_up_times import is_made_up, timeless
from tailgate.diagnosis.results import Finding, Where
from tailgate.diagnosis.sections.cache import Cache, cache
from tailgate.diagnosis.sections.cost import cost
from tailgate.diagnosis.sections.engines import engines
from tailgate.diagnosis.sections.measures import FAILED, MODEL_CALL, value
from tailgate.diagnosis.sections.model import model_sections
from tailgate.diagnosis.sections.scatter import slowest
from tailgate.diagnosis.sections.slos import attainments
from tailgate.diagnosis.sections.synthetic import synthetic
from tailgate.diagnosis.sections.table import marked_table
from tailgate.diagnosis.sections.timeline import timeline
from tailgate.diagnosis.sections.timeouts import suggest_timeouts
from tailgate.diagnosis.tail import diagnose
from tailgate.record import format_time
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.report.contents import Report
from tailgate.views.report.material import SHOWN, Material, events_during, read_material
from tailgate.views.report.pseudonyms import Pseudonyms
from tailgate.views.report.untimed import without_times
from tailgate.views.text import counted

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


def _described(report: Report, material: Material, settings: Settings, floor: int) -> Report:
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
