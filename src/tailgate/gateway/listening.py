"""Opening a port and serving it with uvicorn, under our own signal handling."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from tailgate.config import Address, ConfigError, Settings, Watched
from tailgate.gateway.accepting import Acceptor
from tailgate.gateway.arrivals import Arrivals
from tailgate.gateway.connection import ClientConnection
from tailgate.gateway.occupancy import Occupancy
from tailgate.gateway.transport.egress import unusable_pem

# Google's load balancer keeps an idle connection for 600 s, and must be the one to close it.
_KEEP_ALIVE_S = 620
_BACKLOG = 4096
# The kernel would otherwise take megabytes for a client that reads nothing before we notice.
_MOST_UNSENT_BYTES = 128 * 1024


def bind(address: Address, key: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (address.host, address.port),
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=address.host == "::",
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        flag = key.replace("_", "-")
        raise ConfigError(
            f"{key}: cannot listen on {address}: {cause}; pass another --{flag}"
        ) from None
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
    return listener


def server_tls(settings: Settings) -> Watched[ssl.SSLContext] | None:
    """A renewed certificate serves from the next handshake on."""
    if (tls := settings.tls) is None:
        return None
    return Watched(partial(_read_tls, tls.cert, tls.key), (tls.cert, tls.key))


def _read_tls(cert: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ConfigError(f"tls.cert and tls.key: {unusable_pem(error)}") from None
    return context


class Port:
    def __init__(
        self,
        listener: socket.socket,
        protocol: type[ClientConnection],
        occupancy: Occupancy,
        patience_s: Callable[[], float],
        tls: Watched[ssl.SSLContext] | None = None,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self.occupancy = occupancy
        self._patience_s = patience_s
        self._tls = tls
        self._state = ServerState()
        self._server: Acceptor | None = None
        self.url = f"{'https' if tls else 'http'}://{Address(*listener.getsockname()[:2])}"

    async def open(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,  # it would print query strings, which can hold keys
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        config.load()

        def connection(arrivals: Arrivals) -> ClientConnection:
            return self._protocol(config, self._state, arrivals, self.occupancy, self._patience_s())

        self._server = Acceptor(self._listener, connection, self._tls, self.occupancy)

    def retire_connections(self, within_s: float) -> None:
        """Each connection's next response is its last, so clients move to another gateway."""
        self._state.lame_duck = True
        for connection in list(self._state.connections):
            connection.retire(within_s)

    def stop_accepting(self) -> None:
        if self._server is not None:
            self._server.close()
        self._listener.close()
        for connection in list(self._state.connections):
            connection.shutdown()

    async def until_closed(self) -> None:
        """Until clients have taken everything that was written to them."""
        while self._state.connections:
            await asyncio.sleep(0.02)

    def abort_connections(self) -> None:
        for connection in list(self._state.connections):
            connection.transport.abort()
