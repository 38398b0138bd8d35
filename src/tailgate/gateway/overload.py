"""Whether the gateway is past its capacity, judged by how long requests wait to be started.

A long wait alone proves little: after a pause or a burst, requests wait while the gateway catches
up. It is overloaded only if new requests keep coming, all of them wait, and the waits don't shrink.
From then on it takes only the requests that it can start at once. That keeps the event loop's turns
short, and with them the gaps in open streams.
"""

from dataclasses import dataclass

LONG_WAIT_S = 0.15  # more than a CPU limit stops a container for
SHORT_WAIT_S = 0.03  # the longest that is accepted during an overload
ALWAYS_ADMITTED = 32  # open requests. So few can't be what keeps the loop busy

_CHECK_EVERY_S = 0.5  # of the requests' arrivals and of our own time, both
_FEWEST_PER_CHECK = 10
_CHECKS_BEHIND = 2
_REVIEW_EVERY_S = 5.0  # refusals come in waves, since a stream costs most after it was admitted
_SHARE_THAT_PROLONGS = 0.2  # of the requests since the last review, refused


@dataclass(slots=True)
class _Backlog:
    """An unbroken run of long waits, as of its last check."""

    checked_at: float
    wait_s: float
    checks_behind: int = 0
    requests: int = 0


@dataclass(slots=True)
class _Shedding:
    """The requests since the last review."""

    since: float
    requests: int = 0
    refused: int = 0


class Overload:
    def __init__(self) -> None:
        self._backlog: _Backlog | None = None
        self._shedding: _Shedding | None = None

    def refuses(self, wait_s: float, now: float, open_requests: int) -> bool:
        """Every request must be put to it, as the gateway starts on it."""
        if self._shedding is not None:
            self._review(self._shedding, now)
        elif self._stays_behind(wait_s, now):
            self._backlog, self._shedding = None, _Shedding(now)
        if (shedding := self._shedding) is None:
            return False
        refused = wait_s > SHORT_WAIT_S and open_requests >= ALWAYS_ADMITTED
        shedding.requests += 1
        shedding.refused += refused
        return refused

    def _stays_behind(self, wait_s: float, now: float) -> bool:
        if wait_s <= LONG_WAIT_S:
            self._backlog = None
            return False
        backlog = self._backlog = self._backlog or _Backlog(now, wait_s)
        backlog.requests += 1
        # A burst arrives in a moment, and what came during a pause is started in a moment.
        started_over_s = now - backlog.checked_at
        arrived_over_s = started_over_s - (wait_s - backlog.wait_s)
        enough_time = min(started_over_s, arrived_over_s) >= _CHECK_EVERY_S
        if not enough_time or backlog.requests < _FEWEST_PER_CHECK:
            return False
        checks_behind = backlog.checks_behind + 1 if wait_s >= backlog.wait_s else 0
        self._backlog = _Backlog(now, wait_s, checks_behind)
        return checks_behind >= _CHECKS_BEHIND

    def _review(self, shedding: _Shedding, now: float) -> None:
        if now - shedding.since >= _REVIEW_EVERY_S:
            was_quiet = now - shedding.since > 2 * _REVIEW_EVERY_S
            goes_on = shedding.refused >= _SHARE_THAT_PROLONGS * shedding.requests and not was_quiet
            self._shedding = _Shedding(now) if goes_on else None
