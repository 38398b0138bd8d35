"""How soon `tailgate watch` opens and closes the incident of each fault, under steady traffic.

One `watch` reads the gateway's store, and another has vLLM's spans alone. An incident is open while
its series of `tailgate_incident` is 1. Real Prometheus and Alertmanager pass on those of the first.
"""

import asyncio
import json
from dataclasses import asdict, dataclass
from random import Random

from benchmarks.processes import Processes, metric_samples
from benchmarks.results import print_table, progress, target
from benchmarks.vllm import trials
from benchmarks.vllm.alerting import start_alerting
from benchmarks.vllm.engines import start_servers
from benchmarks.vllm.recording import SOURCES, Run
from benchmarks.vllm.scoring import place_known_to
from benchmarks.vllm.traffic import draw_app
from benchmarks.vllm.trials import Fault, Trial

REPLICAS, RATE = 3, 8
OPENS_WITHIN_S, CLOSES_WITHIN_S = 60, 120
HEALTHY_S, FAULT_S, RECOVERY_S = 120, 60, 135
SLOWDOWN, FROZEN_S = 3, 12
SIGHTINGS = "incidents.json"
_LOOK_EVERY_S = 1


def _slow_replica(trial, random):
    (onset_s, end_s), replica = trial.window(), random.randrange(REPLICAS)
    paces = [(onset_s, replica, SLOWDOWN, 0), (end_s, replica, 1, 0)]
    return Fault(["slow_replica"], onset_s, end_s, {"slowdown": SLOWDOWN}, replica, paces=paces)


def _stall(trial, random):
    (onset_s, _), replica = trial.window(), random.randrange(REPLICAS)
    size, paces = {"frozen_s": FROZEN_S}, [(onset_s, replica, 1, FROZEN_S)]
    return Fault(["stall"], onset_s, onset_s + FROZEN_S, size, replica, paces=paces)


FAULTS = {
    "slow_replica": _slow_replica,
    "stall": _stall,
    "cache_miss": trials.cache_miss,
    "prefill_interference": trials.prefill_interference,
    "fleet_slowdown": trials.fleet_slowdown,
    "replica_overload": trials.replica_overload,
}


class Shift(Trial):
    """A long trial on stock flags, in which faults follow each other with healthy time between."""

    def __init__(self, seed, names):
        self.seed, self.random, self.staged = seed, Random(seed), "shift"
        self.build, self.replicas, self.rate = "stock", REPLICAS, RATE
        self.streamed, self.trace = 1, None
        self.duration_s = HEALTHY_S + len(names) * (FAULT_S + RECOVERY_S)
        kinds = {"payments": "agent", "search": "retrieval", "support": "chat"}
        self.apps = [draw_app(self.random, kind, name, 1) for name, kind in kinds.items()]
        self.calls = self.traffic(RATE, 0, self.duration_s)
        self._draw_pace(trials.fleet_overload)
        self.faults = []
        for name in names:
            self.faults.append(fault := FAULTS[name](self, self.random))
            self.calls = fault.calls or self.calls
        paces = [pace for fault in self.faults for pace in fault.paces]
        self.fault = Fault([], 0, self.duration_s, {}, paces=paces)

    def window(self, *_):
        onset_s = HEALTHY_S + len(self.faults) * (FAULT_S + RECOVERY_S)
        return onset_s, onset_s + FAULT_S


@dataclass
class Sighting:
    """An incident, with the times at which it was first seen open and then closed."""

    labels: dict
    opened_s: float
    closed_s: float | None = None


async def run(options):
    """Plays the faults, unless the folder has their sightings, and judges those."""
    if not (path := options.folder / SIGHTINGS).exists():
        shift = Shift(options.seed, options.faults)
        with Processes() as processes:
            servers = await start_servers(processes, shift.build, REPLICAS)
            await play(shift, servers, options.folder.resolve())
    played, targets = json.loads(path.read_text()), []
    print(f"The host held the sender up for {played['host_lag_s']:.2f} s at worst.")
    for source, seen in played["sightings"].items():
        rows, verdicts = judge(source, played["faults"], [Sighting(**each) for each in seen])
        print(f"\nFrom the {source}:\n")
        print_table(("staged", "called", "opened after (s)", "closed after (s)"), rows)
        targets += verdicts
    rows, verdict = judge_pages(played["faults"], [Sighting(**each) for each in played["pages"]])
    print("\nThrough Prometheus and Alertmanager:\n")
    print_table(("staged", "notified after (s)", "summary"), rows)
    return [*targets, verdict]


async def play(shift, servers, folder):
    with Run(shift, shift.fault, servers, folder) as run:
        await run.set_up()
        ports = {"gateway": await run.watch(SOURCES["gateway"]), "spans": run.intake}
        sightings, pages = {source: [] for source in ports}, []
        await start_alerting(
            run, ports["gateway"], lambda words: pages.append(Sighting(words, run.now_s()))
        )
        async with asyncio.TaskGroup() as group:
            playing = group.create_task(run.play())
            while not (await asyncio.wait([playing], timeout=_LOOK_EVERY_S))[0]:
                for source, port in ports.items():
                    await _look(port, sightings[source], run.now_s)
        await run.stop()
    faults = [
        {key: getattr(fault, key) for key in ("causes", "onset_s", "end_s", "size")}
        | {"place": run.place_of(fault)}
        for fault in shift.faults
    ]
    facts = {"seed": shift.seed, "started": run.moment(0), "host_lag_s": run.host_lag_s}
    played = facts | {"faults": faults, "sightings": sightings, "pages": pages}
    (folder / SIGHTINGS).write_text(json.dumps(played, indent=1, default=asdict) + "\n")


async def _look(port, sightings, now_s):
    samples = await metric_samples(port, "tailgate_incident{")
    now_open = [sample.labels for sample in samples if sample.value]
    were_open = [seen for seen in sightings if seen.closed_s is None]
    for seen in were_open:
        if seen.labels not in now_open:
            seen.closed_s = now_s()
    for labels in now_open:
        if all(seen.labels != labels for seen in were_open):
            sightings.append(Sighting(labels, now_s()))
            progress(f"{now_s():.0f} s: port {port} has opened {labels}")


def judge(source, faults, sightings):
    """Rows and targets."""
    rows, extra, opened, closed = [], list(sightings), 0, 0
    for fault in faults:
        staged = fault["causes"][0]
        if not (seen := _first_to_name(fault, source, extra)):
            rows.append((staged, "MISSED", "", ""))
            continue
        extra.remove(seen)
        opens_s = seen.opened_s - fault["onset_s"]
        closes_s = (seen.closed_s or float("inf")) - fault["end_s"]
        opened += opens_s <= OPENS_WITHIN_S
        closed += 0 <= closes_s <= CLOSES_WITHIN_S
        rows.append((staged, _named(seen), opens_s, closes_s))
    rows += [(f"extra, at {seen.opened_s:.0f} s", _named(seen), "", "") for seen in extra]
    goals = {
        f"opens within {OPENS_WITHIN_S} s, with its cause and place": opened,
        f"closes within {CLOSES_WITHIN_S} s of the end": closed,
    }
    count = len(faults)
    targets = [
        target(f"{source}: {goal}", f"{n} of {count}", n == count) for goal, n in goals.items()
    ]
    return rows, [*targets, target(f"{source}: no other incident", len(extra), not extra)]


def judge_pages(faults, pages):
    """Rows and a target."""
    found = [(fault, _first_to_name(fault, "gateway", pages)) for fault in faults]
    rows = [
        (fault["causes"][0], page.opened_s - fault["onset_s"], page.labels["summary"])
        for fault, page in found
        if page
    ]
    goal = "a notification holds the cause and place"
    return rows, target(goal, f"{len(rows)} of {len(faults)}", len(rows) == len(faults))


def _first_to_name(fault, source, sightings):
    place = place_known_to(source, fault["place"])
    right = (
        seen
        for seen in sightings
        if fault["onset_s"] <= seen.opened_s < fault["end_s"] + RECOVERY_S
        and seen.labels["cause"] in fault["causes"]
        and place.items() <= seen.labels.items()
    )
    return next(right, None)


def _named(seen):
    return " ".join(filter(None, (seen.labels[key] for key in ("cause", "replica", "app"))))
