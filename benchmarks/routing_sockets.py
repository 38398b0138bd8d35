"""`tailgate serve` and vllm-router get the same requests at the same moments, on loopback.

Each has its own `tailgate simulate`. vllm-router's `cache_aware` matches token IDs, which it gets
from a replica's render route.
"""

import asyncio
import dataclasses
import math
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from routing_workloads import REPLICAS
from virtual_fleet import Outcome

from tailgate.load.arrivals import Arrival, chat_body, replay
from tailgate.load.sender import Limits, LoadError, LoadRun
from tailgate.sim import EngineConfig

TAILGATE = (sys.executable, "-m", "tailgate")
HOST = "127.0.0.1"
START_TIMEOUT_S = 60
REQUEST_TIMEOUT_S = 300


class StartError(Exception):
    pass


class Processes(ExitStack):
    def __init__(self):
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def start(self, *command):
        """Returns the file that takes its output."""
        log = self._folder / f"{len(list(self._folder.glob('*.log')))}.log"
        with log.open("w") as out:
            process = subprocess.Popen(map(str, command), cwd=self._folder, stdout=out, stderr=out)
        self.callback(process.wait)
        self.callback(process.kill)
        return log


async def race(trace, per_s, config, peer):
    """For each router: its outcomes, and how many milliseconds late a request left at worst."""
    with Processes() as processes:
        started = {
            "tailgate": start_tailgate(processes, await start_engines(processes, config)),
            "vllm-router": start_peer(processes, await start_engines(processes, config), peer),
        }
        for url, log in started.values():
            await wait_until_serving(url, log)
        await asyncio.sleep(2)  # for both to find all their replicas
        duration_s = len(trace) / per_s
        arrivals = list(replay(trace, model="sim", salt="r", speed=trace[-1].at_s / duration_s))
        runs = [send(url, arrivals, len(trace), duration_s + 60) for url, _ in started.values()]
        return dict(zip(started, await asyncio.gather(*runs), strict=True))


async def start_engines(processes, config):
    flags = []
    for name, value in dataclasses.asdict(config).items():
        if value != getattr(EngineConfig(), name):
            flag = name.replace("_", "-")
            flags.append(f"--no-{flag}" if value is False else f"--{flag}={value}")
    log = processes.start(*TAILGATE, "simulate", "--replicas", REPLICAS, "--port", 0, *flags)
    for _ in range(START_TIMEOUT_S * 10):
        urls = [word for word in log.read_text().split() if word.startswith(f"http://{HOST}:")]
        if len(urls) == REPLICAS:
            return urls
        await asyncio.sleep(0.1)
    raise StartError(f"the simulator did not start:\n{log.read_text()}")


def start_tailgate(processes, engines):
    address = f"{HOST}:{free_port()}"
    flags = ["--listen", address, "--admin-listen", f"{HOST}:0"]
    log = processes.start(*TAILGATE, "serve", *flags, *(f"--upstream={url}" for url in engines))
    return f"http://{address}", log


def start_peer(processes, engines, command):
    port = free_port()
    log = processes.start(
        *(command, "--policy", "cache_aware", "--host", HOST, "--port", port),
        *("--prometheus-host", HOST, "--prometheus-port", free_port()),
        *("--worker-startup-check-interval", 1, "--worker-urls", *engines),
    )
    return f"http://{HOST}:{port}", log


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


async def wait_until_serving(url, log):
    greeting = Arrival(0, chat_body("sim", "Hi", 1))
    for _ in range(START_TIMEOUT_S // 2):
        with suppress(LoadError):
            (outcome,), _ = await send(url, [greeting], 1, 1)
            if outcome.ttft_s < math.inf:
                return
        await asyncio.sleep(2)
    raise StartError(f"{url} did not answer:\n{log.read_text()[-2000:]}")


async def send(url, arrivals, count, duration_s):
    limits = Limits(requests=count, duration_s=duration_s, request_timeout_s=REQUEST_TIMEOUT_S)
    results = await LoadRun(url, run="routing", limits=limits).send(arrivals)
    outcomes = [
        Outcome(0) if r.error else Outcome(r.input_tokens, None, r.ttft_ms / 1e3, r.cached_tokens)
        for r in results
    ]
    outcomes += [Outcome(0)] * (count - len(results))
    return outcomes, max(result.late_ms or 0 for result in results)
