"""Reads the records that a replay is made from, in a store or an export."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import polars as pl

from tailgate.cli.store_flags import StoreFlags
from tailgate.config import ConfigError
from tailgate.diagnosis.made_up_times import HAS_REAL_TIME, is_made_up
from tailgate.frame import SYNTHETIC
from tailgate.load.bounds import Bounds
from tailgate.load.workloads.from_records import (
    NEEDED_COLUMNS,
    can_be_replayed,
    figures_of,
    workload_from_records,
)
from tailgate.load.workloads.planned import Scale, Workload
from tailgate.store.merging import merged_frames
from tailgate.store.records import RecordStore
from tailgate.store.rows import from_row
from tailgate.store.selection import Selection

_EXPORTS = (".parquet", ".csv", ".jsonl", ".ndjson", ".json", ".gz")
# An earlier replay is in the same store and isn't production's traffic, nor are made-up arrivals.
_PREFERRED = (~SYNTHETIC & HAS_REAL_TIME, ~SYNTHETIC)

_Read = Callable[[Selection, tuple[str, ...]], pl.DataFrame]


def records_workload(
    flags: StoreFlags, selection: Selection, model: str, scale: Scale, bounds: Bounds
) -> Workload:
    name, read = _open(flags)
    # A light reading finds the period, so that a week of fingerprints isn't read for five minutes.
    outline = read(selection, ("started_at", "source", "model"))
    if selection.model is None and (outline["model"] == model).any():
        selection = replace(selection, model=model)
        outline = outline.filter(model=model)
    wanted = next((test for test in _PREFERRED if outline.filter(test).height), pl.lit(True))
    starts = outline.filter(wanted)["started_at"]
    if starts.is_empty():
        raise ConfigError(f"{name}: no record matches, so there is nothing to replay")
    end = starts[0] + timedelta(seconds=min(bounds.duration_s * scale.speed, 1e9), microseconds=1)
    period = replace(selection, since=starts[0], until=min(end, selection.until or end))
    frame = read(period, NEEDED_COLUMNS).filter(wanted)
    frame = frame.with_columns(pl.col("record_id").fill_null(""))  # a foreign log has none yet
    found = list(
        filter(can_be_replayed, map(from_row, frame.head(bounds.requests).iter_rows(named=True)))
    )
    if not found:
        raise ConfigError(
            f"{name}: the first records that match are refused calls, embeddings or of unknown "
            "size; choose others with --since"
        )
    of_model = f" of {selection.model}" if selection.model else ""
    first = found[0].started_at
    since = "" if is_made_up(first) else f" from {first:%Y-%m-%d %H:%M:%S} UTC"
    workload = workload_from_records(found, scale, f"records{of_model} in {name}{since}")
    if is_made_up(first):
        workload.warnings.append("The records have no times, so they are taken as a second apart.")
    if left_out := min(frame.height, bounds.requests) - len(found):
        workload.warnings.append(
            f"{left_out:,} records were left out: refused calls, embeddings, or of unknown size."
        )
    workload = bounds.cut(workload, len(starts) - left_out)
    return replace(workload, original=figures_of(found[: len(workload.requests)]))


def _open(flags: StoreFlags) -> tuple[str, _Read]:
    opened = [_open_one(settings.records.url) for settings in flags.each]

    def read(selection: Selection, columns: tuple[str, ...]) -> pl.DataFrame:
        keyed = tuple(dict.fromkeys((*columns, "record_id"))) if opened[1:] else columns
        return merged_frames([one(selection, keyed) for _, one in opened]).select(columns)

    return " + ".join(name for name, _ in opened), read


def _open_one(records: str) -> tuple[str, _Read]:
    if "://" in records or not records.lower().endswith(_EXPORTS):
        store = RecordStore(records)
        return store.name, store.frame

    from tailgate.store.importing.log import read_log
    from tailgate.store.importing.readers import Hints

    try:
        log = read_log(Path(records), Hints())
    except ConfigError as error:
        hint = ". Such flags are `tailgate import`'s; a public trace goes to --trace"
        raise ConfigError(f"{error}{hint if ' --' in str(error) else ''}") from None
    if log.rows and not log.has_times:
        raise ConfigError(f"{records}: has no start times, so its arrivals can't be replayed")
    return records, log.frame
