"""Output tokens against total time: as points, or as cells that hide single requests."""

from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from tailgate.diagnosis.results import HealthyLine
from tailgate.diagnosis.sections.measures import thinned, value
from tailgate.frame import UNCACHED

_MOST_POINTS = 700  # of the slow, and as many of the others
_ALWAYS_SHOWN = 50  # the slowest
_MOST_LISTED = 10
_CELLS_PER_DECADE = (12, 8, 6, 4, 3, 2)


@dataclass(frozen=True)
class Point:
    record_id: str
    request_id: str | None
    started_at: datetime
    replica: str | None
    app: str | None
    outcome: str
    output_tokens: int | None
    ttft_ms: float | None
    total_ms: float
    expected_ms: float | None
    slow: bool
    above_line: bool
    cause: str | None


@dataclass(frozen=True)
class Cell:
    output_tokens: tuple[float, float]
    total_ms: tuple[float, float]
    requests: int
    above_line: int


@dataclass(frozen=True, kw_only=True)
class Scatter:
    requests: int
    above_line: int
    fixed_ms: float | None  # the healthy line, for the median prompt
    output_token_ms: float | None
    points: list[Point] = field(metadata={"json": False})
    cells: list[Cell]


def scatter(table: pl.DataFrame, line: HealthyLine | None, floor: int) -> Scatter | None:
    known = table.select(*Point.__annotations__, uncached=UNCACHED).filter(
        pl.col("output_tokens") > 0, pl.col("total_ms") > 0
    )
    if known.height < max(floor, 2):
        return None
    prompt = value(known, pl.col("uncached").median()) or 0
    return Scatter(
        requests=known.height,
        above_line=value(known, pl.col("above_line").sum()),
        fixed_ms=line.fixed_ms + line.input_token_ms * prompt if line else None,
        output_token_ms=line.output_token_ms if line else None,
        points=_sample(known) if floor == 1 else [],
        cells=[] if floor == 1 else _cells(known, floor),
    )


def slowest(table: pl.DataFrame) -> list[Point]:
    """Those that the system slowed come first: they are the ones to look into."""
    slow = table.select(*Point.__annotations__, "system_slow").filter(
        "slow", pl.col("total_ms").is_not_null()
    )
    order = ["system_slow", "total_ms"]
    return _points(slow.top_k(_MOST_LISTED, by=order).sort(order, descending=True))


def _points(frame: pl.DataFrame) -> list[Point]:
    return [Point(*row) for row in frame.select(*Point.__annotations__).iter_rows()]


def _sample(known: pl.DataFrame) -> list[Point]:
    marked = pl.col("slow") | pl.col("above_line")
    parts = (
        thinned(known.filter(~marked), _MOST_POINTS),
        thinned(known.filter(marked), _MOST_POINTS),
        known.top_k(_ALWAYS_SHOWN, by="total_ms"),
    )
    return _points(pl.concat(parts).unique("record_id", maintain_order=True))


def _cells(known: pl.DataFrame, floor: int) -> list[Cell]:
    """On a fixed grid, the finest that leaves nine in ten in view, and half of those above."""
    for steps in _CELLS_PER_DECADE:
        corner = (pl.col("output_tokens", "total_ms").log10() * steps).floor()
        cells = known.select(corner, "above_line").group_by("output_tokens", "total_ms")
        shown = cells.agg(pl.len(), pl.col("above_line").sum()).filter(pl.col("len") >= floor)
        above = known["above_line"].sum()
        shows_those_above = above < 3 * floor or 2 * shown["above_line"].sum() >= above
        if shown["len"].sum() >= 0.9 * known.height and shows_those_above:
            break

    def edges(index: float) -> tuple[float, float]:
        return 10 ** (index / steps), 10 ** ((index + 1) / steps)

    rows = shown.sort("output_tokens", "total_ms").iter_rows()
    return [Cell(edges(x), edges(y), count, above) for x, y, count, above in rows]
