"""How fast each replica works, learnt from its own tokens. No I/O and no clock.

A replica can hurt an answer in two ways that its load doesn't show. Its steps may be longer than
the others' at the same load, or it may stand still while it computes a long prompt. `FleetPace`
watches for both, and gives such a replica a handicap: the time by which an answer would take longer
there than on the best replica. That time shrinks as the others fill up, so a full fleet uses every
replica. A fleet with neither problem has no handicaps at all.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

from tailgate.fleet.replica import Lease, Replica, Result
from tailgate.fleet.signals import Signals

# Times the step of the quicker replicas. The second is lower, so that a replica doesn't flap.
_SLOW_FROM, _SLOW_UNTIL = 1.25, 1.15
_PROBE_EVERY = 50  # requests. A share so small stays out of the P95

_GAPS_IN_SAMPLE = 9  # their median is a step that computed no prompt
_FEWEST_GAPS = 5
_BURSTY = 10  # a mean gap so many times the median one shows a buffer on the way
_SAMPLES_KEPT = 6
_SAMPLES_IN_MEAN = 16
_COUNTERS = ("decode_time_sum", "generated_tokens", "prefix_queries", "prefix_hits")
_LITTLE_PREFILL = 0.25  # of the time between two scrapes
_REQUEST_CONTEXT = 1000  # a step spends on any request about what so many tokens of context cost
_SLOPE_DECAY = 0.998
_SLOPE_DOUBT = 1e8  # squared tokens. Loads must differ by some thousands before a slope counts

_TOKENS_PER_STEP = 200  # of a prompt, in the time of a step: a GPU's ratio, until it is measured
_MEASURABLE_PROMPT = 256  # tokens
_PROMPTS_KEPT = 15
_REQUESTS_KEPT = 128

# A prompt is long if it takes so many steps, and is so many times the usual size.
_LONG_STEPS = 16
_LONG_TIMES_USUAL = 10
_SILENT_STEPS = 4
_LONGEST_PROMPT_S = 15.0
_STANDSTILL_HALF_LIFE_S = 30.0

_last_at, _last_dispatch = attrgetter("last_at"), attrgetter("dispatches")


def _low(values: Iterable[float]) -> float:
    """The second lowest. Whatever disturbs a measurement adds to it, and one may be a fluke."""
    return sorted(values)[1]


class _Step(NamedTuple):
    seconds: float
    load: float
    own_load: float  # known at once, where others' is a scrape behind


class Pace:
    """What is known of one replica's speed."""

    def __init__(self) -> None:
        self.slowness = 1.0  # times the step of the quicker replicas, or 1 if it is close to theirs
        self.standstill_s = 0.0  # the longest of late, fading
        self.still_for_s = 0.0
        self.steps: deque[_Step] = deque(maxlen=_SAMPLES_KEPT)
        self.idle_step_s = self.mean_idle_step_s = 0.0
        self.prefill_s = 0.0
        self.own_load = self.others_load = 0.0  # what each step has to read, in tokens of context
        # Above 1 with speculative decoding, whose longer steps are not slower.
        self.tokens_per_chunk = deque([1.0, 1.0], maxlen=_SAMPLES_KEPT)

    @property
    def load(self) -> float:
        return self.own_load + self.others_load

    @property
    def is_shunned(self) -> bool:
        return self.slowness > 1 or self.standstill_s > 0


class FleetPace:
    """The pace of a pool's replicas. Its results are in prompt tokens, as routing's costs are."""

    def __init__(self, on_change: Callable[[Replica, float], None]) -> None:
        self._on_change = on_change  # called when a replica turns slow, or catches up
        self._paces: dict[Replica, Pace] = {}
        self._ticked_at = 0.0
        self.shunned: list[Replica] = []
        self.long_tokens = math.inf

        self._step_s = 0.0  # of the quicker replicas when idle
        self._slope = 0.0  # the share by which a token of context lengthens a step
        self._slope_xx = self._slope_xy = 0.0
        self._prompt_token_s: deque[float] = deque(maxlen=_PROMPTS_KEPT)
        self._token_s = 0.0

        # Each has its uncached prompt, its answer, and whether it was streamed.
        self._recent: deque[tuple[float, float, bool]] = deque(maxlen=_REQUESTS_KEPT)
        self._streamed = 1.0
        self._answer_tokens = self._prompt_tokens = 0.0

    def __getitem__(self, replica: Replica) -> Pace:
        return self._paces.get(replica) or Pace()

    def set_members(self, replicas: Sequence[Replica]) -> None:
        """A provider is left out: it has many machines, and models of any speed."""
        self._paces = {r: self[r] for r in replicas if not r.server.is_opaque}
        self.shunned = [r for r in self.shunned if r in self._paces]

    def handicaps(self, replicas: Sequence[Replica], tokens: float) -> list[float]:
        """How much longer than on the best of them a request would take, on the shunned ones."""
        paces = [self[replica] for replica in replicas]
        times = [self._time(r, pace, tokens) for r, pace in zip(replicas, paces, strict=True)]
        best = min(times)
        return [(time - best) * pace.is_shunned for time, pace in zip(times, paces, strict=True)]

    def due_for_probe(self, replicas: Sequence[Replica]) -> Replica | None:
        """A slow replica gets a few requests, which show why it is slow and when that ends."""
        slow = [r for r in self.shunned if self._paces[r].slowness > 1]
        if not slow:
            return None
        passed = max(map(_last_dispatch, replicas)) - max(map(_last_dispatch, slow))
        due = min(slow, key=_last_dispatch)
        return due if passed >= _PROBE_EVERY and due in replicas else None

    def _time(self, replica: Replica, pace: Pace, tokens: float) -> float:
        # While it runs, each neighbour ends and is replaced by a new one with a prompt to compute.
        prompts = tokens + (replica.inflight + replica.others) * self._prompt_tokens
        steps = self._answer_tokens * self._step_s * (1 + self._slope * pace.load) / self._token_s
        signals = replica.signals
        rounds = 1 + (signals.waiting or 0) / (signals.running or 1) if signals else 1
        return pace.slowness * (prompts + steps) * rounds + pace.standstill_s / self._token_s

    def granted(self, lease: Lease) -> None:
        if lease.prompt_tokens > self.long_tokens and (pace := self._paces.get(lease.replica)):
            takes_s = lease.prompt_tokens * self._token_s * pace.slowness
            pace.standstill_s = max(pace.standstill_s, takes_s)
            if lease.replica not in self.shunned:
                self.shunned.append(lease.replica)

    def served(self, lease: Lease, result: Result) -> None:
        if (pace := self._paces.get(lease.replica)) is None or not lease.demand.generates:
            return
        stream, prompt = lease.stream, lease.uncached_tokens
        answer = result.output_tokens or (stream.chunks if stream else self._answer_tokens)
        self._recent.append((prompt, answer, stream is not None))
        if stream is None or stream.first_at is None:
            return
        if stream.chunks > _GAPS_IN_SAMPLE:
            pace.tokens_per_chunk.append(answer / stream.chunks)
        # It waited for a step to end, and took one of its own.
        prefill_s = (stream.first_at - lease.granted_at) / pace.slowness - 1.5 * self._step_s
        if prompt >= _MEASURABLE_PROMPT and prefill_s > 0:
            self._prompt_token_s.append(prefill_s / prompt)

    def take_signals(
        self, replica: Replica, before: Signals, after: Signals, elapsed_s: float
    ) -> None:
        if (pace := self._paces.get(replica)) is None:
            return
        # Other gateways' contexts show in the KV memory.
        held = (after.kv_usage or 0) * (after.kv_capacity_tokens or 0) - _context(replica)
        pace.others_load = replica.others and max(0, held) + replica.others * _REQUEST_CONTEXT
        if self._reads_streams(replica):
            return
        seconds, tokens, looked_up, found = (
            (getattr(after, name) or 0) - (getattr(before, name) or 0) for name in _COUNTERS
        )
        # Prompts lengthen the mean gap. They are counted when they begin, and may go on after.
        prefill_s, left_over_s = (looked_up - found) * self._token_s, pace.prefill_s
        pace.prefill_s = prefill_s + max(0, left_over_s - elapsed_s)
        is_clean = max(prefill_s, left_over_s) < _LITTLE_PREFILL * elapsed_s
        if is_clean and seconds > 0 and tokens >= _GAPS_IN_SAMPLE:
            self._note_silence(pace, seconds / tokens, elapsed_s)
            self._note_step(pace, seconds / tokens)

    def _reads_streams(self, replica: Replica) -> bool:
        """Where few answers are streamed, the engine's counters stand in for the tokens."""
        return self._streamed >= 0.5 or not (replica.signals and replica.signals.decode_time_sum)

    def tick(self, now: float) -> None:
        elapsed_s, self._ticked_at = now - (self._ticked_at or now), now
        if len(self._paces) < 2:
            return
        by_model: dict[str | None, list[Replica]] = defaultdict(list)
        for replica, pace in self._paces.items():
            pace.own_load = _context(replica) + replica.inflight * _REQUEST_CONTEXT
            if self._reads_streams(replica):
                self._read_streams(replica, pace, now, elapsed_s)
            faded_s = pace.standstill_s * 0.5 ** (elapsed_s / _STANDSTILL_HALF_LIFE_S)
            longest_s = min(max(faded_s, pace.still_for_s), _LONGEST_PROMPT_S)
            is_long = self._token_s and longest_s > self.long_tokens * self._token_s
            pace.standstill_s = longest_s if is_long else 0.0
            if pace.idle_step_s:
                by_model[next(iter(replica.server.models), None)].append(replica)
        for replicas in by_model.values():
            self._compare(replicas)
        if self._recent:
            self._size_up_requests()
        self.shunned = [replica for replica, pace in self._paces.items() if pace.is_shunned]

    def _size_up_requests(self) -> None:
        prompts, answers, streamed = zip(*self._recent, strict=True)
        self._answer_tokens, self._streamed = fmean(answers), fmean(streamed)
        if not self._step_s:
            return
        measured = self._prompt_token_s
        self._token_s = median(measured) if measured else self._step_s / _TOKENS_PER_STEP
        usual = sorted(prompts)[(len(prompts) - 1) * 3 // 4]
        self.long_tokens = max(
            _LONG_STEPS * self._step_s / self._token_s, _LONG_TIMES_USUAL * usual
        )
        self._prompt_tokens = fmean(tokens for tokens in prompts if tokens <= self.long_tokens)

    def _read_streams(self, replica: Replica, pace: Pace, now: float, elapsed_s: float) -> None:
        streams = [lease.stream for lease in replica.leases if lease.stream]
        if not streams:
            pace.still_for_s = 0.0
            return
        stream = max(streams, key=_last_at)
        gaps, silent_s = stream.recent_gaps(_GAPS_IN_SAMPLE), now - stream.last_at
        is_flowing = silent_s < elapsed_s and len(gaps) >= _FEWEST_GAPS
        gap_s = median(gaps) if is_flowing else 0.0
        # One stream alone may be silent for its own reasons, such as a slow client.
        self._note_silence(pace, max((silent_s, *gaps[-1:])) if streams[1:] else gap_s, elapsed_s)
        if 0 < stream.last_at - (stream.first_at or 0) < _BURSTY * gap_s * stream.chunks:
            self._note_step(pace, gap_s / _low(pace.tokens_per_chunk))

    def _is_held_up(self, pace: Pace, gap_s: float) -> bool:
        step_s = (pace.idle_step_s or self._step_s) * (1 + self._slope * pace.load)
        return 0 < _SILENT_STEPS * step_s < gap_s

    def _note_silence(self, pace: Pace, gap_s: float, elapsed_s: float) -> None:
        """This is how a gateway learns of the long prompts that others send."""
        pace.still_for_s = pace.still_for_s + elapsed_s if self._is_held_up(pace, gap_s) else 0.0

    def _note_step(self, pace: Pace, step_s: float) -> None:
        # Very long steps compute a prompt, unless they go on for longer than any prompt would.
        if self._is_held_up(pace, step_s) and pace.still_for_s < _LONGEST_PROMPT_S:
            return
        steps = pace.steps
        # A replica is compared with itself a moment ago, so that slowness isn't taken for load.
        if pace.idle_step_s and 1 / _SLOW_FROM < step_s / steps[0].seconds < _SLOW_FROM:
            x = pace.own_load - steps[0].own_load
            y = (step_s - steps[0].seconds) / pace.idle_step_s
            self._slope_xx = self._slope_xx * _SLOPE_DECAY + x * x
            self._slope_xy = self._slope_xy * _SLOPE_DECAY + x * y
            self._slope = max(0.0, self._slope_xy / (self._slope_xx + _SLOPE_DOUBT))
        steps.append(_Step(step_s, pace.load, pace.own_load))
        if len(steps) == _SAMPLES_KEPT:
            pace.idle_step_s = _low(step.seconds / (1 + self._slope * step.load) for step in steps)
            mean_s = pace.mean_idle_step_s or pace.idle_step_s
            pace.mean_idle_step_s = mean_s + (pace.idle_step_s - mean_s) / _SAMPLES_IN_MEAN

    def _compare(self, replicas: Sequence[Replica]) -> None:
        paces = [self._paces[replica] for replica in replicas]
        # One that is quick for a moment sets no standard, and nor does the luckiest of many.
        steps = sorted(max(pace.idle_step_s, pace.mean_idle_step_s) for pace in paces)
        self._step_s = steps[(len(steps) - 1) // 4]
        for replica, pace in zip(replicas, paces, strict=True):
            ratio = pace.idle_step_s / self._step_s
            was_slow = pace.slowness > 1
            is_slow = ratio > (_SLOW_UNTIL if was_slow else _SLOW_FROM)
            pace.slowness = ratio if is_slow else 1.0
            if is_slow != was_slow:
                pace.standstill_s = pace.still_for_s = 0.0  # its slowness explains them
                self._on_change(replica, pace.slowness)


def _context(replica: Replica) -> float:
    return sum(lease.input_tokens for lease in replica.leases if lease.has_token)
