"""Taking clients' connections, within a bound on their number and on the memory they hold.

The `Acceptor` takes them from the kernel, `Arrivals` says how long they waited there, and the
`ConnectionLimiter` decides which of them keep a place on a full port. Nothing here reads HTTP.
"""

import asyncio
import contextlib
import resource
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Protocol

from tailgate.config import Watched
from tailgate.net.tls import TlsSocket

MOST_WITHOUT_A_PLACE = 1024  # connections that wait to be refused, or are health probes
MOST_HELD_BYTES = 32 * 1024 * 1024
HANDSHAKE_S = 10.0
# Why a connection was refused or closed.
REASONS = (
    *("too_many_connections", "heads_full", "head_too_large", "head_timeout", "bad_request"),
    *("too_many_pipelined", "handshake_unfinished", "gave_way"),
)

# For connections without a place, TLS handshakes, the admin port, probes and the store.
_DESCRIPTORS_KEPT_BACK = 3072
_UNLIMITED_DESCRIPTORS = 1 << 30
_OUT_OF_DESCRIPTORS_S = 0.1
# Searching a full port for an unused connection takes milliseconds, so searches are spaced out.
_SEARCH_PAUSE_PER_CONNECTION_S = 1e-5
_LONGEST_SEARCH_PAUSE_S = 0.1

_ACCEPTS_PER_TURN = 64
_HANDSHAKES_PER_TURN = 8  # each takes the loop about a millisecond
_TURNS_UNTIL_READ = 4
_SOON_AFTER_HANDSHAKE_S = 1.0

# Two fields of Linux's `struct tcp_info`: tcpi_last_data_recv in ms, and tcpi_bytes_received.
_TCP_INFO = struct.Struct("=52xI72xQ")
_CLOCK_MONOTONIC_COARSE = 6


class Occupant(Protocol):
    def unused_since(self, now: float) -> float | None:
        """None if closing the connection would cost its client an answer."""

    def give_way(self) -> None: ...


class ConnectionLimiter:
    """Who has a place on a port. A request on a connection that has one costs nothing here."""

    def __init__(self, wanted: Callable[[], int]) -> None:
        self._wanted = wanted
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors == resource.RLIM_INFINITY:
            descriptors = _UNLIMITED_DESCRIPTORS
        # A stream takes a second descriptor, towards its replica.
        self.affordable = (descriptors - min(descriptors // 3, _DESCRIPTORS_KEPT_BACK)) // 2
        self.most_without_a_place = min(descriptors // 16, MOST_WITHOUT_A_PLACE)
        self.placed: set[Occupant] = set()
        self.closed = dict.fromkeys(REASONS, 0)
        self._unplaced: dict[Occupant, None] = {}  # oldest first
        self._unused: list[Occupant] = []  # at the last search, the longest unused last
        self._search_at = 0.0
        self._held: dict[Occupant, int] = {}
        self._held_bytes = 0

    @property
    def limit(self) -> int:
        return min(self._wanted(), self.affordable)

    def enter(self, newcomer: Occupant) -> bool:
        """Whether it has a place. Nobody gives way to it until it has sent a request."""
        if len(self.placed) < self.limit:
            self.placed.add(newcomer)
            return True
        if len(self._unplaced) >= self.most_without_a_place:
            self._evict(next(iter(self._unplaced)))
        self._unplaced[newcomer] = None
        return False

    def find_place(self, occupant: Occupant) -> bool:
        """Takes a free place, or else that of the connection that has been unused the longest."""
        if len(self.placed) >= self.limit:
            if (unused := self._longest_unused()) is None:
                return False
            self._evict(unused)
        self._unplaced.pop(occupant, None)
        self.placed.add(occupant)
        return True

    def hold(self, occupant: Occupant, size: int) -> bool:
        """Make room for a large head, or for requests read ahead, until the connection closes."""
        more = size - self._held.get(occupant, 0)
        if more <= 0:
            return True
        if self._held_bytes + more > MOST_HELD_BYTES:
            now = monotonic()
            for other in list(self._held):
                if other is not occupant and other.unused_since(now) is not None:
                    self._evict(other)
                    if self._held_bytes + more <= MOST_HELD_BYTES:
                        break
            else:
                return False
        self._held[occupant] = size
        self._held_bytes += more
        return True

    def leave(self, occupant: Occupant) -> None:
        self.placed.discard(occupant)
        self._unplaced.pop(occupant, None)
        self._held_bytes -= self._held.pop(occupant, 0)
        if not self._unplaced and len(self.placed) < len(self._unused):
            self._unused.clear()  # or it would keep closed connections alive

    def _evict(self, occupant: Occupant) -> None:
        self.closed["gave_way"] += 1
        self.leave(occupant)
        occupant.give_way()

    def _longest_unused(self) -> Occupant | None:
        now = monotonic()
        while True:
            while self._unused:
                occupant = self._unused.pop()
                if occupant in self.placed and occupant.unused_since(now) is not None:
                    return occupant
            if now < self._search_at:
                return None
            since = {o: at for o in self.placed if (at := o.unused_since(now)) is not None}
            self._unused = sorted(since, key=since.__getitem__, reverse=True)
            pause_s = len(self.placed) * _SEARCH_PAUSE_PER_CONNECTION_S
            self._search_at = now + min(pause_s, _LONGEST_SEARCH_PAUSE_S)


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


class Arrivals:
    """When a connection's requests reached this host, which may be long before they are read."""

    __slots__ = ("_accept_wait_s", "_accepted_at", "_free_since", "_is_tls", "socket")

    def __init__(self, client: socket.socket, is_tls: bool) -> None:
        self.socket = client
        self._is_tls = is_tls
        # Ask before the first read, because reading lets more of a large request arrive.
        self._accept_wait_s = since_last_bytes_s(client)
        self._accepted_at = monotonic()
        self._free_since = -inf

    def last_bytes_at(self) -> float:
        return monotonic() - since_last_bytes_s(self.socket)

    def connected(self) -> None:
        if self._is_tls:
            self._accepted_at = monotonic()  # from here on, the client can send

    def answered(self) -> None:
        """A pipelined request counts from here: until now it waited for its client's own."""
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


class Acceptor:
    """Accepts several connections at each turn of the event loop.

    uvloop's own server takes one at a turn, so a busy gateway's clients would wait in the kernel.
    It would also hide TLS connections until their handshakes end.
    """

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[Arrivals], asyncio.Protocol],
        tls: Watched[ssl.SSLContext] | None,
        limiter: ConnectionLimiter,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._limiter = limiter
        most = _HANDSHAKES_PER_TURN if tls else _ACCEPTS_PER_TURN
        # At a full port, newcomers must not push each other out before they have been read.
        self._per_turn = max(1, min(most, limiter.most_without_a_place // _TURNS_UNTIL_READ))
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
            if self._tls and len(self._unfinished) >= self._limiter.most_without_a_place:
                self._drop_oldest()
            self._unfinished[client] = None
            task = self._loop.create_task(self._connect(client, Arrivals(client, bool(self._tls))))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _connect(self, client: socket.socket, arrivals: Arrivals) -> None:
        protocol = partial(self._protocol, arrivals)
        try:
            if self._tls is None:
                await self._loop.connect_accepted_socket(protocol, client)
            else:
                await self._shake_hands(client, TlsSocket(self._tls.current(), protocol))
        except OSError:
            self._limiter.closed["handshake_unfinished"] += 1
        finally:
            self._unfinished.pop(client, None)

    async def _shake_hands(self, client: socket.socket, secure: TlsSocket) -> None:
        link, _ = await self._loop.connect_accepted_socket(lambda: secure, client)
        deadline = self._loop.call_later(HANDSHAKE_S, link.abort)
        if not await secure.handshake:
            self._limiter.closed["handshake_unfinished"] += 1
        deadline.cancel()

    def _drop_oldest(self) -> None:
        del self._unfinished[oldest := next(iter(self._unfinished))]
        with contextlib.suppress(OSError):
            oldest.shutdown(socket.SHUT_RDWR)  # its handshake fails, and the loop closes it
