"""A request's life: its phases, the legal moves between them, and the ways it can end.

    RECEIVING ─► ROUTING ─► CONNECTING ─► AWAITING_HEAD ─► AWAITING_BODY ─► FORWARDING ─► FINISHING
                  ▲ │ ▲          │              │              │    │          ▲
                  │ ▼ └──────────┴──────────────┴──────────────┴─ HOLDING ─────┘
                 QUEUED

An attempt that has given the client nothing returns to ROUTING, from where another may start. No
move leads back from FORWARDING, so no request is retried after its first byte. A request ends only
in a phase in which it has no place in a queue and no call to a replica.

The moments of these moves are the times that we report. Only the tokens have a timer of their own.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from tailgate.record import Outcome, Reason


class Phase(IntEnum):
    RECEIVING = auto()  # The request's first bytes have reached this host.
    ROUTING = auto()  # Its body is here, and the gateway works out where it goes next.
    QUEUED = auto()  # It waits for a slot at a replica.
    CONNECTING = auto()  # An attempt has begun.
    AWAITING_HEAD = auto()  # The request is being sent, or has been.
    AWAITING_BODY = auto()  # The response's head is here, and waits to leave with its first bytes.
    HOLDING = auto()  # The response is an error that a retry might spare the client.
    FORWARDING = auto()  # The client has the response's first bytes.
    FINISHING = auto()  # The replica has sent all that it will.
    FINISHED = auto()  # Only the record is left to emit.


MOVES = {
    Phase.RECEIVING: {Phase.ROUTING, Phase.FINISHED},
    Phase.ROUTING: {Phase.QUEUED, Phase.CONNECTING, Phase.FINISHED},
    Phase.QUEUED: {Phase.ROUTING},
    Phase.CONNECTING: {Phase.AWAITING_HEAD, Phase.ROUTING},
    Phase.AWAITING_HEAD: {Phase.AWAITING_BODY, Phase.ROUTING},
    Phase.AWAITING_BODY: {Phase.FORWARDING, Phase.HOLDING, Phase.ROUTING},
    Phase.HOLDING: {Phase.FORWARDING, Phase.ROUTING},
    Phase.FORWARDING: {Phase.FINISHING},
    Phase.FINISHING: {Phase.FINISHED},
    Phase.FINISHED: set(),
}


class IllegalMove(Exception):
    """A bug of ours."""


class Timeline:
    """Where one request is, and when it got there. Times are those of `time.monotonic`."""

    __slots__ = ("_since", "came_at", "entered", "phase", "queued_s", "stopped_by")

    def __init__(self, came_at: float) -> None:
        self.phase = Phase.RECEIVING
        self.came_at = self._since = came_at
        self.entered = {self.phase: came_at}  # only the first entry; each attempt keeps its own
        self.queued_s = 0.0
        self.stopped_by: Reason | None = None  # the client left, or the gateway is shutting down

    def enter(self, phase: Phase, now: float) -> None:
        if phase not in MOVES[self.phase]:
            raise IllegalMove(f"from {self.phase.name} to {phase.name}")
        if self.phase is Phase.QUEUED:
            self.queued_s += now - self._since
        self.phase, self._since = phase, now
        self.entered.setdefault(phase, now)


@dataclass(frozen=True, slots=True)
class Ending:
    """The outcome for a request's record, and what its client is told."""

    outcome: Outcome
    reason: Reason | None = None
    message: str = ""  # if we still owe the client an error of our own

    @property
    def status(self) -> int | None:
        return self.reason.status if self.reason and self.message else None


def _timeout(outcome: Outcome, what: str) -> Ending:
    setting = outcome.removesuffix("_timeout")
    return Ending(outcome, Reason[outcome.upper()], f"{what} within timeouts.{setting}")


OK = Ending("ok")
INTERNAL_ERROR = Ending("rejected", Reason.INTERNAL_ERROR, "the gateway failed; see its log")
# The endings of a request that we cut short, by their reason.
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
