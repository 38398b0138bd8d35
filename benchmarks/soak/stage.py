"""The gateway and everything around it: replicas, a collector, a disk and the stores."""

import asyncio
import contextlib
import errno
import itertools
import json
import shutil
import socket
import subprocess
from datetime import datetime
from typing import NamedTuple

from benchmarks.collector import Collector
from benchmarks.processes import HOST, Processes, fetch, metric_samples, query
from benchmarks.soak.plans import MODEL, NARROW_MODEL, UNREACHABLE_MODEL
from tests.real.postgres import Postgres, sql
from tests.support.tls import Authority

FAILING = ("a", "b", "c")  # the replicas that faults strike
_ALWAYS_PLAIN = "c"
# The gateway has its defaults, but for timeouts short enough to pass many times.
TIMEOUTS_S = {"first_token": 3, "idle": 3, "frozen": 1, "client": 1.5, "response": 8, "stall": 0.5}
_SPARE_BYTES = 16 << 20
# Below the range that clients are given, so none takes the port of a server that is down.
_ports = itertools.count(20_000)


class Stage(Processes):
    def __init__(self, seed, tls=False):
        super().__init__()
        self.seed = seed
        self._authority = Authority(self.folder) if tls else None
        self.client_tls = self._authority.client() if tls else None

    async def set_up(self):
        self.disk = self.enter_context(Disk(self.folder / "disk"))
        self.collector = Collector(next(_ports))
        await self.collector.start()
        self.callback(self.collector.stop)
        self.ports = {name: next(_ports) for name in (*FAILING, "calm")}
        self.replicas = {
            name: self.start_module(
                name, "benchmarks.soak.replica", port, self.seed, *self._files(port)
            )
            for name, port in self.ports.items()
        }
        self._unreachable_port = self._port_that_never_connects()
        self.postgres = Postgres()
        self.postgres.port = next(_ports)
        await asyncio.to_thread(self.enter_context, self.postgres)
        for name in self.replicas:
            await self.wait_for(name)

    async def wait_for(self, name):
        port = self.ports[name]
        await self.replicas[name].wait_for_port(port, tls=self._files(port) and self.client_tls)

    def _files(self, port):
        """The certificate and key of the replica there, if it serves TLS."""
        is_secure = self._authority and port != self.ports[_ALWAYS_PLAIN]
        return (self._authority.cert, self._authority.key) if is_secure else ()

    def _port_that_never_connects(self):
        """Nothing accepts there, and once its queue is full, Linux ignores whoever knocks."""
        address = (HOST, next(_ports))
        self.enter_context(socket.create_server(address, backlog=0))
        self.enter_context(socket.create_connection(address))
        return address[1]

    def settings(self, records, guest=None):
        """`guest` names one more replica of the main pool."""

        def url(port):
            return f"{'https' if self._files(port) else 'http'}://{HOST}:{port}"

        def pool(model, ports, **more):
            replicas = [{"name": name, "url": url(ports[name])} for name in ports]
            more |= {"tls": {"ca": authority.ca}} if authority else {}
            return {"name": model, "models": [model], "engine": "vllm", "replicas": replicas} | more

        calm, authority = self.ports["calm"], self._authority
        main = {name: self.ports[name] for name in FAILING} | ({guest: calm} if guest else {})
        return {
            "records": records,
            "tls": authority and {"cert": authority.cert, "key": authority.key},
            "timeouts": TIMEOUTS_S,
            "prices": {"*": {"input": 1, "output": 2}},
            "slos": {"interactive": {"ttft": "1s"}},
            "pools": [
                pool(MODEL, main),
                pool(NARROW_MODEL, {"calm": calm}, routing={"max_concurrency": 1}),
                # A provider is never probed.
                pool(UNREACHABLE_MODEL, {"nowhere": self._unreachable_port}, engine="provider"),
            ],
        }


class Gateway:
    def __init__(self, stage, name, records, env=None):
        self.port, self._admin_port = next(_ports), next(_ports)
        self._settings_file = stage.folder / f"{name}.yaml"
        self.configure(stage.settings(records))
        self.program = stage.start_module(
            *(name, "benchmarks.soak.counted_serve", "serve", "--config", self._settings_file),
            *("--listen", f"{HOST}:{self.port}", "--admin-listen", f"{HOST}:{self._admin_port}"),
            env=env,
        )

    async def ready(self):
        await self.program.wait_for_port(self._admin_port, "/readyz")

    def configure(self, settings):
        (draft := self._settings_file.with_suffix(".draft")).write_text(json.dumps(settings))
        draft.replace(self._settings_file)

    @property
    def log(self):
        return self.program.log.read_text()

    async def states(self):
        pools = json.loads(await fetch(self._admin_port, "/status"))["pools"]
        return {replica["name"]: replica["state"] for pool in pools for replica in pool["replicas"]}

    async def samples(self, prefix=""):
        return await metric_samples(self._admin_port, prefix)

    async def metric(self, name, **labels):
        samples = await self.samples(name)
        return int(sum(one.value for one in samples if labels.items() <= one.labels.items()))


class Disk:
    """A disk that can fill: a tmpfs, which only the soak's own mount namespace sees."""

    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        self.folder.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=50%", "soak", self.folder], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    def resize(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self.folder], check=True)

    def fill(self):
        """Shrinks it first, so that little has to be written."""
        self.resize(shutil.disk_usage(self.folder).used + _SPARE_BYTES)
        with (self.folder / "ballast").open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        self.resize("50%")
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "ballast").unlink()


class Row(NamedTuple):
    """A record, read with plain SQL and none of the gateway's own code."""

    request_id: str
    outcome: str
    error_reason: str | None
    status: int | None
    replica: str | None
    attempts: int
    stream: bool | None
    upload_ms: float | None
    wait_ms: float | None
    connect_ms: float | None
    headers_ms: float | None
    chunks: int | None
    client_blocked_ms: float | None
    loop_lag_ms: float
    total_ms: float
    started_at: float  # Unix time


_ALL = f"SELECT {', '.join(Row._fields)} FROM records"


def count_in_file(path):
    return query(path, "SELECT coalesce(max(rowid), 0) FROM records")[0][0]


def rows_in_file(path):
    return [
        Row(*row[:-1], datetime.fromisoformat(row[-1]).timestamp()) for row in query(path, _ALL)
    ]


def rows_in_postgres(url):
    found = sql(f"{url}?options=-cdatestyle%3DISO", _ALL)
    return [Row(*row[:-1], row[-1].timestamp()) for row in found]
