"""`/status`: each pool's replicas and their state.

The admin port: metrics, probes and records.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from itertools import islice
from time import monotonic
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from tailgate import __version__
from tailgate.config.units import names_loopback
from tailgate.fleet.replica import Replica
from tailgate.fleet.signals import Signals
from tailgate.fleet.supervisor import PoolSupervisor
from tailgate.gateway.exchange import Relay
from tailgate.gateway.services import Services
from tailgate.record import Record

_MODELS_SHOWN = 100


def status_of(relay: Relay) -> dict[str, Any]:
    services, now = relay.services, monotonic()
    return {
        "gateway": services.name,
        "version": __version__,
        "draining": relay.draining,
        "open_requests": relay.open_requests,
        "settings_error": services.settings_error,
        "pools": [_pool(keeper, now) for keeper in services.fleet.keepers.values()],
    }


def _pool(keeper: PoolSupervisor, now: float) -> dict[str, Any]:
    pool, routing = keeper.pool, keeper.pool.settings.routing
    return {
        "name": pool.name,
        "models": pool.settings.models or sorted(keeper.listed_models),
        "policy": "observe" if pool.settings.observe else routing.policy,
        "mode": routing.mode,
        "effective_limit": pool.effective_limit,
        "configured_limit": routing.max_concurrency,
        "queued": len(pool.queue),
        "discovery_error": keeper.trouble,
        "replicas": [_replica(replica, now) for replica in pool.replicas],
    }


def _replica(replica: Replica, now: float) -> dict[str, Any]:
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


# From an Accept header, the content type and the text.
Exposition = Callable[[str], tuple[str, AsyncIterator[bytes]]]
# The records with an ID. It blocks, and raises OSError if the store can't be read.
Lookup = Callable[[str], list[Record]]


def admin_app(relay: Relay, exposition: Exposition, lookup: Lookup) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    services = relay.services

    async def require_operator(request: Request) -> None:
        _check_operator(request, services)

    operators = APIRouter(dependencies=[Depends(require_operator)])

    @app.get("/healthz")
    async def healthz() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/readyz")
    async def readyz() -> Response:
        if relay.draining:
            return JSONResponse({"status": "draining"}, 503)
        if not services.fleet.is_ready():  # or a rollout would replace working gateways
            return JSONResponse({"status": "waiting for discovery"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        content_type, text = exposition(request.headers.get("accept", ""))
        headers = {"content-type": content_type}
        if request.scope["http_version"] == "1.0":  # it has no chunks
            return Response(b"".join([piece async for piece in text]), headers=headers)
        return StreamingResponse(text, headers=headers)

    @operators.get("/token")
    async def token() -> Response:
        if services.secrets.admin_token is not None:
            raise HTTPException(404, "the token is the one that admin_token_env names")
        return JSONResponse({"token": services.local_token.decode()})

    @operators.get("/status")
    async def status() -> Response:
        return JSONResponse(status_of(relay))

    @operators.get("/requests/{any_id:path}")
    async def requests(any_id: str) -> Response:
        def answer() -> Response:
            records = [record.to_json() for record in lookup(any_id)]
            if not records:
                why = "no record has this ID; one appears within 2 s of its request's end"
                return JSONResponse({"records": [], "detail": why}, 404)
            return JSONResponse({"records": records})

        try:
            return await asyncio.to_thread(answer)
        except OSError as error:
            raise HTTPException(503, str(error)) from None

    app.include_router(operators)
    return app


def _check_operator(request: Request, services: Services) -> None:
    """The caller's address says nothing: behind a sidecar's proxy, every caller is on loopback."""
    if services.secrets.admin_token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (
            services.is_admin_token(given.strip().encode("latin-1")) and scheme.lower() == "bearer"
        ):
            why = "send the admin token as `Authorization: Bearer TOKEN`"
            raise HTTPException(401, why, {"www-authenticate": "Bearer"})
    elif not (address := services.settings.admin_listen).is_loopback:
        why = f"admin_listen {address} is not loopback, so this needs a token; set admin_token_env"
        raise HTTPException(401, why, {"www-authenticate": "Bearer"})
    elif not names_loopback(request.headers.get("host", "")):
        raise HTTPException(403, "the admin port is on loopback, so call it localhost or 127.0.0.1")
