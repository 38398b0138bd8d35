"""`tailgate serve` and vllm-router get the same requests at the same moments, on loopback.

Each has its own `tailgate simulate`. The requests are completions, because vllm-router's
`cache_aware` doesn't look at a chat's messages.
"""

import asyncio
import dataclasses
import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from time import perf_counter

import aiohttp
from routing_workloads import REPLICAS
from virtual_fleet import Outcome

from tailgate.load.prompts import synthesize_prompt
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
    """Returns each router's outcomes, and how late the latest request left."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S),
        headers={"content-type": "application/json"},
    )
    async with session:
        with Processes() as processes:
            started = {
                "tailgate": start_tailgate(processes, await start_engines(processes, config)),
                "vllm-router": start_peer(processes, await start_engines(processes, config), peer),
            }
            for url, log in started.values():
                await wait_until_serving(session, url, log)
            urls = {name: url for name, (url, _) in started.items()}
            return await send_all(session, urls, trace, per_s)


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
    return f"http://{address}/v1/completions", log


def start_peer(processes, engines, command):
    port = free_port()
    log = processes.start(
        *(command, "--policy", "cache_aware", "--host", HOST, "--port", port),
        *("--prometheus-host", HOST, "--prometheus-port", free_port()),
        *("--worker-startup-check-interval", 1, "--worker-urls", *engines),
    )
    return f"http://{HOST}:{port}/v1/completions", log


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


async def wait_until_serving(session, url, log):
    deadline = perf_counter() + START_TIMEOUT_S
    while perf_counter() < deadline:
        outcome = await complete(session, url, body_of("Hi", 1), Outcome(1), perf_counter())
        await asyncio.sleep(2)  # also lets it find its other replicas
        if outcome.ttft_s < START_TIMEOUT_S:
            return
    raise StartError(f"{url} did not answer:\n{log.read_text()[-2000:]}")


async def send_all(session, urls, trace, per_s):
    stretch = len(trace) / per_s / trace[-1].at_s
    tasks = {name: [] for name in urls}
    start, late_s = perf_counter() + 1, 0.0
    for index, request in enumerate(trace):
        prompt = synthesize_prompt(request, salt="routing", index=index)
        body = body_of(prompt, max(1, request.output_tokens))
        due = start + request.at_s * stretch
        await asyncio.sleep(due - perf_counter())
        late_s = max(late_s, perf_counter() - due)
        for name in sorted(urls, reverse=index % 2):  # neither is always first
            sending = complete(session, urls[name], body, Outcome(request.input_tokens), due)
            tasks[name].append(asyncio.create_task(sending))
    return {name: await asyncio.gather(*each) for name, each in tasks.items()}, late_s


def body_of(prompt, tokens):
    body = {"model": "sim", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    return json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()


async def complete(session, url, body, outcome, due):
    """TTFT runs from when the request was due, and counts only if the answer is whole."""
    first_at = None
    with suppress(aiohttp.ClientError, TimeoutError):
        async with session.post(url, data=body) as response:
            async for line in response.content:
                if first_at is None and b'"text"' in line:
                    first_at = perf_counter()
                if first_at and b'"prompt_tokens"' in line:
                    usage = json.loads(line.removeprefix(b"data:"))["usage"]
                    details = usage.get("prompt_tokens_details") or {}
                    outcome.cached_tokens = details.get("cached_tokens", 0)
                    outcome.ttft_s = first_at - due
    return outcome
