"""The error and the speed of `tailgate plan`.

`record` plays workloads on paced vLLM: each on three replicas, on two, and up to three times as
fast. `score` plans from the first of those runs alone, and holds the plans against the others.
`gpus` does the same for other people's rate sweeps on real GPUs. `speed` plans a simulated hour.
"""

import json
import math
import re
import resource
import subprocess
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median

import polars as pl

from benchmarks.plan.recording import DONE, REPLICAS, RUNS, WORKLOADS, folder_of, record
from benchmarks.plan.simulated import records_of
from benchmarks.processes import TAILGATE_COMMAND, BrokenRun, Processes, clean_environment
from benchmarks.results import print_table, progress, target
from benchmarks.vllm.engines import start_servers
from benchmarks.vllm.recording import SOURCES
from benchmarks.vllm.traffic import App, app_calls, arrivals
from tailgate.config import Settings, Slos
from tailgate.frame import SECONDS, SYNTHETIC
from tailgate.plan.planner import make_plan
from tailgate.plan.replay import Replay, peak_of
from tailgate.report.contents import as_builtin
from tailgate.report.plan import Question
from tailgate.sim import EngineConfig
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore

_JUDGED = [(name, at) for name in ("ttft_ms", "total_ms") for at in ("p50", "p95")]
_HEADINGS = [f"{name.removesuffix('_ms')} {at}" for name, at in _JUDGED]
_CHANGES = ((REPLICAS - 1, 1), (REPLICAS, 1.5))
_MOST_ERROR, _MOST_KNEE_ERROR, _LONGEST_S = 0.2, 0.15, 60
_SWEEP = re.compile(r"(.+)-([\d.]+)qps\.csv")
_HOUR_OF_APPS = (
    App("support", 3, 800, 120, 150, answer_sigma=0.6, follow_ups=0.7, templates=3),
    App("search", 2, 400, 2500, 120, templates=2, streamed=0.5),
    App("agent", 1, 5000, 400, 80, follow_ups=0.85),
)


def add_arguments(parser):
    steps = parser.add_subparsers(required=True)
    recording, scoring, gpus, speed = map(steps.add_parser, ("record", "score", "gpus", "speed"))
    for step, action in ((recording, _record), (scoring, _score), (gpus, _gpus), (speed, _speed)):
        step.add_argument("folder", type=Path)
        step.set_defaults(action=action)
    recording.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    recording.add_argument("--traces", type=Path, help="a folder with the public traces")
    scoring.add_argument("--source", choices=SOURCES, default="gateway")
    speed.add_argument("--rate", type=float, default=20, help="requests a second")


async def run(options):
    return await options.action(options)


async def _record(options):
    with Processes() as processes:
        servers = await start_servers(processes, "stock", REPLICAS)
        for name in options.workloads:
            if WORKLOADS[name].trace and not options.traces:
                progress(f"Skipped without --traces: {name}")
                continue
            await record(WORKLOADS[name], servers, options.folder.resolve() / name, options.traces)
    return []


def _tailgate(*arguments):
    command = [*TAILGATE_COMMAND, *map(str, arguments)]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    if done.returncode:
        raise BrokenRun(f"{command} failed:\n{done.stderr}")
    return done.stdout


def _plan(store, **question):
    """In this process, as starting a command for each would double the time."""
    plan = make_plan(RecordStore(str(store)), Selection(), Question(**question), Settings())
    (model,) = as_builtin(plan)["models"]
    return model


def _real(store):
    frame = RecordStore(str(store)).frame(Selection()).filter(~SYNTHETIC)
    return Replay(frame.with_columns(at_s=SECONDS, upload_ms=pl.lit(0.0)))


def _held_against(plan, store):
    """For each judged time: the plan's relative error, and whether the truth is in its range."""
    real = _real(store).times(Slos())
    for name, at in _JUDGED:
        truth = getattr(getattr(real, name), at)
        yield plan[name][at] / truth - 1, plan["low"][name][at] <= truth <= plan["high"][name][at]


def _shown(judged):
    return [f"{error:+.0%}{'' if inside else ' *'}" for error, inside in judged]


def _print_errors(head, rows, judged):
    print_table([*head, *_HEADINGS], rows)
    inside = sum(inside for _, inside in judged)
    print(f"\n* is outside the plan's range. {inside} of {len(judged)} are inside.\n")


async def _score(options):
    folders = [
        folder
        for folder in sorted(options.folder.iterdir())
        if all((folder_of(folder, *each) / DONE).exists() for each in RUNS)
    ]
    if not folders:
        raise BrokenRun(f"{options.folder} holds no workload that is recorded whole")
    rows, knees, judged, targets = [], [], [], []
    for folder in folders:
        stores = {each: folder_of(folder, *each) / SOURCES[options.source] for each in RUNS}
        errors = []
        for replicas, traffic in RUNS:
            plan = _plan(stores[RUNS[0]], replicas=replicas, traffic=traffic)
            own = list(_held_against(plan, stores[replicas, traffic]))
            rows.append([folder.name, replicas, f"{traffic:g}", *_shown(own)])
            judged += own if (replicas, traffic) != RUNS[0] else ()
            errors += [abs(error) for error, _ in own if (replicas, traffic) in _CHANGES]
            if (replicas, traffic) == RUNS[0]:
                planned = plan["knee"]["traffic"] if plan["knee"] else math.nan
        sweep = {each[1]: _real(stores[each]).power for each in RUNS if each[0] == REPLICAS}
        real = peak_of(list(sweep), list(sweep.values())) or math.nan
        knees.append([folder.name, planned, real])
        off = abs(planned / real - 1)
        goal = f"{folder.name}: a replica fewer and 1.5 times the traffic within {_MOST_ERROR}"
        targets.append(target(goal, max(errors), max(errors) <= _MOST_ERROR))
        goal = f"{folder.name}: the knee within {_MOST_KNEE_ERROR}"
        targets.append(target(goal, off, off <= _MOST_KNEE_ERROR))
    _print_errors(["workload", "replicas", "traffic"], rows, judged)
    print_table(["workload", "planned knee", "real knee"], knees)
    return targets


async def _gpus(options):
    """Each run of a sweep is planned from the run before it, and from the lightest."""
    sweeps = defaultdict(dict)
    for file in options.folder.iterdir():
        if named := _SWEEP.fullmatch(file.name):
            sweeps[named[1]][float(named[2])] = file
    if not sweeps:
        raise BrokenRun(f"{options.folder} holds no files like NAME-2qps.csv")
    rows, judged = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for name, files in sorted(sweeps.items()):
            stores = {rate: Path(scratch, f"{name}-{rate}.db") for rate in files}
            for rate, file in files.items():
                _tailgate("import", file, "--records", stores[rate])
            lightest, *others = rates = sorted(files)
            had = int(named[1]) if (named := re.search(r"(\d)replicas", name)) else None
            for seen, asked in sorted({*pairwise(rates), *((lightest, rate) for rate in others)}):
                plan = _plan(stores[seen], traffic=asked / seen, had_replicas=had)
                own = list(_held_against(plan, stores[asked]))
                was, then = (_state(stores[rate]) for rate in (seen, asked))
                rows.append([name, f"{seen:g} to {asked:g}", f"{was} to {then}", *_shown(own)])
                judged[f"{was} to {then}"].append(own)
    everything = [each for plans in judged.values() for own in plans for each in own]
    _print_errors(["sweep", "requests a second", "engines"], rows, everything)
    print_table(
        ["median error", "plans", *_HEADINGS, "in range"],
        [
            [
                kind,
                len(plans),
                *(f"{median(abs(e) for e, _ in one):.0%}" for one in zip(*plans, strict=True)),
                f"{sum(inside for own in plans for _, inside in own)} of {4 * len(plans)}",
            ]
            for kind, plans in judged.items()
        ],
    )
    return []


def _state(store):
    return "overloaded" if _real(store).table["ttft_ms"].quantile(0.9) >= 5000 else "healthy"


async def _speed(options):
    options.folder.mkdir(parents=True, exist_ok=True)
    store = options.folder / f"hour-at-{options.rate:g}.db"
    if not store.exists():
        random, calls = Random(0), []
        # Conversations end with their minute, or each would stay open for the whole hour.
        for start_s in range(0, 3600, 60):
            times = arrivals(random, options.rate, start_s, start_s + 60)
            calls += app_calls(random, _HOUR_OF_APPS, times)
        records = records_of(calls, EngineConfig(block_size=256), replicas=4)
        RecordStore(str(store)).add(list(records))
    began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    flags = ("--replicas", 3, "--traffic", 1.2, "--slo", "ttft=1s", "--json")
    (plan,) = json.loads(_tailgate("plan", "--records", store, *flags))["models"]
    took_s, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    row = [plan["requests"], took_s, cpu_s, after.ru_maxrss / 1e3]
    print_table(["requests", "seconds", "of CPU", "MB"], [row])
    return [target(f"An hour is planned within {_LONGEST_S} s", took_s, took_s <= _LONGEST_S)]
