"""All alerts.

Whatever slows or fails requests is an incident of `tailgate watch`, and has one alert. The others
are for what records can't show: requests that haven't ended, tailgate's own upkeep, promises that
are being broken, and a cache that has become dearer.
"""

from monitoring import cache_alerts
from monitoring.promql import INCIDENT_INFO, LAST_LOOK, once, total
from monitoring.rule import POOL, REPLICA, SITE, Alert, Group, Recording, lines, look_up

# No label says which pod of `watch` reported it, so a restart or a second pod changes nothing.
INCIDENT = f"{SITE}, incident, cause, model, replica, app"
INCIDENT_INTERVAL = "15s"
LONGEST_GAP_MIN = 15  # for which an incident's alert outlives `watch`
CLOSED_AFTER_S = 45  # One scrape that lacks the incident may only have been ingested in part.
LONGEST_PAUSE_MIN = 2  # between two looks of `watch`
REMEMBERED = "1h"  # for so long, the alert on a `watch` that has gone names its installation
LARGEST_BACKLOG = 1000  # records

CLASS = f"{SITE}, class"
FEWEST_MISSES = 10  # A few among few requests are no trend.
# The burn rate, a long window that shows that it matters, and a short one that it still goes on.
FAST_BURNS = ((14.4, "1h", "5m"), (6, "6h", "30m"))
SLOW_BURNS = ((3, "1d", "2h"), (1, "3d", "6h"))
BURN_WINDOWS = ("5m", "30m", "1h", "2h", "6h", "1d", "3d")

_GAP = f"{LONGEST_GAP_MIN}m"
_COUNT = '{{ $value | printf "%.0f" }}'
_BURNS = 'Class <class> spends its error budget {{ $value | printf "%.1f" }} times too fast.'
_UPKEEP = 'kind=~"discovery_failed|settings_rejected|warmup_failed"'
_CHECK = "tailgate check"
_REPORT = "tailgate report --since 1h"
_LATEST = "tailgate find --around now --window 10m"


def _open_incidents() -> str:
    """An incident is open until a `watch` has looked again, well after it was last reported.

    So its alert ends soon after it closes, but not because `watch` is away.
    """
    scraped = f"timestamp({INCIDENT_INFO})"
    last_reported = f"{scraped} or max_over_time({scraped}[{_GAP}:{INCIDENT_INTERVAL}])"
    return lines(
        f"{once(last_reported, INCIDENT)} + {CLOSED_AFTER_S}",
        f"> on ({SITE}) group_left ()",
        once(f"max_over_time({LAST_LOOK}[{REMEMBERED}])", SITE),
    )


def _of_incident(label: str) -> str:
    query = f"last_over_time({INCIDENT_INFO}{{}}[{REMEMBERED}])"
    return look_up(query, "incident, cause", f'label "{label}"')


def _counted(what: str, window: str) -> str:
    return total(CLASS, f"increase(tailgate_slo_{what}_total[{window}])")


def _burn_rate(window: str) -> Recording:
    expr = lines(
        _counted("missed", window),
        f"/ ({_counted('requests', window)} > 0)",
        f"/ (1 - {once('tailgate_slo_target_ratio', CLASS)})",
    )
    return Recording(f"tailgate:slo_burn_rate:{window}", expr)


def _burning(burns: tuple[tuple[float, str, str], ...]) -> str:
    return "\nor ".join(
        lines(
            f"({_burn_rate(long).name} > {rate} and {_burn_rate(short).name} > {rate}",
            f"  and {_counted('missed', long)} >= {FEWEST_MISSES})",
        )
        for rate, long, short in burns
    )


def _burning_in_words(burns: tuple[tuple[float, str, str], ...]) -> str:
    ways = ", or ".join(f"{rate}x over {long}" for rate, long, _ in burns)
    return f"A class in `slos` spends its error budget faster than {ways}."


INCIDENTS = (
    Alert(
        "TailgateIncident",
        "page",
        _open_incidents(),
        hold=None,
        summary=f"<cause> since {_of_incident('since')}: {_of_incident('summary')}.",
        meaning="`watch` has found a fault that harms requests.",
        command=_REPORT,
        advice="The alert's `link` leads to the evidence and to the requests that were harmed. "
        "Apply its `fix`.",
        annotations={
            # Most receivers show only the summary and the description.
            "description": " ".join(map(_of_incident, ("fix", "gain", "link"))),
            **{label: _of_incident(label) for label in ("fix", "gain", "link")},
        },
    ),
)

FLEET = (
    Alert(
        "TailgateWatchStopped",
        "page",  # Without `watch`, nothing else would page if every request failed.
        lines(
            f"time() - {once(f'max_over_time({LAST_LOOK}[{REMEMBERED}])', SITE)}"
            f" > {LONGEST_PAUSE_MIN} * 60",
            f"or absent_over_time({LAST_LOOK}[{REMEMBERED}])",
        ),
        # Long enough for a new node, and over before an incident's alert lapses.
        hold="10m",
        summary="tailgate watch has stopped looking, so no incident will be reported.",
        meaning=f"`watch` hasn't read the records for {LONGEST_PAUSE_MIN} minutes, or it isn't "
        "scraped.",
        command=_LATEST,
        advice="If the command fails, mend the database. Otherwise check that `watch` runs and is "
        "scraped, and read its log.",
    ),
    Alert(
        "TailgateReplicaFrozen",
        "page",
        lines(
            total(REPLICA, "last_over_time(tailgate_stalled_streams[2m])") + " > 0",
            f"and {once('increase(tailgate_engine_generated_tokens_total[2m])', REPLICA)} == 0",
        ),
        hold="2m",
        summary=f"Replica <replica> of pool <pool> gives no tokens while {_COUNT} streams wait.",
        meaning="Streams are silent, and the engine makes no tokens. `watch` sees such requests "
        "only once they end.",
        command=f"{_LATEST} --replica <replica>",
        advice="Restart the pod, even if it still answers `/health`.",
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
        summary=f"Pool <pool> has no healthy replica, as seen by {_COUNT} of the gateways.",
        meaning="A gateway has no healthy replica in a pool.",
        command=_CHECK,
        advice="It says why each replica can't be used. If it finds none, check the Service's "
        "name and the gateway's Role.",
    ),
    Alert(
        "TailgateTelemetryDropped",
        "ticket",
        total(f"{SITE}, kind", "increase(tailgate_dropped_total[15m])") + " > 0",
        hold="5m",
        summary=f"The <kind> of {_COUNT} requests were dropped in 15 minutes.",
        meaning="A gateway lost records, spans or log lines. Requests are served as usual.",
        command=_CHECK,
        advice="Look for a full disk, a collector that is down, or a log that nothing reads.",
    ),
    Alert(
        "TailgateSpansMissing",
        "ticket",
        once("last_over_time(tailgate_otlp_engines_missing_spans[2m])", SITE) + " > 0",
        hold="10m",
        summary=f"tailgate watch gets few or no spans from {_COUNT} of the engines.",
        meaning="`watch` gets spans for under half of an engine's requests.",
        command=_LATEST,
        advice="The log of `watch` names the engine. Check its `--otlp-traces-endpoint`, its "
        "token and its sampler.",
    ),
    Alert(
        "TailgateSpoolBacklog",
        "ticket",
        once("min_over_time(tailgate_spool_backlog_records[5m])", f"{SITE}, instance")
        + f" > {LARGEST_BACKLOG}",
        hold="10m",
        summary=f"{_COUNT} records of gateway <instance> wait for PostgreSQL.",
        meaning=f"Over {LARGEST_BACKLOG:,} of a gateway's records wait for PostgreSQL.",
        command=_CHECK,
        advice="Keep the gateway's volume until they have been sent, because it holds the only "
        "copy.",
    ),
    Alert(
        "TailgateUpkeepFailed",
        "ticket",
        total(f"{POOL}, kind", f"increase(tailgate_fleet_events_total{{{_UPKEEP}}}[30m])") + " > 0",
        hold="5m",
        summary="A gateway reported <kind>"
        '{{ if ne $labels.pool "none" }} for pool <pool>{{ end }}.',
        meaning="Discovery or a warm-up failed, or new settings were rejected. The gateway goes "
        "on with what it had.",
        command=_CHECK,
        advice="Mend rejected settings soon, because a new pod won't start with them.",
    ),
    Alert(
        "TailgateMetricsAbsent",
        "ticket",
        # A `watch` that takes spans needs no gateway.
        "absent(tailgate_dropped_total) and absent(tailgate_otlp_spans_total)",
        hold="10m",
        summary="No gateway's metrics arrive.",
        meaning="Prometheus scrapes neither a gateway nor a `watch` that takes spans.",
        command=_CHECK,
        advice="If the gateways run, check that the NetworkPolicy lets Prometheus reach port 9464.",
    ),
)

SLOS: tuple[Alert | Recording, ...] = (
    *map(_burn_rate, BURN_WINDOWS),
    Alert(
        "TailgateSLOFastBurn",
        "page",
        _burning(FAST_BURNS),
        hold="2m",
        summary=_BURNS,
        meaning=_burning_in_words(FAST_BURNS),
        command=_REPORT,
        advice="If the verdict is `workload`, prompts or answers have outgrown the objective.",
    ),
    Alert(
        "TailgateSLOSlowBurn",
        "ticket",
        _burning(SLOW_BURNS),
        hold="1h",
        summary=_BURNS,
        meaning=_burning_in_words(SLOW_BURNS),
        command="tailgate report --since 1d",
        advice="If the fleet is healthy, this hardware can't meet the objective.",
    ),
)

GROUPS = (
    Group("tailgate-incidents", INCIDENTS, INCIDENT_INTERVAL),
    Group("tailgate-fleet", FLEET),
    Group("tailgate-cache", cache_alerts.RULES),
    Group("tailgate-slo", SLOS),
)
