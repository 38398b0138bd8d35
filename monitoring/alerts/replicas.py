"""Alerts on what replicas do. All work from what stock vLLM reports."""

from monitoring.alerts.gateway import LAGGING, OVERLOADED
from monitoring.alerts.rule import COUNT, PERCENT, POOL, REPLICA, SITE, Alert, lines
from monitoring.promql import BROKEN, FAILED, TPOT, once, total

MODEL = f"{POOL}, model"
ENOUGH_STREAMS = 20
SLOWER = 1.5
_REQUESTS = "increase(tailgate_requests_total[10m])"
_ATTEMPTS = f"{_REQUESTS} or increase(tailgate_retries_total[10m])"
_REPORT = "tailgate report --since 1h"


def _own(part: str, more: str = "") -> str:
    return total(f"{MODEL}, replica{more}", f"increase({TPOT}_{part}[10m])")


def _peers(part: str, more: str = "") -> str:
    """Without the replica itself, which is half of a fleet of two."""
    everyone = total(MODEL + more, f"increase({TPOT}_{part}[10m])")
    return f"({everyone} - ignoring (replica) group_right {_own(part, more)})"


def _share(counter: str, over: float, by: str = REPLICA, of: str = _REQUESTS) -> str:
    """A few events among few requests are no trend."""
    events = total(by, f"increase({counter}[10m])")
    return f"({events} >= 5)\n/ {total(by, of)} > {over}"


def _engine(function: str, signal: str, window: str = "5m") -> str:
    return once(f"{function}(tailgate_engine_{signal}[{window}])", REPLICA)


RULES = (
    Alert(
        "TailgateReplicaSlow",
        "ticket",
        lines(
            f"({_own('sum')} / ({_own('count')} >= {ENOUGH_STREAMS}))",
            f"/ ({_peers('sum')}",
            f"  / ({_peers('count')} >= {ENOUGH_STREAMS})) > {SLOWER}",
            # One stalled stream can raise a mean, and a bucket's edge a median.
            f"and histogram_quantile(0.5, {_own('bucket', ', le')})",
            f"  > 1.2 * histogram_quantile(0.5, {_peers('bucket', ', le')})",
            f"unless on ({SITE}) max_over_time({LAGGING}[10m]) > {OVERLOADED}",
        ),
        hold="10m",
        summary='Replica <replica> of pool <pool> takes {{ $value | printf "%.1f" }} times as long '
        "per token of <model> as its peers.",
        meaning=f"A replica's mean time per output token is over {SLOWER} times that of the "
        "model's other replicas, and its median is higher too. It takes "
        f"{ENOUGH_STREAMS} streams a side in 10 minutes, and is quiet while a gateway is "
        "overloaded.",
        command=_REPORT,
        steps=(
            "`slow_replica` means slower at equal load: look at the node and GPU type that the "
            "finding names. `replica_overload` means that it gets more work.",
            "Add the replica to `routing.exclude`, which stops its traffic and leaves the pod for "
            "inspection.",
        ),
    ),
    Alert(
        "TailgateStalls",
        "ticket",
        _share("tailgate_stalls_total", 0.01),
        hold="5m",
        summary='Replica <replica> of pool <pool> has {{ $value | printf "%.2f" }} '
        "stalls a request.",
        meaning="A replica had at least 5 silences above `timeouts.stall` in 10 minutes, and more "
        "than one per 100 requests.",
        command=_REPORT,
        steps=(
            "For `prefill_interference` or `lockstep`, the finding names the app with the long "
            "prompts. Lower vLLM's `--max-num-batched-tokens`, or give that app its own pool.",
            "For `preemption`, see [KV pressure](#tailgatekvpressure). For `stall`, look at the "
            "pod's CPU throttling and the node.",
        ),
    ),
    Alert(
        "TailgateReplicaFrozen",
        "page",
        lines(
            total(REPLICA, "last_over_time(tailgate_stalled_streams[2m])") + " > 0",
            f"and {_engine('increase', 'generated_tokens_total', '2m')} == 0",
        ),
        hold="2m",
        summary=f"Replica <replica> of pool <pool> gives no tokens while {COUNT} streams wait.",
        meaning="Streams are silent right now, and the engine's own token counter stands still. "
        "Such streams aren't counted as stalls until they end.",
        command="tailgate find --around now --window 10m --replica <replica>",
        steps=(
            "Restart the pod. It may still answer `/health`.",
            "tailgate [ejects](fleet.md#health) a frozen replica itself, but not under `observe`, "
            "nor the last one.",
        ),
    ),
    Alert(
        "TailgateBrokenStreams",
        "page",
        _share(f"tailgate_requests_total{{{BROKEN}}}", 0.02),
        hold="5m",
        summary=f"{PERCENT} of the answers of replica <replica> in pool <pool> break off.",
        meaning="At least 5 of a replica's requests in 10 minutes, and over 2%, ended as "
        "`truncated`, `idle_timeout`, `response_timeout` or `shutdown`.",
        command=_REPORT,
        steps=(
            "`truncated`: the engine crashed, or its pod was stopped before its streams ended.",
            "A timeout: see whether the replica stalls, or `timeouts` is too tight for the model.",
            "`shutdown`: the gateway's `shutdown.drain` is shorter than the streams.",
        ),
    ),
    Alert(
        "TailgateRequestsFail",
        "page",
        _share(f"tailgate_requests_total{{{FAILED}}}", 0.05, POOL),
        hold="5m",
        summary=f"{PERCENT} of the requests to pool <pool> fail.",
        meaning="At least 5 of a pool's requests in 10 minutes, and over 5%, ended as "
        "`upstream_error` or `first_token_timeout`, after any retries.",
        command=_REPORT,
        steps=(
            "The `retry` finding names the replica that fails. Read that engine's log, as tailgate "
            "keeps no error text.",
            "For `rate_limited`, see [rate limiting](#tailgateratelimited).",
        ),
    ),
    Alert(
        "TailgateRateLimited",
        "ticket",
        _share("tailgate_rate_limited_total", 0.02, POOL, _ATTEMPTS),
        hold="5m",
        summary=f"Pool <pool> answers 429 or 529 to {PERCENT} of its calls.",
        meaning="A pool answered 429 or 529 to at least 5 calls in 10 minutes, and to over 2%. "
        "Those that a retry or a fallback hid count too.",
        command=_REPORT,
        steps=(
            "Raise the quota, or set `routing.max_concurrency` so that bursts wait in tailgate.",
            "Give the pool a `fallback`, and send work that can wait as class `batch`.",
        ),
    ),
    Alert(
        "TailgateEngineQueueing",
        "ticket",
        lines(
            _engine("increase", "queued_seconds_total"),
            f"  / ({_engine('increase', 'dequeued_requests_total')} >= 5) > 1",
            f"or {_engine('min_over_time', 'waiting_requests')} > 0",
        ),
        hold="10m",
        summary="Requests queue inside replica <replica> of pool <pool>.",
        meaning="By the engine's own counters, the mean queue time is over 1 s, or the queue "
        "wasn't empty at any scrape for 5 minutes.",
        command=_REPORT,
        steps=(
            "`replica_overload`: others have room. Look at `routing.policy`, and for traffic that "
            "bypasses tailgate.",
            "`slot_limit`: raise vLLM's `--max-num-seqs`. `fleet_overload`: add replicas.",
            "If `tailgate_engine_deferred_requests` is above 0, more slots won't help. Those "
            "requests wait for a LoRA adapter (raise `--max-loras`), a KV transfer or a grammar. "
            "The replica's `advice` in `/status` says which.",
        ),
    ),
    Alert(
        "TailgateKVPressure",
        "ticket",
        lines(
            _engine("avg_over_time", "kv_usage_ratio"),
            f"and ({_engine('increase', 'preemptions_total')} >= 3",
            f"  or ({_engine('avg_over_time', 'kv_usage_ratio')} > 0.9",
            f"    and {_engine('avg_over_time', 'waiting_requests')} >= 1))",
        ),
        hold="10m",
        summary=f"Replica <replica> of pool <pool> is short of KV memory, at {PERCENT} in use.",
        meaning="An engine preempts 3 or more requests in 5 minutes, or has requests waiting while "
        "its KV memory is over 90% full. Full memory alone harms nobody.",
        command=_REPORT,
        steps=(
            "The `kv_pressure` or `preemption` finding names the app that holds the memory. Cap "
            "its prompts or `max_tokens`, or give it its own pool.",
            "Otherwise lower `routing.max_concurrency`, quantise the KV cache or add replicas.",
        ),
    ),
)
