"""What a request needs from a pool, and its slot on a replica."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tailgate.fleet.replica import Replica
from tailgate.fleet.signals import Signals, hit_rate
from tailgate.prefix import Prompt, Verdict, Visit


@dataclass(slots=True)
class Demand:
    model: str | None = None
    prompt: Prompt | None = None
    session: str | None = None  # a hex fingerprint
    stream: bool = True
    batch: bool = False
    generates: bool = True  # other calls are neither limited nor queued
    only: Replica | None = None  # pinned
    stored: bool = False  # it names something that one server keeps, such as a Response
    likely: Replica | None = None  # where this process saw that made
    rank: str | None = None  # asked for by the client itself
    tried: set[Replica] = field(default_factory=set)
    was_not_found: bool = False  # by one of those

    @property
    def is_particular(self) -> bool:
        return bool(self.only or self.stored or self.tried)


@dataclass(slots=True)
class Result:
    """How an attempt went, as far as the pool needs to know."""

    # served: the engine computed the prompt. declined: it answered, and the cause isn't its health.
    # not_here: it lacks the model or the stored object. timed_out: it gave no first token in time.
    # abandoned: we gave up before any token, for another reason.
    kind: Literal[
        "served", "declined", "not_here", "timed_out", "abandoned", "unreachable", "error"
    ] = "abandoned"
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    busy: bool = False  # it said that it has too much to do
    retry_after_s: float | None = None
    cache_write_tokens: int | None = None


class Lease:
    """Also the replica's state when it was granted, and the worst seen until it ended."""

    def __init__(
        self, replica: Replica, demand: Demand, visit: Visit | None, uncached: float, now: float
    ) -> None:
        self.replica = replica
        self.demand = demand
        self.visit = visit
        self.granted_at = now
        self.verdict: Verdict | None = None
        self.cut: Callable[[], None] | None = None  # ends its attempt when the replica is frozen
        self.prompt_tokens = uncached  # until its first token
        self.prefill_tokens = uncached  # the same, but an unstreamed call's soon stop counting
        self.has_token = False
        self.unlisted_model = None if demand.model in replica.server.models else demand.model

        self.inflight = replica.inflight  # the others
        self.limit = replica.limit
        self.signals = signals = replica.signals
        self.signals_age_s = now - replica.signals_at if signals else None
        self.gpu_usage = replica.gpu_usage
        self.replica_age_s = None if replica.server.is_opaque else now - replica.born_at
        fresh = replica.fresh_signals(now)
        self.kv_usage_max = fresh.kv_usage if fresh else None
        self.waiting_max = fresh.waiting if fresh else None
        self.preemptions: int | None = None  # unknown until a scrape falls within the request
        self._preemptions_before = fresh.preemptions if fresh else None
        self.deferred_max = fresh.deferred if fresh else None
        # The cached share of all the prompt tokens that the replica looked up, from the last scrape
        # before this request to the first one after its first token.
        self.engine_hit_rate: float | None = None
        self._hits_counted_from = fresh

    def first_token(self) -> None:
        self.replica.health.request_started(self.granted_at)
        self.prompt_tokens = 0.0
        self.leave_prefill()

    def leave_prefill(self) -> None:
        """Its prompt no longer stands in other requests' way."""
        self.replica.prefill_tokens = max(0.0, self.replica.prefill_tokens - self.prefill_tokens)
        self.prefill_tokens, self.has_token = 0.0, True

    def see(self, signals: Signals) -> None:
        if signals.kv_usage is not None:
            self.kv_usage_max = max(self.kv_usage_max or 0.0, signals.kv_usage)
        if signals.waiting is not None:
            self.waiting_max = max(self.waiting_max or 0, signals.waiting)
        if signals.deferred is not None:
            self.deferred_max = max(self.deferred_max or 0, signals.deferred)
        if self._hits_counted_from is not None:
            self.engine_hit_rate = hit_rate(self._hits_counted_from, signals)
            if self.has_token:
                self._hits_counted_from = None
        if self._preemptions_before is None:
            self._preemptions_before = signals.preemptions
        elif signals.preemptions is not None and signals.preemptions >= self._preemptions_before:
            self.preemptions = signals.preemptions - self._preemptions_before
