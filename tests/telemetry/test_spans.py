"""Spans as a collector decodes them with the official protobufs."""

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tailgate.config import ConfigError
from tailgate.telemetry.exporters import tracing_from_environment
from tests.support.collector import Collector, attributes
from tests.support.upstream import healthy, replies
from tests.support.waiting import eventually, free_port

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


async def traced(harness, monkeypatch, **env):
    collector = await Collector.start(harness)
    for name, value in (collector.env | env).items():
        monkeypatch.setenv(name, value)
    return collector, *await harness.pair()


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_a_server_span_with_a_client_span_per_attempt(harness, protocol):
    calls = []

    async def busy_once(call):
        calls.append(call)
        await (replies({}, 503) if len(calls) == 1 else healthy)(call)

    urls = [(await harness.upstream(busy_once, engine="vllm")).url for _ in range(2)]
    collector = await Collector.start(harness, protocol)
    gateway = await harness.process(*(f"--upstream={url}" for url in urls), env=collector.env)
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "bank=1"}
    await gateway.send(headers=headers)
    (record,) = await gateway.stored(TRACE)
    assert await gateway.terminate() == 0

    server, failed, served = collector.spans
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert (server.kind, server.name) == (Span.SPAN_KIND_SERVER, "chat m")
    assert (server.parent_span_id.hex(), server.trace_state) == (PARENT, "bank=1")
    for span, call in zip((failed, served), calls, strict=True):
        assert (span.kind, span.parent_span_id) == (Span.SPAN_KIND_CLIENT, server.span_id)
        assert call.headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
        assert call.headers["tracestate"] == "bank=1"
        assert server.start_time_unix_nano < span.start_time_unix_nano
        assert span.end_time_unix_nano <= server.end_time_unix_nano
        assert not any(name.startswith("gen_ai.") for name in attributes(span))
    codes = [span.status.code for span in collector.spans]
    assert codes == [Status.STATUS_CODE_UNSET, Status.STATUS_CODE_ERROR, Status.STATUS_CODE_UNSET]
    assert (
        attributes(server).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": "m",
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.response.time_to_first_chunk": record["ttft_ms"] / 1000,
            "gen_ai.usage.input_tokens": 10,
            "gen_ai.usage.output_tokens": 3,
            "tailgate.ttft_ms": record["ttft_ms"],
            "tailgate.record_id": record["record_id"],
        }.items()
    )
    (first_token,) = (event for event in server.events if event.name == "first_token")
    after_ns = first_token.time_unix_nano - server.start_time_unix_nano
    assert after_ns / 1e6 == pytest.approx(record["ttft_ms"])
    resource = collector.exports[0].resource_spans[0].resource
    assert attributes(resource)["service.name"] == "tailgate"


async def test_an_unsampled_caller_gets_no_span_but_a_record(harness, monkeypatch):
    collector, upstream, gateway = await traced(harness, monkeypatch)
    await gateway.send(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    await gateway.send()
    unsampled, sampled = [await gateway.record() for _ in range(2)]
    await eventually(lambda: collector.spans)
    assert {span.trace_id.hex() for span in collector.spans} == {sampled.trace_id}
    assert unsampled.trace_id == TRACE
    assert upstream.calls[0].headers["traceparent"].endswith("-00")


@pytest.mark.parametrize(
    "given",
    [f"00-{'0' * 32}-{PARENT}-01", f"ff-{TRACE}-{PARENT}-01", f"00-{TRACE}-{PARENT}-01-x", "junk"],
)
async def test_a_malformed_traceparent_starts_a_new_trace(harness, given):
    upstream, gateway = await harness.pair()
    await gateway.send(headers={"traceparent": given, "tracestate": "a=1"})
    trace_id = (await gateway.record()).trace_id
    assert trace_id not in given
    assert upstream.calls[0].headers["traceparent"].startswith(f"00-{trace_id}-")
    assert "tracestate" not in upstream.calls[0].headers


async def test_without_tracing_the_callers_trace_passes_unbroken(harness):
    upstream, gateway = await harness.pair()
    await gateway.send(headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    assert upstream.calls[0].headers["traceparent"] == f"00-{TRACE}-{PARENT}-01"


async def test_a_dead_collector_is_counted_and_harms_nothing(harness):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    env["OTEL_EXPORTER_OTLP_TIMEOUT"] = "1"
    gateway = await harness.process("--upstream", (await harness.upstream()).url, env=env)
    assert (await gateway.send()).status == 200
    await eventually(lambda: gateway.metric("tailgate_dropped_total", kind="spans"))
    assert await gateway.metric("tailgate_dropped_total", kind="records") == 0
    assert await gateway.terminate() == 0


def test_the_standard_variables_are_honoured(monkeypatch):
    assert tracing_from_environment() is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://ann:pw@127.0.0.1:1")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    tracing = tracing_from_environment()
    assert tracing.endpoint == "127.0.0.1:1"
    assert sum(tracing.samples(f"{n:x}" * 32, False) for n in range(16)) == 4
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "25%")
    with pytest.raises(ConfigError, match="OTEL_TRACES_SAMPLER_ARG"):
        tracing_from_environment()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert tracing_from_environment() is None


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_spans_in_plain_text_never_go_to_the_environments_proxy(harness, protocol):
    upstream, proxy = await harness.upstream(), await harness.upstream(replies({}, 502))
    collector = await Collector.start(harness, protocol)
    proxied = {"http_proxy": proxy.url, "https_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
    gateway = await harness.process(f"--upstream={upstream.url}", env=collector.env | proxied)
    await gateway.send()
    assert await gateway.terminate() == 0
    assert (len(collector.spans), proxy.calls) == (2, [])
