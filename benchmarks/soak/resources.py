"""What the gateway holds while no request is open."""

import asyncio
import json
import signal
from dataclasses import dataclass, field

import psutil

from benchmarks.client import BrokenRun
from benchmarks.soak.counted_serve import COUNTS_FILE
from benchmarks.soak.processes import comes_true

# The other labels have a few fixed values each, which appear as they first occur.
_OPEN_ENDED_LABELS = ("pool", "replica", "model", "template")
_IDLE_CONNECTIONS_CLOSE_S = 3.2
_SAMPLES = 5


@dataclass
class Held:
    requests: int  # so far
    resident_bytes: int
    blocks: int  # of memory that Python has allocated: about one an object
    counts: dict[str, int]
    series: int = 0
    label_values: set[tuple[str, str]] = field(default_factory=set)


async def held_at_rest(gateway, requests, baseline=None):
    """Probes come and go, so each count is the least of several, or of as many as 15 s allow."""
    process, least = psutil.Process(gateway.process.pid), {}

    async def sample():
        inside = await _counts_inside(gateway)
        files = {
            "sockets": len(process.net_connections("all")),
            "descriptors": process.num_fds(),
            "threads": process.num_threads(),
            "tasks": inside["tasks"],
        }
        least.update({name: min(count, least.get(name, count)) for name, count in files.items()})
        return inside["blocks"]

    async def is_back():
        await sample()
        counts_are = all(least[name] <= count for name, count in baseline.counts.items())
        return counts_are and _label_values(await gateway.samples()) <= baseline.label_values

    if baseline is None:
        await asyncio.sleep(_IDLE_CONNECTIONS_CLOSE_S)
    else:
        await comes_true(is_back, 15)
    blocks = min([await sample() for _ in range(_SAMPLES)])
    samples = await gateway.samples()
    resident = process.memory_info().rss
    return Held(requests, resident, blocks, least, len(samples), _label_values(samples))


def _label_values(samples):
    return {pair for one in samples for pair in one.labels.items() if pair[0] in _OPEN_ENDED_LABELS}


async def _counts_inside(gateway):
    (path := gateway.folder / COUNTS_FILE).unlink(missing_ok=True)
    gateway.signal(signal.SIGUSR1)
    if not await comes_true(path.exists):
        raise BrokenRun(f"the gateway does not answer a signal:\n{gateway.log[-2000:]}")
    return json.loads(path.read_text())
