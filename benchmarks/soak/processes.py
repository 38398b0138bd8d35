"""The gateway and the replicas as processes, on ports of the soak's own network namespace."""

import asyncio
import contextlib
import inspect
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.client import BrokenRun

_ROOT = Path(__file__).parents[2]
# Below the range that clients are given, so none takes the port of a server that is down.
_ports = itertools.count(20_000)


def new_port():
    return next(_ports)


async def comes_true(check, within_s=30):
    """The first true result of `check`, which may be async, or None."""
    deadline = time.monotonic() + within_s
    while time.monotonic() < deadline:
        result = check()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        await asyncio.sleep(0.1)
    return None


class Process:
    def __init__(self, folder, name, arguments, port, env=None):
        self.folder, self.name, self.port = folder, name, port
        self._command = [sys.executable, "-m", *map(str, arguments)]
        kept = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("TAILGATE_", "OTEL_")) and not key.lower().endswith("_proxy")
        }
        paths = filter(None, (kept.get("PYTHONPATH"), str(_ROOT)))
        self._env = kept | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {})
        self.output, self._errors = folder / f"{name}.out", folder / f"{name}.err"
        self.process = None

    def launch(self):
        with self.output.open("a") as out, self._errors.open("a") as err:
            self.process = subprocess.Popen(
                self._command, cwd=self.folder, env=self._env, stdout=out, stderr=err
            )

    async def start(self):
        self.launch()
        if not await comes_true(self._is_ready, 60):
            raise BrokenRun(f"{self.name} did not start:\n{self.log[-2000:]}")

    async def _is_ready(self):
        if self.process.poll() is not None:
            raise BrokenRun(f"{self.name} exited {self.process.returncode}:\n{self.log[-2000:]}")
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            with contextlib.closing(writer):
                writer.write(b"GET /readyz HTTP/1.1\r\nhost: soak\r\n\r\n")
                return b" 200 " in await asyncio.wait_for(reader.readline(), 10)
        return False

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    @property
    def log(self):
        return self._errors.read_text()


class Replica(Process):
    def __init__(self, folder, name, seed):
        port = new_port()
        super().__init__(folder, name, ["benchmarks.soak.replica", port, seed], port)


class Gateway(Process):
    def __init__(self, folder, name, settings, env=None):
        self.data_port, admin_port = new_port(), new_port()
        self.settings_file = folder / f"{name}.yaml"
        serve = ["benchmarks.soak.counted_serve", "serve", "--config", self.settings_file]
        serve += ["--listen", f"127.0.0.1:{self.data_port}"]
        serve += ["--admin-listen", f"127.0.0.1:{admin_port}"]
        super().__init__(folder, name, serve, admin_port, env)
        self.configure(settings)
        self.http = httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{admin_port}",
            headers={"connection": "close"},
            timeout=30,
            trust_env=False,
            verify=False,  # plain HTTP: loading certificates would only take time
        )

    def configure(self, settings):
        (draft := self.settings_file.with_suffix(".draft")).write_text(json.dumps(settings))
        draft.replace(self.settings_file)

    async def status(self):
        return (await self.http.get("/status")).raise_for_status().json()

    async def states(self):
        pools = (await self.status())["pools"]
        return {replica["name"]: replica["state"] for pool in pools for replica in pool["replicas"]}

    async def samples(self, prefix=""):
        lines = (await self.http.get("/metrics")).raise_for_status().text.splitlines()
        text = "\n".join(line for line in lines if line.startswith(prefix))
        families = text_string_to_metric_families(text)
        return [sample for family in families for sample in family.samples]

    async def metric(self, name, **labels):
        samples = await self.samples(name)
        return int(sum(one.value for one in samples if labels.items() <= one.labels.items()))

    async def terminate(self):
        """Its exit code."""
        self.process.terminate()
        await comes_true(lambda: self.process.poll() is not None)
        return self.process.returncode
