"""How much of each prompt was cached, and how much more should have been."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tailgate.diagnosis.arrays import Flags, Floats, known
from tailgate.diagnosis.requests import Requests

MOST_PREFIXES = 100_000  # records whose fingerprints are worth reading
_LOST = ("prefix_changed", "evicted", "expired", "other_replica", "replica_restarted")
_FEWEST_HITS = 5


@dataclass(frozen=True)
class CacheUse:
    cached: Floats
    presumed: Flags  # the engine gave no count
    guessed: Flags  # and there were no fingerprints to go by either
    lost: Floats  # tokens that such a request usually finds cached, and this one didn't
    first_use: Flags  # of its template on its replica


def cache_use(requests: Requests) -> CacheUse:
    counted = requests.number("cached_tokens")
    presumed = np.isnan(counted)
    seen = np.full(requests.count, np.nan)
    if not requests.has("cached_tokens") and requests.has("prefix"):
        seen = _share_seen_before(requests) * requests.input
    guessed = presumed & np.isnan(seen)
    cached = known(counted, seen)
    if guessed.any():
        cached = known(cached, _shortest_of_template(requests))
    cached = np.minimum(cached, requests.input)
    lost = np.where(guessed, 0, _lost(requests, cached))
    return CacheUse(cached, presumed, guessed, lost, _first_use(requests))


def _share_seen_before(requests: Requests) -> Floats:
    """By the longest prefix that the same replica was sent earlier."""
    entries = (
        requests.frame.select("replica", entry=pl.col("prefix").str.extract_all(r'\d+, ?"\w+"'))
        .with_row_index()
        .explode("entry")
        .with_columns(
            offset=pl.col("entry").str.extract(r"^(\d+)").cast(pl.Float64),
            new=pl.struct("replica", "entry").is_first_distinct(),
        )
    )
    seen = pl.col("offset").filter(~pl.col("new")).max().fill_null(0) / pl.col("offset").max()
    return entries.group_by("index").agg(seen=seen).sort("index")["seen"].to_numpy()


def _shortest_of_template(requests: Requests) -> Floats:
    """What a template's requests share can't be longer than the shortest of them."""
    template = pl.col("template")
    usable = template.is_not_null() & (template != "none") & (pl.len().over("template") >= 10)
    shortest = pl.col("input_tokens").quantile(0.02).over("template")
    return known(requests.numbers(pl.when(usable).then(shortest)))


def _lost(requests: Requests, cached: Floats) -> Floats:
    size, have, reason = pl.col("size"), pl.col("have"), pl.col("miss_reason")
    is_hit = (2 * have >= size) & (size > 0)
    table = requests.frame.select("miss_reason", kind=pl.coalesce("template", "app")).with_columns(
        size=requests.input, have=cached
    )
    usual = (
        table.filter(is_hit)
        .group_by("kind")
        .agg(
            hits=pl.len(),
            low=have.quantile(0.2),
            high=have.quantile(0.7),
            share=(have / size).median(),
        )
    )
    table = table.join(usual, "kind", "left", nulls_equal=True, maintain_order="left")
    cacheable = pl.col("hits") >= _FEWEST_HITS
    # New content is no loss, unless this template's hits all end at one fixed prefix.
    fixed = cacheable & (pl.col("high") <= 1.25 * pl.col("low")) & (size >= 0.9 * pl.col("low"))
    should = (
        pl.when(reason == "too_short")
        .then(0)
        .when(fixed)
        .then(pl.col("low"))
        .when(reason.is_in((*_LOST, "no_breakpoint")))
        .then(size * pl.col("share").fill_null(0.5 if cached.any() else 0))
        .when(cacheable & (reason.fill_null("") != "first_seen"))
        .then(pl.min_horizontal(pl.col("low"), size * pl.col("share")))
        .otherwise(0)
    )
    lost = pl.when(have < 0.5 * should).then(should - have).otherwise(0).cast(pl.Float64)
    return table.select(lost).to_series().to_numpy()


def _first_use(requests: Requests) -> Flags:
    """Sent before any request of its template had been computed there."""
    table = requests.frame.select("replica", "template").with_columns(
        sent=requests.sent, computed=known(requests.first_token, requests.ended)
    )
    first = pl.col("sent") <= pl.col("computed").min().over("replica", "template")
    return table.select(first).to_series().to_numpy()
