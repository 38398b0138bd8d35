"""The Record: everything tailgate knows about one request, and none of its content.

Unknown is None, never 0. Durations are milliseconds on the monotonic clock, from the moment the
request's head was read. docs/record.md describes each field.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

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
