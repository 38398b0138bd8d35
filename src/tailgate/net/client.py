"""The way to call an HTTP server from anywhere in tailgate.

    async with Client("https://host:6443", tls=context) as client:
        response = await client.fetch("GET", "/version")
        async with client.stream("GET", "/pods?watch=1") as stream:
            async for data in stream:
                ...

A client adds only `Host` and `Content-Length`. It follows no redirect, keeps no cookie, reads no
environment variable and has no timeout. Put a call under `asyncio.timeout`: cancelling hangs up.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from tailgate.net.connections import Connections
from tailgate.net.transport import FAILURES, Headers, Origin, Transport, UpstreamRequest
from tailgate.record import Reason

MOST_RESPONSE_BYTES = 8 * 1024 * 1024
_MOST_UNREAD_PIECES = 16


class HttpError(Exception):
    """No whole response came. The message quotes nothing that was sent or received."""

    def __init__(self, reason: Reason, os_error: OSError | None = None) -> None:
        super().__init__(FAILURES[reason])
        self.reason = reason
        self.os_error = os_error  # why no connection was made, if the system said


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]  # names are in lower case
    body: bytes


class Client:
    """Calls the server that `url` names, and keeps its connections for a few seconds.

    `Connections` explains the options.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
        proxy: str | None = None,
        settle_s: float = 0.0,
        spread: bool = False,
    ) -> None:
        origin = Origin.parse(url)
        self.transport = Connections(origin, tls, proxy, settle_s=settle_s, spread=spread)
        self._headers = {"host": origin.authority, **(headers or {})}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self.transport.aclose()

    def request(
        self, method: str, url: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> UpstreamRequest:
        """For `transport.send`. Only the path and query of `url` count, already percent-encoded."""
        parts = urlsplit(url)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        fields = {**self._headers, **(headers or {})}
        if body or method == "POST":
            fields["content-length"] = str(len(body))
        if not "".join((target, *fields, *fields.values())).isprintable() or " " in target:
            raise ValueError("a URL or a header holds a character that HTTP doesn't allow")
        encoded = [(name.encode(), value.encode()) for name, value in fields.items()]
        return UpstreamRequest(method, target.encode(), encoded, body)

    async def fetch(
        self,
        method: str,
        url: str,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        most_bytes: int = MOST_RESPONSE_BYTES,
    ) -> Response:
        """The whole response, of any status. Raises HttpError."""
        return await fetch(self.transport, self.request(method, url, body, headers), most_bytes)

    @asynccontextmanager
    async def stream(
        self, method: str, url: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> AsyncIterator["Stream"]:
        """Enters once the head has come, and hangs up on leaving early. Raises HttpError."""
        async with Stream(self.transport, self.request(method, url, body, headers)) as stream:
            yield stream


async def fetch(
    transport: Transport, request: UpstreamRequest, most_bytes: int = MOST_RESPONSE_BYTES
) -> Response:
    body = bytearray()
    async with Stream(transport, request) as stream:
        async for data in stream:
            body += data
            if len(body) > most_bytes:
                raise HttpError(Reason.BAD_RESPONSE)
    return Response(stream.status, stream.headers, bytes(body))


class Stream:
    """A response whose body is read with `async for`. One that breaks off raises HttpError."""

    def __init__(self, transport: Transport, request: UpstreamRequest) -> None:
        self.status = 0
        self.headers: Mapping[str, str] = {}  # names are in lower case
        self._unread: deque[bytes] = deque()
        self._ended = False
        self._failure: Reason | None = None
        self._news = asyncio.Event()
        self._transfer = transport.send(request, self)

    async def __aenter__(self) -> Self:
        try:
            while not self.status:
                await self._wait()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._transfer.close()
        del self._transfer  # it refers back to us

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._unread:
            if self._ended:
                raise StopAsyncIteration
            self._transfer.resume()
            await self._wait()
        return self._unread.popleft()

    async def _wait(self) -> None:
        if self._failure is not None:
            raise HttpError(self._failure, self._transfer.os_error)
        self._news.clear()
        await self._news.wait()

    def on_sending(self, reused: bool) -> None:
        pass

    def on_head(self, status: int, headers: Headers) -> None:
        self.status = status
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
        self._news.set()

    def on_body(self, data: bytes, last: bool = False) -> None:
        self._unread.append(data)
        if len(self._unread) >= _MOST_UNREAD_PIECES:
            self._transfer.pause()
        self._news.set()

    def on_end(self) -> None:
        self._ended = True
        self._news.set()

    def on_error(self, reason: Reason) -> None:
        self._failure = reason
        self._news.set()
