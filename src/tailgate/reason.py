"""Why a request or an attempt ended badly: whose doing it was, and what follows from it.

The values are stored in records and sent to clients as error codes, so they never change.
"""

from enum import Enum, StrEnum, auto
from typing import Self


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
