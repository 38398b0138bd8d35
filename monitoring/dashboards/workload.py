"""Were requests slow because of what they asked for, or because of the system?"""

from monitoring.dashboards.board import board
from monitoring.dashboards.panels import SHARE, Panel, lines, number, spread
from monitoring.dashboards.queries import (
    DURATION,
    RANGE,
    REQUESTS,
    STEP,
    TPOT,
    TTFT,
    engine_ratio,
    gauge,
    mean,
    percentile,
    rate,
    ratio,
)
from monitoring.promql import total

OVERLOADED = 0.4  # the share of its time that a gateway is behind
MANY_FAILURES = 0.01  # of all requests

LAG = "tailgate_event_loop_lag_seconds"
WAIT = "tailgate_admission_wait_seconds"
OVERHEAD = "tailgate_gateway_overhead_seconds"

_NO_SLOS = "Set slos"
_ALL_REPLICAS = "Model and replica don't apply."


def _percentiles(title: str, how_to_read: str, histogram: str) -> Panel:
    queries = {f"P{q * 100:.0f}": percentile(q, histogram) for q in (0.5, 0.9, 0.99)}
    how_to_read += " A dot is one request: give its record_id to `tailgate explain`."
    return lines(title, how_to_read, "s", queries, exemplars=True)


def _tail(histogram: str) -> dict[str, str]:
    return {f"P{q * 100:.0f}": percentile(q, histogram, over=RANGE) for q in (0.5, 0.99)}


def _burn(over: str) -> str:
    counted = (
        total("class", rate(f"tailgate_slo_{what}_total", over=over))
        for what in ("missed", "requests")
    )
    return f"{ratio(*counted)} / (1 - max by (class) (tailgate_slo_target_ratio))"


def _tokens_per_request(kind: str) -> str:
    served = total("", rate(REQUESTS, 'outcome="ok"'))
    return ratio(total("", rate(f"tailgate_{kind}_tokens_total")), served)


def _summary() -> list[Panel]:
    failed = rate(REQUESTS, 'outcome!~"ok|cancelled|client_error"', over=RANGE)
    everything = total("", rate(REQUESTS, over=RANGE))
    return [
        number(
            "Total time",
            "Over the whole range. A P99 seven times the median can be healthy: answers differ "
            "that much in length.",
            "s",
            _tail(DURATION),
        ),
        number("First token (TTFT)", "Over the whole range, for streams.", "s", _tail(TTFT)),
        number("Per token (TPOT)", "Over the whole range, for streams.", "s", _tail(TPOT)),
        number("Requests", "The mean over the range.", "reqps", {"": everything}),
        number(
            "Failed",
            "Errors, timeouts, cut streams and refusals by tailgate. Cancels and callers' 4xx "
            "from a replica aren't failures.",
            SHARE,
            {"": ratio(f"({total('', failed)} or vector(0))", everything)},
            amber_from=MANY_FAILURES,
        ),
        number(
            "SLO burn rate",
            f"Over the range. Above 1, the error budget won't last. {_ALL_REPLICAS}",
            "suffix:x",
            {"{{class}}": _burn(RANGE)},
            amber_from=1,
            if_empty=_NO_SLOS,
        ),
    ]


def _times() -> list[list[Panel]]:
    return [
        [
            _percentiles(
                "Total time",
                "If this rose while the two panels beside it stayed flat, answers got longer: it "
                "is the workload.",
                DURATION,
            ),
            _percentiles(
                "First token (TTFT)",
                "If this rose and prompts didn't grow, it is the system: a queue or the cache.",
                TTFT,
            ),
            _percentiles(
                "Per token (TPOT)",
                "If this rose, it is the system: fuller batches, preemption or a slow replica.",
                TPOT,
            ),
        ],
        [
            lines(
                "Output tokens per request",
                "The mean, with reasoning. Total time follows it in a healthy system.",
                "short",
                {"output": _tokens_per_request("output")},
            ),
            lines(
                "Input tokens per request",
                "The mean, cached or not. TTFT follows it unless the added part is cached.",
                "short",
                {"input": _tokens_per_request("input")},
            ),
            lines(
                "Requests by outcome",
                "TPOT rises a little with traffic. Many `cancelled` mean that clients give up.",
                "reqps",
                {"{{outcome}}": total("outcome", rate(REQUESTS)) + " > 0"},
                stacked=True,
            ),
        ],
    ]


def _stages() -> list[Panel]:
    return [
        lines(
            "Before the first token",
            "Means. What lies between the queues and TTFT is prefill, network and retries. The "
            "engine's queue comes from its own counters, for all models and any traffic that "
            "bypasses tailgate. The gateway's two stages are per pool.",
            "s",
            {
                "TTFT": mean(TTFT),
                "engine queue": engine_ratio("queued_seconds", "dequeued_requests"),
                "admission wait": mean(WAIT),
                "gateway's work": mean(OVERHEAD),
            },
        ),
        lines(
            "Between tokens",
            "Every gap counts here, so pauses show that TPOT averages away. Rare long gaps point "
            "at other requests' prefills, or at preemption.",
            "s",
            {f"P{q * 100:g}": percentile(q, "tailgate_chunk_gap_seconds") for q in (0.5, 0.999)},
            exemplars=True,
        ),
        lines(
            "Retries and rate limits",
            "Time lost in failed attempts is part of TTFT.",
            "reqps",
            {
                "retry: {{reason}}": total("reason", rate("tailgate_retries_total")) + " > 0",
                "429 or 529": total("", rate("tailgate_rate_limited_total")),
            },
        ),
    ]


def _shapes() -> list[Panel]:
    bands = "One smooth band means length or queueing. Two bands mean a switch"
    return [
        spread("Total time", f"{bands}, such as thinking on and off.", DURATION),
        spread("First token (TTFT)", f"{bands}, such as cache hits and misses.", TTFT),
        spread("Per token (TPOT)", f"{bands}, such as one slow replica or GPU type.", TPOT),
    ]


def _objectives() -> list[Panel]:
    return [
        lines(
            "SLO burn rate",
            f"At 1, the error budget lasts exactly its period. {_ALL_REPLICAS}",
            "suffix:x",
            {"{{class}}": _burn(STEP), "{{class}}, over 1 hour": _burn("1h")},
            if_empty=_NO_SLOS,
        ),
        lines(
            "Waiting in the gateway",
            f"Requests above the replicas' limits, over all gateways. {_ALL_REPLICAS}",
            "short",
            {"{{pool}}": total("pool", gauge("tailgate_queued_requests"))},
        ),
    ]


def _gateways() -> list[Panel]:
    cpu = f"{rate('process_cpu_seconds_total')} and on (job, instance) {LAG}_count"
    return [
        lines(
            "Event loop lag",
            "P99 for each gateway: how long a token may wait in it.",
            "s",
            {"{{instance}}": percentile(0.99, LAG, by="instance")},
        ),
        lines(
            "Time behind",
            f"The share of time in which the event loop is late. Above {OVERLOADED:.0%} the "
            "gateway inflates every time on this page: add gateway pods.",
            SHARE,
            {"{{instance}}": total("instance", rate(f"{LAG}_sum"))},
        ),
        lines("CPU", "A gateway can use one core: 100%.", SHARE, {"{{instance}}": cpu}),
        lines(
            "Dropped telemetry",
            "Requests whose record, spans or log line were lost. Metrics lose none.",
            "reqps",
            {"{{kind}}": total("kind", rate("tailgate_dropped_total"))},
        ),
    ]


def build() -> str:
    return board(
        "workload",
        "workload or system?",
        "A slow request with a normal TTFT and TPOT just wrote a lot. Otherwise it is the system.",
        {
            "How slow is it?": [_summary()],
            "Did the times grow with the work, or without it?": _times(),
            "Which stage grew?": [_stages()],
            "One tail, or two groups?": [_shapes()],
            "Do users get what was promised?": [_objectives()],
            "Is it the gateway itself?": [_gateways()],
        },
    )
