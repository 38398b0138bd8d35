"""The demo from start to end: stage a scenario, keep its records, and judge the diagnosis.

The records go to a draft store first, so a demo that is stopped leaves nothing behind. It replaces
an earlier demo's store, and no other.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import uvloop
from rich.text import Text

from tailgate.config import ConfigError
from tailgate.demo.scenarios import Call, Scenario, replica_name, scenario_for
from tailgate.errors import StoreError
from tailgate.load.results import Result
from tailgate.load.sender import Limits, LoadRun
from tailgate.load.target import LoadError
from tailgate.load.workloads import Arrival, made_up_text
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

RUN = "tailgate-demo"  # on every record of a demo
_MOST_RECORDS = 50_000  # a store with more is no demo's
_SNIFFED_BYTES = 100

_MODEL = "sim"
_ENGINE: dict[str, Any] = {"model": _MODEL, "tpot_ms": 12, "ttft_ms": 40, "jitter": 0.05}
# The engine's own answers are shorter than any that is asked for, and its reasoning is longer, so
# each request sets both lengths exactly.
_ENGINE |= {"answer_tokens": 1, "reasoning_tokens": 2000, "length_spread": 0}
_MAX_TOKENS = 2048
_UPTIME_S = 6 * 3600

_HOST = "127.0.0.1"
_READ_BYTES = 1 << 16
_LOST_AFTER_S = 1.5
_GATEWAY_TIMEOUT_S = 60
_POLL_S = 0.05
_REQUEST_TIMEOUT_S = 30
_SLACK_S = 10  # a sender that is this late still sends the last requests

_BAR_WIDTH = 20
_LINE_WIDTH = 79
_REDRAWS = 100
_LINES = 5  # where there is no terminal to redraw


def run_demo(cause: str, seconds: float, seed: int, store: Path, page: Path, as_json: bool) -> None:
    _check_store(store)
    _check_page(page, store)
    scenario = scenario_for(cause, seconds, seed)
    try:
        with tempfile.TemporaryDirectory(prefix="tailgate-demo-") as folder:
            draft = Path(folder) / "tailgate.db"
            _borrow_key(store, draft)
            _run_until_signalled(_play(scenario, seed, draft))
            _keep(draft, store)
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
        _print_ending(revealed, page, _next_commands(report, store))


def _run_until_signalled(staging: Coroutine[Any, Any, None]) -> None:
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


class _Progress:
    """It writes to standard error, so that `--json` stays clean."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._times_ms: list[float] = []
        self._failed = 0

    def started(self, gateway_url: str) -> None:
        fleet = counted(self._scenario.replicas, "simulated replica")
        print(
            f"The gateway is at {gateway_url}, in front of {fleet}.\n"
            f"Sending {len(self._scenario.calls):,} requests in {self._scenario.seconds:g} s. "
            "The diagnosis will see nothing but their records.",
            file=sys.stderr,
        )

    def answered(self, result: Result) -> None:
        self._times_ms.append(result.total_ms or 0)
        self._failed += result.error is not None
        done, total = len(self._times_ms), len(self._scenario.calls)
        redraws = sys.stderr.isatty()
        steps = _REDRAWS if redraws else _LINES
        if done * steps // total == (done - 1) * steps // total:
            return
        times = sorted(self._times_ms)
        bar = f"[{'#' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}] {done:,} of {total:,}"
        pace = f"median {duration(times[done // 2])}, P99 {duration(times[done * 99 // 100])}"
        line = f"{bar}, {pace}" + (f", {self._failed} failed" if self._failed else "")
        ending = "\n\n" if done == total else "" if redraws else "\n"
        print(
            f"\r{line:<{_LINE_WIDTH}}" if redraws else line, end=ending, file=sys.stderr, flush=True
        )


# Staging a scenario


async def _play(scenario: Scenario, seed: int, store: Path) -> None:
    progress = _Progress(scenario)
    config = EngineConfig(**_ENGINE | scenario.engine)
    async with AsyncExitStack() as stack:
        fleet = await stack.enter_async_context(running_fleet(scenario.replicas, config, seed=seed))
        await asyncio.gather(*(_as_if_long_running(replica, scenario.calls) for replica in fleet))
        replicas = []
        for index, replica in enumerate(fleet):
            url = replica.url
            if scenario.lost_share:
                hop = _lossy_hop(replica.port, scenario.lost_share, scenario.random)
                url = await stack.enter_async_context(hop)
            replicas.append({"name": replica_name(index), "url": url})
        pool = {"replicas": replicas, "routing": scenario.routing} | scenario.pool
        gateway = await stack.enter_async_context(_running_gateway(store, pool))
        progress.started(gateway.url)
        struck = fleet if scenario.victim is None else [fleet[scenario.victim]]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_strike(scenario, struck))
            tasks.create_task(_send(struck[0].url, scenario.bypassing, "direct"))
            for pause in scenario.gateway_pauses:
                tasks.create_task(gateway.pause(*pause))
            tasks.create_task(_send(gateway.url, scenario.calls, "demo", progress.answered))


async def _as_if_long_running(replica: Replica, calls: Sequence[Call]) -> None:
    """Makes it hours old with its apps' prompts cached, or every demo would show a cold start."""
    replica.engine.started_at -= _UPTIME_S
    first = Call(at_s=0, app="", prompt_tokens=1, output_tokens=1)
    prompts = sorted({(call.app, call.system_tokens) for call in calls if call.system_tokens})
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


@dataclass(frozen=True)
class _Gateway:
    url: str
    process: subprocess.Popen[bytes]

    async def pause(self, at_s: float, seconds: float) -> None:
        await asyncio.sleep(at_s)
        self.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.process.send_signal(signal.SIGCONT)


@asynccontextmanager
async def _running_gateway(store: Path, pool: dict[str, Any]) -> AsyncIterator[_Gateway]:
    """`tailgate serve` as a process of its own, with its settings and log beside the store."""
    settings, log = store.with_name("settings.json"), store.with_name("gateway.log")
    ports = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0"}
    settings.write_text(json.dumps(ports | {"records": {"url": str(store)}, "pools": [pool]}))
    command = [sys.executable, "-P", "-m", "tailgate", "serve", "--config", str(settings)]
    with log.open("w") as errors:
        process = subprocess.Popen(
            command, env=_clean_environment(), stdout=subprocess.DEVNULL, stderr=errors
        )
    try:
        async with asyncio.timeout(_GATEWAY_TIMEOUT_S):
            while not (listening := re.search(r"listening on (\S+),", log.read_text())):
                if process.poll() is not None:
                    raise ConfigError(f"the demo's gateway did not start: {log.read_text()}")
                await asyncio.sleep(_POLL_S)
        yield _Gateway(listening[1], process)
        process.terminate()  # it writes its last records before it exits
        async with asyncio.timeout(_GATEWAY_TIMEOUT_S):
            while process.poll() is None:
                await asyncio.sleep(_POLL_S)
    except TimeoutError:
        raise ConfigError(
            f"the demo's gateway did not answer within {_GATEWAY_TIMEOUT_S} s"
        ) from None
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


@asynccontextmanager
async def _lossy_hop(port: int, share: float, random: Random) -> AsyncIterator[str]:
    """Yields the URL of a proxy that holds a share of the requests for a while, then hangs up."""
    pipes: set[asyncio.Task[None]] = set()

    async def pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with closing(sink), suppress(OSError):
            while data := await source.read(_READ_BYTES):
                if data.startswith(b"POST ") and random.random() < share:
                    await asyncio.sleep(_LOST_AFTER_S)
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


async def _send(
    url: str, calls: Sequence[Call], salt: str, on_result: Callable[[Result], None] | None = None
) -> None:
    if calls:
        last_s = max(call.at_s for call in calls)
        limits = Limits(
            requests=len(calls), duration_s=last_s + _SLACK_S, request_timeout_s=_REQUEST_TIMEOUT_S
        )
        await LoadRun(url, run=RUN, limits=limits, on_result=on_result).send(_arrivals(calls, salt))


def _arrivals(calls: Iterable[Call], salt: str) -> Iterator[Arrival]:
    for index, call in enumerate(sorted(calls, key=lambda call: call.at_s)):
        headers = {"x-request-id": f"{salt}-{index + 1:04}", "x-tailgate-user": call.user}
        headers |= {"x-tailgate-app": call.app, "x-tailgate-template": call.app}
        headers["x-tailgate-source"] = "gateway"  # they stand for users, not for a load test
        yield Arrival(call.at_s, _body(call, _filler(call.prompt_tokens, salt, index)), headers)


def _body(call: Call, prompt: str) -> bytes:
    messages = [{"role": "user", "content": prompt}]
    if call.system_tokens:
        stamp = f"The time is {call.at_s}. " if call.stamped else ""
        messages.insert(
            0, {"role": "system", "content": stamp + _filler(call.system_tokens, call.app)}
        )
    body: dict[str, Any] = {"model": _MODEL, "messages": messages, "stream": True}
    body["stream_options"] = {"include_usage": True}
    body |= {"min_tokens": call.output_tokens + call.reasoning_tokens, "max_tokens": _MAX_TOKENS}
    body["chat_template_kwargs"] = {"enable_thinking": bool(call.reasoning_tokens)}
    if call.reasoning_tokens:
        body["thinking_token_budget"] = call.reasoning_tokens
    return msgspec.json.encode(body)


def _filler(tokens: int, salt: str, index: int = 0) -> str:
    return made_up_text([(f"{salt}/request/{index}", tokens)]).lstrip()


# The files that a demo leaves


def _check_store(store: Path) -> None:
    if store.exists() and not _is_a_demos(store):
        raise ConfigError(
            f"--records: {store} exists and is not an earlier demo's, so it is left alone; "
            "name a new file"
        )
    check_usable(store)


def _check_page(page: Path, store: Path) -> None:
    if page.resolve() == store.resolve() or (page.exists() and not _is_html(page)):
        raise ConfigError(f"--html: {page} is no HTML file, so it is left alone; name a new file")
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise ConfigError(f"--html: {page.parent} is no writable folder")


def _is_a_demos(store: Path) -> bool:
    try:
        runs = RecordStore(str(store)).frame(Selection(), ("run",), latest=_MOST_RECORDS)["run"]
    except StoreError:
        return False
    return runs.len() < _MOST_RECORDS and runs.unique().to_list() == [RUN]


def _is_html(page: Path) -> bool:
    with suppress(OSError), page.open("rb") as file:
        return (
            page.suffix.lower() in (".html", ".htm")
            or file.read(_SNIFFED_BYTES).lstrip()[:1] in b"<"
        )
    return False


def _borrow_key(store: Path, draft: Path) -> None:
    """A fingerprint key that is there already stays, so the draft has to use it."""
    with suppress(FileNotFoundError):
        shutil.copy(_beside(store, ".key"), _beside(draft, ".key"))


def _keep(draft: Path, store: Path) -> None:
    _check_store(store)  # again, since another may have appeared during the run
    store.parent.mkdir(parents=True, exist_ok=True)
    for ending in ("-shm", "-wal", ""):
        _beside(store, ending).unlink(missing_ok=True)
    for ending in (".key", "-wal", ""):
        if _beside(draft, ending).exists() and not _beside(store, ending).exists():
            shutil.move(_beside(draft, ending), _beside(store, ending))


def _beside(store: Path, ending: str) -> Path:
    return store.with_name(store.name + ending)


# Judging the diagnosis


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


def _next_commands(report: Report, store: Path) -> list[str]:
    """They are about a request that the first finding covers, or else the slowest."""
    cause = report.findings[0].cause if report.findings else None
    commands, records = [], ["--records", str(store)]
    for point in sorted(report.slowest, key=lambda point: point.cause != cause)[:1]:
        minute = f"{point.started_at.astimezone(report.zone):%H:%M}"
        commands.append(["explain", point.request_id or point.record_id, *records])
        commands.append(["find", "--around", minute, "--user", "alice", *records])
    other = "cache_miss" if cause == "kv_pressure" else "kv_pressure"
    commands += [["ui", *records], ["demo", "--fault", other]]
    return [shlex.join(["tailgate", *words]) for words in commands]


def _print_ending(revealed: Reveal, page: Path, commands: list[str]) -> None:
    console = plain_console(soft_wrap=True)
    console.print(
        Text.assemble((f"\nHidden fault: {revealed.cause}", "bold"), f"\n{revealed.story}.")
    )
    console.print(Text(revealed.judgement, "bold green" if revealed.found else "bold red"))
    console.print(f"\nThe report with its charts is in {plain(page)}. Try next:")
    for command in commands:
        console.print(f"  {plain(command)}")
