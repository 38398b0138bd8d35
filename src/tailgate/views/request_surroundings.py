"""The part of a store that explains one request: a few thousand rows, however large the store."""

from dataclasses import replace
from datetime import timedelta

import polars as pl

from tailgate.diagnosis.tail import NEEDED_COLUMNS
from tailgate.frame import to_frame
from tailgate.record import Record
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.prefixes import stand_in_for_counts
from tailgate.views.request_peers import COMPARED_TIMES
from tailgate.views.request_tries import ended_at

_DURING, _BEFORE, _AFTER, _ELSEWHEN = 3000, 1500, 700, 250  # requests
# So that a fault of the whole fleet doesn't become the baseline.
_WELL_BEFORE = (timedelta(minutes=15), timedelta(hours=3), timedelta(hours=18))
LOOKED_BACK = timedelta(minutes=5)


def frame_around(store: RecordStore, record: Record) -> pl.DataFrame:
    start, end = record.started_at, ended_at(record)
    same_model = Selection(model=record.model)
    up_to_it = replace(same_model, until=end + timedelta(microseconds=1))
    counts = store.frame(up_to_it, ["cached_tokens"], latest=_BEFORE)["cached_tokens"]
    in_place_of_counts = ("prefix",) if stand_in_for_counts(counts) else ()
    columns = list(dict.fromkeys((*NEEDED_COLUMNS, *COMPARED_TIMES, *in_place_of_counts)))

    def latest(count: int, selection: Selection) -> pl.DataFrame:
        return store.frame(selection, columns, latest=count)

    meanwhile = Selection(since=start, until=end + timedelta(microseconds=1))
    during = latest(_DURING, meanwhile)
    before = latest(_BEFORE, replace(same_model, until=start))
    parts = [to_frame([record]).select(columns), during, before]
    parts.append(store.overlapping(start, start, Selection(), columns))
    if during.height == _DURING:
        parts.append(latest(_DURING, replace(meanwhile, replica=record.replica)))
    if before.height == _BEFORE:
        oldest = before["started_at"][0]
        horizon = (start - oldest) * (_AFTER / _BEFORE)
        parts += [latest(_ELSEWHEN, replace(same_model, until=oldest - t)) for t in _WELL_BEFORE]
        parts.append(latest(_AFTER, replace(same_model, since=end, until=end + horizon)))
    else:  # the store begins here, so the baseline lies ahead
        parts.append(latest(_BEFORE, replace(same_model, since=end, until=end + LOOKED_BACK)))
        parts.append(latest(_AFTER, replace(same_model, since=end + LOOKED_BACK)))
    return pl.concat(parts).unique("record_id").sort("started_at", "record_id")
