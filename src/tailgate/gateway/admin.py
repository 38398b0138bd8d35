"""The admin port: metrics, probes and records."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Callable

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from tailgate.gateway.relay import Relay
from tailgate.gateway.status import status_of
from tailgate.record import Record

# From an Accept header, the content type and the text.
Exposition = Callable[[str], tuple[str, AsyncIterator[bytes]]]
# The records with an ID. It blocks, and raises OSError if the store can't be read.
Lookup = Callable[[str], list[Record]]


def admin_app(relay: Relay, exposition: Exposition, lookup: Lookup) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    async def require_token(request: Request) -> None:
        token = relay.services.secrets.admin_token
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), token or b"")
        if token is not None and not (matches and scheme.lower() == "bearer"):
            why = "send the admin token as `Authorization: Bearer TOKEN`"
            raise HTTPException(401, why, {"www-authenticate": "Bearer"})

    @app.get("/healthz")
    async def healthz() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/readyz")
    async def readyz() -> Response:
        if relay.draining:
            return JSONResponse({"status": "draining"}, 503)
        if not relay.services.fleet.is_ready():  # or a rollout would replace working gateways
            return JSONResponse({"status": "waiting for discovery"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        content_type, text = exposition(request.headers.get("accept", ""))
        return StreamingResponse(text, headers={"content-type": content_type})

    @app.get("/status", dependencies=[Depends(require_token)])
    async def status() -> Response:
        return JSONResponse(status_of(relay))

    @app.get("/requests/{any_id:path}", dependencies=[Depends(require_token)])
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

    return app
