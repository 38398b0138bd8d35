"""A client's connection. ASGI can't abort one or say that it is blocked, so uvicorn's is extended.

Writes never wait here. The listener hears that the client is behind, and stops reading upstream.
"""

import asyncio
from typing import Any, Protocol

from starlette.types import Receive, Scope, Send
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle
from uvicorn.server import ServerState

from tailgate.gateway.arrivals import Arrivals
from tailgate.gateway.intake import Intake
from tailgate.gateway.kernel import has_undelivered_bytes, reset_on_close
from tailgate.gateway.occupancy import Occupancy
from tailgate.gateway.transport.base import NOT_IN_HEADERS, Headers
from tailgate.reason import Reason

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
        occupancy: Occupancy,
        patience_s: float,
    ) -> None:
        super().__init__(config, server_state, {"connection": self}, occupancy, patience_s)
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
            self._start_timer("unread", self.patience_s, lambda: self._watch_unread(unread))


class AdminConnection(ClientConnection):
    """An ordinary ASGI app's writes do wait for a client that is behind."""

    def pause_writing(self) -> None:
        super().pause_writing()
        self.flow.pause_writing()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.flow.resume_writing()
