"""The part of a store that explains some requests: a bounded one, however large the store."""

from dataclasses import replace
from datetime import timedelta

import polars as pl

from tailgate.diagnosis.tail import NEEDED_COLUMNS
from tailgate.frame import to_frame
from tailgate.record import FleetEvent, Record
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.history import history_before
from tailgate.views.prefixes import stand_in_for_counts
from tailgate.views.request_peers import COMPARED_TIMES

COLUMNS = list(dict.fromkeys((*NEEDED_COLUMNS, *COMPARED_TIMES)))
LOOKED_BACK = timedelta(minutes=5)
_DURING, _BEFORE, _AFTER = 3000, 2000, 700  # requests
_MOST_DURING = 20_000
_ENDED = pl.col("started_at") + pl.duration(milliseconds=pl.col("total_ms").fill_null(0))


def frame_around(store: RecordStore, record: Record) -> pl.DataFrame:
    return frame_around_all(store, to_frame([record]))


def frame_around_all(store: RecordStore, requests: pl.DataFrame) -> pl.DataFrame:
    """With what ran beside them, and their models' requests before and after."""
    start, end = requests.select(pl.min("started_at"), end=_ENDED.max()).row(0)
    models = requests["model"].value_counts().sort("count", "model", descending=True)["model"]
    same_model = Selection(model=models[0] if len(models) == 1 else None)
    up_to_them = replace(same_model, until=end + timedelta(microseconds=1))
    counts = store.frame(up_to_them, ["cached_tokens"], latest=_BEFORE)["cached_tokens"]
    columns = [*COLUMNS, "prefix"] if stand_in_for_counts(counts) else COLUMNS

    def latest(count: int, selection: Selection) -> pl.DataFrame:
        return store.frame(selection, columns, latest=count)

    meanwhile = Selection(since=start, until=up_to_them.until)
    most = _DURING if requests.height == 1 else _MOST_DURING
    during = latest(most, meanwhile)
    before = history_before(store, start, models, columns, _BEFORE)
    parts = [during, before, store.overlapping(start, start, Selection(), columns)]
    if during.height == most and requests["replica"].n_unique() == 1:
        parts.append(latest(most, replace(meanwhile, replica=requests["replica"][0])))
    if before.height >= _BEFORE:
        horizon = (start - before["started_at"][-_BEFORE]) * (_AFTER / _BEFORE)
        parts.append(latest(_AFTER, replace(same_model, since=end, until=end + horizon)))
    else:  # the store begins here, so the baseline lies ahead
        parts.append(latest(_BEFORE, replace(same_model, since=end, until=end + LOOKED_BACK)))
        parts.append(latest(_AFTER, replace(same_model, since=end + LOOKED_BACK)))
    parts.append(requests.select(name for name in columns if name in requests))
    frame = pl.concat(parts, how="diagonal").unique("record_id", keep="first")
    return frame.sort("started_at", "record_id")


def events_around(store: RecordStore, frame: pl.DataFrame) -> list[FleetEvent]:
    start, end = frame.select(pl.min("started_at"), end=_ENDED.max()).row(0)
    return store.events(start - LOOKED_BACK, end + LOOKED_BACK)
