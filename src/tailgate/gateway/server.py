"""The gateway from its first probe to its last stream."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any

from tailgate.gateway.admin import Exposition, Lookup, admin_app
from tailgate.gateway.connection import AdminConnection, ClientConnection
from tailgate.gateway.listening import Port, bind, server_tls
from tailgate.gateway.occupancy import Occupancy
from tailgate.gateway.relay import Relay
from tailgate.gateway.services import Services
from tailgate.gateway.warmup import send_warmup

log = logging.getLogger(__name__)
ADMIN_CONNECTIONS = 128
_LAST_BYTES_S = 1.0


class Gateway:
    def __init__(self, services: Services, exposition: Exposition, lookup: Lookup) -> None:
        settings = services.settings
        self.services = services
        services.fleet.send_warmup = partial(send_warmup, services)
        tls = server_tls(settings)
        clients = Occupancy(lambda: services.settings.limits.connections)
        if clients.limit < settings.limits.connections:
            why = "limits.connections is %d, but the limit on open files (ulimit -n) allows only %d"
            log.warning(why, settings.limits.connections, clients.limit)
        data, admin = bind(settings.listen, "listen"), bind(settings.admin_listen, "admin_listen")
        self.relay = Relay(services, admin_port=admin.getsockname()[1])
        self._admin_app = admin_app(self.relay, exposition, lookup)
        self.data = Port(data, ClientConnection, clients, self._patience_s, tls)
        operators = Occupancy(lambda: ADMIN_CONNECTIONS)
        operators.most_without_a_place = min(operators.most_without_a_place, ADMIN_CONNECTIONS)
        self.admin = Port(admin, AdminConnection, operators, self._patience_s)
        self._hurry = asyncio.Event()

    def _patience_s(self) -> float:
        return self.services.settings.timeouts.client

    async def start(self) -> None:
        await self.services.fleet.start(self.services.settings)
        self.services.loop_lag.start()
        await self.data.open(self.relay)
        await self.admin.open(self._admin_app)

    def hurry(self) -> None:
        """Cut `drain` short."""
        self._hurry.set()

    async def drain(self) -> None:
        shutdown = self.services.settings.shutdown
        self.relay.draining = True
        self.data.retire_connections(shutdown.delay)
        await self._wait(asyncio.sleep(shutdown.delay), None)
        self.data.stop_accepting()
        await self._wait(self._until_served(), shutdown.drain)
        if self.relay.open_requests:
            log.warning("ending %d open requests", self.relay.open_requests)
            self.relay.stop_all()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until_served(), _LAST_BYTES_S)
        self.admin.stop_accepting()
        for port in (self.data, self.admin):
            port.abort_connections()
        await self.relay.until_idle()
        self.services.loop_lag.stop()
        await self.services.fleet.stop()
        await self.services.upstreams.aclose()

    async def _until_served(self) -> None:
        await self.data.until_closed()
        await self.relay.until_idle()

    async def _wait(self, work: Coroutine[Any, Any, None], timeout_s: float | None) -> None:
        tasks = [asyncio.create_task(work), asyncio.create_task(self._hurry.wait())]
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
