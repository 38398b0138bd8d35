"""Blind trials of the diagnosis on simulated fleets: every cause, hard cases, and healthy runs."""

import pickle
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.results import print_table, target
from benchmarks.trials import CAUSES, EXTREMES, HARD, is_right, run_trial
from tailgate.diagnosis.tail import diagnose
from tailgate.frame import to_frame

UNTUNED_FROM = 2000  # the diagnosis was developed on lower seeds
TARGETS = (
    ("right in cause and place", (*CAUSES, *EXTREMES), 0.95),
    ("right in the hard cases", HARD, 0.8),
    ("healthy with no system finding", ("healthy",), 0.98),
)


def add_arguments(parser):
    parser.add_argument("--trials", type=int, default=30, help="for each cause and hard case")
    parser.add_argument("--healthy", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=UNTUNED_FROM)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and find the trials")


def run(options):
    counts = dict.fromkeys((*CAUSES, *EXTREMES, *HARD), options.trials)
    counts["healthy"] = options.healthy
    trials = [(kind, options.first_seed + n) for kind in counts for n in range(counts[kind])]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        mistakes = dict(zip(trials, pool.map(partial(_mistake, options.keep), trials), strict=True))
    right = Counter(kind for (kind, _), called in mistakes.items() if not called)

    def wrong(kind):
        return "; ".join(f"{seed}: {m}" for (of, seed), m in mistakes.items() if m and of == kind)

    rows = [(kind, f"{right[kind]} of {n}", wrong(kind)) for kind, n in counts.items() if n]
    print_table(("staged", "right", "seeds, and what they were called"), rows)
    targets = []
    for title, kinds, share in TARGETS:
        if count := sum(counts[kind] for kind in kinds):
            hits = sum(right[kind] for kind in kinds)
            goal = f"{share:.0%} {title}"
            targets.append(target(goal, f"{hits} of {count}", hits >= share * count))
    return targets


def _mistake(keep, kind_and_seed):
    """What the trial was called, or None if that was right."""
    trial = _kept_trial(keep, *kind_and_seed) if keep else run_trial(*kind_and_seed)
    findings = diagnose(to_frame(trial.records), trial.events).findings
    if is_right(trial.truth, findings):
        return None
    return ", ".join(found.cause for found in findings[: max(1, len(trial.truth))]) or "nothing"


def _kept_trial(folder, kind, seed):
    """Staging takes far longer than judging, and doesn't change with the diagnosis."""
    path = folder / f"{kind}-{seed}.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(run_trial(kind, seed)))
    return pickle.loads(path.read_bytes())
