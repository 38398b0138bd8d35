"""What the speed benchmarks share in their output: targets, Markdown tables and the exit status."""

import os
import platform
import signal
import sys
from statistics import median

import uvloop

from benchmarks.processes import BrokenRun, allow_many_sockets


def machine():
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "load_at_start": round(os.getloadavg()[0], 2),
    }


def print_machine(facts):
    print(", ".join(f"{name}: {value}" for name, value in facts.items()), end="\n\n", flush=True)


def progress(text):
    print(text, file=sys.stderr)


def target(goal, value, met):
    return {"goal": goal, "value": value, "met": bool(met)}


def verdict(judged):
    return f"{judged['goal']}: {figure(judged['value'])}, {'met' if judged['met'] else 'MISSED'}"


def figure(value):
    if isinstance(value, str):
        return value
    return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"


def median_and_range(runs):
    return f"{figure(median(runs))} ({figure(min(runs))} to {figure(max(runs))})" if runs else ""


def percentile(values, percent):
    """The nearest rank, so always a value that was seen."""
    return sorted(values)[-(-len(values) * percent // 100) - 1]


def print_table(head, rows):
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(map(str, row)), "|")


def exit_status(benchmark):
    """Runs a coroutine that returns its targets. 1: one was missed. 2: the run was broken."""
    allow_many_sockets()
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # to end its programs too
    try:
        targets = uvloop.run(benchmark)
    except (BrokenRun, OSError) as error:
        print(f"The run is broken: {str(error) or 'it took too long'}", file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGTERM, usual)
    return 0 if all(judged["met"] for judged in targets) else 1
