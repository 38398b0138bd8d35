"""Nothing that a client or a replica says makes the gateway contact anything but its replicas."""

import socket

import pytest

from tailgate.fleet.replica import Endpoint, Server
from tests.support.bare import Bare
from tests.support.events import CHAT
from tests.support.tls import Authority
from tests.support.upstream import replies
from tests.support.waiting import eventually
from tests.support.warming import warmup_file

REDIRECTS = (301, 302, 303, 305, 307, 308)


@pytest.fixture
def decoy():
    """The address of a listener that must see no connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture(params=["plain", "library"])
async def replica(request, harness):
    """It comes with the settings of a pool that reaches it through one of the two transports."""
    authority = Authority(harness.folder) if request.param == "library" else None
    upstream = await harness.upstream(replies({}), "vllm", tls=authority and authority.server())
    upstream.pool = {"tls": {"ca": authority.ca}} if authority else {}
    return upstream


async def status(harness, gateway, line, *headers):
    lines = (f"{line} HTTP/1.1", *headers, "content-length: 2", "", "{}")
    return await (await Bare.open(harness, gateway.url, "\r\n".join(lines).encode())).status()


def redirecting_everything(upstream, decoy):
    redirect = replies(b"", 307, [("location", f"http://{decoy}/")])
    upstream.handler = redirect
    upstream.pages = type("Pages", (), {"get": lambda self, path: redirect})()
    return upstream


async def test_no_target_leads_elsewhere_even_with_every_route_open(harness, replica, decoy):
    gateway = await harness.gateway(replica, pool=replica.pool | {"routes": ["/*"]})
    expected = {
        f"POST http://{decoy}{CHAT}": 200,
        f"POST https://user@{decoy}{CHAT}": 200,
        f"POST http://{replica.name}@{decoy}{CHAT}": 200,
        f"POST http://{decoy}//{decoy}{CHAT}": 200,
        f"POST //{decoy}{CHAT}": 200,
        f"POST /@{decoy}{CHAT}": 200,
        f"POST /http://{decoy}{CHAT}": 200,
        f"POST /%2f{decoy}{CHAT}": 200,
        f"POST {CHAT}?a=%0d%0ahost:%20{decoy}": 200,
        f"POST {CHAT}#@{decoy}": 200,
        f"POST /\\{decoy}{CHAT}": 404,
        f"POST {CHAT}%0d%0ahost:%20{decoy}": 404,
        "OPTIONS *": 404,
        f"POST @{decoy}{CHAT}": 400,
        f"POST .{decoy}{CHAT}": 400,
        f"POST {CHAT}\rhost:{decoy}": 400,
        f"POST http://{decoy}": 400,
        f"CONNECT {decoy}": 400,
    }
    assert {line: await status(harness, gateway, line) for line in expected} == expected
    assert len(replica.calls) == list(expected.values()).count(200)
    for call in replica.calls:
        assert call.target.startswith("/")
        assert [value for name, value in call.header_list if name == "host"] == [replica.name]


async def test_connect_and_trace_reach_no_replica(harness, replica, decoy):
    gateway = await harness.gateway(replica, pool=replica.pool | {"routes": ["/*"]})
    for line in ("CONNECT /v1/files", f"CONNECT http://{decoy}/a", "TRACE /v1/files"):
        assert await status(harness, gateway, line) == 404
    assert replica.calls == []


async def test_no_header_leads_elsewhere(harness, replica, decoy):
    gateway = await harness.gateway(replica, pool=replica.pool)
    names = ("host", "x-forwarded-host", "x-forwarded-for", "x-forwarded-server", "x-original-url")
    headers = [f"{name}: {decoy}" for name in (*names, "host", "proxy", "alt-used")]
    assert (
        await status(harness, gateway, f"POST {CHAT}", *headers, f"forwarded: host={decoy}") == 200
    )
    for pin in (decoy, f"http://{decoy}", f"{replica.name}@{decoy}"):
        assert await status(harness, gateway, f"POST {CHAT}", f"x-tailgate-replica: {pin}") == 400
    for split in ("\r", "\n", "\r\n "):
        assert await status(harness, gateway, f"POST {CHAT}", f"a: b{split}host: {decoy}") == 400
    (call,) = replica.calls
    assert [value for name, value in call.header_list if name == "host"] == [replica.name]


async def test_a_redirect_is_passed_on_and_not_followed(harness, replica, decoy):
    gateway = await harness.gateway(replica, pool=replica.pool)
    pointers = [("location", f"http://{decoy}{CHAT}"), ("alt-svc", f'http/1.1="{decoy}"')]
    for code in REDIRECTS:
        replica.handler = replies(b"", code, pointers)
        received = await gateway.send()
        assert (received.status, received.headers["location"]) == (code, pointers[0][1])


async def test_probes_scrapes_and_warming_follow_no_redirect(harness, replica, decoy):
    exporter = redirecting_everything(await harness.upstream(), decoy)
    replica.handler = exporter.handler
    replica.pages["/metrics"] = replica.pages[CHAT] = replica.pages["/version"] = exporter.handler
    pool = {"warmup": warmup_file(harness.folder), "dcgm": {"urls": exporter.url}}
    gateway = await harness.gateway(replica, pool=replica.pool | pool)
    await eventually(lambda: gateway.happened("warmup_failed") and exporter.probes)
    await eventually(lambda: "/metrics" in [probe.target for probe in replica.probes])
    (server,) = gateway.services.fleet.pools[0].replicas
    redirecting_everything(replica, decoy)
    for path in ("/health", "/v1/models"):
        assert (await gateway.services.upstreams.fetch(server.server, path, 10)).status == 307


async def test_discovery_follows_no_redirect(harness, decoy):
    api = redirecting_everything(await harness.upstream(), decoy)
    kubernetes = {"service": "llm", "namespace": "models", "api_url": api.url}
    gateway = await harness.gateway(pool={"discovery": {"kubernetes": kubernetes}})
    ((_, _, reason), *_) = await eventually(lambda: gateway.happened("discovery_failed"))
    assert "307" in reason


async def test_a_proxy_is_used_only_where_its_variables_say(harness, replica, decoy, monkeypatch):
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), f"http://{decoy}")
    for name, value in proxies.items():  # where a library would look for them
        monkeypatch.setenv(name, value)
    environ = proxies | {"NO_PROXY": "127.0.0.1"}
    gateway = await harness.gateway(replica, pool=replica.pool, environ=environ)
    assert (await gateway.send()).status == 200
    del environ["NO_PROXY"]
    upstreams, pool = gateway.services.upstreams, gateway.services.settings.pools[0]
    pod = Server(pool, Endpoint("pod", replica.url), discovered=True)
    assert (await upstreams.fetch(pod, "/health", 10)).status == 200
