"""Opening a connection to a server: its addresses, an egress proxy's tunnel, and TLS."""

import asyncio
import ipaddress
import re
import socket
import ssl
from base64 import b64encode
from collections import deque
from dataclasses import replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import cast
from urllib.parse import unquote_to_bytes, urlsplit

import httptools

from tailgate.net.tls import TlsSocket
from tailgate.net.transport import Headers, Origin, UpstreamRequest, without_credentials
from tailgate.record import Reason

# A node that dies resets nothing, and NAT forgets a connection that is silent while a model thinks.
KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]
_NEXT_ADDRESS_AFTER_S = 0.25  # as RFC 8305 advises, for networks that drop IPv6 in silence
_MOST_PROXY_HEAD_BYTES = 64 * 1024
_CERTIFICATE_REFUSED = re.compile(r"ALERT_(\w*CERTIFICATE|UNKNOWN_CA)")


class DialError(Exception):
    def __init__(
        self, reason: Reason, os_error: OSError | None = None, tls_error: str | None = None
    ) -> None:
        self.reason, self.os_error, self.tls_error = reason, os_error, tls_error


class Dialer:
    """Opens connections to one origin. Without `tls`, the system's authorities are trusted.

    With `spread`, connections take turns among the addresses of a name.
    """

    def __init__(
        self, origin: Origin, tls: ssl.SSLContext | None, proxy: str | None, spread: bool
    ) -> None:
        self._origin = origin
        self._tls = (tls or ssl.create_default_context()) if origin.scheme == "https" else None
        if self._tls is not None:
            self._tls.set_alpn_protocols(["http/1.1"])
        self._proxy = Origin.parse(without_credentials(proxy)) if proxy else None
        self._for_proxy = _credentials_in(proxy) if proxy else []
        self._spread = spread
        self._addresses: deque[str] = deque()

    def addressed(self, request: UpstreamRequest) -> UpstreamRequest:
        """Without TLS there is no tunnel, so the request itself tells a proxy where it goes."""
        if self._proxy is None or self._tls is not None:
            return request
        url = b"http://" + self._origin.authority.encode() + request.target
        return replace(request, target=url, headers=request.headers + self._for_proxy)

    async def dial(self) -> asyncio.Transport:
        """An open connection, for the caller to give a protocol at once. Raises DialError."""
        try:
            return await self._dial()
        except UnicodeError:
            cause: OSError = socket.gaierror(socket.EAI_NONAME, "not a host name")
        except OSError as error:
            cause = type(error)(*error.args)  # a traceback would keep the request alive
        raise DialError(Reason.CONNECT_FAILED, cause)

    async def _dial(self) -> asyncio.Transport:
        proxy, first_hop = self._proxy, self._proxy or self._origin
        link = bottom = await _connect(await self._addresses_of(first_hop), first_hop.port)
        try:
            if proxy is not None and proxy.scheme == "https":
                link = await _start_tls(link, self._proxy_tls, proxy.host, "the proxy: ")
            if self._tls is not None:
                if proxy is not None:
                    await self._open_tunnel(link)
                link = await _start_tls(link, self._tls, self._origin.host)
            return _still_open(link)
        except BaseException:
            bottom.abort()
            raise

    @cached_property
    def _proxy_tls(self) -> ssl.SSLContext:
        """A pool's authority and certificate are for its replicas only."""
        return ssl.create_default_context()

    async def _addresses_of(self, server: Origin) -> list[str]:
        if _is_address(server.host):
            return [server.host]
        if not self._spread:
            return await _resolve(server)
        if not self._addresses:
            found = await _resolve(server)
            self._addresses = self._addresses or deque(found)
        self._addresses.rotate()
        return list(self._addresses)

    async def _open_tunnel(self, link: asyncio.Transport) -> None:
        host = self._origin.host.encode("idna")
        target = b"%b:%d" % (b"[%b]" % host if b":" in host else host, self._origin.port)
        fields = map(b": ".join, [(b"host", target), *self._for_proxy])
        _still_open(link).set_protocol(answer := _ProxyAnswer())
        link.write(b"\r\n".join([b"CONNECT %b HTTP/1.1" % target, *fields, b"", b""]))
        if not await answer.agrees:
            raise DialError(Reason.PROXY_FAILED)


def _credentials_in(proxy: str) -> Headers:
    parts = urlsplit(proxy)
    if not (parts.username or parts.password):
        return []
    pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return [(b"proxy-authorization", b"Basic " + b64encode(pair))]


def _is_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


async def _resolve(server: Origin) -> list[str]:
    """In the system's order, but with IPv6 and IPv4 taking turns."""
    loop, by_family = asyncio.get_running_loop(), dict[int, list[str]]()
    for family, *_, address in await loop.getaddrinfo(
        server.host, server.port, type=socket.SOCK_STREAM
    ):
        by_family.setdefault(family, []).append(str(address[0]))
    return [host for host in chain(*zip_longest(*by_family.values())) if host]


async def _connect(addresses: list[str], port: int) -> asyncio.Transport:
    """The first to answer. Each has a head start on the next, unless it fails."""
    if len(addresses) == 1:
        return await _connect_to(addresses[0], port)
    untried, tries = deque(addresses), set[asyncio.Task[asyncio.Transport]]()
    try:
        while True:
            if untried:
                tries.add(asyncio.create_task(_connect_to(untried.popleft(), port)))
            wait_s = _NEXT_ADDRESS_AFTER_S if untried else None
            done, _ = await asyncio.wait(tries, timeout=wait_s, return_when="FIRST_COMPLETED")
            for task in done:
                tries.remove(task)
                if task.exception() is None or not (tries or untried):
                    return task.result()
    finally:
        for task in tries:
            task.cancel()
            task.add_done_callback(_hang_up)


def _hang_up(task: asyncio.Task[asyncio.Transport]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().abort()


async def _connect_to(address: str, port: int) -> asyncio.Transport:
    link, _ = await asyncio.get_running_loop().create_connection(_Unasked, address, port)
    set_option = _still_open(link).get_extra_info("socket").setsockopt
    for option in KEEP_ALIVE:
        set_option(*option)
    return link


async def _start_tls(
    link: asyncio.Transport, context: ssl.SSLContext, host: str, whose: str = ""
) -> TlsSocket:
    secure = TlsSocket(context, _Unasked, host.removesuffix("."))
    _still_open(link).set_protocol(secure)
    secure.connection_made(link)
    if await secure.handshake and secure.error is None:
        return secure
    raise DialError(Reason.TLS_FAILED, tls_error=whose + _in_words(secure.error))


def _still_open(link: asyncio.Transport) -> asyncio.Transport:
    if link.is_closing():
        raise DialError(Reason.CONNECT_FAILED)
    return link


def refusal_of_our_certificate(error: Exception | None) -> str | None:
    """Under TLS 1.3, a server refuses it only after we have begun to send."""
    is_refusal = _CERTIFICATE_REFUSED.search(getattr(error, "reason", None) or "")
    return _in_words(error) if is_refusal else None


def _in_words(error: Exception | None) -> str:
    """OpenSSL's own."""
    code = getattr(error, "reason", None) or "HANDSHAKE_BROKEN_OFF"
    return getattr(error, "verify_message", None) or code.lower().replace("_", " ")


class _Unasked(asyncio.Protocol):
    """Holds a connection between two steps. What a server says unasked answers no request."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._hang_up = cast(asyncio.Transport, transport).abort

    def data_received(self, data: bytes) -> None:
        self._hang_up()


class _ProxyAnswer(asyncio.Protocol):
    """Reads the head of the answer to CONNECT. Nothing behind it is passed on."""

    def __init__(self) -> None:
        self.agrees: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._bytes = 0

    def data_received(self, data: bytes) -> None:
        self._bytes += len(data)
        try:
            if (parser := self._parser) is not None:
                parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._decide(False)
        if self._bytes > _MOST_PROXY_HEAD_BYTES:
            self._decide(False)

    def on_headers_complete(self) -> None:
        if self._parser is not None and (status := self._parser.get_status_code()) >= 200:
            self._decide(status < 300)

    def connection_lost(self, exc: Exception | None) -> None:
        self._decide(False)

    def _decide(self, agrees: bool) -> None:
        self._parser = None  # it refers back to us
        if not self.agrees.done():
            self.agrees.set_result(agrees)
