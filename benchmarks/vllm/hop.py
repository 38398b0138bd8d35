"""A proxy before a replica. It loses or buffers the calls whose `x-hop` header says so."""

import asyncio
import re
from contextlib import asynccontextmanager, closing, suppress

from benchmarks.processes import HOST

_ORDER = re.compile(rb"\r\nx-hop: (\w+) ([\d.]+)\r\n", re.IGNORECASE)
_BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
_LAST_CHUNK = b"0\r\n\r\n"
_READ_BYTES = 1 << 16


@asynccontextmanager
async def faulty_hop(port):
    """Yields its own port."""

    async def connect(from_gateway, to_gateway):
        from_replica, to_replica = await asyncio.open_connection(HOST, port)
        buffers = False

        async def calls():
            nonlocal buffers
            with closing(to_replica), closing(to_gateway), suppress(OSError):
                while data := await from_gateway.read(_READ_BYTES):
                    order = _ORDER.search(data)
                    if order and order[1] != b"buffer":
                        await asyncio.sleep(float(order[2]))
                        if order[1] == b"502" and not to_gateway.is_closing():
                            to_gateway.write(_BAD_GATEWAY)
                        return
                    buffers |= bool(order)
                    if not to_replica.is_closing():
                        to_replica.write(data)

        async def answers():
            nonlocal buffers
            held = b""
            with closing(to_gateway), suppress(OSError):
                while (
                    data := await from_replica.read(_READ_BYTES)
                ) and not to_gateway.is_closing():
                    held += data
                    if not buffers or held.endswith(_LAST_CHUNK):
                        to_gateway.write(held)
                        held = b""
                        buffers &= not data.endswith(_LAST_CHUNK)

        await asyncio.gather(calls(), answers())

    with closing(await asyncio.start_server(connect, HOST, 0)) as server:
        yield server.sockets[0].getsockname()[1]
