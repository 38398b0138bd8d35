"""How late the event loop runs, so that our own delays are not blamed on a replica.

Timeouts that a busy gateway doesn't run out by itself.

What was awaited may have come while the event loop was busy. So a deadline that has passed is acted
on only after the loop has had the turns that it needs to notice, however long those take.

Whether the gateway is past its capacity, judged by how long requests wait to be started.

A long wait alone proves little: after a pause or a burst, requests wait while the gateway catches
up. It is overloaded only if new requests keep coming, all of them wait, and the waits don't shrink.
From then on it takes only the requests that it can start at once. That keeps the event loop's turns
short, and with them the gaps in open streams.
"""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

_TICK_S = 0.02
_MOST_PEAKS = 1000


class LoopLag:
    def __init__(self, observe_ms: Callable[[float], None]) -> None:
        self._observe_ms = observe_ms
        self._peaks: list[tuple[float, float]] = []  # (when, lag): each exceeds all later ones
        self._due = float("inf")
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._due = monotonic() + _TICK_S
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        now = monotonic()
        lag = max(0.0, now - self._due)
        while self._peaks and (self._peaks[-1][1] <= lag or len(self._peaks) >= _MOST_PEAKS):
            self._peaks.pop()
        self._peaks.append((now, lag))
        self._observe_ms(lag * 1000)
        self.start()

    def worst_since(self, moment: float, now: float) -> float:
        position = bisect_left(self._peaks, (moment,))
        past = self._peaks[position][1] if position < len(self._peaks) else 0.0
        return max(past, now - self._due)


TURN_S = 0.001  # the shortest timer, which runs only after the sockets have been read
TURNS_TO_READ = 2
TURNS_TO_CONNECT = 8


@asynccontextmanager
async def timeout(seconds: float, turns: int) -> AsyncIterator[None]:
    timers: list[asyncio.TimerHandle] = []
    async with asyncio.timeout(None) as limit:
        timers.append(asyncio.get_running_loop().call_later(seconds, _expire, limit, turns, timers))
        try:
            yield
        finally:
            timers.pop().cancel()


def _expire(limit: asyncio.Timeout, turns: int, timers: list[asyncio.TimerHandle]) -> None:
    loop = asyncio.get_running_loop()
    if turns:
        timers[0] = loop.call_later(TURN_S, _expire, limit, turns - 1, timers)
    else:
        limit.reschedule(loop.time())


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
