"""Plays trials, and keeps what was made of them beside the truth.

Each trial leaves two stores. One is a real gateway's. The other is that of a `tailgate watch` which
takes vLLM's spans and scrapes its metrics, and knows nothing of the gateway.
"""

import asyncio
import json
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime

from benchmarks.processes import (
    HOST,
    TAILGATE_COMMAND,
    BrokenRun,
    Processes,
    comes_true,
    fetch,
    free_ports,
    query,
)
from benchmarks.results import progress
from benchmarks.vllm.engines import BUILDS, Hop
from benchmarks.vllm.traffic import Call, chat_body
from benchmarks.vllm.truth import Outcome, judge, summary_of_engines, true_causes
from tailgate.net.client import Client, HttpError

SOURCES = {"gateway": "tailgate.db", "spans": "spans.db"}
TRUTH = "truth.json"
_SETTLE_S = 2.5  # for the gateway to find its replicas healthy, and their ranks
_READ_ENGINES_EVERY_S = 2
_SPANS_WITHIN_S = 30
_LOOK_AHEAD = 8  # trials that may overtake one that waits for its servers
_CHAT = "/v1/chat/completions"
_JSON = {"content-type": "application/json"}
_UNTRACED = {"traceparent": f"00-{'1' * 32}-{'1' * 16}-00"}
_RANK = "x-data-parallel-rank"


async def record_all(trials, servers, out, at_once):
    """Each trial, and its twin, as soon as enough of the servers are idle."""
    waiting, idle, running = list(trials), list(servers), set()

    async def run(trial, borrowed):
        truth = await record(trial, trial.fault, borrowed, out / f"{trial.seed:04}")
        if trial.has_twin and truth["counts"]:
            await record(trial, None, borrowed, out / f"{trial.seed:04}/twin")
        idle.extend(borrowed)

    while waiting or running:
        for trial in waiting[:_LOOK_AHEAD]:
            borrowed = idle[: trial.servers]
            if len(running) < at_once and len(borrowed) == trial.servers:
                waiting.remove(trial)
                del idle[: trial.servers]
                running.add(asyncio.create_task(run(trial, borrowed)))
        done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()


async def record(trial, fault, servers, folder):
    """Without `fault`, the trial's healthy traffic alone. The truth is written last."""
    with Run(trial, fault, servers, folder) as run:
        await run.set_up()
        await run.play()
        await run.stop()
    truth = run.truth()
    (folder / "calls.json").write_text(json.dumps([asdict(outcome) for outcome in run.outcomes]))
    (folder / TRUTH).write_text(json.dumps(truth, indent=1) + "\n")
    progress(f"{folder}: {truth['staged']}{'' if truth['counts'] else ', which does not count'}")
    return truth


class Run(Processes):
    """One trial's programs and traffic, in a folder that is made anew."""

    def __init__(self, trial, fault, servers, folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        super().__init__(folder)
        self._trial, self._fault, self._servers = trial, fault, servers
        self._ranks = range(BUILDS[trial.build].ranks)
        self._replicas = [(server, rank) for server in servers for rank in self._ranks]
        self._salt = uuid.uuid4().hex  # so that no earlier trial's text is in an engine's cache
        self._readings = [[] for _ in self._replicas]
        self._programs, self._clients = [], {}
        self.intake = None  # the port of the metrics of the `watch` that takes the spans
        self.host_lag_s = 0
        self._answers = 0  # with those of calls that bypass the gateway
        self.outcomes = []

    async def set_up(self):
        await asyncio.gather(*(self._prepare(server, rank) for server, rank in self._replicas))
        await self._start_intake()
        ports = [server.port for server in self._servers]
        for replica in self._fault.hops if self._fault else ():
            ports[replica] = (await Hop.open(self, ports[replica])).port
        suffixes = [f"/{rank}" for rank in self._ranks] if len(self._ranks) > 1 else [""]
        self.names = [f"{HOST}:{port}{suffix}" for port in ports for suffix in suffixes]
        upstreams = (f"--upstream=http://{HOST}:{port}" for port in ports)
        gateway, self._port, _ = await self.serve("--no-access-log", *upstreams)
        self._programs.append(gateway)
        if self._trial.staged == "slow_client":
            self._port = (await Hop.open(self, self._port)).port

    async def _start_intake(self):
        (port,) = free_ports(1)
        pool = {"replicas": [f"http://{server.name}" for server in self._servers]}
        (self.folder / "engines.yaml").write_text(json.dumps({"pools": [pool]}))
        flags = ("--otlp-grpc", f"{HOST}:{port}", "--config", "engines.yaml")
        self.intake = await self.watch(SOURCES["spans"], *flags)
        for server in self._servers:
            server.spans.to = port
            self.callback(setattr, server.spans, "to", None)

    async def watch(self, store, *flags):
        """Starts `tailgate watch`, and returns the port of its metrics."""
        (port,) = free_ports(1)
        flags = ("--records", store, "--listen", f"{HOST}:{port}", *flags)
        self._programs.append(program := self.start("watch", *TAILGATE_COMMAND, "watch", *flags))
        await program.wait_for_port(port, "/metrics")
        return port

    async def play(self):
        self._start = time.time() + _SETTLE_S
        calls = (self._fault and self._fault.calls) or self._trial.calls
        paces = self._fault.paces if self._fault else ()
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch_engines())
            await asyncio.gather(*map(self._send, calls), *(self._pace(*pace) for pace in paces))
            watching.cancel()
        if not await comes_true(lambda: self._spans() >= self._answers, _SPANS_WITHIN_S):
            raise BrokenRun(f"{self.folder}: {self._answers} answers left {self._spans()} spans")

    async def stop(self):
        for program in self._programs:
            await program.stop()

    def truth(self):
        trial, fault = self._trial, self._fault
        engines = summary_of_engines(self._readings)
        place = self.place_of(fault) if fault else {}
        measured = judge(trial, fault, place, self.outcomes, engines, self.host_lag_s)
        return {
            "seed": trial.seed,
            "staged": trial.staged if fault else "healthy",
            "counts": measured.pop("counts"),
            "causes": true_causes(trial, engines) if fault else [],
            "place": place,
            "started": self.moment(0),
            "onset": fault and self.moment(fault.onset_s),
            "end": self.moment(fault.end_s) if fault and fault.end_s < trial.duration_s else None,
            "size": fault and fault.size,
            "fleet": {"build": trial.build, "replicas": self.names, "pace": trial.pace},
            "traffic": {
                "duration_s": trial.duration_s,
                "rate": trial.rate,
                "busy": trial.busy,
                "streamed": trial.streamed,
                "trace": trial.trace,
                "apps": [] if trial.trace else [asdict(app) for app in trial.apps],
            },
            "clients": measured,
            "engines": engines,
        }

    def place_of(self, fault):
        replica = None if fault.replica is None else self.names[fault.replica]
        return {key: name for key, name in (("replica", replica), ("app", fault.app)) if name}

    def _spans(self):
        return query(self.folder / SOURCES["spans"], "SELECT count(*) FROM records")[0][0]

    def moment(self, at_s):
        return datetime.fromtimestamp(self._start + at_s, UTC).isoformat()

    def now_s(self):
        return time.time() - self._start

    async def _until(self, at_s):
        await asyncio.sleep(at_s - self.now_s())
        self.host_lag_s = max(self.host_lag_s, self.now_s() - at_s)

    async def _prepare(self, server, rank):
        """A fleet that has run for a while holds its apps' system prompts."""
        server.set_pace(rank, slowdown=0)
        openings = {
            call.passages[:1] for call in self._trial.calls if call.passages[0][0] == "system"
        }
        for passages in openings:
            body = chat_body(Call(0, "", passages, 0, answer_tokens=1, stream=False), self._salt)
            await fetch(server.port, _CHAT, body, _JSON | _UNTRACED | {_RANK: str(rank)})
        server.set_pace(rank, **self._trial.pace)

    async def _pace(self, at_s, replica, slowdown, frozen_s):
        await self._until(at_s)
        server, rank = self._replicas[replica]
        frozen_until = time.time() + frozen_s
        server.set_pace(rank, **self._trial.pace, slowdown=slowdown, frozen_until=frozen_until)

    async def _watch_engines(self):
        while True:
            now = [rank for one in self._servers for rank in await one.signals()]
            for readings, reading in zip(self._readings, now, strict=True):
                readings.append(reading)
            await asyncio.sleep(_READ_ENGINES_EVERY_S)

    async def _send(self, call):
        await self._until(call.at_s)
        port, headers = self._port, _JSON | {"x-tailgate-app": call.app} | call.headers
        if call.pinned_to is not None:
            headers["x-tailgate-replica"] = self.names[call.pinned_to]
        if call.direct_to is not None:
            server, rank = self._replicas[call.direct_to]
            port, headers[_RANK] = server.port, str(rank)
        if port not in self._clients:
            self._clients[port] = Client(f"http://{HOST}:{port}")
        replica, first_s, last, ok = None, None, b"", False
        with suppress(HttpError):
            async with self._clients[port].stream(
                "POST", _CHAT, chat_body(call, self._salt), headers
            ) as got:
                replica = got.headers.get("x-tailgate-replica")
                async for piece in got:
                    first_s = first_s or self.now_s() - call.at_s
                    last = last[-20:] + piece
                ok = got.status == 200 and (not call.stream or b"[DONE]" in last)
        self._answers += ok
        if call.direct_to is None:
            times = (first_s if ok and call.stream else None, self.now_s() - call.at_s)
            who = (call.at_s, call.app, replica, "x-hop" in headers)
            self.outcomes.append(Outcome(*who, ok, *times, *self._trial.alone_s(call)))
