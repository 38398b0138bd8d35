"""Plays trials through a real gateway, and keeps its store beside the truth."""

import asyncio
import json
import shutil
import time
import uuid
from contextlib import AsyncExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import groupby

import aiohttp

from benchmarks.processes import HOST, Processes
from benchmarks.results import progress
from benchmarks.vllm.engines import BUILDS
from benchmarks.vllm.hop import faulty_hop
from benchmarks.vllm.traffic import Call
from benchmarks.vllm.truth import Outcome, judge, summary_of_engines, true_causes
from tailgate.load.workloads import made_up_text

STORE, TRUTH = "tailgate.db", "truth.json"
_SETTLE_S = 2.5  # for the gateway to find its replicas healthy, and their ranks
_READ_ENGINES_EVERY_S = 2
_LOOK_AHEAD = 8  # trials that may overtake one that waits for its servers
_UPLOAD_PIECES = 8
_CHAT = "/v1/chat/completions"
_JSON = {"content-type": "application/json"}
_RANK = "x-data-parallel-rank"


async def record_all(trials, servers, out, at_once, gateway_env=None):
    """Each trial, and its twin, as soon as enough servers of its build are idle."""
    waiting, idle, running = list(trials), list(servers), set()

    async def run(trial, borrowed):
        truth = await record(trial, trial.fault, borrowed, out / f"{trial.seed:04}", gateway_env)
        if trial.has_twin and truth["counts"]:
            await record(trial, None, borrowed, out / f"{trial.seed:04}/twin", gateway_env)
        idle.extend(borrowed)

    while waiting or running:
        for trial in waiting[:_LOOK_AHEAD]:
            borrowed = [server for server in idle if server.build == trial.build][: trial.servers]
            if len(running) < at_once and len(borrowed) == trial.servers:
                waiting.remove(trial)
                idle[:] = [server for server in idle if server not in borrowed]
                running.add(asyncio.create_task(run(trial, borrowed)))
        done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()


async def record(trial, fault, servers, folder, gateway_env=None):
    """Without `fault`, the trial's healthy traffic alone. The truth is written last."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    async with AsyncExitStack() as stack:
        ports = [server.port for server in servers]
        for replica in fault.hops if fault else ():
            ports[replica] = await stack.enter_async_context(faulty_hop(ports[replica]))
        flags = ["--no-access-log", *(f"--upstream=http://{HOST}:{port}" for port in ports)]
        processes = stack.enter_context(Processes(folder))
        gateway, port, _ = await asyncio.to_thread(processes.serve, *flags, env=gateway_env)
        # vLLM closes a connection that was idle for 5 s, so the sender gives up its own sooner.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        run = _Run(trial, fault, servers, ports, f"http://{HOST}:{port}", session)
        await run.play()
        await asyncio.to_thread(gateway.stop)
    truth = run.truth()
    (folder / "calls.json").write_text(json.dumps([asdict(outcome) for outcome in run.outcomes]))
    (folder / TRUTH).write_text(json.dumps(truth, indent=1) + "\n")
    progress(f"{folder}: {truth['staged']}{'' if truth['counts'] else ', which does not count'}")
    return truth


class _Run:
    def __init__(self, trial, fault, servers, ports, gateway_url, session):
        self._trial, self._fault, self._servers = trial, fault, servers
        self._gateway_url, self._session = gateway_url, session
        ranks = range(BUILDS[trial.build].ranks)
        self._replicas = [(server, rank) for server in servers for rank in ranks]
        suffixes = [f"/{rank}" for rank in ranks] if len(ranks) > 1 else [""]
        self._names = [f"{HOST}:{port}{suffix}" for port in ports for suffix in suffixes]
        self._salt = uuid.uuid4().hex  # so that no earlier trial's text is in an engine's cache
        self._readings = [[] for _ in self._replicas]
        self._host_lag_s = 0
        self.outcomes = []

    async def play(self):
        self._start = time.time() + _SETTLE_S
        await asyncio.gather(*(self._prepare(server, rank) for server, rank in self._replicas))
        calls = (self._fault and self._fault.calls) or self._trial.calls
        paces = self._fault.paces if self._fault else ()
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch_engines())
            await asyncio.gather(*map(self._send, calls), *(self._pace(*pace) for pace in paces))
            watching.cancel()

    def truth(self):
        trial, fault = self._trial, self._fault
        engines = summary_of_engines(self._readings)
        place = {}
        if fault and fault.replica is not None:
            place["replica"] = self._names[fault.replica]
        if fault and fault.app:
            place["app"] = fault.app
        measured = judge(trial, fault, place, self.outcomes, engines, self._host_lag_s)
        return {
            "seed": trial.seed,
            "staged": trial.staged if fault else "healthy",
            "counts": measured.pop("counts"),
            "causes": true_causes(trial, engines) if fault else [],
            "place": place,
            "started": self._moment(0),
            "onset": fault and self._moment(fault.onset_s),
            "end": self._moment(fault.end_s) if fault and fault.end_s < trial.duration_s else None,
            "size": fault and fault.size,
            "fleet": {"build": trial.build, "replicas": self._names, "pace": trial.pace},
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

    def _moment(self, at_s):
        return datetime.fromtimestamp(self._start + at_s, UTC).isoformat()

    def _now_s(self):
        return time.time() - self._start

    async def _until(self, at_s):
        await asyncio.sleep(at_s - self._now_s())
        self._host_lag_s = max(self._host_lag_s, self._now_s() - at_s)

    async def _prepare(self, server, rank):
        """A fleet that has run for a while holds its apps' system prompts."""
        server.set_pace(rank, slowdown=0)
        openings = {
            call.passages[:1] for call in self._trial.calls if call.passages[0][0] == "system"
        }
        for passages in openings:
            body = self._body(Call(0, "", passages, 0, answer_tokens=1, stream=False))
            headers = _JSON | {_RANK: str(rank)}
            async with self._session.post(
                server.url + _CHAT, data=body, headers=headers
            ) as response:
                response.raise_for_status()
        server.set_pace(rank, **self._trial.pace)

    async def _pace(self, at_s, replica, slowdown, frozen_s):
        await self._until(at_s)
        server, rank = self._replicas[replica]
        frozen_until = time.time() + frozen_s
        server.set_pace(rank, **self._trial.pace, slowdown=slowdown, frozen_until=frozen_until)

    async def _watch_engines(self):
        while True:
            now = [rank for one in self._servers for rank in await one.signals(self._session)]
            for readings, reading in zip(self._readings, now, strict=True):
                readings.append(reading)
            await asyncio.sleep(_READ_ENGINES_EVERY_S)

    async def _send(self, call):
        await self._until(call.at_s)
        url = self._gateway_url
        headers = _JSON | {"x-tailgate-app": call.app} | call.headers
        if call.pinned_to is not None:
            headers["x-tailgate-replica"] = self._names[call.pinned_to]
        if call.direct_to is not None:
            server, rank = self._replicas[call.direct_to]
            url, headers[_RANK] = server.url, str(rank)
        body = self._body(call)
        data = _dripped(body, call.upload_s) if call.upload_s else body
        first_s, last = None, b""
        async with self._session.post(url + _CHAT, data=data, headers=headers) as response:
            async for piece in response.content.iter_any():
                first_s = first_s or self._now_s() - call.at_s
                last = last[-20:] + piece
        if call.direct_to is None:
            ok = response.ok and (not call.stream or b"[DONE]" in last)
            self.outcomes.append(
                Outcome(
                    call.at_s,
                    call.app,
                    response.headers.get("x-tailgate-replica"),
                    "x-hop" in headers,
                    ok,
                    first_s if ok and call.stream else None,
                    self._now_s() - call.at_s,
                    *self._trial.alone_s(call),
                )
            )

    def _body(self, call):
        def text(passages):
            return made_up_text((f"{self._salt}/{name}", tokens) for _, name, tokens in passages)

        messages = [
            {"role": role, "content": text(passages)}
            for role, passages in groupby(call.passages, key=lambda passage: passage[0])
        ]
        body = {"model": "paced", "messages": messages, "max_tokens": call.answer_tokens}
        return json.dumps(body | {"stream": call.stream}).encode()


async def _dripped(body, over_s):
    step = -(-len(body) // _UPLOAD_PIECES)
    for start in range(0, len(body), step):
        yield body[start : start + step]
        await asyncio.sleep(over_s / _UPLOAD_PIECES)
