"""Made-up tables whose truth is known, as the report's sections read them."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from tailgate.diagnosis.results import HealthyLine
from tailgate.frame import SCHEMA

START = datetime(2026, 3, 2, 9, tzinfo=UTC)
LINE = HealthyLine(model="m", fixed_ms=100, input_token_ms=0.1, output_token_ms=20, fitted_on=99)
_MARKS = {"slow": pl.Boolean, "above_line": pl.Boolean, "system_slow": pl.Boolean}
_TYPES = SCHEMA | _MARKS | {"expected_ms": pl.Float64, "cause": pl.String}
_TYPES["estimated_cached_tokens"] = pl.Int64


def table(requests, seconds=None, **columns):
    """One request a second unless `seconds` says when. A column is a value or one per request."""
    seconds = np.arange(requests) if seconds is None else np.asarray(seconds)
    columns = {
        "record_id": [f"record-{n}" for n in range(requests)],
        "started_at": ((START.timestamp() + seconds) * 1e6).astype(np.int64),
        "source": "gateway",
        "model": "m",
        "outcome": "ok",
        "total_ms": 1000,
        **dict.fromkeys(_MARKS, False),
    } | columns

    def column(name, kind):
        given = columns.get(name)
        many = isinstance(given, list | np.ndarray)
        return (pl.lit(pl.Series(given)) if many else pl.lit(given)).cast(kind).alias(name)

    return pl.select(column(name, kind) for name, kind in _TYPES.items())


def traffic(rng, requests, start_s=0, rate=5, tokens=150, tpot_ms=20, **columns):
    """Streams on LINE, with heavy-tailed answers."""
    output = np.ceil(rng.lognormal(np.log(tokens), 0.9, requests))
    sent = np.ceil(rng.lognormal(np.log(1000), 0.5, requests))
    ttft = (100 + 0.1 * sent) * rng.lognormal(0, 0.15, requests)
    tpot = tpot_ms * rng.lognormal(0, 0.08, requests)
    measured = {"input_tokens": sent, "output_tokens": output, "ttft_ms": ttft, "tpot_ms": tpot}
    seconds = start_s + rng.exponential(1 / rate, requests).cumsum()
    return table(requests, seconds, **(measured | {"total_ms": ttft + tpot * output} | columns))
