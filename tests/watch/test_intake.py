"""Spans from the official exporters, shaped as vLLM's, to records in a real store."""

import asyncio
import gzip
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import grpc
import httpx2
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import CollectorRegistry

from tailgate.config import ConfigError, Settings
from tailgate.config.units import Address
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.store.schema import from_row
from tailgate.watch import engines, otlp
from tailgate.watch import intake as module
from tailgate.watch.intake import Intake
from tailgate.watch.otlp import LARGEST_EXPORT
from tests.store.conftest import postgres, shared_postgres, store_url  # noqa: F401
from tests.store.test_retention import remember
from tests.support.process import COMMAND
from tests.support.records import record
from tests.support.waiting import eventually

ANY_PORT = Address("127.0.0.1", 0)
PROTOBUF = {"content-type": "application/x-protobuf"}
JSON = {"content-type": "application/json"}
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
TRACE = "ab" * 16
PATIENCE_S = 90


def span(resource=None, name="llm_request", start=None, seconds=2.0, traceparent=None, **more):
    """As vLLM's output processor makes one."""
    stock = {"vllm.instrumenting_module_name": "vllm.llm_engine", "vllm.process_id": "7"}
    provider = TracerProvider(resource=Resource(stock | (resource or {})), shutdown_on_exit=False)
    attributes = {
        "gen_ai.latency.time_to_first_token": 0.1 * seconds,
        "gen_ai.latency.e2e": seconds,
        "gen_ai.latency.time_in_queue": 0.025 * seconds,
        "gen_ai.latency.time_in_model_prefill": 0.05 * seconds,
        "gen_ai.latency.time_in_model_decode": 0.9 * seconds,
        "gen_ai.usage.prompt_tokens": 600,
        "gen_ai.usage.completion_tokens": 91,
        "gen_ai.request.id": "chatcmpl-1",
    }
    made = provider.get_tracer("vllm").start_span(
        name,
        TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}),
        attributes=attributes | more,
        start_time=int((start or time.time() - seconds) * 1e9),
    )
    made.end()
    return made


def body_of(*spans):
    return encode_spans(spans).SerializeToString()


def stored(store):
    return [from_row(row) for row in store.frame(Selection()).to_dicts()]


def counted(intake, name, **labels):
    (registry := CollectorRegistry()).register(intake)
    return registry.get_sample_value(f"tailgate_otlp_{name}_total", labels)


async def post(intake, body, headers=PROTOBUF, path="/v1/traces"):
    async with httpx2.AsyncClient(timeout=60, verify=False, trust_env=False) as client:
        return await client.post(f"http://{intake.http}{path}", content=body, headers=headers)


async def send(intake, *spans):
    assert (await post(intake, body_of(*spans))).status_code == 200


async def grpc_status(intake, body, metadata=(), compression=None):
    async with grpc.aio.insecure_channel(str(intake.grpc), compression=compression) as channel:
        return await channel.unary_unary(EXPORT)(body, metadata=metadata).code()


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr("tailgate.fleet.monitor.SCRAPE_EVERY_S", 0.03)
    monkeypatch.setattr(engines, "_SAMPLE_EVERY_S", 0.005)
    monkeypatch.setattr(module, "_TIDY_EVERY_S", 0.02)


@pytest.fixture
def store(tmp_path):
    return RecordStore(str(tmp_path / "t.db"))


@pytest.fixture
async def start():
    async with AsyncExitStack() as running:

        async def one(store, token=None, **settings):
            intake = Intake(store, ANY_PORT, ANY_PORT, token, Settings.model_validate(settings))
            return await running.enter_async_context(intake)

        yield one


class Engine:
    """Its /metrics page says what a test sets."""

    def __init__(self, upstream):
        self.upstream, self.scrapes = upstream, 0
        self.state = {"kv": 0.2, "preempted": 5, "born": 1e9}
        self.state |= dict.fromkeys(("waiting", "hits", "queries", "finished"), 0)
        upstream.pages["/metrics"] = self._metrics

    async def _metrics(self, call):
        self.scrapes += 1
        page = (
            "vllm:num_requests_running 3\nvllm:num_requests_waiting {waiting}\n"
            "vllm:kv_cache_usage_perc {kv}\nvllm:num_preemptions_total {preempted}\n"
            "vllm:prefix_cache_hits_total {hits}\nvllm:prefix_cache_queries_total {queries}\n"
            "vllm:request_queue_time_seconds_count {finished}\nprocess_start_time_seconds {born}\n"
        )
        await call.reply(page.format(**self.state).encode())

    async def show(self, **state):
        self.state |= state
        enough = self.scrapes + 3
        await eventually(lambda: self.scrapes >= enough)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_an_official_exporters_span_is_stored_once_and_without_its_text(
    start,
    store_url,  # noqa: F811
    protocol,
):
    intake = await start(store := RecordStore(store_url), b"s3cret")
    options = {"headers": {"authorization": "Bearer s3cret"}, "timeout": 60}
    if protocol == "http":
        url = f"http://{intake.http}/v1/traces"
        exporter = HttpExporter(url, compression=Compression.Gzip, **options)
    else:
        exporter = GrpcExporter(
            str(intake.grpc), True, compression=grpc.Compression.Gzip, **options
        )
    texts = {"gen_ai.prompt": "PRIVATE", "gen_ai.output.messages": "PRIVATE"}
    spans = [span(**texts), span(name="chat m", **{"gen_ai.operation.name": "chat"})]
    for _ in range(2):
        assert await asyncio.to_thread(exporter.export, spans) is SpanExportResult.SUCCESS
    exporter.shutdown()
    (found,) = stored(store)
    assert (found.source, found.replica, found.engine) == ("span", "127.0.0.1/7", "vllm")
    assert (found.total_ms, found.ttft_ms, found.queue_ms, found.tpot_ms) == (2000, 200, 50, 20)
    assert "PRIVATE" not in repr(found)
    results = [counted(intake, "spans", result=r) for r in ("stored", "resent", "other")]
    assert results == [1, 1, 2]


async def test_json_is_answered_in_json_and_a_bad_span_costs_no_other(start, store):
    intake = await start(store)
    good = {
        "name": "llm_request",
        "traceId": TRACE.upper(),
        "spanId": "cd" * 8,
        "startTimeUnixNano": str(time.time_ns()),
        "attributes": [{"key": "gen_ai.latency.e2e", "value": {"doubleValue": 1.5}}],
    }
    pod = {"attributes": [{"key": "k8s.pod.name", "value": {"stringValue": "qwen-1"}}]}
    group = {"resource": pod, "scopeSpans": [{"spans": [good, good | {"traceId": 5}]}]}
    answer = await post(intake, json.dumps({"resourceSpans": [group]}).encode(), JSON)
    assert (answer.status_code, answer.json()["partialSuccess"]["rejectedSpans"]) == (200, "1")
    assert [(r.trace_id, r.replica, r.total_ms) for r in stored(store)] == [(TRACE, "qwen-1", 1500)]


async def test_a_late_span_gets_the_state_that_its_engine_had_then(start, store, harness):
    engine = Engine(await harness.upstream(engine="vllm"))
    replica = {"url": engine.upstream.url.replace("127.0.0.1", "localhost"), "name": "qwen-0"}
    intake = await start(store, pools=[{"name": "qwen", "replicas": [replica]}])
    await engine.show(waiting=1, hits=100, queries=1000)
    began = time.time()
    await engine.show(kv=0.9, waiting=4, preempted=7, hits=400, queries=1400)
    await asyncio.sleep(2 * (time.time() - began))
    seconds = time.time() - began
    await engine.show(kv=1.0, waiting=50, preempted=30)
    first_token = {"gen_ai.latency.time_to_first_token": seconds / 2}
    await send(intake, span(start=began, seconds=seconds, **first_token), span(start=began - 900))
    before_watching, found = stored(store)
    assert (found.pool, found.replica, found.model) == ("qwen", "qwen-0", "m")
    assert (found.kv_usage, found.engine_waiting, found.engine_running) == (0.2, 1, 3)
    assert (found.kv_usage_max, found.engine_waiting_max, found.replica_preemptions) == (0.9, 4, 2)
    assert found.engine_hit_rate == 0.75
    assert (before_watching.replica, before_watching.kv_usage_max) == ("qwen-0", None)

    await engine.show(born=time.time(), preempted=0)
    await eventually(lambda: [e for e in store.events(None, None) if e.kind == "restarted"])
    assert {call.method for call in engine.upstream.probes} == {"GET"}


async def test_an_engine_that_samples_its_spans_is_named(
    start, store, harness, caplog, monkeypatch
):
    monkeypatch.setattr(engines, "_COMPARE_AFTER_S", 0)
    engine = Engine(await harness.upstream(engine="vllm"))
    intake = await start(store, pools=[{"replicas": [{"url": engine.upstream.url, "name": "a"}]}])
    (registry := CollectorRegistry()).register(intake)
    await engine.show()
    for spans, finished, is_missing in [(45, 50, 0), (10, 150, 1), (50, 200, 0)]:
        await send(intake, *[span()] * spans)
        await engine.show(finished=finished)
        assert registry.get_sample_value("tailgate_otlp_engines_missing_spans") == is_missing
    assert caplog.text.count("spans came") == 1
    assert "'a' finished 100 requests, but 10 spans came" in caplog.text


async def test_a_span_finds_its_engine_by_name_or_by_an_address_that_fits_only_one(
    start, store, harness, caplog, monkeypatch
):
    a, b = [await harness.upstream(engine="vllm") for _ in range(2)]
    c = await harness.upstream(engine="vllm", at=("127.0.0.2", 0))
    replicas = [{"url": u.url, "name": name} for name, u in zip("abc", (a, b, c), strict=True)]
    intake = await start(store, pools=[{"replicas": replicas}])
    monkeypatch.setattr(engines, "MOST_UNSCRAPED", 3)
    random_id = {"service.instance.id": "0a1b2c3d-1111-4222-8333-444455556666"}
    resources = [
        ("a", {"k8s.pod.name": "a"} | random_id),
        ("b", {"service.instance.id": b.name}),
        ("c", {"k8s.pod.ip": "127.0.0.2", "k8s.pod.name": "qwen-2"}),
        ("127.0.0.1/7", {}),
        ("127.0.0.1/0a1b2c3d", random_id),
        ("x" * 256, {"host.name": "x" * 1000}),
        ("other", {"k8s.pod.name": "one-too-many"}),
    ]
    await send(intake, *(span(r, start=time.time() + n) for n, (_, r) in enumerate(resources)))
    assert [found.replica for found in stored(store)] == [name for name, _ in resources]
    assert counted(intake, "unscraped_spans") == 4 and "OTEL_RESOURCE_ATTRIBUTES" in caplog.text


@pytest.mark.parametrize("first", ["gateway", "span"])
async def test_a_request_that_a_gateway_recorded_only_gains_the_engines_times(
    start,
    store_url,  # noqa: F811
    monkeypatch,
    first,
):
    monkeypatch.setattr(module, "_LOOK_AGAIN_AFTER_S", (0.0,))
    monkeypatch.setattr(module, "_TIDY_EVERY_S", 3600)
    intake = await start(store := RecordStore(store_url))
    recorded = record(gateway="g", trace_id=TRACE, request_id="r1", attempts=1)
    traceparent = f"00-{TRACE}-{'cd' * 8}-01"
    relayed, direct = (
        span(traceparent=traceparent, **{"gen_ai.request.id": f"chatcmpl-{name}"})
        for name in ("r1", "bypassed")
    )
    store.add([recorded] if first == "gateway" else [])
    await send(intake, relayed, direct)
    assert len(stored(store)) == 2
    store.add([recorded])
    await intake._writer._look_for_doubles()
    found = {(one.source, one.upstream_request_id, one.queue_ms) for one in stored(store)}
    assert found == {("gateway", None, 50), ("span", "chatcmpl-bypassed", 50)}


@pytest.mark.real
async def test_nothing_is_acknowledged_while_the_store_is_away(start, postgres, caplog):  # noqa: F811
    intake = await start(store := RecordStore(postgres.new_database()))
    body = body_of(span())
    await asyncio.to_thread(postgres.stop)
    answer = await post(intake, body)
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    assert await grpc_status(intake, body) is grpc.StatusCode.UNAVAILABLE
    await asyncio.to_thread(postgres.start)
    assert await grpc_status(intake, body) is grpc.StatusCode.OK
    assert len(stored(store)) == 1 and counted(intake, "refused", reason="store") == 2


async def test_senders_are_told_to_wait_once_too_much_waits(start, store, monkeypatch):
    writing, may_write, add = threading.Event(), threading.Event(), store.add
    monkeypatch.setattr(
        store, "add", lambda items: [writing.set(), may_write.wait(60), add(items)][2]
    )
    monkeypatch.setattr(module, "MOST_WAITING", 2)
    monkeypatch.setattr(otlp, "_ANSWER_WITHIN_S", 60)
    intake = await start(store)
    waiting = [asyncio.create_task(send(intake, span()))]
    await eventually(writing.is_set)
    waiting.append(asyncio.create_task(send(intake, span(), span())))
    await eventually(lambda: intake._writer._waiting)
    assert (await post(intake, body_of(span()))).status_code == 503
    monkeypatch.setattr(otlp, "MOST_EXPORTS", 2)
    assert await grpc_status(intake, b"") is grpc.StatusCode.UNAVAILABLE
    may_write.set()
    await asyncio.gather(*waiting)
    assert len(stored(store)) == 3 and counted(intake, "refused", reason="busy") == 2


async def test_what_is_no_export_or_too_large_is_refused_for_good(start, store, monkeypatch):
    monkeypatch.setattr(otlp, "MOST_SPANS", 2)
    intake = await start(store)
    good, large, zipped = body_of(span()), bytes(LARGEST_EXPORT + 1), {"content-encoding": "gzip"}
    for status, *request in [
        (400, b"\xff\xff"),
        (400, b"[1]", JSON),
        (400, b'{"resourceSpans": [{"scopeSpans": 1}]}', JSON),
        (400, b'{"resourceSpans": [{"scopeSpans": [{"spans": [{"a": ' + b"[" * 100_000, JSON),
        (400, gzip.compress(good)[:-9], PROTOBUF | zipped),
        (401, good, PROTOBUF | {"host": "rebound.example"}),
        (404, good, PROTOBUF, "/v1/metrics"),
        (413, large),
        (413, gzip.compress(large), PROTOBUF | zipped),
        (413, body_of(span(), span(), span())),
        (415, good, {"content-type": "text/plain"}),
        (415, good, PROTOBUF | {"content-encoding": "br"}),
    ]:
        assert (await post(intake, *request)).status_code == status
    assert await grpc_status(intake, b"\xff\xff") is grpc.StatusCode.INVALID_ARGUMENT
    for compression in (None, grpc.Compression.Gzip):
        assert (
            await grpc_status(intake, large, (), compression) is grpc.StatusCode.RESOURCE_EXHAUSTED
        )
    await send(intake, span())
    assert len(stored(store)) == 1


async def test_the_token_is_asked_for_and_needed_off_loopback(start, store):
    intake = await start(store, b"s3cret")
    for given in ("", "Bearer wrong", "Basic s3cret"):
        answer = await post(intake, body_of(span()), PROTOBUF | {"authorization": given})
        status = await grpc_status(intake, body_of(span()), [("authorization", given)])
        assert (answer.status_code, status) == (401, grpc.StatusCode.UNAUTHENTICATED)
    assert counted(intake, "spans", result="stored") == 0
    for protocol in ("http", "grpc"):
        with pytest.raises(ConfigError, match=f"--otlp-{protocol}: .* pass --otlp-token-env"):
            Intake(store, **{protocol: Address("0.0.0.0", 4317)})


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_a_busy_port_is_named(store, protocol):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        intake = Intake(store, **{protocol: Address(*taken.getsockname())})
        with pytest.raises(ConfigError, match=f"in use; pass another --otlp-{protocol}"):
            await intake.__aenter__()


@pytest.mark.parametrize(("gateways_days", "kept"), [(None, [5, 1]), (2, [1])])
async def test_its_records_expire_as_the_gateways_ask_or_after_a_week(
    start, store, gateways_days, kept
):
    remember(store.name, "watch", 7, asked_days_ago=0)
    if gateways_days:
        remember(store.name, "g", gateways_days, asked_days_ago=0)
    await send(await start(store), *(span(start=time.time() - d * 86_400) for d in (9, 5, 1)))

    def ages():
        return [(datetime.now(UTC) - one.started_at) // timedelta(1) for one in stored(store)]

    await eventually(lambda: ages() == kept)


async def test_the_command_takes_spans_and_its_pages_say_what_they_lack(store, tmp_path):
    flags = ["--listen=127.0.0.1:0", "--otlp-http=127.0.0.1:0", "--otlp-token-env=TOKEN"]
    environ = os.environ | {"TOKEN": "s3cret", "PYTHONPROFILEIMPORTTIME": "1"}
    with (log := tmp_path / "log").open("w") as err:
        command = [*COMMAND, "watch", f"--records={store.name}", *flags]
        process = subprocess.Popen(command, env=environ, stderr=err)
    try:
        await eventually(lambda: "watching" in log.read_text(), PATIENCE_S)
        traces, ui = re.findall(r"http://\S+", log.read_text())
        body = body_of(*(span(start=time.time() - 3 * n) for n in range(1, 61)))
        async with httpx2.AsyncClient(timeout=PATIENCE_S) as http:
            for token, status in (("wrong", 401), ("s3cret", 200)):
                headers = PROTOBUF | {"authorization": f"Bearer {token}"}
                answer = await http.post(traces, content=body, headers=headers)
                assert answer.status_code == status
            paths = ("/metrics", "/incidents", "/report")
            metrics, incidents, report = [(await http.get(ui + path)).text for path in paths]
        process.terminate()
        assert await asyncio.to_thread(process.wait, PATIENCE_S) == 0
    finally:
        process.kill()
    assert 'tailgate_otlp_spans_total{result="stored"} 60' in metrics
    assert "The requests that failed, were cancelled or still hang" in report
    assert "come from vLLM's spans" in incidents
    imported = re.findall(r"\| +(\S+)\n", log.read_text())
    assert "tailgate.watch.otlp" in imported and "grpc" not in imported
