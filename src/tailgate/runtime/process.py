"""`tailgate serve`: the relay's app on ports of its own, in a process that is tuned for it."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import uvloop

from tailgate import __version__
from tailgate.config import Sources
from tailgate.config.files import MAX_FILE_BYTES
from tailgate.fleet.monitor import Tasks
from tailgate.gateway.app import RelayApp
from tailgate.net.limits import ConnectionLimiter
from tailgate.net.server import AdminConnection, ClientConnection, Port, bind, server_tls
from tailgate.runtime.wiring import Wiring, checked_settings
from tailgate.telemetry.exporters import Batcher, write_all

log = logging.getLogger("tailgate")

ADMIN_CONNECTIONS = 128
POLL_S = 0.5  # of the settings file
_LAST_BYTES_S = 1.0  # for clients to take the error that ends their stream
# Each system call of the loop lets a telemetry thread take the interpreter for this long.
_THREAD_SWITCH_S = 0.0005
_OPEN_FILES = 65_536
_STANDARD_ERROR = 2
_LOG_FLUSH_S = 1.0
_LOOK_AT_HEAP_EVERY_S = 5.0  # counting its blocks walks all of it
_COLLECT_AT_GROWTH = 1.25
_COLLECT_AT_LEAST_EVERY_S = 600.0  # a few objects can hold much memory


def run_gateway(sources: Sources) -> None:
    sys.setswitchinterval(_THREAD_SWITCH_S)
    _allow_many_sockets()
    with own_log():
        first_read = _contents(sources.file) if sources.file else None
        uvloop.run(_serve(Gateway(sources), first_read))


async def _serve(gateway: "Gateway", first_read: bytes | None) -> None:
    wiring, stopping = gateway.wiring, asyncio.Event()

    def on_stop(number: signal.Signals) -> None:
        if stopping.is_set() and number is signal.SIGINT:
            gateway.hurry()
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_stop, number)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, wiring.reload)
    await gateway.start()
    background = Tasks()
    if file := wiring.sources.file:
        background.start("settings", partial(_watch_file, file, first_read, wiring.reload))
    background.start("garbage", collect_when_grown)
    log.info("%s listening on %s, admin on %s", __version__, gateway.data.url, gateway.admin.url)
    await stopping.wait()
    log.info("draining %d open requests; Ctrl-C ends them now", gateway.relay.open_requests)
    await background.stop()
    await gateway.drain()


class Gateway:
    """The app and its two ports, from the first probe to the last stream."""

    def __init__(self, sources: Sources) -> None:
        self.wiring = Wiring(*checked_settings(sources), sources)
        self.app = RelayApp(self.wiring.running)
        self.relay, self.services = self.wiring.relay, self.wiring.services
        settings = self.services.settings
        tls = server_tls(settings)
        clients = ConnectionLimiter(lambda: self.services.settings.limits.connections)
        if clients.limit < settings.limits.connections:
            why = "limits.connections is %d, but the limit on open files (ulimit -n) allows only %d"
            log.warning(why, settings.limits.connections, clients.limit)
        operators = ConnectionLimiter(lambda: ADMIN_CONNECTIONS)
        operators.most_without_a_place = min(operators.most_without_a_place, ADMIN_CONNECTIONS)
        data, admin = bind(settings.listen, "listen"), bind(settings.admin_listen, "admin_listen")
        self.relay.admin_port = admin.getsockname()[1]
        self.data = Port(data, ClientConnection, clients, self._client_timeout_s, tls)
        self.admin = Port(admin, AdminConnection, operators, self._client_timeout_s)
        self._add_port_metrics({"data": clients, "admin": operators})
        self._lifespan = contextlib.AsyncExitStack()
        self._hurry = asyncio.Event()

    async def start(self) -> None:
        await self._lifespan.enter_async_context(self.app.lifespan())
        self.data.open(self.app)
        self.admin.open(self.app.admin)

    def hurry(self) -> None:
        """Cut `drain` short."""
        self._hurry.set()

    async def drain(self) -> None:
        """Lets the load balancer notice, then lets open requests end, and then ends the rest."""
        shutdown = self.services.settings.shutdown
        self.relay.draining = True
        self.data.retire_connections(shutdown.delay)
        await self._wait(asyncio.sleep(shutdown.delay), None)
        self.data.stop_accepting()
        await self._wait(self._until_served(), shutdown.drain)
        if self.relay.open_requests:
            log.warning("ending %d open requests", self.relay.open_requests)
            self.relay.stop_all()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until_served(), _LAST_BYTES_S)
        self.admin.stop_accepting()
        for port in (self.data, self.admin):
            port.abort_connections()
        await self._lifespan.aclose()

    async def _until_served(self) -> None:
        await self.data.until_closed()
        await self.relay.until_idle()

    async def _wait(self, work: Coroutine[Any, Any, None], timeout_s: float | None) -> None:
        tasks = [asyncio.create_task(work), asyncio.create_task(self._hurry.wait())]
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()

    def _client_timeout_s(self) -> float:
        return self.services.settings.timeouts.client

    def _add_port_metrics(self, ports: dict[str, ConnectionLimiter]) -> None:
        metrics = self.wiring.outputs.metrics
        metrics.read_at_scrape(
            "tailgate_connections",
            "Open connections that count towards the port's limit.",
            ("port",),
            lambda: [((name,), len(port.placed)) for name, port in ports.items()],
        )
        metrics.read_at_scrape(
            "tailgate_connection_limit",
            "The limit in force.",
            ("port",),
            lambda: [((name,), port.limit) for name, port in ports.items()],
        )
        metrics.read_at_scrape(
            "tailgate_connections_refused_total",
            "Connections that were refused or closed at a limit. They leave no record.",
            ("port", "reason"),
            lambda: [
                ((name, reason), count)
                for name, port in ports.items()
                for reason, count in port.closed.items()
            ],
        )


async def _watch_file(path: Path, applied: bytes | None, on_change: Callable[[], None]) -> None:
    """Compares contents, as a ConfigMap swaps a link, which file events and times can miss."""
    seen = applied
    while True:
        await asyncio.sleep(POLL_S)
        before, seen = seen, await asyncio.to_thread(_contents, path)
        if seen == before != applied:  # twice the same, so it isn't half written
            applied = seen
            on_change()


def _contents(path: Path) -> bytes | None:
    """None unless it is a plain file: a pipe can be read only once."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError:
        return None


async def collect_when_grown() -> None:
    """A collection stops every stream, and a request leaves no reference cycle to find.

    Python's own schedule would take some milliseconds many times a second, all to find nothing.
    """
    gc.freeze()  # or each collection walks every imported module
    gc.disable()
    try:
        while True:
            most_blocks = sys.getallocatedblocks() * _COLLECT_AT_GROWTH
            due = monotonic() + _COLLECT_AT_LEAST_EVERY_S
            while sys.getallocatedblocks() <= most_blocks and monotonic() < due:
                await asyncio.sleep(_LOOK_AT_HEAP_EVERY_S)
            gc.collect()
    finally:
        gc.enable()


@contextlib.contextmanager
def own_log() -> Iterator[None]:
    """Messages are written from a thread, because standard error can block like any pipe."""
    lines = Batcher("log", _write, capacity=2000, batch_size=1, interval_s=1.0)
    form = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(format=form, level=logging.WARNING, handlers=[_QueueingHandler(lines)])
    logging.getLogger("tailgate").setLevel(logging.INFO)
    # The span exporters log each retry. We report a failing collector ourselves, once a minute.
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        lines.close()
        lines.join(monotonic() + _LOG_FLUSH_S)


class _QueueingHandler(logging.Handler):
    def __init__(self, lines: Batcher[str]) -> None:
        super().__init__()
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.put(self.format(record) + "\n")


def _write(lines: Sequence[str]) -> None:
    write_all(_STANDARD_ERROR, "".join(lines).encode(errors="backslashreplace"))


def _allow_many_sockets() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
