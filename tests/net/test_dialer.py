"""The way to a server: through proxies, and among the addresses of its name."""

import asyncio
import contextlib
import socket
from base64 import b64encode

import pytest

from tailgate.net import dialer
from tailgate.net.client import Client, HttpError
from tailgate.record import Reason
from tests.support.canned import Canned
from tests.support.tls import Authority

WHOLE = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
AGREED = b"HTTP/1.0 200 Connection established\r\n\r\n"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


class Tunnel(Canned):
    """A proxy that leads to one server, whatever it is asked for."""

    def __init__(self, server, response=AGREED, tls=None):
        super().__init__(response, tls=tls)
        self._port = server.port

    async def _answer(self, reader, writer):
        async def carry(source, sink):
            with contextlib.closing(sink), contextlib.suppress(OSError, RuntimeError):
                while data := await source.read(65536):
                    sink.write(data)

        self.heads.append(await reader.readuntil(b"\r\n\r\n"))
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(self.response)
        await asyncio.gather(carry(reader, to_server), carry(from_server, writer))


async def failure(url, **options):
    async with Client(url, **options) as client:
        with pytest.raises(HttpError) as raised:
            await client.fetch("GET", "/")
    return raised.value.reason


@pytest.mark.parametrize("secure_proxy", [False, True])
async def test_a_tunnel_is_kept_and_only_its_proxy_sees_the_password(
    tmp_path, monkeypatch, authority, secure_proxy
):
    proxys = Authority(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", proxys.ca)
    async with (
        Canned(WHOLE, tls=authority.server()) as server,
        Tunnel(server, tls=proxys.server() if secure_proxy else None) as proxy,
    ):
        through = proxy.url.replace("//", "//ann:p%40ss%3A@")
        async with Client(server.url, tls=authority.client(), proxy=through) as client:
            assert [(await client.fetch("GET", "/")).body for _ in range(2)] == [b"hi"] * 2
    target, secret = server.address.encode(), b64encode(b"ann:p@ss:")
    head = b"CONNECT %b HTTP/1.1\r\nhost: %b\r\nproxy-authorization: Basic %b\r\n\r\n"
    assert proxy.heads == [head % (target, target, secret)]
    assert server.heads == [b"GET / HTTP/1.1\r\nhost: %b\r\n\r\n" % target] * 2


async def test_a_proxy_that_is_not_trusted_gets_no_password(authority):
    async with Canned(AGREED, tls=authority.server()) as proxy:
        through = proxy.url.replace("//", "//ann:pw@")
        reason = await failure(proxy.url, tls=authority.client(), proxy=through)
    assert (reason, proxy.heads) == (Reason.TLS_FAILED, [])


@pytest.mark.parametrize(
    ("host", "asked"), [("[::1]", b"[::1]:443"), ("zürich.example", b"xn--zrich-kva.example:443")]
)
async def test_the_certificate_must_name_the_server_and_not_its_proxy(authority, host, asked):
    async with Canned(WHOLE, tls=authority.server()) as server, Tunnel(server) as proxy:
        reason = await failure(f"https://{host}", tls=authority.client(), proxy=proxy.url)
    assert (reason, server.heads) == (Reason.TLS_FAILED, [])
    assert proxy.heads[0].split()[1] == asked


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 100 Continue\r\n\r\n" + AGREED,
        b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n",
        AGREED + b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\nforged",
    ],
)
async def test_nothing_that_a_proxy_says_passes_for_the_answer(authority, response):
    async with (
        Canned(WHOLE, tls=authority.server()) as server,
        Tunnel(server, response) as proxy,
        Client(server.url, tls=authority.client(), proxy=proxy.url) as client,
    ):
        assert (await client.fetch("GET", "/")).body == b"hi"


@pytest.mark.parametrize(
    ("response", "then_close"),
    [
        (b"HTTP/1.1 407 Who\r\ncontent-length: 9\r\n\r\n", False),
        (b"HTTP/1.1 302 Log in\r\nlocation: /\r\n\r\n", False),
        (b"\x05\x00", False),
        (b"HTTP/1.1 200 OK\r\nx: " + b"a" * 100_000, False),
        (b"HTTP/1.1 200 OK\r\n", True),
    ],
    ids=["refused", "redirected", "not HTTP", "endless", "cut"],
)
async def test_a_proxy_that_does_not_agree_is_named_and_left(authority, response, then_close):
    async with Canned(response, then_close) as proxy:
        url = f"https://{proxy.address}"
        assert await failure(url, tls=authority.client(), proxy=proxy.url) is Reason.PROXY_FAILED
        await asyncio.wait_for(proxy.hung_up.wait(), 10)


async def test_without_tls_the_request_goes_to_the_proxy():
    async with (
        Canned(WHOLE) as proxy,
        Client("http://a.example:81", proxy=f"http://ann@{proxy.address}") as client,
    ):
        await client.fetch("GET", "/p?q")
    assert proxy.heads[0].split(b"\r\n")[:3] == [
        b"GET http://a.example:81/p?q HTTP/1.1",
        b"host: a.example:81",
        b"proxy-authorization: Basic " + b64encode(b"ann:"),
    ]


@pytest.mark.parametrize("first", ["silent", "refusing"])
async def test_the_next_address_is_tried_when_one_does_not_answer(monkeypatch, first):
    connect_to, ended = dialer._connect_to, asyncio.Event()

    async def resolve(server):
        return ["bad", "127.0.0.1"]

    async def connect(address, port):
        if address != "bad":
            return await connect_to(address, port)
        with contextlib.ExitStack() as stack:
            stack.callback(ended.set)
            if first == "silent":
                await asyncio.Future()
            raise ConnectionRefusedError

    monkeypatch.setattr(dialer, "_resolve", resolve)
    monkeypatch.setattr(dialer, "_connect_to", connect)
    monkeypatch.setattr(dialer, "_NEXT_ADDRESS_AFTER_S", 0.01 if first == "silent" else 1000)
    async with Canned(WHOLE) as server, Client(f"http://a.example:{server.port}") as client:
        assert (await client.fetch("GET", "/")).body == b"hi"
        await asyncio.wait_for(ended.wait(), 10)


async def test_a_connection_over_tls_is_probed_while_it_is_silent(authority):
    async with Canned(WHOLE, tls=authority.server()) as server:
        client = Client(server.url, tls=authority.client())
        link = await client.transport._dialer.dial()
        assert link.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        link.abort()
