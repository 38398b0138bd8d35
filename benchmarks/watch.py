"""`tailgate watch` on a virtual clock: its false alarms in a healthy week, and its CPU at scale.

Records enter a real store as their requests end, so each look lacks those that are still open.
"""

import math
import tempfile
import time
from collections import deque
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from random import Random

import msgspec

from benchmarks.processes import BrokenRun
from benchmarks.results import print_table, progress, target
from benchmarks.trials import is_healthy
from benchmarks.trials.gateway import EPOCH, VirtualGateway
from benchmarks.trials.healthy import QUIRKS
from benchmarks.trials.world import Shape, draw_world
from tailgate.report.hours import digest_finished_hours
from tailgate.store.records import RecordStore
from tailgate.watch.service import LOOK_EVERY_S
from tailgate.watch.watcher import Watcher

_DAY_S, _HOUR = 86400, timedelta(hours=1)
_NIGHT, _WEEKEND = 0.04, 0.3  # of the peak's traffic
_PEAK_RATES = 0.6, 1.2  # requests a second; a busier week takes too long to simulate
_CHECKED_CALLS = 2000
_LOOKS_TIMED = 12


def add_arguments(parser):
    parser.add_argument("--days", type=float, default=7, help="from Monday at 09:00")
    parser.add_argument("--fleets", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument(
        "--every",
        type=float,
        default=LOOK_EVERY_S,
        help="seconds between looks that find nothing new, up to 120; more may miss some",
    )
    parser.add_argument("--rate", type=int, default=300, help="requests a second; 0 skips that")
    parser.add_argument("--minutes", type=float, default=20, help="of records at that rate")
    parser.add_argument("--postgres", metavar="URL", help="an empty database to time as well")


def run(options):
    targets = []
    with tempfile.TemporaryDirectory() as folder:
        if options.fleets:
            targets.append(_false_alarms(Path(folder), options))
        urls = {"SQLite": f"{folder}/busy.db", "PostgreSQL": options.postgres}
        for name, url in urls.items():
            if url and options.rate:
                cores = _cores(RecordStore(url), options.rate, options.minutes)
                goal = f"cores at {options.rate} requests a second on {name}, at most 0.5"
                targets.append(target(goal, cores, cores <= 0.5))
    return targets


def replay(records, store, every_s=LOOK_EVERY_S):
    """Yields the watcher and the time after each look. The looks speed up for a new finding."""
    waiting, watcher = deque(sorted(records, key=_end)), Watcher(store)
    now, last = _end(waiting[0]), _end(waiting[-1])
    while now < last:
        may_open = len(watcher.sightings) > sum(not each.closed_at for each in watcher.incidents)
        now += timedelta(seconds=LOOK_EVERY_S if may_open else every_s)
        ended = []
        while waiting and _end(waiting[0]) <= now:
            ended.append(waiting.popleft())
        store.add(ended)
        watcher.look(now)
        yield watcher, now


def _end(record):
    return record.started_at + timedelta(milliseconds=record.total_ms)


def _false_alarms(folder, options):
    rows = []
    for seed in range(options.first_seed, options.first_seed + options.fleets):
        quirk, records = healthy_days(seed, options.days)
        store = RecordStore(str(folder / f"{seed}.db"))
        looks = sum(1 for _ in replay(records, store, options.every))
        for each in (incidents := store.incidents()):
            progress(f"fleet {seed}, {each.began:%a %H:%M}: {each.summary}")
        rows.append((seed, quirk, f"{len(records):,}", f"{looks:,}", len(incidents)))
    print_table(("fleet", "traffic", "requests", "looks", "incidents"), rows)
    weekly = sum(row[-1] for row in rows) / (options.fleets * options.days / 7)
    return target("incidents in a healthy week, at most 1", weekly, weekly <= 1)


def healthy_days(seed, days):
    """A random fleet that is healthy at its peak, by the engines' own truth."""
    quirk, rng = list(QUIRKS)[seed % len(QUIRKS)], Random(seed)
    count = _CHECKED_CALLS + round(_PEAK_RATES[1] * _DAY_S * days)
    while True:
        chosen = rng.getrandbits(32)
        small = draw_world(Random(chosen), Shape(replicas=(2, 6)), _CHECKED_CALLS)
        if not _PEAK_RATES[0] <= _CHECKED_CALLS / small.period_s <= _PEAK_RATES[1]:
            continue
        world = draw_world(Random(chosen), Shape(replicas=(2, 6)), count)
        QUIRKS[quirk](rng, world)
        peak = replace(world, calls=world.calls[:_CHECKED_CALLS])
        if is_healthy(VirtualGateway(peak, rough=True).run()):
            break
    calls = (call for call in world.calls if call.at < days * _DAY_S)
    world.calls = [call for call in calls if rng.random() < _share_of_peak(call.at)]
    return quirk, VirtualGateway(world).run().records()


def _share_of_peak(seconds):
    moment = EPOCH + timedelta(seconds=seconds)
    hour = moment.hour + moment.minute / 60
    daylight = max(0, math.sin(math.pi * (hour - 6) / 15)) ** 2
    return _NIGHT + (1 - _NIGHT) * daylight * (_WEEKEND if moment.weekday() >= 5 else 1)


def _cores(store, rate, minutes):
    """Its looks, and the digest of each finished hour. The database's own CPU is not counted."""
    world = draw_world(Random(1), Shape(replicas=(8, 8), busy=(6, 8)), _CHECKED_CALLS)
    world.config = replace(world.config, per_request_metrics=False, prompt_tokens_details=False)
    pattern = VirtualGateway(world).run().records()
    store.add([_copied(pattern[0], 0xFFFFFF, 0, -_HOUR)])  # A store's first hour gets no digest.
    copies = math.ceil(rate * world.period_s / len(pattern))
    for turn in range(math.ceil(60 * minutes / world.period_s)):
        later = timedelta(seconds=turn * world.period_s)
        for copy in range(copies):
            store.add([_copied(record, turn, copy, later) for record in pattern])
    requests = sum(store.count_by_hour(None, None).values())

    watcher, last = Watcher(store), EPOCH + timedelta(minutes=minutes)
    began = time.process_time()
    for left in reversed(range(_LOOKS_TIMED)):
        watcher.look(last - timedelta(seconds=left * LOOK_EVERY_S))
    look_s, began = (time.process_time() - began) / _LOOKS_TIMED, time.process_time()
    hours = math.ceil(minutes / 60)
    if digest_finished_hours(store, EPOCH + (hours + 1) * _HOUR, at_most=hours) < hours:
        raise BrokenRun("an hour got no digest")
    digest_cores = (time.process_time() - began) / requests * rate
    progress(f"a look takes {look_s:.2f} CPU seconds, and digests {digest_cores:.3f} cores")
    return look_s / LOOK_EVERY_S + digest_cores


def _copied(record, turn, copy, later):
    """The same request on another set of replicas."""
    return msgspec.structs.replace(
        record,
        record_id=f"{record.record_id[:20]}{turn:06x}{copy:06x}",
        replica=f"{record.replica}-{copy}",
        session=f"{record.session[:8]}{turn:04x}{copy:04x}",
        started_at=record.started_at + later,
    )
