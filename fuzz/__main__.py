"""Fuzz each target for a bounded time, one process at a time. Exits with 1 on a finding."""

import argparse
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from fuzz import targets
from fuzz.case import Case

ROOT = Path(__file__).parents[1]
_LIMITS = ("-max_len=6000", "-timeout=10", "-rss_limit_mb=1024", "-print_final_stats=1")


def fuzz(name, seconds, folder):
    """True if nothing was found. The corpus stays, so that the next run goes on from it."""
    corpus, log = folder / name, folder / f"{name}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(targets.load(name).seeds()):
        (corpus / f"seed-{number}").write_bytes(seed.encode())
    command = [sys.executable, "-m", "fuzz.engine", name, corpus, *_LIMITS]
    command += [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-"]
    cpu_before = os.times().children_user
    with log.open("wb") as output:
        status = subprocess.run(command, cwd=ROOT, stdout=output, stderr=output).returncode
    text = log.read_text(errors="replace")
    cpu_s = os.times().children_user - cpu_before
    executions = sum(map(int, re.findall(r"number_of_executed_units: (\d+)", text)))
    print(f"{name:<11}{executions:>11,} executions in {cpu_s:.0f} s of CPU", flush=True)
    if status:
        print(f"  failed: see {log}")
    if saved := re.search(r"Test unit written to (.+)", text):
        print(f"  python -m fuzz {name} --replay {saved[1]}")
    return status == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("target", nargs="?", choices=targets.NAMES, help="default: all")
    parser.add_argument("--seconds", type=int, default=30, help="for each target (default: 30)")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "fuzz")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="check one saved input")
    options = parser.parse_args()
    if options.replay:
        if not (options.target and options.replay.is_file()):
            parser.error("--replay needs a target and a file that exists")
        print(case := Case.decode(options.replay.read_bytes()), flush=True)
        targets.load(options.target).check(case)
        return 0
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")  # to libFuzzer, 0 means for ever
    if find_spec("atheris") is None:
        parser.error("atheris is not installed: `make fuzz` installs it")
    names = [options.target] if options.target else targets.NAMES
    clean = [fuzz(name, options.seconds, options.folder.resolve()) for name in names]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
