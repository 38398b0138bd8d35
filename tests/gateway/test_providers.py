"""Providers as they are: their base URLs, short-lived keys, and what they refuse."""

import asyncio
import contextlib
import shutil
import socket

import openai
import pytest
import yaml

from tailgate.config import ConfigError
from tailgate.net.transport import Origin
from tests.gateway.test_pools import pool
from tests.gateway.test_retries import resets
from tests.support.events import CHAT, chat_body, chat_stream, usage
from tests.support.tls import Authority
from tests.support.upstream import healthy, replies, streams
from tests.test_docs import example

WHOLE = b"".join(chat_stream())
UNCOUNTED = WHOLE.replace(usage(), b"")
PROVIDER = {"engine": "provider"}


@pytest.mark.parametrize(
    ("base", "settings", "key_header"),
    [
        ("/v1/projects/p/locations/l/endpoints/openapi", {}, "authorization"),
        ("/v1beta1/projects/p/locations/l/endpoints/openapi/", {}, "authorization"),
        ("/v1beta/openai", {}, "authorization"),
        ("/openai/deployments/d", {}, "api-key"),
        ("/api/paas/v4", {}, "authorization"),
        ("/openai/v1", {}, "authorization"),
        ("/serving-endpoints", PROVIDER, "authorization"),
    ],
)
async def test_a_base_url_gives_the_path_that_the_sdk_builds(harness, base, settings, key_header):
    upstream = await harness.upstream()
    settings = settings | {"api_key_env": "KEY"}
    gateway = await harness.gateway(upstream.url + base, pool=settings, environ={"KEY": "sk"})
    for url in (upstream.url + base, f"{gateway.url}/v1", gateway.url):
        async with openai.AsyncOpenAI(base_url=url, api_key="k") as sdk:
            await sdk.chat.completions.create(model="m", messages=[])
    direct, *relayed = upstream.calls
    assert [call.target for call in relayed] == [direct.target] * 2
    assert relayed[0].headers[key_header].endswith("sk")


@pytest.mark.parametrize(
    ("base", "engine", "path"),
    [
        ("/qwen", "auto", CHAT),
        ("/v2/qwen", "vllm", CHAT),
        ("/anthropic", "provider", "/v1/messages"),
        ("/gemini", "provider", "/v1/models/m:streamGenerateContent"),
        ("/vertex", "provider", "/v1/projects/p/locations/l/publishers/a/models/m:rawPredict"),
        ("", "provider", CHAT),
    ],
)
def test_a_mounted_api_keeps_its_version(base, engine, path):
    origin = Origin.parse(f"http://ingress{base}")
    assert origin.path_for(path.encode(), engine).decode() == base + path


async def test_an_azure_deployment_gets_its_api_version(harness):
    upstream, path = await harness.upstream(), "/openai/deployments/d/chat/completions"
    gateway = await harness.gateway(f"{upstream.url}/openai/deployments/d?api-version=2024-10-21")
    await gateway.send()
    await gateway.send(path=f"{path}?api-version=mine")
    versions = [call.target.removeprefix(f"{path}?api-version=") for call in upstream.calls]
    assert versions == ["2024-10-21", "mine"]
    with pytest.raises(ConfigError, match="must hold no credentials or query"):
        await harness.gateway(f"{upstream.url}?api-version=1&key=k")


async def test_a_key_file_is_read_anew_and_a_bad_one_changes_nothing(harness, caplog):
    (file := harness.folder / "token").write_text("first\r\n", encoding="utf-8-sig")
    upstream, gateway = await harness.pair(pool=PROVIDER | {"api_key_file": str(file)})
    for change in (lambda: None, lambda: file.write_text("second"), lambda: file.write_text("")):
        change()
        await gateway.send(headers={"authorization": "Bearer MINE"})
    keys = [call.headers["authorization"] for call in upstream.calls]
    assert keys == ["Bearer first", "Bearer second", "Bearer second"]
    assert "api_key_file: must hold the key alone" in caplog.text
    assert (await gateway.send(path="/v1/files", method="GET")).status == 404
    with pytest.raises(ConfigError, match="api_key_file: would let anyone"):
        await harness.gateway(upstream, listen="0.0.0.0:0", pool={"api_key_file": str(file)})
    with pytest.raises(ConfigError, match=r"api_key_file: names no file$"):
        await harness.gateway(upstream, pool={"api_key_file": "sk-the-key-itself"})


@pytest.mark.parametrize("engine", ["vllm", "provider"])
async def test_a_tls_failure_is_named_and_a_new_ca_file_ends_it(harness, caplog, engine):
    old, new = Authority(harness.folder, "old"), Authority(harness.folder, "new")
    upstream = await harness.upstream(tls=new.server())
    gateway = await harness.gateway(upstream, pool={"engine": engine, "tls": {"ca": old.ca}})
    for _ in range(2):
        assert (await gateway.send()).json()["error"]["code"] == "tls_failed"
    await gateway.until_replicas("reason", {upstream.name: "tls_failed"})
    why = "unable to get local issuer certificate"
    assert (await gateway.replicas())[upstream.name]["tls_error"] == why
    assert caplog.text.count(f"TLS to {upstream.url} in pool default failed: {why}") == 1
    shutil.copy(new.ca, old.ca)
    assert (await gateway.send()).status == 200
    await gateway.until_replicas("reason", {upstream.name: None})


async def test_a_server_that_wants_a_client_certificate_is_a_tls_failure(harness):
    authority = Authority(harness.folder)

    def refuse_one(listener):
        """As OpenSSL's own servers do, with an alert. asyncio's would only hang up."""
        tls = authority.server(require_client=True)
        with tls.wrap_socket(listener.accept()[0], True, do_handshake_on_connect=False) as client:
            with contextlib.suppress(OSError):
                client.do_handshake()
            while socket.socket.recv(client, 65536):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        gateway = await harness.gateway(url, pool=PROVIDER | {"tls": {"ca": authority.ca}})
        received, _ = await asyncio.gather(gateway.send(), asyncio.to_thread(refuse_one, listener))
    assert received.json()["error"]["code"] == "tls_failed"
    (replica,) = (await gateway.replicas()).values()
    assert "certificate required" in replica["tls_error"]


@pytest.mark.parametrize("settings", [{}, PROVIDER])
async def test_usage_is_asked_of_any_server(harness, settings):
    async def counts_on_request(call):
        await call.stream(WHOLE if "stream_options" in call.json() else UNCOUNTED)

    gateway = await harness.gateway((await harness.upstream(counts_on_request)).url, pool=settings)
    assert (await gateway.send()).body == UNCOUNTED
    assert (await gateway.record()).output_tokens == 3


@pytest.mark.parametrize(
    "refuses",
    [
        replies({"error": "bad request"}, 400),
        replies({"detail": "extra fields"}, 422),
        replies({"error": "unexpected keyword 'stream_options'"}, 500),
        streams(b'data: {"error": {"code": 400, "message": "no stream_options here"}}\n\n'),
    ],
)
async def test_a_server_that_refuses_the_usage_option_is_asked_once(harness, refuses):
    async def strict(call):
        await (refuses if "stream_options" in call.json() else healthy)(call)

    upstream = await harness.upstream(strict)
    gateway = await harness.gateway(upstream.url, pool=PROVIDER)
    assert [(await gateway.send(chat_body(store=True))).body for _ in range(2)] == [WHOLE] * 2
    assert len(upstream.calls) == 3


async def reasoning_model(call):
    refused = call.json().keys() & {"max_tokens", "temperature", "top_p", "top_k"}
    await (replies({"error": {"param": min(refused)}}, 400) if refused else healthy)(call)


async def test_the_manuals_fallback_works(harness):
    ours, provider = (
        await harness.upstream(replies({}, 503)),
        await harness.upstream(reasoning_model),
    )
    pools = yaml.safe_load(example("settings", "The file", "yaml"))["pools"]
    pools[0]["replicas"], pools[1]["replicas"] = [ours.url], [f"{provider.url}/v1"]
    gateway = await harness.gateway(pools=pools, environ={"OPENAI_API_KEY": "sk"})
    received = await gateway.send(chat_body(max_tokens=50, temperature=0.2, top_k=5, stop=["x"]))
    assert (received.status, received.body) == (200, UNCOUNTED)
    sent = provider.calls[0].json()
    assert (sent["model"], sent["max_completion_tokens"], sent["stop"]) == ("gpt-5-mini", 50, ["x"])


async def with_fallback(harness, own, spare, **settings):
    ours, provider = await harness.upstream(own), await harness.upstream(spare)
    fallback = {"pool": "b", "model": "big", "allow_external": True}
    pools = [
        pool("a", ours, fallback=fallback, **settings),
        pool("b", provider, **PROVIDER),
    ]
    if "routing" in settings:
        pools[0]["routing"] = {"exclude": [ours.name]}
    return await harness.gateway(pools=pools, slos={"interactive": {"target": 0.99}})


@pytest.mark.parametrize(
    ("spare", "reason", "status"),
    [
        *((replies({}, status), "fallback_refused", status) for status in (400, 401, 404, 500)),
        (replies({}, 429), "status_429", None),
        (streams(b'data: {"error": {"code": 400}}\n\n'), "error_event", None),
        (resets, "reset", None),
    ],
)
async def test_a_fallback_that_fails_leaves_the_first_failure(harness, spare, reason, status):
    gateway = await with_fallback(harness, replies({"busy": 1}, 503, [("retry-after", "7")]), spare)
    received = await gateway.send()
    assert (received.status, received.json()) == (503, {"busy": 1})
    assert received.headers["retry-after"] == "7"
    r = await gateway.record()
    assert (r.pool, r.model, r.outcome, r.error_status) == ("a", "m", "upstream_error", 503)
    assert [(f.reason, f.status) for f in r.failed_attempts][1] == (reason, status)
    assert r.transient.slo_met is False


@pytest.mark.parametrize(
    ("settings", "status", "code"), [({}, 502, "reset"), ({"routing": {}}, 503, "no_replica")]
)
async def test_so_it_does_when_the_first_gave_no_answer(harness, settings, status, code):
    gateway = await with_fallback(harness, resets, replies({}, 400), **settings)
    received = await gateway.send()
    assert (received.status, received.json()["error"]["code"]) == (status, code)
    r = await gateway.record()
    assert (r.pool, r.error_reason, r.failed_attempts[-1].status) == ("a", code, 400)
