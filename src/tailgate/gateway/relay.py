"""The data port: a plain ASGI callable."""

import asyncio
from collections.abc import Iterator
from time import monotonic

from starlette.types import Receive, Scope, Send

from tailgate.gateway.attempt import Attempt
from tailgate.gateway.client import Client
from tailgate.gateway.exchange import Exchange
from tailgate.gateway.overload import Overload
from tailgate.gateway.services import Services
from tailgate.reason import Reason


class Relay:
    def __init__(self, services: Services, admin_port: int) -> None:
        self.services = services
        # By this header `tailgate load` knows a gateway, and where to ask for the local token.
        self._health_headers = [(b"x-tailgate-admin-port", b"%d" % admin_port)]
        self.draining = False
        self._open: set[Exchange] = set()
        self._overload = Overload()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Taken out, or the connection and its last request would keep each other alive.
        client = Client(send, scope["state"].pop("connection"))
        if scope["path"] == "/health" and scope["method"] in ("GET", "HEAD"):
            status, state = (503, b"draining") if self.draining else (200, b"ok")
            client.answer(status, b'{"status":"%b"}' % state, self._health_headers)
            return
        exchange = Exchange(self.services, scope, receive, client)
        overloaded = self._overload.refuses(exchange.inbound.waited_s, monotonic(), len(self._open))
        self._open.add(exchange)
        try:
            await exchange.run(overloaded)
        finally:
            self._open.discard(exchange)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def attempts_under_way(self) -> Iterator[Attempt]:
        return filter(None, (exchange.attempt for exchange in self._open))

    async def until_idle(self) -> None:
        while self._open:
            await asyncio.sleep(0.02)

    def stop_all(self) -> None:
        for exchange in list(self._open):
            exchange.stop(Reason.SHUTDOWN)
