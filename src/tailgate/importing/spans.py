"""OpenTelemetry spans of model calls, as records.

An engine's span, such as vLLM's `llm_request`, knows its queue, prefill and decode times. A
caller's span follows the GenAI conventions, and knows the model and the failures. Only the
attributes named here are read, so no prompt is. A record's ID is its trace's and its span's, so
a span that comes twice is stored once.
"""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from tailgate.importing.cells import EPOCH, LARGEST_COUNT, LONGEST_MS, YEARS, is_name, status_in
from tailgate.importing.columns import Column
from tailgate.record import Outcome, Record, cache_result

_OTLP_ROOTS = ("resourceSpans", "resource_spans", "batches")  # the last is Tempo's
_OTLP_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_TRACE_DIGITS, _SPAN_DIGITS = 32, 16
_STATUS_ERROR = 2
_FIRST_UNIX_NS = 10**18
_MALFORMED = (AttributeError, KeyError, OverflowError, TypeError, ValueError)

# Each field comes from the first of its attributes that the span or its resource has.
_SECONDS = {
    "total_ms": ("gen_ai.latency.e2e",),
    "ttft_ms": (
        "gen_ai.latency.time_to_first_token",
        "gen_ai.response.time_to_first_chunk",
        "gen_ai.server.time_to_first_token",
    ),
    "upstream_ttft_ms": ("gen_ai.latency.time_to_first_token",),
    "queue_ms": ("gen_ai.latency.time_in_queue",),
    "prefill_ms": ("gen_ai.latency.time_in_model_prefill",),
    "decode_ms": ("gen_ai.latency.time_in_model_decode",),
}
_COUNTS = {
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "cached_tokens": ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cached_tokens"),
    "cache_write_tokens": (
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
    ),
    "reasoning_tokens": ("gen_ai.usage.reasoning.output_tokens",),
    "max_tokens": ("gen_ai.request.max_tokens",),
    "choices": ("gen_ai.request.n", "gen_ai.request.choice.count"),
    "status": ("http.response.status_code",),
}
_NAMES = {
    "upstream_request_id": ("gen_ai.request.id", "gen_ai.response.id"),
    # A failure has no response, and should count for the same model as the successes.
    "model": ("gen_ai.request.model", "gen_ai.response.model"),
}
_ENGINE_NAMES = {"replica": ("k8s.pod.name", "host.name", "service.instance.id")}
_CALLER_NAMES = {"replica": ("server.address",), "app": ("service.name",)}
# Agents and tools have GenAI spans too, around the calls and often with their tokens summed.
_NO_CALL = re.compile(r"agent|tool|workflow|retriev|memory|chain|task|plan|fetch|evaluat")
_OPERATIONS = {
    "embeddings": re.compile(r"embed"),
    "text_completion": re.compile(r"text_completion"),
    "chat": re.compile(r"chat|completion|generat|responses|messages"),
}

_DEEPEST_NESTING = 32  # of the spans around a call's. A damaged file may have a circle.
_CLOCK_SKEW_MS = 250
_ENGINE_PREFIX = re.compile(r"^(?:chatcmpl|cmpl|embd|resp|msg)[-_]")


@dataclass
class Converted:
    records: list[Record] = field(default_factory=list)
    other: int = 0  # spans that are no call to a model
    malformed: int = 0
    withheld: int = 0  # names that were left out, as they may be prompts
    parents: dict[str, str] = field(default_factory=dict)  # of all spans, named as records are


class _Span(NamedTuple):
    name: Any
    trace_id: Any
    span_id: Any
    parent_id: Any
    start_ns: Any
    end_ns: Any
    failed: bool
    attributes: dict[str, Any]


def holds_spans(document: dict[str, Any]) -> bool:
    return _layout_of(document) is not None


def records_from_otlp(document: dict[str, Any]) -> Converted:
    """From OTLP's JSON form, Jaeger's or one flat span. Bad input is only counted."""
    converted = Converted()
    try:
        spans = list((_layout_of(document) or _otlp_spans)(document))
    except _MALFORMED:
        return Converted(malformed=1)
    for span in spans:
        with suppress(*_MALFORMED):  # as for a span that has no parent
            converted.parents[_record_id(span, span.span_id)] = _record_id(span, span.parent_id)
        try:
            if _is_call(span):
                converted.records.append(_record(span, converted))
            else:
                converted.other += 1
        except _MALFORMED:
            converted.malformed += 1
    return converted


def is_from_span(record: Record) -> bool:
    return record.source == "import" and record.record_id[:-_SPAN_DIGITS] == record.trace_id


def operation_of(word: str) -> str:
    """The record's word for what another program calls an operation."""
    return next((ours for ours, form in _OPERATIONS.items() if form.search(word.lower())), "other")


def _layout_of(document: dict[str, Any]) -> Any:
    if any(isinstance(document.get(root), list) for root in _OTLP_ROOTS):
        return _otlp_spans
    if {"spans", "processes"} <= document.keys():
        return _jaeger_spans
    has_id = "span_id" in document or isinstance(document.get("context"), dict)
    return (
        _flat_spans if has_id and {"name", "attributes", "start_time"} <= document.keys() else None
    )


def _otlp_spans(document: dict[str, Any]) -> Iterator[_Span]:
    def attributes(holder: dict[str, Any]) -> dict[str, Any]:
        pairs = ((pair["key"], pair.get("value") or {}) for pair in holder.get("attributes") or ())
        return {key: value for key, typed in pairs for value in typed.values()}

    for group in _first(document, _OTLP_ROOTS) or ():
        resource = attributes(group.get("resource") or {})
        for scope in _first(group, _OTLP_SCOPES) or ():
            for span in scope.get("spans") or ():
                yield _Span(
                    span.get("name"),
                    _first(span, ("traceId", "trace_id")),
                    _first(span, ("spanId", "span_id")),
                    _first(span, ("parentSpanId", "parent_span_id")),
                    _first(span, ("startTimeUnixNano", "start_time_unix_nano")),
                    _first(span, ("endTimeUnixNano", "end_time_unix_nano")),
                    _is_error((span.get("status") or {}).get("code")),
                    resource | attributes(span),
                )


def _jaeger_spans(trace: dict[str, Any]) -> Iterator[_Span]:
    for span in trace["spans"]:
        process = trace["processes"][span["processID"]]
        tags = {tag["key"]: tag["value"] for tag in (process.get("tags") or []) + span["tags"]}
        parents = (one["spanID"].zfill(_SPAN_DIGITS) for one in span.get("references") or ())
        yield _Span(
            span["operationName"],
            span["traceID"].zfill(_TRACE_DIGITS),
            span["spanID"].zfill(_SPAN_DIGITS),
            next(parents, None),
            int(span["startTime"]) * 1000,
            (int(span["startTime"]) + int(span["duration"])) * 1000,
            tags.get("error") is True,
            tags | {"service.name": process.get("serviceName")},
        )


def _flat_spans(span: dict[str, Any]) -> Iterator[_Span]:
    """As Python's console exporter prints a span, or as a program saves the SDK's fields."""

    def nanoseconds(time: str | int) -> int:
        if isinstance(time, int) and time >= _FIRST_UNIX_NS:
            return time
        return (datetime.fromisoformat(str(time)) - EPOCH) // timedelta(microseconds=1) * 1000

    ids, status = span.get("context") or span, span.get("status") or {}
    yield _Span(
        span.get("name"),
        ids["trace_id"].removeprefix("0x"),
        ids["span_id"].removeprefix("0x"),
        str(_first(span, ("parent_id", "parent_span_id"))).removeprefix("0x"),
        nanoseconds(span["start_time"]),
        nanoseconds(span["end_time"]),
        _is_error(_first(status, ("status_code", "code")) if isinstance(status, dict) else status),
        ((span.get("resource") or {}).get("attributes") or {}) | span["attributes"],
    )


def _is_error(status: Any) -> bool:
    return status == _STATUS_ERROR or str(status).upper().endswith("ERROR")


def _is_engines(span: _Span) -> bool:
    return span.name == "llm_request" or "gen_ai.latency.e2e" in span.attributes


def _is_call(span: _Span) -> bool:
    if _is_engines(span):
        return True
    operation = span.attributes.get("gen_ai.operation.name") or ""
    if _NO_CALL.search(operation):
        return False
    if operation_of(operation) != "other":
        return True
    # Frameworks make up operations, and older spans name none. But every call has a model, and
    # tokens unless it failed.
    has_result = span.failed or _first(span.attributes, _COUNTS["input_tokens"]) is not None
    return has_result and _first(span.attributes, _NAMES["model"]) is not None


def _record(span: _Span, converted: Converted) -> Record:
    attributes, is_engines = span.attributes, _is_engines(span)
    values: dict[str, Any] = {}
    for name, keys in _SECONDS.items():
        # vLLM subtracts timestamps that are 0 if the request never got that far.
        if (seconds := _first(attributes, keys)) is not None:
            ms = round(float(seconds) * 1000, 3)
            values[name] = ms if 0 <= ms <= LONGEST_MS else None
    for name, keys in _COUNTS.items():
        if (count := _first(attributes, keys)) is not None and 0 <= float(count) <= LARGEST_COUNT:
            values[name] = int(float(count))
    for name, keys in (_NAMES | (_ENGINE_NAMES if is_engines else _CALLER_NAMES)).items():
        if isinstance(text := _first(attributes, keys), str) and text:
            if text.isprintable() and is_name(text, Column(name, name)):
                values[name] = text
            else:
                converted.withheld += 1
    if "total_ms" not in values:
        values["total_ms"] = (int(span.end_ns) - int(span.start_ns)) / 1e6
        if not 0 <= values["total_ms"] <= LONGEST_MS:
            raise ValueError("the span ends before it starts")
    record = Record(
        record_id=_record_id(span, span.span_id),
        trace_id=_hex_id(span.trace_id, _TRACE_DIGITS),
        started_at=EPOCH + timedelta(microseconds=int(span.start_ns) // 1000),
        source="import",
        engine="vllm" if span.name == "llm_request" else None,
        **values,
    )
    if record.started_at.year not in YEARS:
        raise ValueError("the span's time is out of range")
    if operation := attributes.get("gen_ai.operation.name"):
        record.operation = operation_of(operation)
    if record.replica and not is_engines and (port := attributes.get("server.port")):
        record.replica += f":{int(port)}"
    if span.failed or "error.type" in attributes:
        record.status = record.status or status_in(str(attributes.get("error.type")))
        record.outcome = outcome_of(record.status)
    _derive(record, is_engines)
    return record


def outcome_of(status: int | None) -> Outcome:
    """Of a request that failed. 499 is nginx's status for a client that left."""
    if status == 499:
        return "cancelled"
    return "client_error" if status in range(400, 500) and status != 429 else "upstream_error"


def _derive(record: Record, is_engines: bool) -> None:
    if (record.cached_tokens or 0) > (record.input_tokens or 0):
        record.cached_tokens = None  # the conventions count it in, but not every program does
    record.cache = cache_result(record.input_tokens, record.cached_tokens)
    if record.outcome != "ok":
        return
    if not is_engines and record.ttft_ms is not None and record.ttft_ms < (record.total_ms or 0):
        record.decode_ms = round((record.total_ms or 0) - record.ttft_ms, 6)
    # Reasoning may have been hidden, and so have come before the first token.
    is_plain = not record.reasoning_tokens and (record.choices or 1) == 1
    if is_plain and record.decode_ms is not None and (tokens := record.output_tokens or 0) > 1:
        record.tpot_ms = round(record.decode_ms / (tokens - 1), 6)


def _first(holder: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def _record_id(span: _Span, span_id: str) -> str:
    return _hex_id(span.trace_id, _TRACE_DIGITS) + _hex_id(span_id, _SPAN_DIGITS)


def _hex_id(text: str, digits: int) -> str:
    """OTLP says hex, but protobuf's own JSON printer writes base64."""
    if not re.fullmatch(rf"[0-9a-fA-F]{{{digits}}}", text):
        text = base64.b64decode(text, validate=True).hex()
    if len(text) != digits:
        raise ValueError("the ID has the wrong length")
    return text.lower()


def innermost(records: Sequence[Record], parents: dict[str, str]) -> list[Record]:
    """One record for a call that a framework, a client, a proxy and the engine all traced.

    Their spans are nested or share a response ID. Those nearest to the engine are kept, and learn
    the model and the app from the others.
    """
    calls = defaultdict(list)
    for record in _without_wrappers(records, parents):
        # vLLM numbers the prompts of a completions call.
        calls[(record.upstream_request_id or record.record_id).removesuffix("-0")].append(record)
    kept = []
    for views in calls.values():
        inner, *outer = sorted(views, key=lambda r: (r.upstream_ttft_ms is None, r.total_ms or 0))
        own = [r for r in views if (r.engine, r.app) == (inner.engine, inner.app)]
        for record in own if len(own) < len(views) else ():
            record.model = next(filter(None, (r.model for r in (record, *outer))), None)
            record.app = outer[-1].app or record.app
        kept += own
    return kept


def _without_wrappers(records: Sequence[Record], parents: dict[str, str]) -> list[Record]:
    by_id, wrappers = {record.record_id: record for record in records}, set()
    for record in records:
        around = record.record_id
        for _ in range(_DEEPEST_NESTING):
            if (around := parents.get(around, "")) in ("", record.record_id):
                break
            # With another answer it is a call of its own, as one whose tool calls a model too.
            if (outer := by_id.get(around)) and outer.output_tokens in (None, record.output_tokens):
                wrappers.add(around)
                record.model, record.app = record.model or outer.model, outer.app or record.app
    return [record for record in records if record.record_id not in wrappers]


def pair_up(spans: Sequence[Record], stored: Sequence[Record]) -> list[tuple[Record, Record]]:
    """(span, record) for those of one trace that can only be each other's.

    A trace may hold many requests, and several attempts of each. Only the last attempt's times
    are the record's.
    """
    by_id = {span.record_id: [r for r in stored if _names_last_attempt(span, r)] for span in spans}
    claimed = {record.record_id for found in by_id.values() if len(found) == 1 for record in found}
    free = [record for record in stored if record.record_id not in claimed]
    pairs = []
    for span in spans:
        found = by_id[span.record_id]
        if not found and any(_names_any_attempt(span, record) for record in stored):
            continue
        if len(found) != 1:
            found = [record for record in found or free if _during_last_attempt(span, record)]
        if not found and len(spans) == len(stored) == 1 and _could_be(span, stored[0]):
            found = list(stored)
        if len(found) == 1:
            pairs.append((span, found[0]))
    spans_of = Counter(record.record_id for _, record in pairs)
    return [(span, record) for span, record in pairs if spans_of[record.record_id] == 1]


def _sent_ids(span: Record) -> set[str]:
    """vLLM wraps the ID that it was sent, and numbers the prompts of a completions call."""
    whole = span.upstream_request_id or ""
    forms = {whole, _ENGINE_PREFIX.sub("", whole)}
    return forms | {form.removesuffix("-0") for form in forms if whole.startswith(("cmpl", "embd"))}


def _retry_prefix(record: Record) -> str:
    """The gateway sends a retry under this ID, followed by the attempt's number."""
    return f"{record.request_id}-{record.record_id[-8:]}"


def _names_last_attempt(span: Record, record: Record) -> bool:
    earlier = max((record.attempts or 1) - 1, 0)
    names = {record.upstream_request_id, f"{_retry_prefix(record)}{earlier}"}
    return not _sent_ids(span).isdisjoint(names if earlier else names | {record.request_id})


def _names_any_attempt(span: Record, record: Record) -> bool:
    return (record.attempts or 1) > 1 and any(
        name == record.request_id or name.startswith(_retry_prefix(record))
        for name in _sent_ids(span)
    )


def _during_last_attempt(span: Record, record: Record) -> bool:
    """Whether both began and ended together, as far as two clocks can say."""
    before = (record.upload_ms, record.gateway_ms, record.wait_ms, record.retry_ms)
    start_ms = (span.started_at - record.started_at).total_seconds() * 1000
    end_ms = start_ms + (span.total_ms or 0)
    began = start_ms >= sum(filter(None, before)) - _CLOCK_SKEW_MS
    return began and abs(end_ms - (record.total_ms or 0)) <= _CLOCK_SKEW_MS


def _could_be(span: Record, record: Record) -> bool:
    """With nothing else in the trace, only a retry or two different IDs keep the two apart."""
    ids = (span.upstream_request_id or "", record.upstream_request_id or "")
    return (record.attempts or 1) == 1 and not all(map(_ENGINE_PREFIX.match, ids))
