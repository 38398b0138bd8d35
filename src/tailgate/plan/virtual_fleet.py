"""Real pools in front of simulated engines, on the virtual clock."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

from tailgate import sim
from tailgate.config import PoolSettings, Timeouts
from tailgate.fleet.admission import Waiter
from tailgate.fleet.pool import Membership, NoReplica, Pool, QueueFull
from tailgate.fleet.replica import Endpoint, Lease, Result, RoutingRequest
from tailgate.fleet.signals import Signals
from tailgate.prefix import Prompt

KEY = b"shared by the gateways"
SCRAPE_EVERY_S = 1.0
TICK_EVERY_S = 0.25

Then = Callable[[], object]


@dataclass(frozen=True, slots=True)
class Call:
    prompt: Prompt | None  # as a gateway reads it
    tokenized: sim.Prompt  # as an engine does
    output_tokens: int
    session: str | None = None
    stream: bool = True
    batch: bool = False
    inherited: tuple[int, ...] = ()  # blocks that its replica holds from before the first call


@dataclass(slots=True)
class Outcome:
    prompt_tokens: int
    replica: str | None = None
    ttft_s: float = math.inf  # stays so for a request that is rejected or fails
    cached_tokens: int = 0
    total_s: float = math.inf
    queued_s: float = math.inf  # at the gateway and in the engine
    batch: int = 0  # the requests that its replica was running when it got there


@dataclass
class VirtualFleet:
    """Each call goes to a gateway drawn at random. Gateways share nothing but the engines."""

    policy: str
    config: sim.EngineConfig
    replicas: int = 8
    gateways: int = 1
    seed: int = 0
    signals: bool = True
    routing: Mapping[str, object] = field(default_factory=dict)  # further settings of that name
    outcomes: list[Outcome] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.clock = sim.VirtualClock()
        self.engines: dict[str, sim.Engine] = {}
        self._rng = Random(self.seed)
        self._open = 0
        settings = PoolSettings.model_validate(
            {
                "discovery": {"dns": {"name": "engines", "port": 8000}},
                "routing": {**self.routing, "policy": self.policy},
            }
        )
        self.pools = [Pool(settings, Timeouts(), KEY, _ignore) for _ in range(self.gateways)]
        self._memberships = [Membership(pool) for pool in self.pools]
        # Names decide where prefixes hash to, so they change with the seed.
        self.set_replicas([f"s{self.seed}-r{number}" for number in range(self.replicas)])
        for pool in self.pools:
            self.clock.call_later(self._rng.random() * SCRAPE_EVERY_S, self._scrape, pool)
            self.clock.call_later(TICK_EVERY_S, self._tick, pool)

    @property
    def is_idle(self) -> bool:
        return not self._open

    def set_replicas(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.engines:
                self.engines[name] = sim.Engine(self.clock, self.config, name)
        endpoints = [Endpoint(name, f"http://{name}:8000", {}) for name in names]
        for pool, membership in zip(self.pools, self._memberships, strict=True):
            for server in membership.update(endpoints, self.clock.now):
                pool.set_down(server, None, self.clock.now)
            membership.sweep()

    def send(self, call: Call, at: float | None = None, then: Then | None = None) -> Outcome:
        """`then` is called when the answer has ended."""
        outcome = Outcome(call.tokenized.tokens)
        self.outcomes.append(outcome)
        self._open += 1
        self.clock.call_at(self.clock.now if at is None else at, self._arrive, call, outcome, then)
        return outcome

    def run(self) -> list[Outcome]:
        """Until every call has ended."""
        while self._open:
            self.clock.run(self.clock.now + SCRAPE_EVERY_S)
        return self.outcomes

    def _arrive(self, call: Call, outcome: Outcome, then: Then | None) -> None:
        pool, clock, arrived_at = self._rng.choice(self.pools), self.clock, self.clock.now

        def end() -> None:
            self._open -= 1
            if then:
                then()

        def start(lease: Lease | None) -> None:
            if lease is None:
                end()
                return

            def finish(request: sim.Request) -> None:
                truth = request.truth
                if request.outcome == "ok" and truth.first_token_at is not None:
                    outcome.ttft_s = truth.first_token_at - arrived_at
                    outcome.queued_s = lease.granted_at - arrived_at + (truth.queue_s or 0.0)
                    outcome.total_s = clock.now - arrived_at
                    outcome.cached_tokens = truth.cached_tokens
                pool.release(lease, self._result(request), clock.now)
                end()

            outcome.replica = lease.replica.name
            engine = self.engines[outcome.replica]
            engine.preload(call.inherited)
            outcome.batch = engine.ranks[0].running
            request = sim.Request(call.tokenized, call.output_tokens, on_finish=finish)
            if call.stream:
                request.on_first_token = lambda _: lease.first_token(engine.stream_of(request))
            engine.submit(request)

        def time_out(waiter: Waiter) -> None:
            if waiter in pool.queue:
                pool.queue.remove(waiter)
                end()

        demand = RoutingRequest(
            prompt=call.prompt, session=call.session, stream=call.stream, batch=call.batch
        )
        try:
            if waiter := pool.request(demand, clock.now, start):
                clock.call_later(pool.settings.routing.queue_timeout, time_out, waiter)
        except (NoReplica, QueueFull):
            end()

    def _result(self, request: sim.Request) -> Result:
        if request.outcome != "ok":
            return Result("declined")
        cached = request.truth.cached_tokens if self.config.prompt_tokens_details else None
        return Result("served", request.prompt.tokens, cached, request.output_tokens)

    def _scrape(self, pool: Pool) -> None:
        now = self.clock.now
        for replica in pool.replicas if self.signals else ():
            pool.take_signals(replica, signals_of(self.engines[replica.name]), now)
        self.clock.call_later(SCRAPE_EVERY_S, self._scrape, pool)

    def _tick(self, pool: Pool) -> None:
        pool.tick(self.clock.now)
        self.clock.call_later(TICK_EVERY_S, self._tick, pool)


def signals_of(engine: sim.Engine, rank: int = 0) -> Signals:
    """What stock vLLM's /metrics would say."""
    stats = engine.stats()[rank]
    return Signals(
        running=stats.running,
        waiting=stats.waiting,
        kv_usage=stats.kv_usage,
        preemptions=stats.preemptions,
        generated_tokens=stats.generation_tokens,
        prompt_tokens=stats.prompt_tokens,
        queue_time_sum=stats.queue_time_sum_s,
        queue_time_count=stats.queue_time_count,
        decode_time_sum=stats.inter_token_sum_s,
        prefix_hits=stats.prefix_cache_hits,
        prefix_queries=stats.prefix_cache_queries,
        kv_capacity_tokens=engine.config.kv_blocks * engine.config.block_size,
    )


def _ignore(kind: str, replica: str | None = None, reason: str | None = None) -> None:
    pass
