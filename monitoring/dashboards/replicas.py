"""Which replica differs from its fleet, and in what?"""

from collections.abc import Callable

from monitoring.dashboards.board import board
from monitoring.dashboards.panels import SHARE, Panel, lines, ranking
from monitoring.dashboards.queries import (
    DURATION,
    RANGE,
    REQUESTS,
    TPOT,
    TTFT,
    engine_ratio,
    gauge,
    increase,
    percentile,
    rate,
    ratio,
)
from monitoring.promql import once, total

SLOW_TPOT, SLOW_TTFT = 1.5, 2  # times that of its peers

REPLICA = "pool, replica"
FLEET = "fleet: {{pool}}"
_SERVED = 'replica!="none"'
_BROKEN = 'outcome=~"truncated|idle_timeout|response_timeout|shutdown"'
_FAILED = 'outcome=~"upstream_error|first_token_timeout"'
_OF_ENGINE = " It is the engine's own figure, for all its models."
Queries = dict[str, str]


def _latency(title: str, how_to_read: str, q: float, histogram: str) -> Panel:
    queries = {
        "{{replica}}": percentile(q, histogram, by=REPLICA),
        FLEET: percentile(q, histogram, by="pool", fleet=True),
    }
    return lines(title, how_to_read, "s", queries, exemplars=True)


def _beside_mean(of_replica: Callable[[bool], str]) -> Queries:
    return {"{{replica}}": of_replica(False), FLEET: f"avg by (pool) ({of_replica(True)})"}


def _counted(metric: str, *matchers: str) -> Queries:
    return _beside_mean(lambda fleet: total(REPLICA, rate(metric, *matchers, fleet=fleet)))


def _signal(metric: str) -> Queries:
    read = rate if metric.endswith("_total") else gauge
    return _beside_mean(lambda fleet: once(read(metric, fleet=fleet)))


def _deferred() -> str:
    """An engine that gives no reasons for waiting counts as deferring none."""
    deferred, waiting = (
        once(gauge(f"tailgate_engine_{kind}_requests")) for kind in ("deferred", "waiting")
    )
    return total("pool", f"{deferred} or 0 * {waiting}")


def _against_peers(histogram: str) -> str:
    """A replica's mean over that of the other replicas of its model."""

    def own(part: str) -> str:
        return total(f"{REPLICA}, model", rate(f"{histogram}_{part}", over=RANGE))

    def peers(part: str) -> str:
        everyone = total("pool, model", rate(f"{histogram}_{part}", over=RANGE, fleet=True))
        return f"({everyone} - ignoring (replica) group_right {own(part)})"

    return ratio(f"({ratio(own('sum'), own('count'))})", ratio(peers("sum"), peers("count")))


def _suspects() -> list[Panel]:
    peers = "The mean over the range, against the other replicas of the same model. "
    name, alone = "{{replica}} {{model}}", "Needs streams on two replicas"
    return [
        ranking(
            "TPOT against peers",
            peers + "Well above 1 at equal load means slow hardware.",
            "suffix:x",
            name,
            _against_peers(TPOT),
            amber_from=SLOW_TPOT,
            if_empty=alone,
        ),
        ranking(
            "TTFT against peers",
            peers + "Well above 1 means a queue, a cold cache or longer prompts.",
            "suffix:x",
            name,
            _against_peers(TTFT),
            amber_from=SLOW_TTFT,
            if_empty=alone,
        ),
        ranking(
            "Stalls",
            "Silences above `timeouts.stall` in the range.",
            "short",
            "{{replica}}",
            f"round({total(REPLICA, increase('tailgate_stalls_total'))})",
            amber_from=1,
        ),
    ]


def _times() -> list[Panel]:
    return [
        _latency("TPOT, median", "A line that stays above the dashed one is suspect.", 0.5, TPOT),
        _latency("TTFT, P90", "If only this is high, look at the queue and the cache.", 0.9, TTFT),
        _latency("Total time, P90", "The only time known for unstreamed calls.", 0.9, DURATION),
    ]


def _load() -> list[list[Panel]]:
    in_flight = _beside_mean(lambda f: total(REPLICA, gauge("tailgate_inflight_requests", f)))
    queue_time = ("queued_seconds", "dequeued_requests")
    return [
        [
            lines(
                "Requests",
                "Slow with more requests is overload. Slow with as many or fewer is the replica.",
                "reqps",
                _counted(REQUESTS, _SERVED),
            ),
            lines(
                "Input tokens",
                "A replica may get as many requests as the others, but heavier ones.",
                "suffix:/s",
                _counted("tailgate_input_tokens_total"),
            ),
            lines(
                "In flight",
                "Over all gateways and models. Slowness fills a replica too, so this alone doesn't "
                "prove overload.",
                "short",
                in_flight,
            ),
        ],
        [
            lines(
                "Running in the engine",
                "A flat ceiling while others wait is its slot limit. Far more than are in flight "
                "means traffic that bypasses tailgate." + _OF_ENGINE,
                "short",
                _signal("tailgate_engine_running_requests"),
            ),
            lines(
                "Waiting in the engine",
                "One queue means uneven routing, and all a full fleet. Deferred requests wait for "
                "a LoRA adapter, a KV transfer or a grammar, not for a slot." + _OF_ENGINE,
                "short",
                _signal("tailgate_engine_waiting_requests") | {"deferred: {{pool}}": _deferred()},
            ),
            lines(
                "Queue time, mean",
                "This much of TTFT passed before the engine began." + _OF_ENGINE,
                "s",
                {
                    "{{replica}}": engine_ratio(*queue_time, by=REPLICA),
                    FLEET: engine_ratio(*queue_time, by="pool", fleet=True),
                },
            ),
        ],
    ]


def _resources() -> list[Panel]:
    return [
        lines(
            "KV memory in use",
            "Near 100%, new requests wait and running ones are preempted." + _OF_ENGINE,
            SHARE,
            _signal("tailgate_engine_kv_usage_ratio"),
        ),
        lines(
            "Preemptions",
            "Each pauses a stream, whose work is then computed again." + _OF_ENGINE,
            "suffix:/s",
            _signal("tailgate_engine_preemptions_total"),
        ),
        lines(
            "GPU use",
            "Slow and near 0 points at the host. Slow and near 100% needs more or faster GPUs.",
            SHARE,
            _signal("tailgate_gpu_usage_ratio"),
            if_empty="Set dcgm",
        ),
        lines(
            "Tokens generated",
            "Zero with requests in flight is a frozen engine." + _OF_ENGINE,
            "suffix:/s",
            _signal("tailgate_engine_generated_tokens_total"),
        ),
    ]


def _faults() -> list[list[Panel]]:
    return [
        [
            lines(
                "Stalls",
                "Counted when the stream ends. On one replica at a time, suspect long prompts or "
                "preemption; on all at once, the gateway or lock-step.",
                "suffix:/s",
                _counted("tailgate_stalls_total"),
            ),
            lines(
                "Stalled right now",
                "Open streams that have been silent for over `timeouts.stall`.",
                "short",
                {"{{replica}}": total(REPLICA, gauge("tailgate_stalled_streams"))},
            ),
            lines(
                "Broken answers",
                "Cut by the engine, a timeout or the gateway's shutdown.",
                "reqps",
                _counted(REQUESTS, _SERVED, _BROKEN),
            ),
        ],
        [
            lines(
                "Failed attempts",
                "`retried` ones were hidden from the client, at the cost of time.",
                "reqps",
                {
                    "{{replica}} failed": total(REPLICA, rate(REQUESTS, _SERVED, _FAILED)),
                    "{{replica}} retried": total(REPLICA, rate("tailgate_retries_total")),
                },
            ),
            lines(
                "Healthy",
                "The share of gateways that take the replica as healthy.",
                SHARE,
                {"{{replica}}": f"avg by ({REPLICA}) ({gauge('tailgate_replica_healthy')})"},
            ),
            lines(
                "Fleet events",
                "Joins, restarts and ejections in each pool, from the gateway that saw most. A new "
                "replica is slow until its cache is warm.",
                "suffix:/min",
                {
                    "{{pool}} {{kind}}": once(rate("tailgate_fleet_events_total"), "pool, kind")
                    + " * 60"
                },
            ),
        ],
    ]


def build() -> str:
    return board(
        "replicas",
        "which replica?",
        "Each replica beside its pool, which is dashed and includes the replicas not chosen.",
        {
            "Does one stand out?": [_suspects()],
            "Since when, and in which time?": [_times()],
            "Does it get more work?": _load(),
            "Is it short of memory or GPU?": [_resources()],
            "Does it stall or fail?": _faults(),
        },
    )
