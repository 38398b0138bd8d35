"""A real gateway on the test's own event loop, where its tasks and slots can be counted."""

import asyncio
import contextlib
import json
import socket
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx2
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tailgate import create_app
from tailgate.config import Sources
from tailgate.runtime.process import Gateway
from tailgate.sim import EngineConfig
from tailgate.sim.http import running_fleet
from tests.support.embedded import PREFIX, StockServer, host_of
from tests.support.events import CHAT, chat_body
from tests.support.tls import UNUSED_TLS
from tests.support.upstream import Upstream
from tests.support.waiting import eventually


@dataclass
class Received:
    status: int
    headers: httpx2.Headers
    body: bytes
    broken: bool

    def json(self):
        return json.loads(self.body)


def samples(text, name, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


class GatewayClient:
    """What a user can do with a gateway, wherever it runs."""

    prefix = ""  # of the paths, where the gateway is mounted

    def connect(self, url, admin_url, verify=UNUSED_TLS):
        self.url, self.admin_url = url, admin_url
        limits = httpx2.Limits(max_connections=None)
        self.http = httpx2.AsyncClient(timeout=60, limits=limits, verify=verify, trust_env=False)

    async def send(self, body=None, path=CHAT, headers=None, method="POST"):
        """The response's bytes as they came, and whether it broke off."""
        if not isinstance(body, bytes):
            body = json.dumps(chat_body() if body is None else body).encode()
        content = body if method == "POST" else None
        headers = {"content-type": "application/json", **(headers or {})}
        pieces, broken = [], False
        async with self.http.stream(method, self.url + path, content=content, headers=headers) as r:
            try:
                async for piece in r.aiter_raw():
                    pieces.append(piece)
            except (httpx2.RemoteProtocolError, httpx2.ReadError):
                broken = True
        return Received(r.status_code, r.headers, b"".join(pieces), broken)

    async def open(self, body=None, path=CHAT, headers=(), length=None, small_window=False):
        """A request on a bare socket, for clients that misbehave."""
        if not isinstance(body, bytes):
            body = json.dumps(chat_body() if body is None else body).encode()
        sock = socket.socket()
        if small_window:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        sock.connect(("127.0.0.1", urlsplit(self.url).port))
        reader, writer = await asyncio.open_connection(sock=sock)
        framing = "transfer-encoding: chunked" if length == "chunked" else None
        framing = framing or f"content-length: {length or len(body)}"
        lines = [f"POST {self.prefix}{path} HTTP/1.1", "host: gateway", framing, *headers, "", ""]
        writer.write("\r\n".join(lines).encode() + body)
        return reader, writer

    async def admin(self, path, **options):
        return await self.http.get(self.admin_url + path, **options)

    async def metrics(self):
        return (await self.admin("/metrics")).text

    async def metric(self, name, **labels):
        return sum(sample.value for sample in samples(await self.metrics(), name, **labels))

    async def replicas(self):
        """From /status, by name."""
        pools = (await self.admin("/status")).json()["pools"]
        return {replica["name"]: replica for pool in pools for replica in pool["replicas"]}

    async def until_replicas(self, field, expected, seconds=20):
        """Until `field` of /status has these values, by replica."""
        found = None

        async def matches():
            nonlocal found
            found = {name: replica[field] for name, replica in (await self.replicas()).items()}
            return found == expected

        try:
            await eventually(matches, seconds)
        except AssertionError:
            raise AssertionError(f"{field} is {found}, not {expected}") from None

    async def stored(self, request_id, count=1):
        async def found():
            records = (await self.admin(f"/requests/{request_id}")).json()["records"]
            return records if len(records) >= count else None

        return await eventually(found)


class InProcess(GatewayClient):
    def watch(self, relay):
        self.relay, self.services = relay, relay.services
        self.records = []
        self._taken = 0
        emit = self.services.emit
        self.services.emit = lambda record: (self.records.append(record), emit(record))

    async def record(self):
        """The next one."""
        await eventually(lambda: len(self.records) > self._taken)
        self._taken += 1
        return self.records[self._taken - 1]

    @property
    def inflight(self):
        return sum(r.inflight for pool in self.services.fleet.pools for r in pool.replicas)

    def is_blocked(self):
        """Whether a client has held its response up for longer than a burst takes to pass."""
        since = [exchange.client.blocked_since for exchange in self.relay.exchanges]
        return any(at and time.monotonic() - at > 0.05 for at in since)

    async def assert_nothing_left(self):
        await eventually(lambda: not self.relay.open_requests)
        assert self.inflight == 0
        assert not any(pool.queue for pool in self.services.fleet.pools)
        assert self.services.body_memory.used == 0
        await eventually(lambda: not _request_tasks())


class OnItsPorts(InProcess):
    """As `tailgate serve` runs it."""

    async def start(self, config, environ, verify):
        self.config = config
        self.gateway = Gateway(Sources(config, environ=environ))
        self.wiring = self.gateway.wiring
        self.watch(self.gateway.relay)
        self.events, outputs = [], self.wiring.outputs
        report = outputs.emit_event
        outputs.emit_event = lambda event: (self.events.append(event), report(event))
        await self.gateway.start()
        self.connect(self.gateway.data.url, self.gateway.admin.url, verify)

    def as_source(self, source):
        """The headers of test traffic."""
        return {"x-tailgate-source": source, "x-tailgate-admin-token": self.services.local_token}

    def happened(self, *kinds):
        return [(e.kind, e.replica, e.reason) for e in self.events if e.kind in kinds]

    @property
    def client_connections(self):
        return self.gateway.data._state.connections

    async def stop(self):
        await self.http.aclose()
        self.gateway.hurry()
        await self.gateway.drain()


class Mounted(InProcess):
    prefix = PREFIX

    async def start(self, config, environ, verify):
        environ = {"TAILGATE_ADMIN_TOKEN_ENV": "ADMIN", "ADMIN": "t0ken", **environ}
        self.app = create_app(config, environ=environ)
        self.server = await StockServer().start(self.within(self.app))
        self.watch(self.app._relay)
        self.client_connections = self.server.connections
        self.connect(self.server.url + self.prefix, f"{self.server.url}/tailgate")

    def within(self, relay):
        return host_of(relay)

    async def admin(self, path):
        return await super().admin(path, headers={"authorization": "Bearer t0ken"})

    async def stop(self):
        await self.http.aclose()
        await self.server.stop()


class Alone(Mounted):
    prefix = ""

    def within(self, relay):
        relay.mount("/tailgate", relay.admin)
        return relay


WAYS = {"serve": OnItsPorts, "mounted": Mounted, "alone": Alone}


def _request_tasks():
    """Probes of replicas use the transports' tasks as well, but only for moments."""
    names = ("RequestResponseCycle.run_asgi", "AsgiClient._send_all", "AsgiClient._watch")
    names += ("Connections._send_anew",)
    return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__ in names]


def write_settings(folder, upstreams, pool=None, **settings):
    replicas = [getattr(upstream, "url", upstream) for upstream in upstreams]
    # A scripted server that is no engine sends usage unasked, so its bytes pass as they are.
    is_scripted = upstreams and all(isinstance(u, Upstream) and not u.engine for u in upstreams)
    if is_scripted and (pool or {}).get("engine") in (None, "provider"):
        pool = {"inject_usage": "off", **(pool or {})}
    defaults = {
        "listen": "127.0.0.1:0",
        "admin_listen": "127.0.0.1:0",
        "access_log": False,
        "records": {"url": str(folder / "tailgate.db")},
        "pools": [{"replicas": replicas, **(pool or {})}],
    }
    path = folder / "tailgate.yaml"
    path.write_text(yaml.safe_dump(defaults | settings))
    return path


class Harness(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.way = "serve"

    async def upstream(self, *args, **options):
        upstream = await Upstream(*args, **options).start()
        self.push_async_callback(upstream.stop)
        return upstream

    async def gateway(self, *upstreams, environ=None, verify=UNUSED_TLS, **settings):
        running = WAYS[self.way]()
        await running.start(
            write_settings(self.folder, upstreams, **settings), environ or {}, verify
        )
        self.push_async_callback(running.stop)
        return running

    async def simulated(self, count, **config):
        """Replicas that serve the model `m`."""
        config = EngineConfig(**{"model": "m", "ttft_ms": 2, "tpot_ms": 2} | config)
        replicas = await self.enter_async_context(running_fleet(count, config))
        for replica in replicas:
            replica.name = replica.url.removeprefix("http://")
        return replicas

    async def pair(self, *args, engine=None, **settings):
        upstream = await self.upstream(*args, engine=engine)
        return upstream, await self.gateway(upstream, **settings)

    async def process(self, *arguments, **options):
        from tests.support.process import Served

        served = await Served.start(self.folder, *arguments, **options)
        self.push_async_callback(served.stop)
        return served
