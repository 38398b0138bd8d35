"""Which routes are forwarded, and whose keys go where."""

import pytest

from tests.support.events import CHAT
from tests.support.upstream import replies

POOL_KEY = {"pool": {"api_key_env": "POOL_KEY"}, "environ": {"POOL_KEY": "sk-pool"}}
CONTROL = (
    *("/sleep", "/wake_up", "/pause", "/reset_prefix_cache", "/collective_rpc", "/slots/0"),
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/models/load", "/flush_cache"),
    *("/sleep/v1/chat/completions", "/v1/files/../../sleep", "/v1/files/%2e%2e/%2E%2E/sleep"),
    *("/v1/files/..%2f..%2fsleep", "/v1/files/..;/x", "/v1/files/..%5csleep"),
)


@pytest.mark.parametrize("path", CONTROL)
async def test_control_routes_get_a_404_that_names_routes(harness, path):
    upstream, gateway = await harness.pair()
    reader, writer = await gateway.open({}, path, ["connection: close"])
    answer = await reader.read()
    assert answer.startswith(b"HTTP/1.1 404")
    assert b"`routes`" in answer
    assert (upstream.calls, (await gateway.record()).outcome) == ([], "rejected")
    writer.close()


async def test_routes_opens_a_path(harness):
    _, gateway = await harness.pair(replies({}), pool={"routes": ["/sleep", "/custom/*"]})
    statuses = [(await gateway.send({}, p)).status for p in ("/sleep", "/custom/a", "/wake_up")]
    assert statuses == [200, 200, 404]
    assert (await gateway.record()).operation == "other"


@pytest.mark.parametrize(("injects", "status"), [(False, 200), (True, 404)])
async def test_the_pools_key_is_for_inference_only(harness, injects, status):
    _, gateway = await harness.pair(replies({}), **(POOL_KEY if injects else {}))
    for method, path in (("GET", "/v1/files"), ("POST", "/v1/fine_tuning/jobs"), ("GET", CHAT)):
        assert (await gateway.send({}, path, method=method)).status == status
    assert (await gateway.send(path="/v1/models", method="GET")).status == 200
    assert (await gateway.send({}, "/v1/messages/count_tokens")).status == 200


@pytest.mark.parametrize(
    ("engine", "path", "header"),
    [
        (None, CHAT, ("authorization", "Bearer sk-pool")),
        (None, "/v1/messages", ("x-api-key", "sk-pool")),
        ("vllm", "/v1/messages", ("authorization", "Bearer sk-pool")),
        (None, "/v1beta/models/g:generateContent", ("x-goog-api-key", "sk-pool")),
        (None, "/openai/deployments/d/chat/completions", ("api-key", "sk-pool")),
    ],
)
async def test_the_pools_key_replaces_every_credential_of_the_client(harness, engine, path, header):
    upstream, gateway = await harness.pair(replies({}), engine=engine, **POOL_KEY)
    theirs = dict.fromkeys(("authorization", "x-api-key", "api-key", "x-goog-api-key"), "MINE")
    await gateway.send({}, f"{path}?key=MINE&alt=sse", theirs | {"cookie": "MINE"})
    (call,) = upstream.calls
    assert header in call.header_list
    assert call.target == f"{path}?alt=sse"
    assert "MINE" not in str(call.header_list)


async def test_client_keys_are_required_and_name_the_app(harness):
    environ = {"KEYS": "loans=sk-one, c2Vjb25k==\ncards:sk-three"}
    upstream, gateway = await harness.pair(client_keys_env="KEYS", environ=environ)
    for query, headers, status, app in (
        ("", {}, 401, None),
        ("", {"authorization": "Bearer sk-on"}, 401, None),
        ("", {"authorization": "Bearer loans"}, 401, None),
        ("", {"authorization": "bearer sk-one", "x-tailgate-app": "other"}, 200, "loans"),
        ("", {"x-api-key": "c2Vjb25k==", "x-tailgate-app": "told"}, 200, "told"),
        ("?key=sk-three", {}, 200, "cards"),
        ("?" + "key=guess&" * 64 + "key=sk-three", {}, 401, None),
    ):
        assert (await gateway.send(path=CHAT + query, headers=headers)).status == status
        assert (await gateway.record()).app == app
    assert len(upstream.calls) == 3
    assert (await gateway.send(path="/health", method="GET")).status == 200


async def test_the_admin_token_guards_records_but_not_probes_or_metrics(harness):
    _, gateway = await harness.pair(admin_token_env="TOKEN", environ={"TOKEN": "t0ken"})
    for given, status in ((None, 401), ("Bearer wrong", 401), ("Bearer t0ken", 404)):
        headers = {"authorization": given} if given else {}
        assert (await gateway.admin("/requests/x", headers=headers)).status_code == status
    for path in ("/metrics", "/healthz", "/readyz"):
        assert (await gateway.admin(path)).status_code == 200


async def test_a_provider_gets_no_internal_headers_and_no_probe(harness):
    upstream, gateway = await harness.pair(pool={"engine": "provider"})
    internal = ("x-tailgate-app", "x-tailgate-user", "x-session-id", "baggage", "x-forwarded-for")
    await gateway.send(headers=dict.fromkeys(internal, "v"))
    assert not upstream.calls[0].headers.keys() & set(internal)
    assert upstream.probes == []


async def test_a_doubled_version_is_put_down_to_the_base_url(harness):
    _, gateway = await harness.pair()
    reader, writer = await gateway.open({}, "/v1/v1/messages", ["connection: close"])
    assert b"take /v1 off its base URL" in await reader.read()
    writer.close()
