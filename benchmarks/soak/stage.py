"""Everything around the gateway, started and stopped together."""

import asyncio
import contextlib
import socket
import tempfile
from pathlib import Path

from benchmarks.soak.collector import Collector
from benchmarks.soak.disk import Disk
from benchmarks.soak.processes import Gateway, Replica, new_port
from benchmarks.soak.settings import settings
from tests.real.postgres import Postgres

FAILING = ("a", "b", "c")


class Stage(contextlib.AsyncExitStack):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    async def __aenter__(self):
        try:
            await self._start()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def _start(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tailgate-soak-")))
        self.disk = self.enter_context(Disk(self.folder / "disk"))
        self.collector = Collector()
        await self.collector.start()
        self.callback(self.collector.stop)
        self.replicas = {name: Replica(self.folder, name, self.seed) for name in (*FAILING, "calm")}
        for replica in self.replicas.values():
            self.callback(replica.kill)
        self._unreachable_port = self._port_that_never_connects()
        self.postgres = Postgres()
        self.postgres.port = new_port()
        await asyncio.gather(
            asyncio.to_thread(self.enter_context, self.postgres),
            *(replica.start() for replica in self.replicas.values()),
        )

    def _port_that_never_connects(self):
        """Nothing accepts there, and once its queue is full, Linux ignores whoever knocks."""
        address = ("127.0.0.1", new_port())
        self.enter_context(socket.create_server(address, backlog=0))
        self.enter_context(socket.create_connection(address))
        return address[1]

    def settings(self, records, guest=None):
        """`guest` names one more replica of the main pool."""
        calm = self.replicas["calm"].port
        main = {name: self.replicas[name].port for name in FAILING}
        main |= {guest: calm} if guest else {}
        return settings(records, main, {"calm": calm}, {"nowhere": self._unreachable_port})

    def gateway(self, name, records, env=None):
        gateway = Gateway(self.folder, name, self.settings(records), env)
        self.callback(gateway.kill)
        self.push_async_callback(gateway.http.aclose)
        return gateway
