"""Cached tokens where the engine gives no count for a request, as vLLM on its stock flags.

A replica can have cached only what it was sent before, which the fingerprints show. They are too
large to read for every request, so the latest stand for the others of their template and miss
reason. Whether the replica kept what it was sent shows only in its own hit counters.
"""

import polars as pl

from tailgate.frame import OK

MOST_COMPARED = 10_000  # requests, by their fingerprints
_RUN = 50  # consecutive requests of a replica, which are set against its counters together
_WARMING_UP = 0.2  # of those, at their start: they repeat earlier requests that weren't read
# The counters blend all of a replica's templates, so only a wide gap is laid on all of them.
_LEAST_SHORTFALL = 0.2  # of the prompt tokens

LACKS_COUNT = (
    OK
    & pl.col("cached_tokens").is_null()
    & (pl.col("input_tokens") > 0)
    & pl.col("replica").is_not_null()
    & pl.col("is_provider").ne_missing(True)
).fill_null(False)


def estimated_cached_tokens(frame: pl.DataFrame) -> pl.Series:
    """Null where there is a count, or nothing to go by. Give it all of the replicas' requests."""
    if not frame.select((LACKS_COUNT & pl.col("prefix").is_not_null()).any()).item():
        return pl.Series("estimated_cached_tokens", dtype=pl.Int64).clear(frame.height)
    seen, reason, tokens = pl.col("seen"), pl.col("miss_reason"), pl.col("input_tokens")
    # A gateway that names the engine also gives a reason for every miss that it is sure of.
    was_judged = pl.col("engine").is_not_null() & pl.col("template").is_not_null()
    # Its reason outweighs the fingerprints, as it knows of restarts. Its silence proves no hit.
    own = pl.when(reason.is_null() | (seen < 0.5)).then(seen)
    usual = pl.coalesce(
        pl.col("own").median().over("model", "template", "miss_reason"),
        reason.is_null().cast(pl.Float64),
    )
    share = pl.when(LACKS_COUNT).then(pl.coalesce("own", pl.when(was_judged).then(usual)))

    sent, counted = pl.col("sent"), pl.col("counted")
    in_engine, as_sent, of_all = (
        amount.filter(counted.is_not_null()).sum().over("replica", "run")
        for amount in (counted, sent, tokens)
    )
    kept = pl.when(as_sent - in_engine > _LEAST_SHORTFALL * of_all).then(in_engine / as_sent)
    return (
        frame.lazy()
        .with_columns(seen=_share_seen_before(frame))
        .with_columns(own=own, run=(pl.int_range(pl.len()) // _RUN).over("replica"))
        .with_columns(sent=share * tokens)
        .with_columns(counted=pl.when(sent.is_not_null()).then(pl.col("engine_hit_rate") * tokens))
        .select(estimated_cached_tokens=(sent * kept.fill_null(1)).round().cast(pl.Int64))
        .collect()
        .to_series()
    )


def _share_seen_before(frame: pl.DataFrame) -> pl.Series:
    """Of each of the latest prompts, the longest start that its replica was sent earlier."""
    offset = pl.col("entry").str.extract(r"^(\d+)").cast(pl.Float64)
    repeated = pl.when(pl.struct("replica", "entry").is_first_distinct()).then(0).otherwise(offset)
    shares = (
        frame.select("replica", "prefix")
        .with_row_index()
        .drop_nulls()
        .tail(MOST_COMPARED)
        .select("index", "replica", entry=pl.col("prefix").str.extract_all(r'\d+, ?"\w+"'))
        .explode("entry")
        .select("index", offset=offset, repeated=repeated)
        .group_by("index")
        .agg(seen=(pl.max("repeated") / pl.max("offset")).fill_nan(None))
    )
    if frame.height > MOST_COMPARED:
        shares = shares.sort("index").slice(int(_WARMING_UP * shares.height))
    unknown = pl.Series(dtype=pl.Float64).clear(frame.height)
    return unknown.scatter(shares["index"], shares["seen"]) if shares.height else unknown
