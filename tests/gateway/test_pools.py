"""Pools by model, fallback, pinning, exclusion and observing."""

import asyncio
import re

import anthropic
import openai
import pytest

from tailgate.config import ConfigError
from tests.support.events import CHAT, chat_body, chat_stream, token
from tests.support.traffic import ask
from tests.support.upstream import replies, streams
from tests.support.waiting import eventually


def pool(name, *upstreams, **settings):
    urls = [upstream.url for upstream in upstreams]
    return {"name": name, "replicas": urls, "inject_usage": "off", **settings}


@pytest.fixture
async def three_pools(harness):
    qwen = await harness.upstream(models=("qwen", "qwen-lora"))
    oss = await harness.upstream(models=("oss-20b", "private"))
    provider = await harness.upstream()
    pools = [
        pool("qwen", qwen),
        pool("oss", oss, models=["oss-*"]),
        pool("outside", provider, engine="provider", models=["gpt", "claude-*"]),
    ]
    return await harness.gateway(pools=pools)


async def test_a_model_goes_to_the_pool_that_lists_or_matches_it(three_pools):
    for model, name in (("qwen-lora", "qwen"), ("oss-120b", "oss"), ("claude-5", "outside")):
        assert (await three_pools.send(chat_body(model=model))).status == 200
        assert (await three_pools.record()).pool == name


async def test_an_unknown_model_is_a_404_in_the_callers_dialect_naming_the_models(three_pools):
    served = "'private'; the models are: claude-*, gpt, oss-*, oss-20b, qwen, qwen-lora"
    asked = {"model": "private", "messages": [], "max_tokens": 1}
    async with openai.AsyncOpenAI(base_url=f"{three_pools.url}/v1", api_key="k") as sdk:
        with pytest.raises(openai.NotFoundError, match=re.escape(served)) as raised:
            await sdk.chat.completions.create(**asked)
    assert raised.value.code == "model_not_found"
    async with anthropic.AsyncAnthropic(base_url=three_pools.url, api_key="k") as sdk:
        with pytest.raises(anthropic.NotFoundError) as raised:
            await sdk.messages.create(**asked)
    assert raised.value.body["error"]["type"] == "not_found_error"
    assert served in raised.value.body["error"]["message"]
    assert (await three_pools.record()).outcome == "rejected"


async def test_the_model_list_is_merged_for_both_sdks(three_pools):
    expected = ["qwen", "qwen-lora", "oss-20b", "gpt"]
    async with openai.AsyncOpenAI(base_url=f"{three_pools.url}/v1", api_key="k") as sdk:
        assert [model.id async for model in sdk.models.list()] == expected
    async with anthropic.AsyncAnthropic(base_url=three_pools.url, api_key="k") as sdk:
        assert [model.display_name async for model in sdk.models.list()] == expected


async def test_a_lone_pool_with_models_set_refuses_others(harness):
    upstream, gateway = await harness.pair(pool={"models": ["m"]})
    assert ((await gateway.send(chat_body(model="x"))).status, upstream.calls) == (404, [])


async def test_replicas_that_list_different_models_each_get_their_own(harness):
    first, second = await harness.upstream(models=("a",)), await harness.upstream(models=("b",))
    gateway = await harness.gateway(first, second)
    for _ in range(3):
        await gateway.send(chat_body(model="b"))
    assert (len(first.calls), len(second.calls)) == (0, 3)
    listed = (await gateway.send(path="/v1/models", method="GET")).json()["data"]
    assert sorted(model["id"] for model in listed) == ["a", "b"]


async def test_an_outage_is_not_mistaken_for_an_unknown_model(harness):
    first, late = await harness.upstream(models=("a",)), await harness.upstream(models=("b",))
    await late.stop()
    gateway = await harness.gateway(pools=[pool("first", first), pool("late", late)])
    assert (await gateway.send(chat_body(model="b"))).status == 502
    await late.start()
    await first.stop()
    await gateway.until_replicas("state", {first.name: "down", late.name: "healthy"})
    assert [(await gateway.send(chat_body(model=m))).status for m in "abc"] == [502, 200, 404]


async def with_fallback(harness, handler, spare_settings=None, **fallback):
    primary, spare = (
        await harness.upstream(handler),
        await harness.upstream(engine="vllm", models=("spare",)),
    )
    pools = [
        pool("primary", primary, models=["m"], fallback={"pool": "spare", **fallback}),
        pool("spare", spare, **(spare_settings or {})),
    ]
    return primary, spare, await harness.gateway(pools=pools, environ={"KEY": "sk-spare"})


@pytest.mark.parametrize("key", [{}, {"api_key_env": "KEY"}])
async def test_a_fallback_gets_its_own_model_and_none_of_the_clients_credentials(harness, key):
    settings = {"engine": "provider", **key}
    _, spare, gateway = await with_fallback(
        harness, replies({}, 503), settings, model="big", allow_external=True
    )
    headers = {"authorization": "Bearer MINE", "x-session-id": "MINE"}
    received = await gateway.send(path=f"{CHAT}?key=MINE", headers=headers)
    assert (received.status, received.body) == (200, b"".join(chat_stream()))
    (call,) = spare.calls
    assert call.json() == chat_body(model="big")
    assert "MINE" not in f"{call.target} {call.header_list}"
    assert call.headers.get("authorization") == ("Bearer sk-spare" if key else None)
    record = await gateway.record()
    assert (record.pool, record.model, record.attempts) == ("spare", "big", 2)
    assert await gateway.metric("tailgate_retries_total", pool="primary") == 1


async def test_a_fallback_renames_a_model_in_the_path(harness):
    _, spare, gateway = await with_fallback(harness, replies({}, 529), model="big")
    await gateway.send({"contents": []}, "/v1beta/models/m:generateContent")
    assert spare.calls[0].target == "/v1beta/models/big:generateContent"


async def test_no_fallback_for_a_callers_mistake_a_begun_stream_or_a_pinned_request(harness):
    primary, spare, gateway = await with_fallback(harness, replies({}, 400))
    await gateway.send()
    primary.handler = streams(token(), then="close")
    await gateway.send()
    primary.handler = replies({}, 503)
    await gateway.send(headers={"x-tailgate-replica": primary.name})
    assert (len(primary.calls), spare.calls) == (3, [])


async def test_a_fallback_to_a_provider_must_be_allowed(harness):
    with pytest.raises(ConfigError, match=r"tailgate.yaml: pools\[0\].fallback.allow_external"):
        await with_fallback(harness, None, {"engine": "provider"})
    with pytest.raises(ConfigError, match=r"pools\[0\].fallback.pool: must name another pool"):
        await with_fallback(harness, None, pool="nowhere")


async def test_pinning(harness):
    first, second = await harness.upstream(replies({}, 503)), await harness.upstream()
    gateway = await harness.gateway(first, second, pool={"routing": {"exclude": [first.name]}})
    pin = {"x-tailgate-replica": first.name, "x-tailgate-admin-token": gateway.services.local_token}
    assert (await gateway.send(headers=pin)).status == 503
    assert (len(first.calls), second.calls) == (1, [])
    unknown = await gateway.send(headers={"x-tailgate-replica": "nope"})
    assert unknown.status == 400
    assert second.name in unknown.json()["error"]["message"]
    closed = await harness.gateway(second, pool={"routing": {"allow_pinning": False}})
    assert (await closed.send(headers={"x-tailgate-replica": second.name})).status == 400


async def test_exclusion_by_name_or_label(harness):
    upstreams = [await harness.upstream() for _ in range(3)]
    replicas = [
        {"url": upstream.url, "name": name, "labels": {"zone": name}}
        for name, upstream in zip("abc", upstreams, strict=True)
    ]
    routing = {"exclude": ["a", "zone=b"], "policy": "round_robin"}
    gateway = await harness.gateway(pool={"replicas": replicas, "routing": routing})
    for _ in range(4):
        await gateway.send()
    assert [len(upstream.calls) for upstream in upstreams] == [0, 0, 4]
    assert (await gateway.record()).replica_labels == {"zone": "c"}
    await gateway.until_replicas("state", {"a": "excluded", "b": "excluded", "c": "healthy"})


async def test_observing_never_queues_retries_or_cuts(harness):
    go_on = asyncio.Event()
    slow = await harness.upstream(streams(go_on, *chat_stream()))
    failing = await harness.upstream(replies({}, 503))
    settings = {"observe": True, "routing": {"max_concurrency": 1, "queue_size": 0}}
    gateway = await harness.gateway(slow, failing, pool=settings, timeouts={"first_token": "10ms"})
    requests = asyncio.gather(*(gateway.send() for _ in range(40)))
    await eventually(lambda: len(slow.calls) + len(failing.calls) == 40)
    await asyncio.sleep(0.1)
    go_on.set()
    statuses = [received.status for received in await requests]
    assert (statuses.count(200), statuses.count(503)) == (len(slow.calls), len(failing.calls))
    assert slow.calls
    assert failing.calls


async def test_a_stored_response_is_asked_for_where_it_was_made(harness):
    def maker(call):
        return call.reply({"id": f"resp_{call.headers['host']}", "status": "completed"})

    upstreams = [await harness.upstream(maker) for _ in range(3)]
    gateway = await harness.gateway(*upstreams, pool={"routing": {"policy": "round_robin"}})
    made = await gateway.send({"model": "m", "input": "a"}, "/v1/responses")
    response_id = made.json()["id"]
    later = [
        await gateway.send({"model": "m", "previous_response_id": response_id}, "/v1/responses"),
        await gateway.send(path=f"/v1/responses/{response_id}", method="GET"),
        await gateway.send({}, f"/v1/responses/{response_id}/cancel"),
    ]
    assert {r.headers["x-tailgate-replica"] for r in later} == {made.headers["x-tailgate-replica"]}


@pytest.mark.parametrize("odd", [b'"\\ud83d"', b"NaN"])
async def test_json_that_only_lenient_parsers_take_still_finds_its_pool(three_pools, odd):
    body = b'\xef\xbb\xbf{"model":"oss-20b","messages":[{"content":%b}]}' % odd
    assert (await three_pools.send(body)).status == 200
    assert (await three_pools.record()).pool == "oss"


async def test_a_form_names_its_model_too(three_pools):
    form = {"data": {"model": "gpt"}, "files": {"file": b"x" * 100_000}}
    await three_pools.http.post(f"{three_pools.url}/v1/audio/transcriptions", **form)
    assert (await three_pools.record()).pool == "outside"


async def test_without_a_model_neither_key_nor_data_goes_anywhere_on_a_guess(harness):
    inside, first, second = [await harness.upstream(replies({})) for _ in range(3)]
    pools = [
        pool("first", first, engine="provider", models=["a"]),
        pool("second", second, engine="provider", models=["b"], routes=["/v1/messages/batches*"]),
        pool("inside", inside, engine="vllm"),
    ]
    gateway, key = await harness.gateway(pools=pools), {"x-api-key": "MINE"}
    assert (await gateway.send({}, "/v1/files", key)).json()["error"]["code"] == "ambiguous_pool"
    await gateway.send(b"{not json", headers=key)
    await gateway.send({}, "/v1/messages/batches", key)
    keys = [[call.headers.get("x-api-key") for call in u.calls] for u in (inside, first, second)]
    assert keys == [[None], [], ["MINE"]]


async def test_a_pool_that_cannot_list_its_models_loses_none_to_a_provider(harness):
    keyed, provider = await harness.upstream(), await harness.upstream()
    keyed.pages |= {"/v1/models": replies({}, 401), "/metrics": b"vllm:num_requests_running 0\n"}
    pools = [pool("keyed", keyed), pool("outside", provider, engine="provider", models=["gpt-*"])]
    gateway = await harness.gateway(pools=pools)
    refused = await gateway.send(chat_body(model="gpt-oss"))
    assert (refused.status, provider.calls) == (503, [])
    assert "set its `models`" in refused.json()["error"]["message"]
    assert (await gateway.send(chat_body(model="qwen"))).status == 200


async def test_an_https_url_is_outside_whatever_it_says_it_runs(harness):
    pools = [
        {"name": "a", "replicas": ["http://127.0.0.1:1"], "fallback": {"pool": "b"}},
        {"name": "b", "replicas": ["https://127.0.0.1:1"]},
    ]
    with pytest.raises(ConfigError, match="b counts as a provider"):
        await harness.gateway(pools=pools)


async def test_a_miss_on_the_fallback_was_warm_elsewhere(harness):
    primary, spare = await harness.simulated(2)
    pools = [pool("a", primary, models=["m"], fallback={"pool": "b"}), pool("b", spare)]
    gateway = await harness.gateway(pools=[each | {"inject_usage": "auto"} for each in pools])
    await gateway.send(body := ask("a long prompt " * 300))
    primary.inject("reject:status=503")
    await gateway.send(body)
    assert [(await gateway.record()).miss_reason for _ in "ab"] == ["first_seen", "other_replica"]
