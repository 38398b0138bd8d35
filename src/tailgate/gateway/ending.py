"""How a request ended: the outcome for its record, and what the client is told."""

from dataclasses import dataclass

from tailgate.gateway.attempt import Attempt
from tailgate.gateway.transport.base import FAILURES
from tailgate.reason import Reason
from tailgate.record import Outcome


@dataclass(frozen=True, slots=True)
class Ending:
    outcome: Outcome
    reason: Reason | None = None
    message: str = ""  # if we still owe the client an error of our own

    @property
    def status(self) -> int | None:
        return self.reason.status if self.reason and self.message else None


OK = Ending("ok")
INTERNAL_ERROR = Ending("rejected", Reason.INTERNAL_ERROR, "the gateway failed; see its log")


def _timeout(outcome: Outcome, what: str) -> Ending:
    setting = outcome.removesuffix("_timeout")
    return Ending(outcome, Reason[outcome.upper()], f"{what} within timeouts.{setting}")


STOPS = {
    ending.reason: ending
    for ending in (
        Ending("cancelled", Reason.CLIENT_LEFT),
        Ending("cancelled", Reason.CLIENT_NOT_READING),
        Ending("shutdown", Reason.SHUTDOWN, "the gateway is shutting down"),
        _timeout("first_token_timeout", "the upstream gave no token"),
        _timeout("idle_timeout", "the upstream gave no further token"),
        _timeout("response_timeout", "the upstream did not finish"),
    )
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
            return Ending("upstream_error", Reason.ERROR_EVENT)
        if answer.said_it_all and speaks:
            return OK
    if failure is None:
        return OK
    if failure is Reason.REPLICA_FROZEN:
        return _frozen(attempt)
    if failure in STOPS:
        return STOPS[failure]
    if attempt.forwarding:
        return Ending("truncated", failure, "the upstream ended the response early")
    why = FAILURES.get(failure, FAILURES[Reason.RESET])
    return Ending("upstream_error", failure, f"no answer from the upstream: {why}")


def _frozen(attempt: Attempt) -> Ending:
    """The timeout that the request was heading for, reached early."""
    outcome: Outcome = "idle_timeout" if attempt.timer.chunks else "first_token_timeout"
    outcome = outcome if attempt.lease.demand.stream else "response_timeout"
    return Ending(outcome, Reason.REPLICA_FROZEN, f"replica {attempt.replica.name} is frozen")
