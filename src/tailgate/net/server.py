"""The ports of `tailgate serve`. This is the only module that knows uvicorn's insides.

The relay runs without it under any ASGI server. It adds what ASGI has no words for: bounds on what
a connection may hold, aborting a response, and writing a token without a task switch.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

import httptools
import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from tailgate.config import Address, ConfigError, Settings, Watched
from tailgate.net.limits import Acceptor, Arrivals, ConnectionLimiter
from tailgate.net.tls import TlsSocket
from tailgate.net.transport import NOT_IN_HEADERS, Headers, unusable_pem
from tailgate.record import Reason

CONNECTION = "tailgate.connection"  # the key of a request's ClientConnection in `scope["state"]`

MAX_HEAD_BYTES = 256 * 1024
MAX_HEADERS = 512
MOST_PIPELINED = 64
ORDINARY_HEAD_BYTES = 8 * 1024  # a larger one counts against the port's total
MOST_UNREAD_BYTES = 1024 * 1024  # of earlier answers, before no further request is taken
DISCARD_FOR_S = 10.0
HEAD_GRACE_S = 2.0  # before a connection that owes a head may have to give way

_ORDINARY_HEADERS = 48
_BYTES_PER_HEADER, _BYTES_PER_REQUEST = 128, 3072  # of the objects that hold them
_MOST_READ_AHEAD = 8  # pipelined requests
_LARGE_READ = 64 * 1024
# Google's load balancer keeps an idle connection for 600 s, and must be the one to close it.
_KEEP_ALIVE_S = 620
_BACKLOG = 4096
# The kernel would otherwise take megabytes for a client that reads nothing before we notice.
_MOST_UNSENT_BYTES = 128 * 1024
_CLOSING_POLL_S = 0.02

_LAST_CHUNK = b"0\r\n\r\n"
_PROBES = (b"/health", b"/healthz", b"/readyz")
_REFUSALS = {
    "bad_request": (400, "the request is not valid HTTP/1.1"),
    "head_timeout": (408, "the request's head did not arrive within timeouts.client"),
    "head_too_large": (
        431,
        f"the request's head has more than {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers",
    ),
    "heads_full": (503, "too many large request heads are being held; try again"),
    "too_many_connections": (503, "all connections are in use (limits.connections); try again"),
}


def bind(address: Address, key: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (address.host, address.port),
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=address.host == "::",
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        flag = key.replace("_", "-")
        raise ConfigError(
            f"{key}: cannot listen on {address}: {cause}; pass another --{flag}"
        ) from None
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
    return listener


def server_tls(settings: Settings) -> Watched[ssl.SSLContext] | None:
    """A renewed certificate serves from the next handshake on."""
    if (tls := settings.tls) is None:
        return None
    return Watched(partial(_read_tls, tls.cert, tls.key), (tls.cert, tls.key))


def _read_tls(cert: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ConfigError(f"tls.cert and tls.key: {unusable_pem(error)}") from None
    return context


def server_config(app: ASGIApp) -> Config:
    config = Config(
        app,
        http="httptools",
        ws="none",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,  # it would print query strings, which can hold keys
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
    config.load()
    return config


class Port:
    """Serves an ASGI app on a socket. Signals and the app's lifespan are left to the caller."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: "type[ClientConnection]",
        limiter: ConnectionLimiter,
        client_timeout_s: Callable[[], float],
        tls: Watched[ssl.SSLContext] | None = None,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self.limiter = limiter
        self._client_timeout_s = client_timeout_s
        self._tls = tls
        self._state = ServerState()
        self._acceptor: Acceptor | None = None
        self.url = f"{'https' if tls else 'http'}://{Address(*listener.getsockname()[:2])}"

    def open(self, app: ASGIApp) -> None:
        config = server_config(app)

        def connection(arrivals: Arrivals) -> ClientConnection:
            return self._protocol(
                config, self._state, arrivals, self.limiter, self._client_timeout_s()
            )

        self._acceptor = Acceptor(self._listener, connection, self._tls, self.limiter)

    def retire_connections(self, within_s: float) -> None:
        """Each connection's next response is its last, so clients move to another gateway."""
        self._state.lame_duck = True
        for connection in list(self._state.connections):
            connection.retire(within_s)

    def stop_accepting(self) -> None:
        if self._acceptor is not None:
            self._acceptor.close()
        self._listener.close()
        for connection in list(self._state.connections):
            connection.shutdown()

    async def until_closed(self) -> None:
        """Until clients have taken everything that was written to them."""
        while self._state.connections:
            await asyncio.sleep(_CLOSING_POLL_S)

    def abort_connections(self) -> None:
        for connection in list(self._state.connections):
            connection.transport.abort()


class _BoundedReader(HttpToolsProtocol):
    """The reading side of a connection: uvicorn's, with a bound on all that it holds.

    What is refused here never becomes a request, so it is counted and leaves no record.
    """

    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        limiter: ConnectionLimiter,
        client_timeout_s: float,
    ) -> None:
        # One read can hold 40,000 chunks, so the parser's callback only takes notes.
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # type: ignore[method-assign,assignment]
        super().__init__(config, server_state, app_state)
        self.client_timeout_s = client_timeout_s  # to finish a head, or to read some of an answer
        self._limiter = limiter
        self._has_place = self._in_head = self._in_request = False
        self._bytes_without_body = self._trailers = 0
        self._heads_ahead: list[int] = []  # the size of each pipelined request's, the oldest first
        self._waiting_since = monotonic()
        self._idle_since: float | None = None  # from an answer until the client's next byte
        self._idle_timer: asyncio.TimerHandle | None = None
        self._plain_head: bytes | None = None
        self._offers: Headers = []  # the Upgrade headers that were left out of it
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def discard_rest_of_request(self) -> None:
        """Closing at once would reset the connection before the client has read our refusal."""
        if self._in_request:
            self._start_timer("request", DISCARD_FOR_S, self.transport.close)

    def unused_since(self, now: float) -> float | None:
        if self._is_answering or self.transport.get_write_buffer_size():
            return None
        if self._idle_since is not None:
            return self._idle_since
        return self._waiting_since if now - self._waiting_since > HEAD_GRACE_S else None

    def give_way(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._has_place = self._limiter.enter(self)
        self._start_timer("request", self.timeout_keep_alive, self.transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._stop_timers(*self._timers)
        self._limiter.leave(self)
        # Requests that will never start refer back to us.
        self.scope = None  # type: ignore[assignment]
        if self.pipeline:
            self.pipeline.clear()
            self.cycle = self._answering

    def data_received(self, data: bytes) -> None:
        self._idle_since = None
        size = len(data)
        self._bytes_without_body += size
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._refuse(_reason_for(error))
        except httptools.HttpParserUpgrade as upgrade:
            if (head := self._plain_head) is not None:
                self._plain_head, self.parser = None, httptools.HttpRequestParser(self)
                self.data_received(head + data[upgrade.args[0] :])
                return
            self._refuse("bad_request")  # what follows a CONNECT is no request
        if self._in_request or self._bytes_without_body or self.pipeline:
            self._check_unfinished(size)

    def on_message_begin(self) -> None:
        self._in_head = self._in_request = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_head:  # a trailer must not pass for a header
            self._trailers += 1
            if self._trailers > MAX_HEADERS:
                raise _Refused("head_too_large")
        elif len(self.headers) >= MAX_HEADERS:
            raise _Refused("head_too_large")
        elif (name := name.lower()) == b"expect":
            super().on_header(name, value)
        else:
            self.headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if self._bytes_without_body > ORDINARY_HEAD_BYTES or len(self.headers) > _ORDINARY_HEADERS:
            self._hold_head()
        if not self._has_place:
            self._find_place()
        self._in_head, self._bytes_without_body, self._trailers = False, 0, 0
        if self._timers:
            self._stop_timers("head", "request")
        if (version := self.parser.get_http_version()) not in ("1.1", "1.0"):
            raise _Refused("bad_request")
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            # Java offers h2c by default. The parser would take the body for the next request, so
            # it starts over without the offer.
            self._offers = [pair for pair in self.headers if pair[0] == b"upgrade"]
            lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
            lines += [b": ".join(pair) for pair in self.headers if pair[0] != b"upgrade"]
            self._plain_head = b"\r\n".join(lines) + b"\r\n\r\n"
            return
        if self._offers:
            self.headers += self._offers
            self._offers = []
        super().on_headers_complete()
        if self.pipeline:
            self._hold_pipelined()

    def on_message_complete(self) -> None:
        self._in_request = False
        if self._pieces:
            self._pass_on_body()
        if self.flow.read_paused and not self.pipeline:
            self.flow.resume_reading()  # after a large last piece, or we'd miss the client leaving
        if self._timers and "request" in self._timers:  # it was refused, and has been discarded
            self._start_timer("request", self.timeout_keep_alive, self.transport.close)
        if self._plain_head is None:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """As uvicorn's, but that starts and cancels a timer for every request."""
        if self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
            return
        self._idle_since = monotonic()
        if self._idle_timer is None:
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if self._idle_since is None:
            return
        if (left_s := self._idle_since + self.timeout_keep_alive - monotonic()) > 0:
            self._idle_timer = self.loop.call_later(left_s, self._close_if_idle)
        else:
            self.transport.close()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle  # `self.cycle` is the newest request, which may be a later one
        super()._start_asgi_task(cycle, app)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _pass_on_body(self) -> None:
        self._bytes_without_body = 0
        super().on_body(b"".join(self._pieces))
        self._pieces.clear()

    def _check_unfinished(self, read: int) -> None:
        if self._pieces:
            self._pass_on_body()
        if read >= _LARGE_READ and not self.flow.read_paused:
            self.flow.pause_reading()  # or the loop reads 31 more times before anyone else's turn
            self.loop.call_soon(self._read_on)
        if self.parser is _DEAF:
            return
        if self._in_head and not self._bytes_without_body:  # it began behind another request
            self._bytes_without_body = min(read, MAX_HEAD_BYTES)
        held = self._bytes_without_body + self._bytes_ahead()
        if self._in_head:
            held += _BYTES_PER_HEADER * len(self.headers)
        if self._bytes_without_body > MAX_HEAD_BYTES:
            self._refuse("head_too_large")
        elif held > ORDINARY_HEAD_BYTES and not self._limiter.hold(self, held):
            self._refuse("heads_full")
        elif not self._is_answering:
            self._await_head()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _await_head(self) -> None:
        if self._in_head and "head" not in self._timers:
            self._waiting_since = monotonic()
            self._start_timer("head", self.client_timeout_s, lambda: self._refuse("head_timeout"))
        elif not self._timers:  # blank lines, or the body of a request that has had its answer
            self._start_timer("request", self.timeout_keep_alive, self.transport.close)

    def _hold_head(self, besides: int = 0) -> int:
        size = len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers])
        if size > MAX_HEAD_BYTES:
            raise _Refused("head_too_large")
        size += _BYTES_PER_HEADER * len(self.headers) + besides
        if size > ORDINARY_HEAD_BYTES and not self._limiter.hold(self, size):
            raise _Refused("heads_full")
        return size

    def _hold_pipelined(self) -> None:
        if len(self.pipeline) > MOST_PIPELINED:
            raise _Refused("too_many_pipelined")
        self._heads_ahead.append(0)
        ahead = self._bytes_ahead()
        self._heads_ahead[-1] = self._hold_head(ahead + _BYTES_PER_REQUEST) - ahead
        if len(self.pipeline) <= _MOST_READ_AHEAD:
            self.flow.resume_reading()  # or we would not notice the client leaving

    def _bytes_ahead(self) -> int:
        """Of the pipelined requests that still wait."""
        del self._heads_ahead[: len(self._heads_ahead) - len(self.pipeline)]
        return sum(self._heads_ahead) + sum([len(cycle.body) for cycle, _ in self.pipeline])

    def _find_place(self) -> None:
        if self.url in _PROBES:  # a busy gateway is a healthy one
            self.deadline = 0.0  # so this answer is the connection's last
            return
        self._has_place = self._limiter.find_place(self)
        if not self._has_place:
            raise _Refused("too_many_connections")

    def _refuse(self, reason: str) -> None:
        """Take no more requests. Those that arrived whole before this one are still answered."""
        self._limiter.closed[reason] += 1
        self.parser, self.url, self.headers = _DEAF, b"", []
        self.scope = None  # type: ignore[assignment]
        self._pieces.clear()
        self._stop_timers("head")
        self.flow.resume_reading()
        if self.pipeline and self.cycle.more_body:
            self.pipeline.popleft()
            self.cycle = self.pipeline[0][0] if self.pipeline else self._answering
        if self._is_answering and not self.cycle.more_body:
            self.cycle.keep_alive = False
            return
        in_body = self.cycle is not None and self.cycle.more_body and not self._in_head
        if reason in _REFUSALS and not (in_body and self.cycle.response_started):
            self.transport.write(_refusal(reason))
        if in_body:
            self.transport.close()
            return
        self._waiting_since = monotonic()
        self._start_timer("request", DISCARD_FOR_S, self.transport.abort)
        self.transport.write_eof()

    def _start_timer(self, name: str, delay_s: float, action: Callable[[], None]) -> None:
        self._stop_timers(name)
        self._timers[name] = self.loop.call_later(delay_s, action)

    def _stop_timers(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()


class Listener(Protocol):
    """Hears of the client while its request is being answered."""

    def on_client_blocked(self) -> None: ...
    def on_client_unblocked(self) -> None: ...
    def on_client_lost(self, reason: Reason) -> None: ...


class ClientConnection(_BoundedReader):
    """The writing side. A write never waits: the listener hears that the client is behind."""

    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        arrivals: Arrivals,
        limiter: ConnectionLimiter,
        client_timeout_s: float,
    ) -> None:
        super().__init__(config, server_state, {CONNECTION: self}, limiter, client_timeout_s)
        self.arrivals = arrivals
        self.request_came_at = 0.0  # of the one that is being answered
        self._ends_by_closing = False  # HTTP/1.0 has no chunks
        self._unwritten = b""  # waits for the next write, since each one wakes the client
        self.listener: Listener | None = None
        self.blocked = False
        self._lost_because = Reason.CLIENT_LEFT

    def hang_up(self) -> None:
        """Close once what was written has left, without ending the response."""
        if self._unwritten and not self.transport.is_closing():
            self.transport.write(self._unwritten)
        self._answering.disconnected = True  # or uvicorn logs the unfinished response as a bug
        if self._ends_by_closing:  # an orderly end would pass half the answer off as the whole
            _reset_on_close(self.arrivals.socket)
            if isinstance(self.transport, TlsSocket):
                self.transport.beneath.close()
        self.transport.close()
        if not self.blocked and self in self.connections:
            self._watch_unread(None)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.arrivals.connected()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self.request_came_at = self.arrivals.of_new_request()
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self.arrivals.answered()
        super().on_response_complete()
        if self.transport.get_write_buffer_size() and not self.blocked:
            self._watch_unread(None)

    def begin_response(self, status: int, headers: Headers) -> None:
        """The head leaves with the first `send_body`. ASGI's `send` would write it alone."""
        cycle, given = self._answering, dict(headers)
        lines = [*map(b": ".join, headers)]
        if b"connection" in given:  # only ever our own `close`
            cycle.keep_alive = False
        elif not cycle.keep_alive:
            lines.append(b"connection: close")
        if b"content-length" in given:
            cycle.expected_content_length = int(given[b"content-length"])
            cycle.chunked_encoding = False
        elif cycle.scope["method"] != "HEAD" and status not in (204, 304):
            self._ends_by_closing = cycle.scope["http_version"] == "1.0"
            if not self._ends_by_closing:
                cycle.chunked_encoding = True
                lines.append(b"transfer-encoding: chunked")
        fields = b"\r\n".join([*lines, b"", b""])
        if len(fields.translate(None, NOT_IN_HEADERS)) != len(fields) - 2 * len(lines) - 2:
            raise ValueError("a control character in a header")
        cycle.response_started, cycle.waiting_for_100_continue = True, False
        self._unwritten = STATUS_LINE[status] + fields

    def send_body(self, body: bytes, last: bool = False) -> None:
        """`last` promises that `end_response` or `hang_up` follows at once."""
        self._unwritten += self._framed(body)
        if self._unwritten and not (last and self._answering.chunked_encoding):
            data, self._unwritten = self._unwritten, b""
            self.transport.write(data)

    def end_response(self, body: bytes = b"") -> None:
        cycle, data, self._unwritten = self._answering, self._unwritten + self._framed(body), b""
        if cycle.expected_content_length:
            raise RuntimeError("a body is shorter than its Content-Length")
        if data := data + _LAST_CHUNK if cycle.chunked_encoding else data:
            self.transport.write(data)
        cycle.response_complete = True
        cycle.message_event.set()
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()

    def _framed(self, body: bytes) -> bytes:
        cycle = self._answering
        if cycle.chunked_encoding:
            return body and b"%x\r\n%b\r\n" % (len(body), body)
        if cycle.scope["method"] == "HEAD":
            cycle.expected_content_length = 0
            return b""
        if not self._ends_by_closing:
            if len(body) > cycle.expected_content_length:
                raise RuntimeError("a body is longer than its Content-Length")
            cycle.expected_content_length -= len(body)
        return body

    @property
    def sends_chunks(self) -> bool:
        """Whether the response that has been started is framed in chunks."""
        return bool(self._answering.chunked_encoding)

    @property
    def has_whole_request(self) -> bool:
        return not self._answering.more_body

    def pause_writing(self) -> None:
        self.blocked = True
        self._watch_unread(None)
        self.app = self._while_behind
        if self.listener is not None:
            self.listener.on_client_blocked()

    def resume_writing(self) -> None:
        self.blocked = False
        self._watch_unread(None)
        self.app = self.config.loaded_app
        if self.listener is not None:
            self.listener.on_client_unblocked()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state.clear()  # these two refer back to us
        self.app = self.config.loaded_app
        if self.listener is not None:
            self.listener.on_client_lost(self._lost_because)

    async def _while_behind(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A client that asks on and on without reading would pile up our answers."""
        if self.transport.get_write_buffer_size() > MOST_UNREAD_BYTES:
            self._answering.keep_alive = False
        await self.config.loaded_app(scope, receive, send)

    def _watch_unread(self, unread_before: int | None) -> None:
        """Aborts if the client takes nothing for a whole timeout. Closing would wait for ever."""
        unread = self.transport.get_write_buffer_size()
        more_to_come = self._is_answering and not self.transport.is_closing()
        if not self.blocked and (more_to_come or not unread):
            self._stop_timers("unread")
        elif unread_before is not None and unread >= unread_before:
            self._lost_because = Reason.CLIENT_NOT_READING
            self.transport.abort()
        else:
            self._start_timer("unread", self.client_timeout_s, lambda: self._watch_unread(unread))


class AdminConnection(ClientConnection):
    """An ordinary ASGI app's writes do wait for a client that is behind."""

    def pause_writing(self) -> None:
        super().pause_writing()
        self.flow.pause_writing()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.flow.resume_writing()


class _Refused(Exception):
    """Stops the parser from inside a callback."""


class _Deaf:
    """Takes the parser's place. Closing with bytes unread would reset our last answer away."""

    def feed_data(self, data: bytes) -> None:
        pass


_DEAF: Any = _Deaf()


def _reason_for(error: httptools.HttpParserError) -> str:
    """In the frame that caught the error, this variable would keep a whole read in a cycle."""
    cause = error.__context__
    return cause.args[0] if isinstance(cause, _Refused) else "bad_request"


def _refusal(reason: str) -> bytes:
    """No dialect is known yet, so the body has what each SDK looks for."""
    status, why = _REFUSALS[reason]
    kind = "server_error" if status == 503 else "invalid_request_error"
    error = {"message": f"tailgate: {why}", "type": kind, "code": reason}
    body = msgspec.json.encode({"type": "error", "error": error})
    head = STATUS_LINE[status] + (b"retry-after: 1\r\n" if status == 503 else b"")
    head += b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    return head + b"connection: close\r\n\r\n" + body


def _reset_on_close(client: socket.socket) -> None:
    with contextlib.suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
