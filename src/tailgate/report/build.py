"""From a store to a Report.

A small period is diagnosed whole, and a large one comes as the sum of its hours' digests. Either
way the sections get a diagnosis, whose table has all the requests or a random sample, and a tally
that counts all of them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import polars as pl

from tailgate.config import Settings
from tailgate.diagnosis import policy
from tailgate.diagnosis.causes.slowness import SLOWDOWNS
from tailgate.diagnosis.results import Diagnosis, Finding, Gain, HealthyLine, is_made_up
from tailgate.frame import OK, SYNTHETIC
from tailgate.record import format_time
from tailgate.report.cache import Cache, cache
from tailgate.report.contents import (
    MINUTE,
    SMALLEST_GROUP,
    Details,
    ModelSection,
    Pseudonyms,
    Report,
    Sample,
    disclosed,
    whole_minute,
    without_times,
)
from tailgate.report.hours import SHOWN, Digest, Hours, Part, Reader
from tailgate.report.latency import compare_stages, histogram, mix, replicas, scatter, slowest
from tailgate.report.measures import (
    ENDED_AT,
    MODEL_CALL,
    TIMES,
    Amount,
    Count,
    Prices,
    added,
    attainments,
    cost,
    engines,
    limits_of,
    spread,
    synthetic,
    tallied_spread,
    tally,
)
from tailgate.report.trends import Shift, change, suggest_timeouts, timeline
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import counted, duration

_MOST_LISTED, _MOST_DETAILED = 20, 4  # models
_WORTH_A_NOTE = 0.1  # of the requests lack a cached count
_TURN_ON_COUNTS = (
    "Start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report. "
    "Streams need usage too: inject_usage, or stream_options.include_usage. "
    "An imported log needs input_tokens and cached_tokens."
)

# How the hours' findings are joined.
_LONGEST_LULL = timedelta(minutes=10)  # within one spell of a fault
_MOST_SPELLS = 3  # A fault that comes more often is one finding.
_WHOLE_PERIOD = 0.8  # of it
_WORTH_A_MENTION = 0.25  # of the worst fault's harm, to be in the headline
_WORTH_A_FINDING = 0.1  # of a model's slow requests, for a cause in the workload
_NORMAL_90 = 1.645

_Section = TypeVar("_Section")


@dataclass(frozen=True, kw_only=True)
class _Period:
    diagnosis: Diagnosis
    counts: pl.DataFrame  # the tally
    extremes: pl.DataFrame  # at least the first and last requests, and the slowest
    with_tests: bool
    previous: pl.DataFrame | None = None
    sample: Sample | None = None  # None if the diagnosis's table has every request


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
    names, floor = Pseudonyms(), SMALLEST_GROUP if aggregate_only else 1
    reader = Reader(store, selection, settings or Settings(), names if aggregate_only else None)
    if with_tests is None and selection.run is not None:
        with_tests = True
    hours = reader.hours_if_large()
    period = (hours and _in_slices(reader, hours, with_tests, floor)) or _whole(reader, with_tests)
    filters = selection.equal
    if aggregate_only:
        filters = {kind: names.of(kind, name) for kind, name in filters.items()}
    is_the_run = period.with_tests and selection.run is not None  # That needs no remark.
    limits = {"since": selection.since, "until": selection.until}
    report = Report(
        requests=period.diagnosis.requests,
        verdict="insufficient_data",
        headline="",
        store=None if aggregate_only else store.name,
        filters={name: format_time(at) for name, at in limits.items() if at} | filters,
        aggregate_only=aggregate_only,
        synthetic=None if is_the_run else synthetic(period.counts, not period.with_tests, floor),
        zone=zone,
    )
    if report.requests == 0:
        report = replace(report, headline=_nothing_found(store, report))
    elif report.requests < floor:
        few = counted(report.requests, "request")
        report = replace(report, headline=f"Only {few}: too few to describe without showing them.")
    else:
        report = _described(report, period, reader, floor)
    report = replace(report, names=names.key)
    return without_times(report) if report.since and is_made_up(report.since) else report


def _whole(reader: Reader, with_tests: bool | None) -> _Period:
    material = reader.whole()
    if with_tests is None:  # One stray call must not hide a whole load test.
        real = material.frame.select((pl.col(SHOWN) & MODEL_CALL & ~SYNTHETIC).sum()).item()
        with_tests = real < policy.FEWEST_REQUESTS
    material = material if with_tests else material.without_tests()
    diagnosis = material.diagnosis()
    return _Period(
        diagnosis=diagnosis,
        counts=added([tally(diagnosis.table, limits_of(reader.settings.slos)), material.tests]),
        extremes=diagnosis.table,
        with_tests=with_tests,
        previous=material.previous() if diagnosis.requests else None,
    )


def _in_slices(reader: Reader, hours: Hours, with_tests: bool | None, floor: int) -> _Period | None:
    digest = reader.digest(hours, bool(with_tests))
    if digest is None:  # The records have expired meanwhile.
        return None
    real = _requests(digest.tally.filter("is_call", of="time"))
    if with_tests is None and real < policy.FEWEST_REQUESTS and "test" in digest.tally["of"]:
        return _in_slices(reader, hours, True, floor)
    sample = Sample(
        requests=digest.sample.height, share=digest.share, slos_are_exact=digest.limits is not None
    )
    return _Period(
        diagnosis=_joined(digest, floor),
        counts=digest.tally,
        extremes=digest.extremes,
        with_tests=bool(with_tests),
        sample=sample if digest.share < 1 else None,
    )


def _described(report: Report, period: _Period, reader: Reader, floor: int) -> Report:
    diagnosis, sample = period.diagnosis, period.sample
    faults = pl.Series([f.cause for f in diagnosis.findings if f.kind == "system"], dtype=pl.String)
    is_fault = pl.col("cause").is_in(faults.implode()).fill_null(False)
    calls, extremes = (
        table.filter(MODEL_CALL).with_columns(system_slow=is_fault)
        for table in (diagnosis.table, period.extremes)
    )
    counts = period.counts.with_columns(
        slow=pl.col("requests") * pl.col("cause").is_not_null(),
        system_slow=pl.col("requests") * is_fault,
    )
    minutes = counts.filter(of="time")
    first, last = period.extremes["started_at"].gather([0, -1])
    prices = _prices(reader, minutes["model"].unique())
    models = model_sections(calls, counts, diagnosis.lines, period.previous, floor, sample)
    sizes = {model.model: model.requests for model in models}
    sizes.setdefault(None, max(sizes.values(), default=0))
    histograms = [m.details.histogram for m in models if m.details and m.details.histogram]
    report = replace(
        report,
        verdict=diagnosis.verdict,
        shape="two_groups" if any(h.shape == "two_groups" for h in histograms) else "smooth",
        findings=[disclosed(f, sizes.get(f.where.model, 0), floor) for f in diagnosis.findings],
        headline=diagnosis.headline,
        since=whole_minute(first) if report.aggregate_only else first,
        until=whole_minute(last) + MINUTE if report.aggregate_only else last,
        sample=sample,
        slow=int(minutes["slow"].sum()),
        slowed_by_system=int(minutes["system_slow"].sum()),
        failed=int(minutes["failed"].sum()),
        engines=engines(counts),
        models=models,
        cache=_cache(period, calls, reader, prices, floor),
        cost=cost(period.counts, prices, floor),
        slos=attainments(counts, reader.settings.slos, floor),
    )
    if not report.is_detailed:
        return report
    replica, minutes = report.filters.get("replica"), minutes.filter("is_call")
    events = [e for e in reader.events(first, last) if not replica or e.replica in (None, replica)]
    timeouts = None if report.is_narrowed else suggest_timeouts(calls, floor, extremes)
    are_spans = calls["source"].eq_missing("span").all()  # No flag adds a cached count to those.
    return replace(
        report,
        blind_spots=diagnosis.blind_spots,
        timeline=timeline(calls, events, floor, minutes if sample else None),
        slowest=[] if report.aggregate_only else slowest(extremes),
        timeouts=_scaled(timeouts, sample),
        cache_note=None if are_spans else _cache_note(_requests(minutes), report.cache),
    )


def model_sections(
    calls: pl.DataFrame,
    counts: pl.DataFrame,
    lines: Sequence[HealthyLine],
    previous: pl.DataFrame | None,
    floor: int,
    sample: Sample | None = None,
) -> list[ModelSection]:
    """Those that the system slowed most come first, then the busiest."""
    ranked = (
        counts.filter("is_call", of="time")
        .group_by("model")
        .agg(pl.sum("requests", "slow", "failed", "system_slow"))
        .filter(pl.col("requests") >= floor)
        .sort("system_slow", "requests", "model", descending=[True, True, False])
    )
    sections: list[ModelSection] = []
    for row in ranked.drop("system_slow").head(_MOST_LISTED).iter_rows(named=True):
        same = pl.col("model").eq_missing(row["model"])
        own, exact = calls.filter(same), counts.filter(same) if sample else None
        line = next((line for line in lines if line.model == row["model"]), None)
        detailed = sum(bool(section.details) for section in sections)
        details = None
        if own.height >= policy.FEWEST_REQUESTS and detailed < _MOST_DETAILED:
            before = None if previous is None else previous.filter(same)
            details = Details(
                scatter=scatter(own, line, floor),
                histogram=histogram(own, "total_ms", floor),
                ttft_histogram=histogram(own, "ttft_ms", floor),
                stages=compare_stages(own, floor),
                replicas=replicas(own, floor, exact),
                mix=mix(own, floor, exact),
                change=change(own, before, line, floor),
            )
        done = own.select("outcome", *TIMES).filter(OK)
        row |= {
            name: spread(done[name], floor) if exact is None else tallied_spread(exact, name, floor)
            for name in TIMES
        }
        sections.append(ModelSection(**row, healthy_line=line, details=_scaled(details, sample)))
    return sections


def _prices(reader: Reader, models: pl.Series) -> Prices:
    real_names = reader.names.key if reader.names else {}
    prices = {model: reader.settings.price_of(real_names.get(model, model)) for model in models}
    return {model: price for model, price in prices.items() if price}


def _cache(
    period: _Period, calls: pl.DataFrame, reader: Reader, prices: Prices, floor: int
) -> Cache | None:
    unbroken = None
    if period.sample and (calls["session"].count() or calls["cache_write_tokens"].sum()):
        unbroken = reader.latest(period.with_tests)
    found = cache(calls, period.previous, period.diagnosis.lines, prices, floor, unbroken)
    return _scaled(found, period.sample)


def _scaled(section: _Section, sample: Sample | None) -> _Section:
    """With a sample's counts and amounts as they are estimated for all requests."""
    if sample is None:
        return section

    def scaled(part: Any, kind: object = None) -> Any:
        if kind in (Count, Amount) and part is not None:
            return round(part / sample.share) if kind == Count else part / sample.share
        if isinstance(part, Shift) and part.measure == "requests_per_s":
            return replace(part, before=part.before / sample.share, after=part.after / sample.share)
        if is_dataclass(part) and not isinstance(part, type):
            return replace(
                part, **{f.name: scaled(getattr(part, f.name), f.type) for f in fields(part)}
            )
        return list(map(scaled, part)) if isinstance(part, list) else part

    estimated: _Section = scaled(section)
    return estimated


def _requests(counts: pl.DataFrame) -> int:
    return int(counts["requests"].sum())


def _cache_note(requests: int, section: Cache | None) -> str | None:
    if section is None:
        return f"No record says how many tokens were cached. {_TURN_ON_COUNTS}"
    if (unknown := section.unknown_requests) > _WORTH_A_NOTE * requests:
        return f"{counted(unknown, 'request')} gave no cached count. {_TURN_ON_COUNTS}"
    if section.estimated_requests > _WORTH_A_NOTE * requests:
        return (
            "The engine gave no cached counts, so these are estimates, from the prompts' "
            "fingerprints and its own hit counters. For exact ones, start vLLM with "
            "--enable-prompt-tokens-details."
        )
    return None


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


def _joined(digest: Digest, floor: int) -> Diagnosis:
    """What one diagnosis of the whole period would say, from the findings of its hours."""
    minutes = digest.tally.filter(of="time")
    slow = minutes.drop_nulls("cause")
    sizes, slow_by_model = (
        dict(part.group_by("model").agg(pl.sum("requests")).iter_rows()) for part in (minutes, slow)
    )
    requests, all_slow = _requests(minutes), max(1, _requests(slow))
    faults = sorted(_faults(digest.parts, sizes), key=lambda parts: -_harm(parts))
    findings = [_fault(parts, digest, all_slow, floor) for parts in faults]
    findings += [
        replace(part.finding, share=part.slow / all_slow)
        for part in sorted(digest.parts, key=lambda part: -part.finding.requests)
        if part.finding.kind == "workload"
        and part.slow >= _WORTH_A_FINDING * slow_by_model.get(part.finding.where.model, 0)
    ]
    if len(digest.lines) == 1 and {f.where.model for f in findings} == {digest.lines[0].model}:
        findings = [replace(found, where=replace(found.where, model=None)) for found in findings]
    if faults:
        is_close = faults[1:] and _harm(faults[1]) >= _WORTH_A_MENTION * _harm(faults[0])
        also = f" Also, {findings[1].summary}." if is_close else ""
        headline = f"The system is at fault: {findings[0].summary}.{also}"
    elif not digest.lines:
        headline = "No verdict: too few requests have an output token count to judge their time by."
    elif findings:
        headline = f"It is the workload, not the system: {findings[0].summary}."
    elif (times := tallied_spread(digest.tally, "total_ms", floor)) and times.p50 and times.p99:
        percentiles = f"the median is {duration(times.p50)} and P99 is {duration(times.p99)}"
        headline = f"Nothing stands out in this period: {percentiles}."
    else:
        headline = "Nothing stands out in this period."
    return Diagnosis(
        requests=requests,
        verdict="system" if faults else "workload" if digest.lines else "insufficient_data",
        headline=headline,
        findings=findings,
        blind_spots=[spot for spot, count in digest.blind_spots if 2 * count >= requests],
        lines=digest.lines,
        table=digest.sample,
    )


def _faults(parts: Sequence[Part], sizes: dict[str | None, int]) -> Iterator[list[Part]]:
    """The parts of each fault whose harm adds up, over the whole period or in one spell."""

    def kind(part: Part) -> tuple[str, str | None, str | None]:
        cause, where = part.finding.cause, part.finding.where
        return cause, where.model, where.replica if cause in SLOWDOWNS else None

    parts = sorted((part for part in parts if part.finding.kind == "system"), key=_began)
    harm = defaultdict[object, float](float)
    for part in parts:
        harm[kind(part)] += part.harm
    places = defaultdict[tuple[bool, object, str | None], list[Part]](list)
    for part in parts:
        where = part.finding.where
        is_chronic = harm[kind(part)] >= policy.FAULT_HARM_PER_REQUEST * sizes.get(where.model, 0)
        places[is_chronic, kind(part), None if is_chronic else where.replica].append(part)
    for (is_chronic, *_), own in places.items():
        spells = [spell for spell in _spells(own) if is_chronic or _is_an_incident(spell)]
        if len(spells) > _MOST_SPELLS:
            spells = [[part for spell in spells for part in spell]]
        yield from spells


def _spells(parts: Sequence[Part]) -> list[list[Part]]:
    spells, until = [[parts[0]]], _ended(parts[0])
    for part in parts[1:]:
        if _began(part) - until > _LONGEST_LULL:
            spells.append([])
        spells[-1].append(part)
        until = max(until, _ended(part))
    return spells


def _is_an_incident(spell: Sequence[Part]) -> bool:
    """The edge of an hour may cut an incident in two, so neighbours count together."""
    return any(a + b >= 1 for a, b in pairwise([0.0, *(part.strength for part in spell)]))


def _fault(parts: Sequence[Part], digest: Digest, all_slow: int, floor: int) -> Finding:
    """With the sums and times of all its parts, and the words of the worst in its main place."""
    by_replica = Counter[str | None]()
    for part in parts:
        by_replica[part.finding.where.replica] += math.ceil(part.harm)
    ((replica, _),) = by_replica.most_common(1)
    in_place = (part for part in parts if part.finding.where.replica == replica)
    worst = max(in_place, key=lambda part: part.harm).finding
    shown = disclosed(replace(worst, gain=None), worst.requests, floor)
    evidence = shown.evidence
    if len(parts) > 1:
        spells = len(_spells(parts))
        came = f"It came {spells:,} times. " if spells > 1 else ""
        evidence = f"{came}These figures are from its worst stretch. {evidence}"
    first, last = digest.extremes["started_at"].gather([0, -1])
    began, ended = _began(parts[0]), max(map(_ended, parts))
    ongoing = any(part.finding.ongoing and part.read_until >= last for part in parts)
    is_part = ended - began < _WHOLE_PERIOD * (last - first)
    found = replace(
        worst,
        where=replace(
            worst.where, since=began if is_part else None, until=ended if is_part else None
        ),
        share=sum(part.slow for part in parts) / all_slow,
        requests=sum(part.finding.requests for part in parts),
        evidence=evidence,
        culprits=shown.culprits,
        began=began,
        ended=None if ongoing else ended,
        ongoing=ongoing,
        lost_s=round(sum(part.finding.lost_s or 0 for part in parts), 3),
    )
    return replace(found, gain=_gains(found, digest))


def _gains(finding: Finding, digest: Digest) -> dict[str, Gain] | None:
    """The sample shows by what factor a fix would lower each percentile of the tally."""
    same, total = pl.col("model").eq_missing(finding.where.model), pl.col("total_ms")
    is_victim = (pl.col("cause") == finding.cause) & ENDED_AT.ge(finding.began)
    if finding.ended:
        is_victim &= pl.col("started_at") <= finding.ended
    if finding.where.replica and finding.cause in SLOWDOWNS:
        is_victim &= pl.col("replica") == finding.where.replica
    # A first token that was only held back doesn't make the whole answer come sooner.
    fixed = pl.max_horizontal(total - pl.col("lost_ms"), pl.min_horizontal(total, "expected_ms"))
    done = digest.sample.lazy().filter(same, OK, total > 0)
    now, without = done.select(
        total, fixed=pl.when(is_victim).then(fixed).otherwise(total)
    ).collect()
    times = tallied_spread(digest.tally.filter(same), "total_ms", 1)
    if len(now) < policy.FEWEST_REQUESTS or not (times and times.p95 and times.p99):
        return None

    def gain(level: float, now_ms: float) -> Gain:
        error = _NORMAL_90 * math.sqrt(level * (1 - level) / len(now))
        levels = np.clip([level - error, level, level + error], 0, 1)
        sampled = np.quantile(without, levels) / np.quantile(now, level)
        low, middle, high = (sampled * now_ms).round(1).tolist()
        return Gain(now_ms=round(now_ms, 1), without_ms=middle, low_ms=low, high_ms=high)

    return {"p95": gain(0.95, times.p95), "p99": gain(0.99, times.p99)}


def _harm(parts: Sequence[Part]) -> float:
    return sum(part.harm for part in parts)


def _began(part: Part) -> datetime:
    return part.finding.began or part.read_until


def _ended(part: Part) -> datetime:
    return part.finding.ended or part.read_until
