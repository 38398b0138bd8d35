"""Runs one plan: mock engines and clients here, `tailgate serve` in its own process."""

import asyncio
import contextlib
import json
import signal
import socket
import time

from benchmarks.processes import Processes
from benchmarks.unlike.clients import send_all
from benchmarks.unlike.server import Server
from benchmarks.unlike.truth import STORE

_SETTLE_S = 1.5  # for the first health checks and scrapes


async def run_plan(plan, folder):
    """Returns when the traffic began, in Unix seconds, and the share that was slowed."""
    async with contextlib.AsyncExitStack() as stack:

        def background(work):
            task = asyncio.create_task(work)
            stack.push_async_callback(_cancel, task)

        ports, refused = {}, set()
        for engine in plan.engines:
            listener = stack.enter_context(socket.socket())
            listener.bind(("127.0.0.1", 0))  # refuses connections until its engine boots
            ports[engine.name] = listener.getsockname()[1]
            background(Server(engine, plan, refused).serve(listener))
            for _ in range(engine.outsiders):
                background(engine.serve_outsider(plan.output))
        gateway, port = await stack.enter_async_context(_gateway(_settings(plan, ports), folder))
        await asyncio.sleep(_SETTLE_S)
        epoch, started = time.monotonic(), time.time()
        for engine in plan.engines:
            engine.epoch = epoch
            for at, seconds in engine.freezes:
                background(engine.freeze(at, seconds))
        for at, seconds in plan.gateway_pauses:
            background(_starve(gateway, epoch + at, seconds))
        slowed = await asyncio.wait_for(send_all(plan, port, epoch), 120)
    return started, sum(slowed) / len(slowed)


async def _cancel(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def _starve(process, at, seconds):
    """Takes the CPU away, as a container's quota or a busy node does."""
    await asyncio.sleep(at - time.monotonic())
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        process.send_signal(signal.SIGCONT)


def _settings(plan, ports):
    pools = {}
    for engine in plan.engines:
        pool = {"name": engine.model, "models": [engine.model], "replicas": []}
        if plan.provider:
            pool["engine"] = "provider"
        if plan.routing == "random":
            pool["observe"] = True
        else:
            pool["routing"] = {"policy": plan.routing, **plan.limits}
        url = f"http://127.0.0.1:{ports[engine.name]}"
        replica = {"url": url, "name": engine.name, "labels": engine.labels}
        pools.setdefault(engine.model, pool)["replicas"].append(replica)
    return {
        "access_log": False,
        "records": {"url": STORE},
        "pools": list(pools.values()),
    }


@contextlib.asynccontextmanager
async def _gateway(settings, folder):
    (folder / "settings.yaml").write_text(json.dumps(settings, indent=2))
    with Processes(folder) as processes:
        gateway, port, _ = await asyncio.to_thread(processes.serve, "--config", "settings.yaml")
        yield gateway.process, port
        await asyncio.to_thread(gateway.stop)  # flushes the records
