"""A Selection applied to records that are in memory, as `conditions` applies it in SQL."""

from datetime import UTC

import polars as pl

from tailgate.store.rows import storable
from tailgate.store.selection import Selection


def is_selected(selection: Selection) -> pl.Expr:
    tests = [
        pl.col(name).eq_missing(pl.lit(storable(value))) for name, value in selection.equal.items()
    ]
    if selection.since:
        tests.append(pl.col("started_at") >= selection.since.astimezone(UTC))
    if selection.until:
        tests.append(pl.col("started_at") < selection.until.astimezone(UTC))
    return pl.all_horizontal(pl.col("started_at").is_not_null(), *tests)
