"""One simulated server, vLLM or a provider: its requests, its faults and its metrics."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from random import Random

from tailgate.sim.cache import AutomaticCache, BreakpointCache, Lookup
from tailgate.sim.config import EngineConfig, Fault, ProviderConfig
from tailgate.sim.request import BUSY, CORE_DIED, ApiError, MarkedPrompt, Outcome, Request, too_long
from tailgate.sim.scheduler import (
    Counters,
    Histogram,
    Job,
    RankStats,
    Scheduler,
    Stepper,
    VirtualClock,
)

_WAITING_WEIGHT = 4  # vLLM sends a request to the rank with the least waiting * 4 + running.
_INJECTED_KINDS = {429: "rate_limit_error", 529: "overloaded_error"}

# Metric name, then the RankStats or Counters attribute it shows, then its help.
_GAUGES = (
    ("num_requests_running", "running", "Requests in the batch."),
    ("num_requests_waiting", "waiting", "Requests waiting for a slot or for KV memory."),
    ("kv_cache_usage_perc", "kv_usage", "KV cache in use, from 0 to 1."),
)
_COUNTERS = (
    ("num_preemptions_total", "preemptions", "Requests taken out of the batch for KV memory."),
    ("prefix_cache_queries_total", "prefix_cache_queries", "Prompt tokens looked up."),
    ("prefix_cache_hits_total", "prefix_cache_hits", "Prompt tokens found cached."),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens, cached or not."),
    ("generation_tokens_total", "generation_tokens", "Tokens generated."),
)
_HISTOGRAMS = (
    ("time_to_first_token_seconds", "first_token", "From arrival to the first token."),
    ("inter_token_latency_seconds", "inter_token", "From each token to the next."),
    ("request_time_per_output_token_seconds", "per_output_token", "A request's mean token gap."),
    ("request_queue_time_seconds", "queue", "Wait before the first step."),
    ("request_prefill_time_seconds", "prefill", "From the first step to the first token."),
    ("request_decode_time_seconds", "decode", "From the first token to the last."),
    ("e2e_request_latency_seconds", "end_to_end", "From arrival to the last token."),
)


class Stream:
    """The times of a request's tokens. They are worked out when asked for, which is cheaper."""

    def __init__(self, job: Job, stepper: Stepper) -> None:
        self._job, self._stepper = job, stepper
        self.first_at = job.request.truth.first_token_at

    @property
    def chunks(self) -> int:
        self._stepper.catch_up()
        return self._job.generated or self._job.request.truth.generated_tokens

    @property
    def last_at(self) -> float:
        self._stepper.catch_up()
        return self._stepper.stepped_at

    def recent_gaps(self, count: int) -> list[float]:
        count = min(count, self.chunks - 1)
        return [*self._stepper.recent_steps_s][-count:] if count > 0 else []


class Engine:
    """A vLLM process: one or more data-parallel ranks behind one port."""

    def __init__(
        self, clock: VirtualClock, config: EngineConfig | None = None, seed: int | str = 0
    ) -> None:
        self.clock = clock
        self.config = config = config or EngineConfig()
        self.ranks = [Scheduler(config) for _ in range(config.ranks)]
        self.seed = seed
        self.up = True
        self.started_at = clock.now
        self.on_up_or_down: Callable[[], object] | None = None

        # Separate streams, so that adding a fault does not change the jitter.
        self._fault_random = Random(f"{seed}/faults")
        jitter_random = Random(f"{seed}/jitter")
        groups = [self.ranks] if config.lockstep else [[rank] for rank in self.ranks]
        self._steppers = [Stepper(clock, ranks, jitter_random, self._announce) for ranks in groups]
        self._intake_s = max(0.0, config.ttft_ms - config.tpot_ms) / 1e3
        self._jobs: dict[Request, Job] = {}
        self._faults: list[Fault] = []
        self._stats_when_frozen: list[RankStats] | None = None

    @property
    def open_requests(self) -> int:
        return len(self._jobs)

    def submit(self, request: Request) -> Request:
        """Start a request. One that is refused has its `outcome` when this returns."""
        self._check(request)
        request.truth.arrived_at = self.clock.now
        request.error = self._refusal(request) if self.up else None
        if request.error or not self.up:
            request.outcome = "rejected" if self.up else "unreachable"
            request.truth.finished_at = self.clock.now
            if request.on_finish:
                self.clock.call_later(0, request.on_finish, request)
            return request
        hop = self._strikes("buffer")
        hold_tokens = (hop.tokens or request.output_tokens) if hop else 1
        job = self._jobs[request] = Job(request, self.config.prefix_caching, hold_tokens)
        self.clock.call_later(self._time_before_queue_s(request), self._enqueue, job)
        return request

    def preload(self, blocks: Sequence[int], rank: int = 0) -> None:
        """Put a prompt's first blocks into the cache in no time, as if it had been sent before."""
        cache, now = self.ranks[rank].cache, self.clock.now
        if blocks and (hits := cache.reserve(blocks, len(blocks), now)) is not None:
            cache.share(blocks[hits:])
            cache.release(blocks, 0, now)

    def cancel(self, request: Request) -> None:
        """Free its slot and memory at once. Harmless if it has ended."""
        if job := self._jobs.get(request):
            self._withdraw(job, "cancelled")
            _report_finished([job])

    def stream_of(self, request: Request) -> Stream:
        """For a request that has just had its first token."""
        job = self._jobs.get(request) or Job(request, False, 1)
        return Stream(job, self._stepper_of(request.truth.rank or 0))

    def stats(self) -> list[RankStats]:
        """By rank. A frozen engine keeps showing its last values."""
        if self._stats_when_frozen:
            return self._stats_when_frozen
        for stepper in self._steppers:
            stepper.catch_up()
        return [rank.stats() for rank in self.ranks]

    def crash(self, error: ApiError | None = None) -> None:
        """End every request, with `error` or without a word, and lose cache and counters."""
        if not self.up:
            return
        self.up = False
        jobs = list(self._jobs.values())
        for job in jobs:
            job.request.error = error
            self._withdraw(job, "crashed")
        for stepper in self._steppers:
            stepper.abandon_step()
        for rank in self.ranks:
            rank.cache.wipe(self.clock.now)
            rank.counters = Counters()
        # A freeze ends with its process. A slow GPU or a hop in front is still there afterwards.
        self._faults = [fault for fault in self._faults if fault.kind != "freeze"]
        self._apply_faults()
        _report_finished(jobs)
        if self.on_up_or_down:
            self.on_up_or_down()

    def start(self) -> None:
        if self.up:
            return
        self.up = True
        self.started_at = self.clock.now
        self._faults = [fault for fault in self._faults if not fault.kills]
        if self.on_up_or_down:
            self.on_up_or_down()

    def inject(self, fault: Fault) -> None:
        """Schedule a fault, counting its `at` from now."""
        if fault.rank is not None and fault.rank >= self.config.ranks:
            raise ValueError(f"a fault names rank {fault.rank} of 0 to {self.config.ranks - 1}")
        if fault.at:
            self.clock.call_later(fault.at, self._begin_fault, fault, fault.times)
        else:
            self._begin_fault(fault, fault.times)

    def lift(self, fault: Fault) -> None:
        """End a fault that is in effect, now. Repeats that are still to come will come."""
        if fault not in self._faults:
            return
        self._faults.remove(fault)
        self._apply_faults()
        if fault.kills and not any(other.kills for other in self._faults):
            self.start()

    def _check(self, request: Request) -> None:
        prompt, block_size = request.prompt, self.config.block_size
        if request.truth.arrived_at is not None:
            raise ValueError("a request can be submitted only once; make another for a retry")
        if request.output_tokens < 1:
            raise ValueError("a request needs at least one output token")
        if prompt.blocks and prompt.block_size != block_size:
            raise ValueError(f"prompt has blocks of {prompt.block_size}, engine of {block_size}")

    def _refusal(self, request: Request) -> ApiError | None:
        config = self.config
        if fault := self._strikes("reject"):
            kind = _INJECTED_KINDS.get(fault.status, "api_error")
            message = f"Simulated {fault.status} answer."
            return ApiError(fault.status, kind, message, retry_after_s=fault.retry_after)
        if request.prompt.tokens + request.output_tokens > config.context_limit:
            return too_long(request.prompt.tokens, request.output_tokens, config.context_limit)
        if config.max_queued is not None and len(self._jobs) >= config.max_queued:
            return BUSY
        if request.rank is not None and not 0 <= request.rank < config.ranks:
            message = f"data_parallel_rank {request.rank} is out of range [0, {config.ranks})."
            return ApiError(400, "BadRequestError", message, in_stream=True)
        return None

    def _time_before_queue_s(self, request: Request) -> float:
        return self._intake_s + self.config.tokenize_ms * request.prompt.tokens / 1e6

    def _enqueue(self, job: Job) -> None:
        request = job.request
        if request.outcome:
            return
        rank = request.rank
        if rank is None:
            loads = [len(each.waiting) * _WAITING_WEIGHT + each.running for each in self.ranks]
            rank = loads.index(min(loads))
        request.truth.rank = rank
        request.truth.queued_at = self.clock.now
        self._stepper_of(rank).interrupt()
        self.ranks[rank].waiting.append(job)

    def _stepper_of(self, rank: int) -> Stepper:
        return self._steppers[0 if self.config.lockstep else rank]

    def _announce(self, news: list[Job]) -> None:
        # Requests end first, because the callbacks below may look at the engine or change it.
        finished = [job for job in news if job.context == job.end]
        for job in finished:
            job.request.outcome = "ok"
            del self._jobs[job.request]
        for job in news:
            if job.request.outcome in (None, "ok"):
                job.deliver()
        _report_finished(finished)

    def _withdraw(self, job: Job, outcome: Outcome) -> None:
        request, truth = job.request, job.request.truth
        del self._jobs[request]
        if truth.rank is not None:
            self._stepper_of(truth.rank).interrupt()
            self.ranks[truth.rank].remove(job, self.clock.now)
        request.outcome = outcome
        truth.generated_tokens = job.generated
        truth.finished_at = self.clock.now

    def _strikes(self, kind: str) -> Fault | None:
        for fault in self._faults:
            if fault.kind == kind and self._fault_random.random() < fault.share:
                return fault
        return None

    def _begin_fault(self, fault: Fault, times: int) -> None:
        if fault.lasts is not None:
            self.clock.call_later(fault.lasts, self.lift, fault)
        if times > 1 and fault.every:
            self.clock.call_later(fault.every, self._begin_fault, fault, times - 1)
        self._faults.append(fault)
        if fault.kills:
            self.crash(CORE_DIED if fault.kind == "core_crash" else None)
        else:
            self._apply_faults()

    def _apply_faults(self) -> None:
        """Derive speed and frozenness from the faults in effect, so that they may overlap."""
        for index, rank in enumerate(self.ranks):
            self._stepper_of(index).interrupt()
            rank.slowdown = math.prod(
                fault.factor
                for fault in self._faults
                if fault.kind == "slow" and fault.rank in (None, index)
            )
        frozen = any(fault.kind == "freeze" for fault in self._faults)
        if frozen == (self._stats_when_frozen is not None):
            return
        self._stats_when_frozen = self.stats() if frozen else None
        for stepper in self._steppers:
            if frozen:
                stepper.pause()
            else:
                stepper.resume()


def _report_finished(jobs: list[Job]) -> None:
    for job in jobs:
        if job.request.on_finish:
            job.request.on_finish(job.request)


class Provider(Engine):
    """An engine that only decodes, behind a provider's cache.

    A `MarkedPrompt` is cached by Anthropic's rules, and any other by OpenAI's.
    """

    def __init__(
        self, clock: VirtualClock, config: ProviderConfig | None = None, seed: int | str = 0
    ) -> None:
        self.provider_config = config = config or ProviderConfig()
        decoder = replace(config, prefill_ms=0.0, attention_ms=0.0, prefix_caching=False)
        super().__init__(clock, decoder, seed)
        self._marked = BreakpointCache(config)
        self._automatic = AutomaticCache(config, Random(f"{seed}/machines"))
        self._unanswered: dict[Request, Lookup] = {}

    def _time_before_queue_s(self, request: Request) -> float:
        config, prompt = self.provider_config, request.prompt
        if not config.prefix_caching:
            lookup = Lookup(miss_reason="disabled")
        elif isinstance(prompt, MarkedPrompt):
            lookup = self._marked.look_up(prompt, self.clock.now)
        else:
            lookup = self._automatic.look_up(prompt, self.clock.now)
        self._unanswered[request] = lookup
        prefill_ms = config.prefill_cost_ms(lookup.cached_tokens, prompt.tokens)
        return super()._time_before_queue_s(request) + prefill_ms / 1e3 * self.ranks[0].slowdown

    def _announce(self, news: list[Job]) -> None:
        for job in news:
            if lookup := self._unanswered.pop(job.request, None):
                truth = job.request.truth
                truth.cached_tokens, truth.miss_reason = lookup.cached_tokens, lookup.miss_reason
                truth.cache_write_tokens = lookup.write_tokens
                truth.long_cache_write_tokens = lookup.long_write_tokens
                truth.lost_tokens = lookup.lost_tokens
                if lookup.store:
                    lookup.store(truth.first_token_at or self.clock.now)
        super()._announce(news)

    def _withdraw(self, job: Job, outcome: Outcome) -> None:
        self._unanswered.pop(job.request, None)
        super()._withdraw(job, outcome)


def make_engines(
    clock: VirtualClock,
    replicas: int,
    config: EngineConfig | None = None,
    seed: int = 0,
    faults: Iterable[Fault] = (),
) -> list[Engine]:
    """Equal engines on one clock, each with its own random numbers and its share of the faults."""
    engines = [
        Provider(clock, config, name)
        if isinstance(config, ProviderConfig)
        else Engine(clock, config, name)
        for name in (f"{seed}/{index}" for index in range(replicas))
    ]
    for fault in faults:
        if fault.replica is not None and fault.replica >= replicas:
            raise ValueError(f"a fault names replica {fault.replica} of 0 to {replicas - 1}")
        for engine in engines if fault.replica is None else [engines[fault.replica]]:
            engine.inject(fault)
    return engines


def render_metrics(engine: Engine) -> str:
    """The text of vLLM's /metrics."""
    return "\n".join(_lines(engine)) + "\n"


def _lines(engine: Engine) -> Iterator[str]:
    config, stats = engine.config, engine.stats()
    model = config.model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    labels = [f'engine="{rank}",model_name="{model}"' for rank in range(config.ranks)]

    yield from _header("process_start_time_seconds", "gauge", "Unix time of the process's start.")
    yield f"process_start_time_seconds {engine.clock.epoch + engine.started_at}"

    for kind, table in (("gauge", _GAUGES), ("counter", _COUNTERS)):
        for name, attribute, text in table:
            yield from _header(f"vllm:{name}", kind, text)
            for label, values in zip(labels, stats, strict=True):
                yield f"vllm:{name}{{{label}}} {float(getattr(values, attribute))}"

    name = "vllm:num_requests_waiting_by_reason"
    yield from _header(name, "gauge", "Waiting requests by reason.")
    for label, values in zip(labels, stats, strict=True):
        yield f'{name}{{{label},reason="capacity"}} {float(values.waiting)}'

    name = "vllm:request_success_total"
    yield from _header(name, "counter", "Requests that ran to their end.")
    for label, rank in zip(labels, engine.ranks, strict=True):
        for reason, count in rank.counters.finished.items():
            yield f'{name}{{{label},finished_reason="{reason}"}} {float(count)}'

    for name, attribute, text in _HISTOGRAMS:
        yield from _header(f"vllm:{name}", "histogram", text)
        for label, rank in zip(labels, engine.ranks, strict=True):
            yield from _histogram(f"vllm:{name}", label, getattr(rank.counters, attribute))

    yield from _header("vllm:cache_config_info", "gauge", "Settings of the KV cache.")
    for index in range(config.ranks):
        yield (
            f'vllm:cache_config_info{{block_size="{config.block_size}",'
            f'enable_prefix_caching="{config.prefix_caching}",engine="{index}",'
            f'kv_cache_size_tokens="{config.kv_blocks * config.block_size}",'
            f'num_gpu_blocks="{config.kv_blocks}"}} 1.0'
        )


def _header(name: str, kind: str, text: str) -> tuple[str, str]:
    return f"# HELP {name} {text}", f"# TYPE {name} {kind}"


def _histogram(name: str, label: str, histogram: Histogram) -> Iterator[str]:
    for bound, count in zip((*histogram.bounds, "+Inf"), accumulate(histogram.counts), strict=True):
        yield f'{name}_bucket{{{label},le="{bound}"}} {float(count)}'
    yield f"{name}_count{{{label}}} {float(histogram.count)}"
    yield f"{name}_sum{{{label}}} {histogram.sum}"
