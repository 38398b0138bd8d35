"""The transport for each replica, and the gateway's own small requests to them.

A client's request as it goes to one replica.
"""

import asyncio
import logging
import ssl
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary, ref

from tailgate import __version__
from tailgate.config import PROXY_OF_ENVIRONMENT, Secrets, Settings, UpstreamTls, Watched
from tailgate.fleet.discovery import Endpoint
from tailgate.fleet.monitor import RANK_HEADER, Reply, Unreachable
from tailgate.fleet.replica import Replica, Server
from tailgate.gateway.headers import (
    CREDENTIAL_HEADERS,
    end_to_end,
    key_header,
    without_client_keys,
    without_keys,
)
from tailgate.gateway.overload import TURNS_TO_CONNECT, TURNS_TO_READ, timeout
from tailgate.gateway.request import ClientRequest
from tailgate.net.plain_client import PlainTransport
from tailgate.net.tls_client import LibraryTransport
from tailgate.net.transport import (
    FAILURES,
    Headers,
    Transport,
    UpstreamRequest,
    client_tls,
    proxy_for,
)
from tailgate.record import Reason
from tailgate.wire.request import ANTHROPIC_VERSION, Spliced

log = logging.getLogger(__name__)

_LARGEST_REPLY = 8 * 1024 * 1024


class Upstreams:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._api_keys: dict[str | Path | None, Watched[bytes]] = {}
        self._tls: dict[UpstreamTls | None, Watched[ssl.SSLContext]] = {}
        # A transport that is dropped closes its connections once they are idle.
        self._for_requests: WeakKeyDictionary[Server, Transport] = WeakKeyDictionary()
        self._for_probes: WeakKeyDictionary[Server, Transport] = WeakKeyDictionary()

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
        """By the settings that it joined under: one that is leaving never gets a newer key."""
        key = self._api_keys.get(server.pool.key_source)
        return key.current() if key else None

    def proxy_for(self, server: Server) -> str | None:
        return proxy_of(server, self._environ)

    def transport(self, server: Server) -> Transport:
        return self._transport_in(self._for_requests, server)

    def _transport_in(
        self, known: WeakKeyDictionary[Server, Transport], server: Server
    ) -> Transport:
        transport = known.get(server)
        if isinstance(transport, LibraryTransport) and transport.tls is not self._tls_of(server):
            transport = None
        if transport is None:
            proxy = self.proxy_for(server)
            if proxy is None and server.origin.scheme == "http":
                transport = PlainTransport(server.origin)
            else:
                on_tls = partial(_note_tls, ref(server))
                transport = LibraryTransport(server.origin, self._tls_of(server), proxy, on_tls)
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
                    return await _collect(transport, request)
                except Unreachable as error:
                    if request.fresh_connection or error.refused:
                        raise
                request.fresh_connection = True  # the kept one may have been stale
                return await _collect(transport, request)
        except TimeoutError:
            raise Unreachable(f"no answer within {timeout_s:g} s", timed_out=True) from None


def _note_tls(known: ref[Server], error: str | None) -> None:
    """The reference is weak, or a transport would keep its server from being forgotten."""
    if (server := known()) is None:
        return
    if error and error != server.tls_error:
        log.warning("TLS to %s in pool %s failed: %s", server.origin, server.pool.name, error)
    server.tls_error = error


async def _collect(transport: Transport, request: UpstreamRequest) -> Reply:
    collector = _Collector()
    transfer = transport.send(request, collector)
    try:
        return await collector.reply
    finally:
        transfer.close()


class _Collector:
    def __init__(self) -> None:
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._status = 0
        self._body = bytearray()

    def on_sending(self, reused: bool) -> None:
        pass

    def on_head(self, status: int, headers: Headers) -> None:
        self._status = status

    def on_body(self, data: bytes, last: bool = False) -> None:
        self._body += data
        if len(self._body) > _LARGEST_REPLY:
            self.on_error(Reason.BAD_RESPONSE)

    def on_end(self) -> None:
        if not self.reply.done():
            self.reply.set_result(Reply(self._status, bytes(self._body)))

    def on_error(self, reason: Reason) -> None:
        if not self.reply.done():
            refused = reason is Reason.CONNECT_FAILED
            self.reply.set_exception(Unreachable(FAILURES[reason], refused))


_REWRITTEN = (
    *(b"host", b"content-length", b"expect", b"x-request-id", b"traceparent", b"x-forwarded-for"),
)
_INTERNAL = (
    *(b"x-session-id", b"baggage", b"forwarded", b"x-real-ip", b"x-forwarded-host"),
    *(b"x-forwarded-port", b"x-forwarded-proto"),
)


def upstream_request(
    inbound: ClientRequest,
    replica: Replica,
    body: bytes | Spliced,
    *,
    request_id: bytes,
    span_id: str,
    api_key: bytes | None,
    client_keys: Collection[bytes] | None,
    with_credentials: bool,
) -> UpstreamRequest:
    identity, query, server = inbound.identity, inbound.query, replica.server
    given, path = inbound.header_list, server.origin.path_for(inbound.raw_path, server.pool.engine)
    without = list(_REWRITTEN)
    added = [(b"x-request-id", request_id), (b"traceparent", identity.traceparent(span_id))]
    if identity.parent_span_id is None:
        without.append(b"tracestate")
    if inbound.call.dialect is not None:  # a compressor would hide tokens, and may batch them
        without.append(b"accept-encoding")
        added.append((b"accept-encoding", b"identity"))
    if not server.is_ours:
        without += _INTERNAL
    elif inbound.peer:
        hops = [value for name, value in inbound.header_list if name == b"x-forwarded-for"]
        added.append((b"x-forwarded-for", b", ".join([*hops, inbound.peer.encode()])))
    if replica.rank is not None:
        without.append(RANK_HEADER)
        added.append((RANK_HEADER, replica.rank.encode()))
    if api_key is not None or not with_credentials:
        without += CREDENTIAL_HEADERS
        query = without_keys(query)
    if client_keys:
        given, query = without_client_keys(given, query, client_keys)
    if api_key is not None:
        added.append(key_header(api_key, server, inbound.call.error_dialect.name, path))
    if body or inbound.method in ("POST", "PUT", "PATCH"):
        added.append((b"content-length", b"%d" % len(body)))
    headers = [
        (b"host", server.origin.authority.encode()),
        *end_to_end(given, inbound.headers, without),
        *added,
    ]
    return UpstreamRequest(inbound.method, server.origin.target(path, query), headers, body)


def proxy_of(server: Server, environ: Mapping[str, str]) -> str | None:
    """The environment's proxy is for providers. Others use one only if their pool names it."""
    named = server.pool.proxy or (PROXY_OF_ENVIRONMENT if server.is_provider else None)
    return proxy_for(server.origin, environ, named) if named or server.is_external else None
