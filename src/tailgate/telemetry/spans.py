"""A Record as OTLP spans: one SERVER span, and a CLIENT span for each attempt.

We write the protobuf ourselves. The SDK builds three message objects for each attribute, which
would be a third of a request's CPU. A message is just its fields one after another, so the fields
that repeat are encoded once. Tests hold the result to the official encoder's.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import lru_cache
from operator import attrgetter, getitem, itemgetter
from struct import Struct

from opentelemetry.trace import TraceState

from tailgate import __version__
from tailgate.record import AttemptSpan, Record, Source, Transient, format_time, source_of

Value = bool | int | float | str | tuple[str, ...]

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_pack_double = Struct("<d").pack
_pack_fixed64 = Struct("<BQ").pack
_pack_fixed32 = Struct("<I").pack
_ONE_BYTE = [bytes([number]) for number in range(0x80)]
_TIME_BYTES = _DOUBLE_BYTES = 8
_REMEMBERED = 128  # values of one key

# Field numbers of KeyValue, ArrayValue and AnyValue.
_KEY, _VALUE, _ITEM = 1, 2, 1
_STRING, _BOOL, _INT, _DOUBLE, _ARRAY = 1, 2, 3, 4, 5


def _varint(number: int) -> bytes:
    if number < 0x80:
        return _ONE_BYTE[number]
    return (number & 0x7F | 0x80).to_bytes() + _varint(number >> 7)


@lru_cache(1024)
def _opening(field: int, size: int) -> bytes:
    """The tag and length that come before a field of so many bytes."""
    return _varint(field << 3 | _SIZED) + _varint(size)


def _sized(field: int, data: bytes) -> bytes:
    """Bytes, text or a message."""
    return _opening(field, len(data)) + data


def _text(field: int, value: str) -> bytes:
    return _sized(field, value.encode(errors="replace"))


def _integer(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value % 2**64)


def _fixed32(field: int, value: int) -> bytes:
    return _varint(field << 3 | _FIXED32) + _pack_fixed32(value)


def _fixed64(field: int, value: int) -> bytes:
    """The field must be numbered below 16, so that its tag is one byte."""
    return _pack_fixed64(field << 3 | _FIXED64, value)


class Attributes:
    """A repeated KeyValue with these keys. Each must keep to one type, since 1 == 1.0 == True."""

    def __init__(self, field: int, keys: Iterable[str]) -> None:
        self._by_key = [_Encodings(field, key) for key in keys]

    def of(self, values: Iterable[Value | None]) -> bytes:
        """A key whose value is None is left out."""
        return b"".join(map(getitem, self._by_key, values))


class _Encodings(dict[Value | None, bytes]):
    """The encoded attribute for each recent value of one key."""

    def __init__(self, field: int, key: str) -> None:
        self._field, self._key = field, _text(_KEY, key)
        self.before_double = self._encode(0.0)[:-_DOUBLE_BYTES]

    def __missing__(self, value: Value | None) -> bytes:
        if type(value) is float:
            return self.before_double + _pack_double(value)
        if len(self) >= _REMEMBERED:
            self.clear()
        self[value] = encoded = b"" if value is None else self._encode(value)
        return encoded

    def _encode(self, value: Value) -> bytes:
        if type(value) is str:  # most are IDs, of one length and never seen before
            data = value.encode(errors="replace")
            return _before_text(self._field, self._key, len(data)) + data
        return _sized(self._field, self._key + _sized(_VALUE, _any_value(value)))


@lru_cache(1024)
def _before_text(field: int, key: bytes, size: int) -> bytes:
    whole = _sized(field, key + _sized(_VALUE, _sized(_STRING, bytes(size))))
    return whole[: len(whole) - size]


def _any_value(value: Value) -> bytes:
    if isinstance(value, str):
        return _sized(_STRING, value.encode(errors="replace"))
    if isinstance(value, int):
        return _integer(_BOOL if isinstance(value, bool) else _INT, value)
    if isinstance(value, float):
        return _ONE_BYTE[_DOUBLE << 3 | _FIXED64] + _pack_double(value)
    return _sized(_ARRAY, b"".join(_sized(_ITEM, _any_value(item)) for item in value))


# Field numbers and constants of OTLP's trace.proto.
_TRACE_ID, _SPAN_ID, _PARENT_ID = _opening(1, 16), _opening(2, 8), _opening(4, 8)
_TRACE_STATE, _NAME, _KIND = 3, 5, 6
_START, _END, _times = _fixed64(7, 0)[0], _fixed64(8, 0)[0], Struct("<BQBQ").pack
_ATTRIBUTES, _EVENTS, _STATUS, _FLAGS = 9, 11, 15, 16
_EVENT_TIME, _EVENT_NAME, _EVENT_ATTRIBUTES = 1, 2, 3
_HEADING, _CONTENT = 1, 2  # ResourceSpans has a resource and scopes; ScopeSpans a scope and spans
_RESOURCE_SPANS, _RESOURCE_ATTRIBUTES, _SCOPE_NAME, _SCOPE_VERSION = 1, 1, 1, 2
_STATUS_CODE, _CODE_ERROR, _KIND_SERVER, _KIND_CLIENT = 3, 2, 2, 3
_HAS_IS_REMOTE, _IS_REMOTE = 0x100, 0x200

# Fields that are the same in many spans.
_SERVER, _CLIENT = _integer(_KIND, _KIND_SERVER), _integer(_KIND, _KIND_CLIENT)
_FINE, _FAILED = _sized(_STATUS, b""), _sized(_STATUS, _integer(_STATUS_CODE, _CODE_ERROR))
_LOCAL_PARENT = _fixed32(_FLAGS, _HAS_IS_REMOTE)
_REMOTE_PARENT = _fixed32(_FLAGS, _HAS_IS_REMOTE | _IS_REMOTE)
_SCOPE = _sized(_HEADING, _text(_SCOPE_NAME, "tailgate") + _text(_SCOPE_VERSION, __version__))

# A span's attributes, by the Record's field. The names are spelt out, because the semantic
# conventions package marks its GenAI names as deprecated and lacks some of today's.
_GEN_AI = {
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
    "transient.response_id": "gen_ai.response.id",
    "transient.response_model": "gen_ai.response.model",
}
_OURS = (
    *("record_id", "request_id", "upstream_request_id", "pool", "replica", "app", "run"),
    *("request_class", "template", "outcome", "error_reason", "attempts", "client_retry", "cache"),
    *("miss_reason", "upload_ms", "gateway_ms", "wait_ms", "retry_ms", "connect_ms"),
    *("upstream_ttft_ms", "queue_ms", "prefill_ms", "ttft_ms", "first_answer_ms", "decode_ms"),
    *("tpot_ms", "finish_ms", "max_gap_ms", "stalls", "held_ms", "client_blocked_ms"),
    *("loop_lag_ms", "inflight", "engine_running", "engine_waiting", "kv_usage"),
)
_EVERY_REQUEST = {
    "transient.method": "http.request.method",
    "status": "http.response.status_code",
    "user": "user.id",
    **{field: f"tailgate.{field}" for field in _OURS},
}


def _copied(names: Mapping[str, str]) -> Callable[[Record], bytes]:
    """A function that encodes these fields of a Record, under their attributes' names."""
    times = [field for field in names if field.endswith("_ms")]  # they are never worth remembering
    others = [field for field in names if field not in times]
    attributes = Attributes(_ATTRIBUTES, [names[field] for field in others])
    openings = [_Encodings(_ATTRIBUTES, names[field]).before_double for field in times]
    times_of, others_of = attrgetter(*times), attrgetter(*others)

    def encode(record: Record) -> bytes:
        pairs = zip(openings, times_of(record), strict=True)
        doubles = [opening + _pack_double(ms) for opening, ms in pairs if ms is not None]
        return attributes.of(others_of(record)) + b"".join(doubles)

    return encode


_of_inference, _of_other_call = _copied(_GEN_AI | _EVERY_REQUEST), _copied(_EVERY_REQUEST)
_DERIVED = Attributes(
    _ATTRIBUTES,
    (
        *("gen_ai.provider.name", "gen_ai.response.finish_reasons"),
        "gen_ai.response.time_to_first_chunk",
        *("langfuse.observation.completion_start_time", "error.type"),
    ),
)
_OF_ATTEMPT = Attributes(
    _ATTRIBUTES,
    (
        *("http.request.method", "http.request.resend_count", "http.response.status_code"),
        *("server.address", "server.port", "error.type", "tailgate.pool", "tailgate.replica"),
    ),
)
_OF_STALL = Attributes(_EVENT_ATTRIBUTES, ["tailgate.gap_ms"])


def export_request(resource: Mapping[str, Value], spans: Iterable[bytes]) -> bytes:
    """An ExportTraceServiceRequest."""
    heading = _sized(_HEADING, Attributes(_RESOURCE_ATTRIBUTES, resource).of(resource.values()))
    return _sized(_RESOURCE_SPANS, heading + _sized(_CONTENT, b"".join((_SCOPE, *spans))))


def spans_of(record: Record) -> list[bytes]:
    extra = record.transient
    if extra is None or record.trace_id is None:
        return []
    trace = _TRACE_ID + bytes.fromhex(record.trace_id)
    if extra.tracestate:
        trace += _text(_TRACE_STATE, TraceState.from_header([extra.tracestate]).to_header())
    start_ns = round(record.started_at.timestamp() * 1e6) * 1000
    server_id, parent_id = bytes.fromhex(extra.span_id), extra.parent_span_id
    error = _error_type(record)
    server = [
        *(trace, _SPAN_ID, server_id),
        _PARENT_ID + bytes.fromhex(parent_id) + _REMOTE_PARENT if parent_id else _LOCAL_PARENT,
        _named(record.operation, record.model) if record.dialect else _named(extra.method),
        _SERVER,
        _times(_START, start_ns, _END, start_ns + round((record.total_ms or 0) * 1e6)),
        _of_inference(record) if record.dialect else _of_other_call(record),
        _derived_attributes(record, extra, error),
        _FAILED if error else _FINE,
    ]
    for ms, (before_time, after_time) in _events(record, extra):
        server += (
            before_time,
            (start_ns + round(ms * 1e6)).to_bytes(_TIME_BYTES, "little"),
            after_time,
        )
    spans = [_sized(_CONTENT, b"".join(server))]
    for number, attempt in enumerate(extra.attempts):
        start, end = round(attempt.start_ms * 1e6), round(attempt.end_ms * 1e6)
        client = (
            *(trace, _SPAN_ID, bytes.fromhex(attempt.span_id)),
            *(_PARENT_ID, server_id, _LOCAL_PARENT, _named(extra.method), _CLIENT),
            _times(_START, start_ns + start, _END, start_ns + end),
            _attempt_attributes(attempt, number, extra.method),
            _FAILED if attempt.failure else _FINE,
        )
        spans.append(_sized(_CONTENT, b"".join(client)))
    return spans


@lru_cache(256)
def _named(*words: str | None) -> bytes:
    return _text(_NAME, " ".join(filter(None, words)))


def _error_type(record: Record) -> str | None:
    source = source_of(record.outcome, record.error_reason, record.status)
    return None if source in (None, Source.CALLER) else record.outcome


def _derived_attributes(record: Record, extra: Transient, error: str | None) -> bytes:
    provider = extra.attempts[-1].provider if record.dialect and extra.attempts else None
    reasons = (record.finish_reason,) if record.finish_reason else None
    ttft_s = first_token = None
    if record.ttft_ms is not None:
        ttft_s = record.ttft_ms / 1000
        first_token = format_time(record.started_at + timedelta(milliseconds=record.ttft_ms))
    return _DERIVED.of((provider, reasons, ttft_s, first_token, error))


def _event(name: str, attributes: bytes = b"") -> tuple[bytes, bytes]:
    """What comes before the eight bytes of its time, and what comes after."""
    rest = _text(_EVENT_NAME, name) + attributes
    return _sized(_EVENTS, _fixed64(_EVENT_TIME, 0) + rest)[: -_TIME_BYTES - len(rest)], rest


_MOMENTS = [*map(_event, ("body_received", "dispatched", "first_token", "answer", "last_token"))]


def _events(record: Record, extra: Transient) -> list[tuple[float, tuple[bytes, bytes]]]:
    moments = (
        record.upload_ms,
        extra.attempts[-1].start_ms if extra.attempts else None,
        record.ttft_ms,
        record.first_answer_ms if record.first_answer_ms != record.ttft_ms else None,
        None if record.ttft_ms is None else record.ttft_ms + (record.decode_ms or 0),
    )
    events = [(ms, event) for ms, event in zip(moments, _MOMENTS, strict=True) if ms is not None]
    if record.stalls and record.gaps:
        events += [
            (at_ms, _event("stall", _OF_STALL.of([ms])))
            for at_ms, ms in sorted(record.gaps, key=itemgetter(1), reverse=True)[: record.stalls]
        ]
    return sorted(events, key=itemgetter(0))


def _attempt_attributes(attempt: AttemptSpan, number: int, method: str) -> bytes:
    where = (attempt.host, attempt.port, attempt.failure, attempt.pool, attempt.replica)
    return _OF_ATTEMPT.of((method, number or None, attempt.status, *where))
