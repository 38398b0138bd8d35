"""Which records a plan is made from: the period, and for each model all that its replicas did."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from tailgate.diagnosis import policy
from tailgate.diagnosis.results import is_made_up
from tailgate.diagnosis.tail import NEEDED_COLUMNS
from tailgate.errors import ConfigError
from tailgate.frame import OK
from tailgate.report.measures import MODEL_CALL
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import counted

MOST_RECORDS = 80_000
_MOST_MODELS = 4
_HOUR = timedelta(hours=1)
_COLUMNS = (*NEEDED_COLUMNS, "prefix", "gateway", "request_class")
# What the fleet was too busy for is demand all the same. A caller's mistake is none.
_MISTAKE = (pl.col("outcome") == "client_error") | (
    (pl.col("outcome") == "rejected") & (pl.col("status").fill_null(0) < 500)
)
_SIZED = pl.coalesce("input_tokens", "prompt_bytes").is_not_null()
_TIMED = OK & _SIZED & (pl.col("total_ms") > 0)
_COUNTED = pl.coalesce("output_tokens", "chunks").is_not_null()


@dataclass(frozen=True)
class Served:
    """One model's requests, and those of other models on the same replicas, such as adapters."""

    model: str | None
    frame: pl.DataFrame


def read_period(store: RecordStore, selection: Selection, notes: list[str]) -> pl.DataFrame:
    """Of every model, since any may load the chosen one's replicas."""
    chosen = store.frame(selection, ["started_at"], latest=MOST_RECORDS + 1)
    if chosen.is_empty():
        why = "no records yet" if selection == Selection() else "no record that matches the filters"
        raise ConfigError(f"{store.name} has {why}, so there is nothing to plan from")
    if chosen.height > MOST_RECORDS:
        selection = _busiest_hours(store, selection)
        notes.append(
            f"The period has over {MOST_RECORDS:,} requests, so the plan is for its busiest time. "
            "Choose another with --since and --until."
        )
    pools = store.frame(selection, ["pool"], latest=MOST_RECORDS)["pool"].unique().drop_nulls()
    if selection.model is not None and len(pools) == 1:
        selection = replace(selection, model=None, pool=pools[0])
    frame = store.frame(selection, _COLUMNS, latest=MOST_RECORDS)
    frame = frame.filter(MODEL_CALL, ~_MISTAKE.fill_null(False))
    if frame.height and is_made_up(frame["started_at"][0]):
        raise ConfigError(
            "these records have no start times, so their arrivals can't be replayed; if others "
            "have, choose them with --since 1972-01-01"
        )
    return frame.with_columns(pl.col("total_ms").fill_null(0))


def _busiest_hours(store: RecordStore, selection: Selection) -> Selection:
    """The busiest hour, and as many of its neighbours as fit."""
    counts = store.count_by_hour(selection.since, selection.until)
    hours = sorted(counts)
    first = last = hours.index(max(hours, key=counts.__getitem__))
    room = MOST_RECORDS - counts[hours[first]]
    while beside := [
        at for at in (first - 1, last + 1) if 0 <= at < len(hours) and counts[hours[at]] <= room
    ]:
        at = max(beside, key=lambda at: counts[hours[at]])
        first, last, room = min(first, at), max(last, at), room - counts[hours[at]]
    since, until = hours[first], hours[last] + _HOUR
    return replace(
        selection,
        since=max(since, selection.since or since),
        until=min(until, selection.until or until),
    )


def models_in(frame: pl.DataFrame, only: str | None, notes: list[str]) -> Iterator[Served]:
    """The busiest first. A note says why each of the others has no plan."""
    sizes = frame.group_by("model", maintain_order=True).len()
    names = sizes.sort("len", descending=True, maintain_order=True)["model"]
    planned = 0
    for model in [only] if only is not None else names:
        is_own = pl.col("model").eq_missing(model)
        if reason := _why_not(frame.filter(is_own)):
            if planned < _MOST_MODELS and len(notes) < 2 * _MOST_MODELS:
                notes.append(f"{model or 'The model'} has no plan: {reason}.")
        elif planned == _MOST_MODELS:
            notes.append(f"Only the {planned} busiest models have a plan. --model names another.")
            return
        else:
            planned += 1
            ours = frame.filter(is_own, ~pl.col("is_provider").fill_null(False))
            beside = pl.col("replica").is_in(ours["replica"].drop_nulls().unique().implode())
            near = (is_own | beside.fill_null(False)) & ~pl.col("is_provider").fill_null(False)
            yield Served(model, frame.filter(near))


def _why_not(own: pl.DataFrame) -> str | None:
    ours = own.filter(~pl.col("is_provider").fill_null(False))
    if 2 * ours.height < own.height:
        return "a provider serves it, whose replicas are out of sight"
    if (served := ours.filter(OK).height) < policy.FEWEST_REQUESTS:
        return f"{counted(served, 'request')} succeeded, and it takes {policy.FEWEST_REQUESTS}"
    if 2 * ours.filter(pl.col("operation") == "embeddings").height > ours.height:
        return "it makes embeddings, and only engines that write text are simulated"
    if ours.filter(_TIMED, _COUNTED).height < policy.FEWEST_REQUESTS:
        return "its records lack input_tokens, output_tokens or total_ms"
    return None
