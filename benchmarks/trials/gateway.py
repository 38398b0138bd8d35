"""The gateway's own pool, timing and recording code, between a world's calls and its engines."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from random import Random

from benchmarks.trials.world import BLOCK
from tailgate import sim
from tailgate.config import PoolSettings, Routing, Timeouts
from tailgate.fleet.pool import Membership, NoReplica, Pool, QueueFull
from tailgate.fleet.replica import Result, RoutingRequest
from tailgate.gateway.recording import add_replica, add_token_times, ms
from tailgate.gateway.timing import StreamTimer
from tailgate.plan.virtual_fleet import KEY, SCRAPE_EVERY_S, TICK_EVERY_S, signals_of
from tailgate.record import FailedAttempt, FleetEvent, Record, Transient, cache_result
from tailgate.wire.dialect import Event

EPOCH = datetime(2026, 3, 2, 9, tzinfo=UTC)
_OWN_WORK_S = 0.0005
_OLD_S = 86400
STALL_S = 2.0  # the default of timeouts.stall
_SOCKET_TOKENS = 10  # what fits in the buffers before a slow client holds the gateway up


@dataclass
class Passage:
    """One call's way through. `request.truth` is for judging a trial, never for its records."""

    call: object
    began: float = 0.0
    sent: float = 0.0
    waited: float = 0.0
    failed: list = field(default_factory=list)
    lease: object = None
    request: sim.Request | None = None
    times: list = field(default_factory=list)


class VirtualGateway:
    """`rough` skips the single tokens and their jitter, for sizing a fault quickly.

    The router then learns no pace, as when it is not `shielding`. So a fault is sized by the harm
    that it would do, and the diagnosis has to name it even where routing hides it.
    """

    def __init__(self, world, rough=False, shielding=True):
        self.world, self.rough, self.shielding = world, rough, shielding and not rough
        self.clock, self.loop, self.events = sim.VirtualClock(), Loop(world), []
        self.passages = [Passage(call) for call in world.calls]
        self._open = len(self.passages)
        names = [world.name(number) for number in range(world.replicas)]
        settings = PoolSettings(
            engine="provider" if world.provider else "vllm",
            replicas=[
                {"url": f"http://pod-{n}", "name": name, "labels": world.labels.get(n, {})}
                for n, name in enumerate(names)
            ],
            routing=Routing(**world.routing),
        )
        self.pool = Pool(settings, Timeouts(), KEY, self._note)
        for server in Membership(self.pool).update([], -_OLD_S):
            self.pool.set_down(server, None, 0)
        self.events.clear()
        self._start_engines()

    def _start_engines(self):
        world, ranks = self.world, self.world.config.ranks
        self.engines = []
        for number in range(world.replicas // ranks):
            config = world.configs.get(number, world.config)
            config = replace(config, jitter=0) if self.rough else config
            engine = sim.Engine(self.clock, config, f"{world.seed}/{number}")
            engine.on_up_or_down = lambda number=number: self._up_or_down(number)
            for fault in world.engine_faults:
                if fault.replica in (None, number):
                    engine.inject(fault)
            self.engines.append(engine)

    def _place_of(self, replica):
        engine, rank = divmod(self.pool.replicas.index(replica), self.world.config.ranks)
        return self.engines[engine], rank

    def run(self):
        for passage in self.passages:
            self.clock.call_at(self.loop.free_at(passage.call.at), self._arrive, passage)
        self._scrape()
        self._tick()
        while self._open:
            self.clock.run(self.clock.now + SCRAPE_EVERY_S)
        return self

    def _arrive(self, passage):
        call = passage.call
        passage.began = self.clock.now
        if call.bypasses:
            request = sim.Request(tokens_of(call), call.output_tokens, on_finish=self._close)
            return self.engines[call.pin].submit(request)
        prompt = self.pool.tracker.read("sim", parts_of(call), f"{call.app}-v1")
        only = None if call.pin is None else self.pool.replicas[call.pin]
        demand = RoutingRequest("sim", prompt, call.session, call.stream, only=only)
        at = self.loop.free_at(self.clock.now + _OWN_WORK_S)
        return self.clock.call_at(at, self._ask, passage, demand)

    def _ask(self, passage, demand):
        asked_at = self.clock.now

        def start(lease):
            passage.waited += self.clock.now - asked_at
            passage.lease, passage.sent, passage.times = lease, self.clock.now, []
            if lease is None:
                self._close()
            elif passage.call.failure and not passage.failed:
                reason, seconds = passage.call.failure
                self.clock.call_later(seconds, self._fail, passage, reason)
            else:
                self.clock.call_later(passage.call.delay_s, self._submit, passage)

        try:
            self.pool.request(demand, asked_at, start)
        except (NoReplica, QueueFull):
            start(None)

    def _submit(self, passage):
        call, lease, clock = passage.call, passage.lease, self.clock
        engine, rank = self._place_of(lease.replica)
        request = passage.request = sim.Request(tokens_of(call), call.output_tokens, rank)
        request.on_finish = lambda _: self._finish(passage)
        if call.stream:
            request.on_first_token = lambda _: lease.first_token(
                engine.stream_of(request) if self.shielding else None
            )
            if not self.rough:
                request.on_tokens = lambda *_: passage.times.append(clock.now)
        engine.submit(request)

    def _finish(self, passage):
        request = passage.request
        if request.outcome != "ok":
            self._fail(passage, "reset")
            return
        served = Result(
            "served", request.prompt.tokens, self._cached(request), request.output_tokens
        )
        self.pool.release(passage.lease, served, self.clock.now)
        self._close()

    def _fail(self, passage, reason):
        lease, now = passage.lease, self.clock.now
        passage.failed.append(FailedAttempt(lease.replica.name, reason, ms(now - passage.sent)))
        passage.request = None
        self.pool.release(lease, Result("declined"), now)
        lease.demand.tried.add(lease.replica)
        if self.pool.retries and not passage.times and self.pool.can_retry(lease.demand, now, True):
            self._ask(passage, lease.demand)
        else:
            passage.times = [now]
            self._close()

    def _cached(self, request):
        return request.truth.cached_tokens if self.world.config.prompt_tokens_details else None

    def _close(self, _request=None):
        self._open -= 1

    def _scrape(self):
        now = self.clock.now
        for replica in self.pool.replicas:
            engine, rank = self._place_of(replica)
            if self.world.signals and engine.up:
                signals = signals_of(engine, rank)
                unpaced = replace(signals, decode_time_sum=None)
                self.pool.take_signals(replica, signals if self.shielding else unpaced, now)
        self.clock.call_later(SCRAPE_EVERY_S, self._scrape)

    def _tick(self):
        self.pool.tick(self.clock.now)
        self.clock.call_later(TICK_EVERY_S if self.shielding else SCRAPE_EVERY_S, self._tick)

    def _up_or_down(self, number):
        replica, is_up = self.pool.replicas[number], self.engines[number].up
        if is_up:
            replica.restart(self.clock.now)
            self.pool.tracker.restarted(replica.name)
            self._note("restarted", replica.name)
        self.pool.set_down(replica.server, None if is_up else "unreachable", self.clock.now)

    def _note(self, kind, replica=None, reason=None):
        at = EPOCH + timedelta(seconds=self.clock.now)
        event_id = f"{self.world.seed:08x}e{len(self.events)}"
        self.events.append(
            FleetEvent(
                event_id=event_id, at=at, gateway="g", kind=kind, replica=replica, reason=reason
            )
        )

    def delivered(self, passage):
        """As `deliver`; the timer is None for a call that isn't streamed."""
        call, truth = passage.call, passage.request.truth
        if not call.stream:
            return None, self.loop.free_at(truth.finished_at + call.pause_s), 0.0
        if self.rough:
            step = truth.decode_s / max(1, call.output_tokens - 1)
            passage.times = [truth.first_token_at + n * step for n in range(call.output_tokens)]
        return deliver(call, passage.times, self.loop)

    def records(self):
        rng = Random(self.world.seed)
        return [self._record(p, rng) for p in self.passages if not p.call.bypasses]

    def _record(self, passage, rng):
        call, began, lease = passage.call, passage.began, passage.lease
        extra, identity = Transient(method="POST", span_id=""), f"{rng.getrandbits(128):032x}"
        record = Record(
            record_id=identity,
            request_id=f"req-{identity[:12]}",
            trace_id=identity[::-1],
            started_at=EPOCH + timedelta(seconds=began),
            gateway="g",
            pool=self.pool.name,
            model="sim",
            operation="chat",
            dialect="chat",
            stream=call.stream,
            app=call.app,
            user=call.user,
            session=call.session,
            request_class="interactive",
            template=f"{call.app}-v1",
            thinking=call.thinking,
            max_tokens=call.max_tokens,
            has_tools=call.tool_tokens > 0,
            structured_output=call.structured,
            engine=None if self.world.provider else "vllm",
            is_provider=self.world.provider,
            prompt_bytes=4 * call.input_tokens,
            attempts=len(passage.failed) + (passage.request is not None),
            failed_attempts=passage.failed,
            mode=self.pool.settings.routing.mode,
            upload_ms=0.1,
            wait_ms=ms(passage.waited),
            client_blocked_ms=0.0,
        )
        if lease is None:
            record.outcome, record.error_reason, record.status = "rejected", "queue_full", 503
            end = passage.sent
        else:
            add_replica(record, extra, lease)
            record.limit, record.prefix = lease.limit, lease.demand.prompt.stored()
            earlier = passage.failed if passage.request else passage.failed[:-1]
            record.retry_ms, record.connect_ms = sum(attempt.ms for attempt in earlier), 0.0
            before = record.upload_ms + record.wait_ms + record.retry_ms
            record.gateway_ms = max(0.0, ms(passage.sent - began) - before)
            end = self._add_answer(record, extra, passage) if passage.request else passage.times[0]
        if lease and not passage.request:
            status = passage.failed[-1].reason.removeprefix("status_")
            record.outcome = "upstream_error"
            record.status = record.error_status = int(status) if status.isdigit() else 502
        record.total_ms = ms(end - began)
        record.loop_lag_ms = ms(self.loop.worst_lag(began, end) + rng.expovariate(1000))
        return record

    def _add_answer(self, record, extra, passage):
        """Usage and timings as the engine's last event gives them. Returns the end."""
        call, request = passage.call, passage.request
        record.status, record.finish_reason = 200, "tool_calls" if call.tool_tokens else "stop"
        if call.output_tokens == call.max_tokens:
            record.finish_reason = "length"
        record.input_tokens, record.output_tokens = call.input_tokens, call.output_tokens
        record.reasoning_tokens = call.reasoning if self.world.reports_reasoning else None
        record.cached_tokens = self._cached(request)
        record.cache = cache_result(record.input_tokens, record.cached_tokens)
        if self.world.config.per_request_metrics:
            record.queue_ms = ms(request.truth.queue_s)
            record.prefill_ms = ms(request.truth.prefill_s)
        timer, end, blocked = self.delivered(passage)
        record.total_ms, record.client_blocked_ms = ms(end - passage.began), ms(blocked)
        if timer:
            add_token_times(record, extra, timer, passage.began, passage.sent)
        return end


class Loop:
    """The gateway's event loop: it does nothing while it is blocked."""

    def __init__(self, world):
        blocks = list(world.loop_blocks)
        rng, at = Random(world.seed), 0.0
        while world.noise_s and (at := at + rng.expovariate(0.05 / world.noise_s)) < world.period_s:
            blocks.append((at, at + world.noise_s * rng.expovariate(1)))
        self._starts, self._ends = [], []
        for start, end in sorted(blocks):
            if not self._ends or start > self._ends[-1]:
                self._starts.append(start)
                self._ends.append(end)

    def free_at(self, moment):
        position = bisect_right(self._starts, moment) - 1
        return max(moment, self._ends[position]) if position >= 0 else moment

    def worst_lag(self, start, end):
        inside = range(bisect_left(self._ends, start), bisect_right(self._starts, end))
        return max((self._ends[n] - self._starts[n] for n in inside), default=0.0)


def _events(call, times):
    """(when, kind) for each event that carries a token."""
    shown = call.output_tokens - call.tool_tokens
    paused_from = call.output_tokens // 2
    for number in range(call.reasoning if call.hides_reasoning else 0, shown):
        sent = min(len(times), (number // call.buffer + 1) * call.buffer) - 1
        pause = call.pause_s if number >= paused_from else 0.0
        yield times[sent] + pause, Event.REASONING if number < call.reasoning else Event.TEXT
    if call.tool_tokens:
        yield times[-1] + call.pause_s, Event.TOOL_CALL


def deliver(call, times, loop):
    """The timer, the end of the stream, and the seconds that the client held it up."""
    timer, now, blocked, client_at = StreamTimer(STALL_S), 0.0, 0.0, 0.0
    for due, kind in _events(call, times):
        now = max(now, loop.free_at(due))
        if call.read_s:
            client_at = max(client_at, now) + call.read_s
            wait = max(0.0, client_at - _SOCKET_TOKENS * call.read_s - now)
            now, blocked = now + wait, blocked + wait
        timer.token(kind, now, blocked)
    timer.end_of_output(now, blocked)
    return timer, now, blocked


@lru_cache(maxsize=8192)
def _text(identity, tokens):
    return Random(identity).randbytes(2 * tokens).hex().encode()


def parts_of(call):
    system, *messages = (_text(*piece) for piece in call.pieces)
    if call.stamp is not None:
        system = b"Now: %010d. " % call.stamp + system[17:]
    return [("system", [system]), ("messages", messages)]


def tokens_of(call):
    blocks, chain, end = [], call.stamp or 0, 0
    for identity, tokens in call.pieces:
        chain, end = hash((chain, identity)), end + tokens
        blocks += range(chain + len(blocks), chain + end // BLOCK)
    return sim.Prompt(end, tuple(blocks), BLOCK)
