"""Each template's hit rate over time, against its own baseline."""

from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl

from tailgate.diagnosis.sections.cache_drops import find_drop
from tailgate.diagnosis.sections.cache_misses import HIT, Why, losses, top_reason
from tailgate.diagnosis.sections.measures import HIT_RATE, value
from tailgate.diagnosis.sections.timeline import bucket_seconds
from tailgate.frame import SECONDS

_MOST_TESTED, _MOST_LISTED = 40, 12
_MOST_BUCKETS = 40
_HISTORY = ("started_at", "input_tokens", "cached_tokens")


@dataclass(frozen=True, kw_only=True)
class Drop:
    since: datetime
    until: datetime | None  # None: it has not recovered
    baseline: float
    hit_rate: float
    requests: int
    why: Why | None
    lost_s: float | None  # by the misses beyond the baseline's, within the report's period
    lost_money: float | None


@dataclass(frozen=True)
class Rate:
    at: datetime
    hit_rate: float


@dataclass(frozen=True, kw_only=True)
class Template:
    template: str | None
    model: str | None
    app: str | None  # that sends most of it
    input_tokens_p50: float
    first_seen: datetime | None  # in the records that were read
    requests: int
    misses: int
    hit_rate: float
    why: Why | None
    lost_s: float | None
    lost_money: float | None
    drop: Drop | None
    bucket_s: int
    series: list[Rate]


def templates(known: pl.DataFrame, earlier: pl.DataFrame | None, floor: int) -> list[Template]:
    """Those that dropped come first. `earlier` adds to the baseline."""
    keys = ("model", "template")
    busiest = (
        known.group_by(keys)
        .agg(pl.len(), pl.sum("input_tokens"))
        .filter(pl.col("len") >= floor)
        .sort("input_tokens", *keys, descending=True)
        .head(_MOST_TESTED)
    )

    def parts(frame: pl.DataFrame) -> dict[tuple[object, ...], pl.DataFrame]:
        if busiest["len"].sum() < known.height or frame is not known:  # a join copies it all
            frame = frame.join(busiest, keys, "semi", nulls_equal=True, maintain_order="left")
        return frame.partition_by(keys, as_dict=True)

    own, before = parts(known), {} if earlier is None else parts(earlier)
    found = [_template(own[key], before.get(key), floor) for key in busiest.select(keys).rows()]
    found.sort(key=lambda t: t.drop.requests * (t.drop.hit_rate - t.drop.baseline) if t.drop else 0)
    return found[:_MOST_LISTED]


def _template(own: pl.DataFrame, earlier: pl.DataFrame | None, floor: int) -> Template:
    history = pl.concat(part.select(_HISTORY) for part in (earlier, own) if part is not None)
    step = bucket_seconds(own, _MOST_BUCKETS)
    series = own.group_by(at=SECONDS // step * step).agg(pl.len(), rate=HIT_RATE)
    series = series.filter(pl.col("len") >= floor).sort("at").select("at", "rate")
    facts = own.select(
        pl.first("template", "model"),
        app=pl.col("app").drop_nulls().mode().sort().first(),
        input_tokens_p50=pl.median("input_tokens"),
        misses=(~HIT).sum(),
        hit_rate=HIT_RATE,
        **losses(),
    )
    return Template(
        **facts.row(0, named=True),
        first_seen=_moment(history, 0, floor),
        requests=own.height,
        why=top_reason(own, slice(None), floor),
        drop=_drop(own, history, floor),
        bucket_s=step,
        series=[Rate(datetime.fromtimestamp(at, UTC), rate) for at, rate in series.iter_rows()],
    )


def _drop(own: pl.DataFrame, history: pl.DataFrame, floor: int) -> Drop | None:
    ahead = history.height - own.height
    shares = (history["cached_tokens"] / history["input_tokens"]).clip(0, 1).to_numpy()
    stretch = find_drop(shares, earliest_end=ahead)
    if stretch is None:
        return None
    within = slice(max(0, stretch.start - ahead), stretch.end - ahead)
    during = own[within]
    baseline = value(history[: stretch.start], HIT_RATE)
    hit_rate = value(during, HIT_RATE)
    if during.height < floor or hit_rate >= baseline:
        return None
    usual_misses = during.height * (shares[: stretch.start] < 0.5).mean()
    beyond = max(0.0, 1 - usual_misses / max(1, value(during, (~HIT).sum())))
    lost = during.select(**{name: amount * beyond for name, amount in losses().items()})
    return Drop(
        since=_moment(history, stretch.start, floor),
        until=_moment(history, stretch.end, floor) if stretch.end < history.height else None,
        baseline=baseline,
        hit_rate=hit_rate,
        requests=during.height,
        why=top_reason(own, within, floor),
        **lost.row(0, named=True),
    )


def _moment(history: pl.DataFrame, place: int, floor: int) -> datetime:
    moment: datetime = history["started_at"][place]
    return moment if floor == 1 else moment.replace(second=0, microsecond=0)
