"""An upstream that does exactly what a test says, down to the bytes."""

import asyncio
import contextlib
import json
import socket
import struct
from dataclasses import dataclass, field

from tests.support.events import chat_stream, completion

SSE = [("content-type", "text/event-stream")]


@dataclass
class Call:
    """One request, and the means to answer it."""

    method: str
    target: str
    header_list: list
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    reused: bool
    ended: bool = False
    headers: dict = field(init=False)

    def __post_init__(self):
        self.headers = dict(self.header_list)

    def json(self):
        return json.loads(self.body)

    async def raw(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def start(self, status=200, headers=SSE, chunked=True):
        lines = [f"HTTP/1.1 {status} X", *(f"{name}: {value}" for name, value in headers)]
        lines += ["transfer-encoding: chunked"] if chunked else []
        await self.raw("\r\n".join([*lines, "", ""]).encode())

    async def send(self, data):
        if data:
            await self.raw(b"%x\r\n%b\r\n" % (len(data), data))

    async def settle(self):
        """Let a gateway on this loop read what was sent, so that the next piece is a new read."""
        for _ in range(3):
            await asyncio.sleep(0)

    async def pause(self, seconds):
        """A silence that the gateway sees whole, however late a busy machine lets it read."""
        await self.settle()
        await asyncio.sleep(seconds)

    async def end(self):
        self.ended = True
        await self.raw(b"0\r\n\r\n")

    async def stream(self, *steps, headers=SSE, end=True):
        """Bytes are sent, numbers are seconds of silence, and events are waited for."""
        await self.start(headers=headers)
        for step in steps:
            if isinstance(step, bytes):
                await self.send(step)
            else:
                await (step.wait() if isinstance(step, asyncio.Event) else self.pause(step))
        if end:
            await self.end()

    async def reply(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        framing = [("content-type", "application/json"), ("content-length", len(body))]
        await self.start(status, [*framing, *headers], chunked=False)
        self.ended = True
        await self.raw(body)

    async def hang(self):
        """Until the gateway closes the connection."""
        await self.reader.read()

    def reset(self):
        if self.writer.is_closing():
            return
        linger = struct.pack("ii", 1, 0)
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.writer.transport.abort()


async def healthy(call):
    if b'"stream":true' in call.body.replace(b" ", b""):
        await call.stream(*chat_stream())
    else:
        await call.reply(completion())


def streams(*steps, then="end", headers=SSE):
    """A handler. `then` is end, close, reset or hang."""

    async def handler(call):
        await call.stream(*steps, headers=headers, end=then == "end")
        if then == "hang":
            await call.hang()
        elif then == "reset":
            await call.pause(0.05)  # a reset would discard what the gateway hasn't read
            call.reset()

    return handler


def replies(body, status=200, headers=()):
    return lambda call: call.reply(body, status, headers)


class Upstream:
    """The gateway's own probes are answered apart, so `calls` holds relayed requests only."""

    def __init__(self, handler=healthy, engine=None, models=("m",), tls=None, at=None):
        self.handler = handler
        self.engine = engine
        self.calls = []
        self.probes = []
        self.pages = {
            "/v1/models": {"data": [{"id": m, "owned_by": engine or "someone"} for m in models]},
            "/health": b"",
        }
        self.open = set()  # connections that have carried a relayed request
        self.host, self.port = at or ("127.0.0.1", 0)
        self._tls = tls
        self._tasks = set()

    async def start(self):
        self._server = await asyncio.start_server(
            self._serve, self.host, self.port, ssl=self._tls, backlog=2048
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.name = f"{self.host}:{self.port}"
        self.url = f"{'https' if self._tls else 'http'}://{self.name}"
        return self

    async def stop(self):
        self._server.close()
        for task in list(self._tasks):
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._tasks.add(task := asyncio.current_task())
        try:
            with contextlib.suppress(
                OSError, RuntimeError, asyncio.IncompleteReadError, asyncio.CancelledError
            ):
                while await self._serve_one(reader, writer):
                    pass
        finally:
            self.open.discard(writer)
            self._tasks.discard(task)
            writer.close()

    async def _serve_one(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
        headers = [(n.lower(), v.strip()) for n, _, v in (line.partition(":") for line in lines)]
        body = await reader.readexactly(int(dict(headers).get("content-length", 0)))
        call = Call(*first.split()[:2], headers, body, reader, writer, writer in self.open)
        if call.headers.get("user-agent", "").startswith("tailgate/"):
            self.probes.append(call)
            page = self.pages.get(call.target)
            if callable(page):
                await page(call)
            else:
                await call.reply({} if page is None else page, 404 if page is None else 200)
        else:
            self.open.add(writer)
            self.calls.append(call)
            await self.handler(call)
        return call.ended
