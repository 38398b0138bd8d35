"""TLS on real sockets: whom we trust, what ends an answer, and the bytes under pressure."""

import asyncio
import contextlib
import random
import shutil
import socket
import ssl
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest

from tailgate.net.client import Client, HttpError, fetch
from tailgate.net.tls import TlsSocket
from tailgate.record import Reason
from tests.support.canned import Canned
from tests.support.events import CHAT, DONE, token
from tests.support.tls import Authority
from tests.support.upstream import replies, streams
from tests.support.waiting import eventually

WHOLE = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
UNFRAMED = b"HTTP/1.1 200 OK\r\n\r\nhi"
VERSIONS = pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


async def outcome(url, tls, body=b""):
    """The answer's body, or else the reason and what is said about TLS."""
    said = []
    async with Client(url, tls=tls) as client:
        client.transport.on_tls = said.append
        try:
            return (await client.fetch("POST", "/", body)).body
        except HttpError as error:
            return error.reason, said[-1] if said else None


def years(first, last):
    return {
        "not_before": datetime(first, 1, 1, tzinfo=UTC),
        "not_after": datetime(last, 1, 1, tzinfo=UTC),
    }


@pytest.mark.parametrize(
    ("host", "certificate", "why"),
    [
        ("127.0.0.1", {"names": ["localhost"]}, "IP address mismatch"),
        ("localhost", {"names": ["127.0.0.1", "a.example"]}, "Hostname mismatch"),
        ("localhost", years(2001, 2002), "certificate has expired"),
        ("localhost", years(2200, 2201), "certificate is not yet valid"),
        ("localhost", None, "unable to get local issuer certificate"),
    ],
)
async def test_a_bad_certificate_is_named_and_gets_no_request(
    tmp_path, authority, host, certificate, why
):
    issuer = Authority(tmp_path, **certificate or {})
    trusted = issuer if certificate else authority
    async with Canned(WHOLE, tls=issuer.server()) as server:
        reason, said = await outcome(f"https://{host}:{server.port}", trusted.client())
    assert (reason, server.heads) == (Reason.TLS_FAILED, [])
    assert said.startswith(why)


async def test_the_server_hears_its_name_and_the_protocol(authority):
    context, hellos = authority.server(), []
    context.set_alpn_protocols(["h2", "http/1.1"])
    context.sni_callback = lambda secure, name, _: hellos.append((name, secure))
    async with Canned(WHOLE, tls=context) as server:
        assert await outcome(f"https://localhost:{server.port}", authority.client()) == b"hi"
    ((name, secure),) = hellos
    assert (name, secure.selected_alpn_protocol()) == ("localhost", "http/1.1")


@pytest.mark.parametrize("answer", [WHOLE, b""], ids=["plain HTTP", "hangs up"])
async def test_a_server_without_tls_is_a_tls_failure(authority, answer):
    async def serve(reader, writer):
        await reader.read(1000)
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        reason, said = await outcome(url, authority.client())
    assert (reason, said == "handshake broken off") == (Reason.TLS_FAILED, not answer)


async def by_blocking_server(context, serve, client, body=b""):
    """OpenSSL on a socket of its own sends alerts, and can be gone around."""

    def serve_one(listener):
        plain = listener.accept()[0]
        plain.settimeout(20)
        with context.wrap_socket(plain, True, do_handshake_on_connect=False) as secure:
            with contextlib.suppress(OSError):
                secure.do_handshake()
                secure.recv(65536)
                serve(secure)
            with contextlib.suppress(OSError):
                while socket.socket.recv(secure, 65536):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        calls = outcome(url, client, body), asyncio.to_thread(serve_one, listener)
        return (await asyncio.gather(*calls))[0]


@VERSIONS
@pytest.mark.parametrize("ours", ["none", "a stranger's", "right"])
async def test_a_client_certificate(tmp_path, authority, version, ours):
    server, client = authority.server(require_client=True), authority.client()
    server.maximum_version = version
    if ours != "none":
        issuer = authority if ours == "right" else Authority(tmp_path)
        client.load_cert_chain(issuer.cert, issuer.key)
    got = await by_blocking_server(server, lambda secure: secure.sendall(WHOLE), client)
    assert got == b"hi" if ours == "right" else (got[0] is Reason.TLS_FAILED and "alert" in got[1])


@pytest.mark.parametrize("inserted", [b"!", b"\x17\x03\x03\x00\x20" + bytes(32)])
async def test_bytes_that_the_server_did_not_encrypt_break_the_answer(authority, inserted):
    def serve(secure):
        secure.sendall(UNFRAMED)
        socket.socket.sendall(secure, inserted)
        socket.socket.shutdown(secure, socket.SHUT_WR)

    got = await by_blocking_server(authority.server(), serve, authority.client())
    assert got == (Reason.RESET, None)


@VERSIONS
@pytest.mark.parametrize(
    ("response", "ending", "expected"),
    [
        (UNFRAMED, "close_notify", b"hi"),
        (UNFRAMED, "cut", (Reason.RESET, None)),
        (WHOLE, "cut", b"hi"),
        (WHOLE[:-1], "close_notify", (Reason.RESET, None)),
    ],
)
async def test_only_its_length_or_close_notify_ends_an_answer(
    authority, version, response, ending, expected
):
    (context := authority.server()).maximum_version = version
    async with Canned(response, ending, context) as server:
        assert await outcome(server.url, authority.client()) == expected


def test_a_cut_is_seen_on_the_standard_event_loop_too(authority):
    async def call(ending):
        async with Canned(UNFRAMED, ending, authority.server()) as server:
            return await outcome(server.url, authority.client())

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        assert runner.run(call("close_notify")) == b"hi"
        assert runner.run(call("cut")) == (Reason.RESET, None)


async def test_giving_up_during_the_handshake_hangs_up(authority):
    async def say_nothing(reader, writer):
        await reader.read(1)
        call.cancel()
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await reader.read()
        hung_up.set()

    async with await asyncio.start_server(say_nothing, "127.0.0.1", 0) as server:
        url, hung_up = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", asyncio.Event()
        call = asyncio.create_task(outcome(url, authority.client()))
        await asyncio.wait_for(hung_up.wait(), 10)


async def test_an_upload_is_encrypted_only_as_fast_as_it_is_taken(authority):
    body, go_on = random.Random(0).randbytes(1 << 20) * 24, asyncio.Event()

    async def echo(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await go_on.wait()
        got = await reader.readexactly(len(body))
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(got), got))
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0, ssl=authority.server()) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with Client(url, tls=authority.client()) as client:
            client.transport.expect(1)
            await eventually(lambda: client.transport._idle)
            (connection,) = client.transport._idle
            request = client.request("POST", "/", body)
            call = asyncio.create_task(fetch(client.transport, request, len(body)))
            await eventually(connection.socket.beneath.get_write_buffer_size)
            await asyncio.sleep(0.05)
            assert connection.socket.beneath.get_write_buffer_size() < 1 << 20
            go_on.set()
            assert (await call).body == body


class End(asyncio.Protocol, asyncio.Transport):
    """What lies above a TlsSocket and beneath it, so that the test carries the bytes."""

    def __init__(self):
        self.received = self.written = b""

    def data_received(self, data):
        self.received += data

    def write(self, data):
        self.written += data

    def is_closing(self):
        return False


@VERSIONS
@pytest.mark.parametrize("seed", range(3))
async def test_bytes_arrive_whole_however_the_network_cuts_them(authority, version, seed):
    rng, ours, theirs = random.Random(seed), End(), End()
    (context := authority.server()).maximum_version = version
    client = TlsSocket(authority.client(), lambda: ours, "localhost")
    server = TlsSocket(context, lambda: theirs)
    client.connection_made(ours)
    server.connection_made(theirs)

    def carry():
        while ours.written or theirs.written:
            for source, other in ((ours, server), (theirs, client)):
                size = rng.choice((1, 5, 300, 16384, 16385, 70_000))
                piece, source.written = source.written[:size], source.written[size:]
                other.data_received(piece)

    carry()
    sent = b""
    for size in rng.choices((0, 1, 200, 16383, 16384, 16385, 100_000), k=30):
        sent += (data := rng.randbytes(size))
        client.write(data)
        server.write(data)
        if rng.random() < 0.3:
            carry()
            assert ours.received == theirs.received == sent
    carry()
    assert ours.received == theirs.received == sent


@contextlib.asynccontextmanager
async def openssl(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        "openssl", *arguments, **pipes, stderr=asyncio.subprocess.DEVNULL, limit=1 << 20
    )
    try:
        async with asyncio.timeout(20):
            yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.mark.real
@needs_openssl
@pytest.mark.parametrize(
    ("version", "command", "done"),
    [("-tls1_2", b"r\n", b"Finished"), ("-tls1_3", b"K\n", b"KeyUpdate")],
)
async def test_a_server_may_change_its_keys_during_a_call(authority, version, command, done):
    files = ("-cert", authority.cert, "-key", authority.key)
    async with openssl("s_server", "-accept", "127.0.0.1:0", version, "-msg", *files) as server:
        await server.stdout.readuntil(b"ACCEPT ")
        url = f"https://{(await server.stdout.readline()).decode().strip()}"
        async with Client(url, tls=authority.client()) as client:
            for _ in range(2):
                call = asyncio.create_task(client.fetch("GET", "/"))
                await server.stdout.readuntil(b"\r\n\r\n")
                server.stdin.write(command)
                await server.stdout.readuntil(done)
                server.stdin.write(WHOLE)
                assert (await call).body == b"hi"


async def secure_gateway(harness, authority, handler):
    tls = {"cert": authority.cert, "key": authority.key}
    _, gateway = await harness.pair(handler, tls=tls)
    return urlsplit(gateway.url).port


@pytest.mark.real
@needs_openssl
@pytest.mark.parametrize("size", [3000, 40_000])
async def test_the_data_port_serves_a_client_that_asks_for_small_records(harness, authority, size):
    body = random.Random(0).randbytes(size)
    address = f"127.0.0.1:{await secure_gateway(harness, authority, replies(body))}"
    async with openssl("s_client", "-quiet", "-maxfraglen", "512", "-connect", address) as client:
        client.stdin.write(b"GET /v1/files HTTP/1.1\r\nconnection: close\r\n\r\n")
        assert (await client.stdout.read()).endswith(b"\r\n\r\n" + body)


@pytest.mark.parametrize("whole", [True, False])
async def test_the_data_port_sends_close_notify_only_after_a_whole_answer(
    harness, authority, whole
):
    """To a client of HTTP/1.0, nothing else tells the two apart."""
    handler = streams(token(), DONE) if whole else streams(token(), then="reset")
    port = await secure_gateway(harness, authority, handler)

    def ends_in_order():
        plain = socket.create_connection(("127.0.0.1", port), 20)
        options = {"server_hostname": "localhost", "suppress_ragged_eofs": False}
        (context := authority.client()).options &= ~getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
        with context.wrap_socket(plain, **options) as secure:
            body = b'{"model":"m","stream":true,"messages":[]}'
            head = b"POST %b HTTP/1.0\r\ncontent-length: %d\r\n\r\n" % (CHAT.encode(), len(body))
            secure.sendall(head + body)
            try:
                return b"".join(iter(lambda: secure.recv(65536), b"")).startswith(b"HTTP/1.1 200")
            except (ssl.SSLError, ConnectionResetError):
                return False

    assert await asyncio.to_thread(ends_in_order) is whole
