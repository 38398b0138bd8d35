"""Limits a process to a share of one core, as a pod's CPU limit does, and needs no privileges."""

import os
import signal
import sys
import time
from contextlib import asynccontextmanager

from benchmarks.processes import cpu_clock

_SAVED_FOR_S = 0.1  # an unused share, as in Kubernetes
_CHECK_EVERY_S = 0.002


@asynccontextmanager
async def throttled(processes, program, share):
    throttle = processes.start_module("throttle", __name__, program.process.pid, share)
    try:
        await throttle.wait_for_log("ready")
        yield
    finally:
        throttle.kill()
        program.process.resume()


def throttle(pid, share):
    clock, credit_s = cpu_clock(pid), 0.0
    now, used_s = time.monotonic(), time.clock_gettime(clock)
    print("ready", flush=True)
    while True:
        time.sleep(_CHECK_EVERY_S)
        before, used_before_s = now, used_s
        now, used_s = time.monotonic(), time.clock_gettime(clock)
        credit_s += share * (now - before) - (used_s - used_before_s)
        credit_s = min(credit_s, share * _SAVED_FOR_S)
        if credit_s < 0:
            os.kill(pid, signal.SIGSTOP)
            time.sleep(-credit_s / share)
            os.kill(pid, signal.SIGCONT)


if __name__ == "__main__":
    throttle(int(sys.argv[1]), float(sys.argv[2]))
