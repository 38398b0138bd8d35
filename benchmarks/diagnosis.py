"""Blind trials of the diagnosis, with a confusion matrix. Exits 1 if a target is missed.

python -m benchmarks.diagnosis [--trials 30] [--healthy 300] [--first-seed 1000]
"""

import argparse
import pickle
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.trials import CAUSES, EXTREMES, HARD, is_right, run_trial
from tailgate.diagnosis.tail import diagnose
from tailgate.frame import to_frame

UNTUNED_FROM = 2000  # the diagnosis was developed on lower seeds


def kept_trial(folder, kind, seed):
    """Staging takes far longer than judging, and doesn't change with the diagnosis."""
    path = folder / f"{kind}-{seed}.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(run_trial(kind, seed)))
    return pickle.loads(path.read_bytes())


def judge(keep, kind, seed):
    trial = kept_trial(keep, kind, seed) if keep else run_trial(kind, seed)
    findings = diagnose(to_frame(trial.records), trial.events).findings
    named = [found.cause for found in findings[: max(1, len(trial.truth))]]
    return kind, seed, trial.note, is_right(trial.truth, findings), named or ["nothing"]


def print_matrix(results):
    """Rows are what was staged, columns the top finding. `!` is the cause in a wrong place."""
    rows = defaultdict(Counter)
    for kind, _, _, right, named in results:
        if kind in CAUSES:
            rows[kind][named[0] + ("!" if named[0] == kind and not right else "")] += 1
    columns = [*CAUSES, *sorted({name for row in rows.values() for name in row} - set(CAUSES))]
    print(" " * 26 + "".join(f"{number:>3}" for number in range(1, len(columns) + 1)))
    for number, name in enumerate(columns, start=1):
        cells = (f"{rows[name][column] or '.':>3}" for column in columns) if name in rows else ()
        print(f"{number:>2} {name:<23}" + "".join(cells))


def rate(results, kinds):
    outcomes = [right for kind, _, _, right, _ in results if kind in kinds]
    return sum(outcomes), len(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30, help="for each cause and hard kind")
    parser.add_argument("--healthy", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=UNTUNED_FROM)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and find the trials")
    options = parser.parse_args()
    counts = dict.fromkeys((*CAUSES, *EXTREMES, *HARD), options.trials) | {
        "healthy": options.healthy
    }
    trials = [
        (kind, options.first_seed + n) for kind, count in counts.items() for n in range(count)
    ]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        results = list(pool.map(partial(judge, options.keep), *zip(*trials, strict=True)))

    print_matrix(results)
    print()
    for kind, seed, note, right, named in results:
        if not right:
            print(f"wrong: {kind} {seed} ({note}) was called {', '.join(named)}")
    print()
    for kind in (*EXTREMES, *HARD):
        print("{}: {} of {}".format(kind, *rate(results, (kind,))))
    missed = False
    for title, kinds, target in (
        ("right in cause and place", (*CAUSES, *EXTREMES), 0.95),
        ("right in the hard tier", HARD, 0.8),
        ("healthy with no system finding", ("healthy",), 0.98),
    ):
        right, count = rate(results, kinds)
        missed |= right < target * count
        print(f"{title}: {right} of {count}, {right / max(count, 1):.1%} (target {target:.0%})")
    sys.exit(missed)


if __name__ == "__main__":
    main()
