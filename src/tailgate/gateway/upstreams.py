"""How each replica is reached, and what a client's request looks like when it goes there.

`Services` holds this together with the other things that all requests share.
"""

import hmac
import logging
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary, ref

from tailgate import __version__
from tailgate.config import PROXY_OF_ENVIRONMENT, Secrets, Settings, UpstreamTls, Watched
from tailgate.fleet.fleet import Fleet
from tailgate.fleet.monitor import RANK_HEADER, Reply, Unreachable
from tailgate.fleet.replica import Endpoint, Replica, Server
from tailgate.gateway.headers import (
    CREDENTIAL_HEADERS,
    Identities,
    Pseudonyms,
    end_to_end,
    key_header,
    without_client_keys,
    without_keys,
)
from tailgate.gateway.request import BodyMemory, ClientRequest, LargeBodies
from tailgate.gateway.timing import TURNS_TO_CONNECT, TURNS_TO_READ, LoopLag, timeout
from tailgate.net.client import HttpError, fetch
from tailgate.net.connections import IDLE_CONNECTION_S, IDLE_TLS_CONNECTION_S, Connections
from tailgate.net.transport import Transport, UpstreamRequest, client_tls, proxy_for
from tailgate.record import Reason, Record
from tailgate.wire.request import ANTHROPIC_VERSION, Spliced

log = logging.getLogger(__name__)

_REWRITTEN = b"host content-length expect x-request-id traceparent x-forwarded-for".split()
# These go only to engines of our own.
_INTERNAL = (
    b"x-session-id baggage forwarded x-real-ip x-forwarded-host x-forwarded-port x-forwarded-proto"
).split()


class Upstreams:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._api_keys: dict[str | Path | None, Watched[bytes]] = {}
        self._tls: dict[UpstreamTls | None, Watched[ssl.SSLContext]] = {}
        # A transport that is dropped closes its connections once they are idle.
        self._for_requests: WeakKeyDictionary[Server, Connections] = WeakKeyDictionary()
        self._for_probes: WeakKeyDictionary[Server, Connections] = WeakKeyDictionary()

    def configure(self, settings: Settings, secrets: Secrets) -> None:
        """Reads the certificates anew. Raises ConfigError before anything has changed."""
        tls = {pool.tls: client_tls(pool.tls, pool.name) for pool in settings.pools if pool.tls}
        for pool in settings.pools:
            for replica in pool.replicas:
                self.proxy_for(Server(pool, Endpoint(replica.known_as, replica.url)))
        self._tls.update(tls.items())
        self._api_keys.update(secrets.api_keys.items())
        self._for_requests.clear()
        self._for_probes.clear()

    def key_for(self, server: Server) -> bytes | None:
        """A server keeps the settings that it joined under, so one that leaves gets no new key."""
        key = self._api_keys.get(server.pool.key_source)
        return key.current() if key else None

    def proxy_for(self, server: Server) -> str | None:
        return proxy_of(server, self._environ)

    def transport(self, server: Server) -> Transport:
        return self._transport_in(self._for_requests, server)

    def _transport_in(
        self, known: WeakKeyDictionary[Server, Connections], server: Server
    ) -> Transport:
        transport = known.get(server)
        tls = self._tls_of(server) if server.origin.scheme == "https" else None
        if transport is None or transport.tls is not tls:
            proxy = self.proxy_for(server)
            on_tls = partial(_note_tls, ref(server)) if tls or proxy else None
            is_worth_keeping = tls and known is self._for_requests  # probes leave no long pauses
            idle_s = IDLE_TLS_CONNECTION_S if is_worth_keeping else IDLE_CONNECTION_S
            transport = Connections(server.origin, tls, proxy, on_tls=on_tls, idle_s=idle_s)
            known[server] = transport
        return transport

    def _tls_of(self, server: Server) -> ssl.SSLContext:
        if (tls := server.pool.tls) not in self._tls:
            self._tls[tls] = client_tls(tls, server.pool.name)
        return self._tls[tls].current()

    async def aclose(self) -> None:
        for transport in (*self._for_requests.values(), *self._for_probes.values()):
            await transport.aclose()

    async def fetch(
        self,
        server: Server,
        path: str,
        timeout_s: float,
        body: bytes | None = None,
        rank: str | None = None,
    ) -> Reply:
        """A small request of the gateway's own, such as a probe. Raises Unreachable."""
        headers = [
            (b"host", server.origin.authority.encode()),
            (b"user-agent", f"tailgate/{__version__}".encode()),
        ]
        dialect = "anthropic" if path == "/v1/messages" else "chat"
        if dialect == "anthropic":
            headers.append((b"anthropic-version", ANTHROPIC_VERSION.encode()))
        its_path = server.origin.path_for(path.encode(), server.pool.engine)
        if key := self.key_for(server):
            headers.append(key_header(key, server, dialect, its_path))
        if rank is not None:
            headers.append((RANK_HEADER, rank.encode()))
        if body is not None:
            headers += [(b"content-type", b"application/json")]
            headers += [(b"content-length", b"%d" % len(body))]
        target = server.origin.target(its_path)
        request = UpstreamRequest("GET" if body is None else "POST", target, headers, body or b"")
        # llama.cpp spends one of its few threads on each open connection.
        request.fresh_connection = server.engine in (None, "llamacpp")
        transport = self._transport_in(self._for_probes, server)
        try:
            async with timeout(timeout_s, TURNS_TO_CONNECT + TURNS_TO_READ):
                try:
                    response = await fetch(transport, request)
                except HttpError as error:
                    if request.fresh_connection or error.reason is Reason.CONNECT_FAILED:
                        raise
                    request.fresh_connection = True  # the kept one may have been stale
                    response = await fetch(transport, request)
        except HttpError as error:
            raise Unreachable(str(error), error.reason is Reason.CONNECT_FAILED) from None
        except TimeoutError:
            raise Unreachable(f"no answer within {timeout_s:g} s", timed_out=True) from None
        return Reply(response.status, response.body)


def _note_tls(known: ref[Server], error: str | None) -> None:
    """The reference is weak, or a transport would keep its server from being forgotten."""
    if (server := known()) is None:
        return
    if error and error != server.tls_error:
        log.warning("TLS to %s in pool %s failed: %s", server.origin, server.pool.name, error)
    server.tls_error = error


def proxy_of(server: Server, environ: Mapping[str, str]) -> str | None:
    """The environment's proxy is for providers. Others use one only if their pool names it."""
    named = server.pool.proxy or (PROXY_OF_ENVIRONMENT if server.is_provider else None)
    return proxy_for(server.origin, environ, named) if named or server.is_external else None


def upstream_request(
    request: ClientRequest,
    replica: Replica,
    body: bytes | Spliced,
    *,
    request_id: bytes,
    span_id: str,
    api_key: bytes | None,
    client_keys: Collection[bytes] | None,
    with_credentials: bool,
) -> UpstreamRequest:
    identity, query, server = request.identity, request.query, replica.server
    given, path = request.header_list, server.origin.path_for(request.raw_path, server.pool.engine)
    without = list(_REWRITTEN)
    added = [(b"x-request-id", request_id), (b"traceparent", identity.traceparent(span_id))]
    if identity.parent_span_id is None:
        without.append(b"tracestate")
    if request.call.dialect is not None:  # a compressor would hide tokens, and may batch them
        without.append(b"accept-encoding")
        added.append((b"accept-encoding", b"identity"))
    if not server.is_ours:
        without += _INTERNAL
    elif request.peer:
        hops = [value for name, value in request.header_list if name == b"x-forwarded-for"]
        added.append((b"x-forwarded-for", b", ".join([*hops, request.peer.encode()])))
    if replica.rank is not None:
        without.append(RANK_HEADER)
        added.append((RANK_HEADER, replica.rank.encode()))
    if api_key is not None or not with_credentials:
        without += CREDENTIAL_HEADERS
        query = without_keys(query)
    if client_keys:
        given, query = without_client_keys(given, query, client_keys)
    if api_key is not None:
        added.append(key_header(api_key, server, request.call.error_dialect.name, path))
    if body or request.method in ("POST", "PUT", "PATCH"):
        added.append((b"content-length", b"%d" % len(body)))
    headers = [
        (b"host", server.origin.authority.encode()),
        *end_to_end(given, request.headers, without),
        *added,
    ]
    return UpstreamRequest(request.method, server.origin.target(path, query), headers, body)


@dataclass
class Services:
    """What all requests share. A reload replaces `settings` and `secrets`."""

    name: str
    settings: Settings
    secrets: Secrets
    fleet: Fleet
    upstreams: Upstreams
    identities: Identities
    pseudonyms: Pseudonyms
    large_bodies: LargeBodies
    loop_lag: LoopLag
    local_token: bytes = field(repr=False)  # the admin token, unless the settings name one
    emit: Callable[[Record], None]
    # Finds the records with an ID. It blocks, and raises OSError if the store can't be read.
    lookup: Callable[[str], list[Record]]
    # From an Accept header, the metrics' content type and text.
    exposition: Callable[[str], tuple[str, AsyncIterator[bytes]]]
    settings_error: str | None = None  # why the last reload was refused
    body_memory: BodyMemory = field(default_factory=BodyMemory)

    def is_admin_token(self, given: bytes) -> bool:
        return hmac.compare_digest(given, self.secrets.admin_token or self.local_token)
