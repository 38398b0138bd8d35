"""vLLM's `llm_request` spans in OTLP JSON, as rows with the Record's field names."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from tailgate.importing.problems import Remarks
from tailgate.record import Record

_ROOTS = ("resourceSpans", "resource_spans", "batches")  # the last is Tempo's
_SECONDS = {
    "total_ms": "gen_ai.latency.e2e",
    "ttft_ms": "gen_ai.latency.time_to_first_token",
    "upstream_ttft_ms": "gen_ai.latency.time_to_first_token",
    "queue_ms": "gen_ai.latency.time_in_queue",
    "prefill_ms": "gen_ai.latency.time_in_model_prefill",
    "decode_ms": "gen_ai.latency.time_in_model_decode",
}
_ATTRIBUTES = {  # of the span or its resource; the first that is there
    "upstream_request_id": ("gen_ai.request.id",),
    "model": ("gen_ai.response.model", "gen_ai.request.model"),
    "input_tokens": ("gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens"),
    "output_tokens": ("gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens"),
    "max_tokens": ("gen_ai.request.max_tokens",),
    "choices": ("gen_ai.request.n",),
    "replica": ("k8s.pod.name", "host.name", "service.instance.id"),
}
_MALFORMED = (AttributeError, KeyError, OverflowError, TypeError, ValueError)


def is_otlp(document: dict[str, Any]) -> bool:
    return any(isinstance(document.get(root), list) for root in _ROOTS)


def is_from_span(record: Record) -> bool:
    return record.source == "import" and record.record_id[:-16] == record.trace_id


def span_rows(document: dict[str, Any], line: int, remarks: Remarks) -> Iterator[dict[str, Any]]:
    try:
        spans = [
            (span, _attributes(group.get("resource") or {}))
            for group in _either(document, *_ROOTS)
            for scope in _either(group, "scopeSpans", "scope_spans", "instrumentationLibrarySpans")
            or ()
            for span in scope.get("spans") or ()
        ]
    except _MALFORMED:
        remarks.bad(line, "these spans are not laid out as OTLP JSON")
        return
    for span, resource in spans:
        try:
            attributes = resource | _attributes(span)
            if span.get("name") == "llm_request" or _SECONDS["total_ms"] in attributes:
                yield _row(span, attributes)
            else:
                remarks.passed_over["other span"] += 1
        except _MALFORMED:
            remarks.bad(line, "a span lacks its IDs or times, or has a latency that is no number")


def _row(span: dict[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    trace_id = _hex_id(_either(span, "traceId", "trace_id"), 32)
    start_ns = int(_either(span, "startTimeUnixNano", "start_time_unix_nano"))
    row = {field: _either(attributes, *names) for field, names in _ATTRIBUTES.items()}
    for field, name in _SECONDS.items():
        seconds = float(attributes.get(name, -1))
        # vLLM subtracts timestamps that are 0 if the request never got that far.
        row[field] = round(seconds * 1000, 3) if seconds >= 0 else None
    if _SECONDS["total_ms"] not in attributes:
        end_ns = int(_either(span, "endTimeUnixNano", "end_time_unix_nano"))
        row["total_ms"] = (end_ns - start_ns) / 1e6
    failed = (span.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR")
    return row | {
        "record_id": trace_id + _hex_id(_either(span, "spanId", "span_id"), 16),
        "trace_id": trace_id,
        "started_at": start_ns,
        "outcome": "upstream_error" if failed else "ok",
    }


def _either(holder: dict[str, Any], *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def _attributes(holder: dict[str, Any]) -> dict[str, Any]:
    pairs = ((pair["key"], pair.get("value") or {}) for pair in holder.get("attributes") or ())
    return {key: value for key, typed in pairs for value in typed.values()}


def _hex_id(text: str, digits: int) -> str:
    """OTLP says hex, but protobuf's own JSON printer writes base64."""
    if not re.fullmatch(rf"[0-9a-fA-F]{{{digits}}}", text):
        text = base64.b64decode(text, validate=True).hex()
    if len(text) != digits:
        raise ValueError
    return text.lower()
