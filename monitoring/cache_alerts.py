"""The alerts on the cache hit rate, which is held against its own past.

No fixed rate is right for every prompt. A drop that slows requests is an incident. These alerts
also see one that only costs money. Each recorded series exists per template and, without that
label, per pool.
"""

from monitoring.promql import once, total
from monitoring.rule import POOL, REPLICA, Alert, Recording, lines, look_up

TEMPLATE = f"{POOL}, template"
BUSY = 30  # requests in 15 minutes
DROP = 0.7  # of the usual hit rate
WORTH_WATCHING = 0.2  # a usual hit rate
NIGHT_TRAFFIC = 0.5  # of the day's mean
HOLD = "15m"  # as long as the window, in which a few cold minutes linger

REQUESTS = "tailgate:cache_requests:increase15m"
INPUT = "tailgate:cache_input_tokens:increase15m"
CACHED = "tailgate:cache_cached_tokens:increase15m"
EXPECTED = "tailgate:cache_hit_ratio:15m_expected"
HIT_RATE = "tailgate:cache_hit_ratio:15m"
WHEN_BUSY = "tailgate:cache_hit_ratio:15m_when_busy"
USUAL = "tailgate:cache_hit_ratio:usual"
DROPPED = "tailgate:cache_hit_ratio:dropped"
MISSES = "tailgate:cache_misses_per_request:15m"
TOP_REASON = "tailgate:cache_misses_per_request:top_growth"

# The last hour is left out, so that a drop isn't measured against itself.
PAST_DAY = "[1d] offset 1h"
# The usual rate is the lowest of these, so that nights and weekends that are always colder pass.
BASELINES = {
    "past_day": f"quantile_over_time(0.75, {WHEN_BUSY}{PAST_DAY})",
    "yesterday": f"quantile_over_time(0.25, {HIT_RATE}[2h] offset 23h)",
    "last_week": f"quantile_over_time(0.25, {HIT_RATE}[2h] offset 167h)",
}

_REASON = look_up(TOP_REASON + "{}", TEMPLATE, 'label "reason"', "not reported")
_CONTEXT = {
    "usual": look_up(USUAL + "{}", TEMPLATE, "value | humanizePercentage", "unknown"),
    "reason": _REASON,
}
_FELL = "fell to {{ $value | humanizePercentage }}. Top miss reason: " + _REASON + "."


def _both_levels(counter: str, more: str = "") -> str:
    return "\nor ".join(total(by + more, f"increase({counter}[15m])") for by in (TEMPLATE, POOL))


def _tokens(per_request: str, of_engine: str) -> str:
    """Stock vLLM gives no cached count per request, so its pool takes the engines' counters."""
    counted = f"increase(tailgate_template_{per_request}_tokens_total[15m])"
    known = total(POOL, "increase(tailgate_template_input_tokens_total[15m])")
    engine = once(f"increase(tailgate_engine_prefix_cache_{of_engine}_total[15m])", REPLICA)
    return lines(
        total(TEMPLATE, counted),
        f"or ({total(POOL, counted)} and {known} > 0)",
        f"or {total(POOL, engine)}",
    )


def _bytes(kind: str) -> str:
    return total(TEMPLATE, f"increase(tailgate_template_{kind}_bytes_total[15m])")


def _usual() -> str:
    baselines = (
        f'label_replace({expr}, "baseline", "{name}", "", "")' for name, expr in BASELINES.items()
    )
    return lines(
        "min without (baseline) (",
        "  " + "\n  or ".join(baselines),
        ")",
        f"and count_over_time({WHEN_BUSY}{PAST_DAY})",
    )


def _dropped(matcher: str) -> str:
    """Without a range, Managed Prometheus would show a drop that has ended for 5 more minutes."""
    return f"last_over_time({DROPPED}{{{matcher}}}[2m])"


RULES = (
    Recording(REQUESTS, _both_levels("tailgate_template_requests_total")),
    Recording(INPUT, _tokens("input", "queries")),
    Recording(CACHED, _tokens("cached", "hits")),
    # The engines' counters can't be split by template, so there the fingerprints stand in.
    Recording(EXPECTED, f"{_bytes('warm')}\n/ ({_bytes('prompt')} > 0)"),
    Recording(HIT_RATE, f"{CACHED} / ({INPUT} > 0)\nor {EXPECTED}"),
    Recording(WHEN_BUSY, f"{HIT_RATE} and {REQUESTS} >= {BUSY}"),
    Recording(USUAL, _usual()),
    Recording(
        DROPPED,
        lines(
            f"{WHEN_BUSY} < {DROP} * ({USUAL} >= {WORTH_WATCHING})",
            # With no yesterday to compare with, the first night shows by its thin traffic.
            f"and (count_over_time({HIT_RATE}[1h] offset 25h)",
            f"  or {REQUESTS} >= {NIGHT_TRAFFIC} * avg_over_time({REQUESTS}{PAST_DAY}))",
        ),
    ),
    Recording(
        MISSES,
        f"({_both_levels('tailgate_template_cache_misses_total', ', reason')})\n"
        f"/ ignoring (reason) group_left () ({REQUESTS} > 0)",
    ),
    Recording(
        TOP_REASON,
        lines(
            f"topk by ({TEMPLATE}) (1,",
            f"  ({MISSES} > 0) - (avg_over_time({MISSES}{PAST_DAY}) or 0 * {MISSES}))",
        ),
    ),
    Alert(
        "TailgateTemplateCacheDrop",
        "ticket",
        _dropped('template!~"|other"'),
        hold=HOLD,
        summary=f"The cache hit rate of template <template> in pool <pool> {_FELL}",
        meaning=f"A template's cache hit rate is under {DROP:.0%} of its usual one.",
        command="tailgate report --since 3h --template <template>",
        advice="If the alert's `reason` is `prefix_changed`, the report names the part of the "
        "prompt that changed. For `evicted`, add KV memory or replicas.",
        annotations=_CONTEXT,
    ),
    Alert(
        "TailgatePoolCacheDrop",
        "ticket",
        _dropped('template=""'),
        hold=HOLD,
        summary=f"The cache hit rate of pool <pool> {_FELL}",
        meaning=f"A pool's cache hit rate is under {DROP:.0%} of its usual one.",
        command="tailgate report --since 3h",
        advice="Look for new traffic that doesn't cache, a load test, restarted replicas, or a "
        "change of `routing.policy`.",
        annotations=_CONTEXT,
    ),
)
