"""Stalls, timeouts and slow clients."""

import asyncio
import time

import pytest

from tailgate.gateway import timing
from tests.support.events import DONE, chat_body, chat_stream, chunk, completion, token, usage
from tests.support.upstream import streams
from tests.support.waiting import eventually


async def test_a_stall_is_counted_and_the_stream_goes_on(harness):
    handler = streams(token(), 0.8, token(), chunk("stop"), DONE)
    _, gateway = await harness.pair(handler, pool={"timeouts": {"stall": "300ms"}})
    assert not (await gateway.send()).broken
    record = await gateway.record()
    assert (record.outcome, record.stalls, record.held_ms) == ("ok", 1, 0)


async def test_our_own_lag_does_not_time_a_replica_out(harness):
    _, gateway = await harness.pair(timeouts={"connect": "100ms"})
    relay = gateway.relay

    async def hog_the_loop_while_connecting():
        while not any(relay.attempts_under_way()):
            await asyncio.sleep(0)
        while any(attempt.sent_at is None for attempt in relay.attempts_under_way()):
            time.sleep(0.15)
            await asyncio.sleep(0)

    received, _ = await asyncio.gather(gateway.send(), hog_the_loop_while_connecting())
    record = await gateway.record()
    assert (received.status, record.failed_attempts) == (200, [])
    assert record.connect_ms > 100


@pytest.mark.parametrize("wait", ["probe", "upload"])
async def test_our_own_lag_runs_out_no_other_timeout(harness, wait):
    _, gateway = await harness.pair(timeouts={"client": "100ms"})
    (replica,) = gateway.services.fleet.pools[0].replicas

    async def probe():
        return (await gateway.services.upstreams.fetch(replica.server, "/health", 0.1)).status

    async def upload():
        _, writer = await gateway.open(b"{", length=2)
        while not gateway.relay.open_requests:
            await asyncio.sleep(0)
        for _ in range(2):
            await asyncio.sleep(0)
        writer.write(b"}")
        return (await gateway.record()).status

    waiting = asyncio.create_task({"probe": probe, "upload": upload}[wait]())
    while not (waiting.done() or gateway.records):
        time.sleep(0.06)
        await asyncio.sleep(0)
    assert await waiting == 200


async def test_one_long_pause_does_not_put_a_timeout_off(monkeypatch):
    loop, waited = asyncio.get_running_loop(), []
    later = loop.call_later
    monkeypatch.setattr(loop, "call_later", lambda *at: waited.append(at[0]) or later(*at))
    with pytest.raises(TimeoutError):
        async with timing.timeout(0.01, turns=3):
            time.sleep(0.2)
            await asyncio.Future()
    assert waited == [0.01, 0.001, 0.001, 0.001]


@pytest.mark.usefixtures("both_ways")
async def test_a_first_token_timeout_after_the_role_chunk_breaks_the_stream(harness):
    handler = streams(chunk(role="assistant"), then="hang")
    upstream, gateway = await harness.pair(handler, timeouts={"first_token": "500ms"})
    received = await gateway.send()
    assert (received.status, received.broken) == (200, True)
    assert b"timeouts.first_token" in received.body
    assert (await gateway.record()).outcome == "first_token_timeout"
    await eventually(lambda: not upstream.open)


async def test_only_the_response_timeout_applies_to_a_call_that_is_not_streamed(harness):
    async def slow(call):
        await asyncio.sleep(0.2)
        await call.reply(completion())

    timeouts = {"first_token": "20ms", "idle": "20ms", "response": "1s"}
    upstream, gateway = await harness.pair(slow, timeouts=timeouts)
    assert (await gateway.send(chat_body(False))).status == 200
    upstream.handler = lambda call: call.hang()
    assert (await gateway.send(chat_body(False))).status == 504
    assert [(await gateway.record()).outcome for _ in range(2)] == ["ok", "response_timeout"]


async def test_the_response_timeout_ends_a_stream_that_keeps_going(harness):
    steps = [step for _ in range(1000) for step in (token(), 0.01)]
    _, gateway = await harness.pair(streams(*steps), timeouts={"response": "500ms"})
    assert (await gateway.send()).broken
    assert (await gateway.record()).outcome == "response_timeout"


class Firehose:
    EVENTS = 2000

    def __init__(self):
        self.sent = 0

    async def __call__(self, call):
        await call.start()
        while self.sent < self.EVENTS:
            self.sent += 1
            await call.send(token("x" * 20_000))
        await call.send(chunk("stop") + usage(output=self.EVENTS) + DONE)
        await call.end()


@pytest.mark.usefixtures("both_ways")
async def test_a_slow_client_slows_the_upstream_and_is_not_blamed_on_it(harness):
    firehose = Firehose()
    _, gateway = await harness.pair(firehose, timeouts={"stall": "700ms", "idle": "1s"})
    reader, writer = await gateway.open(small_window=True)
    await eventually(gateway.is_blocked)
    await asyncio.sleep(1.3)
    assert firehose.sent < Firehose.EVENTS / 2
    (lease,) = gateway.services.fleet.pools[0].replicas[0].leases
    assert lease.is_paused
    received = bytearray()
    while not received.endswith(b"0\r\n\r\n"):
        assert not reader.at_eof()
        received += await reader.read(1 << 20)
    record = await gateway.record()
    assert (record.outcome, record.chunks, record.stalls) == ("ok", Firehose.EVENTS, 0)
    assert record.client_blocked_ms > 1000
    assert not lease.is_paused
    assert record.tpot_ms is None
    writer.close()


@pytest.mark.usefixtures("both_ways")
async def test_a_client_that_reads_nothing_is_cancelled(harness):
    upstream, gateway = await harness.pair(Firehose(), timeouts={"client": "200ms"})
    reader, writer = await gateway.open(small_window=True)
    record = await gateway.record()
    assert (record.outcome, record.error_reason) == ("cancelled", "client_not_reading")
    await eventually(lambda: not upstream.open)
    if harness.way == "serve":
        await eventually(lambda: not gateway.client_connections)
    else:  # a stock server closes only once its last bytes have been taken
        assert not (await reader.read()).endswith(b"\r\n0\r\n\r\n")
    writer.close()


@pytest.mark.usefixtures("both_ways")
async def test_an_upload_that_stops_gets_408(harness):
    _, gateway = await harness.pair(timeouts={"client": "100ms"})
    reader, writer = await gateway.open(b"{", length=100)
    assert b" 408 " in await reader.readline()
    assert (await gateway.record()).outcome == "rejected"
    await gateway.assert_nothing_left()
    writer.close()


async def test_the_drain_limit_ends_streams_visibly(harness):
    upstream, gateway = await harness.pair(
        streams(token(), then="hang"), shutdown={"drain": "100ms"}
    )
    request = asyncio.create_task(gateway.send())
    _, uploading = await gateway.open(b"{", length=100)
    await eventually(lambda: upstream.calls and gateway.relay.open_requests == 2)
    await gateway.gateway.drain()
    received = await request
    assert received.broken
    assert b"shutting down" in received.body
    assert [record.outcome for record in gateway.records] == ["shutdown"] * 2
    uploading.close()


async def test_requests_are_still_taken_during_the_shutdown_delay(harness):
    _, gateway = await harness.pair(shutdown={"delay": "60s"})
    draining = asyncio.create_task(gateway.gateway.drain())
    assert (await gateway.send(path="/health", method="GET")).status == 503
    received = await gateway.send()
    assert received.body == b"".join(chat_stream())
    assert received.headers["connection"] == "close"
    gateway.gateway.hurry()
    await draining
