"""Which replicas to shun, and by how much. No I/O and no clock.

A replica can hurt an answer in two ways that its load doesn't show. Its steps may be longer than
the others' at the same load, or it may stand still while it computes a long prompt. Such a replica
carries a handicap: the time by which an answer would take longer there than on the best replica.
That time shrinks as the others fill up, so a full fleet uses every replica. A fleet with neither
problem has no handicaps at all.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

from tailgate.fleet.pace import REQUEST_LOAD, Pace
from tailgate.fleet.replica import Lease, Replica, Result
from tailgate.fleet.signals import Signals

# Times the step of the quicker replicas. The second is lower, so that a replica doesn't flap.
_SLOW_FROM, _SLOW_UNTIL = 1.25, 1.15
_TELL_AFTER_S = 10.0  # Routing follows every change at once, but people hear of lasting ones.
_PROBE_EVERY = 50  # requests. A share so small stays out of the P95

# The share by which a token of load lengthens a step is its KV bytes over the weights' bytes, which
# is 2 to 8 millionths for common models. It stands in until loads have varied by thousands.
_USUAL_SLOPE, _USUAL_SLOPE_SPAN = 4e-6, 5000.0

_TOKENS_PER_STEP = 200  # of a prompt, in the time of a step: a GPU's ratio, until it is measured
_MEASURABLE_PROMPT = 256  # tokens
_STEPS_TO_FIRST_TOKEN = 1.5  # a request waits for one step to end, and takes one of its own
_PROMPTS_KEPT, _REQUESTS_KEPT = 15, 128

# A prompt is long if it takes so many steps, and stands out from the upper quartile of requests: in
# what they leave to compute, and in their whole conversations. Where most are long, none is.
_LONG_STEPS, _LONG_TIMES_UNCACHED, _LONG_TIMES_CONVERSATION = 16, 10, 3

_last_dispatch = attrgetter("dispatches")


class _Served(NamedTuple):
    uncached_tokens: float
    conversation_tokens: float  # the prompt without its system prompt and tools
    answer_tokens: float
    streamed: bool


class Handicaps:
    """Compares the paces of a pool's replicas. Times are in prompt tokens, as routing's are."""

    def __init__(self, on_change: Callable[[Replica], None]) -> None:
        self._on_change = on_change  # called when a replica has turned slow, or caught up
        self._members: list[Replica] = []
        self._ticks, self._ticked_at = 0, 0.0
        self.shunned: list[Replica] = []
        self.long_tokens = math.inf

        self._step_s = 0.0  # of the quicker replicas, when idle
        self._slope, self._slopes = _USUAL_SLOPE, dict[Replica, tuple[float, float]]()
        self._token_s = 0.0  # of a prompt
        self._measured_token_s: deque[float] = deque(maxlen=_PROMPTS_KEPT)
        self._served: deque[_Served] = deque(maxlen=_REQUESTS_KEPT)
        self._mean_prompt, self._mean_answer, self._streamed = 0.0, 0.0, 1.0

    def set_members(self, replicas: Sequence[Replica]) -> None:
        """A provider is left out: it has many machines, and models of any speed."""
        members = [replica for replica in replicas if not replica.server.is_opaque]
        self._slopes = {replica: self._slopes.get(replica, (0.0, 0.0)) for replica in members}
        for gone in {*self._members} - {*members}:
            gone.pace = Pace()
        self._members, self.shunned = members, [r for r in members if r.pace.is_shunned]

    def of(self, replicas: Sequence[Replica], uncached: Sequence[float], now: float) -> list[float]:
        """For a request with so many tokens to compute on each. A probe meets no handicap."""
        times = [self._time(*each, now) for each in zip(replicas, uncached, strict=True)]
        best, probed = min(times), self._due_for_probe(replicas)
        return [
            time - best if replica.pace.is_shunned and replica is not probed else 0.0
            for replica, time in zip(replicas, times, strict=True)
        ]

    def _time(self, replica: Replica, tokens: float, now: float) -> float:
        pace, signals = replica.pace, replica.fresh_signals(now)
        # While it runs, each neighbour ends and is replaced by one with a prompt to compute.
        prompts = tokens + (replica.inflight + replica.others) * self._mean_prompt
        steps = self._mean_answer * self._step_s * (1 + self._slope * pace.load) / self._token_s
        rounds = 1 + (signals.waiting or 0) / (signals.running or 1) if signals else 1
        return pace.slowness * rounds * (prompts + steps) + pace.standstill_s / self._token_s

    def _due_for_probe(self, replicas: Sequence[Replica]) -> Replica | None:
        """Slow replicas get a few requests, which show why they are slow and when that ends."""
        probed = max((r.dispatches for r in self.shunned if r.pace.slowness > 1), default=0)
        if max(map(_last_dispatch, replicas)) - probed < _PROBE_EVERY:
            return None
        return min((r for r in replicas if r.pace.slowness > 1), key=_last_dispatch, default=None)

    def granted(self, lease: Lease) -> None:
        replica, pace = lease.replica, lease.replica.pace
        if lease.uncached_tokens > self.long_tokens and replica in self._members:
            if not pace.is_shunned:
                self.shunned.append(replica)
            takes_s = lease.uncached_tokens * self._token_s * pace.slowness
            pace.standstill_s = max(pace.standstill_s, takes_s)

    def served(self, lease: Lease, result: Result) -> None:
        if not (prompt := lease.demand.prompt) or not lease.demand.generates:
            return
        pace, stream, uncached = lease.replica.pace, lease.stream, lease.uncached_tokens
        conversation = lease.input_tokens * (1 - prompt.prints.head_size / (prompt.size or 1))
        answer = result.output_tokens or (stream.chunks if stream else self._mean_answer)
        self._served.append(_Served(uncached, conversation, answer, stream is not None))
        if stream is None or stream.first_at is None:
            return
        pace.note_answer(stream, answer)
        first_s = (stream.first_at - lease.granted_at) / pace.slowness
        prefill_s = first_s - _STEPS_TO_FIRST_TOKEN * self._step_s
        if uncached >= _MEASURABLE_PROMPT and prefill_s > 0:
            self._measured_token_s.append(prefill_s / uncached)

    def scraped(self, replica: Replica, before: Signals, after: Signals, elapsed_s: float) -> None:
        # Other gateways' contexts show in the KV memory.
        held = (after.kv_usage or 0) * (after.kv_capacity_tokens or 0) - _context(replica)
        replica.pace.others_load = replica.others and max(0, held) + replica.others * REQUEST_LOAD
        if not self._reads_streams(after):
            replica.pace.read_counters(before, after, elapsed_s, self._token_s)

    def _reads_streams(self, signals: Signals | None) -> bool:
        """Where few answers are streamed, the engine's counters stand in for the tokens."""
        return self._streamed >= 0.5 or not (signals and signals.decode_time_sum)

    def tick(self, now: float) -> None:
        elapsed_s, self._ticked_at = now - (self._ticked_at or now), now
        by_model: dict[str | None, list[Replica]] = defaultdict(list)
        for replica in self._members:
            pace = replica.pace
            pace.slope = self._slope
            pace.own_load = _context(replica) + replica.inflight * REQUEST_LOAD
            pace.may_have_prompt = bool(replica.prefill_tokens or replica.others)
            pace.age(elapsed_s)
            if self._reads_streams(replica.fresh_signals(now)):
                streams = [x.stream for x in replica.leases if x.stream and not x.is_paused]
                pace.read_streams(streams, now, elapsed_s)
            pace.update_standstill(elapsed_s, self.long_tokens * (self._token_s or 1))
            if pace.idle_step_s:
                by_model[next(iter(replica.server.models), None)].append(replica)
        if self._served and self._members:  # Until then, there is no telling what slowness costs.
            for replicas in by_model.values():
                self._compare(replicas, now)
            self._fit_slope()
            self._size_up_requests()
        self.shunned = [replica for replica in self._members if replica.pace.is_shunned]

    def _compare(self, replicas: Sequence[Replica], now: float) -> None:
        paces = sorted((replica.pace for replica in replicas), key=attrgetter("standard_s"))
        quick = paces[(len(paces) - 1) // 4]  # The very quickest of many is partly lucky.
        self._step_s, its_load = quick.standard_s, min(quick.latest_loads)
        for replica in replicas:
            pace = replica.pace
            # The allowance for load is inexact, so one with more load must be slower to count.
            more_load = max(0.0, max(pace.latest_loads) - its_load)
            doubt = 1 + more_load * max(self._slope, _USUAL_SLOPE) / 2
            ratio, was_slow = pace.times(quick), pace.slowness > 1
            is_slow = ratio > (_SLOW_UNTIL if was_slow else _SLOW_FROM * doubt)
            pace.slowness = ratio if is_slow else 1.0
            if is_slow != was_slow:
                pace.begin_anew(now)
            if len(replicas) == 1:  # Without a peer, nobody can say that it has caught up.
                pace.changed_at = now
            if is_slow != pace.is_told_slow and now - pace.changed_at >= _TELL_AFTER_S:
                pace.is_told_slow = is_slow
                self._on_change(replica)

    def _fit_slope(self) -> None:
        """Each replica is compared with itself, so that its slowness isn't taken for load."""
        self._ticks += 1
        replica = self._members[self._ticks % len(self._members)]  # in turn, to spare the loop
        self._slopes[replica] = replica.pace.fit_slope()
        slopes, spans = zip((_USUAL_SLOPE, _USUAL_SLOPE_SPAN), *self._slopes.values(), strict=True)
        self._slope = fmean(slopes, [span**2 for span in spans])

    def _size_up_requests(self) -> None:
        uncached, conversations, answers, streamed = zip(*self._served, strict=True)
        self._mean_answer, self._streamed = fmean(answers), fmean(streamed)
        if not self._step_s:
            return
        self._token_s = median(self._measured_token_s or [self._step_s / _TOKENS_PER_STEP])
        self.long_tokens = max(
            _LONG_STEPS * self._step_s / self._token_s,
            _LONG_TIMES_UNCACHED * _upper_quartile(uncached),
            _LONG_TIMES_CONVERSATION * _upper_quartile(conversations),
        )
        self._mean_prompt = fmean(tokens for tokens in uncached if tokens <= self.long_tokens)


def _upper_quartile(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) * 3 // 4]


def _context(replica: Replica) -> float:
    return sum(lease.input_tokens for lease in replica.leases if lease.has_token)
