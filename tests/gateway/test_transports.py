"""TLS on both sides, egress proxies, and HTTP that is odd but legal."""

import shutil
import socket
import subprocess

import pytest

from tailgate.net.transport import Origin, proxy_for
from tests.support.events import chat_body, chat_stream
from tests.support.tls import Authority
from tests.support.waiting import eventually, free_port

WHOLE = b"".join(chat_stream())


async def test_tls_on_both_sides_with_a_client_certificate(harness):
    authority = Authority(harness.folder)
    pair = {"cert": authority.cert, "key": authority.key}
    upstream = await harness.upstream(tls=authority.server(require_client=True), engine="vllm")
    gateway = await harness.gateway(
        upstream, tls=pair, pool={"tls": {"ca": authority.ca, **pair}}, verify=authority.client()
    )
    assert gateway.url.startswith("https://")
    for _ in range(2):
        assert (await gateway.send(chat_body(stream_options={"include_usage": True}))).body == WHOLE
        assert (await gateway.record()).output_tokens == 3
    assert [call.reused for call in upstream.calls] == [False, True]


async def test_an_untrusted_certificate_gets_nothing_and_is_named(harness):
    upstream = await harness.upstream(tls=Authority(harness.folder).server())
    gateway = await harness.gateway(upstream)
    received = await gateway.send()
    assert (received.status, received.json()["error"]["code"]) == (502, "tls_failed")
    assert upstream.calls == []


@pytest.fixture
async def tinyproxy(tmp_path):
    if not shutil.which("tinyproxy"):
        pytest.skip("needs tinyproxy")
    port, log = free_port(), tmp_path / "proxy.log"
    config = tmp_path / "proxy.conf"
    config.write_text(f'Listen 127.0.0.1\nPort {port}\nBasicAuth ann pw\nLogFile "{log}"\n')

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["tinyproxy", "-d", "-c", config]) as process:
        try:
            await eventually(listening)
            yield f"127.0.0.1:{port}", log
        finally:
            process.kill()


@pytest.mark.real
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_through_an_egress_proxy(harness, tinyproxy, scheme):
    address, log = tinyproxy
    authority = Authority(harness.folder)
    upstream = await harness.upstream(tls=authority.server() if scheme == "https" else None)
    pool = {"tls": {"ca": authority.ca}, "engine": "provider"}
    variable = f"{scheme.upper()}_PROXY"
    gateway = await harness.gateway(
        upstream, pool=pool, environ={variable: f"http://ann:pw@{address}"}
    )
    assert (await gateway.send()).body == WHOLE
    assert upstream.name in log.read_text()
    assert "proxy-authorization" not in upstream.calls[0].headers
    assert (await gateway.record()).connect_ms > 0

    refused = await harness.gateway(upstream, pool=pool, environ={variable: address})
    # With no body: tinyproxy would close with it unread, and that reset can overtake the 407.
    assert (await refused.send(b"")).status == (502 if scheme == "https" else 407)
    assert len(upstream.calls) == 1


@pytest.mark.parametrize(
    ("no_proxy", "url", "direct"),
    [
        ("", "https://a.example", False),
        ("*", "https://a.example", True),
        ("b.example, .A.example", "https://x.a.example", True),
        ("a.example", "https://banana.example", False),
        ("a.example:8443", "https://a.example:8443", True),
        ("a.example:8443", "https://a.example", False),
        ("192.0.2.0/24", "https://192.0.2.7", True),
        ("192.0.2.0/24", "https://198.51.100.7", False),
        ("::1", "https://[::1]:8000", True),
        ("", "http://a.example", True),
    ],
)
def test_no_proxy(no_proxy, url, direct):
    environ = {"https_proxy": "proxy.example:3128", "NO_PROXY": no_proxy}
    expected = None if direct else "http://proxy.example:3128"
    assert proxy_for(Origin.parse(url), environ, "env") == expected


ODD = {
    "ends with the connection": (b"HTTP/1.0 200 OK\r\n\r\nbody", 200, b"body"),
    "informational first": (
        b"HTTP/1.1 103 Hints\r\nlink: a\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nbody",
        *(200, b"body"),
    ),
    "extensions and trailers": (
        b"HTTP/1.1 200\r\nTransfer-Encoding: Chunked\r\n\r\n4;a=b\r\nbody\r\n0\r\nlink: 1\r\n\r\n",
        *(200, b"body"),
    ),
    "no content": (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b""),
    "not modified": (b"HTTP/1.1 304 Same\r\ncontent-length: 9\r\n\r\n", 304, b""),
    "empty": (b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n", 200, b""),
}


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("case", ODD)
async def test_odd_but_legal_responses(harness, case, secure):
    raw, status, body = ODD[case]
    authority = Authority(harness.folder)
    tls = authority.server() if secure else None
    upstream = await harness.upstream(lambda call: call.raw(raw), tls=tls)
    gateway = await harness.gateway(upstream, pool={"tls": {"ca": authority.ca}})
    received = await gateway.send(path="/v1/files", method="GET")
    assert (received.status, received.body, received.broken) == (status, body, False)
    assert "link" not in received.headers


async def test_head_keeps_its_length_and_has_no_body(harness):
    async def head(call):
        await call.raw(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n")
        await call.hang()

    _, gateway = await harness.pair(head)
    received = await gateway.send(path="/v1/files", method="HEAD")
    assert (received.headers["content-length"], received.broken) == ("9", False)
    assert (await gateway.record()).outcome == "ok"


async def test_a_second_response_never_reaches_the_next_client(harness):
    def twice(call):
        call.ended = True
        one = b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n%d" % len(upstream.calls)
        return call.raw(one + b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\nX")

    upstream, gateway = await harness.pair(twice)
    assert [(await gateway.send(chat_body(False))).body for _ in range(2)] == [b"1", b"2"]


async def test_an_endless_head_is_given_up_on(harness):
    async def endless(call):
        await call.raw(b"HTTP/1.1 200 OK\r\nx: ")
        for _ in range(1000):
            await call.raw(b"a" * 65536)
        await call.hang()

    _, gateway = await harness.pair(endless)
    assert (await gateway.send()).json()["error"]["code"] == "bad_response"


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
async def test_a_control_character_in_a_header_is_a_502(harness, secure):
    authority = Authority(harness.folder)
    tls = authority.server() if secure else None
    upstream = await harness.upstream(lambda call: call.reply({}, 200, [("x", "a\x01")]), tls=tls)
    gateway = await harness.gateway(upstream, pool={"tls": {"ca": authority.ca}})
    assert (await gateway.send()).json()["error"]["code"] == "bad_response"
