"""A server that gives the same bytes to every request."""

import asyncio
import contextlib


class Canned:
    """`then_close` ends a connection after its first answer: with "cut", without close_notify."""

    def __init__(self, response, then_close=False, tls=None):
        self.response, self.then_close, self._tls = response, then_close, tls
        self.heads, self.connections = [], 0
        self.hung_up = asyncio.Event()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._answer, "127.0.0.1", 0, ssl=self._tls)
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if self._tls else 'http'}://{self.address}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _answer(self, reader, writer):
        self.connections += 1
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while not (self.then_close and self.heads):
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(self.response)
            if self.then_close == "cut":
                await asyncio.sleep(0.01)  # the loop writes at the end of its turn
                writer.transport.abort()
        self.hung_up.set()
