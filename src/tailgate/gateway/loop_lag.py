"""How late the event loop runs, so that our own delays are not blamed on a replica."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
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
