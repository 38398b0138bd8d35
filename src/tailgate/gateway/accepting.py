"""Accepting connections, several at each turn of the event loop.

uvloop's own server takes one at a turn, so a busy gateway's clients would wait in the kernel.
It would also hide TLS connections until their handshakes end.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from functools import partial

from tailgate.config import Watched
from tailgate.gateway.arrivals import Arrivals
from tailgate.gateway.occupancy import Occupancy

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
        occupancy: Occupancy,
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
