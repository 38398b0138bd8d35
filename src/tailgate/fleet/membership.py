"""Keeping a pool's servers and replicas in step with its settings and with discovery."""

from collections.abc import Collection, Sequence

from tailgate.fleet.discovery.endpoint import Endpoint
from tailgate.fleet.pool import Pool
from tailgate.fleet.replica import Replica
from tailgate.fleet.server import Server


class Membership:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.servers: dict[str, Server] = {}

    def update(self, discovered: Sequence[Endpoint], now: float) -> list[Server]:
        """Returns the servers that are new. One that is gone stays until its streams end."""
        pool, settings = self._pool, self._pool.settings
        listed = {r.known_as: Endpoint(r.known_as, r.url, r.labels) for r in settings.replicas}
        wanted = {endpoint.name: endpoint for endpoint in discovered} | listed
        for name, server in list(self.servers.items()):
            if name in wanted and self._is_same(server, wanted[name]):
                self._update(server, wanted[name])
            else:
                self.servers.pop(name).departed = True
        joined = [
            Server(settings, endpoint, discovered=name not in listed)
            for name, endpoint in wanted.items()
            if name not in self.servers
        ]
        for server in joined:
            self.servers[server.name] = server
            server.down = None if server.is_opaque else "starting"
            self._add(Replica(server, now))
        pool.refresh(now)
        return joined

    def clear(self, now: float) -> None:
        for server in self.servers.values():
            server.departed = True
        self.servers.clear()
        self._pool.refresh(now)

    def set_ranks(self, server: Server, ranks: Collection[str | None], now: float) -> None:
        """One replica for each, or for `None` alone one for the whole server."""
        current = self._pool.replicas_of(server)
        for replica in current:
            replica.superseded = replica.rank not in ranks
        for rank in ranks:
            if all(replica.rank != rank for replica in current):
                self._add(Replica(server, current[0].born_at, rank))
        self._pool.refresh(now)

    def sweep(self) -> list[Replica]:
        """Drop and return the replicas that are gone and have no request left."""
        pool = self._pool
        gone = [r for r in pool.replicas if (r.superseded or r.server.departed) and not r.leases]
        for replica in gone:
            pool.replicas.remove(replica)
            if all(other.name != replica.name for other in pool.replicas):
                pool.tracker.forget(replica.name)
                pool.notify("left", replica.name)
        return gone

    def _add(self, replica: Replica) -> None:
        pool = self._pool
        if any(other.name == replica.name for other in pool.replicas):  # a StatefulSet's new pod
            pool.tracker.restarted(replica.name)
            pool.notify("left", replica.name, "replaced")
        pool.replicas.append(replica)
        pool.notify("joined", replica.name)

    def _is_same(self, server: Server, endpoint: Endpoint) -> bool:
        was, now = server.pool, self._pool.settings
        same_address = (server.endpoint.url, server.endpoint.uid) == (endpoint.url, endpoint.uid)
        return same_address and (was.engine, was.tls) == (now.engine, now.tls)

    def _update(self, server: Server, endpoint: Endpoint) -> None:
        began_to_drain = endpoint.terminating and not server.endpoint.terminating
        server.endpoint, server.pool = endpoint, self._pool.settings
        for replica in self._pool.replicas_of(server):
            replica.relabel()
            if began_to_drain:
                self._pool.notify("terminating", replica.name)
