"""What a port does with too many connections, and with heads that are too large or too many."""

import asyncio
import socket
import time
from unittest.mock import Mock
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from tailgate.net import limits, server
from tailgate.runtime import process
from tests.support.bare import Bare, get
from tests.support.events import CHAT, DONE, chat_body, chat_stream
from tests.support.tls import Authority
from tests.support.upstream import replies, streams
from tests.support.waiting import eventually

UNKNOWN = get("/unknown")  # answered at once, but no probe
CHUNKED_DONE = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(DONE), DONE)
POST = b"POST %b HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}" % CHAT.encode()


def refused(gateway, reason, port="data"):
    return gateway.metric("tailgate_connections_refused_total", port=port, reason=reason)


async def full_gateway(harness, **settings):
    """Its two places are taken by streams, which end when the event is set."""
    go_on = asyncio.Event()
    upstream, gateway = await harness.pair(
        streams(go_on, *chat_stream()), limits={"connections": 2}, **settings
    )
    held = [await Bare.open(harness, gateway.url, POST) for _ in range(2)]
    await eventually(lambda: len(upstream.calls) == 2)
    return gateway, held, go_on


async def test_past_the_limit_sdks_get_a_503_and_probes_still_pass(harness):
    gateway, held, go_on = await full_gateway(harness)
    ask = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "x" * 4**11}]}
    options = {"base_url": gateway.url + "/v1", "api_key": "k", "max_retries": 0}
    async with openai.AsyncOpenAI(**options) as one, anthropic.AsyncAnthropic(**options) as other:
        for call in (one.chat.completions.create, other.messages.create):
            with pytest.raises(Exception, match=r"limits\.connections") as caught:
                await call(**ask)
            assert caught.value.status_code == 503
            assert caught.value.response.headers["retry-after"] == "1"
    probe = await Bare.open(harness, gateway.url, get("/health"))
    assert (await probe.status(), await probe.rest()) == (200, b"")
    assert await refused(gateway, "too_many_connections") == 2
    assert await gateway.metric("tailgate_connections", port="data") == 2
    go_on.set()
    for stream in held:
        await stream.reader.readuntil(DONE)


async def test_the_connection_idle_the_longest_gives_way_but_not_to_a_silent_one(harness):
    _, gateway = await harness.pair(limits={"connections": 2})
    first, second = [await Bare.open(harness, gateway.url) for _ in range(2)]
    for connection in (second, first):
        connection.writer.write(get())
        assert await connection.status() == 200
        await asyncio.sleep(0.01)
    newcomer = await Bare.open(harness, gateway.url)
    await eventually(lambda: len(gateway.client_connections) == 3)
    assert await refused(gateway, "gave_way") == 0
    newcomer.writer.write(UNKNOWN)
    assert (await newcomer.status(), await second.rest()) == (404, b"")
    first.writer.write(get())
    assert await first.status() == 200


@pytest.mark.parametrize("sent", [b"", b"\r\n", b"GET / HTTP/1.1\r\nx: "])
async def test_one_that_owes_a_head_gives_way_after_its_grace(harness, monkeypatch, sent):
    _, gateway = await harness.pair(limits={"connections": 1})
    monkeypatch.setattr(server, "HEAD_GRACE_S", 60)
    slow = await Bare.open(harness, gateway.url, sent)
    assert await (await Bare.open(harness, gateway.url, UNKNOWN)).status() == 503
    monkeypatch.setattr(server, "HEAD_GRACE_S", 0)
    assert await (await Bare.open(harness, gateway.url, UNKNOWN)).status() == 404
    assert await slow.rest() == b""


async def test_the_limit_is_lowered_to_what_the_descriptors_allow(harness, monkeypatch, caplog):
    monkeypatch.setattr(limits.resource, "getrlimit", lambda kind: (1024, 1024))
    _, gateway = await harness.pair()
    assert await gateway.metric("tailgate_connection_limit", port="data") == 341
    assert "(ulimit -n) allows only 341" in caplog.text


async def test_a_reload_raises_the_limit(harness):
    gateway, _, go_on = await full_gateway(harness)
    gateway.config.write_text(
        gateway.config.read_text().replace("connections: 2", "connections: 3")
    )
    gateway.wiring.reload()
    assert await (await Bare.open(harness, gateway.url, UNKNOWN)).status() == 404
    assert await gateway.metric("tailgate_connection_limit", port="data") == 3
    go_on.set()


async def test_a_full_admin_port_still_answers_probes(harness, monkeypatch):
    monkeypatch.setattr(process, "ADMIN_CONNECTIONS", 3)
    monkeypatch.setattr(server, "HEAD_GRACE_S", 60)
    _, gateway = await harness.pair()
    for _ in range(10):
        await Bare.open(harness, gateway.admin_url, b"GET /metr")
    await eventually(lambda: len(gateway.gateway.admin._state.connections) == 6)
    paths = ("/healthz", "/readyz", "/status")
    assert [(await gateway.admin(path)).status_code for path in paths] == [200, 200, 503]


@pytest.mark.parametrize("port", ["url", "admin_url"])
async def test_a_head_passes_up_to_its_limits_and_no_further(harness, port):
    _, gateway = await harness.pair()
    path = "/health" if port == "url" else "/healthz"
    for lines, status in (
        (["a: b"] * (server.MAX_HEADERS - 1), 200),
        (["a: b"] * server.MAX_HEADERS, 431),
        (["a: " + "b" * (server.MAX_HEAD_BYTES - 100)], 200),
        (["a: " + "b" * server.MAX_HEAD_BYTES], 431),
        (["no colon"], 400),
    ):
        connection = await Bare.open(harness, getattr(gateway, port), get(path, *lines))
        assert await connection.status() == status
    for size, status in ((65_535, 200), (65_536, 400)):
        target = f"{path}?".ljust(size, "a")
        assert (
            await (await Bare.open(harness, getattr(gateway, port), get(target))).status() == status
        )


async def test_large_heads_together_are_limited_and_idle_ones_make_room(harness, monkeypatch):
    monkeypatch.setattr(limits, "MOST_HELD_BYTES", 250_000)
    upstream, gateway = await harness.pair(lambda call: call.hang())
    padding = b"\r\nx: " + b"a" * 30_000
    large = POST.replace(b"\r\n", padding + b"\r\n", 1)
    idle = await Bare.open(harness, gateway.url, get("/health", "x: " + "a" * 200_000))
    assert await idle.status() == 200
    for count in range(1, 9):
        await Bare.open(harness, gateway.url, large)
        await eventually(lambda count=count: len(upstream.calls) == count)
    assert await idle.rest() == b""
    for sent in (large, b"GET / HTTP/1.1" + padding):
        assert await (await Bare.open(harness, gateway.url, sent)).status() == 503
    assert await (await Bare.open(harness, gateway.url, UNKNOWN)).status() == 404
    assert await refused(gateway, "heads_full") == 2


async def test_a_pipelining_flood_gets_its_first_answers_and_then_a_close(harness):
    _, gateway = await harness.pair()
    answers = await (await Bare.open(harness, gateway.url, get() * 1000)).rest()
    assert answers.count(b"HTTP/1.1 200") == server.MOST_PIPELINED + 1
    assert answers.endswith(b'connection: close\r\n\r\n{"status":"ok"}')
    assert await refused(gateway, "too_many_pipelined") == 1


async def test_pipelined_requests_count_only_while_they_wait(harness, monkeypatch):
    monkeypatch.setattr(limits, "MOST_HELD_BYTES", 64 * 1024)
    _, gateway = await harness.pair()
    client = await Bare.open(harness, gateway.url)
    for _ in range(30):
        client.writer.write(get() * 4)
        assert [await client.status() for _ in range(4)] == [200] * 4


async def test_garbage_behind_a_request_does_not_get_into_its_stream(harness):
    gateway, (stream, _), go_on = await full_gateway(harness)
    stream.writer.write(b"\x00 not HTTP\r\n\r\n")
    await eventually(lambda: refused(gateway, "bad_request"))
    go_on.set()
    answer = await stream.rest()
    assert (answer.count(b"HTTP/1.1"), answer.endswith(DONE + b"\r\n0\r\n\r\n")) == (1, True)


@pytest.mark.parametrize(
    ("rest", "status"),
    [(b"zz\r\n", 400), (b"0\r\n" + b"a: b\r\n" * 600, 431)],
    ids=["chunk", "trailers"],
)
async def test_a_bad_chunk_or_a_flood_of_trailers_ends_the_request(harness, rest, status):
    upstream, gateway = await harness.pair()
    reader, writer = await gateway.open(b"1\r\n{\r\n", length="chunked")
    await eventually(lambda: gateway.relay.open_requests)
    writer.write(rest)
    assert (await reader.read()).startswith(b"HTTP/1.1 %d" % status)
    assert ((await gateway.record()).outcome, upstream.calls) == ("cancelled", [])
    await gateway.assert_nothing_left()
    writer.close()


async def test_a_client_that_asks_on_without_reading_gets_a_last_answer(harness):
    _, gateway = await harness.pair()
    client = await Bare.open(harness, gateway.url)
    client.writer.transport.pause_reading()
    (connection,) = await eventually(lambda: gateway.client_connections)
    connection.transport.write(b" " * 16_000_000)  # in place of earlier, unread answers
    client.writer.write(get() * 2)
    await eventually(connection.transport.is_closing)
    client.writer.transport.resume_reading()
    assert (await client.rest()).count(b"HTTP/1.1 200") == 1


@pytest.mark.parametrize("then", ["end", "close"])
@pytest.mark.parametrize("header", ["connection: close", "connection: keep-alive"])
async def test_a_client_that_leaves_the_last_bytes_unread_loses_its_place(harness, header, then):
    handler = streams(
        b": %b\n\n" % (b" " * 500_000), *chat_stream()[: 2 if then == "close" else None], then=then
    )
    _, gateway = await harness.pair(handler, timeouts={"client": 0.05})
    _, writer = await gateway.open(headers=[header], small_window=True)
    harness.callback(writer.transport.abort)
    writer.transport.pause_reading()
    (connection,) = await eventually(lambda: gateway.client_connections)
    connection.transport.set_write_buffer_limits(
        1 << 20
    )  # so that all of it is too little to block
    await gateway.record()
    await eventually(lambda: not gateway.gateway.data.limiter.placed)


async def test_unfinished_handshakes_are_bounded_in_number_and_time(harness, monkeypatch):
    monkeypatch.setattr(limits, "MOST_WITHOUT_A_PLACE", 4)
    authority = Authority(harness.folder)
    upstream = await harness.upstream()
    tls = {"cert": authority.cert, "key": authority.key}
    gateway = await harness.gateway(upstream, tls=tls, verify=authority.client())
    stuck = [await Bare.open(harness, gateway.url, b"\x16\x03\x01") for _ in range(10)]
    assert [await connection.rest() for connection in stuck[:6]] == [b""] * 6
    assert (await gateway.send(chat_body())).body.endswith(DONE)
    monkeypatch.setattr(limits, "HANDSHAKE_S", 0.05)
    assert await (await Bare.open(harness, gateway.url)).rest() == b""
    assert await refused(gateway, "handshake_unfinished") == 8


async def test_a_slow_tls_client_gets_the_end_of_its_connection_s_last_answer(harness, monkeypatch):
    monkeypatch.setattr("tailgate.net.tls._GOODBYE_S", 0.05)
    authority = Authority(harness.folder)
    upstream = await harness.upstream(replies(body := b" " * 400_000))
    tls = {"cert": authority.cert, "key": authority.key}
    gateway = await harness.gateway(upstream, tls=tls, verify=authority.client())

    def read_after_a_pause():
        plain = socket.socket()
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        plain.connect(("127.0.0.1", urlsplit(gateway.url).port))
        with authority.client().wrap_socket(plain, server_hostname="localhost") as secure:
            secure.sendall(POST.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
            time.sleep(0.5)  # longer than an idle client is given to say goodbye
            return b"".join(iter(lambda: secure.recv(65536), b""))

    assert len((await asyncio.to_thread(read_after_a_pause)).partition(b"\r\n\r\n")[2]) == len(body)


@pytest.mark.parametrize("mid_stream", [False, True])
async def test_a_tls_client_that_never_says_goodbye_does_not_hold_up_a_stop(
    harness, monkeypatch, mid_stream
):
    monkeypatch.setattr("tailgate.net.tls._GOODBYE_S", 0.05)
    authority, go_on = Authority(harness.folder), asyncio.Event()
    upstream = await harness.upstream(streams(go_on, *chat_stream()))
    tls = {"cert": authority.cert, "key": authority.key}
    gateway = await harness.gateway(upstream, tls=tls, verify=authority.client())
    client = await Bare.open(
        harness, gateway.url, POST if mid_stream else get(), authority.client()
    )
    await (eventually(lambda: upstream.calls) if mid_stream else client.status())
    client.writer.transport.pause_reading()
    gateway.gateway.data.stop_accepting()
    go_on.set()
    await eventually(lambda: not gateway.client_connections)


async def test_a_connection_is_closed_once_it_has_been_idle_for_long(harness):
    go_on = asyncio.Event()
    _, gateway = await harness.pair(streams(go_on, *chat_stream()))
    client = await Bare.open(harness, gateway.url)
    (connection,) = await eventually(lambda: gateway.client_connections)
    connection.timeout_keep_alive = 0.1
    client.writer.write(get() + POST)
    await asyncio.sleep(0.2)  # a request that takes longer is not idle
    go_on.set()
    assert (await client.rest()).endswith(DONE + b"\r\n0\r\n\r\n")


@pytest.mark.parametrize("framing", [b"content-length: 2\r\n\r\n{}", CHUNKED_DONE])
async def test_an_answer_that_comes_in_one_read_leaves_in_one_write(harness, framing):
    _, gateway = await harness.pair(lambda call: call.raw(b"HTTP/1.1 200 OK\r\n" + framing))
    client = await Bare.open(harness, gateway.url)
    (connection,) = await eventually(lambda: gateway.client_connections)
    connection.transport = spy = Mock(wraps=connection.transport)
    client.writer.write(POST)
    await gateway.record()
    ((written,),) = (call.args for call in spy.write.call_args_list)
    assert written.startswith(b"HTTP/1.1 200") and written.endswith(framing[-4:])
