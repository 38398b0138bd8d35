"""How a request ended: the outcome for its record, and what the client is told."""

from dataclasses import dataclass

from tailgate.gateway.attempt import Attempt
from tailgate.gateway.upstreams import FAILURES
from tailgate.record import Outcome


@dataclass(frozen=True, slots=True)
class Ending:
    outcome: Outcome
    reason: str | None = None
    status: int | None = None  # set if we owe the client an error of our own
    message: str = ""


OK = Ending("ok")
INTERNAL_ERROR = Ending("rejected", "internal_error", 500, "the gateway failed; see its log")


def _timeout(outcome: Outcome, what: str) -> Ending:
    setting = outcome.removesuffix("_timeout")
    return Ending(outcome, outcome, 504, f"{what} within timeouts.{setting}")


STOPS = {
    "client_left": Ending("cancelled", "client_left"),
    "client_not_reading": Ending("cancelled", "client_not_reading"),
    "shutdown": Ending("shutdown", "shutdown", 503, "the gateway is shutting down"),
    "first_token_timeout": _timeout("first_token_timeout", "the upstream gave no token"),
    "idle_timeout": _timeout("idle_timeout", "the upstream gave no further token"),
    "response_timeout": _timeout("response_timeout", "the upstream did not finish"),
}


def ending_of(attempt: Attempt) -> Ending:
    """The first outcome that applies."""
    answer, failure = attempt.answer, attempt.failure
    if answer is not None:
        speaks = attempt.forwarding or attempt.held_body is not None or failure is None
        if answer.status >= 400 and speaks:
            callers_fault = answer.status < 500 and answer.status != 429
            return Ending("client_error" if callers_fault else "upstream_error")
        if answer.reported_error:
            return Ending("upstream_error", "error_event")
        if answer.said_it_all and speaks:
            return OK
    if failure is None:
        return OK
    if failure == "replica_frozen":
        return _frozen(attempt)
    if failure in STOPS:
        return STOPS[failure]
    if attempt.forwarding:
        return Ending("truncated", failure, 502, "the upstream ended the response early")
    why = FAILURES.get(failure, FAILURES["reset"])
    status = 504 if failure == "connect_timeout" else 502
    return Ending("upstream_error", failure, status, f"no answer from the upstream: {why}")


def _frozen(attempt: Attempt) -> Ending:
    """The timeout that the request was heading for, reached early."""
    outcome: Outcome = "idle_timeout" if attempt.timer.chunks else "first_token_timeout"
    outcome = outcome if attempt.lease.demand.stream else "response_timeout"
    return Ending(outcome, "replica_frozen", 504, f"replica {attempt.replica.name} is frozen")
