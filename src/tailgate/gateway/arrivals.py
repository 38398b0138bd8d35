"""When a connection's requests reached this host, which may be long before they are read."""

import socket
from math import inf
from time import monotonic

from tailgate.gateway.kernel import since_last_bytes_s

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
