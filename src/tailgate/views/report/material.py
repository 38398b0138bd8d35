"""Reads from the store all that a report needs, and no more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from tailgate.config import Settings
from tailgate.diagnosis.caching import MOST_PREFIXES
from tailgate.diagnosis.made_up_times import FIRST_REAL, is_made_up
from tailgate.diagnosis.sections import cache, cache_writes, change, table
from tailgate.diagnosis.sections.cost import Prices
from tailgate.diagnosis.tail import NEEDED_COLUMNS
from tailgate.frame import SCHEMA, SYNTHETIC
from tailgate.record import FleetEvent
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.prefixes import stand_in_for_counts
from tailgate.views.report.pseudonyms import Pseudonyms

CHOSEN = "chosen"
# A replica can't be seen to be slow, nor an app to be held up, without the other requests.
_AMONG_PEERS = ("replica", "app", "template")
_MOST_PREVIOUS = 100_000
_EVENTS_BEFORE = timedelta(minutes=10)  # a replica that joined just before is still cold


@dataclass(frozen=True, kw_only=True)
class Material:
    frame: pl.DataFrame  # with the peers of the requests that were asked for; CHOSEN marks those
    previous: pl.DataFrame | None = None  # the equal span before `since`
    events: list[FleetEvent]
    prices: Prices

    def without_tests(self) -> "Material":
        """They stay as peers, since they were load on the replicas like any other."""
        return replace(
            self,
            frame=self.frame.with_columns(pl.col(CHOSEN) & ~SYNTHETIC),
            previous=None if self.previous is None else self.previous.filter(~SYNTHETIC),
        )

    def renamed(self, names: Pseudonyms) -> "Material":
        return Material(
            frame=names.frame(self.frame),
            previous=None if self.previous is None else names.frame(self.previous),
            events=names.events(self.events),
            prices={model and names.of("model", model): p for model, p in self.prices.items()},
        )


def read_material(store: RecordStore, selection: Selection, settings: Settings) -> Material:
    wanted = {key: name for key, name in selection.equal.items() if key in _AMONG_PEERS}
    if selection.template in settings.templates:  # records are read under their templates' names
        wanted["template"] = settings.templates[selection.template]
    is_chosen = pl.all_horizontal(True, *(pl.col(key).eq_missing(wanted[key]) for key in wanted))
    selection = replace(selection, replica=None, app=None, template=None)

    def read(chosen: Selection, columns: Sequence[str], latest: int | None = None) -> pl.DataFrame:
        frame = store.frame(chosen, [name for name in SCHEMA if name in columns], latest)
        if settings.templates:
            frame = frame.with_columns(pl.col("template").replace(settings.templates))
        return frame

    frame = read(selection, (*NEEDED_COLUMNS, *table.COLUMNS))
    frame = frame.with_columns(is_chosen.alias(CHOSEN))
    if not frame[CHOSEN].any():
        return Material(frame=frame.clear(), events=[], prices={})
    first, last = frame["started_at"].gather([0, -1])
    prefixes = pl.Series("prefix", dtype=pl.String).clear(frame.height)
    if latest := _fingerprints_needed(frame):
        as_read = replace(selection, until=last + timedelta(microseconds=1))
        found = read(as_read, ("record_id", "template", "prefix"), latest)
        prefixes = frame.select("record_id").join(
            found, "record_id", "left", maintain_order="left"
        )["prefix"]
    previous = None
    if selection.since and not is_made_up(selection.since):
        span = min((selection.until or last) - selection.since, selection.since - FIRST_REAL)
        before = replace(selection, since=selection.since - span, until=selection.since)
        columns = (*change.COLUMNS, *cache.EARLIER_COLUMNS, "operation", *wanted)
        before = replace(before, replica=wanted.get("replica"), app=wanted.get("app"))
        previous = read(before, columns, _MOST_PREVIOUS).filter(is_chosen)
    events = store.events(first - _EVENTS_BEFORE, last + timedelta(seconds=1))
    if replica := wanted.get("replica"):
        events = [event for event in events if event.replica in (None, replica)]
    prices = {model: settings.price_of(model) for model in frame["model"].unique()}
    return Material(
        frame=frame.with_columns(prefixes),
        previous=previous,
        events=events,
        prices={model: price for model, price in prices.items() if price},
    )


def _fingerprints_needed(frame: pl.DataFrame) -> int:
    """Of how many of the latest requests. They are the largest part of a record."""
    if stand_in_for_counts(frame["cached_tokens"]):
        return MOST_PREFIXES
    if not frame["cached_tokens"].count():
        return 0
    changed = (frame["miss_reason"] == "prefix_changed").any()
    return cache_writes.MOST_REQUESTS if changed or frame["cache_write_tokens"].sum() else 0
