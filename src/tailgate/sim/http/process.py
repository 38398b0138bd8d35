"""A fleet as a process of its own."""

import asyncio
import resource
import signal
from collections.abc import Iterable
from contextlib import suppress

import uvloop

from tailgate.sim.config import EngineConfig
from tailgate.sim.faults import Fault
from tailgate.sim.http.replica import running_fleet


def serve_until_signalled(
    replicas: int, config: EngineConfig, *, port: int, seed: int, faults: Iterable[Fault]
) -> None:
    async def serve() -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        async with running_fleet(replicas, config, port=port, seed=seed, faults=faults) as fleet:
            for index, replica in enumerate(fleet):
                print(f"replica {index} serves {config.model} at {replica.url}", flush=True)
            await signalled.wait()

    _allow_many_sockets()
    uvloop.run(serve())


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 files is less than a load test opens."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
