"""`tailgate.create_app` under a stock server, and in a host's app.

The tests in tests/gateway that use `both_ways` cover the wire.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import tailgate
from tailgate.store.sqlite import find_by_id
from tests.support.embedded import PREFIX, StockServer, host_of
from tests.support.events import CHAT, DONE, chat_body, chat_stream, token
from tests.support.harness import samples, write_settings
from tests.support.upstream import SSE, replies, streams
from tests.support.waiting import eventually, free_port

embedded = pytest.mark.parametrize("way", ["alone", "mounted"])


def settings_for(harness, upstream, **more):
    records = {"url": str(harness.folder / "new" / "tailgate.db")}
    return {"pools": [{"replicas": [upstream.url]}], "records": records, "access_log": False} | more


@contextlib.asynccontextmanager
async def client_of(app):
    server = await StockServer().start(app)
    try:
        async with httpx2.AsyncClient(base_url=server.url, verify=False) as http:
            yield http
    finally:
        await server.stop()


def test_importing_tailgate_loads_nothing_else():
    program = "import sys; had = {*sys.modules}; import tailgate; print(*sys.modules.keys() - had)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names] == [
        "tailgate"
    ]


async def test_the_manuals_example_on_uvicorn_with_h11_and_plain_asyncio(harness):
    first, *rest = chat_stream()
    seen = asyncio.Event()
    upstream = await harness.upstream(streams(first, seen, *rest))
    write_settings(harness.folder, [upstream])
    port = free_port()
    flags = ("--port", str(port), "--http", "h11", "--loop", "asyncio", "--log-level", "warning")
    command = (sys.executable, "-m", "uvicorn", "--app-dir", Path(__file__).parent, *flags)
    server = subprocess.Popen([*command, "embedding_example:app"], cwd=harness.folder)
    harness.callback(server.kill)
    http = await harness.enter_async_context(
        httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", verify=False)
    )

    async def is_ready():
        with contextlib.suppress(httpx2.ConnectError):
            return (await http.get("/tailgate/readyz")).is_success

    await eventually(is_ready, 60)
    async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/llm/v1", api_key="k") as sdk:
        stream = await sdk.chat.completions.create(
            model="m", messages=[], stream=True, extra_headers={"x-request-id": "r"}
        )
        async for _ in stream:
            seen.set()  # the upstream goes on only once its first token has come through
    server.terminate()
    await asyncio.to_thread(server.wait, 60)
    (record,) = find_by_id(harness.folder / "tailgate.db", "r")
    assert (record.outcome, record.chunks, record.output_tokens) == ("ok", 3, 3)


async def test_records_spans_and_metrics_are_those_of_serve(harness, monkeypatch):
    upstream, kept = await harness.upstream(engine="vllm"), []
    collector = await harness.upstream(replies(b""))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    for harness.way in ("serve", "alone", "mounted"):
        gateway = await harness.gateway(upstream)
        await gateway.send(headers={"x-tailgate-app": "loans", "x-tailgate-user": "ann"})
        record = (await gateway.record()).to_json()
        filled = {name for name, value in record.items() if value is not None}
        same = {name: record[name] for name in ("app", "user", "prefix", "chunks", "replica")}
        lines = (await gateway.metrics()).splitlines()
        counted = {line for line in lines if "_count{" in line and "replica=" in line}
        await gateway.stop()
        (export,) = collector.calls
        collector.calls.clear()
        spans = ExportTraceServiceRequest.FromString(export.body).resource_spans[0].scope_spans[0]
        shapes = [(span.name, span.kind, {a.key for a in span.attributes}) for span in spans.spans]
        kept.append((filled, same, counted, shapes))
    assert all(kept[0]) and kept[0] == kept[1] == kept[2]


@embedded
@pytest.mark.parametrize(
    ("headers", "sent"),
    [([("content-type", "application/json")], b'{"id":'), (SSE, token())],
    ids=["document", "stream"],
)
async def test_a_response_that_breaks_off_never_looks_whole(harness, way, headers, sent):
    harness.way = way
    _, gateway = await harness.pair(streams(sent, headers=headers, then="close"))
    received = await gateway.send(chat_body(headers is SSE))
    assert received.broken and received.body.startswith(sent)
    assert (await gateway.record()).outcome == "truncated"


async def test_the_hosts_middleware_and_server_have_their_say_once(harness):
    harness.way = "mounted"
    theirs = [*SSE, ("date", "Thu, 01 Jan 2026 00:00:00 GMT"), ("server", "engine")]
    _, gateway = await harness.pair(streams(*chat_stream(), headers=theirs))
    headers = (await gateway.send()).headers
    assert headers.get_list("x-host") == ["http", "asgi", "http"]
    assert (len(headers.get_list("date")), headers.get_list("server")) == (1, ["uvicorn"])


async def test_the_path_that_was_checked_is_the_one_that_goes_upstream(harness):
    harness.way = "mounted"
    upstream, gateway = await harness.pair()
    for gateway.prefix in ("/te%61m/llm", "/team%2Fllm"):
        for path in (CHAT, "%2F" + CHAT[1:]):
            reader, writer = await gateway.open(path=path)
            await reader.readuntil(DONE)
            writer.close()
    assert [call.target for call in upstream.calls] == [CHAT] * 4


async def test_the_hosts_limit_on_bodies_holds(harness):
    upstream = await harness.upstream()

    async def pieces():
        yield b" " * 2000

    relay = tailgate.create_app(settings_for(harness, upstream))
    host = FastAPI(lifespan=relay.lifespan, max_body_size=1000)
    host.mount(PREFIX, relay)
    async with client_of(host) as http:
        assert (await http.post(PREFIX + CHAT, content=pieces())).status_code == 413
    assert upstream.calls == []


async def test_routes_and_middleware_can_be_added_to_the_relay_itself(harness):
    relay = tailgate.create_app(settings_for(harness, await harness.upstream()))
    relay.add_middleware(GZipMiddleware, minimum_size=1)
    relay.get("/mine")(lambda: "mine")
    async with client_of(relay) as http:
        assert (await http.get("/mine")).json() == "mine"
        answer = await http.post(CHAT, json=chat_body(False))
    assert (answer.headers["content-encoding"], answer.json()["id"]) == ("gzip", "chatcmpl-1")


async def test_a_host_that_forgets_the_lifespan_is_told_what_to_write(harness):
    host = FastAPI()
    host.mount("/llm", tailgate.create_app(settings_for(harness, await harness.upstream())))
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(host)) as http:
        with pytest.raises(RuntimeError, match=r"FastAPI\(lifespan=relay.lifespan\)"):
            await http.post(f"http://host/llm{CHAT}", json=chat_body())
    assert not (harness.folder / "new").exists()


async def test_the_lifespan_can_run_again_but_not_twice_at_once(harness):
    relay = tailgate.create_app(settings_for(harness, await harness.upstream()))
    for _ in range(2):
        async with relay.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(relay)) as c:
            await c.post(f"http://host{CHAT}", json=chat_body(), headers={"x-request-id": "r"})
            with pytest.raises(RuntimeError, match="running already"):
                await relay.lifespan().__aenter__()
    assert len(find_by_id(harness.folder / "new" / "tailgate.db", "r")) == 2


async def test_the_end_of_the_lifespan_ends_and_records_open_streams(harness):
    upstream = await harness.upstream(streams(token(), then="hang"))
    relay = tailgate.create_app(settings_for(harness, upstream))
    async with httpx2.AsyncClient(verify=False) as http:
        server = await StockServer().start(host_of(relay))
        url, headers = server.url + PREFIX + CHAT, {"x-request-id": "r"}
        async with http.stream("POST", url, json=chat_body(), headers=headers) as response:
            await server.stop()
            with pytest.raises(httpx2.TransportError):
                await response.aread()
    (record,) = find_by_id(harness.folder / "new" / "tailgate.db", "r")
    assert record.outcome == "shutdown"


def state_of_the_process():
    loggers = map(logging.getLogger, ("", "tailgate", "opentelemetry", "uvicorn.access"))
    return (
        [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)],
        [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        (gc.isenabled(), gc.get_freeze_count(), sys.getswitchinterval()),
        os.umask(0o022),
    )


async def test_the_process_stays_the_hosts_and_the_store_its_owners(harness, monkeypatch):
    harness.callback(os.umask, os.umask(0o022))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", (await harness.upstream(replies(b""))).url)
    before = state_of_the_process()
    relay = tailgate.create_app(settings_for(harness, await harness.upstream()))
    async with relay.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(relay)) as http:
        await http.post(f"http://host{CHAT}", json=chat_body())
        assert state_of_the_process() == before
        made = [harness.folder / "new", *(harness.folder / "new").iterdir()]
        assert {path.name for path in made} >= {"tailgate.db", "tailgate.db-wal", "tailgate.db.key"}
        assert [path.name for path in made if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("has_token", [False, True])
async def test_records_and_status_need_the_token_even_from_loopback(harness, has_token):
    named = {"admin_token_env": "TOKEN"} if has_token else {}
    settings = settings_for(harness, await harness.upstream(), **named)
    async with client_of(
        host_of(tailgate.create_app(settings, environ={"TOKEN": "t0ken"}))
    ) as http:
        for path in ("/status", "/token", "/requests/r"):
            assert (await http.get(f"/tailgate{path}")).status_code == 401
            assert "route_not_allowed" in (await http.get(PREFIX + path)).text
        proven = await http.get("/tailgate/status", headers={"authorization": "Bearer t0ken"})
        assert proven.status_code == (200 if has_token else 401)
        assert samples((await http.get("/tailgate/metrics")).text, "tailgate_replica_healthy")


def test_a_pools_key_needs_a_guard_since_the_hosts_address_is_unknown():
    settings = {"pools": [{"replicas": ["http://127.0.0.1:1"], "api_key_env": "KEY"}]}
    with pytest.raises(tailgate.ConfigError, match="client_keys_env, or allow_unauthenticated"):
        tailgate.create_app(settings, environ={"KEY": "k"})
    allowed = settings | {"allow_unauthenticated": True}
    assert isinstance(tailgate.create_app(allowed, environ={"KEY": "k"}), FastAPI)


@pytest.mark.parametrize("form", ["object", "mapping", "path", "text", "variables"])
async def test_settings_come_in_any_form(harness, form):
    upstream = await harness.upstream()
    mapping, file = settings_for(harness, upstream), write_settings(harness.folder, [upstream])
    given = {"object": tailgate.Settings(**mapping), "mapping": mapping, "path": file}
    environ = {"TAILGATE_CONFIG": str(file)} if form == "variables" else {}
    relay = tailgate.create_app((given | {"text": str(file)}).get(form), environ=environ)
    async with relay.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(relay)) as http:
        assert (await http.post(f"http://host{CHAT}", json=chat_body())).content.endswith(DONE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pools": [{"replicas": ["http://r"], "timeouts": {"idle": "soon"}}]}, "timeouts.idle"),
        (tailgate.Settings(), "pools: is empty"),
        ({}, "pools: is empty"),
        ("no-such-file.yaml", "no-such-file.yaml"),
    ],
)
def test_bad_settings_are_named_before_anything_starts(settings, message):
    with pytest.raises(tailgate.ConfigError, match=message):
        tailgate.create_app(settings)
