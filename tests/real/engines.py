"""Real engines serving the test model, whose weights are made up, on free loopback ports.

    with LlamaCpp(tmp_path, slots=1) as a, LlamaCpp(tmp_path) as b:  # ready on entry
        a.freeze(); a.thaw(); a.kill(); a.start()                    # the same port again

Starting blocks. An async test whose loop must keep running uses `asyncio.to_thread(a.start)`.
"""

import contextlib
import os
import signal
import subprocess
import time

import httpx2
import psutil

from tests.real.parts import model_folder, program
from tests.support.harness import samples
from tests.support.waiting import free_port

MODEL = "smol"  # as in `make engine`, so that the README's commands run on it
CONTEXT_TOKENS = 2048


class Engine:
    kind: str  # as the gateway names it
    running_metric: str
    ready_within_s: int

    def __init__(self, folder, command, env=None, port=None):
        self.port = port or free_port()
        self.name = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.name}"
        self.log = folder / f"{self.kind}-{self.port}.log"
        self.process = None
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port)]
        self._env = env or {}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.stop()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self.log.parent,
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._wait_until_healthy()
        except BaseException:
            self.stop()
            raise
        return self

    def _wait_until_healthy(self):
        deadline = time.monotonic() + self.ready_within_s
        while not self.is_healthy():
            alive = self.process.poll() is None and time.monotonic() < deadline
            assert alive, f"{self.kind} did not start:\n{self.log.read_text()[-4000:]}"
            time.sleep(0.1)

    def is_healthy(self):
        try:
            return httpx2.get(f"{self.url}/health", timeout=30, trust_env=False).is_success
        except httpx2.TransportError:
            return False

    async def running_requests(self):
        """By its own count. Asked more often than every 2 s, llama.cpp keeps abandoned work."""
        async with httpx2.AsyncClient(timeout=60, trust_env=False) as http:
            found = samples((await http.get(f"{self.url}/metrics")).text, self.running_metric)
        assert found, f"no {self.running_metric} in /metrics"
        return sum(sample.value for sample in found)

    def worker_pid(self, rank=0):
        """The process that generates tokens."""
        return self.process.pid

    def freeze(self, rank=0):
        os.kill(self.worker_pid(rank), signal.SIGSTOP)

    def thaw(self, rank=0):
        os.kill(self.worker_pid(rank), signal.SIGCONT)

    def kill(self, rank=0):
        os.kill(self.worker_pid(rank), signal.SIGKILL)

    def stop(self):
        """Kill its whole process group, as when a pod is lost."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


class LlamaCpp(Engine):
    kind = "llamacpp"
    running_metric = "llamacpp:requests_processing"
    ready_within_s = 90

    def __init__(self, folder, slots=2, embeddings=False, flags=(), port=None):
        command = [
            program("llama-server", "scripts/install-part.sh llama"),
            *("--model", model_folder() / "model.gguf", "--alias", MODEL, "--threads", 1),
            *("--parallel", slots, "--ctx-size", slots * CONTEXT_TOKENS),
            *("--metrics", "--offline", "--no-ui"),
            *(("--embeddings", "--pooling", "mean") if embeddings else ()),
            *flags,
        ]
        super().__init__(folder, command, port=port)


class Vllm(Engine):
    """Its HTTP server outlives a frozen or killed rank, as in production."""

    kind = "vllm"
    running_metric = "vllm:num_requests_running"
    ready_within_s = 600

    def __init__(self, folder, slots=2, ranks=1, stock=False, otlp_grpc_url=None, flags=()):
        """A `stock` server reports neither queue time nor cached tokens per request."""
        reporting = ("per-request-metrics", "prompt-tokens-details", "request-id-headers")
        command = [
            *(program("vllm", "scripts/install-part.sh vllm"), "serve", model_folder() / "model"),
            *("--served-model-name", MODEL, "--dtype", "float32", "--enforce-eager"),
            *("--max-model-len", CONTEXT_TOKENS, "--max-num-seqs", slots),
            *("--data-parallel-size", ranks),
            *(() if stock else (f"--enable-{name}" for name in reporting)),
            *(("--otlp-traces-endpoint", otlp_grpc_url) if otlp_grpc_url else ()),
            *flags,
        ]
        env = {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": "1",
            "OTEL_BSP_SCHEDULE_DELAY": "200",
        }
        super().__init__(folder, command, env)

    def worker_pid(self, rank=0):
        titles = ("VLLM::EngineCore", f"VLLM::EngineCore_DP{rank}")
        children = psutil.Process(self.process.pid).children(recursive=True)
        (core,) = (child for child in children if "".join(child.cmdline()).strip() in titles)
        return core.pid
