"""`tailgate check`: whether the settings and the replicas work, without starting a gateway.

It also says what each replica lets tailgate measure, and which engine flag would add the rest.
"""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from tailgate.config import Discovery, PoolSettings, Sources
from tailgate.errors import StoreError
from tailgate.fleet.discovery import DiscoveryError
from tailgate.fleet.monitor import Fetch, Unreachable, identify
from tailgate.fleet.replica import Endpoint, Server
from tailgate.fleet.signals import parse_signals
from tailgate.fleet.supervisor import discovery_source
from tailgate.gateway.upstreams import Upstreams
from tailgate.net.server import server_tls
from tailgate.net.transport import without_credentials
from tailgate.runtime.wiring import checked_settings
from tailgate.store.location import check_usable, is_postgres, local_store
from tailgate.telemetry.exporters import tracing_from_environment
from tailgate.text import counted, plain
from tailgate.wire.dialect import RequestOptions
from tailgate.wire.framing import SseFramer
from tailgate.wire.openai import CHAT

if TYPE_CHECKING:
    from tailgate.store.postgres import Database


_MODELS_SHOWN = 5
_LIST_WITHIN_S = 3.0  # once connected
_ANSWER_WITHIN_S = 30.0
# An engine that is given a flag it doesn't know won't start.
_PER_REQUEST = {"vllm": "with --enable-per-request-metrics (vLLM 0.25 or later)"}
_FLAGS = {
    "cached tokens": {
        "vllm": "with --enable-prompt-tokens-details",
        "sglang": "with --enable-cache-report",
    },
    "queue time": _PER_REQUEST,
    "prefill time": _PER_REQUEST,
    "engine metrics": {
        "vllm": "without --disable-log-stats",
        "llamacpp": "with --metrics",
        "sglang": "with --enable-metrics",
    },
}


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
        *(_check_up(s, upstreams.fetch, settings.timeouts_of(s.pool).connect) for s in servers)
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
    from tailgate.store.postgres import Database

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
        from tailgate.store.postgres import check_database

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


@dataclass
class _Checkup:
    server: Server
    problem: str | None = None
    measured: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def note(self, measurement: str, present: bool) -> None:
        flag = _FLAGS.get(measurement, {}).get(self.server.engine or "")
        if present:
            self.measured.append(measurement)
        elif flag:
            self.advice.append(f"{measurement}: start the engine {flag}")
        else:
            self.advice.append(f"{measurement}: not reported by this engine")


async def _check_up(server: Server, fetch: Fetch, connect_s: float) -> _Checkup:
    checkup = _Checkup(server)
    if server.is_provider:
        checkup.advice.append("a provider is never probed")
        return checkup
    try:
        await _examine(checkup, fetch, connect_s)
    except Unreachable as error:
        checkup.problem = f"{error} ({server.tls_error})" if server.tls_error else str(error)
    return checkup


async def _examine(checkup: _Checkup, fetch: Fetch, connect_s: float) -> None:
    server = checkup.server
    status = (await identify(server, fetch, connect_s + _LIST_WITHIN_S)).status
    if status in (401, 403) and server.pool.key_source:
        checkup.problem = f"it refuses the pool's own key (status {status})"
    elif status in (401, 403):
        checkup.advice.append(
            "it asks for a key, so no test request was sent. Clients' keys pass through, but not "
            "those in client_keys_env: if it takes one of those, set the pool's api_key_env. "
            "Beside other pools, set this one's `models`"
        )
    elif status >= 500:
        checkup.problem = f"/v1/models gave status {status}; it may still be loading the model"
    elif server.engine is None or not server.models:
        checkup.advice.append(
            f"/v1/models (status {status}) names no known engine, so no test request was sent. "
            "If it is one of your own, set the pool's `engine`: until then it gets no session "
            "headers, and no fallback without `allow_external`"
        )
    else:
        await _try_request(checkup, fetch)
        metrics = await fetch(server, "/metrics", _ANSWER_WITHIN_S)
        checkup.note("engine metrics", bool(parse_signals(metrics.body).ranks))


async def _try_request(checkup: _Checkup, fetch: Fetch) -> None:
    server = checkup.server
    request = {
        "model": min(server.models),
        "messages": [{"role": "user", "content": "Say hello. " * 40}],  # more than a cache block
        "max_tokens": 2,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = msgspec.json.encode(request)
    for _ in range(2):  # some engines report cached tokens only when there are some
        reply = await fetch(server, "/v1/chat/completions", _ANSWER_WITHIN_S, body)
        reader = CHAT.reader(RequestOptions())
        for _, payload in SseFramer().feed(reply.body):
            if payload:
                reader.read_event(payload)
        if reply.status != 200 or reader.failed or reader.cached_tokens is not None:
            break
    if reply.status in (400, 404, 501):
        checkup.advice.append(f"it takes no chat request (status {reply.status}); nothing learnt")
    elif reply.status != 200 or reader.failed:
        status = reader.error_status or reply.status
        checkup.problem = f"a two-token chat request failed with status {status}"
    else:
        checkup.measured += ["time to first token", "stalls"]
        checkup.note("token counts and time per token", reader.output_tokens is not None)
        checkup.note("cached tokens", reader.cached_tokens is not None)
        checkup.note("queue time", reader.queue_ms is not None)
        checkup.note("prefill time", reader.prefill_ms is not None)


def _print_checkup(checkup: _Checkup) -> None:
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
