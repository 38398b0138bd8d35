"""Alerts on the gateway itself, and on what it can reach."""

from monitoring.alerts.rule import COUNT, PERCENT, POOL, SITE, Alert, Recording, lines
from monitoring.promql import LAG, WAIT, quantile, total

GATEWAY = f"{SITE}, instance"
LAGGING = "tailgate:event_loop_lag_seconds:rate5m"
OVERLOADED = 0.4
_UPKEEP = 'kind=~"discovery_failed|settings_rejected|warmup_failed"'
_CHECK = "tailgate check"

RULES = (
    # A share of time. A percentile would miss a blocked loop, which takes few samples.
    Recording(LAGGING, total(GATEWAY, f"rate({LAG}_sum[5m])")),
    Alert(
        "TailgateGatewayOverloaded",
        "page",
        f"{LAGGING} > {OVERLOADED}",
        hold="5m",
        summary=f"Gateway <instance> is overloaded: it is behind {PERCENT} of the time.",
        meaning=f"A gateway's event loop is behind for over {OVERLOADED:.0%} of the time. Tokens "
        "wait for it, and replicas look slower than they are.",
        command="tailgate report --since 1h",
        steps=(
            "`gateway_overload` says how many requests felt it.",
            "Add gateway pods: one uses one core at most. If it uses less, look for a CPU limit "
            "that throttles it, or a crowded node.",
        ),
    ),
    Alert(
        "TailgateGatewayQueueing",
        "ticket",
        lines(
            quantile(0.9, POOL, f"rate({WAIT}_bucket[5m])") + " > 1",
            f"and {total(POOL, f'increase({WAIT}_count[5m])')} >= 10",
            # A wait is measured only once its request has ended.
            f"or {total(POOL, 'min_over_time(tailgate_queued_requests[5m])')} > 0",
        ),
        hold="10m",
        summary="Requests for pool <pool> queue in the gateway.",
        meaning="A tenth of a pool's requests wait over 1 s for admission, or a gateway's queue "
        "wasn't empty at any scrape for 5 minutes.",
        command="tailgate report --since 1h",
        steps=(
            "`gateway_queue` names the [limit](fleet.md#admission). If the engines have room, "
            "raise `routing.max_concurrency` or change `routing.mode`.",
            "For `slot_limit` or `fleet_overload`, add replicas.",
        ),
    ),
    Alert(
        "TailgateNoHealthyReplica",
        "page",
        # A pool without replicas has only its queue's series. Managed Prometheus would keep a
        # departed pod's gauges for 5 minutes, were there no range.
        lines(
            f"count by ({POOL}) (",
            "  last_over_time(tailgate_queued_requests[2m])",
            f"  unless on ({POOL}, instance) last_over_time(tailgate_replica_healthy[2m]) == 1)",
        ),
        hold="3m",
        summary=f"Pool <pool> has no healthy replica, as seen by {COUNT} of the gateways.",
        meaning="A gateway has no replica in a pool, or none that is healthy.",
        command=_CHECK,
        steps=(
            "Run it in a gateway's pod. It probes each replica and says why one can't be used.",
            "If it finds none, check the Service's name, its endpoints and the gateway's Role. "
            "Silence this alert for a pool that is scaled to zero on purpose.",
        ),
    ),
    Alert(
        "TailgateTelemetryDropped",
        "ticket",
        total(f"{SITE}, kind", "increase(tailgate_dropped_total[15m])") + " > 0",
        hold="5m",
        summary=f"The <kind> of {COUNT} requests were dropped in 15 minutes.",
        meaning="Records, spans or log lines were lost. Requests are served as usual.",
        command=_CHECK,
        steps=(
            "`records`: the store is locked, another program has filled its disk, or PostgreSQL "
            "was away for longer than the spool could keep them.",
            "`spans`: the collector is slow or down. `access_log`: nothing reads standard output.",
        ),
    ),
    Alert(
        "TailgateSpoolBacklog",
        "ticket",
        f"max by ({GATEWAY}) (min_over_time(tailgate_spool_backlog_records[5m])) > 1000",
        hold="10m",
        summary=f"{COUNT} records of gateway <instance> wait for PostgreSQL.",
        meaning="Over 1,000 records stay in a gateway's spool, so reports from PostgreSQL lack "
        "them.",
        command=_CHECK,
        steps=(
            "It connects to the database and names what is wrong.",
            "Keep the gateway's volume until the backlog is gone: [the spool](store.md#postgresql) "
            "has the only copy.",
        ),
    ),
    Alert(
        "TailgateUpkeepFailed",
        "ticket",
        total(f"{POOL}, kind", f"increase(tailgate_fleet_events_total{{{_UPKEEP}}}[30m])") + " > 0",
        hold="5m",
        summary="A gateway reported <kind>"
        '{{ if ne $labels.pool "none" }} for pool <pool>{{ end }}.',
        meaning="In the last 30 minutes, discovery or a warm-up failed, or new settings were "
        "rejected. The gateway goes on with the replicas and settings that it had.",
        command=_CHECK,
        steps=(
            "`/status` has the cause in `discovery_error` or `settings_error`, and so has the log.",
            "Fix rejected settings before a pod restarts, as it won't start with them.",
        ),
    ),
    Alert(
        "TailgateMetricsAbsent",
        "ticket",
        "absent(tailgate_dropped_total)",
        hold="10m",
        summary="No gateway's metrics arrive.",
        meaning="No gateway is being scraped, so the other alerts can't fire.",
        command=_CHECK,
        steps=(
            "If the gateways run, check the scrape target and that the NetworkPolicy lets "
            "Prometheus reach the admin port.",
        ),
    ),
)
