"""The prompt cache: what hits, what the misses cost, and which template's hit rate fell.

A miss is judged against its own template. Its cost is what it took beyond that template's hits, and
a drop is a stretch of time below that template's earlier hit rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailgate.diagnosis.results import HealthyLine
from tailgate.frame import CACHE_KNOWN, HIT_OR_MISS, OK, SECONDS
from tailgate.record import is_one_edit
from tailgate.report.measures import (
    ENGINE_TTFT,
    HIT_RATE,
    MODEL_CALL,
    Amount,
    Count,
    Prices,
    Spread,
    bucket_seconds,
    spread,
    value,
)

UNAVOIDABLE = ("first_seen", "too_short")  # the miss reasons that have no fix
_UNAVOIDABLE_WEIGHT = 0.25  # of such a miss, when reasons are ranked

_MOST_MODELS = 4
_MOST_TESTED, _MOST_LISTED = 40, 12  # templates
_MOST_BUCKETS = 40
_FEWEST_HITS = 5  # from which a template's usual hit is known
_CHAIN_LENGTHS = ((2, 4), (5, 9), (10, 19), (20, None))
_FEWEST_CHAINS = 5

# A drop in the hit rate.
_FEWEST_BEFORE, _FEWEST_DROPPED = 20, 10  # requests
_MOST_BLOCKS, _SMALLEST_BLOCK = 120, 5
_LEAST_DROP = 0.15
_DROP_Z = 4.4  # It is high because every stretch of time is tried.

# How a prefix changes.
_PROMPTS_COMPARED = 400  # on each side of a change
_FEWEST_COMPARED = 3
_STRAY_MISSES = 5  # that prove nothing
_UNBROKEN = 0.6  # of a stretch's requests missed
_MISSES_OF_AN_EDIT = 3  # on each replica
_SOON_OVER = 0.05  # of the template's requests

# Cache writes that nothing read.
MOST_WRITES_TRACED = 30_000  # the latest requests, whose fingerprints are compared one by one
_LONGEST_PENDING_S = 300
_SLACK = 0.04  # of a prompt, because bytes map to tokens only roughly

# Cached tokens where the engine gives no count.
MOST_COMPARED = 10_000  # the latest requests, by their fingerprints
_WARMING_UP = 0.2  # of those come first, and repeat earlier requests that weren't read
_RUN = 50  # consecutive requests of a replica, which are set against its counters together
# The counters blend all of a replica's templates, so only a wide gap is laid on all of them.
_LEAST_SHORTFALL = 0.2  # of the prompt tokens

LACKS_COUNT = (
    OK
    & pl.col("cached_tokens").is_null()
    & (pl.col("input_tokens") > 0)
    & pl.col("replica").is_not_null()
    & pl.col("is_provider").ne_missing(True)
).fill_null(False)
_HIT = pl.col("cache") == "hit"
_HISTORY_COLUMNS = ("started_at", "model", "template", "input_tokens", "cached_tokens")
_COLUMNS = (
    *_HISTORY_COLUMNS,
    *("app", "replica", "session", "outcome", "cache_write_tokens", "miss_reason", "dialect"),
    *("changed_part", "changed_offset", "upstream_ttft_ms", "ttft_ms", "total_ms", "prefix"),
)

Pattern = Literal["one_edit", "every_call", "recurring"]


@dataclass(frozen=True, kw_only=True)
class Why:
    reason: str
    share: float  # of the misses
    changed_part: str | None = None
    changed_offset: int | None = None
    pattern: Pattern | None = None


@dataclass(frozen=True, kw_only=True)
class Drop:
    since: datetime
    until: datetime | None  # None: it has not recovered
    baseline: float
    hit_rate: float
    requests: Count
    why: Why | None
    lost_s: Amount  # by the misses beyond the baseline's, within the report's period
    lost_money: Amount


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
    requests: Count
    misses: Count
    hit_rate: float
    why: Why | None
    lost_s: Amount
    lost_money: Amount
    drop: Drop | None
    bucket_s: int
    series: list[Rate]


@dataclass(frozen=True, kw_only=True)
class Latency:
    model: str | None
    cache: str  # hit or miss
    requests: Count
    ttft_ms: Spread | None
    total_ms: Spread | None


@dataclass(frozen=True, kw_only=True)
class Misses:
    """Time and money are estimates, against a hit of the same template."""

    reason: str | None
    misses: Count
    lost_s: Amount
    lost_money: Amount


@dataclass(frozen=True, kw_only=True)
class UnreadWrites:
    requests: int  # that were looked at
    writes: int
    unread: int
    unread_tokens: int
    wasted_money: float | None  # the premium paid for them
    template: str | None  # with most of the unread tokens


@dataclass(frozen=True, kw_only=True)
class Chains:
    """The sessions of so many calls, and the shares of them that met a miss."""

    least_calls: int
    most_calls: int | None
    sessions: int
    any_cold: float
    later_cold: float  # not counting the first call, which often has nothing to find


@dataclass(frozen=True, kw_only=True)
class Cache:
    requests: Count  # whose cached count is known or estimated
    estimated_requests: Count
    unknown_requests: Count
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
    unbroken: pl.DataFrame | None = None,
) -> Cache | None:
    """`earlier` is the period before, which adds to each template's baseline.

    A sample can't show what followed a request, so give it an `unbroken` run of requests as well.
    """
    known = _known(table)
    if known.height < floor:
        return None
    known = _with_losses(known, lines, prices)
    in_sequence = known if unbroken is None else _known(unbroken)
    is_known = CACHE_KNOWN | pl.col("estimated_cached_tokens").is_not_null()
    return Cache(
        requests=known.height,
        estimated_requests=table["estimated_cached_tokens"].count(),
        unknown_requests=value(table, (OK & MODEL_CALL & ~is_known.fill_null(False)).sum()),
        hit_rate=value(known, HIT_RATE),
        hit_share=value(known, _HIT.mean()),
        templates=_templates(known, None if earlier is None else _known(earlier), floor),
        latency=_latency(known, floor),
        misses=_by_reason(known, floor),
        unread_writes=unread_writes(in_sequence, prices, floor),
        chains=_chains(in_sequence, floor),
    )


def _known(table: pl.DataFrame) -> pl.DataFrame:
    """The requests whose cached tokens are counted or estimated."""
    cached = pl.coalesce("cached_tokens", "estimated_cached_tokens")
    known = table.with_columns(cached).select(_COLUMNS).filter(CACHE_KNOWN)
    return known.with_columns(cache=HIT_OR_MISS)


def _with_losses(known: pl.DataFrame, lines: Sequence[HealthyLine], prices: Prices) -> pl.DataFrame:
    """Adds `lost_ms` and `lost_money` to misses."""

    def by_model(values: dict[str | None, float]) -> pl.Expr:
        names = {name or "": amount for name, amount in values.items()}
        return (
            pl.col("model")
            .fill_null("")
            .replace_strict(names, default=None, return_dtype=pl.Float64)
        )

    def of_hits(measure: pl.Expr) -> pl.Expr:
        among = measure.filter(_HIT)
        return pl.when(among.count() >= _FEWEST_HITS).then(among.median()).over("model", "template")

    tokens, cached = pl.col("input_tokens"), pl.col("cached_tokens")
    lost_tokens = (of_hits(cached / tokens).fill_null(1) * tokens - cached).clip(0)
    # A template that never hits has no hit to be compared with, only its prompt's prefill.
    prefill = by_model(
        {line.model: line.input_token_ms for line in reversed(lines) if line.input_token_ms}
    )
    discount = by_model({model: price.read_discount / 1e6 for model, price in prices.items()})
    premium = by_model({model: price.write_premium / 1e6 for model, price in prices.items()})
    lost = pl.col("lost_tokens")
    written = pl.min_horizontal(pl.col("cache_write_tokens").fill_null(0), lost)
    return known.with_columns(lost_tokens=lost_tokens).with_columns(
        lost_ms=pl.when(~_HIT).then(
            pl.coalesce(ENGINE_TTFT - of_hits(ENGINE_TTFT), lost * prefill)
        ),
        lost_money=pl.when(~_HIT).then(lost * discount + written * premium),
    )


def _losses() -> dict[str, pl.Expr]:
    def total(column: str) -> pl.Expr:
        return pl.when(pl.count(column) > 0).then(pl.sum(column).clip(0))

    return {"lost_s": total("lost_ms") / 1000, "lost_money": total("lost_money")}


def _by_reason(known: pl.DataFrame, floor: int) -> list[Misses]:
    rows = (
        known.filter(~_HIT)
        .group_by(reason="miss_reason")
        .agg(misses=pl.len(), **_losses())
        .filter(pl.col("misses") >= floor)
        .sort("misses", "reason", descending=True)
    )
    return [Misses(**row) for row in rows.iter_rows(named=True)]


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
    calls = known.select("session", cold=~_HIT).drop_nulls("session")
    sessions = calls.group_by("session").agg(pl.len(), pl.sum("cold"), first=pl.first("cold"))
    found = []
    for least, most in _CHAIN_LENGTHS:
        alike = sessions.filter(pl.col("len").is_between(least, most or calls.height))
        if alike.height >= max(floor, _FEWEST_CHAINS):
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


def _templates(known: pl.DataFrame, earlier: pl.DataFrame | None, floor: int) -> list[Template]:
    """The busiest, with those that dropped first."""
    keys = ("model", "template")
    busiest = (
        known.group_by(keys)
        .agg(pl.len(), pl.sum("input_tokens"))
        .filter(pl.col("len") >= floor)
        .sort("input_tokens", *keys, descending=True)
        .head(_MOST_TESTED)
    )

    def parts(frame: pl.DataFrame) -> dict[tuple[object, ...], pl.DataFrame]:
        if busiest["len"].sum() < known.height or frame is not known:  # A join is a whole copy.
            frame = frame.join(busiest, keys, "semi", nulls_equal=True, maintain_order="left")
        return frame.partition_by(keys, as_dict=True)

    own, before = parts(known), {} if earlier is None else parts(earlier)
    found = [_template(own[key], before.get(key), floor) for key in busiest.select(keys).rows()]
    found.sort(key=lambda t: t.drop.requests * (t.drop.hit_rate - t.drop.baseline) if t.drop else 0)
    return found[:_MOST_LISTED]


def _template(own: pl.DataFrame, earlier: pl.DataFrame | None, floor: int) -> Template:
    history = pl.concat(
        part.select(_HISTORY_COLUMNS) for part in (earlier, own) if part is not None
    )
    step = bucket_seconds(own, _MOST_BUCKETS)
    series = own.group_by(at=SECONDS // step * step).agg(pl.len(), rate=HIT_RATE)
    series = series.filter(pl.col("len") >= floor).sort("at").select("at", "rate")
    facts = own.select(
        pl.first("template", "model"),
        app=pl.col("app").drop_nulls().mode().sort().first(),
        input_tokens_p50=pl.median("input_tokens"),
        misses=(~_HIT).sum(),
        hit_rate=HIT_RATE,
        **_losses(),
    )
    return Template(
        **facts.row(0, named=True),
        first_seen=_moment(history, 0, floor),
        requests=own.height,
        why=_top_reason(own, slice(None), floor),
        drop=_drop(own, history, floor),
        bucket_s=step,
        series=[Rate(datetime.fromtimestamp(at, UTC), rate) for at, rate in series.iter_rows()],
    )


def _drop(own: pl.DataFrame, history: pl.DataFrame, floor: int) -> Drop | None:
    ahead = history.height - own.height
    shares = (history["cached_tokens"] / history["input_tokens"]).clip(0, 1).to_numpy()
    stretch = _find_drop(shares, earliest_end=ahead)
    if stretch is None:
        return None
    within = slice(max(0, stretch.start - ahead), stretch.stop - ahead)
    during = own[within]
    baseline = value(history[: stretch.start], HIT_RATE)
    hit_rate = value(during, HIT_RATE)
    if during.height < floor or hit_rate >= baseline:
        return None
    usual_misses = during.height * (shares[: stretch.start] < 0.5).mean()
    beyond = max(0.0, 1 - usual_misses / max(1, value(during, (~_HIT).sum())))
    lost = during.select(**{name: amount * beyond for name, amount in _losses().items()})
    return Drop(
        since=_moment(history, stretch.start, floor),
        until=_moment(history, stretch.stop, floor) if stretch.stop < history.height else None,
        baseline=baseline,
        hit_rate=hit_rate,
        requests=during.height,
        why=_top_reason(own, within, floor),
        **lost.row(0, named=True),
    )


def _moment(history: pl.DataFrame, place: int, floor: int) -> datetime:
    moment: datetime = history["started_at"][place]
    return moment if floor == 1 else moment.replace(second=0, microsecond=0)


def _find_drop(shares: NDArray[np.float64], earliest_end: int = 0) -> slice | None:
    """The stretch that lies furthest below the rest. `shares` are cached shares, oldest first."""
    if len(shares) < _FEWEST_BEFORE + _FEWEST_DROPPED:
        return None
    blocks = min(_MOST_BLOCKS, len(shares) // _SMALLEST_BLOCK)
    edges = np.linspace(0, len(shares), blocks + 1).astype(int)
    sums = np.concatenate(([0], np.cumsum(shares)))[edges]
    start, end = edges[:, None], edges[None, :]
    allowed = (start >= _FEWEST_BEFORE) & (end - start >= _FEWEST_DROPPED) & (end > earliest_end)
    with np.errstate(divide="ignore", invalid="ignore"):
        inside = (sums[None, :] - sums[:, None]) / (end - start)
        outside = (sums[-1] - inside * (end - start)) / (len(shares) - (end - start))
        weight = np.sqrt((end - start) * (1 - (end - start) / len(shares)))
        allowed &= np.minimum(sums[:, None] / start, outside) - inside >= _LEAST_DROP
        scores = np.where(allowed, (outside - inside) * weight, 0)
    first, last = divmod(int(scores.argmax()), len(edges))
    # Neighbours often miss together, so noise is also measured from block to block. The two
    # largest steps are left out, as they may be the drop's own edges.
    steps = np.diff(np.diff(sums) / np.diff(edges))
    from_blocks = np.sort(steps**2)[:-2].mean() / 2 * len(shares) / blocks
    if (
        not scores[first, last]
        or _surprise(shares, edges[first], edges[last], from_blocks) < _DROP_Z
    ):
        return None
    # The blocks place it roughly. Now find the very requests at which it began and ended.
    gain = np.concatenate(([0], np.cumsum((inside + outside)[first, last] / 2 - shares)))
    low, high = max(1, edges[max(first - 1, 0)]), edges[min(first + 1, last - 1)]
    began = int(low + gain[low : high + 1].argmin())
    if last == blocks:
        return slice(began, len(shares))
    low = max(edges[last - 1], began + 1, earliest_end + 1)
    return slice(began, int(low + gain[low : edges[last + 1] + 1].argmax()))


def _surprise(shares: NDArray[np.float64], start: int, end: int, variance: float) -> float:
    """A likelihood-ratio test as a z score: where misses are rare, a few together are no news."""
    top = shares.max()

    def likelihood(part: NDArray[np.float64]) -> float:
        mean = np.clip(part.mean() / top, 1e-9, 1 - 1e-9)
        return float(len(part) * (mean * np.log(mean) + (1 - mean) * np.log(1 - mean)))

    others = np.concatenate((shares[:start], shares[end:]))
    gain = likelihood(shares[start:end]) + likelihood(others) - likelihood(shares)
    dispersion = max(shares.var(), variance) / (shares.mean() * (top - shares.mean()))
    return float(np.sqrt(2 * max(gain, 0) / dispersion))


def _top_reason(own: pl.DataFrame, during: slice, floor: int) -> Why | None:
    """Why most of one template's misses happened. A reason that has a fix is preferred."""
    misses = own.with_row_index()[during].filter(~_HIT)
    reasons = misses["miss_reason"].drop_nulls().value_counts().filter(pl.col("count") >= floor)
    if reasons.is_empty():
        return None
    weight = (
        pl.when(pl.col("miss_reason").is_in(UNAVOIDABLE)).then(_UNAVOIDABLE_WEIGHT).otherwise(1)
    )
    reason, count = reasons.sort(-weight * pl.col("count"), "miss_reason").row(0)
    if reason != "prefix_changed":
        return Why(reason=reason, share=count / misses.height)
    changed = misses.filter(miss_reason=reason)
    part = value(changed, pl.col("changed_part").drop_nulls().mode().sort().first())
    there = changed.filter(pl.col("changed_part").eq_missing(part))
    offset = value(there, pl.median("changed_offset"))
    return Why(
        reason=reason,
        share=count / misses.height,
        changed_part=part,
        changed_offset=None if offset is None else round(offset),
        pattern=_pattern(own, changed),
    )


def _pattern(own: pl.DataFrame, changed: pl.DataFrame) -> Pattern:
    """Whether the `changed` misses of a template follow one edit, or a prefix that never rests."""
    first, last = changed["index"].gather([0, -1])
    among = last - first + 1
    unbroken = changed.height >= max(_STRAY_MISSES, _UNBROKEN * among)
    still_missing = unbroken and own.height - last <= _FEWEST_HITS
    sessions = changed["session"].drop_nulls()
    # One edit can't make the same conversations miss again and again.
    if still_missing or len(sessions) > 2 * sessions.n_unique() + _STRAY_MISSES:
        return "every_call" if unbroken else "recurring"
    earlier = _fingerprints(own[:first].tail(_PROMPTS_COMPARED))
    later = [marks for marks in _fingerprints(changed.head(_PROMPTS_COMPARED)) if marks]
    if any(earlier) and len(later) >= _FEWEST_COMPARED:
        one_edit = is_one_edit(earlier, later)
    else:
        # An edit costs a miss on each replica, and one in each conversation that was open.
        were_open = sessions.unique().is_in(own[:first]["session"].implode()).sum()
        most = _MISSES_OF_AN_EDIT * changed["replica"].n_unique() + _STRAY_MISSES + int(were_open)
        one_edit = changed.height <= most and among <= max(4 * most, _SOON_OVER * own.height)
    return "one_edit" if one_edit else "every_call" if unbroken else "recurring"


def _fingerprints(frame: pl.DataFrame) -> list[list[tuple[int, str]]]:
    """Each request's `prefix`; empty where it wasn't read."""
    decode = msgspec.json.Decoder(list[tuple[int, str]]).decode
    return [decode(text) if text else [] for text in frame["prefix"]]


def unread_writes(known: pl.DataFrame, prices: Prices, floor: int) -> UnreadWrites | None:
    """Paid writes that no later request read. The very last are left out, as theirs may come."""
    rows = known.tail(MOST_WRITES_TRACED).with_columns(pl.col("cache_write_tokens").fill_null(0))
    dearer = [model for model, price in prices.items() if price.write_premium > 0]
    billed = pl.col("model").is_in(pl.Series(dearer, dtype=pl.String).implode())
    billed |= pl.col("dialect") == "anthropic"  # It charges for writes, known price or not.
    is_paid_write = billed & (pl.col("cache_write_tokens") > 0)
    if not rows.select(is_paid_write.any()).item():
        return None
    rows = rows.with_columns(was_read=_was_read(rows))
    pending = pl.min_horizontal(_LONGEST_PENDING_S, (SECONDS.max() - SECONDS.min()) / 10)
    writes = rows.filter(is_paid_write, SECONDS.max() - pending >= SECONDS)
    if writes.height < floor:
        return None
    unread = writes.filter(~pl.col("was_read"))
    groups = unread.group_by("model", "template").agg(pl.len(), pl.sum("cache_write_tokens"))
    groups = groups.sort("cache_write_tokens", "template", descending=True)
    premiums = [
        tokens * prices[model].write_premium / 1e6
        for model, _, _, tokens in groups.iter_rows()
        if model in prices
    ]
    return UnreadWrites(
        requests=rows.height,
        writes=writes.height,
        unread=unread.height,
        unread_tokens=int(unread["cache_write_tokens"].sum()) if unread.height >= floor else 0,
        wasted_money=sum(premiums) if premiums and unread.height >= floor else None,
        template=groups["template"][0] if groups.height and groups["len"][0] >= floor else None,
    )


def _was_read(rows: pl.DataFrame) -> pl.Series:
    """It goes from the last request back. A write is known by the fingerprint at its middle."""
    read_later: set[object] = set()
    answers = []
    counts = rows.select("model", "template", "input_tokens", "cached_tokens", "cache_write_tokens")
    requests = list(zip(counts.iter_rows(), _fingerprints(rows), strict=True))
    for (model, template, sent, cached, written), marks in reversed(requests):
        if not marks:  # An import has no fingerprints, so any hit of the template counts.
            key: object = (model, template)
            reads = [key] if cached else []
        else:
            per_token = marks[-1][0] / sent
            middle = (cached + written / 2) * per_token
            key = next((mark for offset, mark in marks if offset >= middle), marks[-1][1])
            reach = (cached + _SLACK * sent) * per_token if cached else 0
            reads = [mark for offset, mark in marks if offset <= reach]
        answers.append(key in read_later)
        if written:
            read_later.discard(key)  # An earlier write of it had been lost by now.
        read_later.update(reads)
    return pl.Series(answers[::-1], dtype=pl.Boolean)


def estimated_cached_tokens(frame: pl.DataFrame) -> pl.Series:
    """For an engine that gives no count for a request, as vLLM on its stock flags.

    A replica can have cached only what it was sent before, which the fingerprints show. They are
    too large to read for every request, so the latest stand for the others of their template and
    miss reason. Whether the replica kept what it was sent shows only in its own hit counters.

    The frame must hold all of the replicas' requests. The result is null where there is a count.
    """
    if not frame.select((LACKS_COUNT & pl.col("prefix").is_not_null()).any()).item():
        return pl.Series("estimated_cached_tokens", dtype=pl.Int64).clear(frame.height)
    seen, reason, tokens = pl.col("seen"), pl.col("miss_reason"), pl.col("input_tokens")
    # A gateway that names the engine also gives a reason for every miss that it is sure of.
    was_judged = pl.col("engine").is_not_null() & pl.col("template").is_not_null()
    # The gateway knows of restarts, so a miss that it names outweighs the fingerprints.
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
