"""Our protobuf, byte for byte against the official encoder's."""

from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common._internal import _encode_attributes
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceState

from tailgate import __version__
from tailgate.record import AttemptSpan, Record, Transient
from tailgate.telemetry.spans import Attributes, export_request, spans_of

VALUES = st.one_of(
    st.booleans(),
    st.sampled_from([0, 1, 0.0, 1.0, -0.0, 127, 128, "x" * 127, "x" * 128, "é" * 9000]),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text(),
    st.tuples(st.text(), st.text()),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["a", "gen_ai.usage", "ключ" * 40]), VALUES))
def test_attributes_are_what_the_sdk_would_send(pairs):
    official = Span(attributes=_encode_attributes(pairs)).SerializeToString()
    ours, values = Attributes(9, [*pairs, "unknown"]), [*pairs.values(), None]
    assert ours.of(values) == ours.of(values) == official


def test_more_values_than_are_remembered():
    ours = Attributes(9, ["tokens"])
    for count in (*range(300), 5):
        assert Span.FromString(ours.of([count])).attributes[0].value.int_value == count


def test_half_a_surrogate_pair_does_not_spoil_the_batch():
    (pair,) = Span.FromString(Attributes(9, ["app"]).of(["a\ud83d"])).attributes
    assert pair.value.string_value == "a?"


def test_a_whole_export_is_what_the_sdk_would_send():
    trace, caller, server, client = "1a" * 16, "2b" * 8, "3c" * 8, "4d" * 8
    attempt = AttemptSpan(client, "p", "r", "pod", 8000, "vllm", 2, 5, 503, "status_503")
    extra = Transient(
        method="GET", span_id=server, parent_span_id=caller, tracestate="a=1", attempts=(attempt,)
    )
    started_at = datetime(2026, 1, 1, tzinfo=UTC)
    record = Record(
        record_id="id",
        trace_id=trace,
        started_at=started_at,
        outcome="ok",
        total_ms=7,
        transient=extra,
    )
    resource = {"service.name": "tailgate"}

    def at(ms):
        return int(started_at.timestamp()) * 10**9 + ms * 10**6

    def context(span_id):
        state = TraceState([("a", "1")])
        return SpanContext(int(trace, 16), int(span_id, 16), span_id == caller, trace_state=state)

    def span(span_id, parent_id, **fields):
        scope = InstrumentationScope("tailgate", __version__)
        ids = context(span_id), context(parent_id)
        return ReadableSpan("GET", *ids, Resource(resource), instrumentation_scope=scope, **fields)

    of_request = span(
        server,
        caller,
        kind=SpanKind.SERVER,
        start_time=at(0),
        end_time=at(7),
        attributes={
            "http.request.method": "GET",
            "tailgate.record_id": "id",
            "tailgate.outcome": "ok",
        },
        events=[Event("dispatched", timestamp=at(2))],
    )
    of_attempt = span(
        client,
        server,
        kind=SpanKind.CLIENT,
        start_time=at(2),
        end_time=at(5),
        status=Status(StatusCode.ERROR),
        attributes={
            "http.request.method": "GET",
            "http.response.status_code": 503,
            "server.address": "pod",
            "server.port": 8000,
            "error.type": "status_503",
            "tailgate.pool": "p",
            "tailgate.replica": "r",
        },
    )
    # Fields may come in any order, so the official parser puts ours in its own.
    ours = ExportTraceServiceRequest.FromString(export_request(resource, spans_of(record)))
    assert ours == encode_spans([of_request, of_attempt])
