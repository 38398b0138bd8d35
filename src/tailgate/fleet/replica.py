"""A server, the replicas in it, and a request's slot on one of them. No I/O and no clock.

A `Server` is one address. It holds one `Replica`, or one for each data-parallel rank. A request
describes its needs as a `RoutingRequest`, holds a `Lease` while it runs, and ends with a `Result`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Literal

from tailgate.config import PoolSettings
from tailgate.fleet.pace import Pace, Stream
from tailgate.fleet.signals import DeferralWatch, Signals, SlotDetector, hit_rate, made_progress
from tailgate.net.transport import Origin
from tailgate.prefix import Prompt, Verdict, Visit

ENGINES = ("vllm", "llamacpp", "sglang")

_ERRORS_TO_SUSPECT = 5
_RECHECK_S = 1.0

FRESH_S = 10.0  # older signals are recorded with their age, but decide nothing
_AVOID_BUSY_FOR_S = 1.0
_TOKENS_IN_SERVICE = 10_000  # more than probes and warm-ups make an engine write


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One server, as the settings list it or discovery found it."""

    name: str  # unique within one published set
    url: str
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    terminating: bool = False  # takes no new request, but may finish its streams
    uid: str = ""  # changes when another pod takes over the name


def is_provider(pool: PoolSettings, origin: Origin) -> bool:
    return pool.engine == "provider" or (pool.engine == "auto" and origin.provider is not None)


def is_external_pool(pool: PoolSettings) -> bool:
    return pool.engine == "provider" or any(
        _is_external(pool, Origin.parse(replica.url)) for replica in pool.replicas
    )


def _is_external(pool: PoolSettings, origin: Origin) -> bool:
    """Only the settings decide this, because a provider may run vLLM and say so."""
    public = origin.scheme == "https" and not (pool.tls and pool.tls.ca)
    return is_provider(pool, origin) or (pool.engine == "auto" and public)


class Server:
    """One address that serves models: a pod or a provider."""

    def __init__(self, pool: PoolSettings, endpoint: Endpoint, discovered: bool = False) -> None:
        self.pool = pool
        self.endpoint = endpoint
        self.discovered = discovered
        self.name = endpoint.name
        self.origin = Origin.parse(endpoint.url)
        self.is_external = pool.engine == "provider" or (
            not discovered and _is_external(pool, self.origin)
        )
        self.engine: str | None = None if pool.engine == "auto" else pool.engine  # until detected
        if is_provider(pool, self.origin):
            self.engine = "provider"
        self.models: dict[str, dict[str, Any]] = {}  # its /v1/models, by ID
        self.lists_promptly = False  # `models` is read every second
        self.ignores_model_names = False  # it has served a model that it doesn't have
        self.unlisted_model: str | None = None  # one that it has just served, and should now list
        self.last_model: str | None = None  # of a request that it served
        self.version: str | None = None
        self.stated_slots: int | None = None
        self.down: str | None = None  # why its /health fails, or "starting"
        self.tls_error: str | None = None  # while its handshakes fail
        self.departed = False
        self.takes_usage_option: bool | None = None
        self.answers: Counter[str] = Counter()  # by dialect
        self._reports_cached: set[str] = set()  # by dialect

    @property
    def is_provider(self) -> bool:
        return self.engine == "provider"

    @property
    def is_ours(self) -> bool:
        """Whether it is a known engine that the settings don't place outside.

        Whatever must stay inside goes only to such a server. One of unknown kind is not ours.
        """
        return self.engine in ENGINES and not self.is_external

    @property
    def why_unreachable(self) -> str:
        return "tls_failed" if self.tls_error else "unreachable"

    @property
    def is_opaque(self) -> bool:
        """Whether it is outside and no known engine, so that we can't judge its health."""
        return self.is_external and self.engine not in ENGINES

    @property
    def wants_usage_injected(self) -> bool:
        return self.pool.inject_usage != "off" and self.takes_usage_option is not False

    @property
    def may_load_adapters(self) -> bool:
        """With a LoRA resolver vLLM loads an adapter when asked, and without one it says 404.

        Other engines answer with their base model, whatever the name.
        """
        return self.engine == "vllm" and not self.ignores_model_names

    def caches_like_a_provider(self, dialect: str) -> bool:
        """An unknown server that speaks Anthropic's API is most likely a proxy for it."""
        return self.is_opaque or (self.engine is None and dialect == "anthropic")

    def cached_count(self, dialect: str, input_tokens: int | None, given: int | None) -> int | None:
        """Note a whole answer, and return its cached tokens.

        Some vLLM releases omit a zero. So once a server has given a count, an absent one is 0.
        """
        self.answers[dialect] += 1
        if given is not None:
            self._reports_cached.add(dialect)
            return given
        return 0 if input_tokens is not None and dialect in self._reports_cached else None

    def forget_habits(self) -> None:
        """Forget what was learnt about its flags, since a restart may have changed them."""
        self.takes_usage_option = None
        self.ignores_model_names = False
        self.answers.clear()
        self._reports_cached.clear()


class Health:
    """The signs that a replica may be broken. They only raise a suspicion: a probe decides."""

    def __init__(self) -> None:
        self.last_token_at = float("-inf")  # for any client; set on every token, so kept plain
        self.last_counter_move_at = float("-inf")
        self.ejected: str | None = None
        self.ejected_at = 0.0
        self.on_trial = False  # ejected, but given one request at a time: it can't be probed
        self.verdict: str | None = None  # of the last probe, even if it could not be ejected
        self.errors = 0
        # Since a request got no first token in time, and until a later one gets its own.
        self.stalled_since: float | None = None
        self.takes_probes = True  # as far as the last probe of a stall showed
        self._busy_since: float | None = None
        self._checked_at = float("-inf")

    @property
    def last_progress_at(self) -> float:
        return max(self.last_token_at, self.last_counter_move_at)

    def work_began(self, now: float, was_idle: bool) -> None:
        # Work that was given up on without a token keeps the clock running.
        if self._busy_since is None or (was_idle and self.last_progress_at >= self._busy_since):
            self._busy_since = now

    def work_answered(self, now_idle: bool) -> None:
        if now_idle:
            self._busy_since = None

    def request_timed_out(self, now: float) -> None:
        if self.stalled_since is None:
            self.stalled_since, self.takes_probes = now, True

    def request_started(self, sent_at: float) -> None:
        if self.stalled_since is not None and sent_at >= self.stalled_since:
            self.stalled_since = None

    def suspicion(self, now: float, busy: bool, frozen_s: float) -> str | None:
        """The reason to probe the replica now, if there is one."""
        if now - self._checked_at < _RECHECK_S:
            return None
        if self.ejected and not self.on_trial:
            return self.ejected
        if self.errors >= _ERRORS_TO_SUSPECT:
            return "errors"
        since, progress = self._busy_since, self.last_progress_at
        if (
            since is not None
            and (busy or progress < since)
            and now - max(since, progress) > frozen_s
        ):
            return "frozen"
        return "stalled" if self.stalled_since is not None and self.takes_probes else None

    def stall_checked(self, now: float, takes_probes: bool) -> None:
        self._checked_at, self.takes_probes = now, takes_probes

    def checked(self, now: float, verdict: str | None, busy: bool) -> None:
        self._checked_at = now
        self.verdict = verdict
        self.errors = 0
        if verdict is None or not busy:
            self._busy_since = now if busy else None


@dataclass(slots=True)
class RoutingRequest:
    """What a request needs from a pool."""

    model: str | None = None
    prompt: Prompt | None = None
    session: str | None = None  # a hex fingerprint
    stream: bool = True
    batch: bool = False
    generates: bool = True  # other calls are neither limited nor queued
    only: Replica | None = None  # pinned
    stored: bool = False  # it names something that one server keeps, such as a Response
    likely: Replica | None = None  # where this process saw that thing made
    rank: str | None = None  # asked for by the client itself
    tried: set[Replica] = field(default_factory=set)
    was_not_found: bool = False  # one of those lacked the model or the stored thing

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
    """A request's slot on a replica.

    For the record, it keeps the replica's state when it was granted, and the worst seen since.
    """

    def __init__(
        self,
        replica: Replica,
        demand: RoutingRequest,
        visit: Visit | None,
        input_tokens: float,
        uncached: float,
        now: float,
    ) -> None:
        self.replica = replica
        self.demand = demand
        self.visit = visit
        self.granted_at = now
        self.verdict: Verdict | None = None
        self.cut: Callable[[], None] | None = None  # ends its attempt when the replica is frozen
        self.input_tokens, self.uncached_tokens = input_tokens, uncached  # both are estimates
        self.prompt_tokens = uncached  # until its first token
        self.prefill_tokens = uncached  # the same, but an unstreamed call's soon stop counting
        self.has_token = False
        self.stream: Stream | None = None  # from its first token on
        self.is_paused = False  # its client has fallen behind, so its silence says nothing
        self.unlisted_model = None if demand.model in replica.server.models else demand.model

        self.inflight = replica.inflight  # not counting this request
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

    def first_token(self, stream: Stream | None = None) -> None:
        self.stream = stream
        self.replica.health.request_started(self.granted_at)
        self.prompt_tokens = 0.0
        self.leave_prefill()

    def leave_prefill(self) -> None:
        """Stop counting its prompt as work that other requests must wait for."""
        self.replica.prefill_tokens = max(0.0, self.replica.prefill_tokens - self.prefill_tokens)
        self.prefill_tokens, self.has_token = 0.0, True

    def see(self, signals: Signals) -> None:
        """Take in a scrape that falls within the request."""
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


class Replica:
    """One copy of a model, with its own scheduler and cache."""

    def __init__(self, server: Server, now: float, rank: str | None = None) -> None:
        self.server = server
        self.rank = rank
        self.name = server.name if rank is None else f"{server.name}/{rank}"
        self.labels: dict[str, str] = {}
        self.born_at = now
        self.superseded = False  # by one replica per rank
        self.excluded = False
        self.warmup: Literal["due", "running", "done", "failed"] | None = None
        self._expect_warmup()
        self.health = Health()
        self.pace = Pace()
        self.avoid_until = float("-inf")  # until then, other replicas are preferred
        self.retry_after = float("-inf")  # until then, no retry goes to it

        self.leases: dict[Lease, None] = {}  # in order, so that the same traffic is routed alike
        self.others = 0  # requests that its last scrape showed beyond ours
        self.limit: int | None = None
        self.prefill_tokens = 0.0  # uncached, of our requests that have no token yet
        self.dispatches = 0  # the pool's count when it last got a request

        self.signals: Signals | None = None
        self.signals_at = float("-inf")
        self.gpu_usage: float | None = None
        self.slot_detector = SlotDetector()
        self.deferrals = DeferralWatch()
        self.relabel()

    @property
    def inflight(self) -> int:
        return len(self.leases)

    @property
    def is_leaving(self) -> bool:
        return self.superseded or self.server.departed or self.server.endpoint.terminating

    @property
    def is_warming(self) -> bool:
        """Whether a warm-up keeps it from traffic. One that already serves others is exempt."""
        generated = self.signals.generated_tokens if self.signals else None
        return self.warmup in ("due", "running") and (generated or 0) < _TOKENS_IN_SERVICE

    @property
    def state(self) -> str:
        if self.is_leaving:
            return "terminating"
        if self.excluded:
            return "excluded"
        if self.server.down:
            return "starting" if self.server.down == "starting" else "down"
        if self.health.ejected:
            return "ejected"
        if self.is_warming:
            return "warming"
        return "failing" if self.health.verdict else "healthy"

    def is_willing(self, now: float) -> bool:
        """An unwilling replica gets requests only while no other one is willing."""
        if self.avoid_until > now:
            return False
        since = self.health.stalled_since
        if since is None:
            return True
        # A probe shows when a stall is over. Failing that, one real request at a time does.
        if self.health.takes_probes and not self.server.is_opaque:
            return False
        return not any(each.granted_at >= since and each.demand.generates for each in self.leases)

    def slots(self, now: float) -> int | None:
        return self.server.stated_slots or self.slot_detector.cap(now)

    def fresh_signals(self, now: float) -> Signals | None:
        return self.signals if now - self.signals_at < FRESH_S else None

    def relabel(self) -> None:
        """Make a new dict, because records that wait to be written share the old one."""
        capacity = self.signals.kv_capacity_tokens if self.signals else None
        found = {"rank": self.rank, "engine_version": self.server.version, "kv_capacity": capacity}
        known = {name: str(value) for name, value in found.items() if value is not None}
        self.labels = known | self.server.endpoint.labels

    def take_signals(
        self, signals: Signals, now: float, sibling_slots: Container[int | None] = ()
    ) -> None:
        before, elapsed_s = self.signals, now - self.signals_at
        self.signals, self.signals_at = signals, now
        at_engine = (signals.running or 0) + (signals.waiting or 0) + (signals.deferred or 0)
        self.others = max(0, at_engine - self.inflight)
        if before is not None and made_progress(before, signals):
            self.health.last_counter_move_at = now
        if before is None or before.kv_capacity_tokens != signals.kv_capacity_tokens:
            self.relabel()
        self.slot_detector.observe(before, signals, elapsed_s, now, sibling_slots)
        for lease in self.leases:
            lease.see(signals)

    def note_result(self, lease: Lease, result: Result, now: float) -> None:
        """Learn from how an attempt ended."""
        server, health = self.server, self.health
        if result.retry_after_s:
            self.retry_after = now + result.retry_after_s
        if result.busy:  # It would otherwise look idle, and draw every request.
            self.avoid_until = max(now + _AVOID_BUSY_FOR_S, self.retry_after)
        if result.kind == "served":
            health.errors = 0
            health.request_started(lease.granted_at)
            server.last_model = lease.demand.model or server.last_model
            server.unlisted_model = lease.unlisted_model or server.unlisted_model
        elif result.kind == "error":
            health.errors += 1
        elif result.kind == "timed_out":
            health.request_timed_out(now)
        if result.kind in ("declined", "not_here", "unreachable", "error"):
            health.work_answered(now_idle=not self.leases)

    def restart(self, now: float) -> None:
        self.born_at = now
        self.signals, self.signals_at = None, float("-inf")
        self.slot_detector, self.pace = SlotDetector(), Pace()
        self._expect_warmup()

    def _expect_warmup(self) -> None:
        self.warmup = "due" if self.server.pool.warmup else None
