"""The requests that one is fairly compared with: the same model, and about as much work."""

import math
from dataclasses import dataclass

import msgspec
import polars as pl

from tailgate.frame import OK
from tailgate.record import Record
from tailgate.views.text import counted

_MOST, _FEWEST = 30, 3
_SIMILAR = math.log(1.5)
_SIZES = {"input_tokens": "in", "output_tokens": "out"}
COMPARED_TIMES = (
    *("upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms", "upstream_ttft_ms"),
    *("queue_ms", "prefill_ms", "ttft_ms", "decode_ms", "tpot_ms", "finish_ms", "total_ms"),
)


@dataclass(frozen=True)
class Peers:
    count: int
    median: Record  # of each time by itself, so its stages add up only roughly
    description: str

    def to_json(self) -> dict[str, float | None]:
        return {"requests": self.count} | {
            name: getattr(self.median, name) for name in COMPARED_TIMES
        }


def peers_of(record: Record, table: pl.DataFrame) -> Peers | None:
    """`table` is a diagnosis's. Those that were harmed are left out."""
    alike = table.filter(
        pl.col("record_id") != record.record_id,
        OK,
        pl.col("total_ms").is_not_null(),
        *(pl.col(name).eq_missing(getattr(record, name)) for name in ("model", "stream")),
    )
    healthy = alike.filter(pl.col("harm") == 0)
    alike = healthy if healthy.height >= _FEWEST else alike
    if alike.is_empty():
        return None
    # Output sets most of the time, so it counts for more.
    apart = [
        (pl.col(name).log1p() - math.log1p(size)).abs().fill_null(math.inf) * weight
        for name, weight in zip(_SIZES, (0.5, 2), strict=True)
        if (size := getattr(record, name)) and size > 0
    ]
    nearest = alike.with_columns(apart=pl.max_horizontal(apart) if apart else pl.lit(0.0)).sort(
        "apart", (pl.col("started_at") - record.started_at).abs()
    )
    similar = nearest.filter(pl.col("apart") <= _SIMILAR).head(_MOST)
    peers = similar if similar.height >= _FEWEST else nearest.head(_FEWEST)
    times = peers.select(pl.col(COMPARED_TIMES).median()).row(0, named=True)
    median = msgspec.structs.replace(record, **times)
    sizes = ", ".join(
        f"{size:,.0f} tokens {way}"
        for name, way in _SIZES.items()
        if (size := peers.select(pl.col(name).median()).item()) is not None
    )
    kind = "similar request" if peers is similar else "nearest request"
    words = f"the median of {counted(peers.height, kind)} of this model"
    return Peers(peers.height, median, words + (f" ({sizes})" if sizes else ""))
