"""Large things are refused at once, or pass in bounded memory."""

import gzip
import json

import pytest

from tests.support.events import CHAT, chat_body, chat_stream, token, typed
from tests.support.upstream import SSE, replies, streams
from tests.support.waiting import eventually

MEGABYTE = 1 << 20


@pytest.mark.parametrize("headers", [[], ["expect: 100-continue"]])
@pytest.mark.usefixtures("both_ways")
async def test_a_declared_length_past_the_limit_gets_413_before_the_body(harness, headers):
    upstream, gateway = await harness.pair()
    reader, writer = await gateway.open(b"", headers=headers, length=64 * MEGABYTE + 1)
    assert b" 413 " in await reader.readline()
    assert b"limits.body" in await reader.readuntil(b"}}")
    assert (upstream.calls, (await gateway.record()).outcome) == ([], "rejected")
    writer.close()


@pytest.mark.usefixtures("both_ways")
async def test_a_chunked_body_gets_413_as_it_passes_the_limit(harness):
    _, gateway = await harness.pair(limits={"body": "1KiB"})
    reader, writer = await gateway.open(b"401\r\n" + b"x" * 1025, length="chunked")
    assert b" 413 " in await reader.readline()
    await gateway.assert_nothing_left()
    writer.close()


@pytest.mark.usefixtures("both_ways")
async def test_a_client_that_sends_it_all_anyway_reads_the_413_and_can_go_on(harness):
    _, gateway = await harness.pair(limits={"body": "1KiB"})
    assert (await gateway.send(b"x" * 8 * MEGABYTE)).status == 413
    assert (await gateway.send(b" " * 1024)).status == 200


async def test_held_bodies_together_are_limited_and_freed_at_the_first_byte(harness):
    upstream, gateway = await harness.pair(lambda call: call.hang(), limits={"buffered": "1MiB"})
    large = chat_body(padding="x" * 600_000)
    _, waiting = await gateway.open(large)
    await eventually(lambda: upstream.calls)
    refused = await gateway.send(large)
    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    await upstream.calls[0].stream(chat_stream()[0], end=False)
    await eventually(lambda: gateway.services.body_memory.used == 0)
    waiting.close()


@pytest.mark.usefixtures("both_ways")
async def test_a_huge_final_event_still_ends_the_stream_and_gives_its_usage(harness):
    response = {"id": "r", "output": "x" * 3 * MEGABYTE, "usage": {"output_tokens": 7}}
    last = typed("response.completed", response=response)
    _, gateway = await harness.pair(streams(last))
    received = await gateway.send(path="/v1/responses")
    assert (received.body == last, received.broken) == (True, False)
    record = await gateway.record()
    assert (record.outcome, record.output_tokens) == ("ok", 7)


async def test_a_body_that_expands_hugely_is_relayed_unmeasured(harness):
    bomb = gzip.compress(b" " * 100 * MEGABYTE)
    _, gateway = await harness.pair(replies(bomb, headers=[("content-encoding", "gzip")]))
    assert (await gateway.send(chat_body(False))).body == bomb


async def test_a_stream_that_expands_to_a_million_events_is_relayed_unmeasured(harness):
    bomb = gzip.compress(token() + b"data:x\n\n" * 1_000_000)
    _, gateway = await harness.pair(streams(bomb, headers=[*SSE, ("content-encoding", "gzip")]))
    assert ((await gateway.send()).body, (await gateway.record()).ttft_ms) == (bomb, None)


@pytest.mark.parametrize("kind", ["endless line", "huge body"])
async def test_300_megabytes_pass_in_bounded_memory(harness, kind):
    start, end = (b"data: ", b"") if kind == "endless line" else (b'{"data":"', b'","usage":')
    end += json.dumps({"prompt_tokens": 5}).encode() + b"}"
    headers = SSE if kind == "endless line" else [("content-type", "application/json")]
    handler = streams(start, *[b"x" * MEGABYTE] * 300, end, headers=headers)
    gateway = await harness.process("--upstream", (await harness.upstream(handler)).url)
    before = peak = gateway.resident_mb
    reader, writer = await gateway.open(path=CHAT, headers=["x-request-id: r", "connection: close"])
    received = 0
    while data := await reader.read(MEGABYTE):
        received += len(data)
        peak = max(peak, gateway.resident_mb)
    assert received > 300 * MEGABYTE
    assert peak - before < 40
    (record,) = await gateway.stored("r")
    expected = ("truncated", None) if kind == "endless line" else ("ok", 5)
    assert (record["outcome"], record["input_tokens"]) == expected
    writer.close()


async def test_large_bodies_leave_room_for_small_ones(harness):
    limits = {"body": "8MiB", "buffered": "16MiB"}
    upstream, gateway = await harness.pair(lambda call: call.hang(), limits=limits)
    _, first = await gateway.open(b" " * 8 * MEGABYTE)
    _, second = await gateway.open(b" " * 7 * MEGABYTE)
    await eventually(lambda: len(upstream.calls) == 2)
    assert (await gateway.send(b" " * (MEGABYTE // 2))).status == 503
    _, small = await gateway.open()
    await eventually(lambda: len(upstream.calls) == 3)
    for writer in (first, second, small):
        writer.close()


async def test_an_upload_that_drips_a_byte_at_a_time_ends_at_the_client_timeout(harness):
    _, gateway = await harness.pair(timeouts={"client": "300ms"})
    reader, writer = await gateway.open(b"{", length=100_000)
    await eventually(lambda: writer.write(b" ") or gateway.records)
    assert b"timeouts.client" in await reader.readuntil(b"}}")
    writer.close()
