"""The client that the rest of tailgate calls servers with, with TLS and without."""

import asyncio
import errno
import socket
from functools import partial

import pytest

from tailgate.net.client import Client, HttpError
from tailgate.record import Reason
from tests.support.canned import Canned
from tests.support.tls import Authority
from tests.support.waiting import eventually

WHOLE = b"HTTP/1.1 418 X\r\nX-Name: v\r\ncontent-length: 2\r\n\r\nhi"
BEGUN = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n"


@pytest.fixture(params=["http", "https"])
def canned(request, authority):
    return partial(Canned, tls=authority.server() if request.param == "https" else None)


@pytest.fixture
def client_of(authority):
    return partial(Client, tls=authority.client())


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


async def test_a_whole_response_comes_back_and_its_connection_is_kept(canned, client_of):
    async with canned(WHOLE) as server, client_of(server.url, headers={"a": "1"}) as client:
        await client.fetch("GET", "/")
        response = await client.fetch("GET", f"{server.url}/p?q=1", headers={"b": "2"})
    assert (response.status, response.headers["x-name"], response.body) == (418, "v", b"hi")
    host = server.address
    assert (
        server.heads[1] == f"GET /p?q=1 HTTP/1.1\r\nhost: {host}\r\na: 1\r\nb: 2\r\n\r\n".encode()
    )
    assert server.connections == 1


async def test_leaving_a_stream_hangs_up(canned, client_of):
    async with canned(BEGUN) as server, client_of(server.url) as client:
        async with client.stream("GET", "/") as stream:
            assert (stream.status, await anext(stream)) == (200, b"hi")
        await asyncio.wait_for(server.hung_up.wait(), 5)


async def test_a_stream_that_breaks_off_gives_what_came_and_then_raises(canned, client_of):
    async with (
        canned(BEGUN, then_close=True) as server,
        client_of(server.url) as client,
        client.stream("GET", "/") as stream,
    ):
        assert await anext(stream) == b"hi"
        with pytest.raises(HttpError) as raised:
            await anext(stream)
    assert raised.value.reason is Reason.RESET


async def test_a_response_past_the_limit_is_refused(canned, client_of):
    async with canned(WHOLE) as server, client_of(server.url) as client:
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


async def test_a_settling_connection_is_not_used(canned, client_of):
    async with canned(WHOLE) as server, client_of(server.url, settle_s=60) as client:
        await client.fetch("GET", "/")
        await client.fetch("GET", "/")
    assert server.connections == 2


@pytest.mark.parametrize(("idle_s", "connections"), [(1, 1), (5, 2), (10, 1)])
async def test_a_connection_is_not_used_just_when_an_engine_would_close_it(idle_s, connections):
    async with Canned(WHOLE) as server, Client(server.url) as client:
        await client.fetch("GET", "/")
        (kept,) = client.transport._idle
        client.transport._idle[kept] -= idle_s
        await client.fetch("GET", "/")
    assert server.connections == connections


async def test_a_connection_can_be_opened_ahead_of_its_request(canned, client_of):
    async with canned(WHOLE) as server, client_of(server.url) as client:
        client.transport.expect(1)
        await eventually(lambda: client.transport._idle)
        await client.fetch("GET", "/")
    assert server.connections == 1


def test_a_line_break_in_a_header_is_refused():
    with pytest.raises(ValueError, match="doesn't allow"):
        Client("http://replica").request("GET", "/", headers={"a": "1\r\nb: 2"})
