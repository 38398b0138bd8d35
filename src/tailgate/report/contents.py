"""The sections that are told for each model apart, as a blend of two models describes neither.

What a report holds.

A report without what rests on when the requests came.

The report as JSON values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import datetime, tzinfo
from typing import Any

import polars as pl

from tailgate.diagnosis.policy import FEWEST_REQUESTS
from tailgate.diagnosis.results import (
    NO_TIMESTAMPS,
    BlindSpot,
    Finding,
    HealthyLine,
    is_made_up,
    timeless,
)
from tailgate.frame import OK
from tailgate.record import format_time
from tailgate.report.cache import Cache
from tailgate.report.latency import (
    Histogram,
    MixRow,
    Point,
    ReplicaRow,
    Scatter,
    StageComparison,
    compare_stages,
    histogram,
    mix,
    replicas,
    scatter,
)
from tailgate.report.measures import (
    FAILED,
    Attainment,
    Cost,
    EngineRow,
    Spread,
    Synthetic,
    spread,
    value,
)
from tailgate.report.trends import Change, SuggestedTimeouts, Timeline, change

_MOST_LISTED, _MOST_DETAILED = 20, 4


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
    model: str | None
    requests: int
    slow: int
    failed: int
    total_ms: Spread | None  # of the requests that ended well
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    healthy_line: HealthyLine | None
    details: Details | None


def model_sections(
    table: pl.DataFrame,
    lines: Sequence[HealthyLine],
    previous: pl.DataFrame | None,
    floor: int,
) -> list[ModelSection]:
    """Those that the system slowed most come first, then the busiest."""
    ranked = (
        table.group_by("model")
        .agg(pl.len(), pl.sum("system_slow"))
        .filter(pl.col("len") >= floor)
        .sort("system_slow", "len", "model", descending=[True, True, False])
    )
    sections: list[ModelSection] = []
    for model in ranked["model"].head(_MOST_LISTED):
        same = pl.col("model").eq_missing(model)
        own = table.filter(same)
        done = own.select("outcome", "total_ms", "ttft_ms", "tpot_ms").filter(OK)
        line = next((line for line in lines if line.model == model), None)
        details = None
        if (
            own.height >= FEWEST_REQUESTS
            and sum(bool(s.details) for s in sections) < _MOST_DETAILED
        ):
            details = Details(
                scatter=scatter(own, line, floor),
                histogram=histogram(own, "total_ms", floor),
                ttft_histogram=histogram(own, "ttft_ms", floor),
                stages=compare_stages(own, floor),
                replicas=replicas(own, floor),
                mix=mix(own, floor),
                change=change(
                    own, None if previous is None else previous.filter(same), line, floor
                ),
            )
        sections.append(
            ModelSection(
                model=model,
                requests=own.height,
                slow=value(own, pl.sum("slow")),
                failed=value(own, FAILED.sum()),
                total_ms=spread(done["total_ms"], floor),
                ttft_ms=spread(done["ttft_ms"], floor),
                tpot_ms=spread(done["tpot_ms"], floor),
                healthy_line=line,
                details=details,
            )
        )
    return sections


_NOT_IN_JSON = {"json": False}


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


def without_times(report: Report) -> Report:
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


_PUBLIC = {"since": "from", "until": "to"}  # as in a finding's `where`


def report_json(report: Report) -> dict[str, Any]:
    document: dict[str, Any] = _builtin(report)
    return document


def _builtin(value: Any) -> Any:
    if isinstance(value, Finding):
        return _builtin(value.to_json())
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if field.metadata.get("json", True))
        return {_PUBLIC.get(name, name): _builtin(getattr(value, name)) for name in shown}
    if isinstance(value, dict):
        return {key: _builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_builtin(item) for item in value]
    if isinstance(value, datetime):
        return None if is_made_up(value) else format_time(value)
    if isinstance(value, float):
        return float(f"{value:.8g}") if math.isfinite(value) else None
    return value.item() if hasattr(value, "item") else value  # a numpy scalar
