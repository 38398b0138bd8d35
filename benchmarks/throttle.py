"""Gives a process a share of one core, by stopping and continuing it. That needs no privileges."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

_PERIOD_S = 0.02


@contextmanager
def throttled(processes, program, share):
    program.pin({max(os.sched_getaffinity(0))})
    command = (sys.executable, Path(__file__).absolute(), program.process.pid, share)
    throttle = processes.start("throttle", command[0], "-I", *command[1:])
    try:
        yield
    finally:
        throttle.kill()
        program.process.resume()


if __name__ == "__main__":
    pid, share = int(sys.argv[1]), float(sys.argv[2])
    while True:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(_PERIOD_S * (1 - share))
        os.kill(pid, signal.SIGCONT)
        time.sleep(_PERIOD_S * share)
