"""What else went on while one request was open: other requests, and fleet events."""

from dataclasses import dataclass

import polars as pl

from tailgate.diagnosis.made_up_times import is_made_up
from tailgate.frame import UNCACHED
from tailgate.record import FleetEvent, Record
from tailgate.views.request_surroundings import LOOKED_BACK
from tailgate.views.request_tries import ended_at

_LONG_PROMPT = 4  # times the usual uncached tokens
_FEWEST_LONG_TOKENS = 1000
_MOST_PROMPTS, _MOST_EVENTS = 3, 5

_ENDED = pl.col("started_at") + pl.duration(milliseconds=pl.col("total_ms").fill_null(0))


@dataclass(frozen=True)
class LongPrompt:
    record_id: str
    app: str | None
    uncached_tokens: int
    at_ms: float  # from the start of the request explained; negative if it came first


@dataclass(frozen=True, kw_only=True)
class Neighbours:
    """What else the request's replica did meanwhile."""

    requests: int
    most_at_once: int
    slow: int
    elsewhere: int  # on other replicas of the model
    slow_elsewhere: int
    long_prompts: list[LongPrompt]  # the longest
    long_prompt_count: int


def neighbours_of(record: Record, table: pl.DataFrame) -> Neighbours | None:
    """`table` is a diagnosis's."""
    if record.replica is None or is_made_up(record.started_at):
        return None
    start, end = record.started_at, ended_at(record)
    others = table.with_columns(ended=_ENDED, uncached=UNCACHED).filter(
        pl.col("record_id") != record.record_id, pl.col("started_at") <= end, start <= _ENDED
    )
    here = others.filter(pl.col("replica") == record.replica)
    elsewhere = others.filter(
        pl.col("replica") != record.replica, pl.col("model").eq_missing(record.model)
    )
    usual = table.select(UNCACHED.median()).item() or 0
    first_token = pl.col("started_at") + pl.duration(milliseconds=pl.col("ttft_ms"))
    long = here.filter(
        pl.col("uncached") >= max(_LONG_PROMPT * usual, _FEWEST_LONG_TOKENS),
        first_token.fill_null(pl.col("ended")) >= start,  # its prefill wasn't over yet
    )
    listed = long.top_k(_MOST_PROMPTS, by="uncached").sort("started_at")
    at_ms = (pl.col("started_at") - start).dt.total_milliseconds()
    return Neighbours(
        requests=here.height,
        most_at_once=_most_at_once(here),
        slow=int((here["harm"] > 0).sum()),
        elsewhere=elsewhere.height,
        slow_elsewhere=int((elsewhere["harm"] > 0).sum()),
        long_prompts=[
            LongPrompt(*row) for row in listed.select("record_id", "app", "uncached", at_ms).rows()
        ],
        long_prompt_count=long.height,
    )


def events_near(record: Record, events: list[FleetEvent]) -> list[FleetEvent]:
    """Those of its pool, and of the gateway as a whole."""
    start, end = record.started_at - LOOKED_BACK, ended_at(record) + LOOKED_BACK / 5
    near = [e for e in events if start <= e.at <= end and e.pool in (None, record.pool)]
    near = [e for e in near if e.kind != "joined" or e.replica == record.replica]
    near.sort(
        key=lambda e: (e.replica not in (None, record.replica), abs(e.at - record.started_at))
    )
    return sorted(near[:_MOST_EVENTS], key=lambda event: event.at)


def _most_at_once(requests: pl.DataFrame) -> int:
    sent = pl.col("started_at") + pl.duration(milliseconds=pl.col("wait_ms").fill_null(0))
    changes = pl.concat(
        [requests.select(at=sent, step=1), requests.select(at="ended", step=-1)],
    ).sort("at", "step")
    return changes.select(pl.col("step").cum_sum().max()).item() or 0
