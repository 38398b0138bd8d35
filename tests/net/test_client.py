"""The client that the rest of tailgate calls servers with, on both transports."""

import asyncio
import contextlib
import errno
import socket

import pytest

from tailgate.net.client import Client, HttpError
from tailgate.net.tls_client import HttpxTransport
from tailgate.net.transport import Origin
from tailgate.record import Reason
from tests.support.tls import UNUSED_TLS

WHOLE = b"HTTP/1.1 418 X\r\nX-Name: v\r\ncontent-length: 2\r\n\r\nhi"
BEGUN = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n"


@pytest.fixture(params=["plain", "library"])
def client_of(request):
    def make(url, settle_s=0.0, **options):
        client = Client(url, settle_s=settle_s, **options)
        if request.param == "library":
            client.transport = HttpxTransport(Origin.parse(url), UNUSED_TLS, None, None, settle_s)
        return client

    return make


class Canned:
    def __init__(self, response, then_close=False):
        self.response, self.then_close = response, then_close
        self.heads, self.connections = [], 0
        self.connected, self.hung_up = asyncio.Event(), asyncio.Event()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._answer, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _answer(self, reader, writer):
        self.connections += 1
        self.connected.set()
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while not (self.then_close and self.heads):
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(self.response)
        self.hung_up.set()


async def test_a_whole_response_comes_back_and_its_connection_is_kept(client_of):
    async with Canned(WHOLE) as server, client_of(server.url, headers={"a": "1"}) as client:
        await client.fetch("GET", "/")
        response = await client.fetch("GET", f"{server.url}/p?q=1", headers={"b": "2"})
    assert (response.status, response.headers["x-name"], response.body) == (418, "v", b"hi")
    host = server.url.removeprefix("http://")
    assert (
        server.heads[1] == f"GET /p?q=1 HTTP/1.1\r\nhost: {host}\r\na: 1\r\nb: 2\r\n\r\n".encode()
    )
    assert server.connections == 1


async def test_leaving_a_stream_hangs_up(client_of):
    async with Canned(BEGUN) as server, client_of(server.url) as client:
        async with client.stream("GET", "/") as stream:
            assert (stream.status, await anext(stream)) == (200, b"hi")
        await asyncio.wait_for(server.hung_up.wait(), 5)


async def test_a_stream_that_breaks_off_gives_what_came_and_then_raises(client_of):
    async with (
        Canned(BEGUN, then_close=True) as server,
        client_of(server.url) as client,
        client.stream("GET", "/") as stream,
    ):
        assert await anext(stream) == b"hi"
        with pytest.raises(HttpError) as raised:
            await anext(stream)
    assert raised.value.reason is Reason.RESET


async def test_a_response_past_the_limit_is_refused(client_of):
    async with Canned(WHOLE) as server, client_of(server.url) as client:
        with pytest.raises(HttpError):
            await client.fetch("GET", "/", most_bytes=1)


async def test_a_refused_connection_keeps_the_systems_error(client_of):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with client_of(f"http://127.0.0.1:{deaf.getsockname()[1]}", spread=True) as client:
            with pytest.raises(HttpError) as raised:
                await client.fetch("GET", "/")
    assert raised.value.reason is Reason.CONNECT_FAILED
    assert raised.value.os_error.errno == errno.ECONNREFUSED


async def test_a_settling_connection_is_not_used(client_of):
    async with Canned(WHOLE) as server, client_of(server.url, settle_s=60) as client:
        await client.fetch("GET", "/")
        await client.fetch("GET", "/")
    assert server.connections == 2


async def test_a_connection_can_be_opened_ahead_of_its_request():
    async with Canned(WHOLE) as server, Client(server.url) as client:
        client.transport.expect(1)
        await asyncio.wait_for(server.connected.wait(), 5)
        await asyncio.sleep(0.01)
        await client.fetch("GET", "/")
    assert server.connections == 1


def test_a_line_break_in_a_header_is_refused():
    with pytest.raises(ValueError, match="doesn't allow"):
        Client("http://replica").request("GET", "/", headers={"a": "1\r\nb: 2"})
