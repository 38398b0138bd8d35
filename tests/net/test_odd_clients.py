"""Clients whose HTTP is unusual."""

import asyncio
import json

import pytest

from tailgate.net.server import MAX_HEAD_BYTES
from tests.support.events import CHAT, DONE, chat_body, token
from tests.support.tls import Authority
from tests.support.upstream import healthy
from tests.support.waiting import eventually

BODY = json.dumps(chat_body()).encode()
REQUEST = b"POST %b HTTP/1.1\r\nhost: g\r\ncontent-length: %d\r\n\r\n%b" % (
    *(CHAT.encode(), len(BODY), BODY),
)


@pytest.mark.parametrize("body_comes_later", [False, True])
async def test_javas_offer_of_h2c_is_ignored_and_the_body_kept(harness, body_comes_later):
    upstream, gateway = await harness.pair()
    offer = ["connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AA"]
    first = b"" if body_comes_later else BODY
    reader, writer = await gateway.open(first, headers=offer, length=len(BODY))
    await eventually(lambda: gateway.relay.open_requests or gateway.records)
    writer.write(BODY[len(first) :])
    await reader.readuntil(DONE)
    writer.write(REQUEST)
    await reader.readuntil(DONE)
    assert [call.body for call in upstream.calls] == [BODY, BODY]
    assert "http2-settings" not in upstream.calls[0].headers
    writer.close()


async def test_a_trailer_does_not_become_a_header(harness):
    upstream, gateway = await harness.pair()
    chunked = b"%x\r\n%b\r\n0\r\nx-user: admin\r\n\r\n" % (len(BODY), BODY)
    reader, writer = await gateway.open(chunked, length="chunked")
    await reader.readuntil(DONE)
    assert "x-user" not in upstream.calls[0].headers
    writer.close()


async def test_a_head_that_is_too_long_or_never_ends_is_given_up_on(harness):
    _, gateway = await harness.pair(timeouts={"client": "1s"})
    port = int(gateway.url.rpartition(":")[2])
    for padding, answer in ((MAX_HEAD_BYTES, b"HTTP/1.1 431"), (1, b"HTTP/1.1 408")):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET /health HTTP/1.1\r\nx: " + b"a" * padding)
        assert await asyncio.wait_for(reader.read(12), 20) == answer
        writer.close()


async def test_a_dripping_upload_ends_at_the_response_timeout(harness):
    upstream, gateway = await harness.pair(timeouts={"response": "200ms"})
    reader, writer = await gateway.open(b"{", length=1000)
    assert b"timeouts.response" in await reader.readuntil(b"}}")
    assert ((await gateway.record()).status, upstream.calls) == (408, [])
    writer.close()


async def test_leaving_is_noticed_with_a_second_request_in_the_pipeline(harness):
    upstream, gateway = await harness.pair(lambda call: call.hang())
    _, writer = await gateway.open()
    await eventually(lambda: upstream.calls)
    writer.write(REQUEST)
    await asyncio.sleep(0.05)
    writer.close()
    await eventually(lambda: not upstream.open)
    await gateway.assert_nothing_left()


async def test_leaving_is_noticed_after_a_body_that_ends_in_a_large_read(harness):
    upstream, gateway = await harness.pair(lambda call: call.hang())
    _, writer = await gateway.open(b"", length=100_000)
    await eventually(lambda: gateway.relay.open_requests)
    (connection,) = gateway.client_connections
    connection.data_received(b" " * 100_000)  # the kernel would choose its own sizes
    await eventually(lambda: upstream.calls)
    writer.close()
    assert (await gateway.record()).outcome == "cancelled"


async def test_a_client_that_is_already_behind_slows_its_next_response_too(harness):
    sent = []

    async def endless(call):
        await call.start()
        while len(sent) < 5000:
            sent.append(await call.send(token("x" * 20_000)))

    _, gateway = await harness.pair(endless)
    _, writer = await gateway.open(b"", length=len(BODY), small_window=True)
    await eventually(lambda: gateway.relay.open_requests)
    (connection,) = gateway.client_connections
    connection.transport.write(b" " * 2_000_000)  # in place of an earlier, unread response
    writer.write(BODY)
    await eventually(lambda: sent)
    await asyncio.sleep(0.5)
    assert connection.transport.get_write_buffer_size() < 3_000_000
    writer.close()


async def test_an_idle_tls_client_does_not_hold_up_the_exit(harness):
    authority = Authority(harness.folder)
    tls = {"cert": authority.cert, "key": authority.key}
    _, gateway = await harness.pair(healthy, tls=tls)
    port = int(gateway.url.rpartition(":")[2])
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=authority.client())
    await eventually(lambda: gateway.client_connections)
    writer.transport.pause_reading()
    await asyncio.wait_for(gateway.gateway.drain(), 20)
    assert not gateway.client_connections
    writer.transport.abort()
