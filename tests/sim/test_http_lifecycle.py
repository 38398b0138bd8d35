import asyncio
import json

import httpx2
import pytest

from tailgate.sim import Fault
from tailgate.sim.http import running_fleet
from tests.sim.helpers import chat, events

CHAT = "/v1/chat/completions"
ENDLESS = 100_000


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


async def send_raw(replica, *bodies):
    reader, writer = await asyncio.open_connection("127.0.0.1", replica.port)
    for body in bodies:
        data = json.dumps(body)
        writer.write(f"POST {CHAT} HTTP/1.1\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode())
    return reader, writer


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_frees_queued_and_running_work(serve, stream):
    replica, _ = await serve(slots=1)
    _, running = await send_raw(replica, chat(tokens=ENDLESS, stream=stream))
    await until(lambda: replica.stats()[0].generation_tokens)
    _, queued = await send_raw(replica, chat(stream=stream))
    await until(lambda: replica.stats()[0].waiting)
    queued.close()
    await until(lambda: not replica.stats()[0].waiting)
    running.close()
    await until(lambda: not replica.open_connections)
    assert [each.outcome for each in replica.requests.values()] == ["cancelled"] * 2
    assert replica.stats()[0].kv_usage == 0


async def test_a_frozen_replica_is_healthy_and_sends_headers_but_no_token(serve):
    replica, client = await serve()
    freeze = replica.inject("freeze")
    async with client.stream("POST", CHAT, json=chat(stream=True)) as stream:
        assert (stream.status_code, (await client.get("/health")).status_code) == (200, 200)
        await asyncio.sleep(0.02)
        assert replica.requests[stream.headers["x-request-id"]].truth.scheduled_at is None
        replica.lift(freeze)
        assert (await stream.aread()).endswith(b"[DONE]\n\n")


async def test_a_crash_cuts_streams_and_a_start_reopens_the_same_port(serve):
    replica, client = await serve()
    async with client.stream("POST", CHAT, json=chat(tokens=ENDLESS, stream=True)) as stream:
        await replica.crash()
        with pytest.raises(httpx2.TransportError):
            await stream.aread()
    with pytest.raises(httpx2.ConnectError):
        await client.get("/health")
    await replica.start()
    assert (await client.post(CHAT, json=chat())).status_code == 200
    await replica.restart()
    assert replica.stats()[0].generation_tokens == 0


async def test_a_dead_engine_core_is_an_error_event_or_a_500(serve):
    replica, client = await serve()
    calls = [
        asyncio.create_task(client.post(CHAT, json=chat(tokens=ENDLESS, stream=stream)))
        for stream in (True, False)
    ]
    await until(lambda: replica.stats()[0].running == 2)
    replica.inject("core_crash")
    streamed, whole = await asyncio.gather(*calls)
    assert streamed.text.endswith("[DONE]\n\n")
    assert events(streamed.text)[-1] == whole.json()
    assert whole.status_code == 500


async def test_stop_finishes_open_streams_and_refuses_new_connections(serve):
    replica, client = await serve()
    freeze = replica.inject("freeze")
    async with client.stream("POST", CHAT, json=chat(stream=True)) as stream:
        stopping = asyncio.create_task(replica.stop())
        await asyncio.sleep(0)
        with pytest.raises(httpx2.ConnectError):
            await client.get("/health")
        replica.lift(freeze)
        assert (await stream.aread()).endswith(b"[DONE]\n\n")
    await stopping
    assert not replica.engine.up


async def test_a_scheduled_fault_closes_one_port_until_it_is_lifted():
    fault = Fault("crash", replica=1)
    async with (
        running_fleet(2, faults=[fault]) as (healthy, down),
        httpx2.AsyncClient(trust_env=False) as client,
    ):
        assert (await client.get(f"{healthy.url}/version")).json() == {"version": "0.32.0"}
        with pytest.raises(httpx2.ConnectError):
            await client.get(down.url)
        down.lift(fault)
        await asyncio.sleep(0)
        assert (await client.get(f"{down.url}/health")).status_code == 200


async def test_a_rejection_comes_before_the_stream_with_retry_after(serve):
    replica, client = await serve()
    replica.inject("reject:status=529,retry_after=2s")
    answer = await client.post(CHAT, json=chat(stream=True))
    assert (answer.status_code, answer.headers["retry-after"]) == (529, "2")


async def test_a_buffering_hop_sends_its_tokens_in_one_piece(serve):
    replica, _ = await serve()
    replica.inject("buffer:tokens=5")
    reader, writer = await send_raw(replica, chat(tokens=12, stream=True))
    _, _, body = (await reader.readuntil(b"\r\n0\r\n\r\n")).partition(b"\r\n\r\n")
    writer.close()
    assert [piece.count(b'{"content":') for piece in body.split(b"\r\n")[1:6:2]] == [5, 5, 2]


async def test_pipelined_requests_are_answered_in_order_and_garbage_gets_400(serve):
    replica, _ = await serve()
    reader, writer = await send_raw(replica, chat(tokens=9), chat(tokens=1))
    both = await reader.readuntil(b'"completion_tokens":1')
    writer.write(b"not HTTP\r\n\r\n")
    assert b'"completion_tokens":9' in both
    assert b"HTTP/1.1 400" in await reader.read()
    writer.close()
