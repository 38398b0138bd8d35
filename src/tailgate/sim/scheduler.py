"""One rank's continuous batching: who computes what in the next step, and what that costs.

The policy is vLLM's. Running requests go first; what is left of a step's token budget goes to
prompts in order of arrival; when KV memory runs out, the newest request gives its blocks back
and is computed again later.
"""

from collections import deque

from tailgate.sim.config import EngineConfig
from tailgate.sim.job import Job
from tailgate.sim.kv_cache import KvCache
from tailgate.sim.stats import Counters, RankStats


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
