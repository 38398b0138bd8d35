"""The fields that follow from a foreign log's others, and the rows that contradict themselves."""

import polars as pl

from tailgate.frame import CACHE_KNOWN, HIT_OR_MISS, OK, SCHEMA
from tailgate.importing.columns import Column
from tailgate.importing.problems import Remarks

_total, _ttft = pl.col("total_ms"), pl.col("ttft_ms")
_input, _cached, _output = (pl.col(f"{kind}_tokens") for kind in ("input", "cached", "output"))
_start, _end, _first = (pl.col(name) for name in ("started_at", "ended_at", "first_token_at"))

CONTRADICTIONS = {
    "it has no time": _start.is_null(),
    "it ends before it starts": (_total < 0) | (_ttft < 0),
    # A total may be rounded to whole seconds.
    "its first token comes after its end; check the units of both": _ttft
    > _total + pl.when(_total % 1000 == 0).then(1000).otherwise(10),
    "it has more cached tokens than input tokens, which must include them": _cached > _input,
}
IS_NO_REQUEST = (
    pl.all_horizontal(
        pl.col("total_ms", "ttft_ms", "input_tokens", "output_tokens", "status").is_null()
    )
    & OK
)


def with_every_field(frame: pl.DataFrame) -> pl.DataFrame:
    """Times are Unix microseconds and `status` is text until `finished`."""
    kinds = SCHEMA | {"status": pl.String(), "error": pl.String()}
    kinds |= dict.fromkeys(("started_at", "ended_at", "first_token_at"), pl.Int64())
    return frame.with_columns(
        pl.lit(None, kind).alias(name) for name, kind in kinds.items() if name not in frame
    )


def finished(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.select(pl.col(name).cast(kind, strict=False) for name, kind in SCHEMA.items())


def derive(
    frame: pl.DataFrame, columns: dict[str, Column], is_spans: bool, remarks: Remarks
) -> pl.DataFrame:
    frame = frame.with_columns(
        total_ms=_total.fill_null((_end - _start) / 1000),
        ttft_ms=_ttft.fill_null((_first - _start) / 1000),
        started_at=_start.fill_null(_end - (_total * 1000).cast(pl.Int64)),
        outcome=_outcome(),
        source=pl.col("source").fill_null("import"),
    )
    if _counts_cache_apart(columns):
        remarks.note("As in Anthropic's usage, cache reads and writes were added to the input.")
        written = pl.col("cache_write_tokens").fill_null(0)
        frame = frame.with_columns(_input + _cached.fill_null(0) + written)
    known = pl.when(CACHE_KNOWN).then(HIT_OR_MISS)
    frame = frame.with_columns(cache=pl.coalesce("cache", known, pl.lit("unknown")))
    if "tpot_ms" in columns and "record_id" in columns:
        return frame  # from the gateway, where a missing TPOT is meant
    whole = OK & pl.col("stream").fill_null(True) & (_ttft < _total)
    if not is_spans:
        decode = pl.when(whole).then(_total - _ttft - pl.col("finish_ms").fill_null(0))
        frame = frame.with_columns(pl.col("decode_ms").fill_null(decode.clip(0).round(6)))
    # Reasoning may have been hidden, and so have come before the first token.
    plain = (pl.col("reasoning_tokens").fill_null(0) == 0) & (pl.col("choices").fill_null(1) == 1)
    tpot = pl.when(plain, _output > 1).then((pl.col("decode_ms") / (_output - 1)).round(6))
    return frame.with_columns(pl.col("tpot_ms").fill_null(tpot))


def _outcome() -> pl.Expr:
    code = pl.col("status").cast(pl.Int64, strict=False)
    failure = (
        pl.when(code.is_null() & (pl.col("status") != "ok"))
        .then(pl.col("status"))
        .when(code == 499)  # nginx's, for a client that left
        .then(pl.lit("cancelled"))
        .when((code >= 400) & (code < 500) & (code != 429))
        .then(pl.lit("client_error"))
        .when((code >= 400) | (pl.col("error") == "yes"))
        .then(pl.lit("upstream_error"))
    )
    return pl.coalesce("outcome", failure, pl.lit("ok"))


def _counts_cache_apart(columns: dict[str, Column]) -> bool:
    names = [columns[f].name for f in ("input_tokens", "cached_tokens") if f in columns]
    leaves = [name.rpartition(".")[2].lower() for name in names]
    return leaves == ["input_tokens", "cache_read_input_tokens"]
