"""Two replays of the same traffic, in which each request can be compared with itself.

That takes out who drew the long answers and who met a burst, so a few dozen requests are enough.
The test counts only which side was the slower. How much slower a request is swings widely with the
queue, and a test of those amounts would take the swings of a real slowdown for noise.

No two runs have quite the same speed, and a backlog multiplies that: an engine that is 2% slower
makes each request later by 2% of the backlog's age. So most requests must also differ by more than
an engine within the smallest change could make them.
"""

from statistics import NormalDist

import numpy as np
import polars as pl

from tailgate.diagnosis.comparison.blocks import SLICES, Array, Blocks
from tailgate.diagnosis.comparison.results import Metric
from tailgate.diagnosis.comparison.sides import Sides, has_real_times
from tailgate.frame import OK

_FEWEST_PAIRS = 10
_MOST = 0.8  # of the requests must be found on both sides, and must agree
# A replay's prompts are written anew, so their tokens differ a little.
_TOKEN_SLACK, _TOKEN_SHARE = 8, 0.03
_ARRIVAL_SLACK_S = 0.05
_SHORTEST_MS = 1e-3

# `tailgate load` ends each ID in the request's number. Other senders have only their order.
_NUMBER = pl.coalesce("request_id", "record_id").str.extract(r"-(\d{1,9})$").cast(pl.Int64)
_ORDER = pl.int_range(pl.len())


def pair_requests(sides: Sides) -> pl.DataFrame | None:
    """A row for each request, with B's columns ending in `_b`. None if the traffic differs."""
    for key in (_NUMBER, _ORDER):
        a, b = (side.with_columns(key=key).unique("key", keep="none") for side in sides)
        pairs = a.join(b, "key", suffix="_b").sort("at_s", "key")
        if pairs.height >= max(_FEWEST_PAIRS, _MOST * sides.fewest) and _is_same_traffic(pairs):
            return pairs
    return None


def _is_same_traffic(pairs: pl.DataFrame) -> bool:
    """By the prompts' lengths, or by when the requests came where those don't tell."""
    a, b = pairs.select("input_tokens", "input_tokens_b").drop_nulls().to_numpy().T
    if len(a) >= _FEWEST_PAIRS:
        slack = _TOKEN_SLACK + _TOKEN_SHARE * a
        if np.mean(abs(a - b) <= slack) < _MOST:
            return False
        if np.mean(abs(a - np.roll(b, len(b) // 2)) <= slack) < _MOST:  # or any pairs would agree
            return True
    later_s = (pairs["at_s_b"] - pairs["at_s"]).to_numpy()
    in_step = np.mean(abs(later_s - np.median(later_s)) <= _ARRIVAL_SLACK_S) >= _MOST
    return bool(in_step) and has_real_times(pairs)


def same_request(pairs: pl.DataFrame, time: str, risk: float, min_change: float) -> Metric:
    """The median of B over A, among the requests that succeeded on both sides."""
    known = pairs.select(
        f"{time}_ms",
        f"{time}_ms_b",
        backlog_ms=0 if time == "tpot" else pl.min_horizontal(map(_backlog_ms, ("", "_b"))),
        ok=OK & (pl.col("outcome_b") == "ok"),
    )
    known = known.filter("ok").drop("ok").drop_nulls()
    metric = Metric(name=f"{time}_same_request_ms", a=None, b=None)
    if known.height < _FEWEST_PAIRS:
        return metric
    a, b, backlog_ms = np.maximum(known.to_numpy().T, _SHORTEST_MS)
    changes = b / a - 1
    metric.a, metric.b, metric.change = (float(np.median(each)) for each in (a, b, changes))
    metric.pairs, metric.slower = len(changes), int((changes > 0).sum())

    lead, margin, metric.blocks = _lead(np.sign(changes), risk)
    is_beyond = np.sign(lead) * (b - a) > min_change * (a + backlog_ms)
    by_chance = NormalDist().inv_cdf(1 - risk / 2) / (2 * np.sqrt(len(a)))
    differs = abs(lead) > margin and is_beyond.mean() > 0.5 + by_chance
    metric.result = ("worse" if lead > 0 else "better") if differs else "no_difference_shown"
    # The median lies among the changes whose ranks are within the margin of the middle.
    if margin < 1:
        levels = (1 - margin) / 2, (1 + margin) / 2
        metric.low, metric.high = map(float, np.quantile(changes, levels))
    return metric


def _backlog_ms(suffix: str) -> pl.Expr:
    """For how long before each arrival some request had been waiting for its first token."""
    at_ms = 1000 * pl.col(f"at_s{suffix}")
    served_ms = at_ms + pl.col(f"ttft_ms{suffix}").fill_null(0)
    finds_none = (at_ms >= served_ms.cum_max().shift()).fill_null(True)
    return at_ms - pl.when(finds_none).then(at_ms).forward_fill()


def _lead(signs: Array, risk: float) -> tuple[float, float, int]:
    """The share in which B was slower less that in which A was, its margin, and the blocks."""
    slices = np.arange(len(signs)) * SLICES // len(signs)
    # Each side gets half of a pair's sign, so that the difference of their means is the lead.
    halves = -signs / 2, signs / 2
    blocks = Blocks.fitting((slices, slices), halves, paired=True)
    sums = np.array([np.bincount(slices, half, SLICES) for half in halves])
    return blocks.difference(sums), blocks.margin(sums, 0.5, risk), blocks.number
