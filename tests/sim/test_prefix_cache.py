import json

import pytest
from pytest import approx

from tailgate.sim import EngineConfig, Prompt, Request, VirtualClock, make_engines
from tests.sim.helpers import blocks, complete, plain_engine, send, shared_file


def cache_truth(engine, prompt, **fields):
    truth = complete(engine, prompt, 1, **fields).truth
    return truth.cached_tokens, truth.miss_reason, truth.lost_tokens


def test_a_hit_saves_the_prefill_of_its_blocks():
    engine = plain_engine()
    miss, hit = (complete(engine, blocks(*range(100))).truth for _ in range(2))
    assert (miss.cached_tokens, miss.miss_reason, miss.cache_write_tokens) == (
        0,
        "never_held",
        1000,
    )
    assert (hit.cached_tokens, hit.miss_reason, hit.cache_write_tokens) == (1000, None, 0)
    assert miss.prefill_s - hit.prefill_s == approx(0.100)


def test_a_hit_ends_at_the_first_difference():
    engine = plain_engine()
    complete(engine, blocks(1, 2, 3, 4))
    assert cache_truth(engine, blocks(1, 2, 9, 4)) == (20, "never_held", 0)


def test_the_last_token_is_always_computed():
    engine, prompt = plain_engine(), Prompt.from_text("x" * 120, 10)
    complete(engine, prompt)
    assert cache_truth(engine, prompt) == (20, None, 0)


def test_running_requests_hold_a_shared_prefix_once():
    engine = plain_engine(kv_tokens=1000)
    for _ in range(5):
        send(engine, blocks(*range(50)), 5)
    engine.clock.run(until=0.07)
    (stats,) = engine.stats()
    assert (stats.running, stats.kv_usage) == (5, approx(0.55))


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    engine = plain_engine(kv_tokens=100)
    for prompt in (blocks(1, 2, 3), blocks(4, 5, 6), blocks(1, 2, 3), blocks(7, 8, 9, 10, 11)):
        complete(engine, prompt, 1)
    assert cache_truth(engine, blocks(1, 2, 3)) == (30, None, 0)
    assert cache_truth(engine, blocks(4, 5, 6)) == (10, "evicted", 20)


def test_use_renews_the_ttl_and_idleness_ends_it():
    engine, prompt = plain_engine(cache_ttl_s=60), blocks(1, 2)
    complete(engine, prompt)
    assert cache_truth(engine, prompt, at=59) == (20, None, 0)
    assert cache_truth(engine, prompt, at=118) == (20, None, 0)
    assert cache_truth(engine, prompt, at=179) == (0, "expired", 20)


def test_a_restart_loses_the_cache():
    engine = plain_engine()
    complete(engine, blocks(1, 2))
    engine.crash()
    engine.start()
    assert cache_truth(engine, blocks(1, 2, 3)) == (0, "restarted", 20)


def test_each_rank_has_its_own_cache():
    engine = plain_engine(ranks=2)
    complete(engine, blocks(1, 2), rank=0)
    assert cache_truth(engine, blocks(1, 2), rank=1) == (0, "never_held", 0)


@pytest.mark.parametrize(
    ("settings", "prompt", "reason"),
    [
        ({"prefix_caching": False}, blocks(1, 2), "disabled"),
        ({}, Prompt.from_text("short", 10), "too_short"),
        ({}, Prompt(100), "never_held"),
    ],
)
def test_prompts_that_never_hit(settings, prompt, reason):
    engine = plain_engine(**settings)
    complete(engine, prompt)
    assert cache_truth(engine, prompt) == (0, reason, 0)


@pytest.mark.parametrize(("block_size", "shared"), [(16, 64), (512, 2), (1000, 1)])
def test_trace_ids_share_their_tokens_at_any_block_size(block_size, shared):
    one, other = (Prompt.from_ids(ids, 2048, block_size) for ids in ([0, 1, 2, 4], [0, 1, 3, 4]))
    assert set(one.blocks) & set(other.blocks) == set(one.blocks[:shared])


def test_an_ample_cache_reaches_the_mooncake_traces_known_ceiling():
    lines = shared_file("traces/mooncake_conversation.jsonl").read_text().splitlines()
    clock = VirtualClock()
    (engine,) = make_engines(clock, 1, EngineConfig.flat(prefix_caching=True, block_size=512))
    for row in map(json.loads, lines):
        prompt = Prompt.from_ids(row["hash_ids"], row["input_length"], 512)
        clock.call_at(row["timestamp"] / 1e3, engine.submit, Request(prompt, row["output_length"]))
    clock.run()
    (stats,) = engine.stats()
    assert stats.queue_time_count == 12_031
    assert stats.prefix_cache_hits / stats.prefix_cache_queries == approx(0.374, abs=0.002)
