"""What only the kernel knows about a client's connection. Only Linux answers."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import sys
import termios
import time

# Of `struct tcp_info`: tcpi_last_data_recv, in milliseconds, and tcpi_bytes_received.
_TCP_INFO = struct.Struct("=52xI72xQ")
_CLOCK_MONOTONIC_COARSE = 6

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


def has_undelivered_bytes(transport: asyncio.Transport) -> bool:
    """TLS hides the buffer beneath it."""
    if (connected := transport.get_extra_info("socket")) is not None:
        with contextlib.suppress(OSError, ValueError):
            return any(fcntl.ioctl(connected.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False


def reset_on_close(client: socket.socket) -> None:
    with contextlib.suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
