"""One simulated engine and the three routes to it: direct, vllm-router and tailgate."""

import asyncio
import contextlib
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

from benchmarks.client import BrokenRun, Connection
from benchmarks.span_sink import SpanSink

DIRECT, ROUTER, TAILGATE = "direct", "vllm-router", "tailgate"
ROUTER_POLICY = "round_robin"
_SCRAPE_EVERY_S = 1
_TAILGATE_COMMAND = (sys.executable, "-m", "tailgate")


@dataclass
class Route:
    name: str
    port: int
    proxy: psutil.Process | None = None
    requests: int = 0

    def cpu_s(self):
        """User and system time of all the proxy's threads."""
        return sum(self.proxy.cpu_times()[:2])

    def resident_mb(self):
        return self.proxy.memory_info().rss / 1e6

    @contextlib.asynccontextmanager
    async def connections(self, count):
        opened = [await Connection.open(self.port) for _ in range(count)]
        try:
            yield opened
        finally:
            for connection in opened:
                connection.close()

    async def stream(self, connection, tokens):
        self.requests += 1
        return await connection.stream(tokens)


class Stack(contextlib.AsyncExitStack):
    """Fresh processes, for an engine whose pace no load changes."""

    def __init__(self, ttft_ms, tpot_ms):
        super().__init__()
        self._pace = ("--ttft-ms", ttft_ms, "--tpot-ms", tpot_ms)

    async def __aenter__(self):
        try:
            await self._start()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def _start(self):
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._sink = self.enter_context(SpanSink())
        self._http = await self.enter_async_context(httpx2.AsyncClient(timeout=30, trust_env=False))
        engine, router, router_metrics, tailgate, admin = _free_ports(5)
        upstream = f"http://127.0.0.1:{engine}"
        simulate = [*_TAILGATE_COMMAND, "simulate", "--flat", "--port", engine, *self._pace]
        route = [
            *(ROUTER, "--worker-urls", upstream, "--policy", ROUTER_POLICY),
            *("--host", "127.0.0.1", "--port", router, "--worker-startup-check-interval", 1),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", router_metrics),
        ]
        serve = [
            *(*_TAILGATE_COMMAND, "serve", "--upstream", upstream),
            *("--listen", f"127.0.0.1:{tailgate}", "--admin-listen", f"127.0.0.1:{admin}"),
        ]
        await self._run(simulate, engine)
        tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": self._sink.url}
        self.direct = Route(DIRECT, engine)
        self.router = Route(ROUTER, router, await self._run(route, router))
        self.tailgate = Route(TAILGATE, tailgate, await self._run(serve, tailgate, tracing))
        self._scraping = asyncio.create_task(self._scrape(router_metrics, admin))
        self.callback(self._scraping.cancel)

    async def _run(self, command, port, env=None):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TAILGATE_", "OTEL_")) and not name.lower().endswith("_proxy")
        }
        log = self._folder / f"{port}.log"
        with log.open("w") as out:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self._folder,
                env=inherited | (env or {}),
                stdout=out,
                stderr=out,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx2.TransportError):
                if (await self._http.get(f"http://127.0.0.1:{port}/health")).is_success:
                    return psutil.Process(process.pid)
            await asyncio.sleep(0.1)
        raise BrokenRun(f"{process.args} did not start:\n{log.read_text()[-2000:]}")

    async def _scrape(self, *ports):
        while True:
            for port in ports:
                (await self._http.get(f"http://127.0.0.1:{port}/metrics")).raise_for_status()
            await asyncio.sleep(_SCRAPE_EVERY_S)

    async def settle(self):
        """Wait for the work that tailgate does after a request, and prove that it was done."""
        deadline = time.monotonic() + 15
        sent = self.tailgate.requests
        while (done := (self._complete_records(), self._sink.requests_traced)) != (sent, sent):
            if time.monotonic() > deadline:
                raise BrokenRun(f"{sent} requests left {done[0]} full records and {done[1]} spans")
            await asyncio.sleep(0.05)
        if self._scraping.done():
            raise BrokenRun(f"a scrape failed: {self._scraping.exception()!r}")

    def _complete_records(self):
        """The client doesn't ask for usage, so a token count shows that injection was on."""
        query = "SELECT count(*) FROM records WHERE outcome = 'ok' AND output_tokens > 0"
        with contextlib.closing(sqlite3.connect(self._folder / "tailgate.db")) as store:
            return store.execute(query).fetchone()[0]


def _free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]
