"""The gateway as a process: its loop, limits, log and signals."""

import asyncio
import contextlib
import logging
import resource
import signal
import sys
from functools import partial

import uvloop

from tailgate import __version__
from tailgate.cli.file_watch import contents, watch_file
from tailgate.cli.garbage import collect_when_grown
from tailgate.cli.own_log import own_log
from tailgate.cli.wiring import Wiring
from tailgate.config import Sources
from tailgate.fleet.tasks import Tasks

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
