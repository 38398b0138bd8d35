"""The sections that are told for each model apart, as a blend of two models describes neither."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.policy import FEWEST_REQUESTS
from tailgate.diagnosis.results import HealthyLine
from tailgate.diagnosis.sections.breakdowns import MixRow, ReplicaRow, mix, replicas
from tailgate.diagnosis.sections.change import Change, change
from tailgate.diagnosis.sections.measures import FAILED, Spread, spread, value
from tailgate.diagnosis.sections.scatter import Scatter, scatter
from tailgate.diagnosis.sections.shape import Histogram, histogram
from tailgate.diagnosis.sections.stages import StageComparison, compare_stages
from tailgate.frame import OK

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
