"""Two llama.cpp servers, or two ranks of vLLM, behind one gateway."""

import asyncio
import json
from asyncio import to_thread

import pytest

from tests.real.engines import MODEL, LlamaCpp, Vllm
from tests.support.harness import write_settings
from tests.support.traffic import ask, traffic
from tests.support.waiting import eventually

pytestmark = pytest.mark.real
on_llamacpp = pytest.mark.only_on("llamacpp")
TOPICS = ("rivers", "bread", "chess", "trains")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    with LlamaCpp(folder) as first, LlamaCpp(folder) as second:
        yield first, second


async def serve(harness, engines, **settings):
    gateway = await harness.process("--config", write_settings(harness.folder, engines, **settings))
    await gateway.until_replicas("state", {engine.name: "healthy" for engine in engines})
    return gateway


async def assert_turns_stay_where_they_are_cached(gateway, sentences):
    """Conversations take turns, so that no rotation could keep them in place by chance."""
    bodies = {
        topic: ask(f"Notes on {topic}. " + f"Say more about {topic}. " * sentences, 2, model=MODEL)
        for topic in TOPICS[:3]
    }
    for turn in range(3):
        for topic, body in bodies.items():
            await gateway.send(body, headers={"x-request-id": topic})
            body["messages"] += [
                {"role": "assistant", "content": "Yes."},
                {"role": "user", "content": f"Go on, part {turn}."},
            ]
    for topic in bodies:
        first, *later = await gateway.stored(topic, 3)
        assert (first["cache"], first["miss_reason"]) == ("miss", "first_seen")
        for record in later:
            assert (record["replica"], record["cache"]) == (first["replica"], "hit")
            assert record["cached_tokens"] > first["input_tokens"] / 2


@on_llamacpp
async def test_turns_stay_where_they_are_cached(harness, servers):
    await assert_turns_stay_where_they_are_cached(await serve(harness, servers), sentences=30)


@on_llamacpp
@pytest.mark.quiet
async def test_its_slots_are_detected_so_the_wait_shows_as_ours(harness, servers):
    gateway = await serve(harness, servers[:1])
    body, headers = ask("Count.", 12, model=MODEL), {"x-request-id": "r"}
    await asyncio.gather(*(gateway.send(body, headers=headers) for _ in range(4)))
    records = await gateway.stored("r", 4)
    assert {record["limit"] for record in records} == {2}
    assert sum(record["wait_ms"] > 0 for record in records) == 2
    assert max(record["inflight"] for record in records) == 1


async def lose_one(gateway, victim, survivor, strike, recover):
    """Only what the victim had begun to answer is lost, and it gets traffic again afterwards."""
    body = ask("Count.", 1500, model=MODEL)
    headers = [f"x-tailgate-replica: {victim}", "content-type: application/json"]
    reader, writer = await gateway.open(body, headers=headers)
    await asyncio.wait_for(reader.readuntil(b'"content"'), 90)
    async with traffic(gateway, clients=3, tokens=2, model=MODEL) as load:
        await load.until_served_by(victim, survivor)
        strike()
        last_event = (await asyncio.wait_for(reader.read(), 90)).rpartition(b"data: ")[2]
        assert "tailgate:" in json.loads(last_event.partition(b"\n")[0])["error"]["message"]
        await load.go_on(4)
        assert set(await load.go_on(4)) == {survivor}
        await to_thread(recover)
        await load.until_served_by(victim)
    writer.close()
    assert len(load.failed) <= 1  # the victim's other slot
    assert all(r.broken and r.headers["x-tailgate-replica"] == victim for r in load.failed)


@on_llamacpp
async def test_kill_9_under_traffic(harness, servers):
    victim, survivor = servers
    gateway = await serve(harness, servers, pool={"routing": {"policy": "round_robin"}})
    await lose_one(gateway, victim.name, survivor.name, victim.kill, victim.start)
    await eventually(lambda: f"{victim.name}: restarted" in gateway.err)


@on_llamacpp
async def test_sigstop_under_traffic(harness, servers):
    victim, survivor = servers
    settings = {"pool": {"routing": {"policy": "round_robin"}}, "timeouts": {"frozen": "3s"}}
    gateway = await serve(harness, servers, **settings)
    await lose_one(gateway, victim.name, survivor.name, victim.freeze, victim.thaw)
    assert f"{victim.name}: ejected: frozen" in gateway.err


@pytest.mark.only_on("vllm")
@pytest.mark.timeout(900)
async def test_two_ranks_are_two_replicas_and_a_frozen_one_is_ejected(harness):
    engine = harness.enter_context(Vllm(harness.folder, ranks=2))
    config = write_settings(harness.folder, [engine], timeouts={"frozen": "8s"})
    gateway = await harness.process("--config", config)
    names = [f"{engine.name}/{rank}" for rank in range(2)]
    await gateway.until_replicas("state", dict.fromkeys(names, "healthy"), seconds=120)
    await assert_turns_stay_where_they_are_cached(gateway, sentences=60)

    body = ask("A prompt for one rank only. " * 50, 2, model=MODEL)
    for name in (names[1], names[1], names[0]):
        await gateway.send(body, headers={"x-tailgate-replica": name, "x-request-id": "pinned"})
    reasons = [r["miss_reason"] or r["cache"] for r in await gateway.stored("pinned", 3)]
    assert reasons == ["first_seen", "hit", "other_replica"]

    await lose_one(gateway, names[1], names[0], lambda: engine.freeze(1), lambda: engine.thaw(1))
    assert f"{names[1]}: ejected: frozen" in gateway.err
