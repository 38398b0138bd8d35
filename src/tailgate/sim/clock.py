"""Time for the simulator: a queue of callbacks that runs as fast as it is told to."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any


class Timer:
    """A scheduled callback."""

    __slots__ = ("args", "callback")

    def __init__(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.callback: Callable[..., object] | None = callback
        self.args = args

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """Seconds from 0. Callbacks run in order of time, and of scheduling where times are equal."""

    def __init__(self, epoch: float = 0.0) -> None:
        self.now = 0.0
        self.epoch = epoch  # Unix time at 0, for the timestamps that an engine shows.
        self._queue: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()

    def call_at(self, when: float, callback: Callable[..., object], *args: Any) -> Timer:
        timer = Timer(callback, args)
        heapq.heappush(self._queue, (when, next(self._order), timer))
        return timer

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> Timer:
        return self.call_at(self.now + delay, callback, *args)

    @property
    def late_s(self) -> float:
        """How far real time is ahead, for a clock that follows it."""
        return 0.0

    def next_due(self) -> float | None:
        queue = self._queue
        while queue and queue[0][2].callback is None:
            heapq.heappop(queue)
        return queue[0][0] if queue else None

    def run(self, until: float = math.inf) -> None:
        """Run everything due by `until` and stop there; without it, run until nothing is left."""
        queue = self._queue
        while queue and queue[0][0] <= until:
            when, _, timer = heapq.heappop(queue)
            if timer.callback is not None:
                if when > self.now:
                    self.now = when
                timer.callback(*timer.args)
        if self.now < until < math.inf:
            self.now = until
