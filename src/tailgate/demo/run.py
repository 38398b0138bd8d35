"""`tailgate serve` as a process of its own, as it would run in front of a real fleet.

What a demo leaves behind. It replaces an earlier demo's store, and no other.

A proxy that loses some requests: it keeps one for a while, then cuts the connection.

The demo's progress, on standard error so that `--json` stays clean.

A scenario played out: the fleet, the gateway before it, and traffic through both.

The hidden fault, and whether the diagnosis found it.

The demo from start to end.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import uvloop
from rich.text import Text

from tailgate.cli.flags import command_line
from tailgate.config import ConfigError
from tailgate.demo.scenarios import MODEL, Ask, Scenario, arrivals, replica_name, scenario_for
from tailgate.errors import StoreError
from tailgate.load.results import Result
from tailgate.load.sender import Limits, LoadRun
from tailgate.load.target import LoadError
from tailgate.report.build import load_report
from tailgate.report.contents import Report, report_json
from tailgate.sim import EngineConfig
from tailgate.sim.http import Replica, running_fleet
from tailgate.store.location import check_usable
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.text import counted, duration, plain
from tailgate.times import parse_zone
from tailgate.views.html import report_html
from tailgate.views.terminal import plain_console, print_report

_PATIENCE_S = 60


@dataclass(frozen=True)
class Gateway:
    url: str
    process: subprocess.Popen[bytes]

    async def pause(self, seconds: float) -> None:
        self.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.process.send_signal(signal.SIGCONT)


@asynccontextmanager
async def running_gateway(store: Path, pool: dict[str, Any]) -> AsyncIterator[Gateway]:
    """Its settings and log lie beside the store. Left without an error, it flushes its records."""
    settings, log = store.with_name("settings.json"), store.with_name("gateway.log")
    ports = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0"}
    settings.write_text(json.dumps(ports | {"records": {"url": str(store)}, "pools": [pool]}))
    command = [sys.executable, "-P", "-m", "tailgate", "serve", "--config", str(settings)]
    with log.open("w") as errors:
        process = subprocess.Popen(
            command, env=_clean_environment(), stdout=subprocess.DEVNULL, stderr=errors
        )
    try:
        async with asyncio.timeout(_PATIENCE_S):
            while not (listening := re.search(r"listening on (\S+),", log.read_text())):
                if process.poll() is not None:
                    raise ConfigError(f"the demo's gateway did not start: {log.read_text()}")
                await asyncio.sleep(0.05)
        yield Gateway(listening[1], process)
        process.terminate()
        async with asyncio.timeout(_PATIENCE_S):
            while process.poll() is None:
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise ConfigError(f"the demo's gateway did not answer within {_PATIENCE_S} s") from None
    finally:
        process.kill()
        process.wait()


def _clean_environment() -> dict[str, str]:
    """The user's own settings must not send the demo's traffic, records or spans elsewhere."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TAILGATE_", "OTEL_")) and not name.lower().endswith("_proxy")
    }


RUN = "tailgate-demo"  # on every record of a demo
_MOST_RECORDS = 50_000


def check_store(store: Path) -> None:
    if store.exists() and not _is_a_demos(store):
        raise ConfigError(
            f"--records: {store} exists and is not an earlier demo's, so it is left alone; "
            "name a new file"
        )
    check_usable(store)


def check_page(page: Path, store: Path) -> None:
    if page.resolve() == store.resolve() or (page.exists() and not _is_html(page)):
        raise ConfigError(f"--html: {page} is no HTML file, so it is left alone; name a new file")
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise ConfigError(f"--html: {page.parent} is no writable folder")


def borrow_key(store: Path, draft: Path) -> None:
    """A fingerprint key that is there already stays, so the draft has to use it."""
    with suppress(FileNotFoundError):
        shutil.copy(_beside(store, ".key"), _beside(draft, ".key"))


def keep(draft: Path, store: Path) -> None:
    check_store(store)  # a minute has passed
    store.parent.mkdir(parents=True, exist_ok=True)
    for ending in ("-shm", "-wal", ""):
        _beside(store, ending).unlink(missing_ok=True)
    for ending in (".key", "-wal", ""):
        if _beside(draft, ending).exists() and not _beside(store, ending).exists():
            shutil.move(_beside(draft, ending), _beside(store, ending))


def _beside(store: Path, ending: str) -> Path:
    return store.with_name(store.name + ending)


def _is_a_demos(store: Path) -> bool:
    try:
        runs = RecordStore(str(store)).frame(Selection(), ("run",), latest=_MOST_RECORDS)["run"]
    except StoreError:
        return False
    return runs.len() < _MOST_RECORDS and runs.unique().to_list() == [RUN]


def _is_html(page: Path) -> bool:
    with suppress(OSError), page.open("rb") as file:
        return page.suffix.lower() in (".html", ".htm") or file.read(100).lstrip()[:1] in b"<"
    return False


_KEPT_S = 1.5
_HOST = "127.0.0.1"


@asynccontextmanager
async def lossy_hop(port: int, share: float, random: Random) -> AsyncIterator[str]:
    """Yields its URL."""
    pipes: set[asyncio.Task[None]] = set()

    async def pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with closing(sink), suppress(OSError):
            while data := await source.read(1 << 16):
                if data.startswith(b"POST ") and random.random() < share:
                    await asyncio.sleep(_KEPT_S)
                    return
                if not sink.is_closing():
                    sink.write(data)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_replica, to_replica = await asyncio.open_connection(_HOST, port)
        for ends in ((reader, to_replica), (from_replica, writer)):
            pipes.add(task := asyncio.create_task(pipe(*ends)))
            task.add_done_callback(pipes.discard)

    with closing(await asyncio.start_server(connect, _HOST, 0)) as server:
        try:
            yield f"http://{_HOST}:{server.sockets[0].getsockname()[1]}"
        finally:
            for task in pipes:
                task.cancel()


_BAR_WIDTH = 20
_LINES = 5  # where there is no terminal to redraw


class Progress:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._times_ms: list[float] = []
        self._failed = 0

    def started(self, gateway_url: str) -> None:
        fleet = counted(self._scenario.replicas, "simulated replica")
        print(
            f"The gateway is at {gateway_url}, in front of {fleet}.\n"
            f"Sending {len(self._scenario.asks):,} requests in {self._scenario.seconds:g} s. "
            "The diagnosis will see nothing but their records.",
            file=sys.stderr,
        )

    def answered(self, result: Result) -> None:
        self._times_ms.append(result.total_ms or 0)
        self._failed += result.error is not None
        done, total = len(self._times_ms), len(self._scenario.asks)
        redraws = sys.stderr.isatty()
        steps = 100 if redraws else _LINES
        if done * steps // total == (done - 1) * steps // total:
            return
        times = sorted(self._times_ms)
        bar = f"[{'#' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}] {done:,} of {total:,}"
        pace = f"median {duration(times[done // 2])}, P99 {duration(times[done * 99 // 100])}"
        line = f"{bar}, {pace}" + (f", {self._failed} failed" if self._failed else "")
        ending = "\n\n" if done == total else "" if redraws else "\n"
        print(f"\r{line:<79}" if redraws else line, end=ending, file=sys.stderr, flush=True)


_ENGINE = {"model": MODEL, "tpot_ms": 12, "ttft_ms": 40, "jitter": 0.05}
_LENGTHS = {"answer_tokens": 1, "reasoning_tokens": 2000, "length_spread": 0}  # see bodies.py
_UPTIME_S = 6 * 3600
_REQUEST_TIMEOUT_S = 30


async def play(
    scenario: Scenario,
    seed: int,
    store: Path,
    on_start: Callable[[str], None],
    on_result: Callable[[Result], None],
) -> None:
    """`on_start` gets the gateway's URL."""
    config = EngineConfig(**_ENGINE | _LENGTHS | scenario.engine)  # type: ignore[arg-type]
    async with AsyncExitStack() as stack:
        fleet = await stack.enter_async_context(running_fleet(scenario.replicas, config, seed=seed))
        await asyncio.gather(*(_as_if_long_running(replica, scenario.asks) for replica in fleet))
        replicas = []
        for index, replica in enumerate(fleet):
            url = replica.url
            if scenario.lost_share:
                hop = lossy_hop(replica.port, scenario.lost_share, scenario.random)
                url = await stack.enter_async_context(hop)
            replicas.append({"name": replica_name(index), "url": url})
        pool = {"replicas": replicas, "routing": scenario.routing} | scenario.pool
        gateway = await stack.enter_async_context(running_gateway(store, pool))
        on_start(gateway.url)
        struck = fleet if scenario.victim is None else [fleet[scenario.victim]]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_strike(scenario, struck))
            tasks.create_task(_send(struck[0].url, scenario.bypassing, "direct"))
            for pause in scenario.gateway_pauses:
                tasks.create_task(_pause(gateway, *pause))
            tasks.create_task(_send(gateway.url, scenario.asks, "demo", on_result))


async def _as_if_long_running(replica: Replica, asks: Sequence[Ask]) -> None:
    """Hours old and with its apps' prompts cached, or every demo would show a cold start."""
    replica.engine.started_at -= _UPTIME_S
    first = Ask(at_s=0, app="", prompt_tokens=1, output_tokens=1)
    prompts = sorted({(ask.app, ask.system_tokens) for ask in asks if ask.system_tokens})
    for app, tokens in prompts:
        ranks = replica.engine.config.ranks
        await _send(replica.url, [replace(first, app=app, system_tokens=tokens)] * ranks, "warm")


async def _strike(scenario: Scenario, replicas: Sequence[Replica]) -> None:
    for replica in replicas:
        if scenario.restart_at_s is not None:
            await asyncio.sleep(scenario.restart_at_s)
            await replica.stop()
            await replica.start()
        for fault in scenario.faults:
            replica.inject(fault)


async def _pause(gateway: Gateway, at_s: float, seconds: float) -> None:
    await asyncio.sleep(at_s)
    await gateway.pause(seconds)


async def _send(
    url: str, asks: Sequence[Ask], salt: str, on_result: Callable[[Result], None] | None = None
) -> None:
    if asks:
        last_s = max(ask.at_s for ask in asks)
        limits = Limits(
            requests=len(asks), duration_s=last_s + 10, request_timeout_s=_REQUEST_TIMEOUT_S
        )
        await LoadRun(url, run=RUN, limits=limits, on_result=on_result).send(arrivals(asks, salt))


@dataclass(frozen=True)
class Reveal:
    cause: str
    replica: str | None
    story: str
    found: bool
    judgement: str


def reveal(cause: str, scenario: Scenario, report: Report) -> Reveal:
    """Found means that the first finding has the right cause, and the right replica if any."""
    replica = None if scenario.victim is None else replica_name(scenario.victim)
    named = [(finding.cause, finding.where.replica) for finding in report.findings]
    right = [what == cause and replica in (None, where) for what, where in named]
    first = " on ".join(filter(None, named[0])) if named else "no cause"
    if report.verdict == "insufficient_data":
        found, judgement = False, "Missed: there were too few requests for a verdict."
    elif cause == "none":
        found = report.verdict == "workload"
        judgement = "Right: the system was not blamed." if found else f"Wrong: it named {first}."
    elif found := any(right[:1]):
        judgement = f"Found: the first finding is {first}."
    elif any(right):
        judgement = f"Partly found: it is named, but after {first}."
    else:
        judgement = f"Missed: the diagnosis named {first}."
    if not found and first == "gateway_overload":
        judgement += " That one wasn't staged: this machine was too busy. Try again when it's idle."
    return Reveal(cause, replica, scenario.story, found, judgement)


def next_commands(report: Report, store: Path) -> list[str]:
    """About a request that the first finding covers, or else the slowest."""
    cause = report.findings[0].cause if report.findings else None
    commands = []
    for point in sorted(report.slowest, key=lambda point: point.cause != cause)[:1]:
        minute = f"{point.started_at.astimezone(report.zone):%H:%M}"
        commands.append(command_line("explain", point.request_id or point.record_id, records=store))
        commands.append(command_line("find", around=minute, user="alice", records=store))
    other = "cache_miss" if cause == "kv_pressure" else "kv_pressure"
    return [*commands, command_line("ui", records=store), command_line("demo", fault=other)]


def run_demo(cause: str, seconds: float, seed: int, store: Path, page: Path, as_json: bool) -> None:
    check_store(store)
    check_page(page, store)
    scenario = scenario_for(cause, seconds, seed)
    progress = Progress(scenario)
    try:
        with tempfile.TemporaryDirectory(prefix="tailgate-demo-") as folder:
            draft = Path(folder) / "tailgate.db"
            borrow_key(store, draft)
            _run(play(scenario, seed, draft, progress.started, progress.answered))
            keep(draft, store)
        report = load_report(RecordStore(str(store)), Selection(), parse_zone(None))
        page.write_text(report_html(report), encoding="utf-8")
    except (OSError, LoadError) as error:
        raise ConfigError(f"the demo could not finish: {error}") from None
    revealed = reveal(cause, scenario, report)
    if as_json:
        about = asdict(revealed) | {"seed": seed, "records": str(store), "html": str(page)}
        print(json.dumps(report_json(report) | {"demo": about}, indent=2))
    else:
        print_report(report)
        _print_ending(revealed, page, next_commands(report, store))


def _run(staging: Coroutine[Any, Any, None]) -> None:
    """Any signal to stop unwinds it, which ends the gateway, and then acts as Ctrl-C does."""

    async def until_signalled() -> None:
        task = asyncio.create_task(staging)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await task

    try:
        uvloop.run(until_signalled())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


def _print_ending(revealed: Reveal, page: Path, commands: list[str]) -> None:
    console = plain_console(soft_wrap=True)
    console.print(
        Text.assemble((f"\nHidden fault: {revealed.cause}", "bold"), f"\n{revealed.story}.")
    )
    console.print(Text(revealed.judgement, "bold green" if revealed.found else "bold red"))
    console.print(f"\nThe report with its charts is in {plain(page)}. Try next:")
    for command in commands:
        console.print(f"  {plain(command)}")
