"""How one model's slow requests differ from its others.

Each section sets them side by side in one way: by replica and by kind of request, against the
length of their answers, stage by stage, and as a histogram that may show two groups.
"""

import json
import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailgate.diagnosis.results import HealthyLine
from tailgate.frame import OK, SECONDS, UNCACHED
from tailgate.report.measures import (
    ENGINE_TTFT,
    FAILED,
    HIT_RATE,
    MIX,
    Amount,
    Count,
    quantile,
    thinned,
    value,
)

_MOST_REPLICAS = 500
_PRIOR_REQUESTS = 10  # that count as not slow, so that one slow request of one heads no list
_MOST_VALUES = 8  # of each kind in the mix
MOST_SLOWEST = 10

# The scatter of total time against output tokens.
_MOST_POINTS = 700  # of the slow requests, and as many of the others
_ALWAYS_SHOWN = 50  # the slowest
_CELLS_PER_DECADE = (12, 8, 6, 4, 3, 2)
_IN_VIEW = 0.9  # of the requests lie in cells that are full enough to be shown

# The stages.
_FEWEST_COMPARED = 5
_FEWEST_BLOCKS, _LONGEST_BLOCK_S = 10, 60
_NEGLIGIBLE = 1e-4  # of the total time
_QUEUE = pl.min_horizontal(pl.col("queue_ms").fill_null(0), "upstream_ttft_ms")
_DECODE = pl.coalesce("decode_ms", pl.col("total_ms") - pl.col("ttft_ms")).fill_null(0)
_BLOCKED = pl.min_horizontal(pl.col("client_blocked_ms").fill_null(0), _DECODE)
_IN_GATEWAY = {
    "gateway": pl.sum_horizontal("upload_ms", "gateway_ms", "connect_ms"),
    "admission": pl.col("wait_ms"),
    "retries": pl.col("retry_ms"),
}
_STAGES = {
    **_IN_GATEWAY,
    "queue": _QUEUE,
    "first_token": pl.coalesce(
        "upstream_ttft_ms", pl.col("ttft_ms") - pl.sum_horizontal(_IN_GATEWAY.values())
    )
    - _QUEUE,
    "decode": _DECODE - _BLOCKED,
    "client": _BLOCKED,
    "finish": pl.when(pl.col("decode_ms").is_not_null()).then("finish_ms"),
}
_WORK = {
    "output_tokens": pl.col("output_tokens"),
    "uncached_tokens": UNCACHED,
    "tpot_ms": pl.col("tpot_ms"),
    "inflight": pl.col("inflight"),
}
_NAMES = ("total_ms", *_STAGES, "unsplit", *_WORK)

# The histogram.
_MOST_TESTED = 30_000
_STEP = 0.025  # of log time
_WINDOWS = (5, 9, 17, 25, 37, 55)  # in steps
_DEEPEST_VALLEY = 0.65  # of the lower peak
_VALLEY_Z, _NARROW_VALLEY_Z = 3.5, 4.8  # Narrow windows give chance many more tries.
_ANSCOMBE = 3 / 8  # added to a Poisson count, it gives the count's root a steady variance
_LEAST_SHARE, _GROUP_REQUESTS = 0.03, 8  # of a group
_LEAST_FACTOR = 1.5  # between the groups' medians
_SLOWER_SHARES = (0.04, 0.06, 0.08, 0.1, 0.13, 0.16, 0.2, 0.25, 0.33, 0.5)  # that are tried
_BINS_PER_DECADE = (100, 50, 30, 20, 15, 10, 8, 5, 3, 2)
_FEWEST_BINS, _MOST_BINS = 8, 48

# A switch is the property of a request that tells which of two groups it is in.
_SWITCH_REQUESTS = 5
_SWITCH_Z = 5  # It is high because many switches and values are tried.
_LOOSE_MATCH, _CLEAN_MATCH = 0.5, 0.75
_AS_GOOD = 0.03  # Matches that differ by less count as equal, and the switch listed first wins.
_ENRICHED = 3  # times the usual share of a value's requests are in the slower group
_MOST_LABELS = 20
_SWITCHES = {
    "thinking": pl.coalesce("thinking", pl.when(pl.col("reasoning_tokens") > 0).then(pl.lit("on"))),
    "retried": (pl.col("attempts") > 1) | (pl.col("client_retry").fill_null(0) > 0),
    "cache": pl.when(pl.col("cache") != "unknown").then("cache"),
    "stalled": pl.col("stalls") > 0,
    **{
        name: pl.col(name)
        for name in (
            *("replica", "app", "template", "has_tools", "structured_output", "stream"),
            *("operation", "request_class", "pool", "gateway", "run", "max_tokens"),
        )
    },
    "images": pl.col("images") > 0,
    "finish_reason": pl.col("finish_reason"),
}


@dataclass(frozen=True, kw_only=True)
class ReplicaRow:
    pool: str | None
    replica: str
    requests: int
    slow_share: float
    failed_share: float
    ttft_p50_ms: float | None  # of the final attempt, so without the gateway's queue
    ttft_p95_ms: float | None
    tpot_p50_ms: float | None
    stream_tokens_per_s: float | None  # what one stream gets
    output_tokens_per_s: Amount  # all streams together, while it had traffic
    hit_rate: float | None
    kv_usage: float | None


@dataclass(frozen=True, kw_only=True)
class MixRow:
    value: str | None
    requests: int
    share: float
    slow_share: float
    total_p50_ms: float | None
    total_p95_ms: float | None
    output_tokens_p50: float | None


def replicas(
    table: pl.DataFrame, floor: int, counts: pl.DataFrame | None = None
) -> list[ReplicaRow]:
    """Those with the largest share of slow requests first. Give a sample its tally as `counts`."""
    busy_s = (SECONDS + pl.col("total_ms").fill_null(0) / 1000).max() - SECONDS.min()
    requests, tokens, tpot = pl.col("requests"), pl.col("output_tokens"), pl.col("tpot_p50_ms")
    rows = (
        table.lazy()
        .group_by("pool", "replica")
        .agg(
            requests=pl.len(),
            slow_share=pl.mean("slow"),
            failed_share=FAILED.mean(),
            ttft_p50_ms=quantile(ENGINE_TTFT, 0.5, floor),
            ttft_p95_ms=quantile(ENGINE_TTFT, 0.95, floor),
            tpot_p50_ms=quantile(pl.col("tpot_ms"), 0.5, floor),
            output_tokens_per_s=pl.when(tokens.count() >= floor, busy_s > 0).then(
                tokens.sum() / busy_s
            ),
            hit_rate=HIT_RATE,
            kv_usage=quantile(pl.col("kv_usage"), 0.5, floor),
        )
        .pipe(_counted_exactly, counts, "replica", pool="pool", replica="name")
        .filter(requests >= floor, pl.col("replica").is_not_null())
        .with_columns(stream_tokens_per_s=pl.when(tpot > 0).then(1000 / tpot))
        .sort(-pl.col("slow_share") * requests / (requests + _PRIOR_REQUESTS), "replica")
        .head(_MOST_REPLICAS)
        .collect()
    )
    return [ReplicaRow(**row) for row in rows.iter_rows(named=True)]


def mix(
    table: pl.DataFrame, floor: int, counts: pl.DataFrame | None = None
) -> dict[str, list[MixRow]]:
    """The most common apps, templates and thinking levels, where the records name any."""
    found = {}
    for name in MIX:
        total = pl.when(OK).then("total_ms")
        rows = (
            table.lazy()
            .group_by(value=name)
            .agg(
                requests=pl.len(),
                slow_share=pl.mean("slow"),
                total_p50_ms=quantile(total, 0.5, floor),
                total_p95_ms=quantile(total, 0.95, floor),
                output_tokens_p50=quantile(pl.col("output_tokens"), 0.5, floor),
            )
            .pipe(_counted_exactly, counts, name, value="name")
            .with_columns(share=pl.col("requests") / pl.sum("requests"))
            .filter(pl.col("requests") >= floor)
            .sort("requests", "value", descending=[True, False])
            .head(_MOST_VALUES)
            .collect()
        )
        if rows["value"].count():
            found[name] = [MixRow(**row) for row in rows.iter_rows(named=True)]
    return found


def _counted_exactly(
    rows: pl.LazyFrame, /, counts: pl.DataFrame | None, of: str, **keys: str
) -> pl.LazyFrame:
    """A sample's rows with the tally's counts, or chance would make a small group stand out."""
    if counts is None:
        return rows
    requests = pl.sum("requests")
    exact = (
        counts.lazy()
        .filter(of=of)
        .group_by(pl.col(column).alias(key) for key, column in keys.items())
        .agg(
            requests, slow_share=pl.sum("slow") / requests, failed_share=pl.sum("failed") / requests
        )
    )
    return exact.join(rows, list(keys), "left", nulls_equal=True).select(
        rows.collect_schema().names()
    )


@dataclass(frozen=True)
class Point:
    record_id: str
    request_id: str | None
    started_at: datetime
    replica: str | None
    app: str | None
    outcome: str
    output_tokens: int | None
    ttft_ms: float | None
    total_ms: float
    expected_ms: float | None
    slow: bool
    above_line: bool
    cause: str | None


@dataclass(frozen=True)
class Cell:
    output_tokens: tuple[float, float]
    total_ms: tuple[float, float]
    requests: Count
    above_line: Count


@dataclass(frozen=True, kw_only=True)
class Scatter:
    requests: Count
    above_line: Count
    fixed_ms: float | None  # the healthy line, for the median prompt
    output_token_ms: float | None
    points: list[Point] = field(metadata={"json": False})
    cells: list[Cell]


def scatter(table: pl.DataFrame, line: HealthyLine | None, floor: int) -> Scatter | None:
    """Total time against output tokens: as points, or as cells that hide single requests."""
    known = table.select(*Point.__annotations__, uncached=UNCACHED).filter(
        pl.col("output_tokens") > 0, pl.col("total_ms") > 0
    )
    if known.height < max(floor, 2):
        return None
    prompt = value(known, pl.col("uncached").median()) or 0
    return Scatter(
        requests=known.height,
        above_line=value(known, pl.col("above_line").sum()),
        fixed_ms=line.fixed_ms + line.input_token_ms * prompt if line else None,
        output_token_ms=line.output_token_ms if line else None,
        points=_sample(known) if floor == 1 else [],
        cells=[] if floor == 1 else _cells(known, floor),
    )


def slowest(table: pl.DataFrame) -> list[Point]:
    """Those that the system slowed come first: they are the ones to look into."""
    slow = table.select(*Point.__annotations__, "system_slow").filter(
        "slow", pl.col("total_ms").is_not_null()
    )
    order = ["system_slow", "total_ms"]
    return _points(slow.top_k(MOST_SLOWEST, by=order).sort(order, descending=True))


def _points(frame: pl.DataFrame) -> list[Point]:
    return [Point(*row) for row in frame.select(*Point.__annotations__).iter_rows()]


def _sample(known: pl.DataFrame) -> list[Point]:
    marked = pl.col("slow") | pl.col("above_line")
    parts = (
        thinned(known.filter(~marked), _MOST_POINTS),
        thinned(known.filter(marked), _MOST_POINTS),
        known.top_k(_ALWAYS_SHOWN, by="total_ms"),
    )
    return _points(pl.concat(parts).unique("record_id", maintain_order=True))


def _cells(known: pl.DataFrame, floor: int) -> list[Cell]:
    """On the finest fixed grid that shows most requests, and half of those above the line."""
    for steps in _CELLS_PER_DECADE:
        corner = (pl.col("output_tokens", "total_ms").log10() * steps).floor()
        cells = known.select(corner, "above_line").group_by("output_tokens", "total_ms")
        shown = cells.agg(pl.len(), pl.col("above_line").sum()).filter(pl.col("len") >= floor)
        above = known["above_line"].sum()
        shows_those_above = above < 3 * floor or 2 * shown["above_line"].sum() >= above
        if shown["len"].sum() >= _IN_VIEW * known.height and shows_those_above:
            break

    def edges(index: float) -> tuple[float, float]:
        return 10 ** (index / steps), 10 ** ((index + 1) / steps)

    rows = shown.sort("output_tokens", "total_ms").iter_rows()
    return [Cell(edges(x), edges(y), count, above) for x, y, count, above in rows]


@dataclass(frozen=True)
class Pair:
    """Means, so that the stages add up to the total."""

    name: str
    normal: float
    slow: float


@dataclass(frozen=True, kw_only=True)
class StageComparison:
    of: str  # `slow`, or `system_slow` and `other_slow`
    slow_requests: Count
    normal_requests: Count
    total_ms: Pair
    stages_ms: list[Pair]  # `unsplit` is upstream time that no first token divides
    work: list[Pair]
    grew_most: str | None


def compare_stages(table: pl.DataFrame, floor: int) -> list[StageComparison]:
    """A fault's requests are compared apart from long answers, whose decode would hide it."""
    if table["system_slow"].sum() < max(floor, _FEWEST_COMPARED):
        groups = {"slow": pl.col("slow")}
    else:
        system = pl.col("system_slow")
        groups = {"system_slow": system, "other_slow": pl.col("slow") & ~system}
    span = value(table, SECONDS.max() - SECONDS.min())
    block = SECONDS // min(_LONGEST_BLOCK_S, max(span / _FEWEST_BLOCKS, 0.001))
    stages = {name: length.fill_null(0).clip(0) for name, length in _STAGES.items()}
    rows = (
        table.lazy()
        .select("total_ms", "slow", "system_slow", ok=OK, block=block, **stages, **_WORK)
        .filter(pl.col("total_ms").is_not_null())
        .with_columns(unsplit=(pl.col("total_ms") - pl.sum_horizontal(*stages)).clip(0))
    )
    normal, slow = pl.collect_all(
        [
            rows.filter("ok", ~pl.col("slow")).group_by("block").agg(pl.mean(*_NAMES), pl.len()),
            rows.filter("slow").sort("block"),
        ]
    )
    found = (_compare(of, slow.filter(chosen), normal, floor) for of, chosen in groups.items())
    return [comparison for comparison in found if comparison]


def _compare(
    of: str, slow: pl.DataFrame, normal: pl.DataFrame, floor: int
) -> StageComparison | None:
    """`normal` has the means of each block of time."""
    if slow.height < max(floor, _FEWEST_COMPARED) or normal.is_empty():
        return None
    # Each slow request stands beside the normal ones of its own block, or else of the nearest.
    peers = slow.select("block").join_asof(
        normal.sort("block"), on="block", strategy="nearest", coalesce=False
    )
    compared = value(peers.unique("block_right"), pl.col("len").sum())
    if compared < max(floor, _FEWEST_COMPARED):
        return None
    usual, theirs = (side.select(pl.mean(*_NAMES)).row(0, named=True) for side in (peers, slow))
    pairs = {
        name: Pair(name, usual[name], theirs[name])
        for name in _NAMES
        if slow[name].count() >= floor and peers[name].count() >= floor
    }
    lengths = [pairs[name] for name in (*_STAGES, "unsplit")]
    lengths = [p for p in lengths if p.slow + p.normal > _NEGLIGIBLE * pairs["total_ms"].normal]
    grown = [pair for pair in lengths if pair.slow > pair.normal]
    return StageComparison(
        of=of,
        slow_requests=slow.height,
        normal_requests=compared,
        total_ms=pairs["total_ms"],
        stages_ms=lengths,
        work=[pairs[name] for name in _WORK if name in pairs],
        grew_most=max(grown, key=lambda pair: pair.slow - pair.normal).name if grown else None,
    )


@dataclass(frozen=True)
class Bin:
    from_ms: float
    to_ms: float
    requests: Count


@dataclass(frozen=True)
class Group:
    requests: Count
    share: float
    p50_ms: float


@dataclass(frozen=True, kw_only=True)
class Switch:
    name: str  # a record's field, `retried`, `stalled` or `label:NAME`
    values: list[str | None]  # those of the slower group; for token counts, the lower limit
    share_of_slower: float
    share_of_faster: float
    match: float  # the correlation of having the value with being in the slower group


@dataclass(frozen=True, kw_only=True)
class Histogram:
    shape: Literal["smooth", "two_groups"]
    split_ms: float | None
    groups: list[Group]  # the faster first
    switch: Switch | None
    bins: list[Bin]


def histogram(table: pl.DataFrame, column: str, floor: int) -> Histogram | None:
    """Of log time: one smooth tail, or two groups and the switch that sorts requests into them."""
    known = table.filter(OK, pl.col(column) > 0)
    if known.height < 2 * max(floor, _GROUP_REQUESTS):
        return None
    sample = thinned(known, _MOST_TESTED)
    logs = np.log(_unrounded(sample[column].to_numpy()))
    least = max(floor, _GROUP_REQUESTS, _LEAST_SHARE * len(logs))
    switches = _switch_columns(sample)
    split, switch = _valley(logs, least), None
    if split is None:
        split, switch = _shoulder(logs, least, switches, floor)
    else:
        switch = _best_switch(switches, logs >= split, _LOOSE_MATCH, floor, lengths=sample)
    if switch and split is not None:
        switch = _behind_misses(switch, sample["input_tokens"], logs >= split)
    times = known[column].to_numpy()
    split_ms = None if split is None else float(f"{math.exp(split):.3g}")
    groups = [times] if split_ms is None else [times[times < split_ms], times[times >= split_ms]]
    if min(map(len, groups)) < floor:
        split_ms, switch, groups = None, None, [times]
    return Histogram(
        shape="smooth" if split_ms is None else "two_groups",
        split_ms=split_ms,
        groups=[Group(len(g), len(g) / len(times), float(np.median(g))) for g in groups],
        switch=switch,
        bins=_bins(times, floor),
    )


def _unrounded(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """A log kept in whole seconds would otherwise have a valley between one and two."""
    for unit in (1000, 100, 10, 1):
        if not (times % unit).any():
            return times + unit * np.random.default_rng(0).uniform(-0.5, 0.5, len(times))
    return times


def _valley(logs: NDArray[np.float64], least: float) -> float | None:
    """The clearest dip between two peaks that chance would not leave, at any of several widths."""
    low, middle_half = logs.min(), np.ptp(np.quantile(logs, [0.25, 0.75]))
    counts = np.bincount(((logs - low) / _STEP).astype(int))
    above = len(logs) - np.cumsum(counts)
    best: tuple[tuple[bool, float], float] | None = None
    for width in _WINDOWS:
        near = np.convolve(counts, np.ones(width))[width // 2 :][: len(counts)]
        peak = np.minimum(np.maximum.accumulate(near), np.maximum.accumulate(near[::-1])[::-1])
        z = math.sqrt(2) * (np.sqrt(peak + _ANSCOMBE) - np.sqrt(near + _ANSCOMBE))
        least_z = _VALLEY_Z if width * _STEP >= middle_half / 2 else _NARROW_VALLEY_Z
        dips = (near <= _DEEPEST_VALLEY * peak) & (z >= least_z)
        dips &= (above >= least) & (above <= len(logs) - least)
        # A group at the slow end matters more than one at the fast end.
        for in_tail in (True, False):
            depth = np.where(dips & ((above <= len(logs) / 2) == in_tail), z, 0)
            if not depth.any():
                continue
            floor_of_dip = np.flatnonzero(depth == depth.max())
            split = low + (floor_of_dip[len(floor_of_dip) // 2] + 1) * _STEP
            if _far_apart(logs, split) and (best is None or (in_tail, depth.max()) > best[0]):
                best = (in_tail, depth.max()), split
    return None if best is None else float(best[1])


def _shoulder(
    logs: NDArray[np.float64], least: float, switches: pl.DataFrame, floor: int
) -> tuple[float | None, Switch | None]:
    """Groups that overlap leave no valley, yet one switch may still sort them cleanly."""
    # Running into max_tokens marks the top of any tail, so it shows no group.
    switches = switches.drop("finish_reason", strict=False)
    found = []
    for share in _SLOWER_SHARES:
        split = float(np.quantile(logs, 1 - share))
        if least <= (logs >= split).sum() <= len(logs) - least:
            switch = _best_switch(switches, logs >= split, _CLEAN_MATCH, floor)
            if switch and _far_apart(logs, split):
                found.append((split, switch))
    return max(found, key=lambda pair: pair[1].match) if found else (None, None)


def _far_apart(logs: NDArray[np.float64], split: float) -> bool:
    distance = np.median(logs[logs >= split]) - np.median(logs[logs < split])
    return bool(distance >= math.log(_LEAST_FACTOR))


def _bins(times: NDArray[np.float64], floor: int) -> list[Bin]:
    """On a fixed grid, so that no edge is a request's own time."""
    decades = np.log10(times)
    low, high = np.quantile(decades, [0.001, 0.999])
    wanted = min(_MOST_BINS, max(_FEWEST_BINS, 2 * math.sqrt(len(times) / floor)))
    steps = next((s for s in _BINS_PER_DECADE if (high - low) * s <= wanted), _BINS_PER_DECADE[-1])
    places, counts = np.unique(np.floor(decades * steps), return_counts=True)
    return [
        Bin(10 ** (place / steps), 10 ** ((place + 1) / steps), count)
        for place, count in zip(places.tolist(), counts.tolist(), strict=True)
        if count >= floor
    ]


def _switch_columns(table: pl.DataFrame) -> pl.DataFrame:
    """The switches that vary among these requests, as categories."""
    texts = table["replica_labels"].drop_nulls().unique()
    labels = {text: json.loads(text) or {} for text in texts}
    by_label = {
        f"label:{name}": pl.col("replica_labels").replace_strict(
            {text: known.get(name) for text, known in labels.items()},
            default=None,
            return_dtype=pl.String,
        )
        for name in sorted({name for known in labels.values() for name in known})[:_MOST_LABELS]
    }
    columns = table.select(**_SWITCHES, **by_label).cast(pl.String)
    return pl.DataFrame([c.cast(pl.Categorical) for c in columns if c.n_unique() > 1])


def _best_switch(
    switches: pl.DataFrame,
    slower: NDArray[np.bool_],
    least_match: float,
    floor: int,
    lengths: pl.DataFrame | None = None,
) -> Switch | None:
    """If no switch matches, the token counts in `lengths` are tried."""
    found = [_by_value(column, slower, least_match, floor) for column in switches]
    matching = [s for s in found if s and _matches(s, least_match, len(slower))]
    if not matching and lengths is not None:
        found = [_by_length(lengths[name], slower) for name in ("output_tokens", "input_tokens")]
        matching = [s for s in found if s and _matches(s, least_match, len(slower))]
    best = max((switch.match for switch in matching), default=0)
    close = [switch for switch in matching if switch.match >= best - _AS_GOOD]
    return min(close, key=lambda switch: len(switch.values), default=None)


def _behind_misses(switch: Switch, input_tokens: pl.Series, slower: NDArray[np.bool_]) -> Switch:
    """A long new prompt always counts as a miss, and then its length is the switch."""
    length = _by_length(input_tokens, slower) if switch.name == "cache" else None
    return length if length and length.match >= switch.match - 3 * _AS_GOOD else switch


def _matches(switch: Switch, least_match: float, requests: int) -> bool:
    return switch.match >= max(least_match, (_SWITCH_Z + len(switch.values) / 2) / requests**0.5)


def _by_value(
    column: pl.Series, slower: NDArray[np.bool_], least_match: float, floor: int
) -> Switch | None:
    codes = np.nan_to_num(column.to_physical().to_numpy() + 1).astype(np.int64)
    requests, slow = np.bincount(codes), np.bincount(codes, slower)
    halfway = (slower.mean() + 1) / 2
    chosen = (requests >= max(floor, _SWITCH_REQUESTS)) & (
        slow >= requests * min(halfway, _ENRICHED * slower.mean())
    )
    has = chosen[codes]
    if not has.any() or has.all() or _switch(column.name, [], has, slower).match < least_match:
        return None
    values = column.filter(pl.Series(has)).unique().cast(pl.String).sort().to_list()
    return _switch(column.name, values, has, slower)


def _by_length(tokens: pl.Series, slower: NDArray[np.bool_]) -> Switch | None:
    counts = tokens.fill_null(0).to_numpy()
    limit = int(float(f"{np.quantile(counts, 1 - slower.mean()):.2g}"))
    has = counts >= limit
    return _switch(tokens.name, [str(limit)], has, slower) if has.any() and not has.all() else None


def _switch(
    name: str, values: list[str | None], has: NDArray[np.bool_], slower: NDArray[np.bool_]
) -> Switch:
    of_slower, of_faster = float(has[slower].mean()), float(has[~slower].mean())
    return Switch(
        name=name,
        values=values,
        share_of_slower=of_slower,
        share_of_faster=of_faster,
        match=(of_slower - of_faster) * math.sqrt(slower.var() / has.var()),
    )
