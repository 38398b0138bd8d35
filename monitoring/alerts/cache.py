"""The cache hit rate against its own past.

Each recorded series exists per template and, without that label, per pool.
"""

from monitoring.alerts.rule import PERCENT, POOL, REPLICA, Alert, Recording, lines
from monitoring.promql import DURATION, TTFT, labelled, once, quantile, total

TEMPLATE = f"{POOL}, template"
BUSY = 30  # requests in 15 minutes
DROP = 0.7
WORTH_WATCHING = 0.2
SLOWER = 1.5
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
LATENCY = "tailgate:latency_seconds:p95_15m"

# The last hour is left out, so that a drop isn't measured against itself.
PAST_DAY = "[1d] offset 1h"
YESTERDAY = "[2h] offset 23h"
LAST_WEEK = "[2h] offset 167h"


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


def _over_baselines(aggregate: str, past_day: str, same_time: str) -> str:
    """`same_time` has {} for the range."""
    baselines = {
        "past_day": past_day,
        "yesterday": same_time.format(YESTERDAY),
        "last_week": same_time.format(LAST_WEEK),
    }
    union = "\n  or ".join(labelled(expr, "baseline", name) for name, expr in baselines.items())
    return f"{aggregate} without (baseline) (\n  {union}\n)"


def _p95(histogram: str, measure: str) -> str:
    p95 = quantile(0.95, POOL, f"rate({histogram}_bucket[15m])")
    return labelled(f"{p95} >= 0", "measure", measure)


def _lookup(series: str, found: str, otherwise: str) -> str:
    """As a label, a reason that changed would end the alert and start its hold anew."""
    names = TEMPLATE.split(", ")
    selector = ",".join(f"{name}=%q" for name in names)
    values = " ".join(f"$labels.{name}" for name in names)
    query = f'printf "{series}{{{selector}}}" {values} | query'
    return (
        "{{ with "
        + query
        + " }}{{ . | first | "
        + found
        + " }}{{ else }}"
        + otherwise
        + "{{ end }}"
    )


_REASON = _lookup(TOP_REASON, 'label "reason"', "not reported")
_CONTEXT = {"usual": _lookup(USUAL, "value | humanizePercentage", "unknown"), "reason": _REASON}
_FELL = f"fell to {PERCENT}. Top miss reason: {_REASON}."
# Without a range, Managed Prometheus would show a drop that has ended for 5 more minutes.
_OF_TEMPLATES = f'last_over_time({DROPPED}{{template!~"|other"}}[2m])'
_OF_POOLS = f'last_over_time({DROPPED}{{template=""}}[2m])'
_USUAL_LATENCY = _over_baselines(
    "max",
    f"quantile_over_time(0.5, {LATENCY}{PAST_DAY})",
    f"quantile_over_time(0.75, {LATENCY}{{}})",
)

RULES = (
    Recording(REQUESTS, _both_levels("tailgate_template_requests_total")),
    Recording(INPUT, _tokens("input", "queries")),
    Recording(CACHED, _tokens("cached", "hits")),
    # The engines' counters can't be split by template, so there the fingerprints stand in.
    Recording(EXPECTED, f"{_bytes('warm')}\n/ ({_bytes('prompt')} > 0)"),
    Recording(HIT_RATE, f"{CACHED} / ({INPUT} > 0)\nor {EXPECTED}"),
    Recording(WHEN_BUSY, f"{HIT_RATE} and {REQUESTS} >= {BUSY}"),
    Recording(
        USUAL,
        _over_baselines(
            "min",
            f"quantile_over_time(0.75, {WHEN_BUSY}{PAST_DAY})",
            f"quantile_over_time(0.25, {HIT_RATE}{{}})",
        )
        + f"\nand count_over_time({WHEN_BUSY}{PAST_DAY})",
    ),
    Recording(
        DROPPED,
        lines(
            f"{WHEN_BUSY} < {DROP} * ({USUAL} >= {WORTH_WATCHING})",
            # With no yesterday to compare with, the first night shows by its thin traffic.
            f"and (count_over_time({HIT_RATE}[1h] offset 25h)",
            f"  or {REQUESTS} >= 0.5 * avg_over_time({REQUESTS}{PAST_DAY}))",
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
    Recording(LATENCY, f"{_p95(TTFT, 'ttft')}\nor on ({POOL}) {_p95(DURATION, 'total')}"),
    Alert(
        "TailgateTemplateCacheDrop",
        "ticket",
        _OF_TEMPLATES,
        hold=HOLD,
        summary=f"The cache hit rate of template <template> in pool <pool> {_FELL}",
        meaning=f"A template's hit rate over 15 minutes is under {DROP:.0%} of its usual one.",
        command="tailgate report --since 3h --template <template>",
        steps=(
            "Look up the alert's `reason` among the [miss reasons](cache.md#miss-reasons).",
            "For `prefix_changed`, the report names the part that changed. Look for a release of "
            "the app that put a date, an ID or reordered tools early in the prompt.",
            "For `evicted`, add KV memory or replicas. For `other_replica`, check that "
            "`routing.policy` is `prefix`. For `replica_restarted`, set a `warmup`.",
        ),
        annotations=_CONTEXT,
    ),
    Alert(
        "TailgatePoolCacheDrop",
        "ticket",
        _OF_POOLS,
        hold=HOLD,
        summary=f"The cache hit rate of pool <pool> {_FELL}",
        meaning=f"A pool's hit rate over 15 minutes is under {DROP:.0%} of its usual one.",
        command="tailgate report --since 3h",
        steps=(
            "If a template's alert fires too, start there.",
            "Otherwise look for new traffic that doesn't cache, a load test, restarted replicas, "
            "or a change of `routing.policy`.",
            "If the reason is `not reported` on stock vLLM, the fingerprints expected hits that "
            "the engines didn't have. Look for [KV pressure](#tailgatekvpressure).",
        ),
        annotations=_CONTEXT,
    ),
    Alert(
        "TailgateCacheDropSlowsRequests",
        "page",
        lines(
            f"({_OF_TEMPLATES} or on ({POOL}) {_OF_POOLS})",
            f"and on ({POOL}) ({LATENCY} > {SLOWER} * {_USUAL_LATENCY} + 0.1)",
        ),
        hold=HOLD,
        summary="Pool <pool> is slow, and the cache hit rate"
        "{{ with $labels.template }} of template {{ . }}{{ end }} " + _FELL,
        meaning=f"A hit rate has dropped, and the pool's P95 TTFT is over {SLOWER} times its usual "
        "one plus 100 ms. Total time stands in where nothing is streamed.",
        command="tailgate report --since 3h",
        steps=(
            "If the report's first finding is `cache_miss`, roll back what changed the prompt.",
            "Until then each request computes its whole prompt: add replicas if they queue.",
        ),
        annotations=_CONTEXT,
    ),
)
