"""The transport for each replica, and the gateway's own small requests to them."""

import asyncio
import ssl
from collections.abc import Mapping

from tailgate import __version__
from tailgate.config import Secrets, Settings
from tailgate.fleet.probe import Reply, Unreachable
from tailgate.fleet.replica import Replica
from tailgate.gateway.credentials import key_header
from tailgate.gateway.transport.base import Headers, Transport, UpstreamRequest
from tailgate.gateway.transport.egress import client_tls, proxy_for
from tailgate.gateway.transport.plain import PlainTransport

_LARGEST_REPLY = 8 * 1024 * 1024
FAILURES = {
    "connect_failed": "the connection was refused, or the name did not resolve",
    "connect_timeout": "no connection within timeouts.connect",
    "tls_failed": "the TLS handshake failed; check the certificate and the pool's tls.ca",
    "proxy_failed": "the egress proxy refused the connection",
    "reset": "the connection was closed before the answer was complete",
    "stale_connection": "the connection was closed before any answer",
    "bad_response": "the answer was not valid HTTP",
}


class Upstreams:
    def __init__(self, settings: Settings, secrets: Secrets, environ: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._environ = environ
        self._transports: dict[Replica, Transport] = {}
        self._tls: dict[str, ssl.SSLContext] = {
            pool.name: client_tls(pool.tls, pool.name) for pool in settings.pools
        }

    def proxy_for(self, replica: Replica) -> str | None:
        return proxy_for(replica.origin, self._environ)

    def transport(self, replica: Replica) -> Transport:
        if (transport := self._transports.get(replica)) is None:
            proxy = self.proxy_for(replica)
            if proxy is None and replica.origin.scheme == "http":
                transport = PlainTransport(replica.origin)
            else:
                from tailgate.gateway.transport.library import LibraryTransport

                transport = LibraryTransport(replica.origin, self._tls[replica.pool.name], proxy)
            self._transports[replica] = transport
        return transport

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    async def fetch(
        self, replica: Replica, path: str, timeout_s: float, body: bytes | None = None
    ) -> Reply:
        headers = [
            (b"host", replica.origin.authority.encode()),
            (b"user-agent", f"tailgate/{__version__}".encode()),
            (b"connection", b"close"),  # llama.cpp spends a thread on each open connection
        ]
        if key := self._secrets.api_keys.get(replica.pool.name):
            headers.append(key_header(key, replica, "chat", path))
        if body is not None:
            headers += [(b"content-type", b"application/json")]
            headers += [(b"content-length", b"%d" % len(body))]
        target = replica.origin.path_for(path.encode())
        method = "GET" if body is None else "POST"
        request = UpstreamRequest(method, target, headers, body or b"", fresh_connection=True)
        collector = _Collector()
        transfer = self.transport(replica).send(request, collector)
        try:
            async with asyncio.timeout(timeout_s):
                return await collector.reply
        except TimeoutError:
            raise Unreachable(f"no answer within {timeout_s:g} s") from None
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

    def on_body(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > _LARGEST_REPLY:
            self.on_error("bad_response")

    def on_end(self) -> None:
        if not self.reply.done():
            self.reply.set_result(Reply(self._status, bytes(self._body)))

    def on_error(self, reason: str) -> None:
        if not self.reply.done():
            self.reply.set_exception(Unreachable(FAILURES[reason]))
