"""The vLLM servers that trials borrow. They are slow to start, so each serves many trials."""

import json
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import HOST, free_ports

VLLM_PYTHON = Path(__file__).parents[2] / ".parts/vllm/bin/python"
PACED_VLLM = Path(__file__).with_name("paced_vllm.py")
_BLOCK_TOKENS = 32
_SIGNALS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:num_preemptions_total": "preemptions",
}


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


@dataclass(frozen=True)
class Server:
    build: str
    port: int
    folder: Path

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def set_pace(self, rank, **pace):
        (self.folder / f"{self.port}-{rank}.json").write_text(json.dumps(pace))

    async def signals(self, session):
        """What the engine says of itself, for each rank."""
        async with session.get(f"{self.url}/metrics") as response:
            lines = (await response.text()).splitlines(keepends=True)
        wanted = "".join(line for line in lines if line.partition("{")[0] in _SIGNALS)
        ranks = [{} for _ in range(BUILDS[self.build].ranks)]
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                ranks[int(sample.labels["engine"])][_SIGNALS[sample.name]] = sample.value
        return ranks


def start_servers(processes, builds):
    """One server for each name in `builds`, started one after another to spare the processor."""
    servers = []
    for build in builds:
        (port,) = free_ports(1)
        command = (VLLM_PYTHON, PACED_VLLM, processes.folder, port, *BUILDS[build].flags())
        processes.start(f"vllm-{port}", *command).wait_for_port(port)
        servers.append(Server(build, port, processes.folder))
    return servers
