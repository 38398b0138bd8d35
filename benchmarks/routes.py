"""A way to the replicas, and what the proxy on it has spent."""

import asyncio
import contextlib
import json
import sqlite3
import time

from benchmarks.client import Connection
from benchmarks.processes import TAILGATE_COMMAND, BrokenRun, fetch
from benchmarks.prompts import Prompts
from benchmarks.span_sink import SpanSink

DIRECT, TAILGATE = "direct", "tailgate"
_AS_PROMETHEUS = {
    "accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "accept-encoding": "gzip",
}
_EVERYTHING_ON = {
    "prices": {"*": {"input": 0.2, "cached": 0.02, "output": 0.6}},
    "slos": {"interactive": {"ttft": "2s", "tpot": "50ms", "target": "99%"}},
}


class Route:
    def __init__(self, name, proxy, port, metrics_port=None):
        self.name, self.proxy, self.port, self.metrics_port = name, proxy, port, metrics_port
        self.prompts = Prompts()  # so that every route gets the same ones
        self.requests = 0  # that have ended

    @contextlib.asynccontextmanager
    async def connections(self, count):
        opened = []
        try:
            for _ in range(count):
                opened.append(await Connection.open(self.port))
            yield opened
        finally:
            for connection in opened:
                connection.close()

    async def stream(self, connection, tokens, headers="", **prompt):
        seed, body = self.prompts.next(tokens, **prompt)
        reply = await connection.stream(seed, tokens, body, headers)
        self.requests += 1
        return reply

    async def cores_used(self, seconds):
        before, began = self.proxy.cpu_s(), time.perf_counter()
        await asyncio.sleep(seconds)
        return (self.proxy.cpu_s() - before) / (time.perf_counter() - began)

    def scrape(self):
        return fetch(self.metrics_port, "/metrics", headers=_AS_PROMETHEUS)

    async def settle(self):
        """Waits for the work that a proxy does after its last answer."""
        while self.proxy:
            before = self.proxy.cpu_s()
            await asyncio.sleep(0.05)
            if self.proxy.cpu_s() - before < 0.01:
                return


class Gateway(Route):
    """tailgate with everything on, which has to prove that it did all of it."""

    def __init__(self, processes, urls, command=TAILGATE_COMMAND, store=None, retention="3650d"):
        self.store = store.resolve() if store else processes.folder / f"{id(self)}.db"
        self.settings = processes.folder / f"{id(self)}.yaml"
        self._urls = urls
        self.keep_records_for(retention)
        self._sink = processes.enter_context(SpanSink())
        tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": self._sink.url}
        started = processes.serve("--config", self.settings, env=tracing, command=command)
        super().__init__(TAILGATE, *started)
        self._log = processes.enter_context(self.proxy.log.open("rb"))
        self._lines_logged = 0
        self.idle_cores = 0
        (self._last_old_row,) = self.query("SELECT coalesce(max(rowid), 0) FROM records")[0]

    def keep_records_for(self, retention):
        replicas = [{"url": url, "name": f"r{number}"} for number, url in enumerate(self._urls)]
        pool = {"name": "default", "replicas": replicas, "routing": {"policy": "prefix"}}
        records = {"url": str(self.store), "retention": retention}
        self.settings.write_text(json.dumps(_EVERYTHING_ON | {"pools": [pool], "records": records}))

    def query(self, sql, *values):
        with contextlib.closing(sqlite3.connect(self.store)) as store:
            return store.execute(sql, values).fetchall()

    async def settle(self, within_s=30):
        deadline = time.monotonic() + within_s
        while set((left := self._outputs()).values()) != {self.requests}:
            if time.monotonic() > deadline:
                raise BrokenRun(f"{self.requests} requests left {left}")
            await asyncio.sleep(0.05)

    def _outputs(self):
        """The client doesn't ask for usage, so a token count shows that injection was on."""
        ((records,),) = self.query(
            "SELECT count(*) FROM records WHERE rowid > ? AND outcome = 'ok' "
            "AND output_tokens > 0 AND engine_running IS NOT NULL AND cost > 0",
            self._last_old_row,
        )
        self._lines_logged += sum(line.startswith(b"{") for line in self._log)
        spans = self._sink.requests_traced
        return {"full records": records, "spans": spans, "log lines": self._lines_logged}

    def wait_for_signals(self):
        def all_are_read():
            page = fetch(self.metrics_port, "/metrics")
            has_slos = b"\ntailgate_slo_target_ratio{" in page
            return has_slos and page.count(b"\ntailgate_engine_running_requests{") == len(
                self._urls
            )

        self.proxy.wait_until(all_are_read)
