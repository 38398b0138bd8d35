"""What sets a request apart from its model's usual ones. These are symptoms, not causes."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from tailgate.frame import OK
from tailgate.record import Record
from tailgate.views.text import counted, duration

_COMPARED = ("total_ms", "ttft_ms", "tpot_ms", "input_tokens", "output_tokens")
_FELT_SHARE = 0.15  # of the request's time
_FEWEST = 5  # requests, for a median to be called usual

Usual = Mapping[str, Any]


def usual_by_model(frame: pl.DataFrame) -> dict[str | None, Usual]:
    medians = frame.filter(OK).group_by("model")
    rows = medians.agg(pl.col(_COMPARED).median(), count=pl.len()).iter_rows(named=True)
    return {row["model"]: row for row in rows if row["count"] >= _FEWEST}


def marks_of(r: Record, usual: Usual) -> Iterator[str]:
    def felt(ms: float | None) -> bool:
        return bool(ms and ms >= _FELT_SHARE * (r.total_ms or 0))

    def times(name: str) -> float:
        value = getattr(r, name)
        return float(value / usual[name]) if value and usual.get(name) else 1.0

    if r.outcome != "ok":
        yield r.outcome + (f" {r.status}" if r.status and r.status >= 400 else "")
    if r.client_retry:
        yield f"client retry {r.client_retry}"
    if r.failed_attempts:
        yield counted(len(r.failed_attempts), "failed attempt")
    for ms, words in (
        (r.wait_ms, "{} waiting for a slot"),
        (r.queue_ms, "{} in the engine's queue"),
        (r.client_blocked_ms, "{} held up by the client"),
    ):
        if ms and felt(ms):
            yield words.format(duration(ms))
    if times("ttft_ms") >= 2 and felt(r.ttft_ms):
        is_miss = r.cache == "miss" or r.miss_reason is not None
        missed = " (cache miss)" if is_miss and r.miss_reason != "first_seen" else ""
        yield f"first token {times('ttft_ms'):.1f}x usual{missed}"
    if r.max_gap_ms and (r.stalls or (felt(r.max_gap_ms) and r.max_gap_ms > 10 * _gap(r))):
        yield f"silent for {duration(r.max_gap_ms)}"
    elif times("tpot_ms") >= 1.5 and felt(r.decode_ms or r.total_ms):
        yield f"each token {times('tpot_ms'):.1f}x usual"
    if times("input_tokens") >= 3:
        yield f"prompt {times('input_tokens'):.1f}x usual"
    if times("output_tokens") >= 2:
        thought = f" ({r.reasoning_tokens:,} reasoning)" if r.reasoning_tokens else ""
        yield f"answer {times('output_tokens'):.1f}x usual{thought}"
    if r.ttft_ms is None and times("total_ms") >= 2 * max(1, times("output_tokens")):
        yield f"took {times('total_ms'):.1f}x usual"


def _gap(record: Record) -> float:
    return record.median_gap_ms or record.tpot_ms or 0
