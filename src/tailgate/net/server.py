"""What only the kernel knows about a client's connection. Only Linux answers.

When a connection's requests reached this host, which may be long before they are read.

Accepting connections, several at each turn of the event loop.

uvloop's own server takes one at a turn, so a busy gateway's clients would wait in the kernel.
It would also hide TLS connections until their handshakes end.

A client's connection. ASGI can't abort one or say that it is blocked, so uvicorn's is extended.

Writes never wait here. The listener hears that the client is behind, and stops reading upstream.

Opening a port and serving it with uvicorn, under our own signal handling.
"""

import asyncio
import contextlib
import fcntl
import socket
import ssl
import struct
import sys
import termios
import time
from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle
from uvicorn.server import ServerState

from tailgate.config import Address, ConfigError, Settings, Watched
from tailgate.net.limits import ConnectionLimiter, Intake
from tailgate.net.transport import NOT_IN_HEADERS, Headers, unusable_pem
from tailgate.record import Reason

# Of `struct tcp_info`: tcpi_last_data_recv, in milliseconds, and tcpi_bytes_received.
_TCP_INFO = struct.Struct("=52xI72xQ")
_CLOCK_MONOTONIC_COARSE = 6

if sys.platform == "linux":
    _TICK_S = time.clock_getres(_CLOCK_MONOTONIC_COARSE)

    def since_last_bytes_s(client: socket.socket) -> float:
        """Never too long: the kernel counts in ticks of 1 to 10 ms, so one is taken off."""
        try:
            info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            since_ms, received = _TCP_INFO.unpack(info)
        except (OSError, struct.error):  # it has been closed, or a sandbox tells less
            return 0.0
        return max(0.0, int(since_ms) / 1000 - _TICK_S) if received else 0.0

else:

    def since_last_bytes_s(client: socket.socket) -> float:
        return 0.0


def has_undelivered_bytes(transport: asyncio.Transport) -> bool:
    """TLS hides the buffer beneath it."""
    if (connected := transport.get_extra_info("socket")) is not None:
        with contextlib.suppress(OSError, ValueError):
            return any(fcntl.ioctl(connected.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False


def reset_on_close(client: socket.socket) -> None:
    with contextlib.suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


_SOON_AFTER_HANDSHAKE_S = 1.0


class Arrivals:
    """Made as the connection is accepted."""

    __slots__ = ("_accept_wait_s", "_accepted_at", "_free_since", "_is_tls", "socket")

    def __init__(self, client: socket.socket, is_tls: bool) -> None:
        self.socket = client
        self._is_tls = is_tls
        # Asked before the first read, which lets the rest of a large request in.
        self._accept_wait_s = since_last_bytes_s(client)
        self._accepted_at = monotonic()
        self._free_since = -inf

    def last_bytes_at(self) -> float:
        return monotonic() - since_last_bytes_s(self.socket)

    def connected(self) -> None:
        if self._is_tls:
            self._accepted_at = monotonic()  # from here on, the client can send

    def answered(self) -> None:
        """A pipelined request that waits for the answer before it doesn't wait for us."""
        self._free_since = monotonic()

    def of_new_request(self) -> float:
        came_at = max(self.last_bytes_at(), self._free_since)
        wait_s, self._accept_wait_s = self._accept_wait_s, 0.0
        if not wait_s:
            return came_at
        if not self._is_tls:
            return min(came_at, self._accepted_at - wait_s)
        # The handshake waited in the request's place, unless the client connected ahead of need.
        return (
            came_at - wait_s if came_at - self._accepted_at < _SOON_AFTER_HANDSHAKE_S else came_at
        )


HANDSHAKE_S = 10.0
_LAST_BYTES_S = 60.0  # once we close; what a slow client hasn't taken by then is lost
_ACCEPTS_PER_TURN = 64
_HANDSHAKES_PER_TURN = 8  # each takes the loop about a millisecond
_TURNS_UNTIL_READ = 4
_OUT_OF_DESCRIPTORS_S = 0.1


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[Arrivals], asyncio.Protocol],
        tls: Watched[ssl.SSLContext] | None,
        occupancy: ConnectionLimiter,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._occupancy = occupancy
        most = _HANDSHAKES_PER_TURN if tls else _ACCEPTS_PER_TURN
        # At a full port, newcomers must not push each other out before they have been read.
        self._per_turn = max(1, min(most, occupancy.most_without_a_place // _TURNS_UNTIL_READ))
        self._loop = asyncio.get_running_loop()
        self._unfinished: dict[socket.socket, None] = {}  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._listener)
            while self._unfinished:
                self._drop_oldest()

    def _listen(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(self._per_turn):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self._loop.remove_reader(self._listener)
                self._loop.call_later(_OUT_OF_DESCRIPTORS_S, self._listen)
                return
            if self._tls and len(self._unfinished) >= self._occupancy.most_without_a_place:
                self._drop_oldest()
            self._unfinished[client] = None
            task = self._loop.create_task(self._connect(client, Arrivals(client, bool(self._tls))))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _connect(self, client: socket.socket, arrivals: Arrivals) -> None:
        try:
            await self._loop.connect_accepted_socket(
                partial(self._protocol, arrivals),
                client,
                ssl=self._tls.current() if self._tls else None,
                ssl_handshake_timeout=HANDSHAKE_S if self._tls else None,
                ssl_shutdown_timeout=_LAST_BYTES_S if self._tls else None,
            )
        except OSError:
            self._occupancy.closed["handshake_unfinished"] += 1
        finally:
            self._unfinished.pop(client, None)

    def _drop_oldest(self) -> None:
        del self._unfinished[oldest := next(iter(self._unfinished))]
        with contextlib.suppress(OSError):
            oldest.shutdown(socket.SHUT_RDWR)  # its handshake fails, and the loop closes it


MOST_UNREAD_BYTES = 1024 * 1024  # of earlier answers, before no further request is taken
_TLS_GOODBYE_S = 3.0  # an idle client in a pool never answers ours


class Listener(Protocol):
    def on_client_blocked(self) -> None: ...
    def on_client_unblocked(self) -> None: ...
    def on_client_lost(self, reason: Reason) -> None: ...


class ClientConnection(Intake):
    """Found at `scope["state"]["connection"]`."""

    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        arrivals: Arrivals,
        occupancy: ConnectionLimiter,
        client_timeout_s: float,
    ) -> None:
        super().__init__(config, server_state, {"connection": self}, occupancy, client_timeout_s)
        self.arrivals = arrivals
        self.request_came_at = 0.0  # of the one that is being answered
        self.ends_by_closing = False  # HTTP/1.0 has no chunks
        self.listener: Listener | None = None
        self.blocked = False
        self._lost_because = Reason.CLIENT_LEFT

    def hang_up(self) -> None:
        """Close once what was written has left, without ending the response."""
        self._answering.disconnected = True  # or uvicorn logs the unfinished response as a bug
        if self.ends_by_closing:
            reset_on_close(self.arrivals.socket)  # or the client would take half for the whole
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
        if self.scheme == "https":
            self._await_goodbye()
        if self.transport.get_write_buffer_size() and not self.blocked:
            self._watch_unread(None)

    def begin_response(self, status: int, headers: Headers) -> bytes:
        """The head, for the caller to write. ASGI's `send` would write it alone, and slowly."""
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
            self.ends_by_closing = cycle.scope["http_version"] == "1.0"
            if not self.ends_by_closing:
                cycle.chunked_encoding = True
                lines.append(b"transfer-encoding: chunked")
        fields = b"\r\n".join([*lines, b"", b""])
        if len(fields.translate(None, NOT_IN_HEADERS)) != len(fields) - 2 * len(lines) - 2:
            raise ValueError("a control character in a header")
        cycle.response_started, cycle.waiting_for_100_continue = True, False
        return STATUS_LINE[status] + fields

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

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https":
            self._await_goodbye()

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

    def _await_goodbye(self) -> None:
        if self.transport.is_closing():
            self._start_timer("goodbye", _TLS_GOODBYE_S, self._abort_if_delivered)

    def _abort_if_delivered(self) -> None:
        if has_undelivered_bytes(self.transport):
            self._await_goodbye()
        else:
            self.transport.abort()

    def _watch_unread(self, unread_before: int | None) -> None:
        """While blocked, or after a response: closing would wait for its last bytes for ever."""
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


# Google's load balancer keeps an idle connection for 600 s, and must be the one to close it.
_KEEP_ALIVE_S = 620
_BACKLOG = 4096
# The kernel would otherwise take megabytes for a client that reads nothing before we notice.
_MOST_UNSENT_BYTES = 128 * 1024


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


class Port:
    def __init__(
        self,
        listener: socket.socket,
        protocol: type[ClientConnection],
        occupancy: ConnectionLimiter,
        client_timeout_s: Callable[[], float],
        tls: Watched[ssl.SSLContext] | None = None,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self.occupancy = occupancy
        self._patience_s = client_timeout_s
        self._tls = tls
        self._state = ServerState()
        self._server: Acceptor | None = None
        self.url = f"{'https' if tls else 'http'}://{Address(*listener.getsockname()[:2])}"

    async def open(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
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

        def connection(arrivals: Arrivals) -> ClientConnection:
            return self._protocol(config, self._state, arrivals, self.occupancy, self._patience_s())

        self._server = Acceptor(self._listener, connection, self._tls, self.occupancy)

    def retire_connections(self, within_s: float) -> None:
        """Each connection's next response is its last, so clients move to another gateway."""
        self._state.lame_duck = True
        for connection in list(self._state.connections):
            connection.retire(within_s)

    def stop_accepting(self) -> None:
        if self._server is not None:
            self._server.close()
        self._listener.close()
        for connection in list(self._state.connections):
            connection.shutdown()

    async def until_closed(self) -> None:
        """Until clients have taken everything that was written to them."""
        while self._state.connections:
            await asyncio.sleep(0.02)

    def abort_connections(self) -> None:
        for connection in list(self._state.connections):
            connection.transport.abort()
