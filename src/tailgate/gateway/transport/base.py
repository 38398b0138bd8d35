"""What the relay needs from a transport."""

import socket
from dataclasses import dataclass
from typing import Protocol

from tailgate.reason import Reason
from tailgate.wire.usage_injection import Spliced

Headers = list[tuple[bytes, bytes]]
NOT_IN_HEADERS = bytes([*range(9), *range(10, 32), 127])  # control characters, but for the tab

# Engines close an idle connection after 5 s. Staying well below avoids writing into that close.
IDLE_CONNECTION_S = 3.0

# A node that dies resets nothing, and NAT forgets a connection that is silent while a model thinks.
KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]

FAILURES = {
    Reason.CONNECT_FAILED: "the connection was refused, or the name did not resolve",
    Reason.CONNECT_TIMEOUT: "no connection within timeouts.connect",
    Reason.TLS_FAILED: "the TLS handshake failed; check the certificate and the pool's tls.ca",
    Reason.PROXY_FAILED: "the egress proxy refused the connection",
    Reason.RESET: "the connection was closed before the answer was complete",
    Reason.STALE_CONNECTION: "the connection was closed before any answer",
    Reason.BAD_RESPONSE: "the answer was not valid HTTP",
}


@dataclass(slots=True)
class UpstreamRequest:
    method: str
    target: bytes
    headers: Headers  # complete, with host and content-length
    body: bytes | Spliced
    fresh_connection: bool = False  # opened for this request, and closed after it


class Lane(Protocol):
    """A transport may offer it the reads that follow, while they begin where a chunk does.

    That ends with the first read that it leaves, or with a pause.
    """

    def take(self, read: bytes) -> bool:
        """True if the read was one whole chunk, and has been dealt with."""


class Receiver(Protocol):
    """Called in this order, only the first from within `send`. The last two end the call."""

    def on_sending(self, reused: bool) -> None: ...
    def on_head(self, status: int, headers: Headers) -> None:
        """Names are in lower case."""

    def on_body(self, data: bytes, last: bool = False) -> Lane | None:
        """`last` promises that `on_end` follows at once."""

    def on_end(self) -> None: ...
    def on_error(self, reason: Reason) -> None: ...


class Transfer(Protocol):
    """A call under way."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> None:
        """Drop the connection unless the response is complete. The receiver hears no more."""


class Transport(Protocol):
    def send(self, request: UpstreamRequest, receiver: Receiver) -> Transfer: ...
    async def aclose(self) -> None: ...
