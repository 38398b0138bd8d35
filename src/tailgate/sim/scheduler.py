"""Continuous batching on a virtual clock: who computes what in the next step, and when it ends.

The policy is vLLM's. Running requests go first; what is left of a step's token budget goes to
prompts in order of arrival; when KV memory runs out, the newest request gives its blocks back
and is computed again later.
"""

import heapq
import itertools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from tailgate.sim.cache import KvCache
from tailgate.sim.config import EngineConfig
from tailgate.sim.request import Request

# The buckets of vLLM's histograms, in seconds.
# fmt: off
_REQUEST_BUCKETS = (
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0,
    240.0, 480.0, 960.0, 1920.0, 7680.0,
)
_FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0, 160.0, 640.0, 2560.0,
)
_TOKEN_BUCKETS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0,
)
# fmt: on

_STEPS_KEPT = 16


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


class Histogram:
    __slots__ = ("bounds", "count", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # Not cumulative; the last is +Inf.
        self.count = 0
        self.sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += times
        self.count += times
        self.sum += seconds * times


class Counters:
    """Everything that starts from zero with the process."""

    def __init__(self) -> None:
        self.preemptions = 0
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.prefix_cache_queries = 0
        self.prefix_cache_hits = 0
        self.finished = {"stop": 0, "length": 0}
        self.first_token = Histogram(_FIRST_TOKEN_BUCKETS)
        self.inter_token = Histogram(_TOKEN_BUCKETS)
        self.per_output_token = Histogram(_TOKEN_BUCKETS)
        self.queue = Histogram(_REQUEST_BUCKETS)
        self.prefill = Histogram(_REQUEST_BUCKETS)
        self.decode = Histogram(_REQUEST_BUCKETS)
        self.end_to_end = Histogram(_REQUEST_BUCKETS)


@dataclass(frozen=True, slots=True)
class RankStats:
    """What /metrics shows for one rank at one instant, without the text."""

    running: int
    waiting: int
    kv_usage: float
    preemptions: int
    prompt_tokens: int
    generation_tokens: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    queue_time_sum_s: float
    queue_time_count: int
    inter_token_sum_s: float


class Job:
    """A request inside the engine: how far it has got, and what its client has been given."""

    __slots__ = (
        "blocks", "context", "delivered", "end", "hold_tokens", "preempted_at", "prefill_left",
        "request", "room", "shared_blocks", "watched",
    )  # fmt: skip

    def __init__(self, request: Request, cacheable: bool, hold_tokens: int) -> None:
        self.request = request
        self.blocks = request.prompt.blocks if cacheable else ()
        self.context = request.prompt.tokens  # Prompt plus the tokens generated so far.
        self.end = self.context + request.output_tokens
        self.prefill_left = 0
        self.room = 0  # Tokens that its KV blocks can hold.
        self.shared_blocks = 0
        self.preempted_at: float | None = None
        self.hold_tokens = hold_tokens  # Above 1 behind a buffering hop.
        self.delivered = 0
        self.watched = request.on_tokens is not None or hold_tokens > 1

    @property
    def generated(self) -> int:
        return self.context - self.request.prompt.tokens

    def deliver(self) -> None:
        """Hand the client the tokens it has not seen, unless a hop is still collecting them."""
        request = self.request
        generated = request.truth.generated_tokens = self.generated
        fresh = generated - self.delivered
        if fresh < self.hold_tokens and self.context < self.end:
            return
        first = not self.delivered
        self.delivered = generated
        if first and request.on_first_token:
            request.on_first_token(request)
        if request.on_tokens and request.outcome in (None, "ok"):
            request.on_tokens(request, fresh)


class Scheduler:
    """One rank's batch."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.cache = KvCache(config.kv_blocks, config.cache_ttl_s)
        self.counters = Counters()
        self.slowdown = 1.0
        self.waiting: deque[Job] = deque()
        self.prefilling: list[Job] = []
        self.decoding: list[Job] = []

    @property
    def running(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def stats(self) -> RankStats:
        counters = self.counters
        # vLLM admits a prompt only if all of it fits, but takes its blocks a chunk at a time.
        promised = sum(job.prefill_left // self.config.block_size for job in self.prefilling)
        return RankStats(
            running=self.running,
            waiting=len(self.waiting),
            kv_usage=1 - (self.cache.free + promised) / self.cache.capacity,
            preemptions=counters.preemptions,
            prompt_tokens=counters.prompt_tokens,
            generation_tokens=counters.generation_tokens,
            prefix_cache_queries=counters.prefix_cache_queries,
            prefix_cache_hits=counters.prefix_cache_hits,
            queue_time_sum_s=counters.queue.sum,
            queue_time_count=counters.queue.count,
            inter_token_sum_s=counters.inter_token.sum,
        )

    def remove(self, job: Job, now: float) -> None:
        for group in (self.decoding, self.prefilling, self.waiting):
            if job in group:
                group.remove(job)
                break
        self._release(job, now)

    def begin_step(self, now: float) -> tuple[float, float]:
        """Fill a step. Returns its seconds, and how much longer each repeat of it would take."""
        config = self.config
        preempted = self._make_room_to_decode(now)
        batch = len(self.decoding)
        prompt_tokens, ms = self._fill_with_prompts(config.chunk_tokens - batch, not preempted, now)
        if config.free_tokens:
            paid = max(0.0, prompt_tokens + batch - config.free_tokens)
            ms += (paid - prompt_tokens) * config.prefill_ms / 1e3
        if batch:
            context = sum([job.context for job in self.decoding])
            ms += config.tpot_ms + config.batch_ms * (batch - 1) + config.context_ms * context / 1e3
        elif self.prefilling:
            ms += min(config.ttft_ms, config.tpot_ms)
        scale = self.slowdown / 1e3
        return ms * scale, config.context_ms * batch / 1e3 * scale

    def uneventful_steps(self) -> int:
        """How many steps, counting the one begun, can pass before anybody could notice one."""
        decoding = self.decoding
        if self.prefilling or not decoding:
            return 1
        if self.waiting and self.waiting[0].preempted_at is not None:
            return 1  # A preemption bars admission for one step only.
        steps = min([1 if job.watched else job.end - job.context for job in decoding])
        affordable = self.cache.free // len(decoding) * self.config.block_size
        if steps - 1 > affordable:
            slack = min([job.room - job.context for job in decoding])
            steps = min(steps, 1 + affordable + slack)
        return steps

    def skip_steps(self, steps: int, seconds: float, now: float) -> None:
        """Account for uneventful steps, and begin the one after them."""
        size = self.config.block_size
        blocks = 0
        for job in self.decoding:
            job.context += steps
            if job.context > job.room:
                more = -((job.room - job.context) // size)
                job.room += more * size
                blocks += more
        self.cache.allocate(blocks, now)
        self._count_decoded(steps, seconds)

    def end_step(self, seconds: float, now: float) -> list[Job]:
        """Give each job its token. Returns the jobs whose clients have something to hear."""
        self._count_decoded(1, seconds)
        news = []
        for job in self.decoding:
            job.context += 1
            if job.watched or job.context == job.end:
                news.append(job)
        while self.prefilling and not self.prefilling[0].prefill_left:
            job = self.prefilling.pop(0)
            self._end_prefill(job, now)
            self.decoding.append(job)
            news.append(job)
        for job in news:
            if job.context == job.end:
                self.remove(job, now)
                self._count_finished(job, now)
        return news

    def _make_room_to_decode(self, now: float) -> bool:
        """Find a block for each job that has filled its last. True if that took a preemption."""
        preempted = False
        for job in [job for job in self.decoding if job.context > job.room]:
            while job.room and not self.cache.free:
                self._preempt((self.prefilling or self.decoding).pop(), now)
                preempted = True
            if job.room:
                self.cache.allocate(1, now)
                job.room += self.config.block_size
        return preempted

    def _preempt(self, job: Job, now: float) -> None:
        self._release(job, now)
        if job.preempted_at is None:
            job.preempted_at = now
        job.request.truth.preemptions += 1
        self.counters.preemptions += 1
        self.waiting.appendleft(job)

    def _release(self, job: Job, now: float) -> None:
        private = job.room // self.config.block_size - job.shared_blocks
        self.cache.release(job.blocks[: job.shared_blocks], private, now)
        job.room = job.shared_blocks = 0

    def _fill_with_prompts(self, budget: int, may_admit: bool, now: float) -> tuple[int, float]:
        """Spend the token budget on prefill. Returns the tokens taken, and their milliseconds."""
        config = self.config
        tokens, ms = 0, 0.0
        job = self.prefilling[0] if self.prefilling else None  # At most one is left half done.
        while budget and (job := job or (self._admit(now) if may_admit else None)):
            chunk = min(job.prefill_left, budget)
            start = job.context - job.prefill_left
            budget -= chunk
            tokens += chunk
            job.prefill_left -= chunk
            computed_blocks = min((start + chunk) // config.block_size, len(job.blocks))
            self.cache.share(job.blocks[job.shared_blocks : computed_blocks])
            job.shared_blocks = computed_blocks
            ms += config.prefill_cost_ms(start, start + chunk)
            job = None
        return tokens, ms

    def _admit(self, now: float) -> Job | None:
        if not self.waiting or self.running >= self.config.slots:
            return None
        job = self.waiting[0]
        size = self.config.block_size
        # The last token is always computed, because the next is sampled from it.
        reusable = job.blocks[: (job.context - 1) // size]
        blocks = -(-job.context // size)
        hits = self.cache.reserve(reusable, blocks, now)
        if hits is None:
            return None
        job.room = blocks * size
        job.shared_blocks = hits
        job.prefill_left = job.context - hits * size
        if job.request.truth.scheduled_at is None:
            self._note_first_admission(job, reusable[hits:], now)
        self.prefilling.append(self.waiting.popleft())
        return job

    def _note_first_admission(self, job: Job, missing: tuple[int, ...], now: float) -> None:
        truth, size = job.request.truth, self.config.block_size
        truth.scheduled_at = now
        if not self.config.prefix_caching:
            truth.miss_reason = "disabled"
            return
        truth.cached_tokens = job.shared_blocks * size
        truth.cache_write_tokens = len(job.blocks) * size - truth.cached_tokens
        self.counters.prefix_cache_queries += job.context
        self.counters.prefix_cache_hits += truth.cached_tokens
        if job.context <= size:
            truth.miss_reason = "too_short"
        elif job.prefill_left > size:
            truth.miss_reason, lost_blocks = self.cache.explain_miss(missing)
            truth.lost_tokens = lost_blocks * size

    def _end_prefill(self, job: Job, now: float) -> None:
        truth, counters = job.request.truth, self.counters
        if job.preempted_at is not None:
            truth.preempted_s += now - job.preempted_at
            if job.generated:
                counters.inter_token.observe(now - job.preempted_at)
            job.preempted_at = None
        if not job.generated:
            truth.first_token_at = now
            counters.prompt_tokens += job.context
            counters.first_token.observe(truth.ttft_s or 0.0)
        job.context += 1
        counters.generation_tokens += 1

    def _count_decoded(self, steps: int, seconds: float) -> None:
        tokens = steps * len(self.decoding)
        self.counters.generation_tokens += tokens
        self.counters.inter_token.observe(seconds / steps, tokens)

    def _count_finished(self, job: Job, now: float) -> None:
        truth, counters = job.request.truth, self.counters
        truth.finished_at = now
        decode_s = truth.decode_s or 0.0
        counters.finished[job.request.finish_reason] += 1
        counters.queue.observe(truth.queue_s or 0.0)
        counters.prefill.observe(truth.prefill_s or 0.0)
        counters.decode.observe(decode_s)
        counters.per_output_token.observe(decode_s / max(1, job.generated - 1))
        counters.end_to_end.observe(truth.total_s or 0.0)


@dataclass(slots=True)
class _Stretch:
    """Steps that only decode. Each is `growth_s` longer than the last, as contexts grow."""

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
    """Runs the steps of ranks that step together, each step as long as the slowest rank's.

    Between events a batch only decodes, so a whole stretch of steps needs only one timer.
    """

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
        # What a stream sees, kept here so that nobody has to watch every token for it.
        self.recent_steps_s: deque[float] = deque(maxlen=_STEPS_KEPT)
        self.stepped_at = 0.0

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
        now = self.stepped_at = self._clock.now
        self.recent_steps_s.append(now - stretch.start)
        news = [job for rank in self._ranks for job in rank.end_step(now - stretch.start, now)]
        self._stretch = None
        self._set_timer()
        # Last, because a client's callback may submit, cancel or crash the engine.
        self._announce(news)

    def _skip(self, stretch: _Stretch, steps: int) -> None:
        if not steps:
            return
        seconds = stretch.seconds(steps)
        self.stepped_at = stretch.start = stretch.start + seconds
        self.recent_steps_s.extend([seconds / steps] * min(steps, _STEPS_KEPT))
        stretch.first_s += stretch.growth_s * steps
        stretch.steps -= steps
        for rank in self._ranks:
            rank.skip_steps(steps, seconds, stretch.start)
