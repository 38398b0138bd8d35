"""A Record as OpenTelemetry spans: one SERVER span, and a CLIENT span for each attempt."""

from datetime import timedelta
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from tailgate import __version__
from tailgate.record import AttemptSpan, Record, Transient, format_time

_SCOPE = InstrumentationScope("tailgate", __version__)
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_FINE, _FAILED = Status(StatusCode.UNSET), Status(StatusCode.ERROR)
_NOT_SERVER_ERRORS = ("ok", "client_error", "cancelled")

# The semantic conventions package has these as deprecated, and some under older names.
_CONVENTIONS = {
    "operation": "gen_ai.operation.name",
    "model": "gen_ai.request.model",
    "stream": "gen_ai.request.stream",
    "max_tokens": "gen_ai.request.max_tokens",
    "choices": "gen_ai.request.choice.count",
    "thinking": "gen_ai.request.reasoning.level",
    "session": "gen_ai.conversation.id",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_write.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "status": "http.response.status_code",
    "user": "user.id",
}
_OURS = (
    *("record_id", "request_id", "upstream_request_id", "pool", "replica", "app", "run"),
    *("request_class", "template", "outcome", "error_reason", "attempts", "client_retry", "cache"),
    *("miss_reason", "upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms"),
    *("upstream_ttft_ms", "queue_ms", "prefill_ms", "ttft_ms", "first_answer_ms", "decode_ms"),
    *("tpot_ms", "finish_ms", "max_gap_ms", "stalls", "held_ms", "client_blocked_ms"),
    *("loop_lag_ms", "inflight", "engine_running", "engine_waiting", "kv_usage"),
)
_ATTRIBUTES = _CONVENTIONS | {field: f"tailgate.{field}" for field in _OURS}


def spans_of(record: Record, resource: Resource) -> list[ReadableSpan]:
    extra = record.transient
    if extra is None or record.trace_id is None:
        return []
    trace_id = int(record.trace_id, 16)
    state = TraceState.from_header([extra.tracestate]) if extra.tracestate else None
    start_ns = round(record.started_at.timestamp() * 1e6) * 1000

    def at(ms: float) -> int:
        return start_ns + round(ms * 1e6)

    def context(span_id: str, remote: bool = False) -> SpanContext:
        return SpanContext(trace_id, int(span_id, 16), remote, _SAMPLED, state)

    attributes = _request_attributes(record, extra)
    name = " ".join(filter(None, (record.operation, record.model))) if record.dialect else None
    server = ReadableSpan(
        name or extra.method,
        context(extra.span_id),
        context(extra.parent_span_id, remote=True) if extra.parent_span_id else None,
        resource,
        attributes,
        [Event(event, details, at(ms)) for ms, event, details in _events(record, extra)],
        kind=SpanKind.SERVER,
        status=_FAILED if "error.type" in attributes else _FINE,
        start_time=start_ns,
        end_time=at(record.total_ms or 0),
        instrumentation_scope=_SCOPE,
    )
    return [server] + [
        ReadableSpan(
            extra.method,
            context(attempt.span_id),
            server.context,
            resource,
            _attempt_attributes(attempt, number, extra.method),
            kind=SpanKind.CLIENT,
            status=_FAILED if attempt.failure else _FINE,
            start_time=at(attempt.start_ms),
            end_time=at(attempt.end_ms),
            instrumentation_scope=_SCOPE,
        )
        for number, attempt in enumerate(extra.attempts)
    ]


def _request_attributes(record: Record, extra: Transient) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        name: value
        for field, name in _ATTRIBUTES.items()
        if (value := getattr(record, field)) is not None
        and (record.dialect or not name.startswith("gen_ai."))
    }
    attributes["http.request.method"] = extra.method
    if record.dialect and extra.attempts:
        attributes["gen_ai.provider.name"] = extra.attempts[-1].provider
    if extra.response_id:
        attributes["gen_ai.response.id"] = extra.response_id
    if extra.response_model:
        attributes["gen_ai.response.model"] = extra.response_model
    if record.finish_reason:
        attributes["gen_ai.response.finish_reasons"] = (record.finish_reason,)
    if record.ttft_ms is not None:
        first_token = record.started_at + timedelta(milliseconds=record.ttft_ms)
        attributes["langfuse.observation.completion_start_time"] = format_time(first_token)
    refused_for_cause = record.outcome == "rejected" and (record.status or 0) < 500
    if record.outcome not in _NOT_SERVER_ERRORS and not refused_for_cause:
        attributes["error.type"] = record.outcome
    return attributes


def _events(record: Record, extra: Transient) -> list[tuple[float, str, dict[str, float] | None]]:
    last_token = None if record.ttft_ms is None else record.ttft_ms + (record.decode_ms or 0)
    moments = (
        (record.upload_ms, "body_received"),
        (extra.attempts[-1].start_ms if extra.attempts else None, "dispatched"),
        (record.ttft_ms, "first_token"),
        (record.first_answer_ms if record.first_answer_ms != record.ttft_ms else None, "answer"),
        (last_token, "last_token"),
    )
    events: list[tuple[float, str, dict[str, float] | None]]
    events = [(ms, name, None) for ms, name in moments if ms is not None]
    longest = sorted(record.gaps or (), key=lambda gap: -gap[1])[: record.stalls or 0]
    events += [(at_ms, "stall", {"tailgate.gap_ms": ms}) for at_ms, ms in longest]
    return sorted(events, key=lambda event: event[0])


def _attempt_attributes(attempt: AttemptSpan, number: int, method: str) -> dict[str, Any]:
    attributes = {
        "http.request.method": method,
        "http.request.resend_count": number or None,
        "http.response.status_code": attempt.status,
        "server.address": attempt.host,
        "server.port": attempt.port,
        "error.type": attempt.failure,
        "tailgate.pool": attempt.pool,
        "tailgate.replica": attempt.replica,
    }
    return {name: value for name, value in attributes.items() if value is not None}
