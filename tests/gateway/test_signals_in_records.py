"""What the engines and the prompt's fingerprints add to records and metrics."""

import asyncio
import random

import pytest

from tests.support.harness import samples
from tests.support.process import run
from tests.support.traffic import ask, traffic
from tests.support.waiting import eventually

WORDS = ["loan", "rate", "term", "fee", "card", "limit", "risk", "audit", "fraud", "ledger"]


def prose(seed, words=1500):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


async def test_the_replicas_state_at_dispatch_and_over_the_request(harness):
    (engine,) = await harness.simulated(1, kv_tokens=1600, tpot_ms=8, max_model_len=1500)
    exporter = await harness.upstream()
    exporter.pages["/metrics"] = b'DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="node-7"} 85\n'
    pool = {"dcgm": {"urls": [f"{exporter.url}/metrics"]}, "api_key_env": "KEY"}
    pool["replicas"] = [{"url": engine.url, "name": "a", "labels": {"node": "node-7"}}]
    gateway = await harness.gateway(pool=pool, environ={"KEY": "sk-pool"})
    others = [await gateway.open(ask(prose(n, 300), tokens=1000)) for n in range(2)]
    await gateway.until_replicas("engine_running", {"a": 2})
    await gateway.send(ask("mine", tokens=400), headers={"x-request-id": "mine"})
    (r,) = await gateway.stored("mine")
    assert (r["inflight"], r["engine_running"], r["engine_waiting"]) == (2, 2, 0)
    assert 0 < r["kv_usage"] < r["kv_usage_max"] <= 1
    assert r["replica_preemptions"] >= 1
    assert r["engine_waiting_max"] >= 1
    assert r["gpu_usage"] == 0.85
    assert 0 < r["signals_age_ms"] / 1000 <= r["replica_age_s"] + 0.1 < 60
    assert r["replica_labels"].items() >= {"node": "node-7", "kv_capacity": "1600"}.items()
    assert await gateway.metric("tailgate_engine_preemptions_total", replica="a") >= 1
    assert await gateway.metric("tailgate_gpu_usage_ratio", replica="a") == 0.85
    assert "authorization" not in exporter.probes[0].headers
    for _, writer in others:
        writer.close()


async def test_without_signals_the_snapshot_is_null(harness):
    _, gateway = await harness.pair()
    await gateway.send()
    r = await gateway.record()
    assert (r.engine_running, r.kv_usage, r.signals_age_ms, r.replica_preemptions) == (None,) * 4


async def test_data_parallel_ranks_become_replicas(harness):
    (engine,) = await harness.simulated(1, ranks=2)
    gateway = await harness.gateway(engine, pool={"routing": {"policy": "round_robin"}})
    names = [f"{engine.name}/{rank}" for rank in range(2)]
    async with traffic(gateway, clients=2) as load:
        await gateway.until_replicas("state", dict.fromkeys(names, "healthy"))
        await load.until_served_by(*names)
    assert load.failed == []
    await gateway.assert_nothing_left()
    ranked = [record for record in gateway.records if record.replica in names]
    for record in ranked:
        assert engine.requests[record.request_id].truth.rank == int(record.replica_labels["rank"])
    for _ in range(2):
        received = await gateway.send(headers={"x-data-parallel-rank": "1"})
        assert received.headers["x-tailgate-replica"] == names[1]


async def test_ranks_that_cannot_be_pinned_stay_one_replica_with_summed_signals(harness):
    upstream = await harness.upstream(engine="vllm")
    upstream.pages["/metrics"] = b"".join(
        b'vllm:num_requests_running{engine="%d"} %d\n' % (rank, rank + 2) for rank in range(2)
    )
    upstream.pages["/v1/chat/completions"] = upstream.pages["/v1/completions"] = {"choices": []}
    gateway = await harness.gateway(upstream)
    await eventually(lambda: sum(call.method == "POST" for call in upstream.probes) == 2)
    await asyncio.sleep(0.1)
    await gateway.until_replicas("engine_running", {upstream.name: 5})


async def test_a_drifting_system_prompt_is_one_template_and_its_change_is_located(harness):
    (engine,) = await harness.simulated(1)
    gateway = await harness.gateway(engine)
    for minute in range(10, 30):
        system = f"{prose(1, 22)[:110]:<110} time 10:{minute} {prose(2)}"
        await gateway.send(ask(f"question {minute}", system=system))
    first, *rest = [await gateway.record() for _ in range(20)]
    assert (first.cache, first.miss_reason) == ("miss", "first_seen")
    assert {(r.template, r.miss_reason, r.changed_part) for r in rest} == {
        (first.template, "prefix_changed", "system")
    }
    assert rest[-1].changed_offset == pytest.approx(120, abs=40)
    assert 0 < len(first.prefix) <= 32
    misses = samples(await gateway.metrics(), "tailgate_template_cache_misses_total")
    counted = {(s.labels["template"], s.labels["reason"]): s.value for s in misses}
    assert counted == {(first.template, "first_seen"): 1, (first.template, "prefix_changed"): 19}
    await gateway.stored(rest[-1].record_id)
    explained = await run(harness.folder, "explain", rest[-1].record_id)
    assert "miss: prefix_changed (system prompt, about 1" in explained.out


async def test_hits_and_misses_elsewhere_and_after_a_restart(harness):
    first, second = await harness.simulated(2)
    gateway = await harness.gateway(first, second)

    async def reason_on(engine, **headers):
        headers |= {"x-tailgate-replica": engine.name, "x-tailgate-template": "loans"}
        await gateway.send(ask("q", system=prose(3)), headers=headers)
        record = await gateway.record()
        return record.miss_reason or record.cache

    seen = [await reason_on(engine) for engine in (first, first, second)]
    assert seen == ["first_seen", "hit", "other_replica"]
    await eventually(lambda: all(r.signals for r in gateway.services.fleet.pools[0].replicas))
    for engine in (first, second):
        await engine.restart()
    await eventually(lambda: len(gateway.happened("restarted")) == 2)
    assert await reason_on(first, **gateway.as_source("load")) == "replica_restarted"
    assert await gateway.metric("tailgate_template_requests_total", template="loans") == 3
    cached = await gateway.metric("tailgate_template_cached_tokens_total", template="loans")
    assert cached == gateway.records[1].cached_tokens


async def test_13_conversations_that_share_a_system_prompt_spread_and_stay(harness):
    engines = await harness.simulated(4, tpot_ms=5)
    gateway = await harness.gateway(*engines)

    async def conversation(number):
        body, homes = ask(prose(100 + number, 200), tokens=20, system=prose(0, 3000)), []
        for turn in range(4):
            homes.append((await gateway.send(body)).headers["x-tailgate-replica"])
            body["messages"] += [
                {"role": "assistant", "content": prose(f"{number} {turn}", 200)},
                {"role": "user", "content": "and then?"},
            ]
        return homes

    everyone = await asyncio.gather(*map(conversation, range(40)))
    firsts = [homes[0] for homes in everyone]
    assert all(4 <= firsts.count(engine.name) <= 16 for engine in engines)
    stays = [homes[turn] == homes[turn - 1] for homes in everyone for turn in (1, 2, 3)]
    assert sum(stays) >= 0.9 * len(stays)
