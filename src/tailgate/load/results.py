"""What the client saw of each request, and what a run's results add up to.

Failed and unfinished requests can't flatter a percentile: a failure counts as slower than all
others, and a request that was cut off as lasting at least as long as it did.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from tailgate.record import Outcome, cache_result, format_time
from tailgate.wire.json_values import Json, identifier

FEWEST_FOR_P99 = 100  # below this, it is just the slowest request
_PERCENTS = (50, 95, 99)
_ROUNDING = 1e-9
_SHORTEST_SPAN_S = 1e-6
_TIMEOUT_FACTOR = 2  # a suggested timeout is so many times the misses' P99
_TIMES = ("ttft_ms", "total_ms")
_COUNTS = (
    *("status", "finish_reason", "input_tokens", "cached_tokens", "cache_write_tokens"),
    *("output_tokens", "reasoning_tokens"),
)
_OUTCOMES: dict[str | None, Outcome] = {
    None: "ok",
    "not_sent": "rejected",
    "truncated": "truncated",
    "cancelled": "cancelled",
}

ErrorKind = Literal[
    "not_sent",  # too many requests were open already
    "connect",
    "status",  # anything but 200
    "not_a_stream",
    "stream_error",  # an error event inside a 200
    "truncated",  # the answer broke off, or ended with neither a finish reason nor [DONE]
    "timeout",
    "cancelled",  # the run ended first
]
# The share of requests that took no longer than each time, in order. It ends below 1 if the slowest
# are unfinished.
Curve = list[tuple[float, float]]


@dataclass(slots=True)
class Result:
    """Times run from when the request was due, so a late sender can't flatter the server.

    Unknown is None, never 0. After a timeout or a cancel, `total_ms` is a lower bound.
    """

    index: int  # the arrival's place in the run
    at_s: float
    error: ErrorKind | None = "cancelled"  # until the request comes to an end of its own
    late_ms: float | None = None  # from due until sending began
    ttft_ms: float | None = None
    total_ms: float | None = None
    status: int | None = None
    replica: str | None = None
    request_id: str | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    finish_reason: str | None = None
    tpot_ms: float | None = None
    due_at: float | None = None  # Unix time
    repeats: bool = False  # as the arrival said
    gateway_gap_ms: float | None = None  # time to the first byte that a gateway didn't see


@dataclass(frozen=True)
class Hits:
    """The results that count as cache hits, and how that was told."""

    told_by: Literal["cached_tokens", "design", "timing"]
    indexes: frozenset[int]

    def __contains__(self, result: Result) -> bool:
        return result.index in self.indexes


def tell_hits(results: Sequence[Result]) -> Hits:
    """By cached tokens if any answer had them. Some vLLM releases leave out a count of 0."""
    if all(result.cached_tokens is None for result in results):
        return Hits("design", frozenset(result.index for result in results if result.repeats))
    hits = {r.index for r in results if cache_result(r.input_tokens, r.cached_tokens) == "hit"}
    if hits:  # a request that failed before its usage counts where it was meant to
        hits |= {r.index for r in results if r.repeats and r.error and r.cached_tokens is None}
    return Hits("cached_tokens", frozenset(hits))


def summarise(
    results: Sequence[Result], hits: Hits, hit_rate: float | None, chain_steps: int
) -> Json:
    """Without a `hit_rate`, the blend and the chain take the run's own share of hits."""
    ok = [result for result in results if not result.error]
    warm, cold = [r for r in results if r in hits], [r for r in results if r not in hits]
    hit_share = _ratio(sum(result in hits for result in ok), len(ok))
    hit_rate = hit_share if hit_rate is None else hit_rate
    input_tokens = sum(result.input_tokens or 0 for result in ok)
    cached_tokens = sum(result.cached_tokens or 0 for result in ok)
    counted = hits.told_by == "cached_tokens"
    misses = latencies(cold)
    return {
        "requests": len(results),
        "ok": len(ok),
        "errors": dict(Counter(map(_error_name, filter(_failed, results))).most_common()),
        "cancelled": sum(result.error == "cancelled" for result in results),
        "duration_s": round(span_s(results), 3),
        **throughput(results),
        "hits_told_by": hits.told_by,
        "hit_rate": _ratio(cached_tokens, input_tokens) if counted else None,
        "hit_share": hit_share,
        "all": latencies(results),
        "hits": latencies(warm),
        "misses": misses,
        "blend": _blend(warm, cold, hit_rate),
        "chain": {
            "steps": chain_steps,
            "hit_rate": hit_rate,
            "cold_call_odds": None if hit_rate is None else round(1 - hit_rate**chain_steps, 4),
        },
        "suggested_timeout": {
            name: misses[name] and round(_TIMEOUT_FACTOR * misses[name]["p99"], 3)
            if len(cold) >= FEWEST_FOR_P99
            else None
            for name in _TIMES
        },
        "send_error_ms": percentiles(result.late_ms for result in results),
        "gateway_gap_ms": percentiles(result.gateway_gap_ms for result in results),
    }


def caveats(summary: Json) -> list[str]:
    warnings = []
    few = [
        f"{count} {name}"
        for name in ("hits", "misses")
        if 0 < (count := summary[name]["requests"]) < FEWEST_FOR_P99
    ]
    if few:
        warnings.append(
            f"Too few requests for a P99 ({' and '.join(few)}): under {FEWEST_FOR_P99} it is just "
            "the slowest, and it takes about 1,000 to be steady."
        )
    if failed := sum(summary["errors"].values()):
        warnings.append(
            f"{failed:,} of {summary['requests']:,} requests failed. They count as slower than "
            "all others, so a percentile that falls among them is a lower bound."
        )
    if summary["ok"] and summary["hits_told_by"] != "cached_tokens":
        how = {
            "design": "by design: a request that repeats half its prompt counts as one, even if "
            "the target had lost it",
            "timing": "by timing: a first token nearer to the warm time than to the cold one",
        }[summary["hits_told_by"]]
        warnings.append(
            f"The target reports no cached tokens, so hits were told {how}. "
            "vLLM reports them with --enable-prompt-tokens-details."
        )
    return warnings


def latencies(results: Sequence[Result]) -> Json:
    return {
        "requests": len(results),
        "failed": sum(map(_failed, results)),
        **{name: _percentiles_of(_curve(results, name)) for name in _TIMES},
        "tpot_ms": percentiles(result.tpot_ms for result in results if not result.error),
    }


def throughput(results: Sequence[Result]) -> Json:
    """Only whole answers count."""
    ok, seconds = [result for result in results if not result.error], span_s(results)
    outputs = [result.output_tokens for result in ok if result.output_tokens is not None]
    return {
        "requests_per_s": round(len(ok) / seconds, 3),
        "output_tokens_per_s": round(sum(outputs) / seconds, 1) if outputs else None,
    }


def span_s(results: Sequence[Result]) -> float:
    """From when the first request was due until the last one ended. It is never zero."""
    ends = ((result.due_at or 0) + (result.total_ms or 0) / 1000 for result in results)
    return max(
        _SHORTEST_SPAN_S, max(ends, default=0) - min((r.due_at or 0 for r in results), default=0)
    )


def _failed(result: Result) -> bool:
    return result.error not in (None, "cancelled")


def _error_name(result: Result) -> str:
    return f"status_{result.status}" if result.error == "status" else str(result.error)


def _ratio(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None


class Timing(NamedTuple):
    ms: float
    unfinished: bool = False  # it would have taken longer than this


def percentile(values: Sequence[float], percent: float) -> float | None:
    return _time_at(_kaplan_meier(map(Timing, values)), percent)


def percentiles(values: Iterable[float | None]) -> Json | None:
    """P50, P95 and P99 of the values that are known."""
    return _percentiles_of(_kaplan_meier(Timing(value) for value in values if value is not None))


def _curve(results: Sequence[Result], name: str) -> Curve:
    """A failure counts as the slowest of all, and a cancelled request as unfinished."""
    timings, failures = [], []
    for result in results:
        ms = getattr(result, name)
        so_far_ms = (result.total_ms or 0) if ms is None else ms
        if _failed(result):
            failures.append(so_far_ms)
        elif result.error and (ms is None or name == "total_ms"):
            timings.append(Timing(so_far_ms, unfinished=True))
        elif ms is not None:
            timings.append(Timing(ms))
    if all(timing.unfinished for timing in timings) and not failures:
        return []
    slowest_ms = max([*failures, *(timing.ms for timing in timings)])
    return _kaplan_meier(timings + [Timing(slowest_ms, unfinished=True)] * len(failures))


def _kaplan_meier(timings: Iterable[Timing]) -> Curve:
    """It is the nearest rank when every request finished."""
    ordered = sorted(timings)
    curve, slower = [], 1.0
    for position, (ms, unfinished) in enumerate(ordered):
        if not unfinished:
            slower *= 1 - 1 / (len(ordered) - position)
        curve.append((ms, 1 - slower))
    return curve


def _blend(warm: Sequence[Result], cold: Sequence[Result], hit_rate: float | None) -> Json | None:
    """The percentiles of a mixture, which are not a mixture of the percentiles."""
    if hit_rate is None:
        return None
    blend: Json = {}
    for name in _TIMES:
        of_hits, of_misses = _curve(warm, name), _curve(cold, name)
        known = (of_hits or hit_rate == 0) and (of_misses or hit_rate == 1)
        blend[name] = _percentiles_of(_mixed(of_hits, of_misses, hit_rate)) if known else None
    return {"hit_rate": hit_rate, **blend} if any(blend.values()) else None


def _mixed(first: Curve, second: Curve, share_of_first: float) -> Curve:
    steps = []
    for curve, weight in ((first, share_of_first), (second, 1 - share_of_first)):
        before = 0.0
        for ms, share in curve if weight else ():
            steps.append((ms, (share - before) * weight))
            before = share
    total = 0.0
    return [(ms, total := total + step) for ms, step in sorted(steps)]


def _percentiles_of(curve: Curve) -> Json | None:
    """`at_least` names those that fall among the failed, and so are only lower bounds."""
    if not curve:
        return None
    found = {f"p{percent}": _time_at(curve, percent) for percent in _PERCENTS}
    values = {name: round(curve[-1][0] if ms is None else ms, 3) for name, ms in found.items()}
    return {**values, "at_least": [name for name, ms in found.items() if ms is None]}


def _time_at(curve: Curve, percent: float) -> float | None:
    return next((ms for ms, share in curve if share >= percent / 100 - _ROUNDING), None)


def record_of(result: Result, hits: Hits, *, run: str, salt: str, model: str) -> Json:
    """The result under the Record's field names, so that `tailgate compare` can read it."""
    times = {name: getattr(result, name) for name in ("ttft_ms", "tpot_ms", "total_ms")}
    times |= {"send_error_ms": result.late_ms, "gateway_gap_ms": result.gateway_gap_ms}
    return {
        "record_id": f"load-{salt}-{result.index}",
        "request_id": identifier(result.request_id),
        "started_at": format_time(datetime.fromtimestamp(result.due_at or 0, UTC)),
        "source": "load",
        "run": run,
        "model": model,
        "replica": identifier(result.replica),
        "stream": True,
        "outcome": _outcome(result),
        "error_reason": result.error,
        **{name: getattr(result, name) for name in _COUNTS},
        "cache": cache_result(result.input_tokens, result.cached_tokens),
        **{name: None if ms is None else round(ms, 3) for name, ms in times.items()},
        "counted_as": "hit" if result in hits else "miss",
    }


def _outcome(result: Result) -> Outcome:
    if result.error == "timeout":
        return "first_token_timeout" if result.ttft_ms is None else "response_timeout"
    if result.status and 400 <= result.status < 500 and result.status != 429:
        return "client_error"
    return _OUTCOMES.get(result.error, "upstream_error")
