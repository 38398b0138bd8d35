"""The dashboards' PromQL. A selector applies only the variables that its metric has as labels."""

from monitoring.promql import once, total

STEP = "$__rate_interval"
RANGE = "$__range"

TTFT = "gen_ai_server_time_to_first_token_seconds"
TPOT = "gen_ai_server_time_per_output_token_seconds"
DURATION = "gen_ai_server_request_duration_seconds"
REQUESTS = "tailgate_requests_total"

# By the start of a metric's name; the first match counts. A label that a series lacks would match
# "All", and then empty the panel as soon as someone chose a value.
_VARIABLES = {
    ("process_", "tailgate_event_loop_", "tailgate_dropped_", "tailgate_watch_"): (),
    ("tailgate_lost_",): ("model",),
    ("tailgate_template_",): ("pool", "model", "template"),
    ("tailgate:cache_",): ("pool", "template"),
    ("tailgate_cost_", "tailgate_cache_"): ("pool", "model"),
    ("tailgate_slo_", "tailgate_gateway_", "tailgate_admission_"): ("pool",),
    ("tailgate_queued_", "tailgate_fleet_"): ("pool",),
    ("tailgate_engine_queue_seconds",): ("pool", "model", "replica"),
    ("tailgate_engine_", "tailgate_gpu_", "tailgate_replica_"): ("pool", "replica"),
    ("tailgate_inflight_", "tailgate_stalled_"): ("pool", "replica"),
    ("",): ("pool", "model", "replica"),
}


def select(metric: str, *matchers: str, fleet: bool = False) -> str:
    """With `fleet`, it covers all replicas, whichever are chosen."""
    names = next(names for starts, names in _VARIABLES.items() if metric.startswith(starts))
    chosen = [f'{name}=~"${name}"' for name in names if not (fleet and name == "replica")]
    return f"{metric}{{{', '.join((*chosen, *matchers))}}}" if chosen or matchers else metric


def rate(metric: str, *matchers: str, over: str = STEP, ago: str = "", fleet: bool = False) -> str:
    offset = f" offset {ago}" if ago else ""
    return f"rate({select(metric, *matchers, fleet=fleet)}[{over}]{offset})"


def increase(metric: str, *matchers: str) -> str:
    return f"increase({select(metric, *matchers)}[{RANGE}])"


def gauge(metric: str, fleet: bool = False) -> str:
    """Managed Prometheus would otherwise show a departed pod's value for 5 more minutes."""
    return f"last_over_time({select(metric, fleet=fleet)}[{STEP}])"


def ratio(part: str, whole: str) -> str:
    return f"{part} / ({whole} > 0)"


def percentile(
    q: float, histogram: str, *matchers: str, by: str = "", over: str = STEP, fleet: bool = False
) -> str:
    buckets = rate(f"{histogram}_bucket", *matchers, over=over, fleet=fleet)
    return f"histogram_quantile({q}, {total(f'{by}, le' if by else 'le', buckets)}) >= 0"


def mean(histogram: str) -> str:
    return ratio(total("", rate(f"{histogram}_sum")), total("", rate(f"{histogram}_count")))


def engine_ratio(
    part: str, whole: str, by: str = "", over: str = STEP, ago: str = "", fleet: bool = False
) -> str:
    """The ratio of two of the engines' own counters."""
    rates = (
        rate(f"tailgate_engine_{name}_total", over=over, ago=ago, fleet=fleet)
        for name in (part, whole)
    )
    return ratio(*(total(by, once(one)) for one in rates))
