"""Records as a Polars frame, with the Record's field names. Lists and labels stay JSON text."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, get_args, get_type_hints

import msgspec
import polars as pl

from tailgate.record import COLUMNS, JSON_COLUMNS, SYNTHETIC_SOURCES, Record

_TYPES: dict[Any, pl.DataType] = {
    bool: pl.Boolean(),
    int: pl.Int64(),
    float: pl.Float64(),
    datetime: pl.Datetime("us", "UTC"),
}


def _column_type(hint: Any) -> pl.DataType:
    return next((_TYPES[kind] for kind in (hint, *get_args(hint)) if kind in _TYPES), pl.String())


SCHEMA = {name: _column_type(get_type_hints(Record)[name]) for name in COLUMNS}

OK = pl.col("outcome") == "ok"
SYNTHETIC = pl.col("source").is_in(SYNTHETIC_SOURCES).fill_null(False)
SECONDS = pl.col("started_at").dt.epoch("us") / 1e6
UNCACHED = (pl.col("input_tokens") - pl.col("cached_tokens").fill_null(0)).clip(0)
CACHE_KNOWN = (pl.col("input_tokens") > 0) & pl.col("cached_tokens").is_not_null()
# `record.cache_result`'s rule, for the requests of which CACHE_KNOWN holds.
MOSTLY_CACHED = 2 * pl.col("cached_tokens") >= pl.col("input_tokens")
HIT_OR_MISS = pl.when(MOSTLY_CACHED).then(pl.lit("hit")).otherwise(pl.lit("miss"))


def to_frame(records: Iterable[Record]) -> pl.DataFrame:
    records = list(records)
    columns = {name: [getattr(record, name) for record in records] for name in COLUMNS}
    for name in JSON_COLUMNS:
        columns[name] = [
            None if value is None else msgspec.json.encode(value).decode()
            for value in columns[name]
        ]
    return pl.DataFrame(columns, SCHEMA)
