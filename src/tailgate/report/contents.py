"""What a report holds, and what it must hold back.

An aggregate-only report may leave the building. Its names are replaced in the records, before
anything is said about them. The diagnosis only asks whether two names are equal, so it finds the
same causes, and no real name can reach its sentences. Text survives only if it is one of tailgate's
own words, so a new column is hidden by default.
"""

import json
import math
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any, get_args

import msgspec
import polars as pl

from tailgate.diagnosis.results import (
    NO_TIMESTAMPS,
    BlindSpot,
    Finding,
    HealthyLine,
    Where,
    is_made_up,
    timeless,
)
from tailgate.record import FleetEvent, MissReason, Outcome, Reason, format_time
from tailgate.report.cache import Cache
from tailgate.report.latency import Histogram, MixRow, Point, ReplicaRow, Scatter, StageComparison
from tailgate.report.measures import (
    PERCENTILE_ERROR,
    Attainment,
    Cost,
    EngineRow,
    Spread,
    Synthetic,
)
from tailgate.report.trends import Change, SuggestedTimeouts, Timeline

SMALLEST_GROUP = 10  # of requests that an aggregate-only report describes
_FEWEST_FOR = {"p95": 100, "p99": 500}  # requests, or the percentile is one request's own time
MINUTE = timedelta(minutes=1)

_NOT_IN_JSON = {"json": False}
_JSON_NAMES = {"since": "from", "until": "to"}  # as in a finding's `where`

_OWN_WORDS = {
    "source": "gateway import load span warmup",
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
    "warmup_failed requests_deferred slowed caught_up",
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
_NUMBERS_ONLY = ("gaps", "prefix")  # `prefix` has fingerprints too, which no report shows.


@dataclass(frozen=True, kw_only=True)
class Details:
    scatter: Scatter | None
    histogram: Histogram | None
    ttft_histogram: Histogram | None
    stages: list[StageComparison]
    replicas: list[ReplicaRow]
    mix: dict[str, list[MixRow]]
    change: Change | None


@dataclass(frozen=True, kw_only=True)
class ModelSection:
    """Each model is described apart, as a blend of two describes neither."""

    model: str | None
    requests: int
    slow: int
    failed: int
    total_ms: Spread | None  # of the requests that ended well
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    healthy_line: HealthyLine | None
    details: Details | None


@dataclass(frozen=True, kw_only=True)
class Sample:
    """How exact the report of a large period is.

    Findings, the timeline, cost, and the counts of requests by model, replica, app and template are
    of all requests. So are each model's percentiles, within `percentile_error`. The rest comes from
    a random `share` of the requests, and its counts are scaled up. Such a count N is right within
    2 * sqrt(N / share), nineteen times in twenty.
    """

    requests: int
    share: float
    percentile_error: float = PERCENTILE_ERROR
    slos_are_exact: bool  # They come from the sample in hours that were digested with other limits.


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields are the JSON's keys, in its order."""

    requests: int
    verdict: str
    shape: str = "smooth"
    findings: list[Finding] = field(default_factory=list)
    headline: str
    blind_spots: list[BlindSpot] = field(default_factory=list)

    store: str | None
    filters: dict[str, str]
    aggregate_only: bool
    since: datetime | None = None  # of the first request and the last
    until: datetime | None = None
    times_made_up: bool = False
    synthetic: Synthetic | None = None
    sample: Sample | None = None  # None where every figure is exact
    slow: int = 0
    slowed_by_system: int = 0
    failed: int = 0

    engines: list[EngineRow] = field(default_factory=list)
    models: list[ModelSection] = field(default_factory=list)
    timeline: Timeline | None = None
    slowest: list[Point] = field(default_factory=list)
    timeouts: SuggestedTimeouts | None = None
    cache: Cache | None = None
    cache_note: str | None = None  # why there is no cache section, or what it leaves out
    cost: Cost | None = None
    slos: list[Attainment] = field(default_factory=list)

    zone: tzinfo = field(metadata=_NOT_IN_JSON)
    # From each replaced name to the real one. No form of the report shows it.
    names: dict[str, str] = field(default_factory=dict, repr=False, metadata=_NOT_IN_JSON)

    @property
    def is_narrowed(self) -> bool:
        """Whether a filter hides some of a model's requests in the period."""
        return bool(self.filters.keys() - {"since", "until", "model"})

    @property
    def is_detailed(self) -> bool:
        """Whether any model has enough requests for more than percentiles."""
        return any(model.details for model in self.models)


def report_json(report: Report) -> dict[str, Any]:
    document: dict[str, Any] = as_builtin(report)
    return document


def as_builtin(value: Any) -> Any:
    if isinstance(value, Finding):
        return as_builtin(value.to_json())
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if field.metadata.get("json", True))
        return {_JSON_NAMES.get(name, name): as_builtin(getattr(value, name)) for name in shown}
    if isinstance(value, dict):
        return {key: as_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_builtin(item) for item in value]
    if isinstance(value, datetime):
        return None if is_made_up(value) else format_time(value)
    if isinstance(value, float):
        return float(f"{value:.8g}") if math.isfinite(value) else None
    return value.item() if hasattr(value, "item") else value  # a numpy scalar


def without_times(report: Report) -> Report:
    """For a log that had no timestamps: without all that rests on when the requests came."""
    mixed = report.until and not is_made_up(report.until)
    way_out = replace(NO_TIMESTAMPS, turn_on="Leave that log out with --since 1972-01-01.")
    return replace(
        report,
        times_made_up=True,
        since=None,
        until=None,
        findings=[timeless(finding) for finding in report.findings],
        blind_spots=[way_out if mixed else NO_TIMESTAMPS, *report.blind_spots],
        models=[_model(model) for model in report.models],
        timeline=None,
        timeouts=None,
        cache=report.cache and _cache(report.cache),
    )


def _model(model: ModelSection) -> ModelSection:
    if model.details is None:
        return model
    replicas = [replace(row, output_tokens_per_s=None) for row in model.details.replicas]
    return replace(model, details=replace(model.details, replicas=replicas, change=None))


def _cache(cache: Cache) -> Cache:
    templates = [replace(one, first_seen=None, drop=None, series=[]) for one in cache.templates]
    return replace(cache, templates=templates)


def disclosed(finding: Finding, requests: int, floor: int) -> Finding:
    """With nothing about fewer than `floor` requests. `requests` are those of its model."""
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
        since=since and whole_minute(since),
        until=until and whole_minute(until) + MINUTE,
    )
    gains = (finding.gain or {}).items()
    return replace(
        finding,
        where=where,
        began=finding.began and whole_minute(finding.began),
        ended=finding.ended and whole_minute(finding.ended) + MINUTE,
        gain={name: gain for name, gain in gains if requests >= _FEWEST_FOR[name]} or None,
    )


def whole_minute(moment: datetime) -> datetime:
    """An exact time would point to one request."""
    return moment.replace(second=0, microsecond=0)


class Pseudonyms:
    """Gives each name one alias, the same in all the frames and events that it is shown."""

    def __init__(self) -> None:
        self._given: dict[str, dict[str, str]] = {}  # by kind, then by real name
        self._records = 0
        self._salt = secrets.randbits(64)

    @property
    def key(self) -> dict[str, str]:
        """From each alias to the real name."""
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
            first, self._records = self._records, self._records + len(column)
            return pl.int_range(first, self._records, eager=True).cast(pl.String).alias(kind)
        if kind == "session":  # No report shows one, and they are too many for a key.
            return column.hash(self._salt).cast(pl.String).set(column.is_null(), None)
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
