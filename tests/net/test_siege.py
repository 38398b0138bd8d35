"""Every kind of excess, against a real process under a memory cap, beside an ordinary stream."""

import asyncio
import contextlib
import gzip
import itertools
import sys

import pytest

from tests.support.bare import Bare, get
from tests.support.events import CHAT, DONE, chat_body, chunk, token
from tests.support.harness import write_settings
from tests.support.tls import Authority
from tests.support.upstream import SSE
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prlimit")

MEGABYTE = 1 << 20
LIMITS = {"connections": 200, "body": "16MiB", "buffered": "32MiB"}
ROOM_MB = {False: 150, True: 200}  # OpenSSL has buffers for each connection
BOMBS = {
    "spaces": gzip.compress(b" " * 16 * MEGABYTE) * 64,
    "events": gzip.compress(b"data:x\n\n" * 1_000_000),
}


def post(body, *lines, length=None):
    lines = (f"POST {CHAT} HTTP/1.1", f"content-length: {length or len(body)}", *lines, "", "")
    return "\r\n".join(lines).encode() + body


class Siege:
    def __init__(self, harness, gateway, tls):
        self._harness, self._gateway, self._tls = harness, gateway, tls
        self._open = []

    async def connect(self, sent, port="data"):
        url, tls = (
            (self._gateway.url, self._tls) if port == "data" else (self._gateway.admin_url, None)
        )
        self._open.append(await Bare.open(self._harness, url, sent, tls))
        with contextlib.suppress(ConnectionError):
            await self._open[-1].writer.drain()
        return self._open[-1]

    async def status(self, sent, port="data"):
        return await (await self.connect(sent, port)).status()

    def refused(self, reason, port="data"):
        return self._gateway.metric("tailgate_connections_refused_total", reason=reason, port=port)

    async def leave(self):
        while self._open:
            self._open.pop().writer.transport.abort()

        async def only_the_stream_is_left():
            answer = await self._gateway.admin("/metrics")
            return 'tailgate_connections{port="data"} 1.0' in answer.text

        await eventually(only_the_stream_is_left)

    async def slow_uploads(self):
        unfinished = post(b" " * 15 * MEGABYTE, length=16 * MEGABYTE)
        uploads = [await self.connect(unfinished) for _ in range(14)]
        answers = [asyncio.create_task(upload.status()) for upload in uploads]
        for answer in itertools.islice(asyncio.as_completed(answers), 12):
            assert await answer == 503
        for answer in answers:
            answer.cancel()
        assert await self.status(post(b"{}")) == 200
        assert await self.status(post(b"", length=17 * MEGABYTE)) == 413

    async def heads(self):
        for port in ("data", "admin"):
            assert await self.status(get("/", *["a:"] * 60_000), port) == 431
            assert await self.status(get("/" + "a" * 2 * MEGABYTE), port) == 431
        unfinished = get("/", "a: " + "b" * 250_000)[:-4]
        for _ in range(150):
            await self.connect(unfinished)
        await eventually(self._heads_were_shed)

    async def _heads_were_shed(self):
        return await self.refused("heads_full") + await self.refused("gave_way") >= 15

    async def bodies(self):
        keys = b",".join(b'"%x":0' % number for number in range(1_000_000))
        for inside in (
            b'"messages":' + b"[" * 4 * MEGABYTE + b"]" * 4 * MEGABYTE,
            b'"messages":[' + b"{}," * 2 * MEGABYTE + b"{}]",
            b'"messages":[{"content":{%b}}]' % keys,
            keys,
        ):
            assert await self.status(post(b'{"model":"m",%b}' % inside)) == 200
        assert await self.status(post(BOMBS["spaces"], "content-encoding: gzip")) == 413
        head = f"POST {CHAT} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n".encode()
        assert await self.status(head + b"1\r\n \r\n" * 1_000_000 + b"0\r\n\r\n") == 200

    async def answers_that_expand(self):
        for name, bomb in BOMBS.items():
            client = await self.connect(post(b"{}", f"x-bomb: {name}", "connection: close"))
            assert len(await client.rest()) > len(bomb)

    async def pipelining(self):
        for port, path in (("data", "/health"), ("admin", "/healthz")):
            for _ in range(5):
                await self.connect(get(path) * 100_000, port)
            await eventually(lambda port=port: self.refused("too_many_pipelined", port))

    async def connections(self):
        waiting = [await self.connect(post(b"{}", "x-hang: 1")) for _ in range(240)]
        assert [await client.status() for client in waiting[-20:]] == [503] * 20
        for _ in range(300):
            await self.connect(b"GET /metr", "admin")
        assert await self.status(get("/health")) == 200
        assert await self.status(get("/healthz"), "admin") == 200

    async def handshakes(self):
        for _ in range(100):
            self._open.append(
                await Bare.open(
                    self._harness, self._gateway.url, b"\x16\x03"[: 2 * bool(self._tls)]
                )
            )
        assert await self.status(post(b"{}")) == 200


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
async def test_a_stream_stays_whole_through_it_all(harness, secure):
    over, sent = asyncio.Event(), []

    async def replica(call):
        if "x-steady" in call.headers:
            await call.start()
            while not over.is_set():
                sent.append(token(str(len(sent))))
                await call.send(sent[-1])
                await asyncio.sleep(0.01)
            await call.send(chunk("stop") + DONE)
            await call.end()
        elif "x-hang" in call.headers:
            await call.hang()
        elif bomb := call.headers.get("x-bomb"):
            await call.stream(BOMBS[bomb], headers=[*SSE, ("content-encoding", "gzip")])
        else:
            await call.reply({})
        call.body = b""

    authority = Authority(harness.folder)
    tls = {"cert": authority.cert, "key": authority.key} if secure else None
    config = write_settings(
        harness.folder, [await harness.upstream(replica)], limits=LIMITS, tls=tls
    )
    gateway = await harness.process("--config", config)
    await gateway.http.aclose()
    gateway.connect(gateway.url, gateway.admin_url, authority.client())
    gateway.cap_memory(ROOM_MB[secure])
    steady = asyncio.create_task(gateway.send(chat_body(), headers={"x-steady": "1"}))
    await eventually(lambda: sent)
    siege = Siege(harness, gateway, authority.client() if secure else None)
    for excess in (
        *(siege.slow_uploads, siege.heads, siege.bodies, siege.answers_that_expand),
        *(siege.pipelining, siege.connections, siege.handshakes),
    ):
        await excess()
        await siege.leave()
    over.set()
    received = await steady
    assert (received.body, received.broken) == (b"".join(sent) + chunk("stop") + DONE, False)
    assert await gateway.terminate() == 0
    assert not any(word in gateway.err for word in ("Traceback", "MemoryError", "failed"))
