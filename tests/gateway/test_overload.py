"""A gateway that is behind says so: in its times, and with a 503 once it can't catch up."""

import asyncio
import json
import socket
import ssl
import time
from datetime import UTC, datetime
from random import Random
from urllib.parse import urlsplit

import pytest

from tailgate.gateway import timing
from tailgate.gateway.timing import Overload
from tests.support.events import CHAT, DONE, chat_body, chat_stream
from tests.support.tls import Authority
from tests.support.upstream import streams
from tests.support.waiting import eventually

PAUSE_S, TICKS_S = 0.2, 0.02  # the kernel's clock is coarse
SERVE_S, REFUSE_S = 0.002, 0.0002  # so the capacity is 500 requests a second


def arrivals(per_s, start, end, seed=0):
    random, at = Random(seed), start
    while (at := at + random.expovariate(per_s)) < end:
        yield at


def worked_off(*streams_of_arrivals, pauses=(), open_requests=1000):
    """One CPU takes the requests in turn. Each is returned as (arrival, wait, refused)."""
    judge, now, fates = Overload(), 0.0, []
    for came_at in sorted(at for stream in streams_of_arrivals for at in stream):
        now = max(now, came_at)
        now = next((end for start, end in pauses if start <= now < end), now)
        refused = judge.refuses(now - came_at, now, open_requests)
        fates.append((came_at, now - came_at, refused))
        now += REFUSE_S if refused else SERVE_S
    return fates


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("per_s", "burst", "pauses"),
    [
        (450, 0, ()),
        (300, 0, [(2, 7)]),
        (300, 0, [(start, start + 0.4) for start in range(0, 20, 2)]),
        (0.5, 0, [(start, start + 0.99) for start in range(20)]),
        (1, 5000, ()),
        (250, 2000, ()),
    ],
)
def test_nobody_is_refused_by_a_gateway_that_catches_up(per_s, burst, pauses, seed):
    crowd = [2 + number / 20_000 for number in range(burst)]
    fates = worked_off(arrivals(per_s, 0, 20, seed), crowd, pauses=pauses)
    assert fates and not any(refused for _, _, refused in fates)


@pytest.mark.parametrize("per_s", [750, 1000, 2000])
def test_past_capacity_waits_stay_short_and_the_refusals_end_with_the_overload(per_s):
    fates = worked_off(arrivals(per_s, 0, 20), arrivals(250, 20, 40), pauses=[(35, 35.2)])
    served = [wait for came_at, wait, refused in fates if 10 < came_at < 20 and not refused]
    what_is_left = (1 - per_s * REFUSE_S) / (SERVE_S - REFUSE_S)
    assert max(served) <= timing.SHORT_WAIT_S and len(served) / 10 > 0.95 * what_is_left
    assert not any(refused for came_at, _, refused in fates if came_at > 21)


def test_a_gateway_with_few_open_requests_is_slow_for_another_reason():
    assert not any(refused for *_, refused in worked_off(arrivals(2000, 0, 5), open_requests=31))


def request(body=None):
    body = json.dumps(body or chat_body()).encode()
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)


def connected(gateway):
    return socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port))


@pytest.mark.parametrize("before", [b"", request(), request()[:-10]], ids=["new", "kept", "body"])
async def test_the_wait_in_the_kernel_is_the_gateways(harness, before):
    _, gateway = await harness.pair()
    in_body = before and before != request()
    with connected(gateway) as client:
        client.sendall(before)
        if in_body:
            await eventually(lambda: gateway.relay.open_requests)
        elif before:
            await gateway.record()
        time.sleep(PAUSE_S if not in_body else 0)  # an idle connection waits for nobody
        sent_at = datetime.now(UTC)
        client.sendall(request()[-10:] if in_body else request())
        time.sleep(PAUSE_S)  # it stops the gateway's loop too
        record = await gateway.record()
    assert record.ttft_ms > record.gateway_ms > (PAUSE_S - TICKS_S) * 1000
    before_token = ("upload", "gateway", "wait", "retry", "connect", "upstream_ttft")
    stages = sum(getattr(record, f"{stage}_ms") for stage in before_token)
    assert stages == pytest.approx(record.ttft_ms, abs=0.01)
    if not in_body:
        assert record.upload_ms == 0
        assert (record.started_at - sent_at).total_seconds() > -TICKS_S
        assert record.started_at.timestamp() + record.total_ms / 1000 < time.time() + TICKS_S


async def test_a_handshake_that_waited_to_be_accepted_counts(harness, tmp_path):
    authority = Authority(tmp_path)
    _, gateway = await harness.pair(tls={"cert": authority.cert, "key": authority.key})
    with authority.client().wrap_socket(
        connected(gateway), server_hostname="127.0.0.1", do_handshake_on_connect=False
    ) as client:
        client.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            client.do_handshake()
        time.sleep(PAUSE_S)
        client.setblocking(True)
        await asyncio.to_thread(client.sendall, request())
        assert (await gateway.record()).gateway_ms > (PAUSE_S - TICKS_S) * 1000


async def test_a_pipelined_request_counts_from_the_answer_before_it(harness):
    _, gateway = await harness.pair(streams(PAUSE_S, *chat_stream()))
    with connected(gateway) as client:
        client.sendall(request() * 2)
        first, second = await gateway.record(), await gateway.record()
    assert (second.started_at - first.started_at).total_seconds() > PAUSE_S - TICKS_S


async def test_waiting_connections_are_accepted_in_a_few_turns(harness):
    _, gateway = await harness.pair()
    for _ in range(40):
        harness.enter_context(connected(gateway))
    for _ in range(10):
        await asyncio.sleep(0)
    assert len(gateway.client_connections) == 40


async def test_new_work_gets_a_recorded_503_while_an_open_stream_goes_on(harness, monkeypatch):
    go_on, (first, second, *rest) = asyncio.Event(), chat_stream()
    upstream, gateway = await harness.pair(
        streams(first, second, go_on, *rest), slos={"interactive": {}}
    )
    open_stream = asyncio.create_task(gateway.send())
    await eventually(lambda: upstream.calls)
    monkeypatch.setattr(Overload, "refuses", lambda *_: True)
    reader, writer = await gateway.open(headers=["connection: close"])
    answer = await reader.read()
    writer.close()
    assert answer.startswith(b"HTTP/1.1 503") and b"\r\nretry-after: 1\r\n" in answer
    record = await gateway.record()
    assert (record.outcome, record.error_reason) == ("rejected", "gateway_overloaded")
    assert (record.model, record.transient.slo_met, len(upstream.calls)) == ("m", False, 1)
    assert record.gateway_ms is not None
    assert (await gateway.send(path="/health", method="GET")).status == 200
    go_on.set()
    assert (await open_stream).body.endswith(DONE)
