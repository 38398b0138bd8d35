"""Reads from the store all that a report needs, and no more.

A filter chooses which requests are shown, never what counts as healthy. So the period's other
requests are read too, and some of those before it. The column SHOWN tells them apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from tailgate.config import Settings
from tailgate.diagnosis.caching import MOST_PREFIXES
from tailgate.diagnosis.policy import FEWEST_REQUESTS
from tailgate.diagnosis.sections import cache_estimates, cache_writes, table
from tailgate.diagnosis.sections.cost import Prices
from tailgate.diagnosis.sections.measures import MODEL_CALL
from tailgate.diagnosis.tail import NEEDED_COLUMNS
from tailgate.frame import SCHEMA, SYNTHETIC
from tailgate.record import FleetEvent
from tailgate.store.frame_selection import is_selected
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection
from tailgate.views.history import history_before
from tailgate.views.prefixes import stand_in_for_counts
from tailgate.views.report.pseudonyms import Pseudonyms

SHOWN = "shown"
_MATCHES = "matches"  # every filter but the period
_COLUMNS = [name for name in SCHEMA if name in (*NEEDED_COLUMNS, *table.COLUMNS)]
_HISTORY_REQUESTS = 20_000
_LONG_PAUSE = timedelta(hours=1)  # as between the samples of the history
_EVENTS_BEFORE = timedelta(minutes=10)  # a replica that joined just before is still cold
_AFTER_A_RUN = timedelta(minutes=1)  # its last requests share their replicas with later ones


@dataclass(frozen=True, kw_only=True)
class Material:
    frame: pl.DataFrame
    events: list[FleetEvent]
    prices: Prices

    @property
    def has_real_traffic(self) -> bool:
        """Enough for a verdict, so that one stray call doesn't hide a whole load test."""
        real = pl.col(SHOWN) & MODEL_CALL & ~SYNTHETIC
        return bool(self.frame.select(real.sum()).item() >= FEWEST_REQUESTS)

    def previous(self) -> pl.DataFrame | None:
        """The requests that the filters match before the period, back to the last long pause."""
        if not (self.frame[_MATCHES] & ~self.frame[SHOWN]).any():
            return None
        pauses = (pl.col("started_at").diff() >= _LONG_PAUSE).fill_null(False).cum_sum()
        is_unbroken = pauses == pauses.filter(SHOWN).first()
        return self.frame.filter(is_unbroken, _MATCHES, ~pl.col(SHOWN))

    def without_tests(self) -> "Material":
        """They stay in the frame, since they were load on the replicas like any other."""
        return replace(self, frame=self.frame.with_columns(pl.col(SHOWN, _MATCHES) & ~SYNTHETIC))

    def renamed(self, names: Pseudonyms) -> "Material":
        return Material(
            frame=names.frame(self.frame),
            events=names.events(self.events),
            prices={model and names.of("model", model): p for model, p in self.prices.items()},
        )


def read_material(store: RecordStore, selection: Selection, settings: Settings) -> Material:
    period = _period(store, selection)
    frame = store.frame(period, _COLUMNS)
    if period.since and frame.height:
        models = frame["model"].value_counts().sort("count", "model", descending=True)["model"]
        history = history_before(store, period.since, models, _COLUMNS, _HISTORY_REQUESTS)
        frame = pl.concat([history, frame], rechunk=True)
    if settings.templates:  # records are read under their templates' names
        frame = frame.with_columns(pl.col("template").replace(settings.templates))
        template = selection.template
        selection = replace(selection, template=settings.templates.get(template or "", template))
    frame = frame.with_columns(
        is_selected(replace(selection, since=period.since)).alias(SHOWN),
        is_selected(replace(selection, since=None)).alias(_MATCHES),
    )
    if not frame[SHOWN].any():
        return Material(frame=frame.clear(), events=[], prices={})
    first, last = frame["started_at"].gather([0, -1])
    prices = {model: settings.price_of(model) for model in frame["model"].unique()}
    frame = frame.with_columns(_prefixes(store, frame, selection.model))
    return Material(
        frame=frame.with_columns(cache_estimates.estimated_cached_tokens(frame)),
        events=store.events(first - _EVENTS_BEFORE, last + timedelta(seconds=1)),
        prices={model: price for model, price in prices.items() if price},
    )


def events_during(
    events: Sequence[FleetEvent], first: datetime, last: datetime, replica: str | None
) -> list[FleetEvent]:
    since, until = first - _EVENTS_BEFORE, last + timedelta(seconds=1)
    return [
        event
        for event in events
        if since <= event.at < until and (replica is None or event.replica in (None, replica))
    ]


def _period(store: RecordStore, selection: Selection) -> Selection:
    """The requests to read whole. For a run, those of its own minutes."""
    period = Selection(since=selection.since, until=selection.until, model=selection.model)
    if selection.run is not None and (ran := store.period(replace(period, run=selection.run))):
        after = ran[1] + _AFTER_A_RUN
        return replace(period, since=ran[0], until=min(after, selection.until or after))
    return period


def _prefixes(store: RecordStore, frame: pl.DataFrame, model: str | None) -> pl.Series:
    """Of the latest requests only, and only where needed. They are the largest part of a record."""
    latest = min(_fingerprints_needed(frame), frame.height)
    if not latest:
        return pl.Series("prefix", dtype=pl.String).clear(frame.height)
    as_read = Selection(until=frame["started_at"][-1] + timedelta(microseconds=1), model=model)
    found = store.frame(as_read, ("record_id", "prefix"), latest)
    ids = frame.select("record_id")
    return ids.join(found, "record_id", "left", maintain_order="left")["prefix"]


def _fingerprints_needed(frame: pl.DataFrame) -> int:
    if stand_in_for_counts(frame["cached_tokens"]):
        return MOST_PREFIXES
    changed = (frame["miss_reason"] == "prefix_changed").any()
    if changed or frame["cache_write_tokens"].sum():
        return cache_writes.MOST_REQUESTS
    lack_counts = frame.select(cache_estimates.LACKS_COUNT.any()).item()
    return cache_estimates.MOST_COMPARED if lack_counts else 0
