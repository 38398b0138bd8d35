"""Reads a period of any length in bounded memory.

A small period is read whole. A large one is read and diagnosed in slices, and each hour of it is
boiled down to a digest: a tally, its findings, its extreme requests and a random sample. Digests
add up, and the store keeps those of finished hours, so an hour is diagnosed only once.

A filter chooses which requests are shown, never what counts as healthy. So the period's other
requests are read too, and some of those before it.
"""

import io
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import chain, groupby, pairwise
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
import numpy as np
import polars as pl

from tailgate import __version__
from tailgate.config import Settings
from tailgate.diagnosis import policy
from tailgate.diagnosis.attribution import CAUSES
from tailgate.diagnosis.causes.slowness import SLOWDOWNS
from tailgate.diagnosis.features import MOST_PREFIXES
from tailgate.diagnosis.ledger import Symptom
from tailgate.diagnosis.results import BlindSpot, Diagnosis, Finding, HealthyLine
from tailgate.diagnosis.statistics import best_run
from tailgate.diagnosis.tail import NEEDED_COLUMNS, diagnose
from tailgate.errors import StoreError
from tailgate.frame import SCHEMA, SYNTHETIC
from tailgate.record import FleetEvent
from tailgate.report.cache import (
    LACKS_COUNT,
    MOST_COMPARED,
    MOST_WRITES_TRACED,
    estimated_cached_tokens,
)
from tailgate.report.contents import MINUTE, Pseudonyms
from tailgate.report.find import history_before, stand_in_for_counts
from tailgate.report.latency import MOST_SLOWEST
from tailgate.report.measures import (
    ENDED_AT,
    HOUR,
    MODEL_CALL,
    Limits,
    added,
    copied,
    limits_of,
    slo_tally,
    tally,
    tests_tally,
    value,
)
from tailgate.report.trends import sets_a_timeout
from tailgate.store.frames import is_selected
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.store.schema import storable

log = logging.getLogger("tailgate")

MOST_READ_WHOLE = 300_000  # records
MOST_IN_A_SLICE = 80_000  # With its history, a slice stays under `MOST_PREFIXES`.
MOST_SAMPLED = 100_000
KEPT_SHARE = 0.05  # of an hour's requests are in the sample that the store keeps
# Another release may diagnose otherwise, so its digests are made again. Raise the last number
# when a digest changes between releases.
DIGEST_VERSION = f"{__version__}/1"

AN_HOUR = timedelta(hours=1)
_INSTANT = timedelta(microseconds=1)
_HISTORY, _SLICE_HISTORY = 20_000, 8000  # requests
_EVENTS_BEFORE = timedelta(minutes=10)  # A replica that joined just before is still cold.
# The last requests of a run or a slice share their replicas with later ones.
_AFTER_A_RUN, _AFTER_A_SLICE = timedelta(minutes=1), timedelta(seconds=20)
_SETTLED_AFTER = timedelta(minutes=10)  # A record is written only when its request has ended.
_WATCHED = timedelta(hours=24)
_MOST_PENDING = 100_000  # rows of digests, before they are added to the sum
_HOUR_S = 3600
_BY_THE_MINUTE_S = 72 * _HOUR_S  # A longer period's timeline has buckets of whole hours.
_MOST_NAMES = 100_000  # in a tally. Only templates can be so many, and the rarest are pooled.
_SCOPES = ("replica", "app", "template")  # in which the diagnosis looks for an incident

_FRAMES = ("tally", "sample", "extremes")

SHOWN = "shown"
_MATCHES = "matches"  # every filter but the period
_SECTION_COLUMNS = (
    *("record_id", "request_id", "started_at", "gateway", "source", "pool", "replica", "dialect"),
    *("replica_labels", "model", "operation", "stream", "app", "session", "run", "request_class"),
    *("template", "thinking", "max_tokens", "has_tools", "structured_output", "images", "status"),
    *("finish_reason", "attempts", "client_retry", "outcome", "input_tokens", "cached_tokens"),
    *("cache_write_tokens", "output_tokens", "reasoning_tokens", "cache", "miss_reason"),
    *("changed_part", "changed_offset", "cost", "upload_ms", "gateway_ms", "wait_ms", "retry_ms"),
    *("connect_ms", "upstream_ttft_ms", "queue_ms", "ttft_ms", "decode_ms", "tpot_ms"),
    *("max_gap_ms", "stalls", "held_ms", "client_blocked_ms", "finish_ms", "total_ms"),
    *("inflight", "kv_usage", "engine", "is_provider", "engine_hit_rate"),
)
_COLUMNS = [name for name in SCHEMA if name in (*NEEDED_COLUMNS, *_SECTION_COLUMNS)]

Hours = dict[datetime, int]  # the number of records in each


@dataclass(frozen=True, kw_only=True)
class Material:
    """Requests as they were read. The column SHOWN marks those that the report is about."""

    frame: pl.DataFrame
    events: list[FleetEvent]
    tests: pl.DataFrame  # their tally

    def previous(self) -> pl.DataFrame | None:
        """The calls that the filters match before the period, back to the last long pause."""
        if not (self.frame[_MATCHES] & ~self.frame[SHOWN]).any():
            return None
        pauses = (pl.col("started_at").diff() >= AN_HOUR).fill_null(False).cum_sum()
        is_unbroken = pauses == pauses.filter(SHOWN).first()
        return self.frame.filter(is_unbroken, _MATCHES, ~pl.col(SHOWN), MODEL_CALL)

    def without_tests(self) -> "Material":
        """They stay in the frame, since they were load on the replicas like any other."""
        return replace(self, frame=self.frame.with_columns(pl.col(SHOWN, _MATCHES) & ~SYNTHETIC))

    def diagnosis(self) -> Diagnosis:
        """Its table has just the columns that the sections read."""
        found = diagnose(
            self.frame, self.events, None if self.frame[SHOWN].all() else pl.col(SHOWN)
        )
        table = found.table.select(
            *_SECTION_COLUMNS,
            *("prefix", "estimated_cached_tokens", "expected_ms", "lost_ms", "harm"),
            pl.col("cause").cast(pl.String),
            pl.col("slow", "above_line").fill_null(False),
        )
        return replace(found, table=table)


class Part(msgspec.Struct, frozen=True):
    """A finding, with the counts and times of one hour or slice alone. It names its model."""

    finding: Finding
    read_until: datetime  # when the last request of its slice came
    slow: float  # the requests of which it is the main cause
    harm: float  # For a cause in the workload, it is the number of requests.
    strength: float  # From 1 up, it would be an incident in a period of any length.


class Digest(msgspec.Struct, frozen=True, kw_only=True):
    """What some stretch of time yields: a slice of an hour, an hour, or a whole period."""

    version: str = DIGEST_VERSION
    records: int = 0  # that the store had for the hour, to notice late ones
    limits: Limits | None  # of the SLOs that the tally counts, or None if it has estimates
    tally: pl.DataFrame
    share: float
    sample: pl.DataFrame  # the requests whose random `draw` is under `share`
    extremes: pl.DataFrame  # the first and last requests, the slowest, and those that set timeouts
    parts: list[Part]
    lines: list[HealthyLine]
    blind_spots: list[tuple[BlindSpot, int]]  # with the number of requests that had each
    slowed_since: datetime | None  # the onset of a slowdown that goes on at its end


@dataclass(frozen=True)
class Reader:
    """Reads the requests of one report. With `names`, nothing that it returns has a real name."""

    store: RecordStore
    selection: Selection
    settings: Settings
    names: Pseudonyms | None = None

    def period(self) -> Selection:
        """All the requests that must be read. For a run, they are those of its own minutes."""
        asked = self.selection
        period = Selection(since=asked.since, until=asked.until, model=asked.model)
        if asked.run is not None and (ran := self.store.period(replace(period, run=asked.run))):
            after = ran[1] + _AFTER_A_RUN
            return replace(period, since=ran[0], until=min(after, asked.until or after))
        return period

    def hours_if_large(self) -> Hours | None:
        period = self.period()
        if self.store.frame(period, ["started_at"], MOST_READ_WHOLE + 1).height <= MOST_READ_WHOLE:
            return None
        return self.store.count_by_hour(period.since, period.until)

    def whole(self) -> Material:
        period = self.period()
        return self._read(period, period.until, _HISTORY)

    def latest(self, with_tests: bool) -> pl.DataFrame:
        """An unbroken run of calls at the end of the period."""
        period = self.period()
        times = self.store.frame(period, ["started_at"], MOST_WRITES_TRACED)["started_at"]
        found = self._read(replace(period, since=times[0]), period.until, history=0)
        return (found if with_tests else found.without_tests()).frame.filter(SHOWN, MODEL_CALL)

    def events(self, first: datetime, last: datetime) -> list[FleetEvent]:
        found = self.store.events(first - _EVENTS_BEFORE, last + timedelta(seconds=1))
        return self.names.events(found) if self.names else found

    def digest(self, hours: Hours, with_tests: bool) -> Digest | None:
        """Of the whole period. It is None if no record is left in it."""
        period = self.period()
        if with_tests or self.names or self.selection.equal.keys() - {"model"}:
            # The store's digests are of all real requests under their real names.
            return _total(found for _, found in self.digest_anew(period, hours, 1, with_tests))
        digests = _every_hour(self.store, self.settings, replace(period, model=None), hours)
        return _total(map(self._as_asked, digests))

    def _as_asked(self, digest: Digest) -> Digest:
        """A digest of everything, with this report's model, template names and SLOs."""
        if (model := self.selection.model) is not None:
            frames = {name: getattr(digest, name).filter(model=storable(model)) for name in _FRAMES}
            parts = [part for part in digest.parts if part.finding.where.model == model]
            digest = msgspec.structs.replace(digest, parts=parts, **frames)
        if templates := self.settings.templates:
            digest = _renamed(digest, templates)
        limits = limits_of(self.settings.slos)
        if digest.limits == limits or not limits:
            return msgspec.structs.replace(digest, limits=limits)
        estimates = slo_tally(digest.sample, limits)
        estimates = estimates.with_columns(
            (pl.col("requests") / digest.share).round().cast(pl.Int64)
        )
        counts = added([digest.tally.filter(pl.col("of") != "slo"), estimates.drop("hour")])
        return msgspec.structs.replace(digest, limits=None, tally=counts)

    def digest_anew(
        self,
        period: Selection,
        hours: Hours,
        share: float,
        with_tests: bool = False,
        slowed_since: datetime | None = None,
    ) -> Iterator[tuple[datetime, Digest]]:
        """Each of these hours, as far as it lies in the period, in order of time."""

        def of_slices() -> Iterator[tuple[datetime, Digest]]:
            nonlocal slowed_since
            for piece in self._slices(period, hours):
                assert piece.since and piece.until
                found = self._read(
                    piece, piece.until + _AFTER_A_SLICE, _SLICE_HISTORY, slowed_since
                )
                found = found if with_tests else found.without_tests()
                own = [h for h in sorted(hours) if piece.since - AN_HOUR < h < piece.until]
                for hour, digest in _by_hour(found, own, share, limits, slowed_since):
                    slowed_since = digest.slowed_since
                    yield hour, digest
                del found  # Otherwise it would be held while the next slice is read.

        limits = limits_of(self.settings.slos)
        for hour, pieces in groupby(of_slices(), itemgetter(0)):
            if total := _total(digest for _, digest in pieces):
                yield hour, msgspec.structs.replace(total, records=hours[hour])

    def _slices(self, period: Selection, hours: Hours) -> Iterator[Selection]:
        """Quiet hours go together, since a diagnosis has a fixed cost. A busy one is cut up."""
        runs: list[list[datetime]] = []
        size = 0
        for hour in sorted(hours):
            if not runs or size + hours[hour] > MOST_IN_A_SLICE:
                runs.append([])
                size = 0
            runs[-1].append(hour)
            size += hours[hour]
        for first, *others in runs:
            end = max(others, default=first) + AN_HOUR
            edges = [max(first, period.since or first), min(end, period.until or end)]
            if hours[first] > MOST_IN_A_SLICE:
                busy = replace(period, since=edges[0], until=edges[1])
                times = self.store.frame(busy, ["started_at"])["started_at"]
                count = math.ceil(len(times) / MOST_IN_A_SLICE)
                edges += [times[len(times) * number // count] for number in range(1, count)]
            for since, until in pairwise(sorted(set(edges))):
                yield replace(period, since=since, until=until)

    def _may_match(self, period: Selection) -> bool:
        """Asking is far quicker than reading a slice in which the filters show nothing."""
        # The store knows a template only by its ID.
        template = None if self.settings.templates else self.selection.template
        wanted = replace(self.selection, since=period.since, until=period.until, template=template)
        return not wanted.equal or self.store.period(wanted) is not None

    def _read(
        self,
        period: Selection,
        until: datetime | None,
        history: int,
        slowed_since: datetime | None = None,
    ) -> Material:
        """The period is shown. What follows it `until` then is read as load."""
        store, selection = self.store, self.selection
        frame = pl.DataFrame(schema={name: SCHEMA[name] for name in _COLUMNS})
        if self._may_match(period):
            frame = store.frame(replace(period, until=until), _COLUMNS)
        if period.since and frame.height and history:
            models = frame["model"].value_counts().sort("count", "model", descending=True)["model"]
            past = history_before(store, period.since, models, _COLUMNS, history)
            if slowed_since:  # A slowdown that outlasts the history would pass for healthy.
                healthy = history_before(store, slowed_since, models, _COLUMNS, history)
                past = (
                    pl.concat([healthy, past]).unique("record_id").sort("started_at", "record_id")
                )
            frame = pl.concat([past, frame], rechunk=True)
        if templates := self.settings.templates:
            frame = frame.with_columns(pl.col("template").replace(templates))
            template = templates.get(selection.template or "", selection.template)
            selection = replace(selection, template=template)
        frame = frame.with_columns(
            is_selected(replace(selection, since=period.since, until=period.until)).alias(SHOWN),
            is_selected(replace(selection, since=None)).alias(_MATCHES),
        )
        if not frame[SHOWN].any():
            frame = frame.clear()
        frame = frame.with_columns(_prefixes(store, frame, period.model))
        frame = frame.with_columns(estimated_cached_tokens(frame))
        if self.names:
            frame = self.names.frame(frame)
        return Material(
            frame=frame,
            events=self.events(*frame["started_at"].gather([0, -1])) if frame.height else [],
            tests=tests_tally(frame.lazy().filter(SHOWN)),
        )


def digest_finished_hours(
    store: RecordStore, now: datetime, at_most: int = 1, settings: Settings | None = None
) -> int:
    """Of the last day's hours, the oldest that lack a digest. Returns how many. Raises StoreError.

    A digest with other SLOs than those of `settings` is made again, so that reports are exact.
    """
    # Retention may be eating into the store's first hour, whose digest would be stale at once.
    first, _ = store.period(Selection()) or (now, now)
    day = Selection(since=max(first + _INSTANT, now - _WATCHED), until=now - _SETTLED_AFTER)
    hours = store.count_by_hour(day.since, day.until) if len(store.names) == 1 else {}
    reader = _reader_of_everything(store, settings or Settings())
    limits = limits_of(reader.settings.slos)
    slowed_since = {
        hour: digest.slowed_since
        for hour, digest in _kept(store, day, hours)
        if digest.limits == limits or not limits
    }
    lacking = [hour for hour in sorted(hours) if hour not in slowed_since and _covers(day, hour)]
    for hour in lacking[:at_most]:
        before = slowed_since.get(max((other for other in hours if other < hour), default=hour))
        for _, digest in reader.digest_anew(day, {hour: hours[hour]}, KEPT_SHARE, False, before):
            store.save_digest(hour, _encoded(digest))
            slowed_since[hour] = digest.slowed_since
    return len(lacking[:at_most])


def _reader_of_everything(store: RecordStore, settings: Settings) -> Reader:
    return Reader(store, Selection(), settings.model_copy(update={"templates": {}}))


def _every_hour(
    store: RecordStore, settings: Settings, period: Selection, hours: Hours
) -> Iterator[Digest]:
    """In order of time: the store's digests, and between them new ones, which it is given."""
    reader, lacking = _reader_of_everything(store, settings), dict(hours)
    settled, can_save, slowed_since = datetime.now(UTC) - _SETTLED_AFTER, True, None
    for kept_hour, kept in chain(_kept(store, period, hours), [(max(hours) + AN_HOUR, None)]):
        gap = {hour: lacking.pop(hour) for hour in list(lacking) if hour < kept_hour}
        for hour, digest in reader.digest_anew(period, gap, KEPT_SHARE, False, slowed_since):
            if can_save and _covers(period, hour) and hour + AN_HOUR <= settled:
                try:
                    store.save_digest(hour, _encoded(digest))
                except StoreError as error:
                    log.warning("%s; so the next report must read these hours again", error)
                    can_save = False
            yield digest
        if kept:
            del lacking[kept_hour]
            slowed_since = kept.slowed_since
            yield kept


def _kept(store: RecordStore, period: Selection, hours: Hours) -> Iterator[tuple[datetime, Digest]]:
    """The digests that still hold. One that can't be read is just made again."""
    for hour, data in store.digests(period.since, period.until):
        if _covers(period, hour):
            try:
                digest = msgspec.msgpack.decode(data, type=Digest, dec_hook=_frame_from_bytes)
            except (msgspec.MsgspecError, pl.exceptions.PolarsError):
                continue
            if (digest.version, digest.records) == (DIGEST_VERSION, hours.get(hour)):
                yield hour, digest


def _encoded(digest: Digest) -> bytes:
    def plain(value: Any) -> Any:
        if not isinstance(value, pl.DataFrame):
            return value.item()  # a NumPy scalar
        value.write_parquet(file := io.BytesIO(), statistics=False)
        return file.getvalue()

    return msgspec.msgpack.encode(digest, enc_hook=plain)


def _frame_from_bytes(_: type, data: bytes) -> pl.DataFrame:
    return pl.read_parquet(bytes(data))


def _covers(period: Selection, hour: datetime) -> bool:
    return (period.since or hour) <= hour and hour + AN_HOUR <= (period.until or hour + AN_HOUR)


def _prefixes(store: RecordStore, frame: pl.DataFrame, model: str | None) -> pl.Series:
    """Of the latest requests only, and only where needed. They are the largest part of a record."""
    latest = min(_prefixes_needed(frame), frame.height)
    if not latest:
        return pl.Series("prefix", dtype=pl.String).clear(frame.height)
    as_read = Selection(until=frame["started_at"][-1] + _INSTANT, model=model)
    found = store.frame(as_read, ("record_id", "prefix"), latest)
    ids = frame.select("record_id")
    return ids.join(found, "record_id", "left", maintain_order="left")["prefix"]


def _prefixes_needed(frame: pl.DataFrame) -> int:
    if stand_in_for_counts(frame["cached_tokens"]):
        return MOST_PREFIXES
    if (frame["miss_reason"] == "prefix_changed").any() or frame["cache_write_tokens"].sum():
        return MOST_WRITES_TRACED
    return MOST_COMPARED if frame.select(LACKS_COUNT.any()).item() else 0


def _by_hour(
    material: Material,
    hours: Sequence[datetime],
    share: float,
    limits: Limits,
    slowed_since: datetime | None,
) -> Iterator[tuple[datetime, Digest]]:
    """Diagnoses a slice, and shares out what it yields among its hours."""
    diagnosis = material.diagnosis()
    counts = added([tally(diagnosis.table, limits), material.tests])
    seed = diagnosis.table["started_at"].head(1).dt.epoch("us").abs().to_list()
    table = diagnosis.table.with_columns(
        draw=np.random.default_rng(seed).random(diagnosis.requests)
    )
    parts = defaultdict[datetime, list[Part]](list)
    for finding, victims in zip(diagnosis.findings, diagnosis.victims, strict=True):
        for hour, part in _parts(finding, victims, table):
            parts[hour].append(part)
    onsets = [f.began for f in diagnosis.findings if f.cause in SLOWDOWNS and f.ongoing and f.began]
    if table.height:
        slowed_since = min([*onsets, slowed_since or onsets[0]]) if onsets else None
    for hour in hours:
        own = table.filter(HOUR.eq(hour))
        digest = Digest(
            limits=limits,
            tally=counts.filter(hour=hour).drop("hour"),
            share=share,
            sample=copied(own.filter(pl.col("draw") < share)),
            extremes=_extremes(own),
            parts=parts[hour],
            lines=diagnosis.lines,
            blind_spots=[(spot, own.height) for spot in diagnosis.blind_spots],
            slowed_since=slowed_since if slowed_since and slowed_since < hour + AN_HOUR else None,
        )
        yield hour, digest


def _parts(
    finding: Finding, victims: pl.DataFrame, table: pl.DataFrame
) -> Iterator[tuple[datetime, Part]]:
    model, read_until = victims["model"][0], table["started_at"][-1]
    slow, lost_ms = finding.share * float(table["slow"].sum()), float(victims["lost_ms"].sum())
    for (hour,), own in victims.group_by(HOUR, maintain_order=True):
        share, harm = own.height / victims.height, float(own["harm"].sum())
        part = replace(finding, where=replace(finding.where, model=model), requests=own.height)
        if finding.kind == "workload":
            yield hour, Part(part, read_until, slow * share, harm=own.height, strength=0)
            continue
        peers = table.filter(HOUR.eq(hour), pl.col("model").eq_missing(model))
        strength, core = _worst_run(finding.cause, own, peers)
        if float(core["harm"].sum()) < policy.MOST_OF_IT * harm or core.is_empty():
            core = own
        # The diagnosis's times are finer, but they may span other hours and the history too.
        since, until = core["started_at"][0], value(core, ENDED_AT.max())
        began, ended = finding.began or since, finding.ended or until
        of_the_loss = float(own["lost_ms"].sum()) / lost_ms if lost_ms else share
        part = replace(
            part,
            began=began if began >= since - MINUTE else since,
            ended=ended if ended <= until + MINUTE else until,
            ongoing=finding.ongoing and until >= victims["started_at"][-1],
            lost_s=(finding.lost_s or 0) * of_the_loss,
        )
        yield hour, Part(part, read_until, slow * share, harm, strength)


def _worst_run(
    cause: str, victims: pl.DataFrame, peers: pl.DataFrame
) -> tuple[float, pl.DataFrame]:
    """Its harm over the least that the diagnosis calls an incident, and the victims in it.

    Harm that is spread thinly can pass for a fault in one short slice, and many slices would give
    chance many tries. The bar for an incident is the same in a period of any length.
    """
    if cause in SLOWDOWNS:  # It has passed a test of its own, which allows for the tries.
        return float(victims["harm"].sum()) / policy.FAULT_HARM, victims
    rows = peers.select("record_id", *_SCOPES).join(
        victims, "record_id", "left", maintain_order="left"
    )
    rows = rows.with_columns(score=pl.col("harm").fill_null(0) - policy.INCIDENT_HARM_PER_REQUEST)
    scopes = [rows]
    for key in _SCOPES:
        worst = rows.group_by(key, maintain_order=True).agg(pl.sum("harm")).top_k(1, by="harm")
        scopes.append(rows.filter(rows[key].eq_missing(worst[key])))
    runs = (scope[best_run(scope["score"].to_numpy())] for scope in scopes)
    run = max(runs, key=lambda run: run["score"].sum())
    is_silence = CAUSES[cause].symptom is Symptom.SILENCE
    least = policy.FAULT_HARM / 2 if is_silence else policy.INCIDENT_HARM
    return float(run["score"].sum()) / least, run.drop_nulls("harm")


def _extremes(table: pl.DataFrame) -> pl.DataFrame:
    """Of each cause apart, as only the whole period shows which causes are faults."""
    groups = ("model", "cause", "is_call")
    place = pl.int_range(pl.len())
    is_an_end = ((place == 0) | (place == pl.len() - 1)).over("model")
    is_slowest = pl.col("total_ms").rank("ordinal", descending=True).over(groups) <= MOST_SLOWEST
    marked = table.with_columns(is_call=MODEL_CALL)
    is_extreme = is_an_end | (is_slowest & pl.col("slow")) | sets_a_timeout(*groups)
    return copied(marked.filter(is_extreme))


def _total(digests: Iterable[Digest]) -> Digest | None:
    """They come in order of time, and only a few are held at once."""
    held, pending = [], 0
    for digest in digests:
        held.append(digest)
        pending += digest.sample.height + digest.tally.height
        if pending > _MOST_PENDING:
            held, pending = [_sum(held)], 0
    return _sum(held) if held else None


def _sum(digests: Sequence[Digest]) -> Digest:
    if len(digests) == 1:
        return digests[0]
    share, draw = min(digest.share for digest in digests), pl.col("draw")
    draws = pl.concat(digest.sample["draw"] for digest in digests)
    if len(draws) > MOST_SAMPLED:  # Those with the lowest draws are a random sample again.
        share = min(share, draws.sort()[MOST_SAMPLED])
    lines = sorted((line for d in digests for line in d.lines), key=attrgetter("fitted_on"))
    blind_spots = Counter[BlindSpot]()
    for digest in digests:
        blind_spots.update(dict(digest.blind_spots))
    return Digest(
        limits=digests[0].limits if all(d.limits is not None for d in digests) else None,
        tally=_coarsened(added(digest.tally for digest in digests)),
        share=share,
        sample=copied(pl.concat(digest.sample.filter(draw < share) for digest in digests)),
        extremes=_extremes(pl.concat(digest.extremes for digest in digests)),
        parts=_with_workloads_joined(part for digest in digests for part in digest.parts),
        lines=list({line.model: line for line in lines}.values()),
        blind_spots=list(blind_spots.items()),
        slowed_since=digests[-1].slowed_since,
    )


def _coarsened(counts: pl.DataFrame) -> pl.DataFrame:
    """Without the detail that would grow with the period, and that no report of it shows."""
    at, is_template = pl.col("at"), pl.col("of") == "template"
    is_long = at.max() - at.min() > _BY_THE_MINUTE_S
    is_rare = is_template & (
        pl.col("requests").rank("ordinal", descending=True).over("of") > _MOST_NAMES
    )
    return counts.with_columns(
        at=pl.when(is_long).then(at // _HOUR_S * _HOUR_S).otherwise(at),
        name=pl.when(is_rare).then(pl.lit("rare ones")).otherwise("name"),
    )


def _with_workloads_joined(parts: Iterable[Part]) -> list[Part]:
    """A workload finding has no time, so one part stands for all, in the words of the largest."""
    faults, workloads = [], dict[tuple[str, str | None], Part]()
    for part in parts:
        key = part.finding.cause, part.finding.where.model
        if part.finding.kind == "system":
            faults.append(part)
        elif (other := workloads.setdefault(key, part)) is not part:
            largest = max(other, part, key=attrgetter("harm"))
            requests = other.finding.requests + part.finding.requests
            finding = replace(largest.finding, requests=requests)
            workloads[key] = msgspec.structs.replace(
                largest, finding=finding, slow=other.slow + part.slow
            )
    return [*faults, *workloads.values()]


def _renamed(digest: Digest, templates: Mapping[str, str]) -> Digest:
    """The store's digests know templates by their IDs, so that they outlast a change of names."""

    def named(finding: Finding) -> Finding:
        texts = {name: getattr(finding, name) for name in ("summary", "evidence", "fix")}
        for given, name in templates.items():
            texts = {key: text.replace(given, name) for key, text in texts.items()}
        template = templates.get(finding.where.template or "", finding.where.template)
        return replace(finding, where=replace(finding.where, template=template), **texts)

    name = pl.when(of="template").then(pl.col("name").replace(templates)).otherwise("name")
    return msgspec.structs.replace(
        digest,
        tally=digest.tally.with_columns(name),
        sample=digest.sample.with_columns(pl.col("template").replace(templates)),
        parts=[msgspec.structs.replace(part, finding=named(part.finding)) for part in digest.parts],
    )
