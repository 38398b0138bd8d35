import pytest

from tailgate.config import ConfigError
from tailgate.runtime.warm import Answered, Counters, judge
from tests.prefix.support import prose
from tests.support.commands import tailgate_in_thread
from tests.support.events import CHAT
from tests.support.harness import write_settings
from tests.support.provider import simulated_provider
from tests.support.traffic import ask
from tests.support.upstream import replies
from tests.support.waiting import free_port
from tests.support.warming import SYSTEM, warmup_file


async def warm(*arguments, env=None):
    result = await tailgate_in_thread("warm", *arguments, env=env, raising=True)
    assert "SECRET" not in result.text
    return result


def results(finished):
    return [(r["result"], r["evidence"]) for r in finished.json["replicas"]]


def through(gateway):
    return "--url", gateway.url + "/v1", "--admin-url", gateway.admin_url


async def test_it_warms_every_replica_through_a_guarded_gateway(harness):
    replicas = await harness.simulated(2)
    env = {"KEY": "k1", "TOKEN": "t1"}
    guards = {"client_keys_env": "KEY", "admin_token_env": "TOKEN"}
    gateway = await harness.gateway(*replicas, environ=env, **guards)
    command = [warmup_file(harness.folder), *through(gateway)]
    for flag, variable in (("--admin-token-env", "TOKEN"), ("--api-key-env", "KEY")):
        refused = await warm(*command, env=env)
        assert (refused.code, flag in refused.text) == (1, True)
        command += [flag, variable]
    finished = await warm(*command, env=env)
    assert (finished.code, finished.out.splitlines()[-1]) == (0, "2 warm.")
    assert {record.source for record in gateway.records if record.status != 401} == {"warmup"}
    for replica in replicas:
        headers = {"x-tailgate-replica": replica.name, "x-api-key": "k1"}
        await gateway.send(ask("A question", system=SYSTEM), headers=headers)
    await gateway.assert_nothing_left()
    assert [record.cache for record in gateway.records[-2:]] == ["hit", "hit"]


async def test_without_a_gateway_each_rank_is_warmed_and_each_failure_named(harness):
    (ranked,) = await harness.simulated(1, ranks=2)
    (uncached,) = await harness.simulated(1, prefix_caching=False)
    echoing = await harness.upstream()
    echoing.pages[CHAT] = replies({"error": {"message": SYSTEM}}, 400)
    urls = [ranked.url, uncached.url, echoing.url, f"http://127.0.0.1:{free_port()}"]
    flags = [f"--upstream={url}" for url in urls]
    finished = await warm(warmup_file(harness.folder), *flags, "--json")
    assert finished.code == 1
    assert [result for result, _ in results(finished)] == [
        "warm",
        "warm",
        "cold",
        "failed",
        "failed",
    ]
    assert finished.json["replicas"][3]["detail"] == "line 1: status 400"
    assert {r.truth.rank for r in ranked.requests.values() if r.truth.cached_tokens > 400} == {0, 1}


@pytest.mark.parametrize("direct", [True, False])
async def test_stock_vllm_is_judged_by_its_own_counters(harness, direct):
    (caching,) = await harness.simulated(1, prompt_tokens_details=False)
    (uncached,) = await harness.simulated(1, prompt_tokens_details=False, prefix_caching=False)
    flags = ("--upstream", caching.url, "--upstream", uncached.url)
    if not direct:
        gateway = await harness.gateway(caching, uncached)
        await gateway.until_replicas("prefix_cache_hits", {caching.name: 0, uncached.name: 0})
        flags = through(gateway)
    finished = await warm(warmup_file(harness.folder), *flags, "--json")
    assert results(finished) == [("warm", "engine_counters"), ("cold", "engine_counters")]


async def test_requests_that_push_each_other_out_leave_it_cold(harness):
    (small,) = await harness.simulated(1, kv_tokens=800)
    path = warmup_file(harness.folder, *(prose(2000, seed) for seed in range(3)))
    finished = await warm(path, "--upstream", small.url)
    assert (finished.code, "line 1 and 2 more missed again" in finished.out) == (1, True)


async def test_requests_go_to_their_models_pool_and_to_a_provider_only_if_it_is_named(harness):
    (own,) = await harness.simulated(1, model="own")
    provider = await simulated_provider(harness, min_cache_tokens=128)
    paid = {"name": "paid", "engine": "provider", "models": ["m"], "api_key_env": "PAID"}
    pools = [{"replicas": [own.url]}, paid | {"replicas": [provider.url]}]
    command = [warmup_file(harness.folder, model=None), "--json"]
    command += ["--config", write_settings(harness.folder, [], pools=pools)]
    assert results(await warm(*command)) == [("warm", "cached_tokens"), ("skipped", None)]
    assert (await warm(*command, "--model", "m")).code == 1
    assert not provider.requests
    named = await warm(*command, "--pool", "paid", env={"PAID": "k"})
    assert (named.code, len(provider.requests), len(own.requests)) == (0, 2, 2)
    with pytest.raises(ConfigError, match="line 1: no pool serves its model"):
        await warm(*command, "--model", "typo")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--timeout soon", "--timeout: 'soon' is not a duration"),
        ("--url localhost:1", "--url: is not an http"),
        ("--url http://127.0.0.1:1 --upstream http://127.0.0.1:1", "leave out --url"),
        ("--upstream http://127.0.0.1:1 --api-key-env sk-1", "must name an environment variable"),
        ("--upstream http://127.0.0.1:1 --pool other", "--pool other: is not in the settings"),
    ],
)
async def test_a_bad_flag_is_named(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        await warm(warmup_file(tmp_path), *flags.split())


async def test_no_gateway_is_said_with_the_way_round_it(tmp_path):
    finished = await warm(warmup_file(tmp_path), "--admin-url", f"http://127.0.0.1:{free_port()}")
    assert (finished.code, "no gateway at" in finished.err) == (1, True)


@pytest.mark.parametrize(
    ("repeat_ms", "counted", "expected"),
    [
        (40, None, ("warm", "timing")),
        (90, None, ("unverified", None)),
        (90, Counters(hits=5000, queries=9000), ("unverified", None)),  # other clients' misses
        (90, Counters(hits=62, queries=62), ("unverified", None)),  # counters that missed ours
        (40, Counters(hits=100, queries=9000), ("cold", "engine_counters")),
    ],
)
def test_without_a_cached_count_nothing_is_claimed_beyond_the_evidence(
    repeat_ms, counted, expected
):
    first, repeat = ([Answered(1, ms, 1000, None)] for ms in (100, repeat_ms))
    verdict = judge(first, repeat, counted)
    assert (verdict.result, verdict.evidence) == expected
