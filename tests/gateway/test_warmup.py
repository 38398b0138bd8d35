"""A pool's `warmup`."""

import json

import pytest
import yaml

from tailgate.config import ConfigError, Sources
from tailgate.runtime.wiring import checked_settings
from tests.support.events import CHAT
from tests.support.harness import write_settings
from tests.support.provider import simulated_provider
from tests.support.traffic import ask, traffic
from tests.support.waiting import eventually, free_port
from tests.support.warming import SYSTEM, warmup_file

IN_TURN = {"policy": "round_robin"}


async def warmed(harness, replicas, **settings):
    pool = {"warmup": warmup_file(harness.folder), "routing": IN_TURN}
    gateway = await harness.gateway(*replicas, pool=pool, **settings)
    await gateway.until_replicas("warmup", {replica.name: "done" for replica in replicas})
    return gateway


def add_replica(gateway, replica):
    settings = yaml.safe_load(gateway.config.read_text())
    settings["pools"][0]["replicas"].append(replica.url)
    gateway.config.write_text(yaml.safe_dump(settings))
    gateway.wiring.reload()


async def test_each_replicas_first_request_hits_and_the_router_knows(harness):
    replicas = await harness.simulated(2)
    gateway = await warmed(harness, replicas, slos={"interactive": {}})
    warmups = [await gateway.record() for _ in replicas]
    assert {(r.source, r.outcome, r.cache, r.output_tokens) for r in warmups} == {
        ("warmup", "ok", "miss", 1)
    }
    for _ in replicas:
        await gateway.send(ask("A question", system=SYSTEM))
    firsts = [await gateway.record() for _ in replicas]
    assert {(r.replica, r.cache) for r in firsts} == {(r.name, "hit") for r in replicas}
    assert {r.template for r in firsts} == {warmups[0].template}
    tracker = gateway.services.fleet.pools[0].tracker
    known = tracker.warm(tracker.read("m", [("system", [SYSTEM.encode()])]), 0)
    assert len(known) == len(gateway.happened("warmed")) == 2
    assert await gateway.metric("tailgate_slo_requests_total") == 2
    assert "SECRET" not in str(await gateway.stored(warmups[0].record_id)) + str(gateway.events)


async def test_a_new_replica_gets_no_traffic_until_it_is_warm(harness):
    old, new = await harness.simulated(2)
    gateway = await warmed(harness, [old])
    freeze = new.inject("freeze")
    add_replica(gateway, new)
    await gateway.until_replicas("state", {old.name: "healthy", new.name: "warming"})
    async with traffic(gateway, clients=2) as load:
        assert set(await load.go_on(10)) == {old.name}
        new.lift(freeze)
        await load.until_served_by(new.name)


async def test_a_restarted_replica_is_warmed_before_its_first_request(harness):
    steady, restarting = replicas = await harness.simulated(2)
    gateway = await warmed(harness, replicas)
    await restarting.crash()
    await gateway.until_replicas("state", {steady.name: "healthy", restarting.name: "down"})
    since = len(gateway.records)
    async with traffic(gateway, clients=3, system=SYSTEM) as load:
        await restarting.start()
        await load.until_served_by(restarting.name)
    warmup, *served = [r for r in gateway.records[since:] if r.replica == restarting.name]
    assert warmup.source == "warmup"
    assert {(r.source, r.cache) for r in served} == {("gateway", "hit")}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("freeze", "not done within timeouts.warmup"), ("reject:status=400", "line 1: status 400")],
)
async def test_a_warmup_that_hangs_or_fails_lets_the_replica_in(harness, fault, reason):
    (replica,) = await harness.simulated(1)
    fault = replica.inject(fault)
    pool = {"warmup": warmup_file(harness.folder), "timeouts": {"warmup": 1}}
    gateway = await harness.gateway(replica, pool=pool)
    ((_, _, why),) = await eventually(lambda: gateway.happened("warmup_failed"))
    assert why.startswith(reason)
    replica.lift(fault)
    status = (await gateway.replicas())[replica.name]
    assert (status["state"], status["warmup"], gateway.inflight) == ("healthy", "failed", 0)


async def test_a_pool_whose_replicas_all_warm_still_serves(harness):
    hanging = await harness.upstream()
    hanging.pages[CHAT] = lambda call: call.hang()
    pool = {"warmup": warmup_file(harness.folder), "replicas": [f"http://127.0.0.1:{free_port()}"]}
    gateway = await harness.gateway(pool=pool)
    add_replica(gateway, hanging)
    await eventually(lambda: gateway.happened("warming"))
    assert (await gateway.send(ask("Hi", stream=False))).status == 200
    assert [r["state"] for r in (await gateway.replicas()).values()] == ["down", "warming"]


async def test_a_provider_is_warmed_in_its_own_dialect_if_its_pool_asks(harness):
    provider = await simulated_provider(harness, min_cache_tokens=100)
    marked = {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}
    body = {"system": [marked], "messages": [{"role": "user", "content": "Hi"}]}
    (path := harness.folder / "claude.json").write_text(json.dumps(body))
    pool = {"engine": "provider", "models": ["m"], "warmup": str(path)}
    record = await (await harness.gateway(provider, pool=pool)).record()
    assert (record.dialect, record.model, record.cache_write_tokens) == ("anthropic", "m", 502)


def test_a_bad_line_stops_the_start_and_an_empty_setting_does_not(tmp_path):
    def settings_with(warmup):
        path = write_settings(tmp_path, ["http://127.0.0.1:1"], pool={"warmup": warmup})
        return checked_settings(Sources(path, environ={}))[0]

    (bad := tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": "SECRET')
    with pytest.raises(
        ConfigError, match=r"pools\[0\].warmup: .*bad.jsonl, line 2: is not"
    ) as raised:
        settings_with(str(bad))
    assert "SECRET" not in str(raised.value)
    assert [settings_with(empty).pools[0].warmup for empty in ("", [], None)] == [None] * 3
    assert "SECRET" not in repr(settings_with(warmup_file(tmp_path)))


async def test_a_warming_replica_serves_a_model_that_no_warm_one_has(harness):
    old, new = await harness.upstream(), await harness.upstream(models=("other",))
    old.pages[CHAT] = {"choices": []}
    new.pages[CHAT] = lambda call: call.hang()
    (path := harness.folder / "any.jsonl").write_text('{"messages": [{"role": "user"}]}')
    gateway = await harness.gateway(old, pool={"warmup": str(path)})
    await gateway.until_replicas("warmup", {old.name: "done"})
    add_replica(gateway, new)
    await gateway.until_replicas("models", {old.name: ["m"], new.name: ["other"]})
    await gateway.until_replicas("state", {old.name: "healthy", new.name: "warming"})
    await gateway.send(ask("Hi") | {"model": "other"})
    assert (len(old.calls), len(new.calls)) == (0, 1)
