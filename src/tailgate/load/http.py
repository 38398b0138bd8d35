"""One HTTP/1.1 connection, which hands a response to its listener within the read callback.

POSTs without TLS or a proxy, on httptools.

A library's client wakes a task for every token. An engine's step gives hundreds of streams a token
at once, and a request that is due meanwhile would wait for them all.

TLS and proxies, left to aiohttp: no code of ours stands between a key and the internet.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from time import perf_counter
from typing import Any, Protocol, cast
from urllib.parse import urlsplit

import aiohttp
import httptools
from aiohttp.connector import Connection

_LONGEST_HEAD = 256 * 1024
# llama.cpp promises to keep a connection, and closes it just after a stream. Waiting for that is
# safer than sending again, which would hide a target that really drops requests.
SETTLE_S = 0.25


class BrokenResponse(Exception):
    pass


class Listener(Protocol):
    def on_sending(self) -> None: ...
    def on_head(self, status: int, headers: Mapping[str, str]) -> bool:
        """Names are in lower case. False hangs up."""

    def on_body(self, data: bytes, now: float) -> None: ...


class Pool(Protocol):
    open: set["PlainConnection"]
    idle: dict["PlainConnection", float]
    after_read: Callable[[float], None]


class PlainConnection(asyncio.Protocol):
    socket: asyncio.Transport
    _ended: asyncio.Future[None]

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._parser = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._headers: dict[str, str] = {}
        self._head_room = 0  # bytes that the head may still take; 0 once it has come
        self._now = 0.0

    def begin(self, request: bytes, listener: Listener) -> asyncio.Future[None]:
        self._listener, self._headers, self._head_room = listener, {}, _LONGEST_HEAD
        self._ended = asyncio.get_running_loop().create_future()
        self._ended.add_done_callback(self._hang_up_if_cancelled)
        if self.socket.is_closing():
            self._end(whole=False)
        else:
            self.socket.write(request)
        return self._ended

    def hang_up(self) -> None:
        if self._listener is not None:
            self._ended.cancel()
        self._end(whole=False)

    def _hang_up_if_cancelled(self, ended: asyncio.Future[None]) -> None:
        if ended.cancelled() and ended is self._ended:
            self._end(whole=False)

    def _end(self, whole: bool, keep: bool = False) -> None:
        if self._listener is not None and not self._ended.done():
            if whole:
                self._ended.set_result(None)
            else:
                self._ended.set_exception(BrokenResponse())
        self._listener = None
        if keep:
            asyncio.get_running_loop().call_later(SETTLE_S, self._fall_idle, self._now)
        else:
            self.socket.abort()

    def _fall_idle(self, since: float) -> None:
        if not self.socket.is_closing():
            self._pool.idle[self] = since

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        self._pool.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.open.discard(self)
        self._pool.idle.pop(self, None)
        framed = self._headers.keys() & {"content-length", "transfer-encoding"}
        self._end(whole=exc is None and not self._head_room and not framed)
        del self._parser  # it refers back to us

    def data_received(self, data: bytes) -> None:
        self._now = now = perf_counter()
        if self._listener is None:
            self.socket.abort()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(whole=False)
        if self._head_room:
            self._head_room -= len(data)
            if self._head_room <= 0:
                self._end(whole=False)
        self._pool.after_read(now)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._head_room:
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 and self._listener is not None:
            self._head_room = 0
            if not self._listener.on_head(status, self._headers):
                self._end(whole=True)

    def on_body(self, data: bytes) -> None:
        if self._listener is not None:
            self._listener.on_body(data, self._now)

    def on_message_complete(self) -> None:
        if self._listener is not None and not self._head_room:
            unsent = self.socket.get_write_buffer_size()
            self._end(whole=True, keep=self._parser.should_keep_alive() and not unsent)


CONNECT_TIMEOUT_S = 10.0
KEEP_ALIVE_S = 2.0  # engines close an idle connection after 5 s


class ConnectFailed(OSError):
    pass


class PlainClient:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        parts = urlsplit(url)
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        self._start = f"POST {target} HTTP/1.1\r\nhost: {parts.netloc}\r\n"
        self._headers = dict(headers)
        self._host, self._port = parts.hostname, parts.port or 80
        self._addresses: deque[Any] = deque()
        self._opening: set[asyncio.Task[None]] = set()
        self._posting: set[asyncio.Task[None]] = set()
        self.open: set[PlainConnection] = set()
        self.idle: dict[PlainConnection, float] = {}  # with the time it fell idle, oldest first
        self.after_read: Callable[[float], None] = lambda now: None

    def post(self, body: bytes, headers: Mapping[str, str], listener: Listener) -> Awaitable[None]:
        """Leaves at once if a connection is idle. Cancelling the wait hangs up."""
        lines = "".join(
            f"{name}: {value}\r\n" for name, value in {**self._headers, **headers}.items()
        )
        request = f"{self._start}{lines}content-length: {len(body)}\r\n\r\n".encode() + body
        self._close_stale()
        while self.idle:
            connection, _ = self.idle.popitem()
            if not connection.socket.is_closing():
                listener.on_sending()
                return connection.begin(request, listener)
        return _held_in(self._posting, self._post_anew(request, listener))

    def expect(self, requests: int) -> None:
        """Opens connections for requests that are about to be due."""
        self._close_stale()
        for _ in range(requests - len(self.idle) - len(self._opening)):
            _held_in(self._opening, self._open_spare())

    async def close(self) -> None:
        for task in self._opening | self._posting:
            task.cancel()
        for connection in list(self.open):
            connection.hang_up()

    async def _post_anew(self, request: bytes, listener: Listener) -> None:
        listener.on_sending()
        await (await self._connect()).begin(request, listener)

    async def _open_spare(self) -> None:
        with suppress(ConnectFailed):  # the request will try again, and report it
            self.idle[await self._connect()] = perf_counter()

    async def _connect(self) -> PlainConnection:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                if not self._addresses:
                    found = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
                    self._addresses = deque(found)
                self._addresses.rotate()  # a name may stand for several replicas
                connected = await _first_to_answer(list(self._addresses))
                return (
                    await loop.create_connection(lambda: PlainConnection(self), sock=connected)
                )[1]
        except (OSError, UnicodeError) as error:
            raise ConnectFailed(getattr(error, "errno", None), "no connection") from None

    def _close_stale(self) -> None:
        stale_before = perf_counter() - KEEP_ALIVE_S
        while self.idle and self.idle[oldest := next(iter(self.idle))] < stale_before:
            del self.idle[oldest]
            oldest.socket.abort()


def _held_in(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
    return task


async def _first_to_answer(addresses: list[Any]) -> socket.socket:
    failure = OSError()
    for family, kind, _, _, address in addresses:
        sock = None
        try:
            sock = socket.socket(family, kind)
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, address)
        except BaseException as error:
            if sock is not None:
                sock.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return sock
    raise failure


class _SettlingConnector(aiohttp.TCPConnector):
    """Reuses a connection only once its server has had the time to close it."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEP_ALIVE_S)
        self._unsettled: set[asyncio.Protocol | None] = set()

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        with ExitStack() as passed_over:  # held, or the pool would offer them again
            connection = await super().connect(*args, **kwargs)
            while connection.protocol in self._unsettled:
                passed_over.callback(connection.release)
                connection = await super().connect(*args, **kwargs)
        connection.add_callback(partial(self._let_settle, connection.protocol))
        return connection

    def _let_settle(self, released: asyncio.Protocol | None) -> None:
        self._unsettled.add(released)
        asyncio.get_running_loop().call_later(SETTLE_S, self._unsettled.discard, released)


def library_session(headers: dict[str, str], proxy: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_SettlingConnector(),
        headers=headers,
        proxy=proxy,
        cookie_jar=aiohttp.DummyCookieJar(),  # a balancer's cookie would pin every request
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
    )
