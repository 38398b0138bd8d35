"""The prompt cache: what hits, what it is worth, and what the misses cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.results import HealthyLine
from tailgate.diagnosis.sections.cache_misses import HIT, Misses, by_reason, with_losses
from tailgate.diagnosis.sections.cache_templates import Template, templates
from tailgate.diagnosis.sections.cache_writes import UnreadWrites, unread_writes
from tailgate.diagnosis.sections.cost import Prices
from tailgate.diagnosis.sections.measures import HIT_RATE, MODEL_CALL, Spread, spread, value
from tailgate.frame import CACHE_KNOWN, HIT_OR_MISS, OK

_EARLIER_COLUMNS = ("started_at", "model", "template", "input_tokens", "cached_tokens")
_COLUMNS = (
    *_EARLIER_COLUMNS,
    *("app", "replica", "session", "outcome", "cache_write_tokens", "miss_reason", "dialect"),
    *("changed_part", "changed_offset", "upstream_ttft_ms", "ttft_ms", "total_ms", "prefix"),
)
_COUNTED_OR_ESTIMATED = pl.coalesce("cached_tokens", "estimated_cached_tokens")
_MOST_MODELS = 4
_CHAIN_LENGTHS = ((2, 4), (5, 9), (10, 19), (20, None))
_LEAST_CHAINS = 5


@dataclass(frozen=True, kw_only=True)
class Latency:
    model: str | None
    cache: str  # hit or miss
    requests: int
    ttft_ms: Spread | None
    total_ms: Spread | None


@dataclass(frozen=True, kw_only=True)
class Chains:
    """Sessions of so many calls. A first call is often cold by nature, so it is also left out."""

    least_calls: int
    most_calls: int | None
    sessions: int
    any_cold: float
    later_cold: float


@dataclass(frozen=True, kw_only=True)
class Cache:
    requests: int  # whose cached count is known or estimated
    estimated_requests: int
    unknown_requests: int
    hit_rate: float  # cached over input tokens
    hit_share: float  # of requests
    templates: list[Template]
    latency: list[Latency]
    misses: list[Misses]
    unread_writes: UnreadWrites | None
    chains: list[Chains]


def cache(
    table: pl.DataFrame,
    earlier: pl.DataFrame | None,
    lines: Sequence[HealthyLine],
    prices: Prices,
    floor: int,
) -> Cache | None:
    """`earlier` is the period before."""
    estimated = table["estimated_cached_tokens"].count()
    table = table.with_columns(_COUNTED_OR_ESTIMATED)
    known = table.select(_COLUMNS).filter(CACHE_KNOWN).with_columns(cache=HIT_OR_MISS)
    if known.height < floor:
        return None
    known = with_losses(known, lines, prices)
    if earlier is not None:
        earlier = earlier.with_columns(_COUNTED_OR_ESTIMATED).select(_EARLIER_COLUMNS)
        earlier = earlier.filter(CACHE_KNOWN)
    return Cache(
        requests=known.height,
        estimated_requests=estimated,
        unknown_requests=value(table, (OK & MODEL_CALL & ~CACHE_KNOWN.fill_null(False)).sum()),
        hit_rate=value(known, HIT_RATE),
        hit_share=value(known, HIT.mean()),
        templates=templates(known, earlier, floor),
        latency=_latency(known, floor),
        misses=by_reason(known, floor),
        unread_writes=unread_writes(known, prices, floor),
        chains=_chains(known, floor),
    )


def _latency(known: pl.DataFrame, floor: int) -> list[Latency]:
    done = known.filter(OK).select("model", "cache", "ttft_ms", "total_ms")
    busiest = done["model"].value_counts().sort("count", "model", descending=True)
    return [
        Latency(
            model=model,
            cache=result,
            requests=part.height,
            ttft_ms=spread(part["ttft_ms"], floor),
            total_ms=spread(part["total_ms"], floor),
        )
        for model in busiest["model"].head(_MOST_MODELS)
        for result in ("hit", "miss")
        if (part := done.filter(pl.col("model").eq_missing(model), cache=result)).height >= floor
    ]


def _chains(known: pl.DataFrame, floor: int) -> list[Chains]:
    calls = known.select("session", cold=~HIT).drop_nulls("session")
    sessions = calls.group_by("session").agg(pl.len(), pl.sum("cold"), first=pl.first("cold"))
    found = []
    for least, most in _CHAIN_LENGTHS:
        alike = sessions.filter(pl.col("len").is_between(least, most or calls.height))
        if alike.height >= max(floor, _LEAST_CHAINS):
            found.append(
                Chains(
                    least_calls=least,
                    most_calls=most,
                    sessions=alike.height,
                    any_cold=value(alike, (pl.col("cold") > 0).mean()),
                    later_cold=value(alike, (pl.col("cold") > pl.col("first")).mean()),
                )
            )
    return found
