"""The four tests against the simulator, through the command."""

import asyncio
import json
import re

import pytest

from tailgate.record import COLUMNS
from tests.support.commands import tailgate
from tests.support.events import chat_stream
from tests.support.replayed import growing_conversations, send_original, shared_system_prompts
from tests.support.waiting import eventually

WARM = "--requests 3 --warm --interval 300ms --json"


async def test_cold_never_hits_however_often_it_runs(load, engine):
    for _ in range(2):
        found = (await load("cold", engine, "--requests 4 --json")).json
        assert [record["cached_tokens"] for record in found["records"]] == [0] * 4
        assert (found["misses"]["requests"], found["hit_rate"], found["blend"]) == (4, 0, None)
    first = found["records"][0]
    assert first.keys() - set(COLUMNS) == {"send_error_ms", "gateway_gap_ms", "counted_as"}
    assert (first["outcome"], first["status"], first["output_tokens"]) == ("ok", 200, 8)
    assert 0 < first["ttft_ms"] <= first["total_ms"]
    sent = sum(record["input_tokens"] for record in found["records"])
    assert found["planned"]["input_tokens"] == pytest.approx(sent * 5 / 4, rel=0.01)
    assert found["gateway_gap_ms"] is None


@pytest.mark.parametrize(("route", "api"), [("", "openai"), ("/v1/messages", "anthropic")])
async def test_a_provider_takes_the_requests_and_caches_them(load, provider, route, api):
    found = (await load("cold", provider.url + route, WARM)).json
    assert found["api"] == api
    assert [record["cache"] for record in found["records"]] == ["miss", "hit"] * 3


async def test_through_a_gateway(load, harness, engine):
    gateway = await harness.gateway(engine)
    found = (await load("cold", gateway.url + "/v1", WARM, "--label before")).json
    await eventually(lambda: sum(r.run == "before" for r in gateway.records) == 6)
    theirs = {record.request_id: record for record in gateway.records if record.run == "before"}
    for ours in found["records"]:
        record = theirs[ours["request_id"]]
        assert (record.source, record.replica) == ("load", ours["replica"])
        assert record.cached_tokens == ours["cached_tokens"]
        assert -1 < ours["gateway_gap_ms"] < ours["ttft_ms"] - record.upload_ms
    assert found["gateway_gap_ms"]["p50"] > 0


async def test_ttl_brackets_a_ttl_it_was_not_told(load, harness):
    (replica,) = await harness.simulated(1, cache_ttl_s=1.5, prefill_ms=2)
    found = (await load("ttl", replica, "--intervals 2s,100ms,0.4,2.2s --repeats 2 --json")).json
    assert found["ttl_between_s"] == [0.4, 2]
    assert [row["hits"] for row in found["intervals"]] == [2, 2, 2, 0, 0]
    assert found["hits_told_by"] == "cached_tokens"


async def test_ttl_by_timing(load, harness):
    slow_prefill = {"prefill_ms": 250, "prompt_tokens_details": False}
    (replica,) = await harness.simulated(1, cache_ttl_s=1.5, **slow_prefill)
    found = (await load("ttl", replica, "--intervals 200ms,2s --repeats 1 --json")).json
    assert (found["ttl_between_s"], found["hits_told_by"]) == ([0.2, 2], "timing")
    assert any("told by timing" in warning for warning in found["warnings"])


@pytest.mark.parametrize(
    ("config", "bracket", "words"),
    [
        ({}, [0.05, None], "stays cached for at least 0.05 s"),
        ({"prefix_caching": False}, [None, None], "No cache hit was seen"),
    ],
)
async def test_ttl_claims_no_more_than_it_saw(load, harness, config, bracket, words):
    (replica,) = await harness.simulated(1, prefill_ms=2, **config)
    flags = "--intervals 50ms --repeats 1"
    assert (await load("ttl", replica, flags, "--json")).json["ttl_between_s"] == bracket
    assert words in (await load("ttl", replica, flags)).words


async def test_a_closed_sweep_holds_exactly_so_many_open(load, scripted):
    counts, all_here = [], asyncio.Event()

    async def counting(call):
        counts.append(sum(not post.ended for post in upstream.posts))
        if counts[-1] == 4:
            all_here.set()
        await call.stream(*([all_here] if len(counts) > 9 else []), *chat_stream())

    upstream = await scripted(counting)
    found = (await load("sweep", upstream, "--concurrency 4,1 --requests 8 --json")).json
    assert (max(counts[:9]), max(counts[9:])) == (1, 4)
    assert [(step["concurrency"], step["requests"]) for step in found["steps"]] == [(1, 8), (4, 8)]
    assert any("closed loop" in warning for warning in found["warnings"])


async def test_an_open_sweep_offers_more_than_is_served(load, harness, tmp_path):
    (replica,) = await harness.simulated(1, slots=1, tpot_ms=10, prefill_ms=0)
    flags = "--rates 10,1000 --requests 8 --output-tokens 3 --html", tmp_path / "r.html"
    ran = await load("sweep", replica, *flags)
    served = re.search(r"8 0 1,000 ([\d.]+)", ran.words)[1]
    assert float(served) < 50
    assert "Total time against throughput" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("test", ["cold --interval 200ms", "sweep --rates 5 --requests 500"])
async def test_the_time_limit_holds(load, engine, test):
    name, flags = test.split(" ", 1)
    found = (await load(name, engine, flags, "--duration 500ms --output-tokens 2 --json")).json
    assert 0 < found["requests"] < 12
    assert "reached its time limit" in found["warnings"][0]


async def test_zipf_misses_each_prefix_once(load, provider):
    flags = "--api anthropic --prefixes 3 --zipf 0 --rate 15 --requests 15 --output-tokens 2 --json"
    found = (await load("replay", provider, flags)).json
    assert 3 <= found["misses"]["requests"] <= 6  # a repeat may arrive before its prefix is written
    assert found["chain"]["hit_rate"] == found["hit_share"]
    assert found["hit_rate"] <= found["shared_prefix_rate"] == pytest.approx(0.75)


@pytest.mark.parametrize("workload", [shared_system_prompts, growing_conversations])
async def test_a_replay_from_records_has_the_hit_rate_of_the_original(
    load, harness, tmp_path, workload
):
    fast = {"tpot_ms": 1, "prefill_ms": 1, "answer_tokens": 4}
    gateway = await harness.gateway(*await harness.simulated(1, **fast))
    await send_original(gateway.url, "m", workload, count=60, per_s=60, seed=1)
    await eventually(lambda: len(gateway.records) == 60)
    await gateway.stored(gateway.records[-1].request_id)
    original = list(gateway.records)
    hit_rate = sum(r.cached_tokens for r in original) / sum(r.input_tokens for r in original)

    found = (await load("replay", gateway, "--json --records", tmp_path / "tailgate.db")).json
    assert hit_rate > 0.5
    assert found["original"]["hit_rate"] == pytest.approx(hit_rate, abs=1e-4)
    assert found["hit_rate"] == pytest.approx(hit_rate, abs=0.05)
    original.sort(key=lambda record: record.started_at)
    assert [r["output_tokens"] for r in found["records"]] == [r.output_tokens for r in original]

    # The replay is in the store now, and isn't replayed in its turn.
    await gateway.stored(found["records"][-1]["request_id"])
    tailgate("export", tmp_path / "e.parquet", "--records", tmp_path / "tailgate.db")
    for source in ("tailgate.db", "e.parquet"):
        plan = await load("replay", gateway, "--dry-run --json --records", tmp_path / source)
        assert plan.json["planned"] == found["planned"]


async def test_a_trace_is_bounded_and_says_so(load, engine, tmp_path):
    rows = [(0, [0, 1]), (300, [0, 2]), (400_000, [0, 3])]
    lines = [
        {"timestamp": t, "input_length": 700, "output_length": 2, "hash_ids": i} for t, i in rows
    ]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    ran = await load("replay", engine, "--json --trace", path)
    assert "the first 2 of 3" in ran.err
    assert [record["cached_tokens"] for record in ran.json["records"]] == [0, 512]


async def test_own_prompts_are_sent_and_appear_in_no_output(load, engine, tmp_path):
    system = {"role": "system", "content": "confidential " * 100}
    bodies = [{"messages": [system, {"role": "user", "content": f"q{n}"}]} for n in range(3)]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    flags = "--rate 4 --output-tokens 2 --json --html", tmp_path / "r.html", "--prompts", path
    ran = await load("replay", engine, *flags)
    assert [record["cache"] for record in ran.json["records"]] == ["miss", "hit", "hit"]
    page = (tmp_path / "r.html").read_text()
    assert "confidential" not in ran.out + ran.err + page
    assert len(re.findall('<svg class="chart"', page)) == 4
