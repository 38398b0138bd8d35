"""A client's connection. ASGI can't abort one or say that it is blocked, so uvicorn's is extended.

Writes never wait here. The listener hears that the client is behind, and stops reading upstream.
"""

import asyncio
import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import httptools
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

MAX_HEAD_BYTES = 256 * 1024
_DISCARD_FOR_S = 10.0
_MOST_READ_AHEAD = 8  # pipelined requests
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n"
    b"tailgate: the request's head is larger than %d bytes\n" % MAX_HEAD_BYTES
)


class Listener(Protocol):
    def on_client_blocked(self) -> None: ...
    def on_client_unblocked(self) -> None: ...
    def on_client_lost(self, reason: str) -> None: ...


class ClientConnection(HttpToolsProtocol):
    """Found at `scope["state"]["connection"]`."""

    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        patience_s: float,
    ) -> None:
        super().__init__(config, server_state, {**app_state, "connection": self})
        self.listener: Listener | None = None
        self.patience_s = patience_s  # with a client that reads nothing, or doesn't finish a head
        self.blocked = False
        self._lost_because = "client_left"
        self._in_head = self._in_request = False
        self._bytes_without_body = 0
        self._plain_head: bytes | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def hang_up(self) -> None:
        """Close once what was written has left, without ending the response."""
        self._answering.disconnected = True  # or uvicorn logs the unfinished response as a bug
        self.transport.close()

    @contextlib.contextmanager
    def catching_writes(self) -> Iterator[io.BytesIO]:
        """What uvicorn writes meanwhile goes to this buffer, and not to the client."""
        self._answering.transport = cast(asyncio.Transport, caught := io.BytesIO())
        try:
            yield caught
        finally:
            self._answering.transport = self.transport

    @property
    def sends_chunks(self) -> bool:
        """Whether the response that has been started is framed in chunks."""
        return bool(self._answering.chunked_encoding)

    def discard_rest_of_request(self) -> None:
        """Closing at once would reset the connection before the client has read our refusal."""
        if self._in_request:
            self._start_timer("request", _DISCARD_FOR_S, self.transport.close)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer("request", self.timeout_keep_alive, self.transport.close)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._bytes_without_body += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            if (head := self._plain_head) is not None:
                self._plain_head, self.parser = None, httptools.HttpRequestParser(self)
                self.data_received(head + data[upgrade.args[0] :])
        else:
            if self._bytes_without_body > MAX_HEAD_BYTES:
                if self.listener is None:
                    self.transport.write(_HEAD_TOO_LARGE)
                self.transport.close()
            elif self._in_head and self.listener is None and "head" not in self._timers:
                self._start_timer("head", self.patience_s, self.transport.close)

    def on_message_begin(self) -> None:
        self._in_head = self._in_request = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # else a trailer, which must not pass for a header
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._in_head, self._bytes_without_body = False, 0
        self._stop_timers("head", "request")
        if self.parser.should_upgrade() and self._get_upgrade() not in (None, b"websocket"):
            # Java offers h2c by default. The parser would drop the body, so it starts over.
            lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
            lines += [b": ".join(pair) for pair in self.headers if pair[0] != b"upgrade"]
            self._plain_head = b"\r\n".join(lines) + b"\r\n\r\n"
            return
        super().on_headers_complete()
        if 0 < len(self.pipeline) <= _MOST_READ_AHEAD:
            self.flow.resume_reading()  # or we would not notice the client leaving

    def on_body(self, body: bytes) -> None:
        self._bytes_without_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_request = False
        self._stop_timers("request")
        if self._plain_head is None:
            super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle  # `self.cycle` is the newest request, which may be a later one
        super()._start_asgi_task(cycle, app)

    def pause_writing(self) -> None:
        self.blocked = True
        self._watch_unread(None)
        if self.listener is not None:
            self.listener.on_client_blocked()

    def resume_writing(self) -> None:
        self.blocked = False
        self._stop_timers("unread")
        if self.listener is not None:
            self.listener.on_client_unblocked()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # uvicorn leaves it running after a reset
        self._stop_timers(*self._timers)
        self.app_state.clear()  # it refers back to us
        if self.listener is not None:
            self.listener.on_client_lost(self._lost_because)

    def _watch_unread(self, unread_before: int | None) -> None:
        unread = self.transport.get_write_buffer_size()
        if unread_before is not None and unread >= unread_before:
            self._lost_because = "client_not_reading"
            self.transport.abort()
        else:
            self._start_timer("unread", self.patience_s, lambda: self._watch_unread(unread))

    def _start_timer(self, name: str, delay_s: float, action: Callable[[], None]) -> None:
        self._stop_timers(name)
        self._timers[name] = self.loop.call_later(delay_s, action)

    def _stop_timers(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()
