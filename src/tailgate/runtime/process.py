"""Noticing that the settings file has changed.

Collecting garbage only when the heap has grown: a collection stops every stream.

Python would take some milliseconds many times a second, and tens of them every few thousand
requests, all to find nothing. A request leaves no reference cycle.

The gateway's own messages, written from a thread: standard error can block like any pipe.

The gateway as a process: its loop, limits, log and signals.
"""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import monotonic

import uvloop

from tailgate import __version__
from tailgate.config import Sources
from tailgate.config.files import MAX_FILE_BYTES
from tailgate.fleet.monitor import Tasks
from tailgate.runtime.wiring import Wiring
from tailgate.telemetry.exporters import Batcher, write_all

POLL_S = 0.5


def contents(path: Path) -> bytes | None:
    """None unless it is a plain file: a pipe can be read only once."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError:
        return None


async def watch_file(path: Path, applied: bytes | None, on_change: Callable[[], None]) -> None:
    """By its contents: a ConfigMap swaps a symbolic link, which file events and times can miss."""
    seen = applied
    while True:
        await asyncio.sleep(POLL_S)
        before, seen = seen, await asyncio.to_thread(contents, path)
        if seen == before != applied:  # twice the same, so it isn't half written
            applied = seen
            on_change()


_LOOK_EVERY_S = 1.0
_GROWTH = 1.25
_AT_LEAST_EVERY_S = 600.0  # a few objects can hold much memory


async def collect_when_grown() -> None:
    gc.freeze()  # or each collection walks every imported module
    gc.disable()
    try:
        while True:
            most_blocks, due = sys.getallocatedblocks() * _GROWTH, monotonic() + _AT_LEAST_EVERY_S
            while sys.getallocatedblocks() <= most_blocks and monotonic() < due:
                await asyncio.sleep(_LOOK_EVERY_S)
            gc.collect()
    finally:
        gc.enable()


_STANDARD_ERROR = 2
_FLUSH_DEADLINE_S = 1.0


class _QueueingHandler(logging.Handler):
    def __init__(self, lines: Batcher[str]) -> None:
        super().__init__()
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.put(self.format(record) + "\n")


def _write(lines: Sequence[str]) -> None:
    write_all(_STANDARD_ERROR, "".join(lines).encode(errors="backslashreplace"))


@contextlib.contextmanager
def own_log() -> Iterator[None]:
    lines = Batcher("log", _write, capacity=2000, batch_size=1, interval_s=1.0)
    form = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(format=form, level=logging.WARNING, handlers=[_QueueingHandler(lines)])
    logging.getLogger("tailgate").setLevel(logging.INFO)
    try:
        yield
    finally:
        lines.close()
        lines.join(time.monotonic() + _FLUSH_DEADLINE_S)


log = logging.getLogger("tailgate")

# Each system call of the loop lets a telemetry thread take the interpreter for this long.
_THREAD_SWITCH_S = 0.0005
_OPEN_FILES = 65_536


def run_gateway(sources: Sources) -> None:
    sys.setswitchinterval(_THREAD_SWITCH_S)
    _allow_many_sockets()
    with own_log():
        first_read = contents(sources.file) if sources.file else None
        wiring = Wiring(sources)
        try:
            uvloop.run(_serve(wiring, first_read))
        finally:
            wiring.outputs.flush_and_close()


async def _serve(wiring: Wiring, first_read: bytes | None) -> None:
    gateway = wiring.gateway
    stopping = asyncio.Event()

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
        background.start("settings", partial(watch_file, file, first_read, wiring.reload))
    background.start("garbage", collect_when_grown)
    log.info("%s listening on %s, admin on %s", __version__, gateway.data.url, gateway.admin.url)
    await stopping.wait()
    log.info("draining %d open requests; Ctrl-C ends them now", gateway.relay.open_requests)
    await background.stop()
    await gateway.drain()


def _allow_many_sockets() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
