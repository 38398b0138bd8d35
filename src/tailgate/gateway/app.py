"""The gateway as FastAPI apps: the relay, and beside it the metrics, probes and records.

`tailgate serve` gives each a port. Another app may mount them instead.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import islice
from time import monotonic
from typing import Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from fastapi.telemetry import TelemetryConfig
from starlette.types import Receive, Scope, Send

from tailgate import __version__
from tailgate.config.units import names_loopback
from tailgate.fleet.replica import Replica
from tailgate.fleet.signals import Signals
from tailgate.fleet.supervisor import PoolSupervisor
from tailgate.gateway.attempt import Attempt
from tailgate.gateway.client import AsgiClient, Client, DirectClient
from tailgate.gateway.exchange import Exchange
from tailgate.gateway.timing import Overload
from tailgate.gateway.upstreams import Services
from tailgate.net.server import CONNECTION
from tailgate.record import Reason

_MODELS_SHOWN = 100
_IDLE_POLL_S = 0.02
# Our spans and metrics come from records. FastAPI's own would hold query strings, and so keys.
_NO_TELEMETRY = TelemetryConfig(tracing=False, metrics=False, logs=False, auto_configure=False)
_NOT_STARTED = (
    "tailgate has not been started, and a mounted app gets no lifespan from its host. Create the "
    "host with FastAPI(lifespan=relay.lifespan), or put `async with relay.lifespan():` around the "
    "`yield` of its own lifespan"
)


class Relay:
    """The requests that a running gateway has open."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self.admin_port: int | None = None  # only `serve` has one
        self.draining = False
        self.exchanges: set[Exchange] = set()
        self._overload = Overload()

    async def serve(self, scope: Scope, client: Client) -> None:
        if scope["path"] == "/health" and scope["method"] in ("GET", "HEAD"):
            self._answer_health(client)
            return
        exchange = Exchange(self.services, scope, client)
        waited_s = exchange.request.waited_s
        overloaded = self._overload.refuses(waited_s, monotonic(), len(self.exchanges))
        self.exchanges.add(exchange)
        try:
            await exchange.run(overloaded)
        finally:
            self.exchanges.discard(exchange)

    def _answer_health(self, client: Client) -> None:
        status, state = (503, b"draining") if self.draining else (200, b"ok")
        # By this header `tailgate load` knows a gateway, and where to ask for the local token.
        headers = [(b"x-tailgate-admin-port", b"%d" % self.admin_port)] if self.admin_port else []
        client.answer(status, b'{"status":"%b"}' % state, headers)

    @property
    def open_requests(self) -> int:
        return len(self.exchanges)

    def attempts_under_way(self) -> Iterator[Attempt]:
        return filter(None, (exchange.attempt for exchange in self.exchanges))

    async def until_idle(self) -> None:
        while self.exchanges:
            await asyncio.sleep(_IDLE_POLL_S)

    def stop_all(self) -> None:
        for exchange in list(self.exchanges):
            exchange.stop(Reason.SHUTDOWN)


class RelayApp(FastAPI):
    """Relays every request that no route of its own takes. `admin` is the other app."""

    def __init__(self, running: Callable[[], AbstractAsyncContextManager[Relay]]) -> None:
        super().__init__(
            lifespan=self.lifespan,
            openapi_url=None,
            redirect_slashes=False,
            telemetry=_NO_TELEMETRY,
        )
        self._running = running
        self._relay: Relay | None = None
        self.router.default = self._relay_request
        self.admin = _admin_app(self._started)

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """Opens the store and watches the replicas. At its end, the last records are written."""
        if self._relay is not None:
            raise RuntimeError("tailgate is running already; enter its lifespan once")
        async with self._running() as self._relay:
            try:
                yield
            finally:
                self._relay = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The relay handles its own errors, so FastAPI's layers are needed only for additions."""
        if scope["type"] != "http" or self.router.routes or self.user_middleware or self.root_path:
            await super().__call__(scope, receive, send)
        else:
            await self._relay_request(scope, receive, send)

    def _started(self) -> Relay:
        if self._relay is None:
            raise RuntimeError(_NOT_STARTED)
        return self._relay

    async def _relay_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay = self._started()
        # It is taken out, or the connection and its last request would keep each other alive.
        if connection := scope.get("state", {}).pop(CONNECTION, None):
            await relay.serve(scope, DirectClient(receive, connection))
        elif scope["type"] == "http":
            async with AsgiClient(scope, receive, send) as client:
                await relay.serve(_without_prefix(scope), client)
        else:
            await send({"type": "websocket.close"})


def _without_prefix(scope: Scope) -> Scope:
    """The raw path goes upstream, so it must say the same as the path that is checked."""
    prefix, path = scope.get("root_path", ""), scope["path"]
    path = path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path
    raw_path = (scope.get("raw_path") or b"").removeprefix(prefix.encode())
    if not raw_path.startswith(b"/") or unquote(raw_path) != path:
        raw_path = quote(path, safe="/:@").encode()
    return {**scope, "path": path, "raw_path": raw_path}


def _admin_app(started: Callable[[], Relay]) -> FastAPI:
    app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY)

    async def require_operator(request: Request) -> None:
        _check_operator(request, started())

    operators = APIRouter(dependencies=[Depends(require_operator)])

    @app.get("/healthz")
    async def healthz() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/readyz")
    async def readyz() -> Response:
        relay = started()
        if relay.draining:
            return JSONResponse({"status": "draining"}, 503)
        if not relay.services.fleet.is_ready():  # or a rollout would replace working gateways
            return JSONResponse({"status": "waiting for discovery"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        content_type, text = started().services.exposition(request.headers.get("accept", ""))
        headers = {"content-type": content_type}
        if request.scope["http_version"] == "1.0":  # it has no chunks
            return Response(b"".join([piece async for piece in text]), headers=headers)
        return StreamingResponse(text, headers=headers)

    @operators.get("/token")
    async def token() -> Response:
        services = started().services
        if services.secrets.admin_token is not None:
            raise HTTPException(404, "the token is the one that admin_token_env names")
        return JSONResponse({"token": services.local_token.decode()})

    @operators.get("/status")
    async def status() -> Response:
        return JSONResponse(_status_of(started()))

    @operators.get("/requests/{any_id:path}")
    async def requests(any_id: str) -> Response:
        try:
            return await asyncio.to_thread(_records_with, any_id, started().services)
        except OSError as error:
            raise HTTPException(503, str(error)) from None

    app.include_router(operators)
    return app


def _check_operator(request: Request, relay: Relay) -> None:
    """The caller's address says nothing: behind a sidecar's proxy, every caller is on loopback."""
    services = relay.services
    if services.secrets.admin_token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if services.is_admin_token(given.strip().encode("latin-1")) and scheme.lower() == "bearer":
            return
        why = "send the admin token as `Authorization: Bearer TOKEN`"
    elif relay.admin_port is None:
        why = "an embedded gateway can't know who reaches it, so this needs admin_token_env"
    elif not (address := services.settings.admin_listen).is_loopback:
        why = f"admin_listen {address} is not loopback, so this needs a token; set admin_token_env"
    elif names_loopback(request.headers.get("host", "")):
        return
    else:
        raise HTTPException(403, "the admin port is on loopback, so call it localhost or 127.0.0.1")
    raise HTTPException(401, why, {"www-authenticate": "Bearer"})


def _records_with(any_id: str, services: Services) -> Response:
    if records := [record.to_json() for record in services.lookup(any_id)]:
        return JSONResponse({"records": records})
    why = "no record has this ID; one appears within 2 s of its request's end"
    return JSONResponse({"records": [], "detail": why}, 404)


def _status_of(relay: Relay) -> dict[str, Any]:
    services, now = relay.services, monotonic()
    return {
        "gateway": services.name,
        "version": __version__,
        "draining": relay.draining,
        "open_requests": relay.open_requests,
        "settings_error": services.settings_error,
        "pools": [
            _pool_status(supervisor, now) for supervisor in services.fleet.supervisors.values()
        ],
    }


def _pool_status(supervisor: PoolSupervisor, now: float) -> dict[str, Any]:
    pool, routing = supervisor.pool, supervisor.pool.settings.routing
    return {
        "name": pool.name,
        "models": pool.settings.models or sorted(supervisor.listed_models),
        "policy": "observe" if pool.settings.observe else routing.policy,
        "mode": routing.mode,
        "effective_limit": pool.effective_limit,
        "configured_limit": routing.max_concurrency,
        "queued": len(pool.queue),
        "discovery_error": supervisor.trouble,
        "replicas": [_replica_status(replica, now) for replica in pool.replicas],
    }


def _replica_status(replica: Replica, now: float) -> dict[str, Any]:
    server, signals, state = replica.server, replica.signals or Signals(), replica.state
    reason = server.down or replica.health.ejected or replica.health.verdict
    return {
        "name": replica.name,
        "url": str(server.origin),
        "engine": server.engine,
        "external": server.is_external,
        "ours": server.is_ours,
        "models": list(islice(server.models or server.pool.named_models, _MODELS_SHOWN)),
        "state": state,
        "healthy": state == "healthy",
        "reason": reason or (server.why_unreachable if server.tls_error else None),
        "tls_error": server.tls_error,
        "stalled": replica.health.stalled_since is not None,
        "warmup": replica.warmup,
        "labels": replica.labels,
        "inflight": replica.inflight,
        "limit": replica.limit,
        "slots": server.stated_slots or replica.slot_detector.slots,
        "avoided_for_s": round(max(0.0, replica.avoid_until - now), 1),
        "slowness": round(replica.pace.slowness, 2),
        "standstill_s": round(replica.pace.standstill_s, 1),
        "engine_running": signals.running,
        "engine_waiting": signals.waiting,
        "engine_deferred": signals.deferred,
        "advice": replica.deferrals.advice,
        "kv_usage": signals.kv_usage,
        "prefix_cache_hits": signals.prefix_hits,
        "prefix_cache_queries": signals.prefix_queries,
        "gpu_usage": replica.gpu_usage,
        "replica_age_s": None if server.is_opaque else round(now - replica.born_at, 1),
        "signals_age_ms": round((now - replica.signals_at) * 1000) if replica.signals else None,
    }
