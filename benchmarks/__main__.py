"""Runs one benchmark. Exits 1 if it misses a target, and 2 if the run was broken."""

import argparse
import inspect
import os
import platform
import resource
import signal
import sys
from importlib import import_module

import uvloop

from benchmarks.processes import BrokenRun
from benchmarks.results import verdict

NAMES = {
    "diagnosis": "benchmarks.diagnosis",
    "vllm": "benchmarks.vllm.command",
    "watch": "benchmarks.watch",
    "report": "benchmarks.report_speed",
    "overhead": "benchmarks.overhead",
    "timing": "benchmarks.timing_error",
    "overload": "benchmarks.overload",
    "routing": "benchmarks.routing",
    "plan": "benchmarks.plan.command",
    "soak": "benchmarks.soak.command",
}
_OPEN_FILES = 16_384


def main(arguments=None):
    chooser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    chooser.add_argument("name", choices=NAMES)
    chooser.add_argument("options", nargs=argparse.REMAINDER, help="NAME --help lists them")
    chosen = chooser.parse_args(arguments)
    benchmark = import_module(NAMES[chosen.name])
    parser = argparse.ArgumentParser(
        f"{chooser.prog} {chosen.name}",
        description=benchmark.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    benchmark.add_arguments(parser)
    return exit_status(benchmark.run, parser.parse_args(chosen.options))


def exit_status(run, options):
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f}\n",
        flush=True,
    )
    _allow_many_sockets()
    # Being terminated unwinds like Ctrl-C, which ends the benchmark's programs too.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 2
    try:
        targets = uvloop.run(run(options)) if inspect.iscoroutinefunction(run) else run(options)
        print("", *map(verdict, targets), sep="\n")
        status = 0 if all(judged["met"] for judged in targets) else 1
    except* (BrokenRun, OSError) as broken:
        reason = str(broken.exceptions[0]) or "it took too long"
        print(f"The run is broken: {reason}", file=sys.stderr)
    finally:
        signal.signal(signal.SIGTERM, usual)
    return status


def _allow_many_sockets():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


if __name__ == "__main__":
    sys.exit(main())
