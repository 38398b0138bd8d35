"""How many of the requests came from load tests and warm-ups, and not from users."""

from dataclasses import dataclass

import polars as pl

from tailgate.frame import SYNTHETIC

_MOST_RUNS = 3


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    load_requests: int
    warmup_requests: int
    runs: list[str]  # the largest load tests
    left_out: bool


def synthetic(requests: pl.LazyFrame, left_out: bool, floor: int) -> Synthetic | None:
    found = requests.select("source", "run").filter(SYNTHETIC).collect()
    if found.is_empty():
        return None
    load = found.filter(source="load")
    runs = load["run"].drop_nulls().value_counts().filter(pl.col("count") >= floor)
    return Synthetic(
        load_requests=load.height,
        warmup_requests=found.height - load.height,
        runs=runs.sort("count", "run", descending=[True, False])["run"].to_list()[:_MOST_RUNS],
        left_out=left_out,
    )
