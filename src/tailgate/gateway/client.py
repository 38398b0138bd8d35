"""Writing to the client straight from the upstream's read callback."""

from collections.abc import Coroutine
from typing import Any, cast

from starlette.types import Message, Send

from tailgate.gateway.connection import ClientConnection
from tailgate.gateway.transport.base import Headers

_CHUNK = b"%x\r\n%b\r\n"


class Client:
    def __init__(self, send: Send, connection: ClientConnection) -> None:
        self._send = send
        self.connection = connection
        self.status: int | None = None
        self.over = False
        self._chunked = False
        self._last_bytes = b""
        self.blocked_since: float | None = None
        self._blocked_s = 0.0

    def start(self, status: int, headers: Headers, first: bytes = b"") -> None:
        """The head and a stream's first bytes leave together, and so wake the client once."""
        socket = self.connection.transport
        if socket.is_closing():
            self.abort()
        if self.over:
            return
        head = self.connection.begin_response(status, headers)
        self.status, self._chunked = status, self.connection.sends_chunks
        if self._chunked and first:
            socket.write(head + _CHUNK % (len(first), first))
        else:
            socket.write(head)
            self.write(first)

    def write_before_end(self, data: bytes) -> None:
        """A stream's last bytes leave with whatever ends it, and so wake the client once."""
        if self._chunked:
            self._last_bytes = data
        else:
            self.write(data)

    def write(self, data: bytes) -> None:
        data, self._last_bytes = self._last_bytes + data, b""
        if not data:
            return
        if not (self._chunked or self.connection.ends_by_closing):
            self._push({"type": "http.response.body", "body": data, "more_body": True})
        elif not self.over and not (socket := self.connection.transport).is_closing():
            socket.write(_CHUNK % (len(data), data) if self._chunked else data)  # cheaper than send

    @property
    def takes_chunks(self) -> bool:
        """Whether a whole chunk may be written straight to the connection."""
        return self._chunked and not self.over and self.blocked_since is None

    def end(self, data: bytes = b"") -> None:
        if self.connection.ends_by_closing:  # `send` takes only chunks, or bytes that were declared
            self.write(data)
            data = b""
        self._push({"type": "http.response.body", "body": self._last_bytes + data})
        self.over, self._last_bytes = True, b""

    def answer(self, status: int, body: bytes, headers: Headers) -> None:
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        self.start(status, framing + headers)
        self.end(body)

    def abort(self) -> None:
        """Leave the body unfinished, which every HTTP client reports as an error."""
        if not self.over:
            self.write(b"")
            self.over = True
            self.connection.hang_up()

    def block(self, now: float) -> None:
        self.blocked_since = now

    def unblock(self, now: float) -> None:
        self._blocked_s = self.blocked_s(now)
        self.blocked_since = None

    def blocked_s(self, now: float) -> float:
        since = self.blocked_since
        return self._blocked_s if since is None else self._blocked_s + now - since

    def _push(self, message: Message) -> None:
        if self.connection.transport.is_closing():
            self.abort()
        if self.over:
            return
        # On a ClientConnection `send` never suspends, so one step runs it to its end.
        try:
            cast(Coroutine[Any, Any, None], self._send(message)).send(None)
        except StopIteration:
            return
        raise RuntimeError("the server's send suspended")
