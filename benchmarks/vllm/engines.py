"""The vLLM servers that trials borrow, and the proxy that stands on the ways to and from them.

A server is slow to start, so each serves many trials.
"""

import asyncio
import json
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import HOST, free_ports, metric_samples

VLLM_PYTHON = Path(__file__).parents[2] / ".parts/vllm/bin/python"
PACED_VLLM = Path(__file__).with_name("paced_vllm.py")
_BLOCK_TOKENS = 32
_SIGNALS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:num_preemptions_total": "preemptions",
}
_ORDER = re.compile(rb"\r\nx-hop: (\w+) ([\d.]+)\r\n", re.IGNORECASE)
_BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
_LAST_CHUNK = b"0\r\n\r\n"
_READ_BYTES = 1 << 16
_DRIPS = 8


@dataclass(frozen=True)
class Build:
    servers: int  # the most that a recording starts
    slots: int = 256
    kv_tokens: int = 160_000
    ranks: int = 1
    more_flags: str = ""

    def flags(self):
        return (
            f"--max-num-seqs {self.slots} --data-parallel-size {self.ranks} --api-server-count 1 "
            f"--block-size {_BLOCK_TOKENS} "
            f"--num-gpu-blocks-override {self.kv_tokens // _BLOCK_TOKENS} "
            f"--max-model-len {min(65_536, self.kv_tokens // 2)} {self.more_flags}"
        ).split()


BUILDS = {
    "stock": Build(servers=6),
    "few_slots": Build(servers=2, slots=16),
    "small_memory": Build(servers=2, kv_tokens=16_000),
    "ranks": Build(
        servers=1, ranks=2, more_flags="--enable-per-request-metrics --enable-prompt-tokens-details"
    ),
}


class Hop:
    """A TCP proxy to the port `to`. It obeys a call's header `x-hop: ORDER SECONDS`.

    `502` and `reset` lose the call after that time, `drip` uploads its body over that time, and
    `buffer` holds its answer back until it is whole.
    """

    @classmethod
    async def open(cls, processes, to=None):
        self = cls()
        server = await asyncio.start_server(self._connect, HOST, 0)
        processes.callback(server.close)
        self.to, self.port = to, server.sockets[0].getsockname()[1]
        return self

    async def _connect(self, from_caller, to_caller):
        buffers = False

        async def calls():
            nonlocal buffers
            with closing(to_server), closing(to_caller), suppress(OSError):
                while data := await from_caller.read(_READ_BYTES):
                    found = _ORDER.search(data)
                    order, seconds = (found[1], float(found[2])) if found else (None, 0)
                    if order in (b"502", b"reset"):
                        await asyncio.sleep(seconds)
                        _write(to_caller, _BAD_GATEWAY if order == b"502" else b"")
                        return
                    buffers |= order == b"buffer"
                    if order == b"drip":
                        await _drip(to_server, data, seconds)
                    else:
                        _write(to_server, data)

        async def answers():
            nonlocal buffers
            held = b""
            with closing(to_caller), suppress(OSError):
                while data := await from_server.read(_READ_BYTES):
                    held += data
                    if not buffers or held.endswith(_LAST_CHUNK):
                        _write(to_caller, held)
                        held = b""
                        buffers &= not data.endswith(_LAST_CHUNK)

        with closing(to_caller), suppress(OSError):
            if self.to:
                from_server, to_server = await asyncio.open_connection(HOST, self.to)
                await asyncio.gather(calls(), answers())


def _write(writer, data):
    if not writer.is_closing():
        writer.write(data)


async def _drip(writer, call, seconds):
    head, blank_line, body = call.partition(b"\r\n\r\n")
    _write(writer, head + blank_line)
    for number in range(_DRIPS):
        await asyncio.sleep(seconds / _DRIPS)
        _write(writer, body[len(body) * number // _DRIPS : len(body) * (number + 1) // _DRIPS])


@dataclass(frozen=True)
class Server:
    build: str
    port: int
    folder: Path
    spans: Hop  # vLLM sends its spans here, and each trial points it at an intake of its own

    @property
    def name(self):
        return f"{HOST}:{self.port}"

    def set_pace(self, rank, **pace):
        (self.folder / f"{self.port}-{rank}.json").write_text(json.dumps(pace))

    async def signals(self):
        """What the engine says of itself, for each rank."""
        ranks = [{} for _ in range(BUILDS[self.build].ranks)]
        for sample in await metric_samples(self.port, tuple(f"{name}{{" for name in _SIGNALS)):
            ranks[int(sample.labels["engine"])][_SIGNALS[sample.name]] = sample.value
        return ranks


async def start_servers(processes, build, count):
    """One after another, to spare the processor."""
    servers = []
    for _ in range(count):
        server = Server(build, *free_ports(1), processes.folder, await Hop.open(processes))
        program = processes.start(
            *(f"vllm-{server.port}", VLLM_PYTHON, PACED_VLLM, processes.folder, server.port),
            *BUILDS[build].flags(),
            *("--otlp-traces-endpoint", f"http://{HOST}:{server.spans.port}"),
            # All servers have one address, so a span can't be told by its sender, as a pod's can.
            env={"OTEL_RESOURCE_ATTRIBUTES": f"service.instance.id={server.name}"},
        )
        await program.wait_for_port(server.port)
        servers.append(server)
    return servers
