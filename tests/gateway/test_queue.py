"""The admission queue, as clients see it."""

import asyncio
import random

import pytest

from tests.support.events import chat_body, chat_stream, token
from tests.support.traffic import ask
from tests.support.upstream import healthy, replies, streams
from tests.support.waiting import eventually


async def occupied(harness, places=1, **routing):
    go_on = asyncio.Event()
    routing = {"max_concurrency": 1} | routing
    upstream, gateway = await harness.pair(
        streams(go_on, *chat_stream()), pool={"routing": routing}
    )
    running = asyncio.gather(*(gateway.send() for _ in range(places)))
    await eventually(lambda: len(upstream.calls) == places)

    async def finish():
        go_on.set()
        await running

    harness.push_async_callback(finish)
    return upstream, gateway, finish


async def test_the_wait_is_ours_in_the_header_the_record_and_the_metrics(harness):
    _, gateway, finish = await occupied(harness)
    waiting = asyncio.create_task(gateway.send())
    await eventually(lambda: gateway.metric("tailgate_queued_requests"))
    await asyncio.sleep(0.1)
    await finish()
    received = await waiting
    _, r = await gateway.record(), await gateway.record()
    assert int(received.headers["x-tailgate-wait-ms"]) == round(r.wait_ms) >= 99
    assert (r.limit, r.mode, r.inflight) == (1, "throughput", 0)
    early = r.upload_ms + r.gateway_ms + r.wait_ms + r.retry_ms + r.connect_ms
    assert r.ttft_ms == pytest.approx(early + r.upstream_ttft_ms, abs=0.01)
    assert await gateway.metric("tailgate_admission_wait_seconds_sum") >= 0.099


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
async def test_a_full_queue_answers_503_with_both_limits(harness, path):
    routing = {"mode": "latency", "max_concurrency": 32, "queue_size": 0}
    _, gateway, _ = await occupied(harness, 4, **routing)
    refused = await gateway.send(path=path)
    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    limits = {"effective_limit": 4, "configured_limit": 32, "mode": "latency"}
    assert refused.json()["error"].items() >= limits.items()
    record = await gateway.record()
    assert (record.outcome, record.error_reason, record.wait_ms) == ("rejected", "queue_full", 0)


async def test_calling_itself_batch_costs_a_request_its_place_in_the_queue(harness):
    _, gateway, finish = await occupied(harness)
    (pool,), waiting = gateway.services.fleet.pools, []
    for told in ("batch", "interactive", "interactive"):
        waiting.append(asyncio.create_task(gateway.send(headers={"x-tailgate-class": told})))
        await eventually(lambda: len(pool.queue) == len(waiting))
    await asyncio.gather(finish(), *waiting)
    served = [(await gateway.record()).request_class for _ in range(4)]
    assert served == ["interactive"] * 3 + ["batch"]


async def test_a_wait_past_the_queue_timeout_is_a_503(harness):
    _, gateway, _ = await occupied(harness, queue_timeout="50ms")
    assert (await gateway.send()).json()["error"]["code"] == "queue_timeout"
    assert (await gateway.record()).wait_ms >= 48


async def test_a_client_that_leaves_the_queue_never_reaches_the_replica(harness):
    upstream, gateway, finish = await occupied(harness)
    _, writer = await gateway.open()
    await eventually(lambda: gateway.metric("tailgate_queued_requests"))
    writer.close()
    record = await gateway.record()
    assert (record.outcome, record.attempts, record.replica) == ("cancelled", 0, None)
    await finish()
    await gateway.assert_nothing_left()
    assert (len(upstream.calls), len(gateway.records)) == (1, 2)


async def test_llamacpps_stated_slots_move_its_queue_into_the_gateway(harness):
    upstream = await harness.upstream(engine="llamacpp")
    upstream.pages["/props"] = {"total_slots": 3, "build_info": "b1"}
    gateway = await harness.gateway(upstream)
    await gateway.send()
    record = await gateway.record()
    assert (record.limit, record.replica_labels) == (3, {"engine_version": "b1"})


async def test_vllms_slots_are_inferred_and_its_queue_becomes_ours(harness):
    (engine,) = await harness.simulated(1, slots=2, tpot_ms=20)
    gateway = await harness.gateway(engine)
    clients = [await gateway.open(ask(str(n), tokens=5000)) for n in range(3)]
    await gateway.until_replicas("limit", {engine.name: 2})
    clients.append(await gateway.open(ask("late")))
    await eventually(lambda: gateway.metric("tailgate_queued_requests"))
    for _, writer in clients:
        writer.close()


@pytest.mark.parametrize("seed", range(3))
async def test_after_any_mix_of_cancels_timeouts_and_failures_nothing_is_left(harness, seed):
    draw = random.Random(seed)
    handlers = [
        *(healthy, healthy, replies({}, 503), replies({}, 429), replies({}, 400)),
        *(streams(then="hang"), streams(token(), then="hang"), streams(token(), then="reset")),
        *(streams(then="close"), lambda call: call.hang()),
    ]
    upstreams = [
        await harness.upstream(lambda call: draw.choice(handlers)(call), engine="vllm")
        for _ in range(4)
    ]
    routing = {"max_concurrency": 3, "queue_size": 20, "queue_timeout": "150ms"}
    pools = [
        {"replicas": [u.url for u in upstreams[:3]], "routing": routing, "models": ["m"]},
        {"name": "spare", "replicas": [upstreams[3].url], "routing": routing},
    ]
    pools[0]["fallback"] = {"pool": "spare"}
    timeouts = {"first_token": "40ms", "idle": "40ms", "response": "300ms"}
    gateway = await harness.gateway(pools=pools, timeouts=timeouts)

    async def client(number):
        await asyncio.sleep(draw.random())
        reader, writer = await gateway.open(
            chat_body(number % 3 > 0), headers=["connection: close"]
        )
        if number % 2:
            await asyncio.sleep(draw.random() / 10)
        else:
            await reader.read()
        writer.close()

    await asyncio.gather(*map(client, range(200)))
    await eventually(lambda: len(gateway.records) == 200)
    await gateway.assert_nothing_left()
    assert len({record.outcome for record in gateway.records}) >= 5
    assert "internal_error" not in {record.error_reason for record in gateway.records}
