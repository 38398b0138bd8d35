"""When the alerts on `watch` and its incidents fire, and for how long."""

from monitoring.promql import INCIDENT_INFO, LAST_LOOK
from tests.monitoring.scenarios import STALE, Case, series

INCIDENT, STOPPED = "TailgateIncident", "TailgateWatchStopped"
FOREVER = float("inf")
PLACE = {"incident": "4f2a", "cause": "slow_replica", "model": "m", "replica": "a"}
TEXTS = {
    "fix": "Add a to routing.exclude.",
    "gain": "Without the fault, P99 falls from 9.7 s to about 4.0 s.",
    "link": "http://localhost:8090/incidents/4f2a",
}
SAID = TEXTS | {"since": "2026-03-02 03:12 UTC", "summary": "replica a is 3 times slower"}


def watch(pod="first", runs=(0, FOREVER), shows=None, looks=(0, FOREVER), gone=STALE, **labels):
    """Its series. Each period is a pair of minutes, and it shows an incident in one of them.

    A series that has ended is `gone`: stale in Prometheus, and None in Managed Prometheus.
    """

    def while_within(period, value):
        first, end = max(period[0], runs[0]), min(period[1], runs[1])
        return lambda m: value(m) if first <= m < end else gone if m == end else None

    def last_look(minute):
        return 0 if minute < looks[0] else 60 * min(minute, looks[1]) - 5

    made = series(LAST_LOOK, while_within(runs, last_look), [pod])
    if shows:
        made += series(INCIDENT_INFO, while_within(shows, lambda _: 1), [pod], **PLACE | SAID)
    for one in made:
        one.labels |= labels
    return made


def fires(story, inputs, minutes):
    summary = "slow_replica since 2026-03-02 03:12 UTC: replica a is 3 times slower."
    annotations = TEXTS | {"description": " ".join(TEXTS.values())}
    return Case(INCIDENT, story, inputs, summary, PLACE, annotations, only_in=minutes)


def stopped(story, inputs, **more):
    summary = "tailgate watch has stopped looking, so no incident will be reported."
    return Case(STOPPED, story, inputs, summary, **more)


CASES = [
    fires("from its first scrape to its last", watch(shows=(5, 12)), range(5, 12)),
    fires("also where series don't go stale", watch(shows=(5, 12), gone=None), range(5, 12)),
    fires(
        "once, across a restart whose first looks fail",
        watch(runs=(0, 8), shows=(5, 20))
        + watch("second", runs=(11, FOREVER), shows=(14, 20), looks=(14, FOREVER)),
        range(5, 20),
    ),
    fires(
        "once, while two pods show it",
        watch(runs=(0, 10), shows=(5, 20)) + watch("second", runs=(7, FOREVER), shows=(7, 20)),
        range(5, 20),
    ),
    fires(
        "not again when watch restarts just after it closed",
        watch(runs=(0, 13), shows=(5, 12)) + watch("second", (17, FOREVER), looks=(18, FOREVER)),
        range(5, 12),
    ),
    fires(
        "for a quarter of an hour after watch has gone, whatever others do",
        watch(runs=(0, 8), shows=(5, 20)) + watch("other", namespace="other"),
        range(5, 23),
    ),
    Case(INCIDENT, "a healthy fleet", watch()),
    stopped("its looks fail", watch(looks=(0, 10)), not_before=21),
    stopped("it has never looked", watch(looks=(FOREVER, FOREVER)), not_before=11),
    stopped(
        "it has gone, and another installation's runs",
        watch(runs=(0, 10)) + watch("other", namespace="other"),
        not_before=20,
    ),
    stopped("it was never scraped", series("up", 1), has_site=False),
    Case(
        STOPPED, "a restart", watch(runs=(0, 10)) + watch("second", (11, FOREVER), looks=(13, 99))
    ),
    Case(
        STOPPED,
        "one of two pods can't look",
        watch() + watch("second", looks=(FOREVER, FOREVER)),
    ),
]
