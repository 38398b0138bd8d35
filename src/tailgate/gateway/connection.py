"""A client's connection. ASGI can't abort one or say that it is blocked, so uvicorn's is extended.

Writes never wait here. The listener hears that the client is behind, and stops reading upstream.
"""

import asyncio
from typing import Any, Protocol

from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

_DISCARD_FOR_S = 10.0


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
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        super().__init__(config, server_state, {**app_state, "connection": self}, _loop)
        self.listener: Listener | None = None
        self.patience_s = 60.0  # with a client that reads nothing
        self.blocked = False
        self._lost_because = "client_left"
        self._receiving = False
        self._unread_timer: asyncio.TimerHandle | None = None
        self._discard_timer: asyncio.TimerHandle | None = None

    def hang_up(self) -> None:
        """Close once what was written has left, without ending the response."""
        self.cycle.disconnected = True  # or uvicorn logs the unfinished response as a bug
        self.transport.close()

    def discard_rest_of_request(self) -> None:
        """Closing at once would reset the connection before the client has read our refusal."""
        if self._receiving and self._discard_timer is None:
            self._discard_timer = self.loop.call_later(_DISCARD_FOR_S, self.transport.close)

    def on_message_begin(self) -> None:
        self._receiving = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._receiving = False
        if self._discard_timer is not None:
            self._discard_timer.cancel()
            self._discard_timer = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        self.blocked = True
        self._watch_unread(None)
        if self.listener is not None:
            self.listener.on_client_blocked()

    def resume_writing(self) -> None:
        self.blocked = False
        if self._unread_timer is not None:
            self._unread_timer.cancel()
        if self.listener is not None:
            self.listener.on_client_unblocked()

    def _watch_unread(self, unread_before: int | None) -> None:
        unread = self.transport.get_write_buffer_size()
        if unread_before is not None and unread >= unread_before:
            self._lost_because = "client_not_reading"
            self.transport.abort()
        else:
            self._unread_timer = self.loop.call_later(self.patience_s, self._watch_unread, unread)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # uvicorn leaves it running after a reset
        for timer in (self._unread_timer, self._discard_timer):
            if timer is not None:
                timer.cancel()
        self.app_state.clear()  # it refers back to us
        if self.listener is not None:
            self.listener.on_client_lost(self._lost_because)

    def _unsupported_upgrade_warning(self) -> None:
        """The relay answers upgrades itself."""
