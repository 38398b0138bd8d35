"""The Record: everything tailgate knows about one request, and none of its content.

Unknown is None, never 0. Durations are milliseconds on the monotonic clock, from the moment the
request's head was read. Fleet events and incidents are stored beside the records.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from enum import Enum, StrEnum, auto
from typing import Any, Literal, Self

import msgspec


class Source(StrEnum):
    CALLER = auto()
    GATEWAY = auto()
    REPLICA = auto()  # or the network on the way to it


class Retry(Enum):
    """Where a failed attempt is made again, and what that costs."""

    NEVER = auto()
    UNSENT = auto()  # on another replica, for free: this one got nothing
    SEARCH = auto()  # on another that may have what it names, for free: this one did nothing
    RESEND = auto()  # on the same replica, for free: the way we sent it was at fault
    LOST = auto()  # on another, within `retries`: the first one's work is gone, not doubled
    BUDGETED = auto()  # on another, within `retries` and the budget: it adds load


class Reason(StrEnum):
    """Why a request or an attempt ended badly: whose doing it was, and what follows from it.

    The values are stored in records and sent to clients as error codes, so they never change.
    """

    source: Source
    status: int | None  # of the error that we send for it; None if we send none of our own
    retry: Retry

    def __new__(
        cls, code: str, source: Source, status: int | None = None, retry: Retry = Retry.NEVER
    ) -> Self:
        member = str.__new__(cls, code)
        member._value_, member.source, member.status, member.retry = code, source, status, retry
        return member

    UNKNOWN_REPLICA = "unknown_replica", Source.CALLER, 400
    PINNING_NOT_ALLOWED = "pinning_not_allowed", Source.CALLER, 400
    AMBIGUOUS_POOL = "ambiguous_pool", Source.CALLER, 400
    INVALID_API_KEY = "invalid_api_key", Source.CALLER, 401
    ROUTE_NOT_ALLOWED = "route_not_allowed", Source.CALLER, 404
    MODEL_NOT_FOUND = "model_not_found", Source.CALLER, 404
    UPLOAD_TIMEOUT = "upload_timeout", Source.CALLER, 408
    BODY_TOO_LARGE = "body_too_large", Source.CALLER, 413
    WEBSOCKET_UNSUPPORTED = "websocket_unsupported", Source.CALLER, 501
    CLIENT_LEFT = "client_left", Source.CALLER
    CLIENT_NOT_READING = "client_not_reading", Source.CALLER

    INTERNAL_ERROR = "internal_error", Source.GATEWAY, 500
    QUEUE_FULL = "queue_full", Source.GATEWAY, 503
    QUEUE_TIMEOUT = "queue_timeout", Source.GATEWAY, 503
    BUFFER_FULL = "buffer_full", Source.GATEWAY, 503
    OVERLOADED = "gateway_overloaded", Source.GATEWAY, 503
    SHUTDOWN = "shutdown", Source.GATEWAY, 503
    USAGE_REJECTED = "usage_rejected", Source.GATEWAY, None, Retry.RESEND
    NOT_HERE = "not_here", Source.GATEWAY, None, Retry.SEARCH

    NO_REPLICA = "no_replica", Source.REPLICA, 503
    CONNECT_FAILED = "connect_failed", Source.REPLICA, 502, Retry.UNSENT
    CONNECT_TIMEOUT = "connect_timeout", Source.REPLICA, 504, Retry.UNSENT
    TLS_FAILED = "tls_failed", Source.REPLICA, 502, Retry.UNSENT
    PROXY_FAILED = "proxy_failed", Source.REPLICA, 502, Retry.UNSENT
    STALE_CONNECTION = "stale_connection", Source.REPLICA, 502, Retry.RESEND
    RESET = "reset", Source.REPLICA, 502, Retry.LOST
    ENDED_EARLY = "ended_early", Source.REPLICA, 502  # before the first byte, it is a reset
    BAD_RESPONSE = "bad_response", Source.REPLICA, 502, Retry.BUDGETED
    ERROR_EVENT = "error_event", Source.REPLICA, None, Retry.LOST
    REPLICA_FROZEN = "replica_frozen", Source.REPLICA, 504, Retry.LOST
    FIRST_TOKEN_TIMEOUT = "first_token_timeout", Source.REPLICA, 504, Retry.BUDGETED
    IDLE_TIMEOUT = "idle_timeout", Source.REPLICA, 504
    RESPONSE_TIMEOUT = "response_timeout", Source.REPLICA, 504
    STATUS_429 = "status_429", Source.REPLICA, None, Retry.BUDGETED
    STATUS_502 = "status_502", Source.REPLICA, None, Retry.BUDGETED
    STATUS_503 = "status_503", Source.REPLICA, None, Retry.BUDGETED
    STATUS_529 = "status_529", Source.REPLICA, None, Retry.BUDGETED
    FALLBACK_REFUSED = "fallback_refused", Source.REPLICA  # with any other error status


REASONS = {reason.value: reason for reason in Reason}
RETRIED = tuple(reason.value for reason in Reason if reason.retry is not Retry.NEVER)
_SOURCE_OF_OUTCOME = {
    "client_error": Source.CALLER,
    "cancelled": Source.CALLER,
    "shutdown": Source.GATEWAY,
}


def source_of(outcome: str, error_reason: str | None, status: int | None) -> Source | None:
    """Of a stored record, which may be imported or from another release. None if it went well."""
    if outcome == "ok":
        return None
    if error_reason in REASONS:
        return REASONS[error_reason].source
    if outcome == "rejected":
        return Source.GATEWAY if (status or 0) >= 500 else Source.CALLER
    return _SOURCE_OF_OUTCOME.get(outcome, Source.REPLICA)


Outcome = Literal[
    "ok",
    "rejected",
    "client_error",
    "upstream_error",
    "cancelled",
    "first_token_timeout",
    "idle_timeout",
    "response_timeout",
    "truncated",
    "shutdown",
]
Prefix = Iterable[tuple[int, str]]
CacheResult = Literal["hit", "miss", "unknown"]
RATE_LIMITS = (429, 529)
LONGEST_LABEL = 256  # characters; a longer name from outside is cut
MissReason = Literal[
    "first_seen",
    "too_short",
    "never_caches",
    "prefix_changed",
    "no_breakpoint",
    "expired",
    "evicted",
    "replica_restarted",
    "other_replica",
    "unknown",
]

SYNTHETIC_SOURCES = ("load", "warmup")  # no user waited for these

# Upper bounds, in seconds, of `Transient.gap_counts`. One more count holds everything above.
GAP_BOUNDS_S = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5),
    *(1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0),
)


class FailedAttempt(msgspec.Struct, frozen=True, omit_defaults=True):
    replica: str
    reason: str
    ms: float
    status: int | None = None  # of a rate limit inside a 200 stream, or a fallback's refusal


class AttemptSpan(msgspec.Struct, frozen=True):
    """One call to a replica, as its CLIENT span needs it."""

    span_id: str
    pool: str
    replica: str
    host: str
    port: int
    provider: str
    start_ms: float
    end_ms: float
    status: int | None
    failure: str | None


class Transient(msgspec.Struct, kw_only=True):
    """What spans and metrics need beyond the stored fields."""

    method: str
    span_id: str
    parent_span_id: str | None = None
    tracestate: str | None = None
    sampled: bool = True
    attempts: tuple[AttemptSpan, ...] = ()
    model_listed: bool = False  # the replica names this model in /v1/models
    gap_counts: tuple[int, ...] = ()
    gap_sum_ms: float = 0.0
    longest_gap_ms: float = 0.0
    response_id: str | None = None
    response_model: str | None = None
    template_named: bool = False  # by the settings
    warm_bytes: int | None = None  # of the prompt, that the replica was sent and has room to hold
    slo_met: bool | None = None  # None if the request doesn't count
    cache_read_saving: float = 0.0
    cache_write_premium: float = 0.0


class Record(msgspec.Struct, kw_only=True):
    record_id: str
    request_id: str | None = None
    upstream_request_id: str | None = None
    trace_id: str | None = None
    started_at: datetime
    gateway: str | None = None
    source: str = "gateway"

    pool: str | None = None
    replica: str | None = None
    replica_labels: dict[str, str] | None = None
    model: str | None = None
    operation: str | None = None
    dialect: str | None = None
    stream: bool | None = None

    app: str | None = None
    user: str | None = None
    session: str | None = None
    run: str | None = None
    request_class: str | None = None
    template: str | None = None

    thinking: str | None = None
    max_tokens: int | None = None
    choices: int | None = None
    has_tools: bool | None = None
    structured_output: bool | None = None
    images: int | None = None
    prompt_bytes: int | None = None

    status: int | None = None
    finish_reason: str | None = None
    attempts: int | None = None
    failed_attempts: list[FailedAttempt] | None = None
    client_retry: int | None = None
    outcome: Outcome = "ok"
    error_reason: str | None = None
    error_status: int | None = None

    input_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None

    prefix: list[tuple[int, str]] | None = None
    cache: CacheResult | None = None
    miss_reason: str | None = None
    changed_part: str | None = None
    changed_offset: int | None = None
    cost: float | None = None

    upload_ms: float | None = None
    gateway_ms: float | None = None
    wait_ms: float | None = None
    retry_ms: float | None = None
    connect_ms: float | None = None
    upstream_ttft_ms: float | None = None
    headers_ms: float | None = None
    queue_ms: float | None = None
    prefill_ms: float | None = None
    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    decode_ms: float | None = None
    tpot_ms: float | None = None

    chunks: int | None = None
    reads: int | None = None
    median_gap_ms: float | None = None
    max_gap_ms: float | None = None
    gaps: list[tuple[float, float]] | None = None
    stalls: int | None = None
    held_ms: float | None = None

    client_blocked_ms: float | None = None
    loop_lag_ms: float | None = None
    finish_ms: float | None = None
    total_ms: float | None = None

    inflight: int | None = None
    limit: int | None = None
    mode: str | None = None
    engine_running: int | None = None
    engine_waiting: int | None = None
    kv_usage: float | None = None
    gpu_usage: float | None = None
    replica_age_s: float | None = None
    signals_age_ms: float | None = None

    kv_usage_max: float | None = None
    engine_waiting_max: int | None = None
    replica_preemptions: int | None = None

    engine: str | None = None
    is_provider: bool | None = None
    engine_hit_rate: float | None = None
    engine_deferred_max: int | None = None

    transient: Transient | None = None

    def to_json(self) -> dict[str, Any]:
        """The stored fields, as JSON values."""
        fields = msgspec.structs.asdict(self)
        del fields["transient"]
        fields["started_at"] = format_time(self.started_at)
        if self.failed_attempts:
            fields["failed_attempts"] = msgspec.to_builtins(self.failed_attempts)
        return fields


COLUMNS = tuple(name for name in Record.__struct_fields__ if name != "transient")
JSON_COLUMNS = ("replica_labels", "failed_attempts", "prefix", "gaps")


class FleetEvent(msgspec.Struct, frozen=True, kw_only=True):
    """A change in the fleet: joined, left, restarted, ejected, settings reloaded and the like."""

    event_id: str
    at: datetime
    gateway: str
    kind: str
    pool: str | None = None
    replica: str | None = None
    reason: str | None = None


class Incident(msgspec.Struct, kw_only=True):
    """A finding that `tailgate watch` has followed over time. The texts are its latest."""

    incident_id: str
    cause: str
    model: str | None = None
    replica: str | None = None
    app: str | None = None
    place: dict[str, Any] = {}  # a finding's `where`, without the times
    began: datetime
    ended: datetime | None = None  # None while it goes on
    opened_at: datetime  # when it was first noticed
    closed_at: datetime | None = None  # None while it is open
    summary: str  # a clause without times of day
    evidence: list[str] = []
    fix: str
    requests: int = 0  # that it harmed
    lost_s: float = 0.0
    gain: dict[str, dict[str, float]] | None = None  # as in a finding
    worst_records: list[str] = []  # the IDs of those that it harmed most, the worst first
    alert: dict[str, str] = {}  # its first words, which stay, or one alert would fire as many
    nameless: str = ""  # the summary and the fix, as an aggregate-only report has them
    announced: Literal["opened", "closed"] | None = None  # the last news that the webhook took
    counted_until: datetime | None = None  # `requests` and `lost_s` are summed in steps


def format_time(moment: datetime) -> str:
    """UTC at a fixed width, so that the text sorts as the time does."""
    text: str = msgspec.to_builtins(moment.astimezone(UTC))
    return text if moment.microsecond else f"{text[:-1]}.000000Z"


def is_one_edit(earlier: Iterable[Prefix], changed: Sequence[Prefix]) -> bool:
    """Whether a template's `prefix_changed` misses follow one edit, or a value that keeps changing.

    An edit costs every open conversation a miss, so their number doesn't tell. But they all share
    the new text, which the template's `earlier` records never had.
    """
    known = {fingerprint for prefix in earlier for _, fingerprint in prefix}
    new = Counter(mark for prefix in changed for _, mark in prefix if mark not in known)
    return 2 * max(new.values(), default=0) > len(changed)


def cache_result(input_tokens: int | None, cached_tokens: int | None) -> CacheResult:
    if not input_tokens or cached_tokens is None:
        return "unknown"
    return "hit" if 2 * cached_tokens >= input_tokens else "miss"
