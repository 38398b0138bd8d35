"""How fast one replica works, learnt from its own tokens. No I/O and no clock.

An engine works in steps, and each gives every stream a token. A step takes longer under load, so
replicas are compared by their idle step: the measured one, with the load taken out.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import attrgetter
from statistics import median
from typing import Protocol

from tailgate.fleet.signals import Signals

# Load is the context that a step reads, in tokens. Any request costs about so many beside its own.
REQUEST_LOAD = 1000

_GAPS_IN_SAMPLE, _FEWEST_GAPS = 9, 5  # their median is a step that computed no prompt
_BURSTY = 10  # a mean gap so many times the median one shows a buffer on the way
_COUNTERS = ("decode_time_sum", "generated_tokens", "prefix_queries", "prefix_hits")
_LITTLE_PREFILL = 0.25  # of the time between two scrapes
_LATEST_SAMPLES, _SAMPLES_IN_MEAN, _SAMPLES_KEPT = 6, 16, 240
_LEAST_IDLE_SHARE = 0.25  # of a step. A steeper line shows a change of pace, and not load
_SAMPLES_LAST_S = 300.0  # without a new one. Some traffic gives none, and would shun for good

_HELD_UP_STEPS = 4
_LONGEST_STANDSTILL_S, _STANDSTILL_HALF_LIFE_S = 15.0, 30.0


class Stream(Protocol):
    """An answer's tokens, as they come."""

    @property
    def chunks(self) -> int: ...

    @property
    def first_at(self) -> float | None: ...

    @property
    def last_at(self) -> float: ...

    def recent_gaps(self, count: int) -> Sequence[float]:
        """The seconds before each of its last chunks. There may be fewer than `count`."""


class Pace:
    def __init__(self) -> None:
        # These two are routing's verdict.
        self.slowness = 1.0  # times the step of the quicker replicas, or 1 if it is close to theirs
        self.standstill_s = 0.0  # the longest of late, fading
        self.changed_at, self.is_told_slow = 0.0, False

        self.own_load = self.others_load = 0.0
        self.may_have_prompt = False
        self.slope = 0.0  # the share by which a token of load lengthens a step, over the pool
        self.idle_step_s = self._mean_idle_step_s = 0.0
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES_KEPT)  # (load, step)
        self._still_for_s = self._prefill_left_s = self._unsampled_s = 0.0
        self._tokens_per_chunk = deque([1.0, 1.0], maxlen=_LATEST_SAMPLES)

    @property
    def is_shunned(self) -> bool:
        return self.slowness > 1 or self.standstill_s > 0

    @property
    def load(self) -> float:
        return self.own_load + self.others_load

    @property
    def latest_loads(self) -> list[float]:
        return [load for load, _ in self._latest()]

    @property
    def standard_s(self) -> float:
        """What others are held to. A replica that is quick for a moment sets no standard."""
        return max(self.idle_step_s, self._mean_idle_step_s)

    def times(self, other: "Pace") -> float:
        """Its step over the other's standard, less what more tokens in each step make up for.

        Speculation gives those. So does a tool call that comes whole, so they can only excuse.
        """
        more_tokens = _low(self._tokens_per_chunk) / _low(other._tokens_per_chunk)
        return self.idle_step_s / other.standard_s / max(1.0, more_tokens)

    def read_streams(self, streams: Sequence[Stream], now: float, elapsed_s: float) -> None:
        if not streams:
            self._still_for_s = 0.0
            return
        stream = max(streams, key=attrgetter("last_at"))
        gaps, silent_s = stream.recent_gaps(_GAPS_IN_SAMPLE), now - stream.last_at
        gap_s = median(gaps) if silent_s < elapsed_s and len(gaps) >= _FEWEST_GAPS else 0.0
        # One stream alone may be silent for its own reasons, such as a slow client.
        self._note_gap(max((silent_s, *gaps[-1:])) if streams[1:] else gap_s, elapsed_s)
        if 0 < stream.last_at - (stream.first_at or 0) < _BURSTY * gap_s * stream.chunks:
            self._note_step(gap_s)

    def read_counters(
        self, before: Signals, after: Signals, elapsed_s: float, prompt_token_s: float
    ) -> None:
        seconds, tokens, looked_up, found = (
            (getattr(after, name) or 0) - (getattr(before, name) or 0) for name in _COUNTERS
        )
        gap_s = seconds / tokens if tokens > 0 else 0.0
        self._note_gap(gap_s, elapsed_s)
        # Prompts lengthen the mean gap. They are counted when they begin, and may go on after.
        prefill_s, left_s = (looked_up - found) * prompt_token_s, self._prefill_left_s
        self._prefill_left_s = prefill_s + max(0, left_s - elapsed_s)
        is_clean = max(prefill_s, left_s) < _LITTLE_PREFILL * elapsed_s
        if is_clean and gap_s > 0 and tokens >= _GAPS_IN_SAMPLE:
            self._note_step(gap_s)

    def note_answer(self, stream: Stream, tokens: float) -> None:
        if stream.chunks > _GAPS_IN_SAMPLE:
            self._tokens_per_chunk.append(max(1.0, tokens / stream.chunks))

    def age(self, elapsed_s: float) -> None:
        self._unsampled_s += elapsed_s
        if self._unsampled_s > _SAMPLES_LAST_S:
            self._samples.clear()
            self.slowness, self.idle_step_s, self._mean_idle_step_s = 1.0, 0.0, 0.0

    def update_standstill(self, elapsed_s: float, shortest_s: float) -> None:
        faded_s = self.standstill_s * 0.5 ** (elapsed_s / _STANDSTILL_HALF_LIFE_S)
        longest_s = min(max(faded_s, self._still_for_s), _LONGEST_STANDSTILL_S)
        self.standstill_s = longest_s if longest_s > shortest_s else 0.0

    def fit_slope(self) -> tuple[float, float]:
        """The slope of a line through its least and its most loaded samples, and their distance."""
        if (third := len(self._samples) // 3) < _LATEST_SAMPLES:
            return 0.0, 0.0
        ordered = sorted(self._samples)
        low_load, low_s = map(median, zip(*ordered[:third], strict=True))
        high_load, high_s = map(median, zip(*ordered[-third:], strict=True))
        rise = max(0.0, high_s - low_s) / (high_load - low_load or math.inf)
        idle_s = low_s - rise * low_load
        is_load = idle_s > _LEAST_IDLE_SHARE * low_s
        return (rise / idle_s, high_load - low_load) if is_load else (0.0, 0.0)

    def begin_anew(self, now: float) -> None:
        """It has turned slow or caught up, so what was seen before would mislead."""
        self.changed_at = now
        self.standstill_s = self._still_for_s = 0.0
        self._samples = deque(reversed(self._latest()), _SAMPLES_KEPT)

    def _latest(self) -> list[tuple[float, float]]:
        return [*islice(reversed(self._samples), _LATEST_SAMPLES)]

    def _is_held_up(self, gap_s: float) -> bool:
        return 0 < _HELD_UP_STEPS * self.idle_step_s * (1 + self.slope * self.load) < gap_s

    def _note_gap(self, gap_s: float, elapsed_s: float) -> None:
        """This is how a gateway learns of the long prompts that others send."""
        is_held_up = self._is_held_up(gap_s)
        self._still_for_s = self._still_for_s + min(gap_s, elapsed_s) if is_held_up else 0.0

    def _note_step(self, step_s: float) -> None:
        if self.may_have_prompt and self._is_held_up(step_s):
            return
        self._samples.append((self.load, step_s))
        self._unsampled_s = 0.0
        if len(latest := self._latest()) == _LATEST_SAMPLES:
            self.idle_step_s = _low(step / (1 + self.slope * load) for load, step in latest)
            mean_s = self._mean_idle_step_s or self.idle_step_s
            self._mean_idle_step_s = mean_s + (self.idle_step_s - mean_s) / _SAMPLES_IN_MEAN


def _low(values: Iterable[float]) -> float:
    """The second lowest. Whatever disturbs a measurement adds to it, and one may be a fluke."""
    return sorted(values)[1]
