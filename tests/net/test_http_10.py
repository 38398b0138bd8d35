"""HTTP/1.0, which nginx speaks to its upstreams unless told otherwise, has no chunks."""

import asyncio
import json
from urllib.parse import urlsplit

import pytest

from tests.support.events import CHAT, chat_body, chat_stream
from tests.support.upstream import streams


async def ask(harness, url, line, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    harness.callback(writer.close)
    head = f"{line} HTTP/1.0\r\nconnection: keep-alive\r\ncontent-length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    head = await reader.readuntil(b"\r\n\r\n")
    assert b" 200 " in head and b"connection: close" in head and b"transfer-encoding" not in head
    return reader


async def test_a_stream_is_sent_plain_and_ended_by_closing(harness):
    events = chat_stream()
    _, gateway = await harness.pair(streams(*(step for e in events for step in (0.002, e))))
    body = chat_body(stream_options={"include_usage": True})
    reader = await ask(harness, gateway.url, f"POST {CHAT}", json.dumps(body).encode())
    assert await reader.read() == b"".join(events)
    assert (await gateway.record()).outcome == "ok"


async def test_a_broken_stream_ends_with_a_reset(harness):
    cut = asyncio.Event()
    _, gateway = await harness.pair(streams(*chat_stream()[:2], cut, then="close"))
    reader = await ask(harness, gateway.url, f"POST {CHAT}", json.dumps(chat_body()).encode())
    cut.set()
    with pytest.raises(ConnectionResetError):
        await reader.read()
    assert (await gateway.record()).outcome == "truncated"


async def test_metrics_too(harness):
    _, gateway = await harness.pair()
    reader = await ask(harness, gateway.admin_url, "GET /metrics")
    assert (await reader.read()).startswith(b"# HELP")
