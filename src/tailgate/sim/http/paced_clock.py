"""The virtual clock, held to real time by the event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tailgate.sim.clock import Timer, VirtualClock

# Beyond this the process was stopped or starved. An engine would not make that up in a burst.
_MAX_CATCH_UP_S = 0.25


class PacedClock(VirtualClock):
    """A callback sees the time it was due, not the time it ran, so lateness never adds up."""

    def __init__(self) -> None:
        super().__init__(epoch=time.time())
        self._loop = asyncio.get_running_loop()
        self._origin = time.monotonic()
        self._alarm: asyncio.Handle | None = None
        self._alarm_at = math.inf
        self._busy = False

    def call_at(self, when: float, callback: Callable[..., object], *args: Any) -> Timer:
        timer = super().call_at(when, callback, *args)
        if not self._busy:
            self._set_alarm()
        return timer

    @property
    def late_s(self) -> float:
        return time.monotonic() - self._origin - self.now

    @contextmanager
    def present(self) -> Iterator[None]:
        """Wraps whatever touches an engine from outside, so that it happens at the real time."""
        if self._busy:
            yield
            return
        self._busy = True
        try:
            self._catch_up()
            yield
            self.run(until=self.now)
        finally:
            self._busy = False
            self._set_alarm()

    def close(self) -> None:
        self._queue.clear()
        self._set_alarm()

    def _catch_up(self) -> None:
        elapsed = time.monotonic() - self._origin
        due = self.next_due()
        if due is not None and elapsed - due > _MAX_CATCH_UP_S:
            self.now = elapsed
        self.run(until=elapsed)

    def _set_alarm(self) -> None:
        due = self.next_due()
        if due == self._alarm_at:
            return
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, math.inf
        if due is not None:
            # uvloop rounds to whole milliseconds; rounding down would spin until the time comes.
            delay = math.ceil((self._origin + due - time.monotonic()) * 1e3) / 1e3
            self._alarm, self._alarm_at = self._loop.call_later(delay, self._ring), due

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, math.inf
        with self.present():
            pass
