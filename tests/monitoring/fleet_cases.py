"""When the alerts on replicas and gateways fire, and when they must not."""

from tests.monitoring.scenarios import GATEWAYS, Case, changes, engine, series

POOL = {"pool": "qwen"}
A = POOL | {"replica": "a"}


def silent(streams, tokens):
    stalled = series("tailgate_stalled_streams", streams, GATEWAYS, **A)
    return stalled + engine("generated_tokens_total", tokens)


def health(gateways=GATEWAYS, **healthy):
    made = series("tailgate_queued_requests", 0, gateways, **POOL)
    for name, value in healthy.items():
        made += series("tailgate_replica_healthy", value, gateways, **POOL, replica=name)
    return made


def events(kind, pool="qwen"):
    return series("tailgate_fleet_events_total", changes(0, 10, 1, 11), pool=pool, kind=kind)


def cases(alert, summary, labels, fires, quiet, command=None, **more):
    annotations = {"command": command} if command else {}
    return [
        *(Case(alert, *story, summary, labels, annotations, **more) for story in fires.items()),
        *(Case(alert, *story) for story in quiet.items()),
    ]


CASES = [
    *cases(
        "TailgateReplicaFrozen",
        "Replica a of pool qwen gives no tokens while 6 streams wait.",
        A,
        fires={"no token for anyone": silent(3, changes(900, 10, 0))},
        quiet={"others get tokens": silent(3, 900), "idle": silent(0, 0)},
        command="tailgate find --around now --window 10m --replica 'a'",
        not_before=10,
    ),
    *cases(
        "TailgateNoHealthyReplica",
        "Pool qwen has no healthy replica, as seen by 1 of the gateways.",
        POOL,
        fires={
            "all are down": health(GATEWAYS[:1], a=0, b=0),
            "the last has left": health(GATEWAYS[:1], a=changes(1, 24, None)),
            "one gateway is cut off": health(GATEWAYS[:1], a=0) + health(GATEWAYS[1:], a=1),
        },
        quiet={"one is left": health(a=0, b=1), "a short restart": health(a=changes(1, 9, 0, 11))},
    ),
    *cases(
        "TailgateTelemetryDropped",
        "The spans of 30 requests were dropped in 15 minutes.",
        {"kind": "spans"},
        fires={"spans": series("tailgate_dropped_total", 2, kind="spans")},
        quiet={"nothing": series("tailgate_dropped_total", 0, kind="spans")},
    ),
    *cases(
        "TailgateSpansMissing",
        "tailgate watch gets few or no spans from 2 of the engines.",
        {},
        fires={"a wrong token": series("tailgate_otlp_engines_missing_spans", 2)},
        quiet={"a restart": series("tailgate_otlp_engines_missing_spans", changes(0, 9, 2, 14))},
    ),
    *cases(
        "TailgateSpoolBacklog",
        "5000 records of gateway tailgate-0 wait for PostgreSQL.",
        {"instance": "tailgate-0"},
        fires={"it stays": series("tailgate_spool_backlog_records", 5000)},
        quiet={"it drains": series("tailgate_spool_backlog_records", changes(9, 5, 5000, 12))},
    ),
    *cases(
        "TailgateUpkeepFailed",
        "A gateway reported discovery_failed for pool qwen.",
        POOL | {"kind": "discovery_failed"},
        fires={"discovery": events("discovery_failed")},
        quiet={"a replica joins": events("joined")},
    ),
    Case(
        "TailgateUpkeepFailed",
        "settings",
        events("settings_rejected", "none"),
        "A gateway reported settings_rejected.",
        {"pool": "none", "kind": "settings_rejected"},
    ),
    *cases(
        "TailgateMetricsAbsent",
        "No gateway's metrics arrive.",
        {},
        fires={"only others are scraped": series("up", 1)},
        quiet={
            "an idle gateway": series("tailgate_dropped_total", 0, kind="records"),
            "watch alone": series("tailgate_otlp_spans_total", 0, result="stored"),
        },
        has_site=False,
    ),
]
