"""The app of `create_app` under a stock uvicorn on h11, alone or mounted in a host's app."""

import logging

import uvicorn
from fastapi import FastAPI

from tailgate.gateway.client import ResponseAborted

PREFIX = "/team/llm"


class Stamping:
    """A pure ASGI middleware."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def stamped(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-host", b"asgi")]
            await send(message)

        await self.app(scope, receive, stamped)


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers.append("x-host", "http")
    return response


def host_of(relay, **options):
    """It has two of BaseHTTPMiddleware, since the outer one hides what the inner one raises."""
    host = FastAPI(lifespan=relay.lifespan, **options)
    host.middleware("http")(stamp)
    host.add_middleware(Stamping)
    host.middleware("http")(stamp)
    host.mount(PREFIX, relay)
    host.mount("/tailgate", relay.admin)
    return host


def _is_no_abort(entry):
    error = entry.exc_info[1] if entry.exc_info else None
    return not (isinstance(error, ResponseAborted) or "pathsend" in str(error))


class StockServer:
    """Started by hand, because `serve()` would take the test's signals."""

    async def start(self, app):
        logging.getLogger("uvicorn.error").addFilter(_is_no_abort)
        options = {"http": "h11", "ws": "none", "log_config": None, "timeout_keep_alive": 600}
        config = uvicorn.Config(app, port=0, lifespan="on", proxy_headers=False, **options)
        config.load()
        self._server = server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup()
        await server.on_tick(0)  # sets its Date and Server headers
        self.url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        self.connections = server.server_state.connections
        return self

    async def stop(self):
        if not self._server.servers[0].is_serving():
            return
        self._server.servers[0].close()
        await self._server.lifespan.shutdown()
        for connection in list(self.connections):
            connection.transport.abort()
