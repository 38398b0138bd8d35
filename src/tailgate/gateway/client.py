"""The relay's side of its client: where a body comes from, and where the response goes.

Tokens are written from within the upstream's read callback, so a write never waits. The listener
hears that the client is behind, and stops reading upstream. `AsgiClient` does this on any ASGI
server. `DirectClient` does the same on the connections of `tailgate serve`, at less cost.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from time import monotonic
from typing import Self

from starlette.types import Message, Receive, Scope, Send

from tailgate.net.server import ClientConnection, Listener
from tailgate.net.transport import Headers
from tailgate.record import Reason

_MOST_UNSENT_BYTES = 128 * 1024  # before a client counts as behind
_SET_BY_SERVERS = (b"date", b"server")
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for it, which only the host's middleware gets to see
# ASGI can't abort a response. An exception should do it, but Starlette's BaseHTTPMiddleware ends
# the body properly before it raises one. This is the one message that it passes on in place of that
# end, and a server refuses it in the middle of a body.
_BREAK_OFF = {"type": "http.response.pathsend", "path": ""}


class ResponseAborted(Exception):
    """Makes the server drop the connection, so that half a response doesn't pass for a whole."""


class Client(ABC):
    def __init__(self, receive: Receive, came_at: float) -> None:
        self.receive = receive
        self.came_at = came_at
        self.status: int | None = None
        self.blocked_since: float | None = None
        self._blocked_s = 0.0
        self._over = False  # the response has ended, or nobody is left to take it

    @property
    def has_whole_request(self) -> bool:
        """Whether the body is known to be here already."""
        return False

    @property
    def chunk_socket(self) -> asyncio.Transport | None:
        """Where a whole HTTP chunk may be written as it is, if anywhere."""
        return None

    def last_bytes_at(self) -> float:
        return monotonic()

    @abstractmethod
    def listen(self, listener: Listener) -> None:
        """Tells the listener when the client falls behind or leaves, until `close`."""

    @abstractmethod
    def set_timeout(self, seconds: float) -> None:
        """How long the client may go without reading any of its response."""

    @abstractmethod
    def start(
        self, status: int, headers: Headers, first: bytes = b"", last: bool = False
    ) -> None: ...

    @abstractmethod
    def write(self, data: bytes, last: bool = False) -> None:
        """`last` promises that `end` or `close` follows at once."""

    @abstractmethod
    def end(self, data: bytes = b"") -> None: ...

    @abstractmethod
    def close(self) -> None:
        """A response that hasn't ended is left unfinished, which HTTP clients take as an error."""

    def answer(self, status: int, body: bytes, headers: Headers) -> None:
        """A whole JSON response of our own."""
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        self.start(status, framing + headers, body)
        self.end()

    def block(self, now: float) -> None:
        self.blocked_since = now

    def unblock(self, now: float) -> None:
        self._blocked_s = self.blocked_s(now)
        self.blocked_since = None

    def blocked_s(self, now: float) -> float:
        """How long the client has held its response up so far."""
        since = self.blocked_since
        return self._blocked_s if since is None else self._blocked_s + now - since


class AsgiClient(Client):
    """One task sends what was written, and another waits for the client to leave.

    Leaving `async with` waits until all has been sent.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(self._receive_body, monotonic())
        self._receive, self._send = receive, send
        self._prefix: bytes = scope.get("root_path", "").encode()
        self._listener: Listener | None = None
        self._timeout_s: float | None = None
        self._outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._unsent_bytes = 0
        self._sender: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._failure: Exception | None = None  # to raise once the request has its record

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                await self._flush()
        finally:
            for task in filter(None, (self._sender, self._watcher)):
                task.cancel()
            del self.receive  # it refers back to us
            self._sender = self._watcher = self._failure = None

    def listen(self, listener: Listener) -> None:
        self._listener = listener

    def set_timeout(self, seconds: float) -> None:
        self._timeout_s = seconds

    def start(self, status: int, headers: Headers, first: bytes = b"", last: bool = False) -> None:
        if self._over:
            return
        self.status = status
        headers = [
            (name, self._prefix + value if name == b"location" and _is_path(value) else value)
            for name, value in headers
            if name not in _SET_BY_SERVERS
        ]
        self._sender = asyncio.create_task(self._send_all(status, headers))
        self.write(first)

    def write(self, data: bytes, last: bool = False) -> None:
        if self._over or not data:
            return
        self._outbox.put_nowait({"type": "http.response.body", "body": data, "more_body": True})
        self._unsent_bytes += len(data)
        if self._unsent_bytes > _MOST_UNSENT_BYTES and self._listener and not self.blocked_since:
            self._listener.on_client_blocked()

    def end(self, data: bytes = b"") -> None:
        if not self._over:
            self._over = True
            self._outbox.put_nowait({"type": "http.response.body", "body": data})

    def close(self) -> None:
        self._listener = None
        if not self._over:
            self._over, self._failure = True, ResponseAborted("the upstream's response broke off")

    async def _receive_body(self) -> Message:
        message = await self._next_message()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        return message

    async def _watch(self) -> None:
        await self._next_message()

    async def _next_message(self) -> Message:
        try:
            message = await self._receive()
        except Exception as error:  # the host's own, such as its limit on a body's size
            message, self._failure = {"type": "http.disconnect"}, error
        if message["type"] == "http.disconnect":
            self._lose(Reason.CLIENT_LEFT)
        return message

    async def _send_all(self, status: int, headers: Headers) -> None:
        try:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            while message := await self._outbox.get():
                async with asyncio.timeout(self._timeout_s):
                    await self._send(message)
                self._unsent_bytes -= len(message["body"])
                if self._listener and self.blocked_since and not self._unsent_bytes:
                    self._listener.on_client_unblocked()
        except TimeoutError:
            self._failure = ResponseAborted("the client read nothing within timeouts.client")
            self._lose(Reason.CLIENT_NOT_READING)
        except Exception as error:
            # From ASGI 2.4 on, a server says with an OSError that the client has left.
            self._failure = None if isinstance(error, OSError) else error
            self._lose(Reason.CLIENT_LEFT)

    def _lose(self, reason: Reason) -> None:
        self._over = True
        if self._listener is not None:
            self._listener.on_client_lost(reason)

    async def _flush(self) -> None:
        if self._sender is None and self._failure is None:
            self._over = False  # middleware expects a response, even if nobody is left to read it
            self.answer(_CLIENT_CLOSED_REQUEST, b"", [])
        if self._sender is not None:
            self._outbox.put_nowait(None)
            await self._sender
        if self._failure is not None:
            if self._sender is not None:
                with contextlib.suppress(Exception):
                    await self._send(_BREAK_OFF)
            raise self._failure


def _is_path(url: bytes) -> bool:
    return url.startswith(b"/") and not url.startswith(b"//")


class DirectClient(Client):
    """Writes straight to the socket."""

    def __init__(self, receive: Receive, connection: ClientConnection) -> None:
        super().__init__(receive, connection.request_came_at)
        self._connection = connection
        self._socket = connection.transport
        self._listener: Listener | None = None
        self._chunked = False

    @property
    def has_whole_request(self) -> bool:
        return self._connection.has_whole_request

    @property
    def chunk_socket(self) -> asyncio.Transport | None:
        takes_chunks = self._chunked and not self._over and self.blocked_since is None
        return self._socket if takes_chunks else None

    def last_bytes_at(self) -> float:
        return self._connection.arrivals.last_bytes_at()

    def listen(self, listener: Listener) -> None:
        self._connection.listener = self._listener = listener
        if self._connection.blocked:  # by the response before
            listener.on_client_blocked()

    def set_timeout(self, seconds: float) -> None:
        self._connection.client_timeout_s = seconds

    def start(self, status: int, headers: Headers, first: bytes = b"", last: bool = False) -> None:
        if not self._is_open():
            return
        if not self._connection.has_whole_request:
            self._connection.discard_rest_of_request()
        self._connection.begin_response(status, headers)
        self.status, self._chunked = status, self._connection.sends_chunks
        self._connection.send_body(first, last)

    def write(self, data: bytes, last: bool = False) -> None:
        if data and self._is_open():
            self._connection.send_body(data, last)

    def end(self, data: bytes = b"") -> None:
        if self._is_open():
            self._connection.end_response(data)
        self._over = True

    def close(self) -> None:
        if self._connection.listener is self._listener:
            self._connection.listener = None
        self._listener = None
        if not self._over:
            self._hang_up()

    def _is_open(self) -> bool:
        if self._socket.is_closing():
            self._hang_up()
        return not self._over

    def _hang_up(self) -> None:
        if not self._over:
            self._over = True
            self._connection.hang_up()
