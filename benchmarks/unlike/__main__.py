"""Score the diagnosis on fleets and logs that are unlike the simulator's.

python -m benchmarks.unlike [--only NAME] [--seed N] [--keep DIR]
python -m benchmarks.unlike --rescore DIR
"""

import argparse
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.processes import TAILGATE_COMMAND, clean_environment
from benchmarks.unlike import scoring
from benchmarks.unlike.catalogue import LIVE, LOGS, make
from benchmarks.unlike.truth import STORE, TRUTH, Truth
from tailgate.diagnosis.tail import diagnose
from tailgate.store.records import RecordStore
from tailgate.store.selection import Selection

# When the gateway's loop is this late for most requests, the machine has added a fault of its own.
STARVED_LAG_MS = 70


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", action="append", metavar="NAME", help="a name or glob; repeats")
    parser.add_argument("--seed", action="append", type=int, metavar="N", help="repeats")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep stores and truths here")
    parser.add_argument("--rescore", type=Path, metavar="DIR", help="score kept stores again")
    parser.add_argument("--jobs", type=int, default=3, metavar="N", help="scenarios at once")
    args = parser.parse_args()
    patterns = args.only or ["*"]
    names = [name for name in LIVE | LOGS if any(fnmatch(name, glob) for glob in patterns)]
    if not names:
        parser.error(f"--only matches none of: {', '.join(LIVE | LOGS)}")
    if args.rescore:
        kept = [path.parent for name in names for path in args.rescore.glob(f"{name}-*/{TRUTH}")]
        kept = [folder for folder in kept if not args.seed or Truth.load(folder).seed in args.seed]
        if not kept:
            parser.error(f"{args.rescore} holds no such store")
        return score(sorted(kept), diagnose_here)
    with tempfile.TemporaryDirectory() as scratch:
        folders = make_all(names, args.seed or [0], args.keep or Path(scratch), args.jobs)
        return score(folders, run_report)  # afterwards, so that its CPU delays no stream


def make_all(names, seeds, root, jobs):
    runs = {root / f"{name}-{seed}": (name, seed) for seed in seeds for name in names}
    for folder in filter(Path.exists, runs):
        shutil.rmtree(folder)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for family in (LIVE, LOGS):  # writing logs takes CPU too
            begun = {
                folder: pool.submit(make, name, seed, folder)
                for folder, (name, seed) in runs.items()
                if name in family
            }
            for folder, run in begun.items():
                run.result()
                print(f"made {folder.name}", file=sys.stderr)
    return list(runs)


def run_report(path):
    command = [*TAILGATE_COMMAND, "report", "--json", "--records", str(path)]
    report = json.loads(subprocess.check_output(command, env=clean_environment()))
    return report["verdict"], report["findings"]


def diagnose_here(path):
    store = RecordStore(str(path))
    diagnosis = diagnose(store.frame(Selection()), store.events(None, None))
    return diagnosis.verdict, [finding.to_json() for finding in diagnosis.findings]


def score(folders, report):
    """Prints a line per miss, then the totals. Returns the exit status."""
    tally = defaultdict(list)
    for folder in folders:
        truth = Truth.load(folder)
        verdict, findings = report(folder / STORE)
        wrong = scoring.judge(truth, verdict, findings)
        lags = RecordStore(str(folder / STORE)).frame(Selection(), ["loop_lag_ms"])["loop_lag_ms"]
        tally[_group(truth, lags)].append(not wrong)
        if wrong:
            said = "; ".join(scoring.describe_finding(truth, finding) for finding in findings[:3])
            print(
                f"{folder.name}: wrong {wrong}. Truth: {scoring.describe_faults(truth)}. "
                f"Said: {said or verdict}. [{_conditions(truth, lags)}]",
                flush=True,
            )
    for group, results in sorted(tally.items()):
        print(f"{group}: {sum(results)} of {len(results)} right")
    return 0 if all(map(all, tally.values())) else 1


def _starved(lags):
    return (lags.median() or 0) > STARVED_LAG_MS


def _group(truth, lags):
    if _starved(lags):
        return "mock engines, starved of CPU (run these again)"
    family = "mock engines" if truth.scenario in LIVE else "formula logs"
    return f"{family}, {'with a cause' if truth.faults else 'healthy'}"


def _conditions(truth, lags):
    parts = [f"{len(lags)} requests", f"{truth.slowed:.0%} slowed"]
    if (lag := lags.quantile(0.99)) is not None:
        parts.append(f"P99 loop lag {lag:.0f} ms")
    if _starved(lags):
        parts.append("STARVED")
    return f"{', '.join(parts)}; {truth.setup}"


if __name__ == "__main__":
    sys.exit(main())
