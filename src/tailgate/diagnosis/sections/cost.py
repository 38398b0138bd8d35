"""What the requests cost, and what the cache saved, in the currency of the prices."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from tailgate.config.prices import Price
from tailgate.frame import OK

Prices = Mapping[str | None, Price]  # by the model's name in the table

_COUNTS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")


@dataclass(frozen=True, kw_only=True)
class ModelCost:
    model: str | None
    requests: int  # those whose cost is known
    cost: float
    per_request: float
    saved_by_cache: float | None  # against no cache; negative if writes cost more than reads saved


@dataclass(frozen=True, kw_only=True)
class Cost:
    total: float
    saved_by_cache: float | None
    unpriced_requests: int  # ended well, but without a price or the token counts
    models: list[ModelCost]


def cost(table: pl.DataFrame, prices: Prices, floor: int) -> Cost | None:
    """A cost stored with the record stands. The others are worked out at today's prices."""
    if not prices and not table["cost"].count():
        return None
    # Prices are linear, so requests that know the same counts can be priced as one.
    knows = [pl.col(name).is_null().alias(f"no_{name}") for name in (*_COUNTS, "cost")]
    groups = table.group_by("model", *knows).agg(pl.len(), pl.sum(*_COUNTS, "cost"), ok=OK.sum())
    priced, unpriced = [], 0
    for group in groups.iter_rows(named=True):
        sent, cached, written, output, amount = (
            None if group[f"no_{name}"] else group[name] for name in (*_COUNTS, "cost")
        )
        price = prices.get(group["model"])
        if amount is None and price:
            amount = price.cost(sent, cached, written, output)
        if amount is None:
            unpriced += group["ok"]
            continue
        saved = price.saving(cached, written) if price and cached is not None else None
        priced.append((group["model"], group["len"], amount, saved))
    schema = {"model": pl.String, "requests": pl.Int64, "cost": pl.Float64, "saved": pl.Float64}
    rows = (
        pl.DataFrame(priced, schema, orient="row")
        .group_by("model")
        .agg(
            pl.sum("requests", "cost"),
            per_request=pl.sum("cost") / pl.sum("requests"),
            saved_by_cache=pl.when(pl.count("saved") > 0).then(pl.sum("saved")),
        )
        .filter(pl.col("requests") >= floor)
        .sort("cost", "model", descending=True)
    )
    models = [ModelCost(**row) for row in rows.iter_rows(named=True)]
    savings = [model.saved_by_cache for model in models if model.saved_by_cache is not None]
    return Cost(
        total=sum(model.cost for model in models),
        saved_by_cache=sum(savings) if savings else None,
        unpriced_requests=unpriced,
        models=models,
    )
