"""What must stay inside goes only to an upstream that has shown itself to be our own engine."""

import logging

import pytest

from tailgate.config import ConfigError, PoolSettings
from tailgate.fleet.fleet import is_meant_for
from tailgate.fleet.replica import Endpoint, Server
from tailgate.gateway.upstreams import proxy_of
from tailgate.net.transport import Origin, proxy_for
from tests.gateway.test_pools import pool
from tests.support.events import CHAT, chat_body
from tests.support.tls import Authority
from tests.support.upstream import replies
from tests.support.waiting import eventually

INTERNAL = ("x-session-id", "baggage", "x-forwarded-for", "x-real-ip")
PROXY = "http://proxy.example:3128"
PROXIES = {"HTTP_PROXY": PROXY, "HTTPS_PROXY": PROXY, "ALL_PROXY": PROXY}


@pytest.mark.parametrize(
    ("says", "settings", "recorded"),
    [
        ("vllm", {}, ("vllm", False)),
        (None, {"engine": "sglang"}, ("sglang", False)),
        (None, {}, (None, None)),
        ("vllm", {"engine": "provider"}, (None, True)),
    ],
)
async def test_internal_headers_and_the_record_follow_what_it_is(harness, says, settings, recorded):
    upstream, gateway = await harness.pair(engine=says, pool=settings)
    await gateway.send(headers=dict.fromkeys(INTERNAL, "v"))
    record = await gateway.record()
    assert (record.engine, record.is_provider) == recorded
    passed = upstream.calls[0].headers.keys() & INTERNAL
    assert passed == (set(INTERNAL) if record.engine else set())


@pytest.mark.parametrize(
    ("says", "allowed", "status"), [("vllm", False, 200), (None, False, 503), (None, True, 200)]
)
async def test_a_fallback_to_a_server_of_unknown_kind_must_be_allowed(
    harness, caplog, says, allowed, status
):
    failing, spare = await harness.upstream(replies({}, 503)), await harness.upstream(engine=says)
    fallback = {"pool": "unknown-spare", "allow_external": allowed}
    pools = [pool("a", failing, fallback=fallback), pool("unknown-spare", spare)]
    gateway = await harness.gateway(pools=pools)
    with caplog.at_level(logging.WARNING):
        assert [(await gateway.send()).status for _ in range(2)] == [status] * 2
    assert len(spare.calls) == (2 if status == 200 else 0)
    assert caplog.text.count("fallback.allow_external") == (status != 200)


async def test_a_request_without_a_model_goes_to_no_server_of_unknown_kind(harness):
    unknown, ours = await harness.upstream(), await harness.upstream(engine="vllm")
    gateway = await harness.gateway(pools=[pool("unknown", unknown), pool("ours", ours)])
    await gateway.send(b"{not json")
    assert (len(unknown.calls), len(ours.calls)) == (0, 1)


@pytest.mark.parametrize(
    ("settings", "proxied"),
    [
        ({}, False),
        ({"engine": "vllm"}, False),
        ({"engine": "provider"}, True),
        ({"proxy": "env"}, True),
    ],
)
async def test_the_environments_proxy_sees_no_engines_traffic(harness, settings, proxied):
    engine, proxy = await harness.upstream(engine="vllm"), await harness.upstream()
    gateway = await harness.gateway(engine, pool=settings, environ={"HTTP_PROXY": proxy.url})
    assert (await gateway.send()).status == 200
    assert (len(engine.calls), len(proxy.calls)) == (not proxied, proxied)
    assert proxied or not proxy.probes


async def test_a_pool_names_its_own_proxy(harness):
    engine, proxy = await harness.upstream(), await harness.upstream()
    gateway = await harness.gateway(engine, pool={"proxy": proxy.url})
    await gateway.send()
    assert [call.target for call in proxy.calls] == [engine.url + CHAT]
    with pytest.raises(ConfigError, match=r"pools\[0\].proxy: must hold no password") as raised:
        await harness.gateway(engine, pool={"proxy": "http://ann:SECRET@127.0.0.1:1"})
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://api.openai.com/v1", PROXY),
        ("https://llm.example/v1", PROXY),
        ("http://qwen-0:8000", None),
        ("https://10.0.0.7", None),
        ("https://localhost:8443", None),
    ],
)
def test_the_gateway_and_load_tests_agree_on_a_urls_proxy(url, proxy):
    server = Server(PoolSettings(replicas=[url]), Endpoint("r", url))
    assert proxy_of(server, PROXIES) == proxy_for(Origin.parse(url), PROXIES) == proxy


@pytest.mark.parametrize("url", ["http://127.0.0.1:4000", "http://localhost", "https://[::1]"])
def test_a_provider_on_this_machine_is_not_sent_to_a_proxy_on_another(url):
    settings = PoolSettings(replicas=[url], engine="provider")
    assert proxy_of(Server(settings, Endpoint("r", url)), PROXIES) is None


def test_an_engine_on_https_is_reached_directly():
    settings = PoolSettings(replicas=[url := "https://llm.example"], engine="vllm")
    assert proxy_of(Server(settings, Endpoint("r", url)), PROXIES) is None


@pytest.mark.parametrize("provider_first", [False, True])
@pytest.mark.parametrize("kind", ["provider", "auto"])
async def test_a_wildcard_takes_none_of_our_models(harness, provider_first, kind):
    ours = await harness.upstream(engine="vllm", models=("gpt-oss-120b", "gpt-loans"))
    provider = await harness.upstream()
    pools = [pool("ours", ours), pool("out", provider, engine=kind, models=["gpt-*"])]
    gateway = await harness.gateway(pools=pools[::-1] if provider_first else pools)
    await ours.stop()  # it comes back without the adapter
    await gateway.until_replicas("healthy", {ours.name: False, provider.name: True})
    del ours.pages["/v1/models"]["data"][1]
    await ours.start()
    await eventually(lambda: "gpt-loans" not in gateway.services.fleet.models())
    for model in ("gpt-oss-120B", "gpt-loans", "gpt-oss-120b-cards"):
        refused = await gateway.send(chat_body(model=model))
        assert (refused.status, refused.json()["error"]["code"]) == (404, "model_not_found")
    for model in ("gpt-oss-120b", "gpt-5-mini"):
        assert (await gateway.send(chat_body(model=model))).status == 200
    assert [call.json()["model"] for call in provider.calls] == ["gpt-5-mini"]


async def test_nor_those_of_an_engine_on_https(harness, monkeypatch):
    authority = Authority(harness.folder)
    monkeypatch.setenv("SSL_CERT_FILE", authority.ca)
    ours = await harness.upstream(engine="vllm", models=("gpt-oss-120b",), tls=authority.server())
    provider = await harness.upstream()
    pools = [pool("ours", ours), pool("out", provider, engine="provider", models=["gpt-*"])]
    gateway = await harness.gateway(pools=pools)
    for model, status in (("gpt-oss-120b", 200), ("gpt-oss-120B", 404), ("gpt-5", 200)):
        assert (await gateway.send(chat_body(model=model))).status == status
    assert len(provider.calls) == 1


@pytest.mark.parametrize(("engine", "status"), [("auto", 503), ("vllm", 200)])
async def test_a_name_that_nobody_lists_goes_to_no_server_of_unknown_kind(harness, engine, status):
    ours, keyed = await harness.upstream(engine="vllm"), await harness.upstream()
    keyed.pages["/v1/models"] = replies({}, 401)
    gateway = await harness.gateway(pools=[pool("ours", ours), pool("keyed", keyed, engine=engine)])
    assert (await gateway.send(chat_body(model="M"))).status == status
    assert len(keyed.calls) == (status == 200)


@pytest.mark.parametrize(
    ("own", "pattern", "model", "kept"),
    [
        ("openai/gpt-oss-120b", "gpt-*", "gpt-oss-120b", True),
        ("gpt-oss-120b", "*", " GPT-OSS-120B", True),
        ("gpt-oss-120b", "gpt-*", "gpt-oss-20b", True),
        ("gpt-oss-120b", "gpt-*", "gpt-oss-120b:loans", True),
        ("qwen*", "*", "Qwen3", True),
        ("gpt-oss-120b", "gpt-oss-20*", "gpt-oss-20b", False),
        ("openai/gpt-oss-120b", "*", "openai/gpt-5", False),
        ("gpt", "gpt-5*", "gpt-5-mini", False),
        ("*", "gpt-*", "gpt-5", False),
        ("m", "*", "mistral", False),
    ],
)
def test_which_names_are_meant_for_our_own(own, pattern, model, kept):
    assert is_meant_for([own], model, pattern) is kept


@pytest.mark.parametrize("engine", ["vllm", "provider"])
async def test_the_gateways_own_client_key_never_goes_upstream(harness, engine):
    settings = {"client_keys_env": "KEYS", "environ": {"KEYS": "loans=OURS"}}
    upstream, gateway = await harness.pair(pool={"engine": engine}, **settings)
    for query, headers in (
        ("", {"authorization": "Bearer OURS"}),
        ("?key=%4FURS&alt=sse", {"api-key": "OURS", "x-goog-api-key": "OURS"}),
        ("", {"x-api-key": "OURS", "authorization": "Bearer theirs"}),
    ):
        assert (await gateway.send(path=CHAT + query, headers=headers)).status == 200
    assert "URS" not in str([(call.target, call.header_list) for call in upstream.calls])
    assert upstream.calls[1].target == f"{CHAT}?alt=sse"
    assert upstream.calls[2].headers["authorization"] == "Bearer theirs"


@pytest.mark.parametrize("own_key", [{}, {"api_key_env": "KEY"}])
async def test_nor_does_a_copy_of_it_under_another_name(harness, own_key):
    environ = {"KEYS": "OURS", "KEY": "sk"}
    upstream, gateway = await harness.pair(pool=own_key, client_keys_env="KEYS", environ=environ)
    copies = {"ocp-apim-subscription-key": "OURS", "authorization": "Token OURS"}
    headers = {"api-key": "OURS", **copies}
    assert (await gateway.send(path=f"{CHAT}?token=OURS", headers=headers)).status == 200
    assert "OURS" not in str((upstream.calls[0].target, upstream.calls[0].header_list))
