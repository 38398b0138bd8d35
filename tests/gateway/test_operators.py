"""What only an operator may do, and what a stranger leaves behind."""

import json

import pytest

from tests.support.commands import tailgate_in_thread
from tests.support.events import chat_body

TOKEN = {"admin_token_env": "TOKEN", "environ": {"TOKEN": "t0ken"}}
AS_OPERATOR = {"x-tailgate-admin-token": "t0ken"}
OPEN_ROUTES = {"/healthz", "/readyz", "/metrics"}
TWO_REQUESTS = ("load", "cold", "--model", "m", "--requests", "2", "--interval", "10ms")


@pytest.mark.parametrize(
    ("settings", "host", "status"),
    [
        ({"admin_listen": "0.0.0.0:0"}, "127.0.0.1", 401),
        (TOKEN, "127.0.0.1", 401),
        ({}, "rebound.example", 403),
    ],
)
async def test_only_health_and_metrics_are_open_to_all(harness, settings, host, status):
    _, gateway = await harness.pair(**settings)
    gateway.admin_url = gateway.admin_url.replace("0.0.0.0", "127.0.0.1")
    routes = set(gateway.gateway.app.admin.openapi()["paths"])
    assert routes > OPEN_ROUTES | {"/status", "/token"}
    for route in routes:
        answer = await gateway.admin(route, headers={"host": host})
        assert answer.status_code == (200 if route in OPEN_ROUTES else status), route


async def test_only_the_admin_token_keeps_a_request_out_of_the_slo(harness):
    upstream, gateway = await harness.pair(slos={"interactive": {"ttft": "60s"}}, **TOKEN)
    for proof, status, source, met in (
        ({}, 200, "gateway", True),
        ({"x-tailgate-admin-token": "guess"}, 401, "gateway", None),
        (AS_OPERATOR, 200, "warmup", None),
    ):
        received = await gateway.send(headers={"x-tailgate-source": "warmup", **proof})
        record = await gateway.record()
        assert (received.status, record.source, record.transient.slo_met) == (status, source, met)
    assert "t0ken" not in str([call.header_list for call in upstream.calls])


async def test_only_the_admin_token_pins_an_excluded_replica(harness):
    good, bad = await harness.upstream(), await harness.upstream()
    gateway = await harness.gateway(good, bad, pool={"routing": {"exclude": [bad.name]}}, **TOKEN)
    for replica, proof, status in ((good, {}, 200), (bad, {}, 400), (bad, AS_OPERATOR, 200)):
        received = await gateway.send(headers={"x-tailgate-replica": replica.name, **proof})
        assert received.status == status
    assert (len(good.calls), len(bad.calls)) == (1, 1)


@pytest.mark.parametrize("upgrade", [{}, {"upgrade": "websocket"}])
async def test_a_stranger_leaves_none_of_its_words(harness, upgrade):
    _, gateway = await harness.pair(client_keys_env="KEYS", environ={"KEYS": "sk-one"})
    labels = [f"x-tailgate-{name}" for name in ("app", "user", "template", "run")]
    headers = dict.fromkeys((*labels, "x-session-id", "x-request-id", "tracestate"), "WORDS")
    headers |= {"traceparent": f"00-{'c0ffee00' * 4}-{'c0ffee00' * 2}-01", **upgrade}
    received = await gateway.send({}, "/v1beta/models/WORDS:generateContent", headers)
    record = await gateway.record()
    assert (received.status, record.user, record.session) == (401, None, None)
    assert received.headers["x-request-id"] == record.request_id
    kept = f"{record.to_json()} {record.transient!r} {await gateway.metrics()}"
    assert "WORDS" not in kept and "c0ffee00" not in kept


@pytest.mark.parametrize(
    ("settings", "variables", "flags", "source"),
    [
        ({}, {}, (), "load"),
        (TOKEN, {}, ("--admin-token-env", "TOKEN"), "load"),
        (TOKEN, {"TAILGATE_ADMIN_TOKEN_ENV": "TOKEN"}, (), "load"),
        (TOKEN, {}, (), "gateway"),
    ],
)
async def test_load_finds_the_token_or_says_that_it_counts_as_real(
    harness, monkeypatch, settings, variables, flags, source
):
    gateway = await harness.gateway(*await harness.simulated(1), **settings)
    for name, value in {"TOKEN": "t0ken", **variables}.items():
        monkeypatch.setenv(name, value)
    ran = await tailgate_in_thread(*TWO_REQUESTS, "--url", gateway.url, *flags)
    assert (ran.code, {record.source for record in gateway.records}) == (0, {source})
    assert ("counts this run as real traffic" in ran.err) == (source == "gateway")


async def test_load_sends_the_token_of_the_settings_to_no_other_server(harness, monkeypatch):
    upstream = await harness.upstream()
    monkeypatch.setenv("TAILGATE_ADMIN_TOKEN_ENV", "TOKEN")
    monkeypatch.setenv("TOKEN", "t0ken")
    assert (await tailgate_in_thread(*TWO_REQUESTS, "--url", upstream.url)).code == 0
    assert upstream.calls and "t0ken" not in str([call.header_list for call in upstream.calls])


async def test_warm_on_loopback_reaches_an_excluded_replica_with_no_flag(harness, tmp_path):
    replicas = await harness.simulated(2)
    gateway = await harness.gateway(*replicas, pool={"routing": {"exclude": [replicas[1].name]}})
    body = chat_body() | {"messages": [{"role": "user", "content": "word " * 400}]}
    (file := tmp_path / "warm.jsonl").write_text(json.dumps(body))
    await tailgate_in_thread("warm", file, "--url", gateway.url, "--admin-url", gateway.admin_url)
    served = {(r.replica, r.source, r.outcome) for r in gateway.records}
    assert served == {(replica.name, "warmup", "ok") for replica in replicas}
