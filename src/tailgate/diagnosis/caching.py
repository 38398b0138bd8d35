"""How much of each prompt was cached, and how much more should have been."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tailgate.diagnosis.features import Features
from tailgate.diagnosis.statistics import Flags, Floats, known

MOST_PREFIXES = 100_000  # records whose fingerprints are worth reading
_LOST = (
    *("prefix_changed", "evicted", "expired"),
    *("other_replica", "replica_restarted", "no_breakpoint"),
)
_FEWEST_HITS = 5
_SAME_LENGTH = 1.25


@dataclass(frozen=True)
class CacheUse:
    cached: Floats
    presumed: Flags  # the engine gave no count
    guessed: Flags  # and there were no fingerprints to go by either
    lost: Floats  # tokens that such a request usually finds cached, and this one didn't
    first_use: Flags  # of its template on its replica, which has to compute it once


def cache_use(features: Features) -> CacheUse:
    counted = cached = features.number("cached_tokens")
    if not features.has("cached_tokens") and "prefix" in features.frame:
        cached = known(cached, _share_sent_before(features) * features.input)
    guessed = np.isnan(cached)
    if guessed.any():
        cached = known(cached, _repeated_by_template_or_session(features))
    cached = np.minimum(cached, features.input)
    # A guess at what was cached shows no loss, unless the gateway saw the miss.
    lost = _lost(features, cached) * (~guessed | features.flags(pl.col("miss_reason").is_in(_LOST)))
    return CacheUse(cached, np.isnan(counted), guessed, lost, _first_use(features))


def _share_sent_before(features: Features) -> Floats:
    """By the longest prefix that the same replica was sent earlier."""
    entries = (
        features.frame.select("replica", "prefix")
        .with_row_index()
        .drop_nulls("prefix")
        .select("index", "replica", entry=pl.col("prefix").str.extract_all(r'\d+, ?"\w+"'))
        .explode("entry", empty_as_null=True)
        .with_columns(
            offset=pl.col("entry").str.extract(r"^(\d+)").cast(pl.Float64),
            new=pl.struct("replica", "entry").is_first_distinct(),
        )
    )
    seen = pl.col("offset").filter(~pl.col("new")).max().fill_null(0) / pl.col("offset").max()
    found, shares = entries.group_by("index").agg(seen=seen), np.full(features.count, np.nan)
    shares[found["index"].to_numpy()] = found["seen"].to_numpy()
    return shares


def _repeated_by_template_or_session(features: Features) -> Floats:
    """A template shares no more than its shortest prompt, and a turn repeats the one before."""
    template, size = pl.col("template"), pl.col("input_tokens")
    common = (template != "none") & (pl.len().over("template") >= 2 * _FEWEST_HITS)
    head = pl.when(common).then(size.quantile(0.02).over("template"))
    before = pl.when(pl.col("session").is_not_null()).then(size.shift().over("session", "replica"))
    repeated = pl.max_horizontal(head, pl.when(before < size).then(before))
    missed = pl.col("miss_reason").is_in(_LOST).fill_null(False)
    return known(features.number(pl.when(~missed).then(repeated)))


def _lost(features: Features, cached: Floats) -> Floats:
    size, have, reason = pl.col("size"), pl.col("have"), pl.col("miss_reason")
    table = features.frame.select("miss_reason", kind=pl.coalesce("template", "app")).with_columns(
        size=features.input, have=cached
    )
    usual = (
        table.filter(2 * have >= size, size > 0)
        .group_by("kind")
        .agg(
            hits=pl.len(),
            low=have.quantile(0.2),
            high=have.quantile(0.7),
            share=(have / size).median(),
        )
    )
    table = table.join(usual, "kind", "left", nulls_equal=True, maintain_order="left")
    low, cacheable = pl.col("low"), pl.col("hits") >= _FEWEST_HITS
    # New content is no loss, unless this template's hits all end at one fixed prefix.
    fixed = cacheable & (pl.col("high") <= _SAME_LENGTH * low) & (size >= 0.9 * low)
    should = (
        pl.when(reason == "too_short")
        .then(0)
        .when(fixed)
        .then(low)
        .when(reason.is_in(_LOST))
        .then(size * pl.col("share").fill_null(0.75))
        .when(cacheable & (reason.fill_null("") != "first_seen") & (pl.col("kind") != "none"))
        .then(pl.min_horizontal(low, size * pl.col("share")))
        .otherwise(0)
    )
    lost = pl.when(have < 0.5 * should).then(should - have).otherwise(0).cast(pl.Float64)
    return table.select(lost).to_series().to_numpy()


def _first_use(features: Features) -> Flags:
    """Sent before any request of its template had been computed there."""
    table = features.frame.select("replica", "template").with_columns(
        sent=features.sent, computed=known(features.sent + features.start_ms, features.ended)
    )
    first = pl.col("sent") <= pl.col("computed").min().over("replica", "template")
    return table.select(first).to_series().to_numpy()
