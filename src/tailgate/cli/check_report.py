"""What `tailgate check` does and prints."""

import asyncio
from typing import TYPE_CHECKING

from tailgate.cli.wiring import checked_settings
from tailgate.config import Discovery, PoolSettings, Sources
from tailgate.fleet.discovery import DiscoveryError, Endpoint
from tailgate.fleet.discovery.source import discovery_source
from tailgate.fleet.server import Server
from tailgate.gateway.checkup import Checkup, check_up
from tailgate.gateway.listening import server_tls
from tailgate.gateway.transport.egress import without_credentials
from tailgate.gateway.upstreams import Upstreams
from tailgate.store.errors import StoreError
from tailgate.store.location import check_usable, is_postgres, local_store
from tailgate.telemetry.otlp import tracing_from_environment
from tailgate.views.text import counted, plain

if TYPE_CHECKING:
    from tailgate.store.postgres.database import Database

_MODELS_SHOWN = 5


async def report(sources: Sources) -> bool:
    """True if every replica is usable, and PostgreSQL if there is one. Bad settings raise."""
    settings, secrets = checked_settings(sources)
    tracing = tracing_from_environment()
    server_tls(settings)
    store = local_store(settings.records)
    check_usable(store)
    database = _database_at(settings.records.url)
    upstreams = Upstreams(sources.environ)
    upstreams.configure(settings, secrets)

    print(f"Settings are valid. Clients: {settings.listen}, admin: {settings.admin_listen}.")
    place = f"{database.name}, through the spool {store}" if database else store
    print(f"Records go to {place}. Tracing is {'on' if tracing else 'off: no OTLP endpoint'}.")
    if not settings.admin_listen.is_loopback and secrets.admin_token is None:
        print("The admin port isn't on loopback, so /status and /requests need admin_token_env.")
    for pool in settings.pools:
        if pool.warmup:
            requests = counted(len(pool.warmup.requests), "request")
            print(f"New replicas of pool {pool.name} first get {requests} from {pool.warmup.path}.")
    survey = _Survey(upstreams)
    servers = [server for pool in settings.pools for server in await survey.servers_of(pool)]
    checkups = await asyncio.gather(
        *(check_up(s, upstreams.fetch, settings.timeouts_of(s.pool).connect) for s in servers)
    )
    await upstreams.aclose()
    for checkup in checkups:
        _print_checkup(checkup)
    if database:
        survey.probe(database, has_own_key=secrets.fingerprint_key is None)
    if tracing:
        survey.destinations.append(f"{tracing.endpoint}  spans, OTLP over {tracing.protocol}")
    print("\nOutbound destinations:")
    for destination in survey.destinations:
        print(f"  {destination}")
    return not survey.failed and not any(checkup.problem for checkup in checkups)


def _database_at(url: str) -> "Database | None":
    if not is_postgres(url):
        return None
    from tailgate.store.postgres.database import Database

    return Database(url)


class _Survey:
    """Finds the servers, and notes everything that would be contacted."""

    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self.destinations: list[str] = []
        self.failed = False

    async def servers_of(self, pool: PoolSettings) -> list[Server]:
        servers = [Server(pool, Endpoint(r.known_as, r.url)) for r in pool.replicas]
        found = await self._discover(pool.discovery, f"replicas of pool {pool.name}")
        servers += [Server(pool, e, discovered=True) for e in found if not e.terminating]
        for server in servers:
            proxy = self._upstreams.proxy_for(server)
            through = f", through the proxy {without_credentials(proxy)}" if proxy else ""
            self.destinations.append(f"{server.origin}  requests of pool {pool.name}{through}")
        if pool.dcgm is not None:
            found = await self._discover(pool.dcgm.discovery, f"DCGM exporters of pool {pool.name}")
            for url in (*pool.dcgm.urls, *(endpoint.url for endpoint in found)):
                self.destinations.append(f"{url}  GPU use of pool {pool.name}")
        return servers

    def probe(self, database: "Database", has_own_key: bool) -> None:
        from tailgate.store.postgres.checkup import check_database

        self.destinations.append(f"{database.name}  records and fleet events")
        try:
            state = check_database(database)
        except StoreError as error:
            self.failed = True
            state = f"FAILED: {plain(str(error).removeprefix(f'{database.name}: '))}"
        print(f"\nStore {database.name}: {state}")
        if has_own_key:
            print("  note      set fingerprint_key_env, or each gateway names users differently")

    async def _discover(self, settings: Discovery | None, what: str) -> list[Endpoint]:
        if settings is None:
            return []
        source = discovery_source(settings)
        self.destinations.append(f"{source.destination}  discovery of the {what}")
        try:
            found = await source.list_once()
            problem = None if found else "none is ready"
        except DiscoveryError as error:
            found, problem = [], str(error)
        self.failed |= problem is not None
        state = f"FAILED: {plain(problem)}" if problem else f"{len(found)} found"
        print(f"\nDiscovery of the {what}: {state}")
        return found


def _print_checkup(checkup: Checkup) -> None:
    server = checkup.server
    state = f"FAILED: {checkup.problem}" if checkup.problem else server.engine or "reachable"
    print(f"\nReplica {server.name} in pool {server.pool.name}: {state}")
    if server.models:
        more = len(server.models) - _MODELS_SHOWN
        shown = ", ".join(sorted(server.models)[:_MODELS_SHOWN])
        print(f"  models    {plain(shown)}{f' and {more} more' if more > 0 else ''}")
    if checkup.measured:
        print(f"  measured  {', '.join(checkup.measured)}")
    for advice in checkup.advice:
        print(f"  note      {advice}")
