"""A small HTTP/1.1 server connection.

Not ASGI, so that a token costs one socket write and no task switch, and so that a crash can
really drop its sockets.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from http.client import responses
from typing import cast

import httptools

Headers = Iterable[tuple[str, str]]

_IDLE_TIMEOUT_S = 5.0  # vLLM's, which a client's connection pool has to cope with.
_MAX_REQUEST_BYTES = 128 * 2**20


@dataclass(slots=True)
class HttpRequest:
    method: str = ""
    target: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    keep_alive: bool = False


class Connection(asyncio.Protocol):
    """Hands requests to `handle` one at a time. It answers with `respond` or a stream."""

    _transport: asyncio.Transport

    def __init__(
        self,
        handle: Callable[[HttpRequest, "Connection"], None],
        on_open: Callable[["Connection"], None],
        on_close: Callable[["Connection"], None],
    ) -> None:
        self.on_abandoned: Callable[[], None] | None = None  # The client left in mid-answer.
        self._handle = handle
        self._on_open = on_open
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._incoming = HttpRequest()
        self._incoming_bytes = 0
        self._received: deque[HttpRequest] = deque()
        self._answering: HttpRequest | None = None
        self._draining = False
        self._idle_timer: asyncio.TimerHandle | None = None

    def respond(self, status: int, headers: Headers = (), body: bytes = b"") -> None:
        self._write(_head(status, [*headers, ("content-length", str(len(body)))]) + body)
        self._finish()

    def start_stream(self, headers: Headers) -> None:
        self._write(_head(200, [*headers, ("transfer-encoding", "chunked")]))

    def send(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))
        self._finish()

    def close_when_idle(self) -> None:
        self._draining = True
        if self._answering is None and not self._received and not self._incoming_bytes:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _finish(self) -> None:
        answered, self._answering, self.on_abandoned = self._answering, None, None
        if self._draining or answered is None or not answered.keep_alive:
            self._transport.close()
        elif self._received:
            self._loop.call_soon(self._answer_next)
        elif not self._incoming_bytes:
            self._idle_timer = self._loop.call_later(_IDLE_TIMEOUT_S, self._transport.close)

    def _answer_next(self) -> None:
        if self._received and self._answering is None and not self._transport.is_closing():
            self._answering = self._received.popleft()
            self._handle(self._answering, self)

    def _refuse(self, status: int) -> None:
        if self._answering is None:
            self.respond(status, [("connection", "close")])
        self._transport.close()

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        self._stop_idle_timer()
        self._incoming_bytes += len(data)
        if self._incoming_bytes > _MAX_REQUEST_BYTES:
            self._refuse(413)
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400)
        else:
            self._answer_next()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_idle_timer()
        if self.on_abandoned:
            self.on_abandoned()
        self._on_close(self)

    # Called by httptools.

    def on_url(self, url: bytes) -> None:
        self._incoming.target += url.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._incoming.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._incoming.headers.get("expect", "").lower() == "100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._incoming.body += body

    def on_message_complete(self) -> None:
        self._incoming.method = self._parser.get_method().decode()
        self._incoming.keep_alive = self._parser.should_keep_alive()
        self._received.append(self._incoming)
        self._incoming, self._incoming_bytes = HttpRequest(), 0


def _head(status: int, headers: Headers) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\n{lines}\r\n".encode("latin-1")
