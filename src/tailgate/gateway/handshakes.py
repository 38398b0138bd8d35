"""Accepting TLS connections. The loop's own server would hide them until their handshakes end."""

import asyncio
import contextlib
import fcntl
import socket
import ssl
import termios
from collections.abc import Callable

from tailgate.gateway.occupancy import Occupancy

HANDSHAKE_S = 10.0
_LAST_BYTES_S = 60.0  # once we close; what a slow client hasn't taken by then is lost
_ACCEPTS_PER_TURN = 8  # each handshake takes the loop about a millisecond
_OUT_OF_DESCRIPTORS_S = 0.1


def has_undelivered_bytes(transport: asyncio.Transport) -> bool:
    """The kernel is asked, since TLS hides the buffer beneath it. Only Linux answers."""
    if (connected := transport.get_extra_info("socket")) is not None:
        with contextlib.suppress(OSError, ValueError):
            return any(fcntl.ioctl(connected.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False


class TlsServer:
    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext,
        occupancy: Occupancy,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._occupancy = occupancy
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
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self._loop.remove_reader(self._listener)
                self._loop.call_later(_OUT_OF_DESCRIPTORS_S, self._listen)
                return
            if len(self._unfinished) >= self._occupancy.most_without_a_place:
                self._drop_oldest()
            self._unfinished[client] = None
            task = self._loop.create_task(self._shake_hands(client))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _shake_hands(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                self._protocol,
                client,
                ssl=self._tls,
                ssl_handshake_timeout=HANDSHAKE_S,
                ssl_shutdown_timeout=_LAST_BYTES_S,
            )
        except OSError:
            self._occupancy.closed["handshake_unfinished"] += 1
        finally:
            self._unfinished.pop(client, None)

    def _drop_oldest(self) -> None:
        del self._unfinished[oldest := next(iter(self._unfinished))]
        with contextlib.suppress(OSError):
            oldest.shutdown(socket.SHUT_RDWR)  # its handshake fails, and the loop closes it
