"""Time for the simulator: a queue of callbacks that runs as fast as it is told to.

What a rank counts, with vLLM's histogram buckets.

One rank's KV memory: a fixed number of blocks that doubles as the prefix cache.

One rank's continuous batching: who computes what in the next step, and what that costs.

The policy is vLLM's. Running requests go first; what is left of a step's token budget goes to
prompts in order of arrival; when KV memory runs out, the newest request gives its blocks back
and is computed again later.

Runs steps on the clock for ranks that step together, each step as long as the slowest rank's.

Between events a batch only decodes, and each step is a fixed amount longer than the one before,
as contexts grow by a token. Such a stretch needs one timer, not one per step.
"""

import heapq
import itertools
import math
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from tailgate.sim.config import EngineConfig
from tailgate.sim.request import Job, MissReason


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


# The fate of between one and two times this many lost blocks is remembered.
_HISTORY_BLOCKS = 500_000


class KvCache:
    """Each block is empty, private to a request, shared under its hash, or idle but still cached.

    Idle blocks count as free, and the one idle for longest is overwritten first.
    """

    def __init__(self, blocks: int, ttl_s: float | None = None) -> None:
        self.capacity = blocks
        self._ttl_s = ttl_s
        self._empty = blocks
        self._users: dict[int, int] = {}
        self._idle_since: OrderedDict[int, float] = OrderedDict()
        self._lost: dict[int, MissReason] = {}
        self._lost_earlier: dict[int, MissReason] = {}

    @property
    def free(self) -> int:
        return self._empty + len(self._idle_since)

    def holds(self, block: int, now: float) -> bool:
        self._expire(now)
        return block in self._users or block in self._idle_since

    def reserve(self, prefix: Sequence[int], blocks: int, now: float) -> int | None:
        """Take `blocks` blocks, reusing the cached start of `prefix`.

        Returns how many were reused, or None, with nothing taken, if there is no room.
        """
        self._expire(now)
        users, idle = self._users, self._idle_since
        hits = in_use = 0
        for block in prefix:
            if block in users:
                in_use += 1
            elif block not in idle:
                break
            hits += 1
        if blocks - in_use > self.free:
            return None
        for block in prefix[:hits]:
            if idle.pop(block, None) is None:
                users[block] += 1
            else:
                users[block] = 1
        self.allocate(blocks - hits, now)
        return hits

    def allocate(self, blocks: int, now: float) -> None:
        """Take private blocks. The caller has checked `free`."""
        if blocks > self._empty:
            self._expire(now)
            pop = self._idle_since.popitem
            self._lose([pop(last=False)[0] for _ in range(blocks - self._empty)], "evicted")
        self._empty -= blocks

    def share(self, hashes: Iterable[int]) -> None:
        """Offer private blocks, now computed, to other requests."""
        users = self._users
        for block in hashes:
            if block in users:
                users[block] += 1
                self._empty += 1
            else:
                users[block] = 1
                if self._idle_since.pop(block, None) is not None:
                    self._empty += 1

    def release(self, shared: Sequence[int], private: int, now: float) -> None:
        self._empty += private
        users, idle = self._users, self._idle_since
        # Tail first, so that a prompt's start, which more prompts share, outlives its end.
        for block in reversed(shared):
            others = users.pop(block) - 1
            if others:
                users[block] = others
            else:
                idle[block] = now

    def explain_miss(self, missing: Iterable[int]) -> tuple[MissReason, int]:
        """Why the first of these blocks is absent, and how many in a row were once held."""
        first: MissReason | None = None
        once_held = 0
        for block in missing:
            reason = self._lost.get(block) or self._lost_earlier.get(block)
            if reason is None:
                break
            first = first or reason
            once_held += 1
        return first or "never_held", once_held

    def wipe(self, now: float) -> None:
        """Lose the cache with the process. Every request has released its blocks."""
        self._expire(now)
        self._lose(list(self._idle_since), "restarted")
        self._idle_since.clear()

    def _expire(self, now: float) -> None:
        if self._ttl_s is None:
            return
        expired = []
        for block, since in self._idle_since.items():
            if now - since < self._ttl_s:
                break
            expired.append(block)
        for block in expired:
            del self._idle_since[block]
        self._lose(expired, "expired")

    def _lose(self, blocks: list[int], reason: MissReason) -> None:
        self._empty += len(blocks)
        if len(self._lost) >= _HISTORY_BLOCKS:
            self._lost_earlier, self._lost = self._lost, {}
        self._lost.update(dict.fromkeys(blocks, reason))


class Scheduler:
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
        ms = self._fill_with_prompts(config.chunk_tokens - batch, not preempted, now)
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

    def _fill_with_prompts(self, budget: int, may_admit: bool, now: float) -> float:
        """Spend the token budget on prefill. Returns the milliseconds that adds to the step."""
        config = self.config
        ms = 0.0
        job = self.prefilling[0] if self.prefilling else None  # At most one is left half done.
        while budget and (job := job or (self._admit(now) if may_admit else None)):
            chunk = min(job.prefill_left, budget)
            start = job.context - job.prefill_left
            budget -= chunk
            job.prefill_left -= chunk
            computed_blocks = min((start + chunk) // config.block_size, len(job.blocks))
            self.cache.share(job.blocks[job.shared_blocks : computed_blocks])
            job.shared_blocks = computed_blocks
            mean_position = start + chunk / 2
            ms += chunk / 1e3 * (config.prefill_ms + config.attention_ms * mean_position / 1e3)
            job = None
        return ms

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
