"""How every benchmark starts programs, waits for them, reads their cost and ends them."""

import asyncio
import contextlib
import inspect
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tailgate.net.client import Client, HttpError

HOST = "127.0.0.1"
TAILGATE_COMMAND = (sys.executable, "-m", "tailgate")
_ROOT = Path(__file__).parents[1]
_START_WITHIN_S = 600  # vLLM on a busy machine is the slowest
_ANSWER_WITHIN_S = 60
_POLL_EVERY_S = 0.1
_QUOTED_CHARACTERS = 2000


class BrokenRun(Exception):
    """Something was lost or refused, so the figures would mean nothing."""


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def clean_environment():
    """Without the settings, collector and proxies of whoever runs the benchmark."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TAILGATE_", "OTEL_")) and not name.lower().endswith("_proxy")
    }


async def comes_true(check, within_s=30):
    """The first true result of `check`, which may be async, or None."""
    deadline = time.monotonic() + within_s
    while True:
        result = check()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        if time.monotonic() > deadline:
            return None
        await asyncio.sleep(_POLL_EVERY_S)


async def fetch(port, path, body=b"", headers=None, tls=None):
    """The body of a successful GET, or POST."""
    client = Client(f"https://{HOST}:{port}", tls=tls) if tls else Client(f"http://{HOST}:{port}")
    try:
        async with asyncio.timeout(_ANSWER_WITHIN_S), client:
            response = await client.fetch("POST" if body else "GET", path, body, headers)
    except (HttpError, TimeoutError) as error:
        raise BrokenRun(f"{path} failed: {error!r}") from error
    if response.status != 200:
        raise BrokenRun(f"{path} gave status {response.status}: {response.body[:200]!r}")
    return response.body


async def metric_samples(port, prefix=""):
    """Of the series whose names begin with `prefix`, which may be a tuple."""
    lines = (await fetch(port, "/metrics")).decode().splitlines(keepends=True)
    families = text_string_to_metric_families("".join(x for x in lines if x.startswith(prefix)))
    return [sample for family in families for sample in family.samples]


def query(store, sql, *values):
    """Read-only, so that it leaves a killed gateway's log for the next gateway to recover."""
    with contextlib.closing(sqlite3.connect(f"{store.resolve().as_uri()}?mode=ro", uri=True)) as db:
        return db.execute(sql, values).fetchall()


def report_on(store, *filters):
    command = [*TAILGATE_COMMAND, "report", "--json", "--records", store, *filters]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    if done.returncode:
        raise BrokenRun(f"the report on {store} failed:\n{done.stderr[-_QUOTED_CHARACTERS:]}")
    return json.loads(done.stdout)


def cpu_clock(pid):
    """The one that Linux's clock_getcpuclockid(3) names. It counts nanoseconds, and /proc 10 ms."""
    return ~pid << 3 | 2


class Program:
    """A command that can be killed and launched again. Its cost includes its child processes."""

    def __init__(self, command, log, env):
        self.log, self.output = log, log.with_suffix(".out")  # standard error, and standard output
        self._command, self._env = list(map(str, command)), env
        self.launch()

    def launch(self):
        with self.output.open("a") as out, self.log.open("a") as err:
            self.process = psutil.Popen(
                self._command, cwd=self.log.parent, env=self._env, stdout=out, stderr=err
            )

    def said(self):
        return self.output.read_text() + self.log.read_text()

    async def wait_until(self, is_ready):
        """`is_ready` is async, and may raise BrokenRun for "not yet"."""
        deadline = time.monotonic() + _START_WITHIN_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BrokenRun):
                if found := await is_ready():
                    return found
            await asyncio.sleep(_POLL_EVERY_S)
        raise BrokenRun(f"{self._command} did not start:\n{self.said()[-_QUOTED_CHARACTERS:]}")

    async def wait_for_log(self, pattern, times=1):
        async def matches():
            found = re.findall(pattern, self.said())
            return len(found) >= times and found

        return await self.wait_until(matches)

    async def wait_for_port(self, port, path="/health", tls=None):
        async def answers():
            return await fetch(port, path, tls=tls) is not None

        await self.wait_until(answers)
        return self

    def cpu_s(self):
        def of(process):
            times = process.cpu_times()
            ended_children_s = times.children_user + times.children_system
            if sys.platform != "linux":
                return times.user + times.system + ended_children_s
            return time.clock_gettime(cpu_clock(process.pid)) + ended_children_s

        return sum(map(of, self._family()))

    def resident_mb(self):
        return sum(process.memory_info().rss for process in self._family()) / 1e6

    def pin(self, cores):
        """Threads that it starts later inherit the cores."""
        for process in self._family():
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)

    async def stop(self):
        """Lets it finish its output, and returns its exit code."""
        self.process.terminate()
        if not await comes_true(lambda: self.process.poll() is not None, _ANSWER_WITHIN_S):
            raise BrokenRun(f"{self._command} did not stop")
        return self.process.returncode

    def kill(self):
        if self.process.poll() is None:
            for process in self._family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def _family(self):
        return [self.process, *self.process.children(recursive=True)]


class Processes(contextlib.ExitStack):
    """Programs that work in one folder and end together."""

    def __init__(self, folder=None):
        super().__init__()
        self.folder = Path(folder or self.enter_context(tempfile.TemporaryDirectory()))

    def start(self, name, *command, env=None):
        log = self.folder / f"{name}.log"
        while log.exists():
            log = log.with_stem(f"{log.stem}+")
        program = Program(command, log, clean_environment() | (env or {}))
        self.callback(program.kill)
        return program

    def start_module(self, name, module, *arguments, env=None):
        """One of the benchmarks' own, such as a stand-in for a replica."""
        env = {"PYTHONPATH": str(_ROOT)} | (env or {})
        return self.start(name, sys.executable, "-m", module, *arguments, env=env)

    async def simulate(self, *flags, replicas=1):
        """`tailgate simulate`, and its replicas' URLs."""
        flags = ("--port", 0, "--replicas", replicas, *flags)
        program = self.start("simulator", *TAILGATE_COMMAND, "simulate", *flags)
        return program, await program.wait_for_log(rf"(http://{HOST}:\d+)\n", replicas)

    async def serve(self, *flags, env=None):
        """`tailgate serve`, and its data and admin ports."""
        flags = ("--listen", f"{HOST}:0", "--admin-listen", f"{HOST}:0", *flags)
        program = self.start("gateway", *TAILGATE_COMMAND, "serve", *flags, env=env)
        (ports,) = await program.wait_for_log(r"listening on \S+:(\d+), admin on \S+:(\d+)\n")
        port, admin_port = map(int, ports)
        return await program.wait_for_port(admin_port, "/healthz"), port, admin_port
