"""How late the event loop runs, so that our own delays are not blamed on a replica."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from time import monotonic

TIMER_STEP_S = 0.001  # a timer may run this much early
_TICK_S = 0.02
_MOST_PEAKS = 1000
_TURNS_TO_NOTICE = 6  # of the loop, for a new connection
_RECENT_S = 2.0

Timeout = Callable[[float], AbstractAsyncContextManager[object]]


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

    def allowance_s(self, now: float) -> float:
        """Past a deadline: what was awaited may have come while we were too busy to see it."""
        return _TURNS_TO_NOTICE * self.worst_since(now - _RECENT_S, now)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """`asyncio.timeout`, with that allowance."""
        timers: list[asyncio.TimerHandle] = []
        async with asyncio.timeout(None) as limit:
            later = asyncio.get_running_loop().call_later
            timers.append(later(seconds, self._expire, limit, monotonic() + seconds, timers))
            try:
                yield
            finally:
                timers.pop().cancel()

    def _expire(
        self, limit: asyncio.Timeout, due: float, timers: list[asyncio.TimerHandle]
    ) -> None:
        loop, now = asyncio.get_running_loop(), monotonic()
        if (left_s := due + self.allowance_s(now) - now) > 0:
            timers[0] = loop.call_later(left_s + TIMER_STEP_S, self._expire, limit, due, timers)
        else:
            limit.reschedule(loop.time())
