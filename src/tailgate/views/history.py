"""What came before a period, so that a fault which fills the period doesn't pass for healthy."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

import polars as pl

from tailgate.diagnosis.made_up_times import FIRST_REAL
from tailgate.frame import SCHEMA
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection

# The latest requests may all lie inside a long incident, so samples are read from further back.
_FURTHER_BACK = (timedelta(hours=1), timedelta(hours=6), timedelta(hours=18))
_SAMPLE_SHARE = 0.1  # of the latest requests
_FEWEST_OF_A_MODEL = 1000
_OLDEST = timedelta(days=7)
_MOST_MODELS = 20


def history_before(
    store: RecordStore,
    moment: datetime,
    models: Iterable[str | None],
    columns: Sequence[str],
    requests: int,
) -> pl.DataFrame:
    """About the latest `requests` of these models, and a few samples. Give the busiest first."""
    models = list(models)[:_MOST_MODELS]
    each = max(requests // max(len(models), 1), min(requests, _FEWEST_OF_A_MODEL))
    since = max(moment, FIRST_REAL + _OLDEST) - _OLDEST
    parts = [pl.DataFrame(schema={name: SCHEMA[name] for name in columns})]
    for model in models:
        latest = store.frame(Selection(since=since, until=moment, model=model), columns, each)
        parts.append(latest)
        if latest.height == each:
            for back in _FURTHER_BACK:
                earlier = Selection(since=since, until=latest["started_at"][0] - back, model=model)
                parts.append(store.frame(earlier, columns, math.ceil(each * _SAMPLE_SHARE)))
    return pl.concat(parts).unique("record_id").sort("started_at", "record_id")
