"""Which engines served the requests. It is the first thing that a vendor asks."""

from dataclasses import dataclass

import polars as pl

_MOST_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class EngineRow:
    engine: str | None
    version: str | None
    replicas: int


def engines(table: pl.DataFrame) -> list[EngineRow]:
    """The most common first."""
    rows = (
        table.select("replica", "engine", "replica_labels")
        .unique()
        .with_columns(version=pl.col("replica_labels").str.json_path_match("$.engine_version"))
        .filter(pl.coalesce("engine", "version").is_not_null())
        .group_by("engine", "version")
        .agg(replicas=pl.n_unique("replica"))
        .sort("replicas", "engine", "version", descending=True)
    )
    return [EngineRow(**row) for row in rows.head(_MOST_LISTED).iter_rows(named=True)]
