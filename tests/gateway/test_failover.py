"""Replicas that restart, die and freeze under traffic."""

import asyncio

import pytest

from tests.support.events import chat_body, completion
from tests.support.traffic import ask, traffic
from tests.support.upstream import healthy, replies, streams
from tests.support.waiting import eventually

ROUND_ROBIN = {"routing": {"policy": "round_robin"}}


async def test_a_rolling_restart_of_all_replicas_fails_no_request(harness):
    engines = await harness.simulated(3)
    gateway = await harness.gateway(*engines)
    async with traffic(gateway) as load:
        for engine in engines:
            await load.until_served_by(engine.name)
            await engine.stop()
            await load.go_on(30)
            await engine.start()
        await load.until_served_by(engines[-1].name)
    assert load.failed == []
    await eventually(lambda: len({name for _, name, _ in gateway.happened("restarted")}) == 3)
    await gateway.assert_nothing_left()


@pytest.mark.parametrize("fault", ["crash", "core_crash"])
async def test_killing_one_loses_only_the_streams_it_had_begun_each_visibly(harness, fault):
    victim, survivor = await harness.simulated(2, slots=5)
    gateway = await harness.gateway(victim, survivor, pool=ROUND_ROBIN)
    victim.inject("slow:factor=100")
    begun = [asyncio.create_task(gateway.send(ask(str(n), tokens=300))) for n in range(10)]
    await eventually(
        lambda: sum(bool(r.truth.generated_tokens) for r in victim.requests.values()) == 5
    )
    # More than the retry budget allows at once, in the engine's queue.
    queued = [asyncio.create_task(gateway.send(ask(str(n), tokens=2))) for n in range(80)]
    await eventually(lambda: len(victim.requests) == 45)
    victim.inject(fault)
    assert [(r.status, r.broken) for r in await asyncio.gather(*queued)] == [(200, False)] * 80
    for received in await asyncio.gather(*begun):
        lost = received.headers["x-tailgate-replica"] == victim.name
        assert (b'"error"' in received.body, received.broken) == (lost, lost and fault == "crash")
    await gateway.assert_nothing_left()
    assert [record.outcome for record in gateway.records].count("ok") == 85


async def test_18_a_frozen_replica_is_named_and_only_a_token_readmits_it(harness):
    frozen, well = await harness.simulated(2)
    gateway = await harness.gateway(frozen, well, pool=ROUND_ROBIN, timeouts={"frozen": "1s"})
    begun = asyncio.create_task(
        gateway.send(ask("long", tokens=100_000), headers={"x-tailgate-replica": frozen.name})
    )
    await eventually(lambda: any(a.timer.chunks for a in gateway.relay.attempts_under_way()))
    freeze = frozen.inject("freeze")
    async with traffic(gateway) as load:
        await gateway.until_replicas("state", {frozen.name: "ejected", well.name: "healthy"})
        assert gateway.happened("ejected") == [("ejected", frozen.name, "frozen")]
        received = await begun
        assert received.broken
        assert f"replica {frozen.name} is frozen".encode() in received.body

        await asyncio.sleep(2.5)  # long enough for /health to pass twice
        assert (await gateway.http.get(f"{frozen.url}/health")).status_code == 200
        assert set(await load.go_on(20)) == {well.name}
        frozen.lift(freeze)
        await load.until_served_by(frozen.name)
    assert load.failed == []
    reasons = {(f.replica, f.reason) for r in gateway.records for f in r.failed_attempts}
    assert reasons == {(frozen.name, "replica_frozen")}


async def test_long_unstreamed_answers_are_no_freeze_while_the_counter_moves(harness):
    engines = await harness.simulated(2, slots=1, tpot_ms=10)
    gateway = await harness.gateway(*engines, timeouts={"frozen": "200ms"})
    assert (await gateway.send(ask("a", tokens=400, stream=False))).status == 200
    assert gateway.happened("ejected", "failing") == []
    assert (await gateway.record()).attempts == 1


async def test_a_replica_that_only_fails_is_ejected_until_a_probe_gets_a_token(harness):
    broken, well = await harness.upstream(replies({}, 500)), await harness.upstream()
    broken.pages["/v1/chat/completions"] = replies({}, 500)
    gateway = await harness.gateway(broken, well, pool=ROUND_ROBIN)
    async with traffic(gateway, clients=1) as load:
        await gateway.until_replicas("reason", {broken.name: "errors", well.name: None})
        await load.go_on(1)
        assert set(await load.go_on(10)) == {well.name}
        broken.handler, broken.pages["/v1/chat/completions"] = healthy, completion()
        await load.until_served_by(broken.name)


@pytest.mark.parametrize(
    ("handler", "body", "probed"),
    [
        (replies({}, 500), b"{not json", False),
        (replies({}, 400), chat_body(), False),
        (replies({}, 429), chat_body(), False),
        (replies({}, 500), chat_body(), True),
    ],
)
async def test_a_callers_mistakes_eject_nobody(harness, handler, body, probed):
    upstreams = [await harness.upstream(handler) for _ in range(2)]
    for upstream in upstreams:
        upstream.pages["/v1/chat/completions"] = completion()
    gateway = await harness.gateway(*upstreams, pool=ROUND_ROBIN)
    for _ in range(20):
        await gateway.send(body)

    def was_probed():
        return any(call.method == "POST" for upstream in upstreams for call in upstream.probes)

    await (eventually(was_probed) if probed else asyncio.sleep(0.6))
    await asyncio.sleep(0.1)
    assert (was_probed(), gateway.happened("ejected", "failing")) == (probed, [])


async def test_a_replica_that_is_loading_gets_traffic_once_its_health_passes(harness):
    loading, ready = await harness.upstream(), await harness.upstream()
    loading.pages["/health"] = replies({}, 503)
    gateway = await harness.gateway(loading, ready, pool=ROUND_ROBIN)
    async with traffic(gateway, clients=1) as load:
        assert set(await load.go_on(10)) == {ready.name}
        loading.pages["/health"] = b""
        await load.until_served_by(loading.name)


async def test_if_none_is_healthy_all_are_tried(harness):
    upstream = await harness.upstream()
    upstream.pages["/health"] = replies({}, 500)
    gateway = await harness.gateway(upstream)
    assert not (await gateway.replicas())[upstream.name]["healthy"]
    assert gateway.happened("failing") == [("failing", upstream.name, "status_500")]
    assert (await gateway.send()).status == 200


async def test_a_retry_goes_where_the_prompt_is_warm(harness):
    upstreams = [await harness.upstream() for _ in range(5)]
    gateway = await harness.gateway(*upstreams)
    for first, second in ((0, 3), (4, 1)):
        body = ask(f"conversation {first} " * 2000)
        for warm in (first, second):
            await gateway.send(body, headers={"x-tailgate-replica": upstreams[warm].name})
        for warm in (first, second):
            upstreams[warm].handler = streams(then="close")
        await gateway.send(body)
        await gateway.assert_nothing_left()
        tried = {failed.replica for failed in gateway.records[-1].failed_attempts}
        assert tried == {upstreams[first].name, upstreams[second].name}


async def test_one_odd_answer_does_not_end_the_probing(harness):
    upstream = await harness.upstream(engine="vllm")
    pages = {"/health": b"", "/metrics": b"vllm:num_requests_running 1\n"}
    upstream.pages |= pages
    gateway = await harness.gateway(upstream)
    await gateway.until_replicas("engine_running", {upstream.name: 1})
    upstream.pages |= dict.fromkeys(pages, replies({}, 429))
    upstream.probes.clear()
    await eventually(lambda: set(pages) <= {call.target for call in upstream.probes})
    upstream.pages["/metrics"] = b"vllm:num_requests_running 2\n"
    await gateway.until_replicas("engine_running", {upstream.name: 2})
    upstream.pages["/health"] = replies({}, 503)
    await gateway.until_replicas("state", {upstream.name: "down"})


async def test_not_ready_until_discovery_has_answered(harness):
    api = await harness.upstream(replies({}, 403))
    discovery = {"kubernetes": {"service": "s", "namespace": "n", "api_url": api.url}}
    gateway = await harness.gateway(pool={"discovery": discovery})
    assert (await gateway.admin("/readyz")).status_code == 503
    assert (await gateway.send()).json()["error"]["code"] == "no_replica"
