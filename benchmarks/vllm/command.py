"""Trials on real vLLM, paced like a GPU.

`record` plays one blind trial for each seed into a folder of its own, and keeps those that are
there. `score` runs the report on each: on the gateway's records, and on vLLM's spans alone. Seeds
below 1000 are for tuning. `watch` plays one fault after another, and times their incidents.
`shield` compares what users feel of a fault behind tailgate and behind vllm-router.
"""

from pathlib import Path

from benchmarks.processes import BrokenRun, Processes
from benchmarks.results import progress
from benchmarks.vllm import incidents, shielding
from benchmarks.vllm.engines import BUILDS, start_servers
from benchmarks.vllm.recording import SOURCES, TRUTH, record_all
from benchmarks.vllm.scoring import print_scores, score
from benchmarks.vllm.trials import NeedsTraces, Trial


def add_arguments(parser):
    steps = parser.add_subparsers(required=True)
    actions = {"record": _record, "score": _score, "watch": incidents.run, "shield": shielding.run}
    recording, _, watching, shield = parsers = [*map(steps.add_parser, actions)]
    for step, action in zip(parsers, actions.values(), strict=True):
        step.add_argument("folder", type=Path)
        step.set_defaults(action=action)
    recording.add_argument("--first-seed", type=int, default=1000)
    recording.add_argument("--trials", type=int, default=108)
    recording.add_argument("--at-once", type=int, default=3, help="fleets side by side")
    recording.add_argument("--traces", type=Path, help="a folder with the public traces")
    recording.add_argument("--builds", nargs="+", choices=BUILDS, default=BUILDS)
    recording.add_argument(
        "--no-twins", action="store_true", help="skip the reruns without the fault, and the gain"
    )
    watching.add_argument("--seed", type=int, default=1000)
    watching.add_argument("--faults", nargs="+", choices=incidents.FAULTS, default=incidents.FAULTS)
    shield.add_argument("--seeds", nargs="+", type=int, default=[1000])
    shield.add_argument("--gateways", nargs="+", type=int, default=[1, 2])
    scenarios = shielding.SCENARIOS
    shield.add_argument("--scenarios", nargs="+", choices=scenarios, default=scenarios)


async def run(options):
    return await options.action(options)


async def _record(options):
    """One build after another, since each server takes more than a gigabyte."""
    trials = list(_unrecorded(options))
    for build in options.builds:
        of_build = [trial for trial in trials if trial.build == build]
        count = min(BUILDS[build].servers, sum(trial.servers for trial in of_build))
        with Processes() as processes:
            servers = await start_servers(processes, build, count)
            await record_all(of_build, servers, options.folder.resolve(), options.at_once)
    return []


def _unrecorded(options):
    for seed in range(options.first_seed, options.first_seed + options.trials):
        if (options.folder / f"{seed:04}" / TRUTH).exists():
            continue
        try:
            trial = Trial(seed, options.traces)
        except NeedsTraces as reason:
            progress(f"Skipped without --traces: {reason}")
            continue
        trial.has_twin &= not options.no_twins
        yield trial


async def _score(options):
    folders = [truth.parent for truth in sorted(options.folder.glob(f"*/{TRUTH}"))]
    if not folders:
        raise BrokenRun(f"{options.folder} holds no recorded trials")
    targets = []
    for source in SOURCES:
        scores = list(filter(None, (score(folder, source) for folder in folders)))
        print(f"\nFrom the {source}: {len(scores)} of {len(folders)} recorded trials count.\n")
        targets += print_scores(scores, source)
    return targets
