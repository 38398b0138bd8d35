"""What every run reports, from its results."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tailgate.load.hits import Hits
from tailgate.load.percentiles import (
    FEWEST_FOR_P99,
    Curve,
    Timing,
    curve_of,
    mixed,
    percentiles_of,
)
from tailgate.load.result import Result
from tailgate.wire.values import Json

_TIMES = ("ttft_ms", "total_ms")
_TIMEOUT_FACTOR = 2
_FEWEST_FOR_A_P99 = 100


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
            if len(cold) >= _FEWEST_FOR_A_P99
            else None
            for name in _TIMES
        },
        "send_error_ms": _spread(result.late_ms for result in results),
        "gateway_gap_ms": _spread(result.gateway_gap_ms for result in results),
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
        **{name: percentiles_of(_curve(results, name)) for name in _TIMES},
        "tpot_ms": _spread(result.tpot_ms for result in results if not result.error),
    }


def throughput(results: Sequence[Result]) -> Json:
    """Of whole answers, from when the first request was due until the last one ended."""
    ok, seconds = [result for result in results if not result.error], span_s(results)
    outputs = [result.output_tokens for result in ok if result.output_tokens is not None]
    return {
        "requests_per_s": round(len(ok) / seconds, 3),
        "output_tokens_per_s": round(sum(outputs) / seconds, 1) if outputs else None,
    }


def span_s(results: Sequence[Result]) -> float:
    """Above zero."""
    ends = ((result.due_at or 0) + (result.total_ms or 0) / 1000 for result in results)
    return max(1e-6, max(ends, default=0) - min((r.due_at or 0 for r in results), default=0))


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
    return curve_of(timings + [Timing(slowest_ms, unfinished=True)] * len(failures))


def _blend(warm: Sequence[Result], cold: Sequence[Result], hit_rate: float | None) -> Json | None:
    """The percentiles of a mixture, which are not a mixture of the percentiles."""
    if hit_rate is None:
        return None
    blend: Json = {}
    for name in _TIMES:
        of_hits, of_misses = _curve(warm, name), _curve(cold, name)
        known = (of_hits or hit_rate == 0) and (of_misses or hit_rate == 1)
        blend[name] = percentiles_of(mixed(of_hits, of_misses, hit_rate)) if known else None
    return {"hit_rate": hit_rate, **blend} if any(blend.values()) else None


def _spread(values: Iterable[float | None]) -> Json | None:
    return percentiles_of(curve_of(Timing(value) for value in values if value is not None))


def _failed(result: Result) -> bool:
    return result.error not in (None, "cancelled")


def _error_name(result: Result) -> str:
    return f"status_{result.status}" if result.error == "status" else str(result.error)


def _ratio(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None
