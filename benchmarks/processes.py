"""How every benchmark starts programs, finds them ports, reads their cost and ends them."""

import contextlib
import http.client
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HOST = "127.0.0.1"
TAILGATE_COMMAND = (sys.executable, "-m", "tailgate")
_START_WITHIN_S = 180
_STOP_WITHIN_S = 30


class BrokenRun(Exception):
    """Something was lost or refused, so the figures would mean nothing."""


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def allow_many_sockets():
    """Programs started afterwards inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 16_384 if hard == resource.RLIM_INFINITY else min(16_384, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def clean_environment():
    """Without the settings, collector and proxies of whoever runs the benchmark."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TAILGATE_", "OTEL_")) and not name.lower().endswith("_proxy")
    }


def fetch(port, path, body=None, headers=None):
    """The body of a successful GET, or POST."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        try:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise BrokenRun(f"{path} failed: {error!r}") from error
    if response.status != 200:
        raise BrokenRun(f"{path} gave status {response.status}: {content[:200]!r}")
    return content


class Program:
    """A running command. Its cost includes all its threads and child processes."""

    def __init__(self, command, log, cwd, env):
        self.log = log
        with log.open("w") as out:
            self._started = subprocess.Popen(
                list(map(str, command)), cwd=cwd, env=env, stdout=out, stderr=out
            )
        self.process = psutil.Process(self._started.pid)

    def wait_until(self, is_ready):
        deadline = time.monotonic() + _START_WITHIN_S
        while self._started.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BrokenRun):
                if found := is_ready():
                    return found
            time.sleep(0.1)
        raise BrokenRun(f"{self._started.args} did not start:\n{self.log.read_text()[-2000:]}")

    def wait_for_log(self, pattern, times=1):
        def matches():
            found = re.findall(pattern, self.log.read_text())
            return found if len(found) >= times else None

        return self.wait_until(matches)

    def wait_for_port(self, port, path="/health"):
        """From then on it is the process that listens, and not a profiler around that."""
        self.wait_until(lambda: fetch(port, path) is not None)
        self.process = next(
            process
            for process in self._family()
            if any(opened.laddr.port == port for opened in process.net_connections("tcp"))
        )
        return self

    def cpu_s(self):
        return sum(map(_cpu_s, self._family()))

    def resident_mb(self):
        return sum(process.memory_info().rss for process in self._family()) / 1e6

    def pin(self, cores):
        """Threads that it starts later inherit the cores."""
        for process in self._family():
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)

    def stop(self):
        """Lets it finish its output."""
        self.process.terminate()
        try:
            self._started.wait(_STOP_WITHIN_S)
        except subprocess.TimeoutExpired as error:
            raise BrokenRun(f"{self._started.args} did not stop") from error

    def kill(self):
        if self._started.poll() is None:
            for child in psutil.Process(self._started.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self._started.kill()
        self._started.wait()

    def _family(self):
        return [self.process, *self.process.children(recursive=True)]


def _cpu_s(process):
    times = process.cpu_times()
    ended_children_s = times.children_user + times.children_system
    if sys.platform != "linux":
        return times.user + times.system + ended_children_s
    return time.clock_gettime(cpu_clock(process.pid)) + ended_children_s


def cpu_clock(pid):
    """The one that Linux's clock_getcpuclockid(3) names. It counts nanoseconds, and /proc 10 ms."""
    return ~pid << 3 | 2


class Processes(contextlib.ExitStack):
    """Programs that work in one folder and end together."""

    def __init__(self, folder=None):
        super().__init__()
        self.folder = Path(folder or self.enter_context(tempfile.TemporaryDirectory()))

    def start(self, name, *command, env=None, cwd=None):
        log = self.folder / f"{name}.log"
        while log.exists():
            log = log.with_stem(f"{log.stem}+")
        program = Program(command, log, cwd or self.folder, clean_environment() | (env or {}))
        self.callback(program.kill)
        return program

    def simulate(self, *flags, replicas=1):
        """`tailgate simulate`, and its replicas' URLs."""
        flags = ("--port", 0, "--replicas", replicas, *flags)
        program = self.start("simulator", *TAILGATE_COMMAND, "simulate", *flags)
        return program, program.wait_for_log(rf"(http://{HOST}:\d+)\n", replicas)

    def serve(self, *flags, env=None, command=TAILGATE_COMMAND):
        """`tailgate serve`, and its data and admin ports."""
        flags = ("--listen", f"{HOST}:0", "--admin-listen", f"{HOST}:0", *flags)
        program = self.start("gateway", *command, "serve", *flags, env=env)
        (ports,) = program.wait_for_log(r"listening on \S+:(\d+), admin on \S+:(\d+)\n")
        port, admin_port = map(int, ports)
        return program.wait_for_port(admin_port, "/healthz"), port, admin_port
