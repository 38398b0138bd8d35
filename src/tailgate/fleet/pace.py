"""How fast each replica works, learnt from its own tokens. No I/O and no clock.

A replica can hurt an answer in two ways that its load doesn't show. Its steps may be longer than
the others' at the same load, or it may stand still while it computes a long prompt. Such a replica
is shunned: it carries a handicap, the time by which an answer would take longer there than on the
best replica. That time shrinks as the others fill up, so a full fleet uses every replica. A fleet
with neither problem has no handicaps at all.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from operator import attrgetter
from statistics import fmean, median

from tailgate.fleet.replica import Lease, Replica, Result
from tailgate.fleet.signals import Signals

# Times the step of the quicker replicas. The second is lower, so that a replica doesn't flap.
_SLOW_FROM, _SLOW_UNTIL = 1.25, 1.15
_TELL_AFTER_S = 10.0  # Routing follows every change at once, but people hear of lasting ones.
_PROBE_EVERY = 50  # requests. A share so small stays out of the P95

_GAPS_IN_SAMPLE, _FEWEST_GAPS = 9, 5  # their median is a step that computed no prompt
_BURSTY = 10  # a mean gap so many times the median one shows a buffer on the way
_COUNTERS = ("decode_time_sum", "generated_tokens", "prefix_queries", "prefix_hits")
_LITTLE_PREFILL = 0.25  # of the time between two scrapes
_LATEST_SAMPLES, _SAMPLES_IN_MEAN, _SAMPLES_KEPT = 6, 16, 240

# Load is the context that a step reads, in tokens. Any request costs about so many beside its own.
_REQUEST_LOAD = 1000
# The share by which a token of load lengthens a step is its KV bytes over the weights' bytes, which
# is 2 to 8 millionths for common models. This stands in until loads have varied by thousands.
_USUAL_SLOPE, _USUAL_SLOPE_WEIGHT = 4e-6, 5000.0**2

_TOKENS_PER_STEP = 200  # of a prompt, in the time of a step: a GPU's ratio, until it is measured
_MEASURABLE_PROMPT = 256  # tokens
_STEPS_TO_FIRST_TOKEN = 1.5  # a request waits for one step to end, and takes one of its own
_PROMPTS_KEPT, _REQUESTS_KEPT = 15, 128

# A prompt is long if it takes so many steps, and is so many times the upper quartile of prompts.
_LONG_STEPS, _LONG_TIMES_USUAL = 16, 10
_HELD_UP_STEPS = 4
_LONGEST_STANDSTILL_S, _STANDSTILL_HALF_LIFE_S = 15.0, 30.0

_last_at, _last_dispatch = attrgetter("last_at"), attrgetter("dispatches")


class Pace:
    """What is known of one replica's speed."""

    def __init__(self) -> None:
        self.slowness = 1.0  # times the step of the quicker replicas, or 1 if it is close to theirs
        self.since, self.is_told_slow = 0.0, False
        self.standstill_s = 0.0  # the longest of late, fading
        self.still_for_s = 0.0

        self.own_load = self.others_load = 0.0
        self.samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES_KEPT)  # (load, step)
        self.idle_step_s = self.mean_idle_step_s = 0.0  # with the load taken out
        self.slope = self.slope_weight = 0.0
        self.prefill_s = 0.0  # that its last scrape may have left for the next
        # Above 1 with speculative decoding, whose longer steps are not slower.
        self.tokens_per_chunk = deque([1.0, 1.0], maxlen=_LATEST_SAMPLES)

    @property
    def load(self) -> float:
        return self.own_load + self.others_load

    @property
    def is_shunned(self) -> bool:
        return self.slowness > 1 or self.standstill_s > 0

    @property
    def latest_samples(self) -> list[tuple[float, float]]:
        return [*islice(reversed(self.samples), _LATEST_SAMPLES)]

    @property
    def standard_s(self) -> float:
        """What others are held to. A replica that is quick for a moment sets no standard."""
        return max(self.idle_step_s, self.mean_idle_step_s)

    def add_sample(self, step_s: float, slope: float) -> None:
        self.samples.append((self.load, step_s))
        if len(latest := self.latest_samples) == _LATEST_SAMPLES:
            self.idle_step_s = _low(step / (1 + slope * load) for load, step in latest)
            mean_s = self.mean_idle_step_s or self.idle_step_s
            self.mean_idle_step_s = mean_s + (self.idle_step_s - mean_s) / _SAMPLES_IN_MEAN

    def fit_slope(self) -> None:
        """A line through the medians of its least and its most loaded samples."""
        if (third := len(self.samples) // 3) < _LATEST_SAMPLES:
            return
        ordered = sorted(self.samples)
        low_load, low_s = map(median, zip(*ordered[:third], strict=True))
        high_load, high_s = map(median, zip(*ordered[-third:], strict=True))
        rise = max(0.0, high_s - low_s) / (high_load - low_load or math.inf)
        if (idle_s := low_s - rise * low_load) > low_s / 4:  # or it changed pace meanwhile
            self.slope, self.slope_weight = rise / idle_s, (high_load - low_load) ** 2

    def watch_standstill(self, elapsed_s: float, least_s: float) -> None:
        faded_s = self.standstill_s * 0.5 ** (elapsed_s / _STANDSTILL_HALF_LIFE_S)
        longest_s = min(max(faded_s, self.still_for_s), _LONGEST_STANDSTILL_S)
        self.standstill_s = longest_s if longest_s > least_s else 0.0

    def begin_anew(self, now: float) -> None:
        """It has turned slow or caught up, so older samples would mislead."""
        self.since = now
        self.standstill_s = self.still_for_s = 0.0
        self.samples = deque(reversed(self.latest_samples), _SAMPLES_KEPT)


class FleetPace:
    """The pace of a pool's replicas. Its times are in prompt tokens, as routing's costs are."""

    def __init__(self, on_change: Callable[[Replica, float], None]) -> None:
        self._on_change = on_change  # called when a replica turns slow, or catches up
        self._paces: dict[Replica, Pace] = {}
        self._ticks, self._ticked_at = 0, 0.0
        self.shunned: list[Replica] = []
        self.long_tokens = math.inf

        self._step_s = 0.0  # of the quicker replicas, when idle
        self._slope = _USUAL_SLOPE
        self._token_s = 0.0  # of a prompt
        self._measured_token_s: deque[float] = deque(maxlen=_PROMPTS_KEPT)

        # Each request's uncached prompt, its answer and whether it was streamed; then their means.
        self._requests: deque[tuple[float, float, bool]] = deque(maxlen=_REQUESTS_KEPT)
        self._prompt_tokens, self._answer_tokens, self._streamed = 0.0, 0.0, 1.0

    def __getitem__(self, replica: Replica) -> Pace:
        return self._paces.get(replica) or Pace()

    def set_members(self, replicas: Sequence[Replica]) -> None:
        """A provider is left out: it has many machines, and models of any speed."""
        self._paces = {r: self[r] for r in replicas if not r.server.is_opaque}
        self.shunned = [r for r in self.shunned if r in self._paces]

    def handicaps(self, replicas: Sequence[Replica], tokens: float) -> list[float]:
        """For a request with so many tokens to compute. Now and then a slow replica has none."""
        times = [self._time(replica, tokens) for replica in replicas]
        best, probed = min(times), self._due_for_probe(replicas)
        return [
            time - best if self[replica].is_shunned and replica is not probed else 0.0
            for replica, time in zip(replicas, times, strict=True)
        ]

    def _time(self, replica: Replica, tokens: float) -> float:
        pace, signals = self[replica], replica.signals
        # While it runs, each neighbour ends and is replaced by one with a prompt to compute.
        prompts = tokens + (replica.inflight + replica.others) * self._prompt_tokens
        steps_s = self._answer_tokens * self._step_s * (1 + self._slope * pace.load)
        rounds = 1 + (signals.waiting or 0) / (signals.running or 1) if signals else 1
        work = pace.slowness * rounds * (prompts + steps_s / self._token_s)
        return work + pace.standstill_s / self._token_s

    def _due_for_probe(self, replicas: Sequence[Replica]) -> Replica | None:
        """Slow replicas get a few requests, which show why they are slow and when that ends."""
        slow = sorted((r for r in self.shunned if self[r].slowness > 1), key=_last_dispatch)
        passed = max(map(_last_dispatch, replicas)) - slow[-1].dispatches if slow else 0
        return slow[0] if passed >= _PROBE_EVERY else None

    def granted(self, lease: Lease) -> None:
        if lease.uncached_tokens > self.long_tokens and (pace := self._paces.get(lease.replica)):
            takes_s = lease.uncached_tokens * self._token_s * pace.slowness
            pace.standstill_s = max(pace.standstill_s, takes_s)
            if lease.replica not in self.shunned:
                self.shunned.append(lease.replica)

    def served(self, lease: Lease, result: Result) -> None:
        if (pace := self._paces.get(lease.replica)) is None or not lease.demand.generates:
            return
        stream, prompt = lease.stream, lease.uncached_tokens
        answer = result.output_tokens or (stream.chunks if stream else self._answer_tokens)
        self._requests.append((prompt, answer, stream is not None))
        if stream and stream.chunks > _GAPS_IN_SAMPLE:
            pace.tokens_per_chunk.append(max(1.0, answer / stream.chunks))
        if stream and stream.first_at and prompt >= _MEASURABLE_PROMPT:
            first_s = (stream.first_at - lease.granted_at) / pace.slowness
            if (prefill_s := first_s - _STEPS_TO_FIRST_TOKEN * self._step_s) > 0:
                self._measured_token_s.append(prefill_s / prompt)

    def scraped(self, replica: Replica, before: Signals, after: Signals, elapsed_s: float) -> None:
        if (pace := self._paces.get(replica)) is None:
            return
        # Other gateways' contexts show in the KV memory.
        held = (after.kv_usage or 0) * (after.kv_capacity_tokens or 0) - _context(replica)
        pace.others_load = replica.others and max(0, held) + replica.others * _REQUEST_LOAD
        if not self._reads_streams(replica):
            self._read_counters(replica, before, after, elapsed_s)

    def tick(self, now: float) -> None:
        elapsed_s, self._ticked_at = now - (self._ticked_at or now), now
        if len(self._paces) < 2:
            return
        by_model: dict[str | None, list[Replica]] = defaultdict(list)
        for replica, pace in self._paces.items():
            pace.own_load = _context(replica) + replica.inflight * _REQUEST_LOAD
            if self._reads_streams(replica):
                self._read_streams(replica, now, elapsed_s)
            pace.watch_standstill(elapsed_s, self.long_tokens * (self._token_s or 1))
            if pace.idle_step_s:
                by_model[next(iter(replica.server.models), None)].append(replica)
        if self._requests:  # Without them, there is no telling what slowness would cost.
            for replicas in by_model.values():
                self._compare(replicas)
            self._fit()
        self.shunned = [replica for replica, pace in self._paces.items() if pace.is_shunned]

    def _reads_streams(self, replica: Replica) -> bool:
        """Where few answers are streamed, the engine's counters stand in for the tokens."""
        return self._streamed >= 0.5 or not (replica.signals and replica.signals.decode_time_sum)

    def _read_streams(self, replica: Replica, now: float, elapsed_s: float) -> None:
        pace = self[replica]
        if not (streams := [lease.stream for lease in replica.leases if lease.stream]):
            pace.still_for_s = 0.0
            return
        stream = max(streams, key=_last_at)
        gaps, silent_s = stream.recent_gaps(_GAPS_IN_SAMPLE), now - stream.last_at
        gap_s = median(gaps) if silent_s < elapsed_s and len(gaps) >= _FEWEST_GAPS else 0.0
        # One stream alone may be silent for its own reasons, such as a slow client.
        self._note_gap(pace, max((silent_s, *gaps[-1:])) if streams[1:] else gap_s, elapsed_s)
        if 0 < stream.last_at - (stream.first_at or 0) < _BURSTY * gap_s * stream.chunks:
            self._note_step(replica, gap_s / _low(pace.tokens_per_chunk))

    def _read_counters(
        self, replica: Replica, before: Signals, after: Signals, elapsed_s: float
    ) -> None:
        pace = self[replica]
        seconds, tokens, looked_up, found = (
            (getattr(after, name) or 0) - (getattr(before, name) or 0) for name in _COUNTERS
        )
        # Prompts lengthen the mean gap. They are counted when they begin, and may go on after.
        prefill_s, left_over_s = (looked_up - found) * self._token_s, pace.prefill_s
        pace.prefill_s = prefill_s + max(0, left_over_s - elapsed_s)
        gap_s = seconds / tokens if tokens > 0 else 0.0
        self._note_gap(pace, gap_s, elapsed_s)
        is_clean = max(prefill_s, left_over_s) < _LITTLE_PREFILL * elapsed_s
        if is_clean and gap_s > 0 and tokens >= _GAPS_IN_SAMPLE:
            self._note_step(replica, gap_s)

    def _is_held_up(self, pace: Pace, gap_s: float) -> bool:
        step_s = (pace.idle_step_s or self._step_s) * (1 + self._slope * pace.load)
        return 0 < _HELD_UP_STEPS * step_s < gap_s

    def _note_gap(self, pace: Pace, gap_s: float, elapsed_s: float) -> None:
        """This is how a gateway learns of the long prompts that others send."""
        pace.still_for_s = pace.still_for_s + elapsed_s if self._is_held_up(pace, gap_s) else 0.0

    def _note_step(self, replica: Replica, step_s: float) -> None:
        may_have_prompt = replica.prefill_tokens or replica.others
        if not (may_have_prompt and self._is_held_up(self[replica], step_s)):
            self[replica].add_sample(step_s, self._slope)

    def _compare(self, replicas: Sequence[Replica]) -> None:
        paces = [self[replica] for replica in replicas]
        # The very quickest of many is partly lucky.
        quick = sorted(paces, key=attrgetter("standard_s"))[(len(paces) - 1) // 4]
        self._step_s, (its_load, _) = quick.standard_s, min(quick.latest_samples)
        for replica, pace in zip(replicas, paces, strict=True):
            # The allowance for load is inexact, so one with more load must be slower to count.
            more_load = max(0.0, max(pace.latest_samples)[0] - its_load)
            doubt = 1 + more_load * max(self._slope, _USUAL_SLOPE) / 2
            ratio, was_slow = pace.idle_step_s / self._step_s, pace.slowness > 1
            is_slow = ratio > (_SLOW_UNTIL if was_slow else _SLOW_FROM * doubt)
            pace.slowness = ratio if is_slow else 1.0
            if is_slow != was_slow:
                pace.begin_anew(self._ticked_at)
            if is_slow != pace.is_told_slow and self._ticked_at - pace.since >= _TELL_AFTER_S:
                pace.is_told_slow = is_slow
                self._on_change(replica, pace.slowness)

    def _fit(self) -> None:
        """What load costs, and what requests are like. Replicas take turns, to spare the loop."""
        paces = [*self._paces.values()]
        self._ticks += 1
        paces[self._ticks % len(paces)].fit_slope()
        slopes = (_USUAL_SLOPE, *(pace.slope for pace in paces))
        self._slope = fmean(slopes, (_USUAL_SLOPE_WEIGHT, *(pace.slope_weight for pace in paces)))

        prompts, answers, streamed = zip(*self._requests, strict=True)
        self._answer_tokens, self._streamed = fmean(answers), fmean(streamed)
        if step_s := self._step_s:
            self._token_s = median(self._measured_token_s or [step_s / _TOKENS_PER_STEP])
            usual = sorted(prompts)[(len(prompts) - 1) * 3 // 4]
            self.long_tokens = max(_LONG_STEPS * step_s / self._token_s, _LONG_TIMES_USUAL * usual)
            self._prompt_tokens = fmean(tokens for tokens in prompts if tokens <= self.long_tokens)


def _low(values: Iterable[float]) -> float:
    """The second lowest. Whatever disturbs a measurement adds to it, and one may be a fluke."""
    return sorted(values)[1]


def _context(replica: Replica) -> float:
    return sum(lease.input_tokens for lease in replica.leases if lease.has_token)
