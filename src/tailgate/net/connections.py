"""The HTTP/1.1 client, on httptools: the connections to one origin, and the calls on them.

A library's client wakes a task for every token. Here a token costs one callback.
"""

import asyncio
import ssl
import time
from collections.abc import Callable
from contextlib import suppress

import httptools

from tailgate.net.dialer import Dialer, DialError, refusal_of_our_certificate
from tailgate.net.transport import Headers, Lane, Origin, Receiver, UpstreamRequest
from tailgate.record import Reason

# Engines close an idle connection after 5 s. None is used around then, or we'd write into that.
IDLE_CONNECTION_S, _OUTLIVED_CLOSE_S = 3.0, 7.0
# A handshake costs round trips and a millisecond of CPU, and providers keep connections longer.
IDLE_TLS_CONNECTION_S = 30.0
_MOST_BYTES_WITHOUT_BODY = 256 * 1024  # the head, or trailers
_JOIN_BELOW_BYTES = 64 * 1024
_INTERIM = (100, 102, 103)


class Connections:
    """The transport to one origin. `Dialer` explains `tls`, `proxy` and `spread`.

    `on_tls` is told after each call why TLS failed, or None. A connection rests for `settle_s`
    between requests, in case its server is about to close it, and is kept for `idle_s`.
    """

    def __init__(
        self,
        origin: Origin,
        tls: ssl.SSLContext | None = None,
        proxy: str | None = None,
        *,
        on_tls: Callable[[str | None], None] | None = None,
        settle_s: float = 0.0,
        idle_s: float = IDLE_CONNECTION_S,
        spread: bool = False,
    ) -> None:
        self.tls = tls
        self.on_tls = on_tls
        self._dialer = Dialer(origin, tls, proxy, spread)
        self._settle_s, self._idle_s = settle_s, idle_s
        self._idle: dict[_Connection, float] = {}  # since when, oldest first
        self._settling: set[_Connection] = set()
        self._spares: set[asyncio.Task[None]] = set()
        self._sweep: asyncio.TimerHandle | None = None

    def send(self, request: UpstreamRequest, receiver: Receiver) -> "_Transfer":
        transfer, request = _Transfer(receiver), self._dialer.addressed(request)
        if request.fresh_connection or (connection := self._take_idle()) is None:
            transfer.starting = asyncio.create_task(self._send_anew(request, transfer))
        else:
            connection.begin(request, transfer, reused=True)
        return transfer

    def _take_idle(self) -> "_Connection | None":
        now = time.monotonic()
        for connection, since in reversed(self._idle.items()):
            may_be_closed_now = IDLE_CONNECTION_S < now - since < _OUTLIVED_CLOSE_S
            if not (may_be_closed_now or connection.socket.is_closing()):
                del self._idle[connection]
                return connection
        return None

    def expect(self, requests: int) -> None:
        for _ in range(requests - len(self._idle) - len(self._spares)):
            self._spares.add(task := asyncio.create_task(self._open_spare()))
            task.add_done_callback(self._spares.discard)

    async def _send_anew(self, request: UpstreamRequest, transfer: "_Transfer") -> None:
        try:
            connection = await self._connect()
        except DialError as error:
            transfer.starting, transfer.os_error = None, error.os_error
            if self.on_tls is not None:
                self.on_tls(error.tls_error)
            transfer.receiver.on_error(error.reason)
        else:
            connection.begin(request, transfer, reused=False)

    async def _open_spare(self) -> None:
        with suppress(DialError):  # the request will try again, and report it
            self._fall_idle(await self._connect())

    async def _connect(self) -> "_Connection":
        return _Connection(self, await self._dialer.dial())

    def keep(self, connection: "_Connection") -> None:
        if self._settle_s:
            self._settling.add(connection)
            asyncio.get_running_loop().call_later(self._settle_s, self._fall_idle, connection)
        else:
            self._fall_idle(connection)

    def _fall_idle(self, connection: "_Connection") -> None:
        self._settling.discard(connection)
        if not connection.socket.is_closing():
            self._idle[connection] = time.monotonic()
            if self._sweep is None:
                self._close_expired()

    def forget(self, connection: "_Connection") -> None:
        self._idle.pop(connection, None)

    def _close_expired(self) -> None:
        self._sweep = None
        for connection, since in list(self._idle.items()):
            left = since + self._idle_s - time.monotonic()
            if left > 0:
                loop = asyncio.get_running_loop()
                self._sweep = loop.call_later(max(left, 0.1), self._close_expired)
                return
            connection.drop()

    async def aclose(self) -> None:
        if self._sweep is not None:
            self._sweep.cancel()
            self._sweep = None
        for task in self._spares:
            task.cancel()
        for connection in (*self._idle, *self._settling):
            connection.drop()


class _Transfer:
    __slots__ = ("connection", "os_error", "receiver", "starting")

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self.os_error: OSError | None = None
        self.starting: asyncio.Task[None] | None = None
        self.connection: _Connection | None = None

    def pause(self) -> None:
        if self.connection is not None:
            self.connection.lane = None
            self.connection.socket.pause_reading()

    def resume(self) -> None:
        if self.connection is not None:
            self.connection.socket.resume_reading()

    def close(self) -> None:
        if self.connection is not None:
            self.connection.drop()
        elif self.starting is not None:
            self.starting.cancel()
            self.starting = None


class _Connection(asyncio.Protocol):
    """The parser's callbacks only take notes; the receiver hears once per socket read."""

    def __init__(self, owner: Connections, socket: asyncio.Transport) -> None:
        self.socket = socket
        self.lane: Lane | None = None
        self._owner = owner
        self._transfer: _Transfer | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._is_head = False
        self._single_use = False
        self._has_answered = False
        self._reset()
        socket.set_protocol(self)

    def _reset(self) -> None:
        self._status = 0
        self._headers: Headers = []
        self._chunked = False
        self._head_delivered = False
        self._complete = False
        self._reusable = False
        self._bytes_without_body = 0

    def begin(self, request: UpstreamRequest, transfer: _Transfer, reused: bool) -> None:
        self._reset()
        self._is_head, self._single_use = request.method == "HEAD", request.fresh_connection
        self._transfer, transfer.connection, transfer.starting = transfer, self, None
        transfer.receiver.on_sending(reused)
        lines = [b"%b %b HTTP/1.1" % (request.method.encode(), request.target)]
        lines += map(b": ".join, request.headers)
        head = b"\r\n".join(lines) + b"\r\n\r\n"
        if not isinstance(request.body, bytes):
            self.socket.writelines((head, *request.body.pieces))
        elif len(request.body) < _JOIN_BELOW_BYTES:
            self.socket.write(head + request.body)
        else:
            self.socket.writelines((head, request.body))

    def drop(self) -> None:
        self._detach()
        self._owner.forget(self)
        self.socket.abort()

    def _detach(self) -> _Transfer | None:
        transfer, self._transfer, self.lane = self._transfer, None, None
        if transfer is not None:
            transfer.connection = None
        return transfer

    def data_received(self, data: bytes) -> None:
        if (lane := self.lane) is None or not lane.take(data):
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        transfer, self.lane = self._transfer, None
        if transfer is None or self._parser is None:
            self.drop()
            return
        broken = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            broken, self._reusable = True, False
        if not self._head_delivered and self._status:
            self._head_delivered = self._has_answered = True
            if self._owner.on_tls is not None:
                self._owner.on_tls(None)
            transfer.receiver.on_head(self._status, self._headers)
        if pieces := self._pieces:
            body = b"".join(pieces)
            pieces.clear()
            self._bytes_without_body = 0
            if self._transfer is transfer:
                lane = transfer.receiver.on_body(body, self._complete)
                # A line end that follows an event and is not part of the body closes a chunk.
                if lane and body.endswith(b"\n\n") and data.endswith(b"\n\n\r\n"):
                    self.lane = lane if self._transfer is transfer else None
        else:
            self._bytes_without_body += len(data)
            broken |= self._bytes_without_body > _MOST_BYTES_WITHOUT_BODY
        if (self._complete or broken) and self._transfer is transfer:
            self._conclude(transfer)

    def _conclude(self, transfer: _Transfer) -> None:
        if self._reusable and not self.socket.get_write_buffer_size():
            self._detach()
            self.socket.resume_reading()
            self._owner.keep(self)
        else:
            self.drop()
        if self._complete:
            transfer.receiver.on_end()
        else:
            transfer.receiver.on_error(Reason.BAD_RESPONSE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # it refers back to us
        self._owner.forget(self)
        if (transfer := self._detach()) is None:
            return
        if exc is None and self._status and not self._is_framed():
            transfer.receiver.on_end()
        elif not self._has_answered and (why := refusal_of_our_certificate(exc)):
            if self._owner.on_tls is not None:
                self._owner.on_tls(why)
            transfer.receiver.on_error(Reason.TLS_FAILED)
        else:
            transfer.receiver.on_error(Reason.RESET)

    def _is_framed(self) -> bool:
        return self._chunked or any(name == b"content-length" for name, _ in self._headers)

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._status:  # a trailer
            return
        name = name.lower()
        if name == b"transfer-encoding":
            # This header isn't forwarded, so the client couldn't undo any other coding.
            if self._chunked or value.rstrip(b" ").lower() != b"chunked":
                raise ValueError("a transfer coding that the parser doesn't remove")
            self._chunked = True
        self._headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status < 200:
            # After one that it doesn't know, the parser would read a body that can't be there.
            if status not in _INTERIM and (status <= 101 or self._is_framed()):
                raise ValueError("neither an interim response nor a final one")
            self._headers, self._chunked = [], False
            return
        self._status = status
        if self._is_head:
            self._complete = True
            raise ValueError("no body follows, which the parser can't be told")

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self._status:
            self._complete = True
            self._reusable = self._parser.should_keep_alive() and not self._single_use
