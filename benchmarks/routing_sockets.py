"""`tailgate serve` and vllm-router get the same requests at the same moments, on loopback.

Each has its own `tailgate simulate`. vllm-router's `cache_aware` matches token IDs, which it gets
from a replica's render route.
"""

import asyncio
import dataclasses
import math
from contextlib import suppress

from benchmarks.peers import start_router
from benchmarks.processes import HOST, BrokenRun, Processes
from benchmarks.routing_workloads import REPLICAS
from benchmarks.virtual_fleet import Outcome
from tailgate.load.sender import Limits, LoadRun
from tailgate.load.target import LoadError
from tailgate.load.workloads import Arrival, chat_body, replay
from tailgate.sim import EngineConfig

START_TIMEOUT_S = 60
REQUEST_TIMEOUT_S = 300


async def race(trace, per_s, config, peer):
    """For each router: its outcomes, and how many milliseconds late a request left at worst."""
    with Processes() as processes:
        ours = processes.serve(*(f"--upstream={url}" for url in start_engines(processes, config)))
        theirs = start_router(processes, start_engines(processes, config), "cache_aware", peer)
        started = {
            name: (f"http://{HOST}:{port}", program.log)
            for name, (program, port, _) in (("tailgate", ours), ("vllm-router", theirs))
        }
        for url, log in started.values():
            await wait_until_serving(url, log)
        await asyncio.sleep(2)  # for both to find all their replicas
        duration_s = len(trace) / per_s
        arrivals = list(replay(trace, model="sim", salt="r", speed=trace[-1].at_s / duration_s))
        runs = [send(url, arrivals, len(trace), duration_s + 60) for url, _ in started.values()]
        return dict(zip(started, await asyncio.gather(*runs), strict=True))


def start_engines(processes, config):
    flags = []
    for name, value in dataclasses.asdict(config).items():
        if value != getattr(EngineConfig(), name):
            flag = name.replace("_", "-")
            flags.append(f"--no-{flag}" if value is False else f"--{flag}={value}")
    return processes.simulate(*flags, replicas=REPLICAS)[1]


async def wait_until_serving(url, log):
    greeting = Arrival(0, chat_body("sim", "Hi", 1))
    for _ in range(START_TIMEOUT_S // 2):
        with suppress(LoadError):
            (outcome,), _ = await send(url, [greeting], 1, 1)
            if outcome.ttft_s < math.inf:
                return
        await asyncio.sleep(2)
    raise BrokenRun(f"{url} did not answer:\n{log.read_text()[-2000:]}")


async def send(url, arrivals, count, duration_s):
    limits = Limits(requests=count, duration_s=duration_s, request_timeout_s=REQUEST_TIMEOUT_S)
    results = await LoadRun(url, run="routing", limits=limits).send(arrivals)
    outcomes = [
        Outcome(0) if r.error else Outcome(r.input_tokens, None, r.ttft_ms / 1e3, r.cached_tokens)
        for r in results
    ]
    outcomes += [Outcome(0)] * (count - len(results))
    return outcomes, max(result.late_ms or 0 for result in results)
