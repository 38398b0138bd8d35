import json
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from tailgate.store.records import RecordStore
from tests.support.records import record

START = datetime(2026, 3, 1, 10, tzinfo=UTC)
TRACE = "ab" * 16


def span(number, request_id="chatcmpl-x", at_s=0, name="llm_request"):
    """It takes 2 s, and queues for `number` ms."""
    latency = {"time_in_queue": number / 1000, "time_in_model_prefill": 0.1, "e2e": 2.0}
    latency |= {"time_to_first_token": 0.2, "time_in_model_decode": 1.8}
    attributes = {f"gen_ai.latency.{key}": value for key, value in latency.items()}
    attributes |= {"gen_ai.usage.prompt_tokens": 50, "gen_ai.usage.completion_tokens": 19}
    attributes |= {"gen_ai.request.id": request_id}
    start_ns = round((START.timestamp() + at_s) * 1e9)
    return ReadableSpan(
        name,
        SpanContext(int(TRACE, 16), number, False),
        resource=Resource({"k8s.pod.name": "vllm-0"}),
        attributes=attributes if name == "llm_request" else {},
        start_time=start_ns,
        end_time=start_ns + 2 * 10**9,
    )


def document(*spans):
    return MessageToJson(encode_spans(spans))  # with IDs in base64


def collector_lines(*spans):
    documents = [json.loads(document(one)) for one in spans]
    for one, written in zip(spans, documents, strict=True):
        ids = {"traceId": TRACE, "spanId": f"{one.context.span_id:016x}"}
        written["resourceSpans"][0]["scopeSpans"][0]["spans"][0] |= ids
    return "".join(json.dumps(written) + "\n" for written in documents)


def served(request_id, at_s=0, **fields):
    at = START + timedelta(seconds=at_s)
    fields = {"total_ms": 2005.0, "attempts": 1, "record_id": f"{at_s}{request_id:0>31}"} | fields
    return record(trace_id=TRACE, request_id=request_id, started_at=at, **fields)


def test_spans_become_records_once_in_either_form(desk):
    spans = span(5), span(6, name="Worker init")
    fields = "trace_id replica input_tokens total_ms ttft_ms queue_ms prefill_ms tpot_ms"
    assert desk.values(document(*spans), fields) == [(TRACE, "vllm-0", 50, 2000, 200, 5, 100, 100)]
    said = desk.take(collector_lines(*spans, span(7, at_s=9))).text
    assert "Added 1 record to tailgate.db; 1 already there" in said
    assert "Left out 1 span other than calls to a model" in said


CASES = {
    "alone in its trace, on a wrong clock": ([served("a")], [span(5, at_s=60)], [5]),
    "by the ID that was sent": (
        [served("a"), served("ab")],
        [span(5, "chatcmpl-ab"), span(6, "cmpl-a-0")],
        [6, 5],
    ),
    "by the engine's ID": (
        [served("a", upstream_request_id="resp_1"), served("b", upstream_request_id="resp_2")],
        [span(5, "resp_2")],
        [None, 5],
    ),
    "the last attempt": (
        [served("a", attempts=2)],
        [span(5, "chatcmpl-a"), span(6, "chatcmpl-a-0000000a1")],
        [6],
    ),
    "a failed attempt only": ([served("a", attempts=2)], [span(5, "chatcmpl-a")], [None]),
    "by time": ([served("a"), served("b", 5)], [span(5, at_s=5), span(6)], [6, 5]),
    "two requests at once": ([served("a"), served("b")], [span(5), span(6)], [None, None]),
    "two choices": ([served("x")], [span(5), span(6)], [None]),
    "another request of the trace": (
        [served("a", upstream_request_id="chatcmpl-a")],
        [span(5, at_s=60)],
        [None],
    ),
    "already measured": ([served("x", queue_ms=1.0)], [span(5)], [1]),
}


@pytest.mark.parametrize("case", CASES)
def test_spans_of_a_stored_trace_fill_its_records_and_add_none(desk, case):
    records, spans, queues = CASES[case]
    RecordStore("tailgate.db").add(records)
    filled = dict(desk.values(collector_lines(*spans), "request_id queue_ms"))
    assert filled == {one.request_id: ms for one, ms in zip(records, queues, strict=True)}
    assert [row["prefill_ms"] for row in desk.stored()].count(100) == len(
        list(filter(None, queues))
    )
    assert "Filled" not in desk.take(document(*spans)).text


def test_spans_of_something_else_are_refused(desk):
    assert "none of vLLM's llm_request spans" in desk.refusal(document(span(1, name="GET")))


def nested(*layers):
    """Spans of one program, each inside the one before, with their operations and tokens."""
    for number, (operation, tokens) in enumerate(layers, 1):
        attributes = {"gen_ai.operation.name": operation}
        if tokens:
            attributes |= {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 50}
            attributes |= {"gen_ai.usage.output_tokens": tokens}
        yield ReadableSpan(
            "span",
            SpanContext(int(TRACE, 16), number + 1, False),
            parent=SpanContext(int(TRACE, 16), number, False),
            attributes=attributes,
            start_time=round(START.timestamp() + number) * 10**9,
            end_time=round(START.timestamp() + 10 - number) * 10**9,
        )


NESTINGS = {
    "a framework's loop": ([("execute_event_loop_cycle", None), ("chat", 5)], [(5, 6000)]),
    "a framework's span of the call": ([("", 5), ("", None), ("generate_content", 5)], [(5, 4000)]),
    "a call made by another's tool": ([("chat", 9), ("chat", 5)], [(9, 8000), (5, 6000)]),
}


@pytest.mark.parametrize("case", NESTINGS)
def test_nested_spans_count_each_call_once(desk, case):
    layers, calls = NESTINGS[case]
    assert desk.values(document(*nested(*layers)), "output_tokens total_ms") == calls
