"""Connections on bare sockets, for clients that send what no library would."""

import asyncio
import contextlib
from urllib.parse import urlsplit


def get(path="/health", *lines):
    return "\r\n".join([f"GET {path} HTTP/1.1", "host: g", *lines, "", ""]).encode()


class Bare:
    @classmethod
    async def open(cls, harness, url, first=b"", tls=None):
        """It is closed with the harness."""
        self = cls()
        port = urlsplit(url).port
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
        harness.callback(lambda: self.writer.transport.abort())  # a dropped writer would close
        self.writer.write(first)
        return self

    async def status(self):
        """Of the next answer, which ends with a JSON object."""
        head = await asyncio.wait_for(self.reader.readuntil(b"\r\n\r\n"), 20)
        length = head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]
        self.head, self.body = head, await self.reader.readexactly(int(length or 0))
        return int(head.split()[1])

    async def rest(self):
        """All that comes until the other side closes."""
        received = b""
        async with asyncio.timeout(20):
            with contextlib.suppress(ConnectionError):
                while data := await self.reader.read(1 << 20):
                    received += data
        return received
