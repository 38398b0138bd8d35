"""Blind trials of the diagnosis on real vLLM, paced like a GPU.

`record` plays one trial for each seed into a folder of its own, and keeps those that are there.
`score` runs the report on each recorded trial. Seeds below 1000 are for tuning.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from benchmarks.processes import Processes
from benchmarks.results import exit_status, progress
from benchmarks.vllm.engines import BUILDS, start_servers
from benchmarks.vllm.recording import TRUTH, record_all
from benchmarks.vllm.scoring import print_scores, score
from benchmarks.vllm.trials import NeedsTraces, Trial


async def record(options):
    trials = []
    for seed in range(options.first_seed, options.first_seed + options.trials):
        try:
            if not (options.folder / f"{seed:04}" / TRUTH).exists():
                trials.append(Trial(seed, options.traces))
        except NeedsTraces as reason:
            progress(f"Skipped without --traces: {reason}")
    wanted = Counter()
    for trial in trials:
        wanted[trial.build] = min(wanted[trial.build] + trial.servers, BUILDS[trial.build].servers)
    with Processes() as processes:
        servers = start_servers(processes, wanted.elements())
        await record_all(trials, servers, options.folder.resolve(), options.at_once)
    return []


async def score_all(options):
    folders = [truth.parent for truth in sorted(options.folder.glob(f"*/{TRUTH}"))]
    if not folders:
        raise FileNotFoundError(f"{options.folder} holds no recorded trials")
    scores = list(filter(None, map(score, folders)))
    print(f"{len(scores)} of {len(folders)} recorded trials count.\n")
    return print_scores(scores)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.vllm", description=__doc__)
    steps = parser.add_subparsers(required=True)
    recording, scoring = steps.add_parser("record"), steps.add_parser("score")
    for step, run in ((recording, record), (scoring, score_all)):
        step.add_argument("folder", type=Path)
        step.set_defaults(run=run)
    recording.add_argument("--first-seed", type=int, default=1000)
    recording.add_argument("--trials", type=int, default=108)
    recording.add_argument("--at-once", type=int, default=3, help="fleets side by side")
    recording.add_argument("--traces", type=Path, help="a folder with the public traces")
    options = parser.parse_args()
    return exit_status(options.run(options))


if __name__ == "__main__":
    sys.exit(main())
