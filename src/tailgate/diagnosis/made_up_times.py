"""A log that was imported without timestamps is dated from 1970-01-01, a second apart."""

from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from tailgate.diagnosis.results import BlindSpot, Finding

FIRST_REAL = datetime(1971, 1, 1, tzinfo=UTC)
HAS_REAL_TIME = pl.col("started_at") >= FIRST_REAL
NO_TIMESTAMPS = BlindSpot(
    missing="timestamps",
    effect="The times are made up, so nothing is said of when requests came or what ran together.",
    turn_on="Import the log with a time for each request.",
)


def is_made_up(moment: datetime) -> bool:
    return moment < FIRST_REAL


def timeless(finding: Finding) -> Finding:
    where = replace(finding.where, since=None, until=None)
    return replace(finding, where=where, began=None, ended=None, ongoing=False)
