"""Runs steps on the clock for ranks that step together, each step as long as the slowest rank's.

Between events a batch only decodes, and each step is a fixed amount longer than the one before,
as contexts grow by a token. Such a stretch needs one timer, not one per step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from tailgate.sim.clock import Timer, VirtualClock
from tailgate.sim.job import Job
from tailgate.sim.scheduler import Scheduler


@dataclass(slots=True)
class _Stretch:
    start: float
    steps: int
    first_s: float
    growth_s: float

    def seconds(self, steps: int) -> float:
        return steps * (self.first_s + self.growth_s * (steps - 1) / 2)

    def steps_within(self, seconds: float) -> int:
        """The inverse of `seconds`, in the form of the quadratic formula that allows no growth."""
        linear = self.first_s - self.growth_s / 2
        divisor = linear + math.sqrt(linear * linear + 2 * self.growth_s * seconds)
        return int(2 * seconds / divisor) if divisor > 0 else 0


class Stepper:
    def __init__(
        self,
        clock: VirtualClock,
        ranks: list[Scheduler],
        random: Random,
        announce: Callable[[list[Job]], None],
    ) -> None:
        self._clock = clock
        self._ranks = ranks
        self._jitter = ranks[0].config.jitter
        self._random = random
        self._announce = announce
        self._stretch: _Stretch | None = None
        self._timer: Timer | None = None
        self._paused_at: float | None = None

    def catch_up(self) -> None:
        """Bring the ranks up to the step that is running now."""
        stretch = self._stretch
        if stretch and stretch.steps > 1:
            done = stretch.steps_within(max(0.0, self._clock.now - stretch.start))
            self._skip(stretch, min(done, stretch.steps - 1))

    def interrupt(self) -> None:
        """Something is about to change: plan anew once the running step ends, or now if idle."""
        self.catch_up()
        if self._stretch and self._stretch.steps > 1:
            self._stretch.steps = 1
            self._set_timer()
        elif self._timer is None:
            self._set_timer()

    def pause(self) -> None:
        self.interrupt()
        self._paused_at = self._clock.now
        self._set_timer()

    def resume(self) -> None:
        if self._stretch and self._paused_at is not None:
            self._stretch.first_s += self._clock.now - self._paused_at
        self._paused_at = None
        self._set_timer()

    def abandon_step(self) -> None:
        self._stretch = None
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        stretch = self._stretch
        if self._paused_at is not None:
            self._timer = None
        elif stretch is None:
            self._timer = self._clock.call_later(0, self._begin)
        else:
            end = stretch.start + stretch.seconds(stretch.steps)
            self._timer = self._clock.call_at(end, self._end, stretch)

    def _begin(self) -> None:
        self._timer = None
        now = self._clock.now
        busy = [rank for rank in self._ranks if rank.running or rank.waiting]
        if not busy:
            return
        costs = [rank.begin_step(now) for rank in busy]
        first_s, growth_s = max(costs)
        if self._jitter:
            steps = 1
            first_s *= self._random.lognormvariate(0, self._jitter)
        else:
            steps = min([rank.uneventful_steps() for rank in busy])
            for other_first_s, other_growth_s in costs:
                if other_growth_s > growth_s:  # That rank will become the slowest.
                    lead = (first_s - other_first_s) / (other_growth_s - growth_s)
                    steps = min(steps, 1 + int(lead))
        self._stretch = _Stretch(now, steps, first_s, growth_s)
        self._set_timer()

    def _end(self, stretch: _Stretch) -> None:
        self._skip(stretch, stretch.steps - 1)
        now = self._clock.now
        news = [job for rank in self._ranks for job in rank.end_step(now - stretch.start, now)]
        self._stretch = None
        self._set_timer()
        # Last, because a client's callback may submit, cancel or crash the engine.
        self._announce(news)

    def _skip(self, stretch: _Stretch, steps: int) -> None:
        if not steps:
            return
        seconds = stretch.seconds(steps)
        stretch.start += seconds
        stretch.first_s += stretch.growth_s * steps
        stretch.steps -= steps
        for rank in self._ranks:
            rank.skip_steps(steps, seconds, stretch.start)
